"""Drive uploads long after it has acknowledged a write."""

import logging
import random
import threading

import pytest

from jaxtrain.checkpoints import mirror
from jaxtrain.checkpoints.drive import DELAY_SECONDS, Backlog
from jaxtrain.checkpoints.locate import is_on_drive
from jaxtrain.checkpoints.manifest import newest_whole
from jaxtrain.cli.main import run as run_command
from tests.checkpoints import runs as stand_in
from tests.checkpoints.late_drive import LateDrive, whole_steps
from tests.checkpoints.runs import eventually, steps_in, train, tree
from tests.run import runs

SPEED = 200
"""A checkpoint here, with its model, then takes some five minutes."""


def open_run(output):
    return stand_in.open_run(output, drive_speed=SPEED)


@pytest.fixture
def late_drive(tmp_path, monkeypatch):
    return lambda seed=0, speed=SPEED: LateDrive(tmp_path / "machine", monkeypatch, seed, speed)


@pytest.fixture
def save_after(monkeypatch):
    """Saves a step some seconds on, and lets the mirror do what it will."""
    copying, one_pass = threading.Lock(), mirror.Mirror._pass

    def locked_pass(self):
        with copying:
            one_pass(self)

    monkeypatch.setattr(mirror.Mirror, "_pass", locked_pass)
    monkeypatch.setattr(mirror, "_POLL_SECONDS", 0.005)

    def save_after(seconds, drive, storage, step, **options):
        with copying:
            drive.queue_changes()
            train(storage, [step], **options)
            drive.now += seconds
        storage.sync()
        eventually(lambda: Backlog.of(drive.root).pending(drive.root / "run" / "checkpoints"))
        with copying:
            drive.queue_changes()

    return save_after


@pytest.mark.product
@pytest.mark.parametrize("seed", range(4))
def test_a_run_that_has_had_a_checkpoint_arrive_continues_whenever_the_machine_goes(
    late_drive, save_after, seed
):
    drive, draw = late_drive(seed), random.Random(seed)
    step, best = 0, None
    for _ in range(3):  # Each command ends with a copy that waits for nothing.
        with open_run(drive.root / "run") as storage:
            if step and draw.random() < 0.5:  # As when it was stopped in an evaluation.
                train(storage, [step], best=(best := step), keep=1)
            for _ in range(draw.randint(1, 4)):
                step += 1
                best = step if draw.random() < 0.3 else best
                save_after(draw.choice([5, 100, 400]), drive, storage, step, best=best, keep=1)
        drive.queue_changes()

    moments = list(drive.after_a_checkpoint_arrived())
    assert all(map(whole_steps, moments)) and whole_steps(moments[-1])[-1] == step
    for cloud in draw.sample(moments, 20):
        output = drive.new_machine(cloud) / "run"
        with open_run(output) as storage:
            found = newest_whole(storage.folder / "checkpoints")
            assert found.step == whole_steps(cloud)[-1]
            assert str(found.step) in (storage.folder / "metrics.jsonl").read_text().split()
            assert (storage.folder / "run.json").read_text() == '{"id": "one"}'
        assert found.step in whole_steps(tree(output))


@pytest.mark.slow
@pytest.mark.core
def test_a_real_run_ends_as_a_straight_one_from_whatever_had_arrived(late_drive, tmp_path):
    drive, changes = late_drive(1, 1.5e6), {"training.steps": 12, "checkpoint.every": 100}
    for step in (3, 6, 9):
        runs.train_until(step, drive.root / "run", changes | {"logging.every": 1})
        drive.queue_changes()
        drive.now += 20
    moments = list(drive.after_a_checkpoint_arrived())
    straight = runs.train(tmp_path / "straight", changes | {"logging.every": 1}).folder
    for cloud in moments[:: len(moments) // 3]:
        output = drive.new_machine(cloud) / "run"
        summary = runs.train(output, changes | {"logging.every": 1}).summary
        assert summary["resumed_from"] == whole_steps(cloud)[-1]
        runs.assert_same_run(straight, output)


def test_drive_is_sent_one_checkpoint_at_a_time_and_pruned_once_they_arrive(late_drive, save_after):
    drive = late_drive()
    with open_run(output := drive.root / "run") as storage:
        for step in (1, 2, 3):
            save_after(10, drive, storage, step)
        assert steps_in(output) == [1]
        save_after(1000, drive, storage, 4)
        save_after(10, drive, storage, 5)
    assert steps_in(output) == [1, 4, 5]
    drive.now += 2000
    open_run(output).close()
    assert steps_in(output) == [4, 5]


def test_a_staged_run_is_spare_only_once_drive_has_had_time(late_drive):
    drive = late_drive()
    staged = runs.train(drive.root / "run", {"training.steps": 1}).folder
    assert not is_on_drive(staged)
    drive.now += 2 * DELAY_SECONDS
    assert is_on_drive(staged)


def test_the_last_line_says_to_flush_until_drive_has_had_time(late_drive, tmp_path, capsys, caplog):
    drive = late_drive()
    config = runs.write_config(tmp_path, runs.settings(drive.root / "run", {"training.steps": 2}))

    def last_line():
        assert run_command(["train", "--config", str(config)]) == 0
        return capsys.readouterr().out.splitlines()[-1]

    assert last_line().endswith("drive.flush_and_unmount()")
    with caplog.at_level(logging.INFO):
        runs.train(drive.root / "other", {"training.steps": 2})
    assert caplog.messages[-1].endswith("drive.flush_and_unmount()")
    drive.now += 3 * DELAY_SECONDS
    assert last_line().startswith("train:")


@pytest.mark.parametrize(("speed", "status"), [("1MB", "finished"), ("10B", "paused")])
def test_the_time_limit_allows_for_the_upload(late_drive, speed, status):
    changes = {"training.steps": 600, "hardware.time_limit": "15min"}
    run = runs.train(late_drive().root / "run", changes | {"checkpoint.drive_speed": speed})
    assert run.summary["status"] == status
