import numpy as np
import pytest

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.quantities import Moments
from jaxtrain.data.sources import open_source
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import prepared, rows_of, source, write_csv

Y = np.arange(6) % 2
SENTENCES = [f"this is sentence number {n} of them" for n in range(40)]


@pytest.mark.core
@pytest.mark.parametrize(
    ("reads", "shape", "dtype", "expected"),
    [
        ("images", (5, 4), "uint8", ("image", (5, 4, 1), "uint8")),
        ("numbers", (5, 4, 3), "uint8", ("image", (5, 4, 3), "uint8")),
        ("anything", (5, 4), "uint8", ("image", (5, 4), "uint8")),
        ("anything", (7,), "int64", ("array", (7,), "int32")),
        ("numbers", (7,), "int64", ("array", (7,), "float32")),
        ("numbers", (7,), "uint8", ("array", (7,), "float32")),
        ("images", (5, 4), "float64", ("array", (5, 4, 1), "float32")),
    ],
)
def test_arrays_keep_their_values(reads, shape, dtype, expected):
    x = np.random.default_rng(0).integers(0, 255, (6, *shape)).astype(dtype)
    data = prepared(reads, (x, Y))
    encoder, inputs = data.encoder, data.train.column("inputs")
    assert (encoder.input_kind, encoder.input_shape, encoder.inputs.dtype) == expected
    assert (inputs.shape[1:], inputs.dtype) == expected[1:]
    assert np.array_equal(inputs.reshape(x.shape), x)


