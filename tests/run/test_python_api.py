"""`jaxtrain.train` and `jaxtrain.load`, with built-in models and the user's own."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import export
from sklearn import metrics

import jaxtrain
from jaxtrain import UserError
from tests.run.runs import blobs, on_devices, records, reviews, train, weights


class Net(nnx.Module):
    def __init__(self, spec, rngs):
        self.hidden = nnx.Linear(spec.input_shape[0], 16, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(16, spec.outputs or spec.input_shape[0], rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.hidden(x))))


FAST = {"optimizer.learning_rate": 0.02, "training.epochs": 10}


@pytest.mark.core
def test_your_own_module_trains_loads_and_predicts_any_number_of_rows(tmp_path):
    x, y = blobs(200, classes=3)
    x += 2 * y[:, None] - 4
    labels, seen = np.array(["no", "maybe", "yes"])[y], []
    run = train(
        tmp_path,
        FAST,
        devices=8,
        model=Net,
        train=(x, labels),
        validation=0.2,
        callbacks=[seen.append],
    )
    assert run.summary["validation"]["accuracy"] > 0.85
    assert seen == [
        json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    ]
    assert run.history["epoch"] == list(range(1, 11))
    assert run.plot().axes

    with pytest.raises(UserError, match="model=build"):
        jaxtrain.load(tmp_path).predict(x)
    with on_devices(1):
        loaded = jaxtrain.load(tmp_path, model=Net)
        predictions, probabilities = loaded.predict(x), loaded.predict(x, probabilities=True)
        assert loaded.predict(x[:1]).tolist() == predictions[:1].tolist()
        scores = loaded.evaluate((x, labels))
    np.testing.assert_allclose(probabilities, jax.nn.softmax(loaded.model(x)), atol=1e-5)
    assert scores["accuracy"] == metrics.accuracy_score(labels, predictions)
    assert scores["loss"] == pytest.approx(metrics.log_loss(labels, probabilities))


class Positioned(nnx.Module):
    """It holds a plain array, and does more than hand its backbone's output to its head."""

    def __init__(self, spec, rngs):
        self.offsets = jnp.arange(4.0)
        self.backbone = nnx.Linear(4, 8, rngs=rngs)
        self.head = nnx.Linear(8, spec.outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.backbone(x - self.offsets)))


@pytest.mark.core
def test_the_head_of_an_earlier_run_of_your_own_module_trains_through_its_call(tmp_path):
    x, y = blobs(20)
    train(tmp_path / "first", model=Positioned, train=(x, y))
    changes = {"model": {"pretrained": str(tmp_path / "first"), "freeze": "backbone"}}
    run = train(tmp_path / "head", changes, model=Positioned, train=(x, y), test=(x, y))
    assert run.summary["test"]["loss"] == pytest.approx(run.evaluate(x, y)["loss"], abs=1e-6)
    assert weights(tmp_path / "head")["offsets"].tolist() == [0, 1, 2, 3]


@pytest.mark.product
@pytest.mark.parametrize("place", ["~/first", "~/first/model", "file://{}/first"])
def test_your_own_module_starts_from_an_earlier_run_however_it_is_named(
    tmp_path, monkeypatch, place
):
    monkeypatch.setenv("HOME", str(tmp_path))
    own = {"model": Positioned, "train": blobs(20)}
    train(tmp_path / "first", {"seed": 1}, **own)
    before = weights(tmp_path / "first")
    changes = {"model": {"pretrained": place.format(tmp_path)}, "optimizer.learning_rate": 1e-9}
    train(tmp_path / "second", changes, **own)
    for path, array in weights(tmp_path / "second").items():
        np.testing.assert_allclose(array, before[path], atol=1e-6)

    shutil.rmtree(tmp_path / "first")  # The run has its own copy.
    run = train(tmp_path / "second", changes | {"training.epochs": 4}, **own)
    assert run.summary["resumed_from"] == 3


def test_a_run_does_not_turn_into_the_one_that_replaces_it(tmp_path):
    first = train(tmp_path / "run", train=blobs(8))
    losses, before = first.history["loss"], jaxtrain.load(tmp_path / "run").evaluate(blobs(8))
    assert (
        train(tmp_path / "run", {"seed": 1}, train=blobs(8), restart=True).history["loss"] != losses
    )
    assert first.history["loss"] == losses
    assert first.evaluate(blobs(8)) == before


