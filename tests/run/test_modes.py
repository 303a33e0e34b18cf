"""An NNX module that takes its mode or its random streams as arguments is given them."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import export

import jaxtrain
from jaxtrain.models.modes import may_hide_its_mode
from jaxtrain.models.pure_model import Mode, PureModel
from tests.run.runs import assert_same_weights, blobs, on_devices, train, weights

pytestmark = pytest.mark.core

X, Y = blobs(16)
STEPS = {"training.steps": 4, "optimizer": {"name": "sgd", "learning_rate": 0.1}}


class Body(nnx.Module):
    def __init__(self, rngs):
        self.dense = nnx.Linear(4, 8, use_bias=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, still=None):
        return self.dropout(self.norm(self.dense(x), still), deterministic=still)


class Plain(nnx.Module):
    """The reference, which `train()` and `eval()` switch."""

    def __init__(self, spec, rngs):
        self.backbone, self.head = Body(rngs), nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.backbone(x))


class OffByDefault(Plain):
    def __call__(self, x, training=False):
        return self.head(self.backbone(x, not training))


class OnByDefault(Plain):
    def __call__(self, x, deterministic=False):
        return self.head(self.backbone(x, deterministic))


class Required(Plain):
    def __call__(self, x, mask, *, train):
        assert mask.shape == x.shape[:1]
        return self.head(self.backbone(x, not train))


class ClassesOnRequest(Plain):
    def __call__(self, x, inference=False):
        logits = super().__call__(x)
        return logits.argmax(axis=-1) if inference else logits


def cross_entropy(model, batch):
    logits, labels = model(batch["inputs"]), batch["targets"].astype(int).reshape(-1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


@pytest.mark.product
@pytest.mark.parametrize(
    ("build", "changes", "loss"),
    [
        (OffByDefault, {}, None),
        (OnByDefault, {}, None),
        (Required, {}, None),
        (ClassesOnRequest, {}, None),
        (OffByDefault, {"model.freeze": "backbone"}, None),
        (OffByDefault, {"task": "custom"}, cross_entropy),
    ],
)
def test_a_switch_trains_and_scores_as_train_and_eval_do(tmp_path, build, changes, loss):
    data = {"train": (X, Y), "test": (X, Y), "loss": loss}
    plain = train(tmp_path / "plain", STEPS | changes, model=Plain, **data)
    told = train(tmp_path / "told", STEPS | changes, model=build, **data)
    assert_same_weights(tmp_path / "plain", tmp_path / "told", tolerance=1e-6)
    assert told.summary["test"]["loss"] == pytest.approx(plain.summary["test"]["loss"])


@pytest.mark.parametrize("build", [ClassesOnRequest, OnByDefault])
def test_an_optional_inference_beside_dropout_gets_a_warning(tmp_path, caplog, build):
    train(tmp_path, STEPS, model=build, train=(X, Y))
    assert ("`inference` keeps its default" in caplog.text) == (build is ClassesOnRequest)


def test_only_an_nnx_module_with_layers_to_switch_may_hide_its_mode():
    class OfLinen(linen.Module):
        def __call__(self, x, inference=False):
            return x

    class Forwarding(nnx.Module):
        __call__ = property(lambda self: self.head)

    assert may_hide_its_mode({"": ClassesOnRequest, "part": nnx.MultiHeadAttention})
    assert not may_hide_its_mode({"": ClassesOnRequest, "part": nnx.Linear})
    for kind in (OfLinen, Forwarding):
        assert not may_hide_its_mode({"": kind, "part": nnx.BatchNorm})


def test_a_run_of_format_1_keeps_its_modules_defaults(tmp_path):
    class Doubling(Plain):
        def __call__(self, x, train=True):
            return super().__call__(x) * (1 if train else 2)

    train(tmp_path, STEPS, model=Doubling, train=(X, Y))
    card = tmp_path / "model" / "jaxtrain.json"  # Format 1 has no record of the code.
    card.write_text(json.dumps(json.loads(card.read_text()) | {"code": {}}))
    plain = jaxtrain.load(tmp_path, model=Plain).predict(X, probabilities=True)
    assert not np.allclose(
        jaxtrain.load(tmp_path, model=Doubling).predict(X, probabilities=True), plain
    )
    file = tmp_path / "model" / "preprocessing.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 1}))
    (tmp_path / "model" / "checksums.json").unlink()  # Format 1 had none.
    old = jaxtrain.load(tmp_path, model=Doubling)
    np.testing.assert_allclose(old.predict(X, probabilities=True), plain, atol=1e-6)


def test_the_caller_can_still_choose_the_mode():
    pure = PureModel(lambda rngs: OffByDefault(None, rngs))
    model = pure.module(pure.initialise(0, pure.params | pure.buffers), Mode())
    assert isinstance(model, OffByDefault)
    np.testing.assert_array_equal(jax.jit(lambda x: model(x))(X), jax.jit(lambda x: model(x))(X))
    assert (model(X, True) != model(X, training=True)).any()
    model.train()
    assert (model(X) != model(X)).any()


class Tutorial(nnx.Module):
    """As in Flax's own: the layer has no stream, and each call brings one."""

    def __init__(self, spec, rngs):
        self.dropout, self.head = nnx.Dropout(0.5), nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x, rngs=None):
        return self.head(self.dropout(x, rngs=rngs))


