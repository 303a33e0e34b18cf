"""`training.ema`: an exponential moving average of the weights.

It is PyTorch's `AveragedModel` with `get_ema_multi_avg_fn(decay)` and `use_buffers=True`, updated
after each step. BatchNorm's statistics are averaged too, so that they suit the averaged weights.
"""

from __future__ import annotations

import logging
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Shaped

from jaxtrain.models.pure_model import Weights

logger = logging.getLogger(__name__)


class MovingAverage(NamedTuple):
    weights: Weights
    has_begun: Bool[Array, ""]
    """The first update copies the weights. Float16 may skip steps, so the step does not tell."""

    @classmethod
    def first(cls, weights: Weights) -> MovingAverage:
        return cls({path: jnp.copy(weight) for path, weight in weights.items()}, jnp.bool_(False))

    def after(self, weights: Weights, decay: float) -> MovingAverage:
        def moved(old: Shaped[Array, "*shape"], new: Shaped[Array, "*shape"]) -> Array:
            if not jnp.issubdtype(new.dtype, jnp.floating):  # A count has no average.
                return new
            return jnp.where(self.has_begun, old + (1 - decay) * (new - old), new)

        averaged = {path: moved(old, weights[path]) for path, old in self.weights.items()}
        return MovingAverage(averaged, jnp.bool_(True))


def warn_if_too_slow(decay: float, steps: int) -> None:
    if (left := decay ** (steps - 1)) > 0.05 and steps >= 20:
        logger.warning(
            "With training.ema: %s, the first step's weights are still %.0f%% of the average after "
            "all %d steps. About %s would suit a run this short.",
            *(decay, 100 * left, steps, round(1 - 10 / steps, len(str(steps)) - 1)),
        )
