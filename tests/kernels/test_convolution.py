"""The CPU's convolution and pooling against XLA's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain.hardware.sharding import make_mesh
from jaxtrain.kernels import convolution, winograd
from jaxtrain.kernels.context import active_mesh
from jaxtrain.models.built_in import ConvBlock


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.core), *range(1, 6)])
def test_values_and_gradients_equal_xlas(seed):
    random = np.random.default_rng(seed)
    height, width, inputs, outputs = (1 + seed, *random.integers(2, 10, 3).tolist())
    block = ConvBlock(inputs, outputs, norm=False, pool=True, rngs=nnx.Rngs(seed))
    block.conv.bias[...] += 0.1
    graph, params = nnx.split(block)
    images = random.normal(size=(3, height, width, inputs)).astype(np.float32)
    images[0] = 0  # Every window is a tie, as in a plain background.

    def loss(params, images):
        output = nnx.merge(graph, params)(images, None)
        return (output * np.arange(output.size).reshape(output.shape) / output.size).sum(), output

    both = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    assert "convolution" in both.lower(params, images).as_text()
    expected = both(params, images)
    with active_mesh(make_mesh(jax.devices()[:1])):
        assert "convolution" not in both.lower(params, images).as_text()
        actual = both(params, images)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5, rtol=1e-5)


def both_passes(convolve, x, kernel, d_y):
    settings = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}

    def passes(x, kernel, d_y):
        y, backward = jax.vjp(lambda *pair: convolve(*pair, (1, 1), "SAME", **settings), x, kernel)
        return y, *backward(d_y)

    return jax.jit(passes)(x, kernel, d_y)


@pytest.mark.parametrize(
    ("sides", "outputs", "dtype", "devices"),
    [
        pytest.param((4, 7), 5, "float32", 1, marks=pytest.mark.core),
        ((5, 6), 20, "float32", 1),
        ((5, 5), 3, "float32", 2),
        ((6, 5), 8, "bfloat16", 1),
        ((4, 4), 8, "float16", 1),
    ],
)
def test_winograd_gives_the_direct_sum_and_its_gradients(
    sides, outputs, dtype, devices, monkeypatch
):
    monkeypatch.setattr(winograd, "_TILES_AT_ONCE", 12)
    random = np.random.default_rng(0)
    shapes = (6, *sides, 16), (3, 3, 16, outputs), (6, *sides, outputs)
    x, kernel, d_y = (random.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes)
    exact = (part.astype(np.float32) for part in (x, kernel, d_y))
    expected = both_passes(jax.lax.conv_general_dilated, *exact)

    mesh = make_mesh(jax.devices()[:devices])
    x, d_y = jax.device_put((x, d_y), NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
    with active_mesh(mesh):
        assert winograd.repays(x)
        assert (len(winograd._groups(x)) > 1) == (devices == 1)
        actual = both_passes(convolution.convolve_3x3, x, kernel, d_y)
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == dtype
        tolerance = 10 * float(jnp.finfo(jnp.float32).eps) + float(jnp.finfo(dtype).eps)
        np.testing.assert_allclose(np.float32(got), wanted, atol=tolerance * abs(wanted).max())
