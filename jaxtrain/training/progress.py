"""The host's half of a checkpoint: the best result so far, and the patience counters."""

import logging
import math
from typing import Any

from pydantic import BaseModel, Field

from jaxtrain.config.schema import TrainingConfig
from jaxtrain.run_dir.formats import Evaluation
from jaxtrain.tasks.metrics import FAILED

logger = logging.getLogger(__name__)

_ROUNDING = 0.01
"""The share by which another device or precision may move a score."""


def improves(value: float | None, best: float | None, maximize: bool, by: float = 0.0) -> bool:
    if value is None or not math.isfinite(value):
        return False
    if best is None:
        return True
    return value > best + by if maximize else value < best - by


class Progress(BaseModel):
    step: int = 0
    records: int = 0
    """Lines of metrics.jsonl that belong to the steps so far."""
    evaluation_due: bool = False
    stopped_early: bool = False
    best: Evaluation | None = None
    latest: Evaluation | None = None
    ending: Evaluation | None = Field(None, exclude=True)
    """The best one off the schedule. It comes after the last checkpoint, so `run.json` keeps it."""
    patience_mark: float | None = None
    """The value to beat by `min_delta`. Smaller gains make a new best but do not move it."""
    evaluations_without_gain: int = 0
    evaluations_on_plateau: int = 0
    rate_reductions: int = 0
    learning_rate: float = 0.0
    seconds: dict[str, float] = {}

    def is_over(self, total_steps: int) -> bool:
        return (self.step >= total_steps or self.stopped_early) and not self.evaluation_due

    def beaten_by(self, metrics: dict[str, Any], monitor: str, maximize: bool) -> bool:
        best = self.best.metrics[monitor] if self.best else None
        return improves(metrics.get(monitor), best, maximize)

    def leader(self, monitor: str, maximize: bool) -> Evaluation | None:
        """The best evaluation, on the schedule or off it."""
        leads = self.ending and self.beaten_by(self.ending.metrics, monitor, maximize)
        return self.ending if leads else self.best

    def scores_at(self, step: int | None) -> dict[str, Any] | None:
        known = self.ending, self.best, self.latest
        return next((each.metrics for each in known if each and each.step == step), None)

    def note_ending(self, ending: Evaluation, config: TrainingConfig, maximize: bool) -> None:
        """No counter changes, so a run that grows goes on to train as a straight one does."""
        leader = self.leader(config.monitor, maximize)
        to_beat = leader.metrics[config.monitor] if leader else None
        if config.restore_best and improves(ending.metrics.get(config.monitor), to_beat, maximize):
            self.ending = ending

    def recall(
        self,
        rescored: list[tuple[Evaluation, Evaluation]],
        endings: list[Evaluation],
        config: TrainingConfig,
        maximize: bool,
    ) -> None:
        """Chooses among the best and the endings by the old and new scores of the saved steps."""
        monitor, best, has_moved = config.monitor, self.best, False
        again = {new.step: new for _, new in rescored}
        for old, new in rescored:
            was, now = old.metrics.get(monitor), new.metrics.get(monitor)
            if was is not None and (now is None or not math.isclose(was, now, rel_tol=_ROUNDING)):
                has_moved = True
                logger.warning(
                    "The weights of step %d now have a %s of %.4g, not %.4g. Later ones are "
                    "compared with that.",
                    *(old.step, monitor, math.nan if now is None else now, was),
                )
        endings = [again[each.step] for each in endings]
        # One that was pruned for an ending still drives the counters, while that ending beats it.
        is_outdone = any(self.beaten_by(each.metrics, monitor, maximize) for each in endings)
        if best and (best.step in again or has_moved or not is_outdone):
            saved = (again.get(each.step) for each in (best, self.latest) if each)
            self.best = next((e for e in saved if e and e.metrics.get(monitor) is not None), None)
            has_moved |= not self.best or self.best.step != best.step
        for each in endings:
            self.note_ending(each, config, maximize)
        if has_moved:
            leader = self.best or self.ending
            self.patience_mark = leader.metrics[monitor] if leader else None

    def note(self, metrics: dict[str, Any], config: TrainingConfig, maximize: bool) -> None:
        """Takes in a scheduled evaluation of the current step."""
        self.latest, self.evaluation_due = Evaluation(step=self.step, metrics=metrics), False
        if config.monitor in metrics.get(FAILED, ()):  # A fault in a metric must not end the run.
            return
        if self.beaten_by(metrics, config.monitor, maximize):
            self.best, self.evaluations_on_plateau = self.latest, 0
        else:
            self.evaluations_on_plateau += 1
        if config.plateau and self.evaluations_on_plateau >= config.plateau.patience:
            self.rate_reductions, self.evaluations_on_plateau = self.rate_reductions + 1, 0

        if stopping := config.early_stopping:
            value = metrics.get(config.monitor)
            if improves(value, self.patience_mark, maximize, stopping.min_delta):
                self.patience_mark, self.evaluations_without_gain = value, 0
            else:
                self.evaluations_without_gain += 1
            self.stopped_early |= self.evaluations_without_gain >= stopping.patience
