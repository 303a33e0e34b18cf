"""The same command continues a run, and ends where a straight one does."""

import asyncio
import json
import shutil
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain import JaxtrainError, UserError
from jaxtrain.hardware.planner import peak_bytes
from jaxtrain.loading.own_code import OwnCode
from jaxtrain.training.evaluation import Evaluator
from tests.checkpoints.faults import damage, full_disk, largest_file
from tests.run.runs import (
    assert_same_run,
    assert_same_weights,
    blobs,
    interrupt_at,
    records,
    saved_steps,
    summary,
    train,
    train_until,
    weights,
)

SMALL = {
    "model.dropout": 0.3,
    "data.limit": 25,
    "data.validation": 0.2,
    "optimizer.schedule": "cosine",
    "optimizer.warmup": 2,
    "training.batch_size": 4,
    "logging.every": 1,
}
CONSTANT = SMALL | {"optimizer.schedule": "constant"}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight"), SMALL).folder


@pytest.mark.core
def test_a_run_stopped_twice_is_the_straight_run(straight, tmp_path):
    train_until(5, tmp_path, SMALL)  # The evaluation of step 5 is cut short, and redone.
    assert records(tmp_path, "validation") == []
    train_until(7, tmp_path, SMALL)
    run = train(tmp_path, SMALL)
    assert (run.summary["status"], run.summary["resumed_from"]) == ("finished", 7)
    assert [step for step, _, _ in records(tmp_path)] == list(range(1, 16))
    assert_same_run(straight, tmp_path)


def test_quitting_before_the_first_checkpoint_blocks_nothing(straight, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, SMALL, callbacks=[interrupt_at(2)] * 2)
    assert saved_steps(tmp_path) == []
    train(tmp_path, SMALL)
    assert_same_run(straight, tmp_path)


class Counting(nnx.Module):
    """Counts how often it has trained on each row."""

    def __init__(self, spec, rngs):
        self.seen = nnx.BatchStat(jnp.zeros(20))
        self.head = nnx.Linear(20, spec.outputs, rngs=rngs)

    def __call__(self, x):
        self.seen[...] = self.seen[...] + x.sum(axis=0)
        return self.head(x)


def test_each_row_is_seen_once_an_epoch_across_stops(tmp_path):
    run = {"model": Counting, "train": (np.eye(20, dtype=np.float32), np.arange(20) % 2)}
    changes = {"training.batch_size": 4, "logging.every": 1}
    train_until(5, tmp_path, changes, **run)
    train_until(7, tmp_path, changes, **run)
    train(tmp_path, changes, **run)
    assert weights(tmp_path)["seen"].tolist() == [3] * 20


class Clock(nnx.Module):
    """Knows its step, and has a weight that plain SGD lowers by the learning rate at each."""

    def __init__(self, spec, rngs):
        self.steps, self.weight = nnx.BatchStat(jnp.zeros((), int)), nnx.Param(jnp.zeros(()))
        self.deterministic = False


def scripted(losses, changes):
    """The arguments of a run with one step an epoch, and these validation losses."""

    def loss(model, batch):
        rows = jnp.ones(len(batch["inputs"]))
        if model.deterministic:
            return rows * jnp.array(losses)[model.steps[...] - 1], {}
        model.steps[...] = model.steps[...] + 1
        return rows * model.weight[...], {}

    x = np.zeros((2, 1), np.float32)
    common = {"task": "custom", "training.epochs": len(losses), "optimizer.name": "sgd"}
    common |= {"data.validation": "given"}
    return {"changes": common | changes, "model": Clock, "loss": loss, "train": x, "validation": x}


def test_patience_survives_a_stop_and_an_early_stopped_run_stays_stopped(tmp_path, caplog):
    run = scripted([1.0, 2, 2, 2, 0, 0], {"training.early_stopping": {"patience": 3}})
    train_until(3, tmp_path, split="validation", **run)
    outcome = train(tmp_path, **run).summary
    assert (outcome["status"], outcome["steps"], outcome["best_step"]) == ("early_stopped", 4, 1)
    assert outcome["validation"]["loss"] == 1
    assert weights(tmp_path)["steps"] == 1

    run["changes"]["training.epochs"] = 9
    assert train(tmp_path, **run).summary == outcome
    assert "stopped early at step 4, so there is nothing to do" in caplog.text


