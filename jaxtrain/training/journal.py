"""Turns the state's running metrics into records, and hands them to the reporter and callbacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware.stopwatch import Stopwatch
from jaxtrain.tasks.metrics import Averages, finite_or_none
from jaxtrain.training.progress import Progress

Record = dict[str, Any]
Callback = Callable[[Record], Any]


class Moment(NamedTuple):
    step: int
    seconds: float


class DivergedError(JaxtrainError):
    def __init__(self, step: int, precision: str) -> None:
        other = ", or hardware.precision: float32" if precision == "float16" else ""
        super().__init__(
            f"Training diverged: the loss or the weights were not finite by step {step}. Earlier "
            "checkpoints are untouched. Try a lower optimizer.learning_rate, optimizer.clip_norm: "
            f"1.0 or optimizer.warmup: 0.1{other}, with --restart; and look for extreme values in "
            "the data."
        )


@dataclass
class Journal:
    progress: Progress
    stopwatch: Stopwatch
    steps_per_epoch: int
    work_between: Callable[[int, int], dict[str, float]]
    """The work done in some steps, by the name of its rate, such as `examples_per_second`."""
    write: Callable[[Record], None] | None
    callbacks: Sequence[Callback] = ()
    stop_requested: bool = False
    _mark: Moment = field(init=False)

    def __post_init__(self) -> None:
        self._mark = self.now(self.progress.step)

    def now(self, step: int) -> Moment:
        return Moment(step, self.stopwatch.training_seconds())

    def train_record(self, step: int, metrics: Averages, rate: float, reached: Moment) -> Record:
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
        return self._record(step, "train", figures | speeds | {"seconds": now})

    def validation_record(self, metrics: dict[str, Any]) -> None:
        self._record(self.progress.step, "validation", metrics)

    def _record(self, step: int, split: str, figures: dict[str, Any]) -> Record:
        place = {"step": step, "epoch": step / self.steps_per_epoch, "split": split}
        record = place | finite_or_none(figures) | {"learning_rate": self.progress.learning_rate}
        if self.write:
            self.write(record)
        self.progress.records += 1
        for callback in self.callbacks:
            answer = callback(dict(record))
            # Not any true value: `lambda record: file.write(...)` returns a count.
            self.stop_requested |= answer is True or answer is np.True_ or str(answer) == "stop"
        return record
