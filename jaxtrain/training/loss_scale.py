"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

FIRST, SMALLEST, LARGEST = 2.0**15, 1.0, 2.0**24
CALM_STEPS_TO_GROW = 1000
HOPELESS_SKIPS = 30
"""More overflows in a row than it takes to halve the largest scale down to the smallest."""


class LossScale(NamedTuple):
    scale: Float[Array, ""]
    streak: Int[Array, ""]
    """Finite steps in a row if positive, overflows in a row if negative."""

    @classmethod
    def first(cls) -> LossScale:
        return cls(jnp.float32(FIRST), jnp.int32(0))

    @property
    def hopeless(self) -> Bool[Array, ""]:
        return self.streak <= -HOPELESS_SKIPS

    def after(self, finite: Bool[Array, ""]) -> LossScale:
        streak = jnp.where(finite, jnp.maximum(self.streak, 0) + 1, jnp.minimum(self.streak, 0) - 1)
        grows = streak >= CALM_STEPS_TO_GROW
        scale = self.scale * jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(scale, SMALLEST, LARGEST), jnp.where(grows, 0, streak))


def all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
