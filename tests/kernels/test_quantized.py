"""Quantised and wide products, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.kernels import quantized
from jaxtrain.kernels.context import active_platform
from jaxtrain.kernels.products import wide_product
from jaxtrain.kernels.quantized import Quantized, expand, quantize, quantized_product


def rounded(kernel, scheme):
    """Each weight on its grid, found one group at a time."""
    result = np.zeros_like(kernel)
    size = len(kernel) if scheme == "int8" else 32
    for column in range(kernel.shape[1]):
        for start in range(0, len(kernel), size):
            group = kernel[start : start + size, column]
            largest = max(group, key=abs)
            if scheme == "int8":
                grid = np.arange(-127, 128) * (abs(largest) / 127)
            else:
                grid = np.arange(-8, 8) * np.float32(jnp.bfloat16(largest / -8))
            result[start : start + size, column] = grid[abs(group[:, None] - grid).argmin(axis=1)]
    return result


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("seed", range(4))
def test_each_weight_goes_to_the_nearest_value_of_its_grid(scheme, seed, monkeypatch):
    monkeypatch.setattr("jaxtrain.kernels.quantized._SLAB", 500)
    random = np.random.default_rng(seed)
    kernel = random.standard_t(3, (random.integers(1, 200), 9)).astype(np.float32)
    kernel[:, 0] = 0
    matrix = Quantized(*quantize(kernel, scheme))
    expanded = jax.jit(expand, static_argnums=(1, 2))(matrix, len(kernel), "float32")
    np.testing.assert_allclose(expanded, rounded(kernel, scheme), rtol=1e-6)


@pytest.mark.core
@pytest.mark.parametrize(
    ("scheme", "platform"), [("int8", "cpu"), ("int8", "tpu"), ("int4", "cpu")]
)
def test_the_product_and_its_gradient_are_those_of_the_rounded_matrix(scheme, platform):
    random = np.random.default_rng(0)
    x, kernel, d_y = (random.normal(size=s).astype("f") for s in ((2, 3, 96), (96, 5), (2, 3, 5)))
    matrix, plain = Quantized(*map(jnp.asarray, quantize(kernel, scheme))), rounded(kernel, scheme)
    with active_platform(platform):
        y, back = jax.vjp(lambda x: quantized_product(jnp.dtype("float32"), False, x, matrix), x)
        np.testing.assert_allclose(y, x @ plain, atol=2e-5)
        np.testing.assert_allclose(back(d_y)[0], d_y @ plain.T, atol=2e-5)
    assert max(saved.nbytes for saved in jax.tree.leaves(back)) <= matrix.codes.nbytes


@pytest.mark.core
@pytest.mark.parametrize(("size", "gradient"), [(1e7, 1e-12), (1e-9, 1e8)])
def test_a_wide_product_holds_what_float16_cannot(size, gradient):
    random = np.random.default_rng(0)
    x, kernel, d_y = (random.normal(size=s).astype("f") for s in ((6, 64), (64, 5), (6, 5)))
    x, d_y = x * size, d_y * gradient
    x[0] = 0
    y, back = jax.vjp(wide_product, x, kernel)
    for ours, exact in zip((y, *back(d_y)), (x @ kernel, d_y @ kernel.T, x.T @ d_y), strict=True):
        np.testing.assert_allclose(ours, exact, atol=2e-3 * abs(exact).max())


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_dither_keeps_a_change_that_the_nearest_code_drops(scheme):
    random = np.random.default_rng(0)
    held = quantized.rounded(kernel := random.normal(size=(200, 400)).astype("f"), scheme)
    np.testing.assert_allclose(held[:, :4], rounded(kernel[:, :4], scheme), rtol=1e-6)
    change = random.normal(size=held.shape).astype("f") * np.std(held - kernel) / 4

    def kept(dithers):
        found = quantized.rounded(held + change, scheme, dithers) - held
        return np.vdot(found, change) / np.vdot(change, change)

    assert kept(False) < 0.1
    assert kept(True) == pytest.approx(1, abs=0.07)
