"""What the host knows of a run: how far it has come, and the records of its metrics."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from pydantic import BaseModel, Field

from jaxtrain.config.schema import TrainingConfig
from jaxtrain.hardware.stopwatch import Stopwatch
from jaxtrain.run_dir.formats import Evaluation
from jaxtrain.tasks.metrics import FAILED, Averages, Scores, finite_or_none

logger = logging.getLogger(__name__)

Callback = Callable[[dict[str, Any]], Any]

_ROUNDING = 0.01
"""The share by which another device or precision may move a score."""


class Progress(BaseModel):
    """The host's half of a checkpoint: the best result so far, and the patience counters."""

    training: TrainingConfig = Field(exclude=True)
    maximize: bool = Field(exclude=True)
    """Whether a higher `training.monitor` is better. Each command gives these two anew."""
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
    skipped_steps: int = 0
    """Those whose gradients overflowed float16."""
    seconds: dict[str, float] = {}

    def is_over(self, total_steps: int) -> bool:
        return (self.step >= total_steps or self.stopped_early) and not self.evaluation_due

    @property
    def leader(self) -> Evaluation | None:
        """The best evaluation, on the schedule or off it."""
        return self.ending if self.ending and self._beats(self.ending, self.best) else self.best

    def scores_at(self, step: int | None) -> Scores | None:
        known = self.ending, self.best, self.latest
        return next((each.metrics for each in known if each and each.step == step), None)

    def note_ending(self, ending: Evaluation) -> None:
        """No counter changes, so a run that grows goes on to train as a straight one does."""
        if self.training.restore_best and self._beats(ending, self.leader):
            self.ending = ending

    def recall(
        self, rescored: list[tuple[Evaluation, Evaluation]], endings: list[Evaluation]
    ) -> None:
        """Chooses among the best and the endings by the old and new scores of the saved steps."""
        monitor, best, has_moved = self.training.monitor, self.best, False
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
        is_outdone = any(self._beats(each, best) for each in endings)
        if best and (best.step in again or has_moved or not is_outdone):
            saved = (again.get(each.step) for each in (best, self.latest) if each)
            self.best = next((e for e in saved if e and e.metrics.get(monitor) is not None), None)
            has_moved |= not self.best or self.best.step != best.step
        for each in endings:
            self.note_ending(each)
        if has_moved:
            leader = self.best or self.ending
            self.patience_mark = leader.metrics[monitor] if leader else None

    def note(self, metrics: Scores) -> None:
        """Takes in a scheduled evaluation of the current step."""
        self.latest, self.evaluation_due = Evaluation(step=self.step, metrics=metrics), False
        config = self.training
        if config.monitor in metrics.get(FAILED, ()):  # A fault in a metric must not end the run.
            return
        if self._beats(self.latest, self.best):
            self.best, self.evaluations_on_plateau = self.latest, 0
        else:
            self.evaluations_on_plateau += 1
        if config.plateau and self.evaluations_on_plateau >= config.plateau.patience:
            self.rate_reductions, self.evaluations_on_plateau = self.rate_reductions + 1, 0

        if stopping := config.early_stopping:
            value = metrics.get(config.monitor)
            if self._improves(value, self.patience_mark, stopping.min_delta):
                self.patience_mark, self.evaluations_without_gain = value, 0
            else:
                self.evaluations_without_gain += 1
            self.stopped_early |= self.evaluations_without_gain >= stopping.patience

    def _beats(self, new: Evaluation, old: Evaluation | None) -> bool:
        monitor = self.training.monitor
        return self._improves(new.metrics.get(monitor), old.metrics[monitor] if old else None)

    def _improves(self, value: float | None, best: float | None, by: float = 0.0) -> bool:
        if value is None or not math.isfinite(value):
            return False
        if best is None:
            return True
        return value > best + by if self.maximize else value < best - by


class Moment(NamedTuple):
    step: int
    seconds: float


@dataclass
class Journal:
    """Turns metrics into records, and hands them to the reporter and the callbacks."""

    progress: Progress
    stopwatch: Stopwatch
    steps_per_epoch: int
    work_between: Callable[[int, int], dict[str, float]]
    """The work done in some steps, by the name of its rate, such as `examples_per_second`."""
    write: Callable[[dict[str, Any]], None] | None
    callbacks: Sequence[Callback] = ()
    stop_requested: bool = False
    _mark: Moment = field(init=False)

    def __post_init__(self) -> None:
        self._mark = self.now(self.progress.step)

    def now(self, step: int) -> Moment:
        return Moment(step, self.stopwatch.training_seconds())

    def train_record(self, step: int, metrics: Averages, rate: float, reached: Moment) -> None:
        """The dispatch went on to `reached`, so the time of `step` is interpolated."""
        metrics = jax.tree.map(float, metrics)
        means = {name: each.compute() if each.count else None for name, each in metrics.items()}
        first, then = self._mark
        now = then + (reached.seconds - then) * (step - first) / (reached.step - first)
        speeds = {
            name: amount / (now - then) for name, amount in self.work_between(first, step).items()
        }
        self._mark = Moment(step, now)
        # The float32 nearest to 0.001 should read as 0.001.
        self.progress.learning_rate = float(str(np.float32(rate)))
        figures = {"loss": means.pop("loss"), **means, "weight": metrics["loss"].count}
        self._record(step, "train", figures | speeds | {"seconds": now})

    def validation_record(self, metrics: dict[str, Any]) -> None:
        self._record(self.progress.step, "validation", metrics)

    def _record(self, step: int, split: str, figures: dict[str, Any]) -> None:
        place = {"step": step, "epoch": step / self.steps_per_epoch, "split": split}
        record = place | finite_or_none(figures) | {"learning_rate": self.progress.learning_rate}
        if self.write:
            self.write(record)
        self.progress.records += 1
        for callback in self.callbacks:
            answer = callback(dict(record))
            # Not any true value: `lambda record: file.write(...)` returns a count.
            self.stop_requested |= answer is True or answer is np.True_ or str(answer) == "stop"
