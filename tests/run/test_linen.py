"""A Linen module trains as it does under plain Linen and Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict

from jaxtrain import UserError
from jaxtrain.models.linen import LinenModel
from jaxtrain.models.pure_model import Mode, PureModel
from jaxtrain.training.optimizer import rate_shares
from tests.run.runs import assert_same_weights, blobs, train, weights

pytestmark = pytest.mark.core

X, Y = blobs(16)
SGD = {"optimizer": {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9}}


class Body(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(momentum=0.8)(nn.Dense(8)(x), not train)
        return nn.Dropout(self.rate, deterministic=not train)(nn.relu(x))


class Net(nn.Module):
    rate: float = 0.0

    def setup(self):
        self.backbone, self.head = Body(self.rate), nn.Dense(2)

    def __call__(self, x, *, train):
        return self.head(self.backbone(x, train))

    def embed(self, x, train):
        return self.backbone(x, train)


def net(spec, rngs):
    return Net()


def flat(variables):
    return {
        path: v for part in variables.values() for path, v in flatten_dict(part, sep="/").items()
    }


def pure(make, x=X):
    model = PureModel(lambda rngs: LinenModel(make, x[:1], rngs))
    return model, jax.jit(lambda: model.initialise(0, model.params | model.buffers))()


def test_training_matches_linen_and_optax(tmp_path):
    still = {"optimizer.learning_rate": 1e-30, "training.steps": 1}
    params = train(tmp_path / "start", still, model=net, train=(X, Y)).model.variables["params"]
    run = train(tmp_path / "run", SGD | {"training.steps": 5}, model=net, train=(X, Y))

    def loss(params, stats):
        variables = {"params": params} | stats
        logits, stats = Net().apply(variables, X, train=True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean(), stats

    stats = {"batch_stats": Net().init(jax.random.key(0), X, train=False)["batch_stats"]}
    optimizer, gradient = optax.sgd(0.1, 0.9), jax.jit(jax.grad(loss, has_aux=True))
    state = optimizer.init(params)
    for _ in range(5):
        gradients, stats = gradient(params, stats)
        updates, state = optimizer.update(gradients, state)
        params = optax.apply_updates(params, updates)
    expected, found = {"params": params} | stats, weights(tmp_path / "run")
    assert found.keys() == flat(expected).keys()
    for path, array in flat(expected).items():
        np.testing.assert_allclose(found[path], array, atol=1e-5, err_msg=path)
    logits = Net().apply(expected, X, train=False)
    model = run.model
    np.testing.assert_allclose(jax.jit(lambda x: model(x))(X), logits, atol=1e-5)
    with pytest.raises(UserError, match="cannot be called alone"):
        run.predict(X, features=True)


def test_a_frozen_part_keeps_its_weights_and_statistics_under_your_own_loss(tmp_path):
    def loss(model, batch):
        features = model(batch["inputs"], method="embed")
        again = model(batch["inputs"], method="embed")
        logits = model(batch["inputs"], mask=batch["mask"])
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return entropy, {"noise": jnp.abs(features - again).sum(axis=1)}

    changes = SGD | {"task": "custom", "model.freeze": "backbone", "training.epochs": 3}
    run = train(tmp_path, changes, model=lambda spec, rngs: Net(0.5), loss=loss, train=(X, Y))
    assert run.history["noise"] == [0, 0, 0]
    assert run.history["loss"][-1] < run.history["loss"][0]
    saved = weights(tmp_path)
    assert not saved["backbone/BatchNorm_0/mean"].any()
    assert not saved["backbone/Dense_0/bias"].any()
    assert saved["head/bias"].all()


class Large(nn.Module):
    table: jax.Array

    @nn.compact
    def __call__(self, x):
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "columns"))
        x = nn.remat(nn.Dense)(512, kernel_init=boxed, name="wide")(x @ self.table)
        self.sow("seen", "hidden", x)
        return nn.Dense(2)(nn.relu(x))


@pytest.mark.slow
def test_sharded_weights_train_alike(tmp_path, caplog):
    def large(spec, rngs):
        return Large(jax.random.normal(rngs.params(), (4, 512)) / 10)

    caplog.set_level("INFO", "jaxtrain")
    train(tmp_path / "one", SGD, model=large, train=(X, Y))
    train(
        tmp_path / "all", SGD | {"hardware.sharding": "fsdp"}, devices=8, model=large, train=(X, Y)
    )
    assert "fsdp sharding" in caplog.text
    assert_same_weights(tmp_path / "one", tmp_path / "all", tolerance=1e-5)


def dropping(x, training):
    return nn.Dropout(0.5, deterministic=not training)(x)


class Training(nn.Module):
    __call__ = nn.compact(lambda self, x, training=False: dropping(x, training))


class IsTraining(nn.Module):
    __call__ = nn.compact(lambda self, x, *, is_training=True: dropping(x, is_training))


class Deterministic(nn.Module):
    __call__ = nn.compact(lambda self, x, deterministic: dropping(x, not deterministic))


class OptionalInference(nn.Module):
    __call__ = nn.compact(lambda self, x, inference=False: dropping(x, True) + inference)


class RequiredInference(nn.Module):
    __call__ = nn.compact(lambda self, x, inference: dropping(x, not inference))


class Field(nn.Module):
    train: bool = False
    __call__ = nn.compact(lambda self, x: dropping(x, self.train))


@pytest.mark.parametrize(
    "make",
    [
        *(Training, IsTraining, Deterministic, Field, OptionalInference, RequiredInference),
        lambda: nn.Sequential([nn.Dropout(0.5)]),
        lambda: nn.Dropout(0.5, deterministic=True, rng_collection="noise"),
    ],
)
def test_the_module_is_told_its_mode_and_draws_from_the_steps_key(make):
    model, _ = pure(make)
    np.testing.assert_array_equal(model.module({}, Mode())(X), X)
    first, again, other = (model.module({}, Mode(True), jax.random.key(n))(X) for n in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
    assert 0.25 < (first == 0).mean() < 0.75


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x):
        recurrent = nn.RNN(nn.SimpleCell(2))(x[..., None])
        low = nn.Dense(2)(x)
        return low, nn.LayerNorm()(low), nn.Dense(2, dtype=jnp.float32)(x), recurrent


def test_only_matrix_layers_without_a_dtype_drop_to_16_bits():
    model, fresh = pure(Mixed)
    for precision in ("bfloat16", "float32"):
        outputs = jax.eval_shape(model.module(fresh, Mode(precision=precision)).__call__, X)
        assert [each.dtype.name for each in outputs] == [precision, *["float32"] * 3]


class Clash(nn.Module):
    __call__ = nn.compact(lambda self, x: nn.Dense(2, name="eval")(x))


def test_a_name_that_nnx_needs_is_refused():
    with pytest.raises(UserError, match=r"params/eval/.*'eval' is taken"):
        pure(Clash)


class Timed(nn.Module):
    @nn.compact
    def __call__(self, x, time=0.0, train=False, mask=None):
        return x + time, train, mask


def test_arguments_by_position_reach_the_module():
    model = pure(Timed)[0].module({}, Mode(True), jax.random.key(0))
    np.testing.assert_array_equal(model(X, 2.0)[0], X + 2)
    assert model(X, 2.0)[1:] == (True, None)
    assert model(X, 2.0, False, "given")[1:] == (False, "given")


class Listed(nn.Module):
    def setup(self):
        self.stem, self.layers, self.head = nn.Dense(4), [nn.Dense(4), nn.Dense(4)], nn.Dense(2)

    def encode(self, x):
        return self.layers[1](self.layers[0](self.stem(x)))

    def __call__(self, x):
        return self.head(self.encode(x))


def test_a_list_of_layers_decays_and_a_method_is_taken_as_linen_takes_it(tmp_path):
    changes = {"training.steps": 1, "optimizer.layer_decay": 0.5}
    model = train(tmp_path, changes, model=lambda spec, rngs: Listed(), train=(X, Y)).model
    expected = Listed().apply(model.variables, X, method=Listed.encode)
    assert np.allclose(model(X, method=Listed.encode), expected, atol=1e-6)
    paths = [f"{name}/kernel" for name in ("stem", "layers_0", "layers_1", "head")]
    assert [*rate_shares(weights(tmp_path), paths, 0.5).values()] == [0.125, 0.25, 0.5, 1]


class Auxiliary(nn.Module):
    is_reached: bool

    @nn.compact
    def __call__(self, x, train: bool):
        is_used = train or (self.is_reached and self.is_initializing())
        return (nn.Dense(2, name="aside")(x) if is_used else 0) + nn.Dense(2)(x)


def test_a_layer_that_only_training_uses_is_explained(tmp_path):
    with pytest.raises(UserError, match=r"self\.is_initializing\(\).*/aside"):
        train(tmp_path / "a", model=lambda spec, rngs: Auxiliary(False), train=(X, Y))
    train(tmp_path / "b", model=lambda spec, rngs: Auxiliary(True), train=(X, Y))
    assert weights(tmp_path / "b")["aside/bias"].any()


class Counting(nn.Module):
    collection: str

    @nn.compact
    def __call__(self, x, train: bool):
        if train:
            self.variable(self.collection, "count", jnp.zeros, ()).value += 1
        return nn.Dense(2)(nn.BatchNorm(use_running_average=not train)(x))


@pytest.mark.parametrize("collection", ["batch_stats", "counts"])
def test_state_that_only_training_makes_is_not_reset_at_each_step(tmp_path, collection):
    with pytest.raises(UserError, match=r"self\.is_initializing\(\).*count"):
        train(tmp_path, model=lambda spec, rngs: Counting(collection), train=(X, Y))
