"""Frozen matrices in 8 or 4 bits. The host quantises them, so that every device gets the same.

int8 has a scale for each output. int4 has one for each 32 inputs of an output, which comes to
4.5 bits a weight. A byte holds two of its codes: one from a group, and one from the next.
"""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer

from jaxtrain.kernels.context import active_platform
from jaxtrain.kernels.products import Inputs, Kernel, Outputs, in_float16_range, product

Scheme = Literal["int8", "int4"]
Draws = np.random.PCG64 | None

_GROUP = 32
_SLAB = 2**18
"""Weights that are quantised at once. More would not stay in the processor's cache."""


class Quantized(NamedTuple):
    codes: Integer[Array, "rows outputs"]
    scales: Float[Array, "groups outputs"]


def quantized_like(shape: tuple[int, ...], scheme: Scheme) -> list[jax.ShapeDtypeStruct]:
    """The codes and the scales of a matrix of this shape."""
    inputs, outputs = shape
    pairs = -(-inputs // (2 * _GROUP))
    parts: Any = {
        "int8": [(inputs, np.int8), (1, np.float32)],
        "int4": [(pairs * _GROUP, np.uint8), (pairs * 2, jnp.bfloat16)],
    }
    return [jax.ShapeDtypeStruct((rows, outputs), dtype) for rows, dtype in parts[scheme]]


def quantize(kernel: np.ndarray, scheme: Scheme, dithers: bool = False) -> list[np.ndarray]:
    """To the nearest code; or if it `dithers`, up or down by fixed draws, right on average."""
    parts = [np.empty(like.shape, like.dtype) for like in quantized_like(kernel.shape, scheme)]
    width, draws = max(_SLAB // len(kernel), 1), np.random.PCG64(0) if dithers else None
    for start in range(0, kernel.shape[1], width):
        columns = slice(start, start + width)
        # A row for each output, which is how the files hold them.
        by_output = np.asarray(kernel[:, columns].T, np.float32, order="C")
        made = (_in_8_bits if scheme == "int8" else _in_4_bits)(by_output, draws)
        for whole, part in zip(parts, made, strict=True):
            whole[:, columns] = part.T
    return parts


def _in_8_bits(weights: np.ndarray, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(weights).max(axis=-1, keepdims=True) / np.float32(127)
    return _codes(weights, scales, -127, 127, draws), scales


def _in_4_bits(weights: np.ndarray, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
    groups = np.pad(weights, [(0, 0), (0, -weights.shape[1] % (2 * _GROUP))])
    groups = groups.reshape(len(weights), -1, 2, _GROUP)
    # The codes run from -8 to 7, so the scale's sign gives -8 to a group's largest weight.
    largest = np.take_along_axis(groups, np.abs(groups).argmax(axis=-1)[..., None], axis=-1)
    scales = (largest / -8).astype(jnp.bfloat16)
    codes = (_codes(groups, scales.astype(np.float32), -8, 7, draws) + 8).view(np.uint8)
    packed = codes[:, :, 0] | codes[:, :, 1] << 4
    return packed.reshape(len(weights), -1), scales.reshape(len(weights), -1)


def _codes(
    weights: np.ndarray, scales: np.ndarray, least: int, most: int, draws: Draws
) -> np.ndarray:
    steps = weights / np.where(scales == 0, 1, scales)
    if draws:  # The weight that sets the scale keeps its code.
        steps += dither(draws, steps.shape) * (steps > least + 0.5)
    return np.rint(steps).clip(least, most).astype(np.int8)


def dither(draws: np.random.PCG64, shape: tuple[int, ...]) -> np.ndarray:
    """Noise within half a step. Added before rounding, it makes that right on average."""
    bits = draws.random_raw(math.prod(shape) // 4 + 1).view(np.int16)[: math.prod(shape)]
    return (bits.reshape(shape) + np.float32(0.5)) / np.float32(2**16)


def rounded(kernel: np.ndarray, scheme: Scheme, dithers: bool = False) -> np.ndarray:
    """The values that `expand` gives, made on the host: JAX would compile for each shape."""
    codes, scales = quantize(kernel, scheme, dithers)
    if scheme == "int8":
        return codes * scales
    packed = codes.reshape(-1, _GROUP, kernel.shape[1])
    levels = np.stack([packed & 15, packed >> 4], axis=1).view(np.int8) - 8
    groups = levels * scales.astype(np.float32).reshape(len(packed), 2, 1, -1)
    return groups.reshape(-1, kernel.shape[1])[: len(kernel)]


def expand(matrix: Quantized, inputs: int, dtype: DTypeLike) -> Kernel:
    codes, scales = matrix.codes, matrix.scales.astype(jnp.float32)
    if codes.dtype == jnp.int8:
        return (codes.astype(jnp.float32) * scales).astype(dtype)
    outputs = codes.shape[-1]
    shifts = jnp.array([0, 4], jnp.int32)[:, None, None]
    levels = (codes.reshape(-1, 1, _GROUP, outputs).astype(jnp.int32) >> shifts & 15) - 8
    groups = levels.astype(jnp.float32) * scales.reshape(-1, 2, 1, outputs)
    return groups.astype(dtype).reshape(-1, outputs)[:inputs]


def _scales_outputs(matrix: Quantized, dtype: DTypeLike) -> bool:
    """A TPU widens the codes as it reads them. In float16 the unscaled sums would overflow."""
    return matrix.codes.dtype == jnp.int8 and active_platform.value == "tpu" and dtype != "float16"


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def quantized_product(dtype: DTypeLike, wide: bool, x: Inputs, matrix: Quantized) -> Outputs:
    """`x @ matrix`, with operands in `dtype`. If `wide`, `x` and the result may be any size."""
    if _scales_outputs(matrix, dtype):
        sums = jnp.dot(x, matrix.codes.astype(dtype), preferred_element_type=jnp.float32)
        return (sums * matrix.scales[0]).astype(dtype)
    kernel = expand(matrix, x.shape[-1], dtype)
    return in_float16_range(x, kernel) if wide else product(x, kernel)


def _forward(dtype: DTypeLike, wide: bool, x: Inputs, matrix: Quantized) -> tuple[Outputs, Any]:
    return quantized_product(dtype, wide, x, matrix), (matrix, jnp.zeros((0, x.shape[-1]), x.dtype))


def _backward(dtype: DTypeLike, wide: bool, saved: Any, d_y: Outputs) -> tuple[Inputs, None]:
    matrix, like = saved
    # Otherwise the compiler would keep every layer's expansion from the forward pass.
    matrix, d_y = jax.lax.optimization_barrier((matrix, d_y))
    if _scales_outputs(matrix, dtype):
        d_x = (d_y * matrix.scales[0]).astype(dtype) @ matrix.codes.astype(dtype).T
    else:
        kernel = expand(matrix, like.shape[-1], dtype).T
        d_x = in_float16_range(d_y, kernel) if wide else product(d_y, kernel)
    return d_x.astype(like.dtype), None


quantized_product.defvjp(_forward, _backward)
