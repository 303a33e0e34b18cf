"""A 3x3 convolution by Winograd's F(2x2, 3x3), as in Lavin and Gray, 2015.

A 2x2 tile of output depends on a 4x4 tile of input. In the right basis, that takes 16 matrix
products where the direct sum takes 36. The changes of basis only add, subtract and halve.
"""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrain.kernels.context import active_mesh
from jaxtrain.kernels.products import transposed_product

Images = Float[Array, "rows height width channels"]
Kernel = Float[Array, "3 3 inputs outputs"]
Tiles = Float[Array, "16 tiles channels"]


def _on_both_axes(*rows: list[float]) -> np.ndarray:
    return np.kron(rows, rows).astype(np.float32)


# The paper's B transposed, G, and A transposed.
_FROM_INPUT = _on_both_axes([1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1])
_FROM_KERNEL = _on_both_axes([1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1])
_TO_OUTPUT = _on_both_axes([1, 1, 1, 0], [0, 1, -1, -1])

_TILES_AT_ONCE = 768
"""Enough for a product to use several cores, and few enough to stay in the CPU's cache."""


def repays(x: Images) -> bool:
    """With few channels, pixels or images, the changes of basis cost more than they save."""
    return x.shape[3] >= 16 and min(x.shape[1:3]) >= 4 and _tile_count(x) >= _TILES_AT_ONCE


@jax.custom_vjp
def convolve(x: Images, kernel: Kernel) -> Images:
    """With a stride of 1 and `SAME` padding."""
    matrices = _matrices(kernel)
    y = jax.lax.map(lambda part: _output(_tiles(part, _FROM_INPUT), matrices, part), _groups(x))
    return y.reshape(*x.shape[:3], -1)


def _backward(saved: tuple[Images, Kernel], d_y: Images) -> tuple[Images, Kernel]:
    """The input's gradient is a convolution too, with the kernel flipped. The tiles that it
    takes also give the kernel's gradient, flipped the same way."""
    x, kernel = saved
    matrices = _matrices(kernel[::-1, ::-1].swapaxes(2, 3))

    def one(total: Array, parts: tuple[Images, Images]) -> tuple[Array, Images]:
        part, tiles = parts[0], _tiles(parts[1], _FROM_INPUT)
        total += transposed_product(_tiles(part, _TO_OUTPUT.T), tiles)
        return total, _output(tiles, matrices, part)

    zeros = jnp.zeros((16, *kernel.shape[2:]), jnp.float32)
    total, d_x = jax.lax.scan(one, zeros, (_groups(x), _groups(d_y)))
    d_kernel = jnp.tensordot(_FROM_KERNEL.T, total, 1).reshape(kernel.shape)[::-1, ::-1]
    return d_x.reshape(x.shape), d_kernel.astype(kernel.dtype)


convolve.defvjp(lambda x, kernel: (convolve(x, kernel), (x, kernel)), _backward)


def _grid(x: Images) -> tuple[int, int, int]:
    return len(x), (x.shape[1] + 1) // 2, (x.shape[2] + 1) // 2


def _tile_count(x: Images) -> int:
    return int(np.prod(_grid(x)))


def _groups(x: Images) -> Float[Array, "groups rows height width channels"]:
    """Images that several devices share stay together."""
    mesh = active_mesh.value
    wanted = _tile_count(x) // _TILES_AT_ONCE if mesh and mesh.size == 1 else 1
    groups = max(count for count in range(1, max(wanted, 1) + 1) if len(x) % count == 0)
    return x.reshape(groups, -1, *x.shape[1:])


def _matrices(kernel: Kernel) -> Float[Array, "16 inputs outputs"]:
    taps = kernel.reshape(9, *kernel.shape[2:])
    return jnp.tensordot(_FROM_KERNEL, taps, 1).astype(kernel.dtype)


def _tiles(x: Images, basis: np.ndarray) -> Tiles:
    """A tile for each 2x2 pixels: just those, or with a margin of 1 if the basis takes 16."""
    side, margin = (4, 1) if basis.shape[1] == 16 else (2, 0)
    (rows, down, across), channels = _grid(x), x.shape[3]
    edges = [(margin, margin + length % 2) for length in x.shape[1:3]]
    pairs = jnp.pad(x.astype(jnp.float32), [(0, 0), *edges, (0, 0)])
    pairs = pairs.reshape(rows, down + margin, 2, across + margin, 2, channels)
    pixels = [
        pairs[:, i // 2 : i // 2 + down, i % 2, j // 2 : j // 2 + across, j % 2]
        for i, j in np.ndindex(side, side)
    ]
    return _combined(basis, pixels).reshape(16, -1, channels).astype(x.dtype)


def _output(tiles: Tiles, matrices: Float[Array, "16 inputs outputs"], like: Images) -> Images:
    rows, down, across = _grid(like)
    products = jnp.matmul(tiles, matrices, preferred_element_type=jnp.float32)
    y = _combined(_TO_OUTPUT, list(products)).reshape(2, 2, rows, down, across, -1)
    y = y.transpose(2, 3, 0, 4, 1, 5).reshape(rows, 2 * down, 2 * across, -1)
    return y[:, : like.shape[1], : like.shape[2]].astype(like.dtype)


def _combined(signs: np.ndarray, parts: list[Array]) -> Array:
    """`signs @ parts`, written as sums, which fuse with the slicing that made the parts."""
    terms = ([parts[i] if row[i] > 0 else -parts[i] for i in np.flatnonzero(row)] for row in signs)
    return jnp.stack([reduce(jnp.add, row) for row in terms])
