"""Two ways to send steps to the devices: one at a time, or many to a dispatch."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.hardware.sharding import place, place_rows
from jaxtrain.training.in_flight import InFlight
from jaxtrain.training.prefetch import prefetched
from jaxtrain.training.programs import Programs
from jaxtrain.training.pure_model import Weights
from jaxtrain.training.state import Reading, TrainState
from jaxtrain.training.step import Gathered

HostBatch = dict[str, np.ndarray]
Logs = Callable[[int], bool]
"""Whether a training record is due when this many steps are done."""

_SECONDS_PER_DISPATCH = 0.25


class Sent(NamedTuple):
    """Where a dispatch leaves the run. Its arrays may not have been computed yet."""

    state: TrainState
    step: int
    records: dict[int, int]
    """For each of its steps that logs, that step's row in `readings`."""
    readings: Reading | None = None


class Stepper(ABC):
    _uploads: Generator[Any, None, None]

    def __init__(self, programs: Programs, frozen: Weights) -> None:
        self.programs, self.frozen = programs, frozen
        self.in_flight = InFlight()
        # Otherwise the time of the steps in flight would be put down to compiling.
        programs.before_compiling = self.in_flight.drain

    @abstractmethod
    def advance(self, state: TrainState, step: int, stop: int, logs: Logs) -> Sent:
        """Sends at least one step, and none past `stop`."""

    def close(self) -> None:
        self._uploads.close()

    def _next_upload(self) -> Any:
        with self.programs.compiler.stopwatch.phase("data_wait"):
            return next(self._uploads)


class SingleSteps(Stepper):
    def __init__(
        self,
        programs: Programs,
        frozen: Weights,
        microbatches: Callable[[int], tuple[Sequence[HostBatch], float]],
        steps: range,
        accumulates: bool,
    ) -> None:
        """Unless it `accumulates`, a step of one pass is one program, which is faster."""
        super().__init__(programs, frozen)
        self._accumulates = accumulates
        self._gathered: Gathered | None = None

        def upload(step: int) -> tuple[Any, jax.Array | None]:
            passes, weight = microbatches(step)
            if not weight:
                return [], None
            placed = place_rows(list(passes), programs.compiler.mesh)
            return placed, place(np.array(weight, np.float32), programs.everywhere)

        self._uploads = prefetched(map(upload, steps))

    def advance(self, state: TrainState, step: int, stop: int, logs: Logs) -> Sent:
        state, step = self._step(state), step + 1
        if not logs(step):
            return Sent(state, step, {})
        empty, readings = self.programs.close_record(state.counters)
        return Sent(state._replace(sums=empty), step, {step: 0}, readings)

    def _step(self, state: TrainState) -> TrainState:
        programs, (passes, weight) = self.programs, self._next_upload()
        arguments: tuple[Any, ...]
        if not passes:
            program, arguments = programs.skip, ()
        elif len(passes) == 1 and not self._accumulates:
            program, arguments = programs.whole(passes[0]), (self.frozen, passes[0])
        else:
            return self._in_passes(state, passes, weight)
        sent = time.monotonic()
        state, marker = program(state, *arguments)
        self.in_flight.add(marker, 1, sent)
        return state

    def _in_passes(self, state: TrainState, passes: list[Any], weight: jax.Array) -> TrainState:
        accumulators = [self.programs.accumulate(batch) for batch in passes]
        apply = self.programs.apply
        gathered = self._gathered or self.programs.begin(state)
        sent = time.monotonic()
        for accumulate, batch in zip(accumulators, passes, strict=True):
            gathered = accumulate(gathered, state, self.frozen, batch, weight)
        (state, marker), gathered = apply(state, gathered)
        self._gathered = gathered if self._accumulates else None
        self.in_flight.add(marker, 1, sent)
        return state


class ManySteps(Stepper):
    """For models so small that a dispatch would cost as much as a step.

    The batches of `stack` steps are uploaded together, and a loop on the device walks them.
    """

    def __init__(
        self,
        programs: Programs,
        frozen: Weights,
        stacked: Callable[[int, int], HostBatch],
        steps: range,
        stack: int,
    ) -> None:
        super().__init__(programs, frozen)
        self._stack = stack
        self._first = steps.start - stack
        self._batches: dict[str, jax.Array] = {}
        mesh = programs.compiler.mesh
        uploads = (place_rows(stacked(first, stack), mesh, axis=1) for first in steps[::stack])
        self._uploads = prefetched(uploads)

    def advance(self, state: TrainState, step: int, stop: int, logs: Logs) -> Sent:
        if step == self._first + self._stack:
            self._first, self._batches = step, self._next_upload()
        affordable = max(int(_SECONDS_PER_DISPATCH / self.in_flight.seconds_per_step), 1)
        stop = min(stop, step + affordable, self._first + self._stack)
        records = {at: at - 1 - self._first for at in range(step + 1, stop + 1) if logs(at)}
        span, closes = np.array([step, stop], np.int32) - self._first, np.zeros(self._stack, bool)
        closes[list(records.values())] = True
        schedule = jax.device_put((span, closes), self.programs.everywhere)
        program = self.programs.many(self._batches)
        sent = time.monotonic()
        state, readings = program(state, self.frozen, self._batches, *schedule)
        self.in_flight.add(readings.rate, stop - step, sent)
        return Sent(state, stop, records, readings)