def test_a_plateau_lowers_the_rate_as_in_a_straight_run(tmp_path):
    run = scripted(
        [1.0] * 6,
        {"training.plateau": {"factor": 0.5, "patience": 2}, "training.restore_best": False},
    )
    for step in range(1, 6):
        train_until(step, tmp_path, split="validation", **run)
    train(tmp_path, **run)
    rates = [1e-3, 1e-3, 1e-3, 5e-4, 5e-4, 2.5e-4]
    assert [rate for _, _, rate in records(tmp_path)] == rates
    assert weights(tmp_path)["weight"] == pytest.approx(-sum(rates))


def test_the_best_and_the_latest_both_survive(tmp_path):
    run = scripted([0.1, 0.5, 0.6, 0.7], {"checkpoint": {"every": 1, "keep": 1}})
    assert train(tmp_path, **run).summary["validation"]["loss"] == pytest.approx(0.1)
    assert saved_steps(tmp_path) == [1, 4]
    assert weights(tmp_path)["steps"] == 1


def test_a_last_step_off_the_schedule_can_be_best_but_is_not_recorded(tmp_path):
    run = train(tmp_path, **scripted([9.0, 3, 9, 2, 1], {"training.evaluate_every": 2}))
    assert records(tmp_path, "validation", ["step"]) == [(2,), (4,)]
    assert run.summary["validation"]["loss"] == 1
    assert weights(tmp_path)["steps"] == 5


def grown(steps, last_on_schedule=2.0):
    """Its loss is least at step 3, which is off the schedule, unless step 8 does better."""
    changes = {"training.evaluate_every": 2, "training.epochs": steps, "logging.every": 1}
    changes |= {"checkpoint.every": 1, "checkpoint.keep": 1}
    return scripted([9.0, 3, 1, 4, 9, 2.5, 9, last_on_schedule, 9], changes)


@pytest.mark.parametrize(("later", "kept", "loss"), [(2.0, 3, 1), (0.5, 8, 0.5)])
def test_a_best_ending_off_the_schedule_outlives_growth(tmp_path, later, kept, loss):
    def fail(record):
        raise RuntimeError

    train(tmp_path, **grown(3, later))
    with pytest.raises(RuntimeError):  # Before it saves, and after it has replaced the summary.
        train(tmp_path, callbacks=[fail], **grown(9, later))
    train_until(5, tmp_path, **grown(9, later))
    assert weights(tmp_path)["steps"] == 3
    run = train(tmp_path, **grown(9, later))
    assert weights(tmp_path)["steps"] == run.summary["best_step"] == kept
    assert run.summary["validation"]["loss"] == loss
    assert saved_steps(tmp_path) == [kept, 9]
    assert records(tmp_path, "validation", ["step"]) == [(2,), (4,), (6,), (8,)]


def test_a_lost_ending_gives_way_to_the_best_on_the_schedule(tmp_path):
    train(tmp_path, **grown(3))
    train(tmp_path, **grown(5))
    shutil.rmtree(tmp_path / "checkpoints" / "3")
    shutil.rmtree(tmp_path / "model")
    assert train(tmp_path, **grown(9)).summary["model_step"] == weights(tmp_path)["steps"] == 8


@pytest.mark.parametrize("changes", [{}, {"training.ema": 0.5}])
def test_a_best_whose_checkpoint_is_lost_is_taken_from_the_model(unrecorded, tmp_path, changes):
    for name in ("whole", "lost"):
        train(tmp_path / name, **scripted([1.0, 2, 3], changes))
    shutil.rmtree(tmp_path / "lost/checkpoints/1")
    for name in ("whole", "lost"):
        assert train(tmp_path / name, **scripted([1.0, 2, 3, 4], changes)).summary["best_step"] == 1
    assert_same_run(tmp_path / "whole", tmp_path / "lost")