class NoStream(nnx.Module):
    def __init__(self):
        self.first, self.second = nnx.Dropout(0.5), nnx.Dropout(0.5)

    def __call__(self, x, is_train=False):
        return [layer(x, deterministic=not is_train) for layer in (self.first, self.second)]


def test_a_dropout_with_no_stream_draws_from_the_steps_key():
    pure = PureModel(lambda rngs: NoStream())
    first, again, other = (pure.module({}, Mode(True), jax.random.key(n))(X) for n in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert (first[0] != first[1]).any() and (first[0] != other[0]).any()
    assert 0.25 < (first[0] == 0).mean() < 0.75
    np.testing.assert_array_equal(pure.module({}, Mode())(X), [X, X])


class Noisy(nnx.Module):
    def __call__(self, x, rngs):
        return x + jax.random.normal(rngs.noise(), x.shape)


def test_each_call_draws_anew_from_the_steps_key():
    pure = PureModel(lambda rngs: Noisy())
    first, again, other = (pure.module({}, Mode(True), jax.random.key(n)) for n in (1, 1, 2))
    drawn = first(X)
    assert (drawn == again(X)).all() and (drawn != other(X)).all() and (drawn != first(X)).all()


@pytest.mark.slow
def test_a_module_that_takes_rngs_continues_loads_and_exports(tmp_path):
    own = {"model": Tutorial, "train": (X, Y)}
    train(tmp_path / "straight", STEPS, **own)
    train(tmp_path / "run", STEPS | {"training.steps": 2}, devices=8, **own)
    train(tmp_path / "run", STEPS, devices=8, **own)
    assert_same_weights(tmp_path / "straight", tmp_path / "run", tolerance=1e-5)
    with on_devices(1):
        run = jaxtrain.load(tmp_path / "run", model=Tutorial)
        run.export(tmp_path / "model.bin", "stablehlo")
    saved = weights(tmp_path / "run")
    expected = X @ saved["head/kernel"] + saved["head/bias"]
    exported = export.deserialize(bytearray((tmp_path / "model.bin").read_bytes()))
    for found in (run.model(X), exported.call(X)):
        np.testing.assert_allclose(found, expected, atol=1e-5)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.dense, self.dropout = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5)


class Scanned(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 3))

    def __call__(self, x, rngs):
        def layer(x, block, key):
            return x + block.dropout(block.dense(x), rngs=nnx.Rngs(key))

        loop = nnx.scan(layer, in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
        return loop(x, self.blocks, jax.random.split(rngs(), 3))


def test_stacked_blocks_keep_the_keys_that_their_loop_gives_them():
    pure = PureModel(Scanned)
    start = pure.initialise(0, pure.params)
    first, other = (pure.module(start, Mode(True), jax.random.key(n))(X) for n in (1, 2))
    assert (first != other).any()
