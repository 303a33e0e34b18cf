"""An adapter wraps its layer, and the stored paths do not show it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxtrain.hardware.sharding import make_mesh
from jaxtrain.kernels.context import active_mesh, active_platform
from jaxtrain.models.lora import LoraLinear
from jaxtrain.models.pure_model import Mode, PureModel

pytestmark = pytest.mark.core


class Layers(nnx.Module):
    def __init__(self, rngs):
        self.query = LoraLinear(nnx.Linear(4, 3, rngs=rngs), 2, 3, 0.0, rngs)
        self.base = nnx.Linear(3, 3, use_bias=False, rngs=rngs)


class Adapted(nnx.Module):
    """A `base` that is no adapter's stays in the paths."""

    def __init__(self, rngs):
        self.base = Layers(rngs)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_an_adapter_reads_its_layers_weights_from_their_own_paths(platform):
    model, random = PureModel(Adapted), np.random.default_rng(0)
    paths = [f"base/query/{name}" for name in ("bias", "kernel", "lora_a", "lora_b")]
    assert list(model.params) == ["base/base/kernel", *paths]
    weights = {p: random.normal(size=s.shape).astype("f4") for p, s in model.params.items()}
    x = random.normal(size=(2, 5, 4)).astype("f4")

    def output(precision):
        mode = Mode(precision=precision)
        with active_platform(platform), active_mesh(make_mesh(jax.devices()[:1])):
            return jax.jit(lambda w: model.module(w, mode).base.query(x))(weights)

    bias, kernel, a, b = (weights[path] for path in paths)
    np.testing.assert_allclose(output("float32"), x @ (kernel + 1.5 * a @ b) + bias, atol=1e-5)
    assert output("bfloat16").dtype == jnp.bfloat16
