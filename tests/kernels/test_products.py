"""The forms that each platform computes have the plain forms' values and gradients."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxtrain.hardware.attention import attention
from jaxtrain.kernels.context import active_platform, active_precision
from jaxtrain.kernels.products import biased_product, low_rank_product, product
from jaxtrain.models.layers import LayerNorm, gelu
from jaxtrain.models.positions import rotate

pytestmark = pytest.mark.core

POSITIONS = np.arange(10).reshape(2, 5)


def normalise(x, scale, bias):
    layer = LayerNorm(8, use_fast_variance=False, rngs=nnx.Rngs(0))
    layer.scale, layer.bias = nnx.Param(scale), nnx.Param(bias)
    return layer(x + 3)


def turn(x):
    return rotate(x, POSITIONS, (1.0, 0.3, 0.01, 0.001))


@pytest.mark.parametrize(
    ("ours", "plain", "shapes"),
    [
        (
            low_rank_product,
            lambda x, w, a, b: x @ w + x @ a @ b,
            [(2, 5, 8), (8, 6), (8, 3), (3, 6)],
        ),
        (biased_product, lambda x, w, b: x @ w + b, [(2, 5, 8), (8, 6), (6,)]),
        (gelu, lambda x: jax.nn.gelu(x, approximate=False), [(100,)]),
        (normalise, normalise, [(2, 5, 8), (8,), (8,)]),
        (turn, turn, [(2, 5, 3, 8)]),
    ],
    ids=["low rank", "bias", "gelu", "layer norm", "rotary"],
)
def test_values_and_gradients(ours, plain, shapes):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=shape).astype(np.float32) for shape in shapes]

    def both_passes(function, platform):
        def traced(*inputs):
            output, backward = jax.vjp(function, *inputs)
            return output, backward(jnp.cos(jnp.arange(output.size)).reshape(output.shape))

        with active_platform(platform), active_precision("bfloat16"):
            return jax.jit(traced)(*inputs), str(jax.make_jaxpr(traced)(*inputs))

    (actual, our_form), (expected, plain_form) = both_passes(ours, "tpu"), both_passes(plain, "cpu")
    assert our_form != plain_form
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=3e-5), actual, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.01)])
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 3), (8, 20), (16, 12)])
def test_the_cpus_product_has_numpys_values_and_gradients(dtype, tolerance, inputs, outputs):
    random = np.random.default_rng(0)
    shapes = (2, 5, inputs), (inputs, outputs), (2, 5, outputs)
    x, kernel, d_y = (jnp.asarray(random.normal(size=shape), dtype) for shape in shapes)
    y, backward = jax.vjp(jax.jit(product), x, kernel)
    found = y, *backward(d_y)
    x, kernel, d_y = (np.asarray(each, np.float64) for each in (x, kernel, d_y))
    expected = x @ kernel, d_y @ kernel.T, np.einsum("rti,rto->io", x, d_y)
    for got, wanted in zip(found, expected, strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(np.float64(got), wanted, atol=tolerance, rtol=tolerance)


def types_of_products(function, *shapes):
    """In both passes: the types that each product is asked for, and those its operands get."""

    def both_passes(*inputs):
        y, backward = jax.vjp(function, *inputs)
        return y, backward(y)

    lowered = jax.jit(both_passes).lower(*(jax.ShapeDtypeStruct(s, "bfloat16") for s in shapes))
    compiled = lowered.compile().as_text()
    types = dict(re.findall(r"%(\S+) = (\w+)\[", compiled))
    operands = re.findall(r" dot\(%(\S+), %([^\s)]+)\)", compiled)
    asked = re.findall(r"dot_general.*x(\w+)>, .*x(\w+)>\) -> .*x(\w+)>", lowered.as_text())
    return asked, {types[name] for pair in operands for name in pair}


def test_the_cpu_is_given_bfloat16_inputs_and_a_float32_result_in_both_directions():
    asked, compiled = types_of_products(product, (2, 256, 768), (768, 1024))
    assert asked == [("bf16", "bf16", "f32")] * 3
    assert len(compiled) == 1  # An XLA with no such kernel widens them all, but never just one.


def test_the_cpu_widens_none_of_attentions_products():
    def attend(*heads):
        ids = jnp.ones((2, 256), "int32")
        return attention(*heads, query_segments=ids, key_segments=ids, causal=False)

    asked, compiled = types_of_products(attend, *[(2, 256, 4, 64)] * 3)
    assert asked == [("bf16", "bf16", "f32")] * 6
    assert len(compiled) == 1