@pytest.mark.product
@pytest.mark.parametrize("later", ["mirror", "mirror, in part", "output", "drive"])
def test_an_older_copy_never_replaces_a_model_whose_checkpoints_were_deleted(
    tmp_path, monkeypatch, later
):
    monkeypatch.setenv("JAXTRAIN_DRIVE", str(tmp_path / "drive"))
    output, mirror = tmp_path / "run", tmp_path / "mirror"
    if later == "drive":
        (tmp_path / "drive/MyDrive").mkdir(parents=True)
        output = mirror = tmp_path / "drive/MyDrive/run"
    mirrored = SMALL | {"checkpoint.mirror": str(mirror)}
    first, longer = SMALL if later == "drive" else mirrored, {"training.steps": 9}
    train(output, first | {"training.steps": 4})
    ahead = output if later == "output" else mirror
    if later == "output":
        train(output, SMALL | longer)
    else:
        train(tmp_path / "another machine", mirrored | longer)
    if later.endswith("in part"):
        for folder in (ahead / "checkpoints").iterdir():
            largest_file(folder).unlink()
    else:
        shutil.rmtree(ahead / "checkpoints")
    shutil.copytree(ahead, tmp_path / "before")
    with pytest.raises(UserError, match=r"after 9 steps.*at step 4|9 steps -> 4"):
        train(output, first | {"training.steps": 4})
    assert_same_weights(ahead, tmp_path / "before")
    assert summary(ahead)["steps"] == 9


def test_the_last_step_is_saved_before_it_is_evaluated(tmp_path, monkeypatch):
    monkeypatch.setattr(Evaluator, "score", lambda *_, **__: sys.exit())
    with pytest.raises(SystemExit):
        train(tmp_path, **scripted([1.0] * 3, {"training.evaluate_every": 9}))
    assert saved_steps(tmp_path) == [3]


@pytest.mark.parametrize("shorter", [{"training.epochs": 1}, {"training.steps": 9}])
def test_a_shorter_run_is_refused_before_the_mirror_is_fetched(tmp_path, shorter):
    changes = SMALL | {"training.epochs": 2, "checkpoint.mirror": str(tmp_path / "drive")}
    train(tmp_path / "lost", changes)
    with pytest.raises(UserError, match=r"10 steps -> \d; a run can only grow"):
        train(tmp_path / "new", changes | shorter)
    assert not (tmp_path / "new").exists()


def test_a_finished_run_is_left_alone_until_it_grows(tmp_path, caplog):
    short = CONSTANT | {"training.steps": 7}
    first = train(tmp_path / "grown", short).summary
    assert train(tmp_path / "grown", short).summary == first
    assert "finished at step 7, so there is nothing to do" in caplog.text
    with pytest.raises(UserError, match="can only grow"):
        train(tmp_path / "grown", CONSTANT | {"training.steps": 6})

    train(tmp_path / "grown", CONSTANT)
    assert "grows from 7 to 15 steps" in caplog.text
    train(tmp_path / "straight", CONSTANT)
    assert_same_run(tmp_path / "straight", tmp_path / "grown")


def test_growing_stretches_the_decay_and_keeps_the_warm_up(tmp_path):
    changes = {"optimizer.schedule": "linear", "optimizer.warmup": 0.5, "logging.every": 1}
    train(tmp_path, changes | {"training.steps": 4})
    train(tmp_path, changes | {"training.steps": 10})
    expected = [0, 0.5, 1, 0.5] + [(10 - step) / 8 for step in range(4, 10)]
    assert [1000 * rate for _, _, rate in records(tmp_path)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"optimizer.learning_rate": 0.5}, "optimizer.learning_rate: 0.001 -> 0.5"),
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"model.dropout": None}, "model.dropout: 0.3 -> 0.0"),
        ({"training.batch_size": 5}, "training.batch_size: 4 -> 5"),
        ({"model": {"name": "cnn"}}, "model.name: 'mlp' -> 'cnn'"),
        ({"training.early_stopping": {}}, "training.early_stopping.patience: None -> 5"),
        ({"data.validation": None}, "data.validation: 0.2 -> None"),
        ({"data.test": "sklearn:digits"}, "data.test: added"),
    ],
)
def test_a_changed_config_is_refused_with_the_difference(straight, change, shown):
    before = {path: path.read_bytes() for path in straight.glob("*.*")}
    with pytest.raises(UserError) as refusal:
        train(straight, SMALL | change)
    assert shown in str(refusal.value)
    assert before == {path: path.read_bytes() for path in straight.glob("*.*")}


