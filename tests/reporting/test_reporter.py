import os
import resource
import subprocess
import sys
import threading
from unittest import mock

import pytest

from jaxtrain import helper
from jaxtrain.errors import JaxtrainError
from jaxtrain.reporting.metrics_file import read_records
from tests import stand_ins
from tests.reporting.runs import feed, open_reporter, train, validation


def run_twice(folder, **logging):
    """Logs to step 12, then continues from the checkpoint of step 10."""
    with open_reporter(folder, **logging) as reporter:
        feed(reporter, 1, 10, loss=2.0)
        reporter.flush()
        kept = len(read_records(folder))
        assert read_records(folder)[-1]["step"] == 10
        feed(reporter, 11, 12, loss=9.0)
    with open_reporter(folder, start_step=10, kept_records=kept, **logging) as reporter:
        feed(reporter, 11, 20, loss=1.0)


@pytest.mark.core
def test_each_step_is_in_the_metrics_file_once(tmp_path, caplog):
    run_twice(tmp_path)
    records = [(r["step"], r["loss"]) for r in read_records(tmp_path) if r["split"] == "train"]
    assert records == [(step, 2.0 if step <= 10 else 1.0) for step in range(1, 21)]
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_tensorboard_reads_each_step_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_twice(tmp_path)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False)
    events.Reload()
    losses = [(event.step, event.value) for event in events.Scalars("train/loss")]
    assert losses == [(step, 2.0 if step <= 10 else 1.0) for step in range(1, 21)]
    assert [event.step for event in events.Scalars("validation/accuracy")] == [5, 10, 15, 20]
    assert events.Scalars("system/ram_bytes")[-1].value > 1e6
    assert b"sklearn:digits" in events.Tensors("config")[0].tensor_proto.string_val[0]
    assert events.SummaryMetadata("config").plugin_data.plugin_name == "text"


def test_a_file_that_lost_lines_keeps_no_later_step(tmp_path, caplog):
    with open_reporter(tmp_path) as reporter:
        feed(reporter, 9, 12, loss=1.0)
    with open_reporter(tmp_path, start_step=10, kept_records=12) as reporter:
        reporter.flush()
    assert [record["step"] for record in read_records(tmp_path)] == [9, 10, 10]
    assert "has 3 of the 12 records" in caplog.text


def test_a_full_disk_is_an_error(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_reporter(tmp_path, tensorboard=False) as reporter:
        reporter.record(train(1, 1.0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            with pytest.raises(JaxtrainError, match=r"Cannot write .*metrics\.jsonl"):
                reporter.record(train(2, 1.0))
                reporter.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_records(tmp_path)[0] == train(1, 1.0)


def test_a_failing_logger_warns_once_and_training_goes_on(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("in the way")
    with open_reporter(tmp_path) as reporter:
        feed(reporter, 1, 20, loss=1.0)
    assert len(read_records(tmp_path)) == 24
    assert caplog.text.count("TensorBoard logging stopped") == 1


@pytest.mark.parametrize("method", ["__init__", "advance", "record", "close"])
def test_a_failing_display_warns_once_and_training_goes_on(tmp_path, caplog, method):
    broken = mock.patch(f"jaxtrain.reporting.progress.ProgressLines.{method}", side_effect=OSError)
    with broken, open_reporter(tmp_path, tensorboard=False) as reporter:
        feed(reporter, 1, 20, loss=1.0)
    assert len(read_records(tmp_path)) == 24
    assert caplog.text.count("The progress display stopped") == 1


def test_a_reporter_that_fails_to_open_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    broken = mock.patch("jaxtrain.reporting.reporter.SystemMonitor", side_effect=KeyboardInterrupt)
    with broken, pytest.raises(KeyboardInterrupt):
        open_reporter(tmp_path, tensorboard=False)
    assert set(threading.enumerate()) <= before


@stand_ins.FAULTS
def test_a_broken_checksum_library_costs_tensorboard(tmp_path, monkeypatch, caplog, fault, cause):
    stand_ins.install(monkeypatch, tmp_path, "google_crc32c", fault)
    monkeypatch.setattr(helper, "IMPORT_SECONDS", stand_ins.deadline(fault))
    with open_reporter(tmp_path / "run") as reporter:
        feed(reporter, 1, 20, loss=1.0)
    assert len(read_records(tmp_path / "run")) == 24
    (line,) = [line for line in caplog.messages if "TensorBoard" in line]
    assert cause in line


def test_a_hanging_logger_does_not_hold_up_the_exit(tmp_path):
    os.mkfifo(tmp_path / "nobody_reads")
    script = """
from jaxtrain.reporting.reporter import BackgroundLogger
logger = BackgroundLogger("Stuck", lambda: open("nobody_reads", "w"), patience=0.1)
logger.record({"step": 1})
logger.close()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0
    assert "Stuck did not finish" in done.stderr


def test_plain_lines_are_sparse(tmp_path, capsys):
    with open_reporter(tmp_path) as reporter:
        for step in range(1, 18):
            reporter.advance(step)
            reporter.record(train(step, 0.5, examples_per_second=1234.5))
            if step == 10:
                reporter.record(validation(step, 0.25, accuracy=0.9, per_class={}))
    assert capsys.readouterr().err.splitlines() == [
        "Epoch 1/2, step 1/20",
        "Epoch 1/2, step 10/20: validation loss 0.2500, accuracy 0.9000",
        "Epoch 2/2, step 17/20: loss 0.5000, 1,234 examples/s",
    ]
