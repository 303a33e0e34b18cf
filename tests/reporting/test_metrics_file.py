import json
import random

import numpy as np
import pytest

from jaxtrain.reporting.metrics_file import RecordFile, history, read_records
from tests.reporting.runs import train, validation


def test_lines_are_strict_json(tmp_path):
    file = RecordFile(tmp_path / "metrics.jsonl", [])
    file.write([{"loss": float("nan"), "a": {"b": [np.float32("inf"), np.int64(2)]}}])
    file.close()
    assert (tmp_path / "metrics.jsonl").read_text() == '{"loss": null, "a": {"b": [null, 2]}}\n'


def test_a_file_cut_at_any_byte_gives_its_whole_lines(tmp_path):
    records = [train(1, 0.5), validation(1, 0.4, per_class={"é": {"f1": 1.0}})]
    lines = [json.dumps(record, ensure_ascii=False).encode() for record in records]
    content = b"\n".join(lines) + b"\n"
    for size in range(len(content) + 1):
        (tmp_path / "metrics.jsonl").write_bytes(content[:size])
        whole = sum(line in content[:size] for line in lines)
        assert read_records(tmp_path) == records[:whole]


def test_a_damaged_middle_line_is_reported(tmp_path, caplog):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n\0\0\0\n{"step": 3}\n')
    assert read_records(tmp_path) == [{"step": 1}, {"step": 3}]
    assert "Line 2" in caplog.text


def test_history_has_an_entry_per_evaluation():
    records = [
        train(1, 4.0, weight=1),
        train(5, 1.0, weight=9, examples_per_second=3.0),
        validation(5, 2.0, accuracy=0.5, confusion_matrix=[[1]]),
        train(10, None),
        validation(10, 1.0, accuracy=0.75),
        train(12, 0.1),
    ]
    assert history(records) == {
        "epoch": [0.5, 1.0],
        "step": [5, 10],
        "loss": [1.3, None],
        "learning_rate": [0.001, 0.001],
        "val_loss": [2.0, 1.0],
        "val_accuracy": [0.5, 0.75],
    }


def test_history_without_validation_has_an_entry_per_epoch():
    rng = random.Random(0)
    records = [train(step, rng.random(), weight=rng.randint(1, 9)) for step in range(1, 26)]
    epochs = [records[:10], records[10:20], records[20:]]
    means = [np.average([r["loss"] for r in e], weights=[r["weight"] for r in e]) for e in epochs]
    assert history(records)["epoch"] == [1.0, 2.0, 2.5]
    assert history(records)["loss"] == pytest.approx(means)
    assert history([]) == {}