def test_changed_data_is_refused_and_moved_data_is_not(tmp_path):
    x, y = blobs(12)
    np.savez(tmp_path / "first.npz", x=x, y=y)
    train(tmp_path / "run", {"data.train": tmp_path / "first.npz", "training.epochs": 1})
    moved = (tmp_path / "first.npz").rename(tmp_path / "moved.npz")
    (tmp_path / "run").rename(tmp_path / "moved run é")
    assert train(tmp_path / "moved run é", {"data.train": moved}).summary["resumed_from"] == 1
    np.savez(moved, x=x + 1, y=y)
    with pytest.raises(UserError, match=r"data\.train: has other content"):
        train(tmp_path / "moved run é", {"data.train": moved, "training.epochs": 4})


def test_restart_moves_the_old_run_aside(straight, tmp_path):
    shutil.copytree(straight, tmp_path / "run")
    run = train(tmp_path / "run", SMALL | {"seed": 1}, restart=True)
    [aside] = set(tmp_path.iterdir()) - {run.folder}
    assert run.summary["resumed_from"] is None
    assert_same_run(straight, aside)


def test_a_run_keeps_the_defaults_that_it_started_with(tmp_path, monkeypatch):
    train(tmp_path, {"training.steps": 1})
    monkeypatch.setitem(jaxtrain.config.load._FROM_SCRATCH, "learning_rate", 0.5)
    train(tmp_path, {"training.steps": 2})
    assert records(tmp_path, keys=["learning_rate"]) == [(1e-3,), (1e-3,)]


@pytest.fixture
def unrecorded(monkeypatch):
    """Like those of the release, the runs record nothing of their loss, so it can be edited."""
    monkeypatch.setattr(OwnCode, "of", lambda *arguments: OwnCode())


@pytest.mark.parametrize(
    ("losses", "kept"), [([10.0, 20, 15, 5, 30], 4), ([10.0, 20, 15, 12, 30], 1)]
)
def test_a_loss_on_another_scale_is_compared_with_the_best_on_that_scale(
    tmp_path, unrecorded, caplog, losses, kept
):
    changes = {"training.early_stopping": {"patience": 4}}
    train(tmp_path, **scripted([1.0, 2], changes))
    outcome = train(tmp_path, **scripted(losses, changes)).summary
    assert "The weights of step 1 now have a loss of 10, not 1." in caplog.text
    assert weights(tmp_path)["steps"] == outcome["best_step"] == kept
    assert outcome["validation"]["loss"] == min(losses)
    assert outcome["status"] == ("finished" if kept == 4 else "early_stopped")


def test_a_best_ending_is_scored_again_too(unrecorded, tmp_path):
    train(tmp_path, **grown(3))
    run = scripted([90.0, 30, 10, 40, 90, 5, 90, 20, 90], grown(9)["changes"])
    train_until(7, tmp_path, **run)
    assert train(tmp_path, **run).summary["validation"]["loss"] == 5


def test_an_ending_of_the_old_scale_is_not_compared_with_a_later_one(unrecorded, tmp_path, caplog):
    train(tmp_path, **grown(3))
    for steps in (5, 9):
        caplog.clear()
        run = scripted([90.0, 30, 10, 40, 5, 25, 90, 20, 90], grown(steps)["changes"])
        assert train(tmp_path, **run).summary["validation"]["loss"] == 5
        assert ("now have a loss" in caplog.text) == (steps == 5)
    assert weights(tmp_path)["steps"] == 5


