"""Rotary positions: queries and keys turn by an angle that grows with their position."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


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


def rotate(
    x: Float[Array, "rows length heads features"],
    positions: Int[Array, "rows length"],
    speeds: tuple[float, ...],
) -> Float[Array, "rows length heads features"]:
    """Feature `i` of the first half pairs with feature `i` of the second."""
    angles = positions[..., None, None].astype(jnp.float32) * np.asarray(speeds, np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
