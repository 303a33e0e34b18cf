"""Position embeddings for another grid of patches, by PyTorch's bicubic interpolation.

`jax.image.resize` has another cubic and treats the edges differently.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

_A = -0.75


def _weights(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Each new place is a sum over its four nearest old ones. The edges repeat."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(centres - taps)
    near, far = ((_A + 2) * d - (_A + 3)) * d * d + 1, ((d - 5) * d + 8) * d * _A - 4 * _A
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), np.where(d <= 1, near, far))
    return matrix


def resample_positions(
    table: Float[Any, "1+old_patches width"], old: tuple[int, int], new: tuple[int, int]
) -> Float[Any, "1+new_patches width"]:
    """The first row is the class token's, and is kept. A NumPy table stays on the host.

    Two small products, since a gather's gradient would be a scatter.
    """
    if old == new:
        return table
    xp, table = table.__array_namespace__(), table.astype(np.float32)
    einsum: Any = np.einsum if xp is np else partial(jnp.einsum, precision="highest")
    grid = einsum("yh,hwf->ywf", _weights(old[0], new[0]), table[1:].reshape(*old, -1))
    grid = einsum("xw,ywf->yxf", _weights(old[1], new[1]), grid)
    return xp.concatenate([table[:1], grid.reshape(new[0] * new[1], -1)])