@pytest.mark.parametrize("fate", ["damaged", "nan"])
def test_a_best_that_cannot_be_scored_again_gives_way(unrecorded, tmp_path, fate):
    train(tmp_path, **scripted([1.0, 2], {}))
    if fate == "damaged":
        (tmp_path / "checkpoints/1/manifest.json").unlink()
        shutil.rmtree(tmp_path / "model")
    assert train(tmp_path, **scripted([np.nan, 20, 8, 30], {})).summary["model_step"] == 3


def test_the_latest_stands_in_for_a_damaged_best_and_patience_is_measured_from_it(
    unrecorded, tmp_path
):
    patient = {"training.early_stopping": {"patience": 3}}
    for name, losses, best in ("a", [10.0, 20, 9, 8, 7, 6], 6), ("b", [1.0, 2, 30, 40], 2):
        train(tmp_path / name, **scripted([1.0, 2], patient))
        (tmp_path / name / "checkpoints/1/manifest.json").unlink()
        shutil.rmtree(tmp_path / name / "model")
        assert train(tmp_path / name, **scripted(losses, patient)).summary["model_step"] == best


def test_a_pruned_best_does_not_come_back_when_its_ending_moves_slightly(unrecorded, tmp_path):
    changes = {"training.evaluate_every": 2, "checkpoint.every": 1}
    losses = np.array([9, 1.0, 0.998, 4, 9, 5, 9, 6, 9])
    for each in losses[:3], losses[:5], losses * 1.005:
        assert train(tmp_path, **scripted([*each], changes)).summary["model_step"] == 3


def test_an_ending_that_was_pruned_is_not_called_damaged(tmp_path, caplog):
    for steps in (3, 8, 9):
        train(tmp_path, **grown(steps, 0.5))
    assert "damaged" not in caplog.text


def test_a_slight_change_of_scale_counts_too(unrecorded, tmp_path):
    train(tmp_path, **scripted([1.0, 2], {}))
    assert train(tmp_path, **scripted([1.009, 2, 1.002], {})).summary["best_step"] == 3


def test_a_failed_run_shows_the_scores_of_the_model_that_it_kept(tmp_path):
    def fail(record):
        if (record["step"], record["split"]) == (4, "train"):
            raise RuntimeError

    with pytest.raises(RuntimeError):
        train(tmp_path, **scripted([3.0, 1.25, 7, 9], {"logging.every": 1}), callbacks=[fail])
    assert weights(tmp_path)["steps"] == 2
    assert summary(tmp_path)["validation"]["loss"] == 1.25
    assert "Failed after step 4, last saved at step 2" in (tmp_path / "report.html").read_text()


def test_a_run_that_writes_no_predictions_leaves_the_users_alone(tmp_path):
    train(tmp_path, {"data.limit": 20, "training.steps": 1})
    (tmp_path / "validation_predictions.csv").write_text("row,prediction")
    train(tmp_path, {"data.limit": 20, "training.steps": 2})
    assert (tmp_path / "validation_predictions.csv").read_text() == "row,prediction"


@pytest.mark.parametrize("mirror_is_ahead", [False, True])
def test_notes_added_to_the_predictions_are_kept(tmp_path, mirror_is_ahead):
    run, file = tmp_path / "run", tmp_path / "run" / "validation_predictions.csv"
    changes = CONSTANT | {"training.restore_best": False, "checkpoint.mirror": str(tmp_path / "m")}
    train(run, changes | {"training.steps": 1})
    if mirror_is_ahead:
        train(tmp_path / "elsewhere", changes | {"training.steps": 2})
    else:
        changes.pop("checkpoint.mirror")
    edited = file.read_text().replace("\n", ",note\n")
    file.write_text(edited)
    train(run, changes | {"training.steps": 3})
    assert "note" not in file.read_text()
    assert [path.read_text() for path in tmp_path.glob("*/replaced/*/*")] == [edited]


