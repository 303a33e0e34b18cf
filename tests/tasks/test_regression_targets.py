"""`data.target_transform`, and programs that do not depend on the targets' scale."""

import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from sklearn import metrics

import jaxtrain
from jaxtrain import UserError
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.tasks.regression import Regression
from jaxtrain.tasks.task import ModelTraits
from tests.hf.tiny import configured, tiny_folder, write_preprocessor
from tests.run.runs import assert_same_weights, blobs, records, reviews, settings, train
from tests.tasks.test_metrics import labelled, task_of
from tests.training.compiled import lowered

LOG = {"task": "regression", "data.target_transform": "log1p"}


@pytest.mark.core
def test_it_learns_the_logarithm_and_speaks_in_the_targets_units(tmp_path, capsys):
    x = blobs(32)[0]
    y = np.exp(x[:, 0] + 5, dtype=np.float64).round()
    changes = {"training": {"steps": 3, "metrics": ["rmsle"]}, "logging.every": 1}
    run = train(tmp_path / "log", changes | LOG, train=(x, y), validation=(x, y))
    assert f"-> {y[0]:g}\n" in capsys.readouterr().err
    by_hand = train(tmp_path / "hand", changes | {"task": "regression"}, train=(x, np.log1p(y)))
    assert_same_weights(run.folder, by_hand.folder, 1e-6)
    np.testing.assert_allclose(records(run.folder), records(by_hand.folder), rtol=1e-5)

    guesses, scores = run.predict(x), run.summary["validation"]
    np.testing.assert_allclose(guesses, np.expm1(by_hand.predict(x)), rtol=1e-5)
    expected = {
        "loss": metrics.mean_squared_log_error(y, guesses),
        "rmsle": metrics.root_mean_squared_log_error(y, guesses),
        "rmse": metrics.root_mean_squared_error(y, guesses),
        "mae": metrics.mean_absolute_error(y, guesses),
        "r2": metrics.r2_score(y, guesses),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    # A step takes all the rows, so its running figures are those of the evaluation before it.
    running, held_out = (records(run.folder, s, ["loss", "mae"]) for s in ("train", "validation"))
    np.testing.assert_allclose(running[1:], held_out[:-1], rtol=1e-4)

    run.export(tmp_path / "model.stablehlo", "stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    np.testing.assert_allclose(exported.call(x)[:, 0], guesses, rtol=1e-4)


def test_a_target_with_no_logarithm_is_refused_with_its_row(tmp_path):
    (file := tmp_path / "a.csv").write_text("x,label\n1,3\n2,-0.5\n3,-1\n4,8\n")
    with pytest.raises(UserError, match=r"line 4: the target is -1, and log1p needs one above -1"):
        train(tmp_path / "run", LOG, train=file)


@pytest.mark.parametrize("kind", ["scaled", "log1p"])
@pytest.mark.parametrize("has_bias", [True, False])
def test_outputs_for_undoes_predict(kind, has_bias):
    task = task_of(Regression, np.zeros(2), np.ones(2))
    target = ScaledTarget(kind=kind, columns=["a", "b"], mean=[3, -0.5], std=[2, 0.1])
    encoder = task.encoder.model_copy(update={"target": target})
    task = replace(task, encoder=encoder, traits=ModelTraits(head_has_bias=has_bias))
    outputs = np.random.default_rng(0).normal(size=(5, 2))
    np.testing.assert_allclose(
        task.outputs_for(task.predict(None, lambda _: outputs).values), outputs
    )


def test_a_model_of_logarithms_is_scored_on_its_negative_predictions_too():
    task = task_of(Regression, np.zeros(1), np.ones(1))
    target = ScaledTarget(kind="log1p", columns=["a"], mean=[0], std=[1])
    config = settings("run", LOG | {"training.monitor": "rmsle"})
    task = replace(task, config=config, encoder=task.encoder.model_copy(update={"target": target}))
    truth, outputs = np.array([[0.0], [1], [2]]), np.array([[-2.0], [1], [-0.5]])
    ours = task.scores(outputs, labelled(np.log1p(truth).astype(np.float32)))
    expected = metrics.root_mean_squared_log_error(truth, np.expm1(outputs))
    assert [ours["rmsle"], ours["loss"] ** 0.5] == pytest.approx([expected] * 2)


@pytest.mark.slow
def test_a_saved_head_gives_the_logarithm_and_says_so(tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    data = {"text": reviews(8)[0], "price": [3.0**n for n in range(8)]}
    model = {
        "pretrained": str(tiny_folder(tmp_path / "base", "gpt2", n_layer=1))
    }  # It has no bias.
    changes = LOG | {"model": model, "data.target": "price", "training.steps": 2}
    run = train(tmp_path / "run", changes, train=data, validation=data)
    guesses, folder = run.predict(data), tmp_path / "plain"
    assert run.summary["validation"]["mae"] == pytest.approx(
        metrics.mean_absolute_error(data["price"], guesses), rel=1e-4
    )
    shutil.copytree(run.folder / "model", folder, ignore=shutil.ignore_patterns("*jaxtrain*"))
    theirs = AutoModelForSequenceClassification.from_pretrained(folder)
    tokens = AutoTokenizer.from_pretrained(folder)(data["text"][0], return_tensors="pt")
    assert theirs.config.id2label == {0: "log1p(price)"}
    assert torch.expm1(theirs(**tokens).logits).item() == pytest.approx(guesses[0], rel=1e-4)
    np.testing.assert_allclose(jaxtrain.load(folder).predict(data["text"]), guesses, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "changes"), [("bert", LOG), ("gpt2", {"task": "regression"})])
def test_programs_are_the_same_whatever_the_mean_and_deviation(tmp_path, family, changes):
    configured(tmp_path, family)
    write_preprocessor(tmp_path, family)
    config = settings(tmp_path / "run", changes, model={"pretrained": str(tmp_path)})
    first, second = (
        lowered(config, splits=dict.fromkeys(["train", "validation"], (reviews(8)[0], targets)))
        for targets in (np.arange(8.0), 1000 + np.arange(8.0) ** 2)
    )
    assert len(first) == 2 and first == second
