"""Rotary positions: queries and keys rotate by an angle that grows with their position."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxtrain.kernels.context import active_platform


def frequencies(head_width: int, base: float) -> np.ndarray:
    """Radians a position, for each pair of features."""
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
    """Feature `i` pairs with feature `i + pairs`. Any features after those stay as they are."""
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