def test_channels_first_images_are_turned_for_built_in_models():
    x = np.random.default_rng(0).integers(0, 255, (6, 3, 8, 5), np.uint8)
    assert np.array_equal(
        prepared("images", (x, Y)).train.column("inputs"), x.transpose(0, 2, 3, 1)
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_a_value_that_is_not_finite_names_its_row(bad):
    x = np.ones((6, 3))
    x[4, 1] = bad
    with pytest.raises(UserError, match=r"index 4.*infinite"):
        prepared("numbers", (x, Y), validation=0.3)


def test_inputs_of_another_shape_or_scale_are_refused():
    encoder = prepared("numbers", (np.ones((6, 3, 4)), Y)).encoder
    with pytest.raises(UserError, match=r"shape \[4, 3\]"):
        encoder.encode(source(np.ones((2, 4, 3))), targets=False)
    encoder = prepared("images", (np.ones((6, 5, 5), np.uint8), Y)).encoder
    with pytest.raises(UserError, match="unscaled"):
        encoder.encode(source(np.full((2, 5, 5), 0.5)), targets=False)


def test_id_arrays_lose_their_padding():
    x = np.array([[0, 0, 5, 6], [7, 8, 9, 3], [0, 0, 0, 0]])
    data = prepared("words", (x, Y[:3]), max_length=3, test=(np.array([[99, 4]]), [1]))
    assert rows_of(data.train) == [[5, 6], [7, 8, 9], [10]]
    assert rows_of(data.test) == [[10, 4]]
    assert data.encoder.vocabulary_size == 11


def test_moments_agree_with_numpy_over_any_chunks():
    rng = np.random.default_rng(0)
    values = rng.normal(1e9, 3, (200, 3))
    values[rng.random(values.shape) < 0.3] = np.nan
    moments = Moments(3)
    for part in np.split(values, [1, 2, 50, 190]):
        moments.add(part)
    np.testing.assert_allclose(moments.mean, np.nanmean(values, axis=0), rtol=1e-14)
    np.testing.assert_allclose(moments.std, np.nanstd(values, axis=0), rtol=1e-6)


@pytest.fixture
def passengers(tmp_path):
    age = [str(20 + n) for n in range(40)]
    age[3], age[8] = "NA", ""
    return write_csv(
        tmp_path / "a.csv",
        PassengerId=range(40),
        age=age,
        port=["S", "C", "NA", "S"] * 10,
        deck=[1, 2] * 20,
        ship=[0.1] * 40,
        ticket=[f"T{n}" for n in range(40)],
        notes=SENTENCES,
        label=[0, 1] * 20,
    )


@pytest.mark.core
def test_a_table_is_scaled_imputed_and_reported(passengers):
    data = prepared("numbers", passengers, categorical=["deck"])
    assert data.report.dropped_columns == {
        "PassengerId": "id",
        "ship": "constant",
        "ticket": "id",
        "notes": "free text",
    }
    assert data.report.splits["train"].missing == {"age": 2, "port": 10}
    assert "Missing values in train: age 2, port 10" in data.report.lines()
    age = np.where(np.isin(np.arange(40), [3, 8]), np.nan, np.arange(40) + 20)
    scaled = np.nan_to_num((age - np.nanmean(age)) / np.nanstd(age))
    inputs = data.train.column("inputs")
    np.testing.assert_allclose(inputs[:, 0], scaled, atol=1e-6)
    # Ports missing, C, S and other; then decks 1, 2 and other.
    assert inputs[1:3, 1:].tolist() == [[0, 1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 1, 0, 0]]


def test_scaling_sees_only_the_training_rows(passengers):
    data = prepared("numbers", passengers, inputs=["age", "ship"], limit=30, validation=0.4)
    inputs = data.train.column("inputs")
    np.testing.assert_allclose(inputs, inputs - inputs.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(inputs[:, 1], 0, atol=1e-6)
    assert abs(data.validation.column("inputs")[:, 0].mean()) > 1e-3


def test_new_rows_may_differ_in_order_case_and_categories(passengers, tmp_path):
    data = prepared("numbers", passengers, categorical=["deck"])
    data.encoder.save(tmp_path)
    new = write_csv(tmp_path / "new.csv", DECK=["1.0", "9"], Port=["S", "Q"], AGE=[20, ""])
    inputs = Encoder.load(tmp_path).encode(source(new), targets=False)[0].column("inputs")
    assert inputs[0].tolist() == data.train.column("inputs")[0].tolist()
    assert inputs[1].tolist() == [0, 0, 0, 0, 1, 0, 0, 1]


def test_an_earlier_runs_inputs_are_not_refitted(passengers):
    earlier = prepared("numbers", passengers).encoder
    data = prepared(ModelNeeds("numbers", earlier=earlier), passengers, limit=10)
    assert data.encoder.inputs == earlier.inputs


def test_free_text_is_words_for_your_own_module_and_an_error_for_an_mlp(tmp_path, passengers):
    path = write_csv(tmp_path / "b.csv", id=range(40), body=SENTENCES, label=[0, 1] * 20)
    assert prepared("anything", path).encoder.input_kind == "tokens"
    with pytest.raises(UserError, match=r"'body' is free text.*lstm"):
        prepared("numbers", path)
    with pytest.raises(UserError, match=r"'notes' is free text"):
        prepared("numbers", passengers, inputs=["age", "notes"])


def test_the_target_cannot_be_an_input(passengers):
    with pytest.raises(UserError, match=r"also in data\.inputs"):
        prepared("numbers", passengers, inputs=["age", "label"])


def test_pixel_columns_are_images(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (6, 6))
    pixels = {f"pixel{n}": x[:, n] for n in range(6)}
    path = write_csv(tmp_path / "a.csv", id=range(6), label=Y, **pixels)
    data = prepared("images", path, shape=[2, 3])
    assert np.array_equal(data.train.column("inputs"), x.reshape(6, 2, 3, 1))
    assert (data.encoder.inputs.dtype, list(data.encoder.inputs.std)) == ("uint8", [255])
    with pytest.raises(UserError, match="needs 9 values"):
        prepared("images", path, shape=[3, 3])
    with pytest.raises(UserError, match=r"data\.shape"):
        prepared("images", path)


def test_rows_in_both_train_and_validation_are_counted():
    x = np.random.default_rng(0).normal(size=(9, 4))
    data = prepared("numbers", (x[:6], Y), validation=(x[4:], Y[:5]), test=(-x[:6], Y))
    assert data.report.overlap == {"validation": 2, "test": 0}
    assert "Rows in both train and validation: 2" in data.report.lines()


def test_an_earlier_run_follows_data_inputs_or_refuses_them(tmp_path, passengers):
    path = write_csv(tmp_path / "b.csv", text=SENTENCES, title=["of"] * 40, label=[0, 1] * 20)
    needs = ModelNeeds("words", earlier=prepared("words", path).encoder)
    assert {len(row) for row in rows_of(prepared(needs, path, inputs=["title"]).train)} == {1}
    needs = ModelNeeds("numbers", earlier=prepared("numbers", passengers).encoder)
    with pytest.raises(UserError, match=r"data\.inputs: the run in model\.pretrained reads"):
        prepared(needs, passengers, inputs=["age"])


def test_a_category_that_pandas_reads_as_missing_is_still_known(tmp_path):
    pandas = pytest.importorskip("pandas")
    path = write_csv(tmp_path / "a.csv", x=range(6), alley=["NA", "Paved"] * 3, label=Y)
    encoder = prepared("numbers", path).encoder
    file, frame = (
        encoder.encode(source(d), targets=False)[0] for d in (path, pandas.read_csv(path))
    )
    np.testing.assert_array_equal(frame.column("inputs"), file.column("inputs"))


def test_whole_lines_do_not_pass_for_the_text_column(tmp_path):
    path = write_csv(tmp_path / "a.csv", id=range(40), text=SENTENCES, label=[0, 1] * 20)
    unsplit = open_source(path, ReadOptions(separator=";"))
    with pytest.raises(UserError, match=r"data\.separator"):
        prepared("words", path).encoder.encode(unsplit, targets=False)


@pytest.mark.parametrize("header", ["passengerid", "PASSENGERID"])
def test_an_id_is_dropped_whatever_its_case_and_an_amount_is_not(header):
    table = {header: list(range(40)), "paid": [n * n for n in range(40)], "label": [0, 1] * 20}
    assert prepared("numbers", table).report.dropped_columns == {header: "id"}
