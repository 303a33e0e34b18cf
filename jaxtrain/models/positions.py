"""Positions for a transformer: rotary, as a relative bias, or from a resized table."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxtrain.kernels.context import active_platform
from jaxtrain.models.layers import uniform


def frequencies(head_width: int, base: float) -> np.ndarray:
    """Rotary speeds: radians a position, for each pair of features."""
    return base ** -(np.arange(0, head_width, 2) / head_width)


def slow_long_waves(
    speeds: np.ndarray, factor: float, context: int, few_turns: float, many_turns: float
) -> np.ndarray:
    """Stretches a model beyond the `context` it was trained on.

    Pairs that make few turns in that context slow down by `factor`. Pairs that make many keep
    their speed, since they tell neighbours apart. Those between are blended.
    """
    turns = speeds * context / (2 * np.pi)
    return speeds * np.interp(turns, [few_turns, many_turns], [1 / factor, 1])


def slow_by_pair(
    speeds: np.ndarray,
    factor: float,
    context: int,
    few_turns: float,
    many_turns: float,
    whole_pairs: bool,
) -> np.ndarray:
    """YaRN. As `slow_long_waves`, but the blend is even over the pairs, not over their turns."""
    turns = speeds[0] * context / (2 * np.pi)
    fall = np.log(speeds[0] / speeds[1])  # From each pair to the next.
    first, last = np.log(turns / np.array([many_turns, few_turns])) / fall
    if whole_pairs:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(speeds) - 1)
    slowed = np.clip((np.arange(len(speeds)) - first) / (last - first or 0.001), 0, 1)
    return speeds * (1 - slowed + slowed / factor)


def rotate(
    x: Float[Array, "rows length heads features"],
    positions: Int[Array, "rows length"],
    speeds: tuple[float, ...] | Float[Array, " pairs"],
    gain: float | Float[Array, ""] = 1.0,
) -> Float[Array, "rows length heads features"]:
    """Turns queries or keys by an angle that grows with their position (RoPE).

    Feature `i` pairs with feature `i + pairs`. Any features after those stay as they are.
    """
    pairs, still = len(speeds), x.shape[-1] - 2 * len(speeds)
    by_pair = np.asarray(speeds, np.float32) if isinstance(speeds, tuple) else speeds
    angles = positions[..., None, None].astype(jnp.float32) * by_pair
    cos, sin = jnp.cos(angles) * gain, jnp.sin(angles) * gain
    if active_platform.value == "tpu":
        # Half a head fills a quarter of a TPU's lanes, so the matrix unit swaps the halves.
        swap = np.pad(np.kron([[0, 1], [-1, 0]], np.eye(pairs)), (0, still)).astype(x.dtype)
        cos, sin = jnp.tile(cos, 2), jnp.tile(sin, 2)
        if still:
            rest = [(0, 0)] * 3 + [(0, still)]
            cos, sin = jnp.pad(cos, rest, constant_values=1), jnp.pad(sin, rest)
        return x * cos + (x @ swap) * sin
    first, second, *unturned = jnp.split(
        x.astype(jnp.float32), [pairs, 2 * pairs] if still else 2, axis=-1
    )
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([*turned, *unturned], axis=-1)


class RelativeBias(nnx.Module):
    """A learned bias on attention's scores, by how far a key is from its query.

    Near distances have a bucket each, and far ones share buckets that widen, as in T5.
    """

    def __init__(
        self, heads: int, buckets: int, max_distance: int, causal: bool, rngs: nnx.Rngs
    ) -> None:
        self.embedding = nnx.Param(uniform()(rngs.params(), (buckets, heads), jnp.float32))
        self.causal = causal
        self.starts = _bucket_starts(buckets if causal else buckets // 2, max_distance)

    def __call__(
        self, query_index: Int[Array, "*rows queries"], key_index: Int[Array, "*rows keys"]
    ) -> Float[Array, "*rows heads queries keys"]:
        """A text's tokens are adjacent, so places in a packed row serve as positions."""
        ahead = key_index[..., None, :] - query_index[..., :, None]
        distance = -ahead if self.causal else jnp.abs(ahead)
        bucket = (distance[..., None] >= np.array(self.starts, np.int32)).sum(axis=-1)
        if not self.causal:
            bucket += (ahead > 0) * (len(self.starts) + 1)
        # A lookup's gradient would be a scatter, which a TPU takes one element at a time.
        table = self.embedding[...].astype(jnp.float32)
        chosen = jax.nn.one_hot(bucket, len(table))
        return jnp.einsum("...qkb,bh->...hqk", chosen, table, precision="highest")


def _bucket_starts(buckets: int, max_distance: int) -> tuple[int, ...]:
    """The least distance in each bucket after the first. Float32 rounds as PyTorch does."""
    exact = buckets // 2
    far = np.arange(exact, max_distance + 1, dtype=np.float32)
    steps = np.log(far / exact) / math.log(max_distance / exact) * (buckets - exact)
    later = np.searchsorted(steps.astype(np.int32), np.arange(buckets - exact)) + exact
    return (*range(1, exact), *later.tolist())


def _bicubic_weights(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Each new place is a sum over its four nearest old ones, and the edges repeat, as in PyTorch.

    `jax.image.resize` has another cubic and treats the edges differently.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = np.abs(centres - taps), -0.75
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), np.where(d <= 1, near, far))
    return matrix


def resample_positions(
    table: Float[Any, "1+old_patches width"], old: tuple[int, int], new: tuple[int, int]
) -> Float[Any, "1+new_patches width"]:
    """Embeddings for another grid of patches. The first row is the class token's, and is kept.

    Two small products, since a gather's gradient would be a scatter. NumPy stays on the host.
    """
    if old == new:
        return table
    xp, table = table.__array_namespace__(), table.astype(np.float32)
    einsum: Any = np.einsum if xp is np else partial(jnp.einsum, precision="highest")
    grid = einsum("yh,hwf->ywf", _bicubic_weights(old[0], new[0]), table[1:].reshape(*old, -1))
    grid = einsum("xw,ywf->yxf", _bicubic_weights(old[1], new[1]), grid)
    return xp.concatenate([table[:1], grid.reshape(new[0] * new[1], -1)])
