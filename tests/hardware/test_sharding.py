import re
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxtrain.errors import UserError
from jaxtrain.hardware import sharding
from jaxtrain.hardware.attention import using_kernel
from jaxtrain.hardware.sharding import make_mesh, state_shardings

pytestmark = pytest.mark.core


def mlp(*widths):
    random, weights = np.random.default_rng(0), {}
    for i, shape in enumerate(pairwise(widths)):
        weights[f"layers/{i}/kernel"] = random.normal(0, 0.1, shape).astype(np.float32)
        weights[f"layers/{i}/bias"] = np.zeros(shape[1], np.float32)
    return weights


def test_tensor_parallel_must_divide_the_devices():
    assert dict(make_mesh(jax.devices(), 2).shape) == {"data": 4, "model": 2}
    with pytest.raises(UserError, match=r"tensor_parallel is 3.*1 or 2 or 4 or 8"):
        make_mesh(jax.devices(), 3)


@pytest.mark.parametrize("widths", [(64, 256, 128, 10), (64, 32, 10), (784, 256, 10)])
def test_fsdp_holds_a_small_share_of_the_state(widths):
    mesh, weights = make_mesh(jax.devices()), mlp(*widths)
    state = {"weights": weights, "moments": (weights, weights), "step": np.int32(0)}
    placed = jax.tree.map(sharding.to_device, state, state_shardings(state, mesh, fsdp=True))
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(placed))
    whole = sum(x.nbytes for x in jax.tree.leaves(state))
    assert held == sharding.bytes_per_device(placed)
    assert held <= whole / 6
    jax.tree.map(np.testing.assert_array_equal, sharding.to_host(placed), state)


@pytest.mark.parametrize(
    ("name", "shape", "alone", "with_fsdp"),
    [
        ("attention/query/kernel", (16, 32), (None, "model"), ("data", "model")),
        ("attention/query/bias", (32,), ("model",), ("model",)),
        ("attention/query/lora_a", (16, 4), (), ("data",)),
        ("attention/query/lora_b", (4, 32), (None, "model"), ("data", "model")),
        ("mlp/down/kernel", (32, 16), ("model",), ("model", "data")),
        ("mlp/down/bias", (16,), (), ()),
        ("mlp/down/lora_a", (32, 4), ("model",), ("model", "data")),
        ("mlp/up/kernel", (16, 33), (), ("data",)),
        ("down/kernel", (3, 3, 8, 16), (), (None, None, None, "data")),
        ("embedding", (1001, 16), (), (None, "data")),
        ("odd", (7, 9), (), ()),
    ],
)
def test_the_rule_treats_weights_and_moments_alike(name, shape, alone, with_fsdp):
    weights = {name: jax.ShapeDtypeStruct(shape, jnp.float32)}
    state = weights, jax.eval_shape(optax.adam(1e-3).init, weights)
    for fsdp, expected in ((False, alone), (True, with_fsdp)):
        rules, (adam, _) = state_shardings(state, make_mesh(jax.devices(), 2), fsdp)
        assert tuple(rules[name].spec) == tuple(adam.nu[name].spec) == expected


def test_the_rule_takes_any_tree():
    mesh = make_mesh(jax.devices(), 2)
    weights = {"up/kernel": jax.ShapeDtypeStruct((256, 256), jnp.float32)}
    boxed = {"value": {"kernel": nnx.Param(np.zeros((4, 4)))}}
    tree = [boxed, jax.eval_shape(optax.adafactor(1e-3).init, weights), jax.random.key(0), 3, None]
    rules = jax.tree.leaves(state_shardings(tree, mesh, fsdp=False))
    assert len(rules) == len(jax.tree.leaves(tree))
    assert tuple(rules[0].spec) == (None, "model")
    assert all(rule.is_fully_replicated for rule in rules[1:])
    assert state_shardings(np.zeros(3), mesh, fsdp=True).is_fully_replicated


def test_keep_rows_around_a_block_makes_fsdp_gather_weights_and_never_the_batch():
    mesh, rows = make_mesh(jax.devices()), 24
    shapes = {"up/kernel": (64, 256), "gate/kernel": (64, 256), "down/kernel": (256, 64)}
    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    rules = state_shardings(weights, mesh, fsdp=True)

    def loss(weights, x):
        for _ in range(2):
            hidden = jnp.tanh(x @ weights["gate/kernel"]) * (x @ weights["up/kernel"])
            x = sharding.keep_rows(x + hidden @ weights["down/kernel"])
        return (x**2).sum()

    step = jax.jit(
        jax.grad(loss), in_shardings=(rules, sharding.batch_sharding(mesh)), out_shardings=rules
    )
    with using_kernel("xla", mesh):
        text = step.lower(weights, np.ones((rows, 64), np.float32)).compile().as_text()
    assert re.search(r"f32\[64,256\]\S* all-gather", text)
    assert not re.search(rf"f32\[({rows},\d+|\d+,{rows})\]", text.split("\n", 1)[1])


def test_transfers_are_explicit():
    mesh, batch = make_mesh(jax.devices(), 2), {"x": np.arange(48).reshape(2, 8, 3), "y": None}
    assert sharding.local_rows(mesh, 8) == slice(0, 8)
    with jax.transfer_guard("disallow"):
        placed = sharding.shard_rows(batch, mesh, axis=1)
        assert sharding.to_host(sharding.to_device(np.int32(3), sharding.replicated(mesh))) == 3
        np.testing.assert_array_equal(sharding.to_host(placed)["x"], batch["x"])
    assert placed["x"].addressable_shards[0].data.shape == (2, 2, 3)


@pytest.mark.parametrize(
    ("count", "tensor_parallel", "fsdp", "expected"),
    [
        (1, 1, False, "holds 16.0 kB"),
        (8, 1, False, "copied to all 8 devices: each device holds 16.0 kB"),
        (8, 2, True, "4 ways by FSDP and 2 ways by tensor parallelism: each device holds 2.0 kB"),
    ],
)
def test_describe_placement(count, tensor_parallel, fsdp, expected):
    mesh = make_mesh(jax.devices()[:count], tensor_parallel)
    state = {"up/kernel": np.zeros((40, 100), np.float32)}
    placed = jax.device_put(state, state_shardings(state, mesh, fsdp))
    assert expected in sharding.describe_placement(placed, mesh)[0]
