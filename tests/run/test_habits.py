"""Modules written with other libraries' habits either train as meant, or are warned of."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from optax import sigmoid_binary_cross_entropy as binary_entropy

from jaxtrain import UserError
from jaxtrain.training.job import UserObjects, new_job
from tests.run.runs import assert_same_weights, blobs, settings, train

pytestmark = pytest.mark.core

X, Y = blobs(16)


def ending_in(last, **options):
    class Net(nnx.Module):
        def __init__(self, spec, rngs):
            self.head = nnx.Linear(4, spec.outputs or 1, rngs=rngs, **options)

        def __call__(self, x):
            return last(self.head(x))

    return Net


class PaddingMask(ending_in(None)):
    def __call__(self, x, mask=None):
        return self.head(x * (x != 0 if mask is None else mask))


class LinenSoftmax(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.softmax(nn.Dense(2)(x))


@pytest.mark.parametrize(
    ("build", "task", "said"),
    [
        (ending_in(nnx.softmax), "classification", "ends in a softmax"),
        (lambda spec, rngs: LinenSoftmax(), "classification", "ends in a softmax"),
        (ending_in(lambda x: nnx.sigmoid(x).astype("bfloat16")), "classification", "a sigmoid"),
        (ending_in(abs, param_dtype=jnp.bfloat16), "classification", "head/bias is bfloat16"),
        (ending_in(nnx.log_softmax), "classification", None),
        (ending_in(lambda x: nnx.softmax(x) * x), "classification", None),
        (ending_in(lambda x: x / jnp.linalg.norm(x, axis=1)[:, None]), "classification", None),
        (ending_in(nnx.sigmoid), "regression", "ends in a sigmoid"),
        (ending_in(lambda x: nnx.relu(x).squeeze()), "regression", "ends in a relu"),
        (ending_in(nnx.softplus), "regression", "ends in a softplus"),
        (ending_in(nnx.silu), "regression", None),
        (ending_in(nnx.relu), "classification", None),
        (PaddingMask, "classification", "If it is for attention or padding"),
    ],
)
def test_only_a_harmful_habit_is_warned_of(tmp_path, caplog, build, task, said):
    config = settings(tmp_path, {"task": task, "model": {"factory": "a:b"}})
    new_job(config, 1, UserObjects(build, splits={"train": (X, Y)}))
    warnings = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    assert [said in each for each in warnings] == [True] if said else not warnings


def squared_error(model, batch):
    return (model(batch["inputs"]) - batch["targets"].squeeze()) ** 2


@pytest.mark.parametrize(
    ("last", "task", "loss", "is_counted"),
    [
        (jnp.squeeze, "regression", None, True),
        (jnp.squeeze, "custom", squared_error, True),
        (lambda x: x.reshape(16, 2), "classification", None, False),
    ],
)
def test_counting_arithmetic_for_an_accelerator_ends_no_run(
    tmp_path, monkeypatch, last, task, loss, is_counted
):
    monkeypatch.setattr("jaxtrain.training.summary.peak_flops", lambda kind: 1e12)
    changes = {"task": task, "training.steps": 2, "training.batch_size": 16}
    data = X, Y if task == "classification" else X[:, 0]
    run = train(tmp_path, changes, model=ending_in(last), loss=loss, train=data)
    assert run.summary["status"] == "finished"
    if is_counted:  # Four weights, forward and for their gradient.
        needed = 2 * 2 * 4 * run.summary["examples_per_second"]
        assert run.summary["flops_utilisation"] == pytest.approx(needed / 1e12)
    else:
        assert not run.summary.get("flops_utilisation")


def test_a_weight_with_a_partitioning_trains_as_a_plain_one(tmp_path):
    initialise = jax.nn.initializers.lecun_normal()
    kinds = {"plain": initialise, "annotated": nnx.with_partitioning(initialise, (None, "columns"))}
    for name, kind in kinds.items():
        build = ending_in(jnp.negative, kernel_init=kind)
        train(tmp_path / name, {"training.steps": 2}, devices=8, model=build, train=(X, Y))
    assert_same_weights(tmp_path / "plain", tmp_path / "annotated")


def test_16_bit_weights_train_under_loss_scaling(tmp_path):
    build = ending_in(jnp.negative, param_dtype=jnp.bfloat16)
    changes = {"optimizer.learning_rate": 0.1, "training.epochs": 20}
    plain, scaled = (
        train(tmp_path / p, changes | {"hardware.precision": p}, model=build, train=(X, Y)).history
        for p in ("float32", "float16")
    )
    assert scaled["loss"][-1] < scaled["loss"][0] / 2
    assert scaled["loss"][-1] == pytest.approx(plain["loss"][-1], abs=0.05)


class Closure(nnx.Module):
    def __init__(self, spec, rngs):
        layer, self.head = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.block = lambda x: nnx.relu(layer(x))

    def __call__(self, x):
        return self.head(self.block(x))


class Keyed(ending_in(abs)):
    def __init__(self, spec, rngs):
        super().__init__(spec, rngs)
        self.key = nnx.Variable(rngs.params())


def summed(model, batch):
    return sum(part.sum(axis=1) for part in jax.tree.leaves(model(batch["inputs"])))


@pytest.mark.parametrize(
    ("build", "loss", "message"),
    [
        (Closure, None, "only inside a function"),
        (Keyed, None, "keeps a random key in key"),
        (Closure, summed, "only inside a function"),
        (ending_in(abs), lambda m, b: (summed(m, b), m(b["inputs"])), "a dict of metrics"),
    ],
)
def test_what_cannot_train_is_refused_before_anything_is_written(tmp_path, build, loss, message):
    changes = {"task": "custom"} if loss else {}
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", changes, model=build, loss=loss, train=(X, Y))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("form", [tuple, list, lambda parts: dict(zip("ab", parts, strict=True))])
def test_several_outputs_are_predicted_as_the_module_gives_them(tmp_path, monkeypatch, form):
    monkeypatch.setattr("jaxtrain.inference.predictor._OUTPUTS_AT_ONCE", 6)
    build, changes = ending_in(lambda x: form([x, jnp.tile(x, 3)])), {"task": "custom"}
    run = train(tmp_path / "run", changes, model=build, loss=summed, train=X)
    found, expected = run.predict(X), run.model(X)
    assert isinstance(found, dict if isinstance(expected, dict) else tuple)
    for part, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(part, wanted, atol=1e-6)
    with pytest.raises(UserError, match="this model has several"):
        run.predict_to_file(X, tmp_path / "out.csv")


def pairwise(model, batch):
    scores, y = model(batch["inputs"])[:, 0], batch["targets"]
    return ((y[:, None] > y) * nnx.softplus(scores - scores[:, None])).mean(axis=1)


@pytest.mark.parametrize(
    ("loss", "crosses"),
    [
        (lambda m, b: ((m(b["inputs"]) - b["targets"]) ** 2).mean(axis=-1), True),
        (lambda m, b: abs(m(b["inputs"])[:, 0] - b["targets"][:, None]).sum(axis=1), True),
        (lambda m, b: binary_entropy(m(b["inputs"]), b["targets"]).mean(axis=1), True),
        (lambda m, b: jnp.where(b["targets"] > 0, m(b["inputs"]), 0).mean(axis=1), True),
        (lambda m, b: (m(b["inputs"])[:, 0] - b["targets"]) ** 2, False),
        (lambda m, b: (m(b["inputs"]) - b["targets"][:, None]) ** 2, False),
        (pairwise, False),
    ],
)
def test_a_loss_that_broadcasts_rows_against_rows_is_warned_of(tmp_path, caplog, loss, crosses):
    config = settings(tmp_path, {"task": "custom", "model": {"factory": "a:b"}})
    new_job(config, 1, UserObjects(ending_in(jnp.negative), loss, {"train": (X, X[:, :1])}))
    assert ("every row's output with every row's target" in caplog.text) == crosses


@pytest.mark.parametrize("as_table", [False, True])
def test_a_loss_is_told_that_labels_have_lost_their_order(tmp_path, caplog, as_table):
    pandas, order = pytest.importorskip("pandas"), ["none", "mild", "strong"]
    y = pandas.Series(pandas.Categorical.from_codes(np.arange(16) % 3, order, ordered=True))
    data = pandas.DataFrame(X).assign(label=y) if as_table else (X, y)
    for labels in (order, None):
        assert "If that matters" not in caplog.text
        changes = {"task": "custom", "model": {"factory": "a:b"}, "data.labels": labels}
        given = UserObjects(ending_in(abs), summed, {"train": data})
        new_job(settings(tmp_path, changes), 1, given)
    assert f"mild, none, strong. If that matters, set data.labels: {order}" in caplog.text


def test_a_head_goes_between_classification_and_a_loss_of_class_ids(tmp_path):
    build, earlier = ending_in(jnp.negative), tmp_path / "first"
    train(earlier, {"optimizer.learning_rate": 0.1}, model=build, train=(X, Y))
    for task, loss in (("custom", summed), ("classification", None)):
        changes = {"task": task, "model": {"pretrained": str(earlier)}}
        changes |= {"optimizer.learning_rate": 1e-12, "training.steps": 1}
        train(earlier := tmp_path / task, changes, model=build, loss=loss, train=(X, Y))
        assert_same_weights(tmp_path / "first", earlier, tolerance=1e-8)


def test_a_lone_number_among_the_outputs_is_given_for_each_row(tmp_path):
    build, changes = ending_in(lambda x: (x, jnp.float32(3))), {"task": "custom"}
    run = train(tmp_path, changes, model=build, loss=lambda m, b: m(b["inputs"])[0][:, 0], train=X)
    assert run.predict(X[:5])[1].tolist() == [3] * 5


def test_predicting_again_does_not_trace_the_model_again(tmp_path):
    traces = []
    build = ending_in(lambda x: traces.append(x.shape) or x)
    run = train(tmp_path, {"task": "custom"}, model=build, loss=summed, train=X)
    run.predict(X)
    traces.clear()
    run.predict(X)
    assert not traces
