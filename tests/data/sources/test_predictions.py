import csv
import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from jaxtrain.atomic import replacing_file
from jaxtrain.data.predictions import PredictionFile, Predictions
from jaxtrain.errors import UserError
from jaxtrain.run_dir.outputs import check_out
from tests.data.sources.reading import opened, written

pytestmark = pytest.mark.core

ODDS = np.array([[0.1, 0.9], [0.75, 0.25]], np.float32)
CLASSES = Predictions(["yes", "no"], ODDS, ["no", "yes"])
TARGETS = Predictions(np.array([[1.5, -2], [3, 4]]), target_names=["a", "b"])


@pytest.fixture
def source(tmp_path):
    return opened(written(tmp_path, "test.csv", 'Id,=note\n007,=1+1\n-x8,"-1"\n'))


def write_predictions(out, source, predictions, keep=(), like=None):
    """A row to a block."""

    def row(index):
        names = "values", "probabilities", "features"
        parts = {name: getattr(predictions, name) for name in names}
        return {name: part[index : index + 1] for name, part in parts.items() if part is not None}

    blocks = (replace(predictions, **row(index)) for index in range(len(predictions.values)))
    file = PredictionFile(out, source, keep, like)
    with replacing_file(out) as unfinished:
        file.write(unfinished, blocks)
    assert file.is_earlier_output(out)


def check_request(out, source, keep, like, labels=None):
    file = PredictionFile(out, source, keep, like, labels=labels)
    check_out(out, [*source.paths, *filter(None, [like])], file.is_earlier_output)


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return [",".join(row) for row in csv.reader(file)]


def test_csv_keeps_columns_as_typed_and_formulas_as_text(tmp_path, source):
    write_predictions(tmp_path / "new/out.csv", source, CLASSES, keep=["id", "=note"])
    assert rows_of(tmp_path / "new/out.csv") == [
        "Id,'=note,prediction,probability_no,probability_yes",
        "007,'=1+1,yes,0.1,0.9",
        "'-x8,-1,no,0.75,0.25",
    ]
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out.csv"]


def test_typed_formats(tmp_path, source):
    predictions = Predictions(np.array([1, -1]), ODDS, [-1, 1], features=np.eye(2))
    for name in ("out.jsonl", "out.parquet"):
        write_predictions(tmp_path / name, source, predictions, keep=["Id"])
    expected = {"Id": "-x8", "prediction": -1, "probability_-1": 0.75, "probability_1": 0.25}
    expected["features"] = [0, 1]
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[1]) == expected
    assert pq.read_table(tmp_path / "out.parquet").to_pylist()[1] == expected


@pytest.mark.parametrize(
    ("predictions", "expected"),
    [
        (TARGETS, ["prediction_a,prediction_b", "1.5,-2.0", "3.0,4.0"]),
        (Predictions([["O", "B"], []]), ["prediction", "O B", ""]),
        (
            Predictions(np.ones((2, 1)), features=np.ones((2, 1))),
            ["prediction,feature_0"] + ["1.0,1.0"] * 2,
        ),
    ],
)
def test_other_outputs(tmp_path, source, predictions, expected):
    write_predictions(tmp_path / "out.csv", source, predictions)
    assert rows_of(tmp_path / "out.csv") == expected


@pytest.mark.parametrize(
    ("sample", "predictions", "expected"),
    [
        ("id,y\n-x8,no\n007,no", CLASSES, ["id,y", "-x8,no", "007,yes"]),
        ("id,y\n-x8,0.5\n007,0.5", CLASSES, ["id,y", "-x8,0.25", "007,0.9"]),
        ("id,Yes,No\n007,0,0\n-x8,0,0", CLASSES, ["id,Yes,No", "007,0.9,0.1", "-x8,0.25,0.75"]),
        ("id,p_yes,p_no\n007,0,0", CLASSES, ["id,p_yes,p_no", "007,0.9,0.1"]),
        ("y,id\n0,-x8\n0,007", Predictions(np.array([1.5, 2])), ["y,id", "2.0,-x8", "1.5,007"]),
        ("id,b,a\n-x8,0,0\n007,0,0", TARGETS, ["id,b,a", "-x8,4.0,3.0", "007,-2.0,1.5"]),
        ("ImageId,Label\n1,0\n2,0", CLASSES, ["ImageId,Label", "1,yes", "2,no"]),
    ],
)
def test_like(tmp_path, source, sample, predictions, expected):
    like = written(tmp_path, "sample.csv", sample)
    check_request(tmp_path / "out.csv", source, (), like)
    write_predictions(tmp_path / "out.csv", source, predictions, like=like)
    assert rows_of(tmp_path / "out.csv") == expected


def test_image_files_are_matched_by_name(tmp_path):
    for name in ("10.jpg", "2.jpg"):
        written(tmp_path, f"test/{name}", b"")
    source, out = opened(tmp_path / "test"), tmp_path / "out.csv"
    write_predictions(out, source, CLASSES)
    assert rows_of(out)[1] == f"{tmp_path}/test/10.jpg,yes,0.1,0.9"
    write_predictions(out, source, CLASSES, like=written(tmp_path, "s.csv", "id,y\n2,a\n10.jpg,a"))
    assert rows_of(out) == ["id,y", "2,no", "10.jpg,yes"]


@pytest.mark.parametrize(
    ("out", "keep", "sample", "message"),
    [
        ("out.txt", [], None, "ends in .csv"),
        ("test.csv", [], None, "overwrite an input"),
        ("test.csv/out.csv", [], None, "not a folder"),
        ("sample.csv", [], "id,y\n007,0", "overwrite an input"),
        ("out.csv", ["idd"], None, "no column 'idd'"),
        ("out.csv", [], "id,y\n9,0", "has the id '9', but no rows"),
        ("out.csv", [], "key,y\nb,0\na,0", "no column 'key'"),
        ("out.csv", [], "id,cat,dog\n007,0,0", "model predicts no, yes"),
    ],
)
def test_bad_requests(tmp_path, source, out, keep, sample, message):
    like = sample and written(tmp_path, "sample.csv", sample)
    with pytest.raises(UserError, match=message):
        check_request(tmp_path / out, source, keep, like, labels=["no", "yes"])
