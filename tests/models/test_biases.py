"""In 16 bits on the CPU, a bias's gradient is the sum that float64 gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from jaxtrain.kernels.context import active_platform
from jaxtrain.models.linen import LinenModel
from jaxtrain.models.pure_model import Mode, PureModel

pytestmark = pytest.mark.core

PICTURES = np.random.default_rng(0).normal(size=(32, 28, 28, 2)).astype(np.float32)


def from_linen(make):
    return lambda rngs: LinenModel(make, PICTURES[:1], rngs)


LAYERS = {
    "Linear": lambda rngs: nnx.Linear(2, 3, rngs=rngs),
    "LinearGeneral": lambda rngs: nnx.LinearGeneral(2, 3, rngs=rngs),
    "Einsum": lambda rngs: nnx.Einsum("rhwi,io->rhwo", (2, 3), (3,), rngs=rngs),
    "Conv": lambda rngs: nnx.Conv(2, 3, (3, 3), rngs=rngs),
    "ConvTranspose": lambda rngs: nnx.ConvTranspose(2, 3, (3, 3), rngs=rngs),
    "linen.Dense": from_linen(lambda: linen.Dense(3)),
    "linen.Conv": from_linen(lambda: linen.Conv(3, (3, 3))),
}


def as_function(build, precision):
    model = PureModel(build)
    weights = jax.jit(lambda: model.initialise(0, model.params))()
    weights["bias"] = jnp.array([1.0, -2.0, 3.0])
    return lambda w: model.module(w, Mode(True, precision))(PICTURES), weights


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_bias_gets_its_whole_gradient(name, precision):
    function, weights = as_function(LAYERS[name], precision)
    # Most terms share a sign, so a 16-bit sum would stall.
    d_y = jnp.asarray(np.random.default_rng(1).normal(0.3, size=(32, 28, 28, 3)), precision)

    @jax.jit
    def both_passes(weights, d_y):
        y, backward = jax.vjp(function, weights)
        return y, backward(d_y)[0]["bias"]

    y, d_bias = both_passes(weights, d_y)
    np.testing.assert_allclose(d_bias, np.float64(d_y).sum((0, 1, 2)), rtol=1e-4)
    assert y.dtype == precision
    in_float32 = jax.jit(as_function(LAYERS[name], "float32")[0])(weights)
    np.testing.assert_allclose(np.float32(y), in_float32, atol=0.1)


@pytest.mark.parametrize("name", ["Conv", "linen.Conv"])
def test_an_accelerator_adds_its_bias_in_16_bits(name):
    function, weights = as_function(LAYERS[name], "bfloat16")
    with active_platform("tpu"):
        steps = jax.make_jaxpr(function)(weights).eqns
    assert (steps[-1].primitive.name, steps[-1].outvars[0].aval.dtype) == ("add", "bfloat16")


def test_the_layer_is_still_of_its_kind():
    model = PureModel(LAYERS["Conv"])
    layer = model.module(model.initialise(0, model.params), Mode(True, "bfloat16"))
    assert isinstance(layer, nnx.Conv) and type(layer).__name__ == "Conv"


def test_a_users_own_promotion_and_subclass_are_left_alone():
    class Pair(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x), x

    def no_bias(parts, dtype):
        return parts[0], 0 * parts[1], 0 * parts[2]

    function, weights = as_function(lambda rngs: Pair(2, 3, rngs=rngs), "bfloat16")
    assert [each.dtype for each in function(weights)] == ["bfloat16", "float32"]
    function, weights = as_function(
        lambda rngs: nnx.Linear(2, 3, promote_dtype=no_bias, rngs=rngs), "bfloat16"
    )
    assert not function(weights).any()
