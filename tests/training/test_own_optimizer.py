"""`optimizer=`: any Optax optimiser trains as it would in a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain
from jaxtrain import UserError
from jaxtrain.config.load import resolve
from jaxtrain.data.order import ExampleOrder
from jaxtrain.training.own_optimizer import OwnOptimizer, try_out
from tests.run.runs import (
    assert_same_run,
    assert_same_weights,
    blobs,
    records,
    reviews,
    settings,
    train,
    train_until,
    weights,
)
from tests.run.test_arithmetic import Linear
from tests.training.compiled import lowered

SHAPES = {"a/kernel": jax.ShapeDtypeStruct((2, 2), jnp.float32)}


def bent(rate):
    """Not linear in the rate, and with a random key in its state."""
    return optax.chain(optax.add_noise(1e-4, 0.5, key=3), optax.lamb(rate), optax.clip(rate**2))


@pytest.mark.slow
@pytest.mark.core
def test_it_follows_warm_up_schedule_and_plateau_as_plain_optax_would(tmp_path):
    x, y = blobs(32)
    changes = {
        "optimizer": {"learning_rate": 0.3, "warmup": 2, "schedule": "linear", "clip_norm": 0.5},
        "training": {"steps": 12, "batch_size": 8, "restore_best": False},
        "training.plateau": {"factor": 0.5, "patience": 1},
        "logging.every": 1,
        "data.validation": 0.5,  # The arrays stand in for it.
    }
    given = {"model": Linear, "train": (x, y), "validation": (x, 1 - y), "optimizer": bent}
    train(tmp_path / "straight", changes, **given)

    rates = [0, 0.15, *(0.3 * (12 - step) / 10 / (1 + (step >= 8)) for step in range(2, 12))]
    assert [rate for *_, rate in records(tmp_path / "straight")] == pytest.approx(rates)

    def loss(params, rows):
        logits = x[rows] @ params["kernel"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

    params = {"kernel": jnp.zeros((4, 2))}
    state, order = bent(0.3).init(params), ExampleOrder(32, 8, 0)
    for step, rate in enumerate(rates):
        gradients, _ = optax.clip_by_global_norm(0.5).update(
            jax.grad(loss)(params, order.at(step)), ()
        )
        updates, state = bent(rate).update(gradients, state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(
        weights(tmp_path / "straight")["kernel"], params["kernel"], atol=1e-6
    )

    train_until(5, tmp_path / "stopped", changes, **given)
    for other, cause in (
        (None, "an optimiser of your own, and none is given"),
        (optax.adam, "your optimiser has arrays of other"),
    ):
        with pytest.raises(UserError, match=f"(?s)cannot continue.*{cause}.*restart=True"):
            train(tmp_path / "stopped", changes, **given | {"optimizer": other})
    train(tmp_path / "stopped", changes, **given | {"optimizer": lambda peak: bent(peak)})
    assert_same_run(tmp_path / "straight", tmp_path / "stopped")
    loaded = jaxtrain.load(tmp_path / "stopped", model=Linear)
    assert loaded.predict(x).tolist() == (x @ params["kernel"]).argmax(1).tolist()


@pytest.mark.slow
def test_stacks_and_devices_do_not_change_the_weights_and_a_run_moves_between_them(tmp_path):
    def build(rate):
        """One norm over all the layers, one for each weight, and a choice by name."""
        chosen = lambda params: {path: "layers/1/" in path for path in params}  # noqa: E731
        lars = optax.lars(rate, 0.1, chosen, trust_coefficient=1, trust_ratio_mask=matrices)
        return optax.chain(optax.clip_by_global_norm(0.1), lars)

    def matrices(params):
        return {path: each.ndim == 2 for path, each in params.items()}

    model = {"name": "gpt", "vocabulary": 280, "embedding": 16, "layers": 2, "heads": 2}
    changes = {"model": model, "task": "causal_lm", "logging.every": 1}
    changes |= {"optimizer": {"learning_rate": 0.05, "layer_decay": 0.5}}
    changes |= {"training": {"steps": 4, "batch_size": 8, "ema": 0.5}}
    given = {"train": {"text": reviews(8)[0]}, "optimizer": build}
    assert not train(tmp_path / "one", changes, **given).summary["plan"]["scan"]
    train_until(2, tmp_path / "moved", changes, **given)
    stacked = {"hardware": {"remat": True, "sharding": "fsdp"}}
    assert train(tmp_path / "moved", changes | stacked, devices=8, **given).summary["plan"]["scan"]
    assert_same_weights(tmp_path / "one", tmp_path / "moved", 1e-5)


def test_the_rate_and_the_length_are_not_in_the_program(tmp_path):
    first, second = (
        lowered(
            settings(tmp_path, {"optimizer": {"learning_rate": rate, "schedule": "cosine"}} | more),
            optimizer=optax.lamb,
        )
        for rate, more in ((0.1, {"training.steps": 5}), (0.003, {"training.steps": 700}))
    )
    assert first and first == second


@pytest.mark.core
@pytest.mark.parametrize(
    "build",
    [
        lambda rate: optax.MultiSteps(optax.adam(rate), 2),
        optax.inject_hyperparams(optax.sgd),
        optax.contrib.schedule_free_sgd,
    ],
)
def test_unusual_states_take_the_steps_that_optax_does(build):
    try_out(build, SHAPES, resolve(settings("run", {"optimizer.warmup": 2}), 1))
    own, plain = OwnOptimizer(build, None), build(0.1)
    params, gradients = {"a/kernel": jnp.eye(2)}, {"a/kernel": jnp.ones((2, 2))}
    ours, theirs, update = own.init(params, 7.0), plain.init(params), jax.jit(own.update)
    for _ in range(2):
        found, ours = update(gradients, ours, params, 0.1)
        expected, theirs = jax.jit(plain.update)(gradients, theirs, params)
    assert found["a/kernel"].any()
    np.testing.assert_allclose(found["a/kernel"], expected["a/kernel"], rtol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "changes", "message"),
    [
        (optax.lamb(1e-3), {}, "built already.*lambda rate: optax.lamb"),
        (optax.MultiSteps, {}, "is the class MultiSteps.*lambda rate"),
        ("lamb", {}, "config's optimizer section"),
        (lambda: optax.lamb(1e-3), {}, "failed when given the rate.*lambda rate"),
        (lambda rate: optax.lamb, {}, "returned a function"),
        (lambda rate: optax.lamb(1e-3), {}, "does not use the rate"),
        (optax.rprop, {"optimizer.warmup": 2}, "only at the start"),
        (optax.lbfgs, {}, "no loss value"),
        (lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.5), {}, "second set of weights"),
        (optax.lamb, {"optimizer.name": "adamw"}, "optimizer.name is for the built-in"),
        (optax.lamb, {"optimizer.weight_decay": 0.1}, "optimizer.weight_decay is for"),
        (optax.lamb, {"optimizer.betas": [0.9, 0.9]}, "optimizer.betas is for"),
    ],
)
def test_a_wrong_form_is_shown_the_right_one(tmp_path, optimizer, changes, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, changes, train=blobs(8), optimizer=optimizer)


def test_pytorchs_optimisers_are_named_as_such(tmp_path):
    torch = pytest.importorskip("torch")
    for optimizer in (torch.optim.SGD, torch.optim.SGD([torch.zeros(1)])):
        with pytest.raises(UserError, match="is from torch, not Optax"):
            train(tmp_path, optimizer=optimizer)


@pytest.mark.parametrize("folds", [None, 2])
def test_the_runs_files_name_no_other_optimiser(tmp_path, folds):
    changes = {"data.folds": folds, "training.steps": 2, "logging.tensorboard": True}
    changes["optimizer.learning_rate"] = 0.02
    train(tmp_path, changes, train=blobs(32), optimizer=optax.lamb)
    names = "config.yaml", "report.html", "events.*"
    for files in ([*tmp_path.rglob(name)] for name in names):
        assert files and not any(b"adamw" in file.read_bytes() for file in files)
    assert "learning_rate: 0.02" in (tmp_path / "config.yaml").read_text()