def test_one_hot_targets_train_as_labels_do(tmp_path):
    x, y = blobs(30, classes=3)
    train(tmp_path / "labels", train=(x, y))
    train(tmp_path / "one-hot", train=(x, np.eye(3)[y]))
    assert records(tmp_path / "labels") == records(tmp_path / "one-hot")


def test_regression_reports_and_predicts_in_the_users_units(tmp_path):
    x, _ = blobs(200)
    y = np.stack([5e5 + 1e5 * x[:, 0], 0.01 * x[:, 1]], axis=1)
    run = train(tmp_path, FAST | {"task": "regression"}, train=(x, y), test=(x, y))
    predictions = run.predict(x)
    assert run.summary["test"]["r2"] == pytest.approx(metrics.r2_score(y, predictions), abs=1e-5)
    assert run.summary["test"]["r2"] > 0.95
    assert run.summary["test"]["rmse"] == pytest.approx(
        metrics.mean_squared_error(y, predictions) ** 0.5, rel=1e-3
    )

    run.export(tmp_path / "model.stablehlo", "stablehlo")
    served = export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    for rows in (1, 7):
        np.testing.assert_allclose(served.call(x[:rows]), predictions[:rows], rtol=1e-4, atol=1e-6)


def test_multi_label_classification_predicts_lists_of_labels(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    table = {"a": x[:, 0], "b": x[:, 1], "warm": (x[:, 0] > 0) * 1, "wet": (x[:, 1] > 0) * 1}
    run = train(
        tmp_path,
        FAST | {"data.target": ["warm", "wet"], "training.monitor": "roc_auc"},
        train=table,
        validation=0.2,
    )
    assert run.summary["validation"]["roc_auc"] > 0.98
    assert run.predict({"b": [2, -2, 2], "a": [2, -2, -2]}) == [["warm", "wet"], [], ["wet"]]


def reconstruct(model, batch):
    errors = model(batch["inputs"]) - batch["inputs"]
    return jnp.square(errors).mean(axis=1), {"mae": jnp.abs(errors).mean(axis=1)}


@pytest.mark.core
def test_a_custom_loss_needs_no_target_and_its_filler_is_masked(tmp_path):
    x, _ = blobs(37)
    changes = FAST | {"task": "custom", "training.monitor": "mae"}
    run = train(
        tmp_path, changes, devices=8, model=Net, loss=reconstruct, train=x, validation=x[:11]
    )
    errors = run.predict(x[:11]) - x[:11]
    assert run.summary["validation"]["loss"] == pytest.approx(np.square(errors).mean(), rel=1e-4)
    assert run.summary["validation"]["mae"] == pytest.approx(min(run.history["val_mae"]))
    assert run.evaluate(x[:11])["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)


def test_a_callback_stops_the_run_at_its_record(tmp_path):
    run = train(tmp_path, {"logging.every": 10}, callbacks=[lambda record: record["step"] == 20])
    assert (run.summary["status"], run.summary["steps"]) == ("early_stopped", 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": lambda spec, rngs: nnx.Linear(4, 1, rngs=rngs)}, "spec.outputs"),
        ({"model": lambda spec, rngs: None}, "Return an nnx.Module"),
        ({"model": nnx.Dropout(0.0)}, "Give a function"),
        (
            {"model": Net, "loss": lambda model, batch: (model(batch["inputs"]).mean(), {})},
            "one value per example",
        ),
        ({"changes": {"task": "custom"}}, "needs your loss"),
        ({"changes": {"training.monitor": "val_accuracy"}}, "Did you mean 'accuracy'"),
        ({"changes": {"training.class_weights": {"7": 2}}}, "no label is '7'"),
        ({"changes": {"model.freeze": ["nothing"]}}, "matches no parameter"),
        ({"changes": {"model.freeze": ["*"]}}, "nothing to train"),
        ({"changes": {"data.augment": ["flip"]}}, "is for images"),
        ({"changes": {"task": "masked_lm"}}, "cannot do task"),
        ({"changes": {"hardware.platform": "tpu"}}, "finds only"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_folder(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", train=blobs(8), **arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.product
@pytest.mark.parametrize("name", ["adam", "sgd", "adafactor", "lion", "muon"])
def test_every_optimiser_learns_and_continues(tmp_path, name):
    changes = {
        "optimizer": {"name": name, "learning_rate": 0.03, "weight_decay": 0.01, "clip_norm": 5}
    }
    train(tmp_path, changes | {"training.epochs": 1})
    losses = train(tmp_path, changes).history["loss"]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.slow
@pytest.mark.core
def test_an_lstm_learns_from_text_and_predicts_in_order(tmp_path):
    texts, labels = reviews(200)
    model = {"name": "lstm", "embedding": 8, "hidden": [8], "dropout": 0.1}
    run = train(tmp_path, FAST | {"model": model, "training.epochs": 4}, train=(texts, labels))
    assert run.predict(texts).tolist() == labels
    assert run.predict(texts[:3], features=True).shape == (3, 8)
    assert run.summary["tokens_per_second"] > run.summary["examples_per_second"]


def test_an_earlier_run_gives_its_backbone_and_keeps_its_head_if_the_labels_match(tmp_path):
    train(tmp_path / "first", FAST, train=blobs(40))
    before = weights(tmp_path / "first")
    changes = {
        "model": {"pretrained": str(tmp_path / "first"), "freeze": "backbone"},
        "optimizer.learning_rate": 1e-9,
    }
    train(tmp_path / "same", changes, train=blobs(40))
    train(tmp_path / "other", changes, train=blobs(40, classes=3))
    for path, array in weights(tmp_path / "same").items():
        np.testing.assert_allclose(array, before[path], atol=1e-6)
    assert weights(tmp_path / "other")["head/kernel"].shape == (16, 3)

    shutil.rmtree(tmp_path / "first")  # The run has its own copy.
    assert (
        train(
            tmp_path / "other", changes | {"training.epochs": 4}, train=blobs(40, classes=3)
        ).summary["resumed_from"]
        == 6
    )
    path = "backbone/layers/0/linear/kernel"
    np.testing.assert_array_equal(weights(tmp_path / "other")[path], before[path])


def test_a_profile_of_the_chosen_steps_is_written(tmp_path):
    train(tmp_path, {"training.steps": 8, "logging.profile": [3, 5]})
    assert list((tmp_path / "tensorboard" / "plugins" / "profile").glob("*/*.xplane.pb"))


def test_each_mistake_names_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxtrain.data.sources.limits.CHUNK_ROWS", 16)
    labels = np.random.default_rng(0).choice(["yes", "no"], 100)
    table = tmp_path / "noise.csv"
    table.write_text("x,label\n" + "".join(f"{i}.5,{label}\n" for i, label in enumerate(labels)))
    run = train(tmp_path / "run", {"data.train": str(table), "data.validation": 0.5})
    mistakes = json.loads((run.folder / "mistakes.json").read_text())
    assert len(mistakes) > 10
    for mistake in mistakes:
        line = int(mistake["place"].removeprefix(f"{table}, line "))
        assert table.read_text().splitlines()[line - 1] == f"{mistake['text']},{mistake['label']}"
        assert f"noise.csv, line {line}</p>" in (run.folder / "report.html").read_text()


def test_an_export_that_would_fill_the_host_is_refused(tmp_path, monkeypatch):
    run = train(tmp_path / "run", {"training.steps": 1})
    monkeypatch.setattr("jaxtrain.inference.export.free_host_memory", lambda: 20_000)
    with pytest.raises(UserError, match=r"allows 2\.9 kB of weights, and this model has 4\.8 kB"):
        run.export(tmp_path / "model.stablehlo", "stablehlo")
    assert not (tmp_path / "model.stablehlo").exists()


@pytest.mark.parametrize("edit", ["9,9,a\n", "9,9,a label that is new\n"])
def test_a_runs_validation_rows_are_scored_again_until_its_file_changes(tmp_path, edit):
    rows = [f"{a},{b},{'ab'[label]}\n" for (a, b), label in zip(*blobs(40, 2), strict=True)]
    (file := tmp_path / "a.csv").write_text("x,y,label\n" + "".join(rows))
    run = train(tmp_path / "run", {"data.train": str(file), "data.validation": 0.25})
    assert run.evaluate()["loss"] == pytest.approx(run.summary["validation"]["loss"])
    file.write_text(file.read_text() + edit)
    with pytest.raises(UserError, match="has changed, so its validation rows are unknown"):
        run.evaluate()
