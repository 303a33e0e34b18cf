"""What a metric is: its direction, and how it is added up while the model trains."""

from __future__ import annotations

import logging
import math
from typing import Any, NamedTuple

import flax.struct
import jax.numpy as jnp
from clu import metrics
from jaxtyping import Array, Float

logger = logging.getLogger(__name__)

Scores = dict[str, Any]
"""A data set's metrics, by name. One that is undefined for the data is None."""
FAILED = "failed_metrics"
"""Among the scores, a list of the user's own metrics that gave no number. Absent if all did."""


class Metric(NamedTuple):
    """A single figure that a run can follow."""

    maximize: bool
    running: bool = False
    """Whether the loss function reports it too, for each training record."""


HIGH, LOW = Metric(maximize=True), Metric(maximize=False)
RUNNING_HIGH, RUNNING_LOW = Metric(True, running=True), Metric(False, running=True)


@flax.struct.dataclass
class WeightedAverage(metrics.Average):
    """A total and its weight. Unlike means, these merge across batches of any size."""

    @classmethod
    def empty(cls) -> WeightedAverage:
        return cls(total=jnp.float32(0), count=jnp.float32(0))

    @classmethod
    def from_model_output(  # type: ignore[override]
        cls, values: Float[Array, "*shape"], weights: Float[Array, "*shape"]
    ) -> WeightedAverage:
        # Filler is selected away, as 0 times NaN would be NaN.
        return cls(total=jnp.where(weights > 0, values * weights, 0).sum(), count=weights.sum())


average = WeightedAverage.from_model_output
Averages = dict[str, WeightedAverage]


def merged(first: Averages, second: Averages) -> Averages:
    return {name: first[name].merge(second[name]) for name in first}  # type: ignore[misc]


def unless_undefined(scores: Scores) -> Scores:
    """A loss of NaN comes from outputs that are no numbers, which argmax would take for class 0."""
    if not math.isnan(scores.get("loss") or 0):
        return scores
    logger.warning(
        "Some of the model's outputs are not finite numbers, so there are no scores. Look for a "
        "value that is far beyond those of the training data."
    )
    counts = {name: value for name, value in scores.items() if isinstance(value, int)}
    return {
        name: None for name, value in scores.items() if not isinstance(value, list | dict)
    } | counts


def finite_or_none(figures: Scores) -> Scores:
    """JSON has no NaN."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in figures.items()
    }