def test_predictions_and_mistakes_do_not_outlive_their_model(tmp_path):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    changes = CONSTANT | {"training.restore_best": False, "checkpoint.mirror": str(mirror)}

    def sizes(folder):
        rows = (folder / "validation_predictions.csv").read_text().splitlines()
        return len(rows), bool(json.loads((folder / "mistakes.json").read_text()))

    train(run, changes | {"training.steps": 1})
    before = sizes(run)
    assert all(before)
    train_until(3, run, changes | {"training.steps": 4})
    assert sizes(run) == sizes(mirror) == (0, False)
    train(run, changes | {"training.steps": 4})
    assert sizes(run) == sizes(mirror) == before
    assert not [*tmp_path.glob("*/replaced")]


@pytest.mark.product
@pytest.mark.parametrize("how", ["missing", "empty", "altered"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(straight, tmp_path, caplog, how):
    changes = SMALL | {"checkpoint.every": 2, "logging.tensorboard": True}
    train_until(12, tmp_path, changes)
    damage(largest_file(tmp_path / "checkpoints" / "12"), how)
    assert train(tmp_path, changes).summary["resumed_from"] == 10
    assert "step 12 is damaged" in caplog.text
    assert_same_run(straight, tmp_path)

    events = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    files = (tmp_path / "tensorboard").rglob("events.*")
    seen = Counter(
        (file.parent, value.tag, event.step)
        for file in files
        for event in events.EventFileLoader(str(file)).Load()
        for value in event.summary.value
        if "loss" in value.tag
    )
    assert len(seen) == 15 + 3
    assert set(seen.values()) == {1}


def test_when_every_checkpoint_is_damaged_nothing_is_overwritten(straight, tmp_path):
    run = shutil.copytree(straight, tmp_path / "run")
    for step in saved_steps(run):
        damage(largest_file(run / "checkpoints" / str(step)), "altered")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(JaxtrainError, match="Every checkpoint"):
        train(run, SMALL | {"training.epochs": 4})
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="checkpoints are gone"):
        train(run, SMALL | {"training.epochs": 4})


@pytest.mark.slow
def test_eight_devices_then_one_then_four_with_only_the_mirror(tmp_path):
    changes = SMALL | {
        "model.dropout": 0.0,
        "training.batch_size": None,
        "training.per_device_batch_size": 1,
    }
    changes |= {"training.epochs": 5, "hardware.sharding": "fsdp"}
    train(tmp_path / "straight", changes, devices=8)
    changes |= {"checkpoint.mirror": tmp_path / "mirror"}
    for devices, step in [(8, 4), (1, 8), (2, 10)]:
        train_until(step, tmp_path / "local", changes, devices=devices)
        shutil.rmtree(tmp_path / "local")
    run = train(tmp_path / "local", changes, devices=4)
    assert (run.summary["resumed_from"], run.summary["steps"]) == (10, 15)
    assert_same_weights(tmp_path / "straight", tmp_path / "local", 1e-4)
    np.testing.assert_allclose(
        records(tmp_path / "straight"), records(tmp_path / "local"), atol=1e-4
    )
    assert jaxtrain.load(tmp_path / "mirror").evaluate()["loss"] == pytest.approx(
        run.summary["validation"]["loss"], abs=1e-5
    )


@pytest.mark.core
def test_saves_work_in_a_running_event_loop_under_a_relative_path(tmp_path, monkeypatch):
    async def cell():
        return train("my runs/é", {"training.steps": 10, "checkpoint": {"every": 5, "keep": 5}})

    monkeypatch.chdir(tmp_path)
    assert asyncio.run(cell()).summary["status"] == "finished"
    assert saved_steps(tmp_path / "my runs" / "é") == [5, 10]


def test_a_full_disk_fails_the_run_and_spares_the_last_checkpoint(tmp_path):
    changes = {"model.hidden": [256], "training.steps": 2}
    train(tmp_path, changes)
    with full_disk(60_000), pytest.raises(JaxtrainError, match="Could not save step 4"):
        train(tmp_path, changes | {"training.steps": 4})
    assert summary(tmp_path)["status"] == "failed"
    assert train(tmp_path, changes | {"training.steps": 4}).summary["resumed_from"] == 2


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_run_that_diverges_stops_with_advice_and_keeps_its_checkpoint(tmp_path, precision):
    def loss(model, batch):
        model.steps[...] = model.steps[...] + 1
        # Float16 takes this for an overflow, and then float32 finds the same.
        factor = jnp.where(model.steps[...] > 5, jnp.nan, 1)
        return jnp.ones(len(batch["inputs"])) * model.weight[...] * factor, {}

    changes = {"task": "custom", "training.steps": 500, "hardware.precision": precision}
    with pytest.raises(JaxtrainError, match=r"diverged.*lower optimizer\.learning_rate"):
        train(
            tmp_path,
            changes | {"checkpoint.every": 4},
            model=Clock,
            loss=loss,
            train=np.zeros((2, 1)),
        )
    assert summary(tmp_path)["status"] == "failed"
    assert saved_steps(tmp_path)[0] >= 4
    assert np.isfinite(weights(tmp_path)["weight"])


@pytest.mark.slow
def test_a_time_limit_pauses_with_a_usable_model_and_no_test(tmp_path):
    changes = SMALL | {"data.test": "sklearn:digits", "hardware.time_limit": "1s"}
    run = train(tmp_path / "paused", changes)
    assert (run.summary["status"], run.summary["test"]) == ("paused", None)
    assert 0 < run.summary["steps"] < 15
    assert run.predict(np.zeros((3, 8, 8, 1), np.float32)).shape == (3,)
    while run.summary["status"] == "paused" and run.summary["steps"] < 6:
        run = train(tmp_path / "paused", changes)
    assert (
        train(tmp_path / "paused", changes | {"hardware.time_limit": None}).summary["test"][
            "examples"
        ]
        == 1797
    )
    train(tmp_path / "straight", SMALL)
    assert_same_run(tmp_path / "straight", tmp_path / "paused")


def test_continuing_holds_no_more_than_starting_and_a_finished_run_holds_nothing(tmp_path):
    def live_bytes():
        return sum(array.nbytes for array in jax.live_arrays() if array.shape == (64, 333))

    seen = []
    changes = {"model.hidden": [333], "logging.every": 1}
    for steps in (1, 2):
        run = train(
            tmp_path,
            changes | {"training.steps": steps},
            callbacks=[lambda _: seen.append(live_bytes())],
        )
        assert (run.summary["steps"], live_bytes()) == (steps, 0)
    assert seen == [3 * 64 * 333 * 4] * 2


@pytest.mark.product
@pytest.mark.parametrize("change", ["less memory", "a hungrier compiler"])
def test_a_plan_that_no_longer_fits_is_made_again(tmp_path, monkeypatch, caplog, change):
    changes = {"model.hidden": [256], "training.batch_size": 1024, "training.steps": 4}
    changes |= {"logging.every": 1, "optimizer.name": "sgd", "data.limit": 1024}
    limit = "jaxtrain.compiler.memory_limit"
    monkeypatch.setattr(limit, lambda *_: 10**7)
    train_until(2, tmp_path / "run", changes)
    first = summary(tmp_path / "run")["plan"]
    if change == "less memory":
        monkeypatch.setattr(limit, lambda *_: first["peak_bytes"] // 2)
    else:
        scale = 2 * 10**7 // first["peak_bytes"]
        monkeypatch.setattr("jaxtrain.training.planner.peak_bytes", lambda c: scale * peak_bytes(c))
    plan = train(tmp_path / "run", changes).summary["plan"]
    assert plan["microbatch_size"] < first["microbatch_size"] == 1024
    assert caplog.text.count("Planning again") == 1
    monkeypatch.undo()
    assert_same_weights(tmp_path / "run", train(tmp_path / "straight", changes).folder, 1e-6)
