"""Each library's table is read as the file of that table is."""

import io

import numpy as np
import pyarrow as pa
import pytest

from jaxtrain.errors import UserError
from tests.data.sources.reading import contents, opened, written

pd = pytest.importorskip("pandas")

CSV = "n,x,word,flag\n1,0.5,red wine,True\n,1.5,,False\n3,,NB,True\n"


def polars():
    return pytest.importorskip("polars")


def dataset(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


TABLES = {
    "pandas": lambda frame: frame,
    "polars": lambda frame: polars().from_pandas(frame),
    "table": lambda frame: pa.Table.from_pandas(frame.set_axis([5, 2, 9])),
    "record batch": pa.RecordBatch.from_pandas,
    "records": lambda frame: frame.to_records(index=False),
}


@pytest.mark.parametrize("columns", [["n", "x", "word", "flag"], ["n", "x"], ["word", "flag"]])
@pytest.mark.parametrize("library", TABLES)
def test_a_table_has_its_files_columns(tmp_path, library, columns):
    expected = contents(opened(written(tmp_path, "a.csv", CSV)))
    table = TABLES[library](pd.read_csv(io.StringIO(CSV))[columns])
    assert contents(opened(table)) == {name: expected[name] for name in columns}


def test_polars_keeps_chats_pictures_and_labels():
    pl, chat = polars(), [{"role": "user", "content": "Hi"}]
    assert contents(opened(pl.DataFrame({"messages": [chat]}))) == {"messages": [chat]}
    assert contents(opened(pl.Series([chat]))) == {"messages": [chat]}
    pixels = opened((pl.Series(np.ones((2, 4), np.uint8)), pl.DataFrame({"y": ["a", None]})))
    assert next(pixels.chunks(["inputs"])).arrays("inputs").dtype == np.uint8
    assert contents(pixels)["label"] == ["a", ""]


def test_the_columns_of_a_hugging_face_set():
    rows = dataset(text=["a b", "c"], label=[1, 0])
    assert contents(opened((rows["text"], rows["label"]))) == contents(opened(rows))
    assert contents(opened(rows["text"])) == {"text": ["a b", "c"]}


def test_what_is_masked_is_missing():
    x, y = np.ma.masked_equal([1, 9, 3], 9), np.ma.masked_equal(["a", "b", "?"], "?")
    assert contents(opened(({"x": x}, y))) == {"x": [1, None, 3], "label": ["a", "b", ""]}


@pytest.mark.parametrize(
    ("index", "warns"), [([0, 1, 2], False), ([2, 0, 1], True), ([7, 8, 9], False)]
)
def test_labels_in_another_order_get_a_warning(caplog, index, warns):
    source = opened((pd.DataFrame({"x": [1, 2, 3]}), pd.Series([4, 5, 6], index)))
    assert contents(source)["label"] == [4, 5, 6]
    assert ("paired by position" in caplog.text) == warns


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: polars().LazyFrame({"a": [1]}), r"Give its \.collect\(\)"),
        (lambda: pd.read_csv(io.StringIO(CSV)).values, "Pass the DataFrame itself"),
        (lambda: pd.read_csv(io.StringIO(CSV), chunksize=1), "item 0 is a table. Join"),
        (lambda: (dataset(a=[1]), [0]), "add_column"),
        (lambda: dataset(a=[1, 2]).train_test_split(1), r"splits \['train', 'test'\]\. Pass one"),
    ],
)
def test_what_is_nearly_a_table_is_told_how_to_be_one(make, message):
    with pytest.raises(UserError, match=message):
        opened(make())


def test_a_list_is_not_taken_for_a_pair():
    with pytest.raises(UserError, match=r"Pass a tuple, \(x, y\)"):
        opened([pd.DataFrame({"x": [1, 2]}), pd.Series([0, 1])])


@pytest.mark.parametrize("count", [2, 3, 4])
def test_windows_of_a_table_are_rows(count):
    windows = [pd.DataFrame(np.full((5, 2), n)) for n in range(count)]
    for data in (windows, (windows, range(count))):
        assert next(opened(data).chunks(["inputs"])).arrays("inputs").shape == (count, 5, 2)


def test_the_index_of_a_series_can_identify_its_rows():
    texts = pd.Series(["a b", "c"], pd.Index([7, 3], name="id"))
    assert contents(opened(texts).with_index()) == {"text": ["a b", "c"], "id": [7, 3]}


def test_weights_in_another_order_get_a_warning(caplog):
    opened((pd.DataFrame({"x": [1, 2]}), [0, 1], pd.Series([1, 2], [1, 0])))
    assert "weights.loc[x.index]" in caplog.text


def test_a_shuffled_frames_row_is_not_called_its_index():
    frame = pd.DataFrame({"x": [1, 2]})
    assert opened(frame).locate(1).endswith("index 1")
    assert opened(frame[::-1]).locate(1).endswith("position 1")


@pytest.mark.parametrize(("kind", "last"), [("Int64", None), ("UInt64", None), ("Int128", 5)])
def test_polars_keeps_large_ids_exact(kind, last):
    pl = polars()
    source = opened(pl.DataFrame({"id": pl.Series([2**60 + 1, last], dtype=getattr(pl, kind))}))
    assert next(source.chunks(["id"])).texts("id")[0] == str(2**60 + 1)


def test_the_index_that_from_pandas_stores_is_no_column():
    rows = pytest.importorskip("datasets").Dataset.from_pandas(
        pd.DataFrame({"x": [1, 2, 3]}, [7, 3, 4])
    )
    assert [*opened(rows).columns] == ["x"]
    assert [*opened(rows).in_format_1().columns] == ["x", "__index_level_0__"]


@pytest.mark.parametrize(
    ("formatted", "advice"),
    [
        (lambda rows: rows.with_transform(lambda batch: batch), ".map()"),
        (lambda rows: rows.with_format("numpy", columns=["a"]), ".select_columns()"),
        (lambda rows: rows.with_format("numpy", columns=["a"], output_all_columns=True), None),
        (lambda rows: rows.with_format("numpy"), None),
    ],
)
def test_a_format_that_is_not_applied_is_said(caplog, formatted, advice):
    assert contents(opened(formatted(dataset(a=[1], b=[2])))) == {"a": [1], "b": [2]}
    assert advice in caplog.text if advice else not caplog.records
