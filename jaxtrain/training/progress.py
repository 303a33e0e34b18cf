"""The host's half of a checkpoint: the best result so far, and the patience counters."""

import math
from typing import Any

from pydantic import BaseModel

from jaxtrain.config.schema import TrainingConfig

_LOWER_IS_BETTER = ("loss", "error", "mse", "mae", "perplexity", "nll")


def improves(monitor: str, value: float | None, best: float | None, by: float = 0.0) -> bool:
    if value is None or not math.isfinite(value):
        return False
    if best is None:
        return True
    minimised = any(word in monitor.lower() for word in _LOWER_IS_BETTER)
    return value < best - by if minimised else value > best + by


class Evaluation(BaseModel):
    step: int
    metrics: dict[str, Any]


class Progress(BaseModel):
    step: int = 0
    records: int = 0
    """Lines of metrics.jsonl that belong to the steps so far."""
    evaluation_due: bool = False
    stopped_early: bool = False
    best: Evaluation | None = None
    latest: Evaluation | None = None
    patience_mark: float | None = None
    """The value to beat by `min_delta`. Smaller gains make a new best but do not move it."""
    evaluations_without_gain: int = 0
    evaluations_on_plateau: int = 0
    rate_reductions: int = 0
    learning_rate: float = 0.0
    seconds: dict[str, float] = {}

    def beaten_by(self, metrics: dict[str, Any], monitor: str) -> bool:
        best = self.best.metrics[monitor] if self.best else None
        return improves(monitor, metrics.get(monitor), best)

    def note(self, metrics: dict[str, Any], config: TrainingConfig) -> None:
        """Takes in a scheduled evaluation of the current step."""
        self.latest, self.evaluation_due = Evaluation(step=self.step, metrics=metrics), False
        if self.beaten_by(metrics, config.monitor):
            self.best, self.evaluations_on_plateau = self.latest, 0
        else:
            self.evaluations_on_plateau += 1
        if config.plateau and self.evaluations_on_plateau >= config.plateau.patience:
            self.rate_reductions, self.evaluations_on_plateau = self.rate_reductions + 1, 0

        if stopping := config.early_stopping:
            value = metrics.get(config.monitor)
            if improves(config.monitor, value, self.patience_mark, stopping.min_delta):
                self.patience_mark, self.evaluations_without_gain = value, 0
            else:
                self.evaluations_without_gain += 1
            self.stopped_early |= self.evaluations_without_gain >= stopping.patience
