"""The training loop: step, log, evaluate, save."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.hardware.distributed import agree
from jaxtrain.hardware.sharding import place, to_host
from jaxtrain.training.alarms import Alarms
from jaxtrain.training.calendar import Calendar
from jaxtrain.training.forward import CutShortError
from jaxtrain.training.journal import DivergedError, Journal
from jaxtrain.training.state import TrainState
from jaxtrain.training.steppers import Stepper

logger = logging.getLogger(__name__)


@dataclass
class Loop:
    config: Config
    calendar: Calendar
    state: TrainState
    stepper: Stepper
    journal: Journal
    alarms: Alarms
    validate: Callable[[TrainState], dict[str, Any]]
    write_checkpoint: Callable[[TrainState, bool], None]
    """Also told whether this is the command's last."""
    on_step: Callable[[int], None]
    """Told where the run stands, before the first dispatch and after each."""

    def __post_init__(self) -> None:
        self.progress, self.stopwatch = self.journal.progress, self.journal.stopwatch
        self._programs, self._in_flight = self.stepper.programs, self.stepper.in_flight

    def run(self) -> None:
        """Trains until the last step, early stopping, a signal or the time limit."""
        progress, calendar, alarms = self.progress, self.calendar, self.alarms
        self.on_step(progress.step)
        if progress.evaluation_due and self._evaluate():  # The last command was stopped in it.
            self._save()
        while not (self._finished or alarms.stop):
            # A callback may ask to stop at any record, so no dispatch may then run past one.
            stop = calendar.next_stop(progress.step, at_records=bool(self.journal.callbacks))
            sent = self.stepper.advance(self.state, progress.step, stop, calendar.logs)
            self.state, progress.step = sent.state, sent.step
            self.on_step(progress.step)
            if sent.records:
                self._log(sent.records, sent.readings)
            if calendar.evaluates(progress.step):
                self._evaluate()
            alarms.worked()
            alarms.poll()
            is_best = progress.best is not None and progress.best.step == progress.step
            is_due = calendar.saves(progress.step) or alarms.save_due
            if is_best or is_due or self._finished or alarms.stop:
                self._save()

    @property
    def _finished(self) -> bool:
        progress = self.progress
        over = progress.step >= self.calendar.total or progress.stopped_early
        return over and not progress.evaluation_due

    def _log(self, records: dict[int, int], readings: Any) -> None:
        """Writes these records once the devices have caught up, when reading them is free."""
        last = self.progress.step

        def read() -> None:
            sums, rates, hopeless = to_host(readings)
            reached = self.journal.now(last)
            for step, row in records.items():
                if hopeless[row] or not np.isfinite(sums["loss"][row, 0]):
                    raise DivergedError(step, self._programs.compiler.precision)
                totals = {name: pairs[row] for name, pairs in sums.items()}
                self.journal.train_record(step, totals, rates[row], reached)

        self._in_flight.then(read)
        if self.journal.callbacks:
            self._in_flight.drain()
            self._heed_callbacks()

    def _evaluate(self) -> bool:
        """False if a stop cut it short. It is then still due when the run continues."""
        progress, training = self.progress, self.config.training
        progress.evaluation_due = True
        self._in_flight.drain()
        try:
            metrics = self.validate(self.state)
        except CutShortError:
            return False
        self.alarms.worked()
        self.journal.validation_record(metrics)
        reductions = progress.rate_reductions
        progress.note(metrics, training)
        if training.plateau and progress.rate_reductions > reductions:
            first = self.config.optimizer.learning_rate or 0.0
            rate = np.array(first * training.plateau.factor**progress.rate_reductions, np.float32)
            self.state = self.state._replace(peak_rate=place(rate, self._programs.everywhere))
            logger.info("%s has stalled, so the learning rate drops to %g.", training.monitor, rate)
        if self.journal.callbacks:
            self._heed_callbacks()
        return True

    def _heed_callbacks(self) -> None:
        self.progress.stopped_early |= agree([self.journal.stop_requested])[0]

    def _save(self) -> None:
        self._in_flight.drain()
        with self.stopwatch.phase("checkpoint"):
            if not to_host(self._programs.is_healthy(self.state)):
                raise DivergedError(self.progress.step, self._programs.compiler.precision)
            self.progress.seconds = self.stopwatch.seconds()
            self.write_checkpoint(self.state, self._finished or self.alarms.stop is not None)
        self.alarms.saved()
