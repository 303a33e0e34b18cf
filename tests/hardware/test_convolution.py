"""The CPU's convolution and pooling against XLA's own."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxtrain.hardware.sharding import active_mesh, make_mesh
from jaxtrain.models.cnn import ConvBlock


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
