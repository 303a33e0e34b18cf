import json
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxtrain.data.sources import limits
from jaxtrain.errors import UserError
from tests.data.sources.reading import column, contents, opened, written

pytestmark = pytest.mark.core

TABLE = {"text": ["NA", "é, x", ""], "mass": [1.5, None, 3], "label": [1, 2, 1]}
ROWS = [dict(zip(TABLE, row, strict=True)) for row in zip(*TABLE.values(), strict=True)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.encode("utf-16"),
        LINES.replace('"mass": null, ', "").replace("\n", "\r\n\r\n"),
        json.dumps(ROWS, indent=2),
        json.dumps({"version": 1, "data": ROWS}),
        json.dumps(TABLE),
        json.dumps({name: dict(enumerate(cells)) for name, cells in TABLE.items()}),
        json.dumps({"columns": list(TABLE), "data": [list(row.values()) for row in ROWS]}),
    ],
)
def test_json_in_its_usual_shapes(tmp_path, content):
    assert contents(opened(written(tmp_path, "a.json", content))) == TABLE


def test_json_records_that_span_reads_and_keys_that_come_late(tmp_path):
    rows = [{"text": f"{i} " + "é\n" * 40, "ok": True} for i in range(9000)] + [{"late": {"a": 1}}]
    source = opened(written(tmp_path, "a.json", json.dumps(rows, indent=1)))
    assert column(source, "text") == [row.get("text", "") for row in rows]
    assert column(source, "late.a", "values") == [None] * 9000 + [1]
    assert source.locate(9000).endswith(f"line {2 + 4 * 9000}")


def test_lists_of_objects_arrive_whole(tmp_path):
    paragraphs = [{"context": "a b", "qas": [{"id": "1", "answers": [{"answer_start": 2}]}]}]
    squad = {"version": "1.1", "data": [{"about": {"title": "T"}, "paragraphs": paragraphs}]}
    source = opened(written(tmp_path, "a.json", json.dumps(squad)))
    assert contents(source) == {"about.title": ["T"], "paragraphs": [paragraphs]}


@pytest.mark.parametrize("form", ["lines", "list"])
def test_json_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, form):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 100_000)

    def peak(count):
        rows = [json.dumps({"text": "word " * 400})] * count
        content = "\n".join(rows) if form == "lines" else f"[{','.join(rows)}]"
        path = written(tmp_path, "a.json", content)
        tracemalloc.start()
        try:
            assert len(opened(path)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < 1.5 * peak(2000)


def test_json_kinds(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": "\ud83d"}], "tags": t, "vector": [1, 2.5]}
        for t in (["a"], [], ["b", "c"])
    ]
    source = opened(written(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))))
    assert source.columns == {"messages": "messages", "tags": "list", "vector": "array"}
    assert column(source, "messages", "values")[0] == [{"role": "user", "content": "\ufffd"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"text": oops}\n' + LINES, "line 4 is not valid JSON"),
        ("a.jsonl", LINES + '{"text": "cut', "line 4 is not valid JSON"),
        ("a.jsonl", LINES + "5\n", "line 4 is not an object"),
        ("a.json", json.dumps(ROWS)[:-1], "ends before"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several tables"),
        ("a.json", '{"a":' * 200_000, "nests too deeply"),
        ("a.parquet", "text", "cannot be read as Parquet"),
        ("a.xlsx", "text", "cannot be read as a workbook"),
        ("a.pkl", "", "pickle can run code"),
    ],
    ids=range(9),
)
def test_damaged_files(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        len(opened(written(tmp_path, name, content)))


def test_json_oddities(tmp_path):
    assert len(opened(written(tmp_path, "a.json", '{"columns": 3, "data": 4}'))) == 1
    with pytest.raises(UserError, match="infinite"):
        contents(opened(written(tmp_path, "a.json", json.dumps({"a": 10**400}))))


def test_parquet(tmp_path):
    table = pa.table(TABLE | {"__index_level_0__": [5, 6, 7]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    source = opened(tmp_path / "a.parquet")
    assert contents(source) == TABLE
    assert column(source, "mass") == ["1.5", "", "3"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_workbook(tmp_path):
    table = [list(TABLE), *(list(row.values()) for row in ROWS)]
    offset = [["A title"], [], *([None, *row] for row in table)]
    source = opened(workbook(tmp_path / "a.xlsx", notes=[["Read"], ["me"]], data=offset))
    assert contents(source) == TABLE
    assert source.locate(0).endswith("sheet data, row 4")
    path = workbook(tmp_path / "b.xlsx", one=table[:2], two=table)
    with pytest.raises(UserError, match=r"data\.sheet.*one, two"):
        len(opened(path))
    assert contents(opened(path, sheet="two")) == TABLE
    with pytest.raises(UserError, match="B2 has no result"):
        len(opened(workbook(tmp_path / "c.xlsx", data=[["a", "b"], [1, "=A2*2"]])))
