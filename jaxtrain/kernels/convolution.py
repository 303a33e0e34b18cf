"""Convolution and pooling. Accelerators get XLA's own; its CPU back end is faster with these."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int8

from jaxtrain.kernels import winograd
from jaxtrain.kernels.context import active_mesh
from jaxtrain.kernels.products import product
from jaxtrain.kernels.winograd import Images, Kernel


def convolve_3x3(x: Images, kernel: Kernel, *settings: Any, **named: Any) -> Images:
    """`lax.conv_general_dilated`, for a 3x3 kernel with a stride of 1 and `SAME` padding."""
    if not _on_cpu():
        return jax.lax.conv_general_dilated(x, kernel, *settings, **named)
    return winograd.convolve(x, kernel) if winograd.repays(x) else _by_patches(x, kernel)


def halve(x: Images) -> Float[Array, "rows height/2 width/2 channels"]:
    """2x2 max pooling. A side that is down to one pixel stays so."""
    window = min(x.shape[1], 2), min(x.shape[2], 2)
    if _on_cpu() and window == (2, 2):
        return _pool(x.shape[1:3], x)
    return nnx.max_pool(x, window, strides=window)


def _on_cpu() -> bool:
    mesh = active_mesh.value
    return mesh is not None and mesh.devices.flat[0].platform == "cpu"


def _by_patches(x: Images, kernel: Kernel) -> Images:
    """A convolution is one matrix product, once each pixel holds its neighbours."""
    height, width = x.shape[1:3]
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    shifts = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
    return product(jnp.concatenate(shifts, axis=-1), kernel.reshape(-1, kernel.shape[-1]))


def _pool_and_winners(sides: tuple[int, int], x: Images) -> tuple[Images, Int8[Array, "..."]]:
    """Records which corner is the maximum, so the backward pass need not search the input."""
    height, width = (side // 2 for side in sides)
    windows = x[:, : 2 * height, : 2 * width].reshape(len(x), height, 2, width, 2, -1)
    corners = [windows[:, :, i, :, j] for i in range(2) for j in range(2)]
    largest = jnp.maximum(jnp.maximum(*corners[:2]), jnp.maximum(*corners[2:]))
    winners = jnp.full(largest.shape, 3, jnp.int8)
    for corner in (2, 1, 0):  # The first wins a tie.
        winners = jnp.where(corners[corner] == largest, corner, winners)
    return largest, winners


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pool(sides: tuple[int, int], x: Images) -> Images:
    return _pool_and_winners(sides, x)[0]


def _pool_back(sides: tuple[int, int], winners: Int8[Array, "..."], d_output: Images) -> Any:
    rows, height, width, channels = d_output.shape
    won = winners[:, :, None, :, None] == jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    spread = jnp.where(won, d_output[:, :, None, :, None], 0)
    spread = spread.reshape(rows, 2 * height, 2 * width, channels)
    return (jnp.pad(spread, [(0, 0), (0, sides[0] % 2), (0, sides[1] % 2), (0, 0)]),)


_pool.defvjp(_pool_and_winners, _pool_back)


def is_slow_in_a_loop(platform: str, function: Callable[..., Any], *arguments: Any) -> bool:
    """Inside a loop, XLA's CPU back end runs its own convolutions ten or more times slower."""
    return platform == "cpu" and "conv_general_dilated" in str(jax.make_jaxpr(function)(*arguments))
