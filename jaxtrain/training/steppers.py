"""Two ways to send steps to the devices: one at a time, or many to a dispatch.

JAX returns from a call before the devices have done the work. That keeps them busy, but a signal
or a timer can act only after the queue has emptied. So `InFlight` holds it to about a second.
"""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.data.batches import Batches, DenseBatches
from jaxtrain.data.streams import Batch
from jaxtrain.hardware.sharding import shard_rows
from jaxtrain.hardware.transfers import prefetched
from jaxtrain.models.pure_model import Weights
from jaxtrain.training.compile import CompiledStep
from jaxtrain.training.state import StepLog, TrainState
from jaxtrain.training.step import Accumulator

IsDue = Callable[[int], bool]
"""Whether a training record is due when this many steps are done."""

_SECONDS_PER_DISPATCH = 0.25
MOST_SECONDS = 1.0
MOST_DISPATCHES = 8
"""Programs, not steps. With many more queued, CPU devices that wait for each other deadlock."""


@dataclass
class _Dispatch:
    marker: Any
    steps: float
    sent: float
    afterwards: list[Callable[[], None]] = field(default_factory=list)


class InFlight:
    """The dispatches that the devices have yet to finish."""

    def __init__(self) -> None:
        self._queue: deque[_Dispatch] = deque()
        self._last_done = 0.0
        self._recent_seconds = self._recent_steps = 0.0

    @property
    def seconds_per_step(self) -> float:
        """A running estimate. Until a step has been timed, each counts as filling the queue."""
        return self._recent_seconds / self._recent_steps if self._recent_steps else 2 * MOST_SECONDS

    @property
    def seconds(self) -> float:
        return self.seconds_per_step * sum(dispatch.steps for dispatch in self._queue)

    def add(self, marker: jax.Array, steps: float, sent: float) -> None:
        """Notes a dispatch by one of its outputs, and waits only if too much is queued."""
        self._queue.append(_Dispatch(marker, steps, sent))
        while self._queue and (
            len(self._queue) > MOST_DISPATCHES
            or self.seconds > MOST_SECONDS
            or self._queue[0].marker.is_ready()
        ):
            self._retire()

    def then(self, action: Callable[[], None]) -> None:
        """Runs `action` once the work sent so far is done, when reading its results is free."""
        if self._queue:
            self._queue[-1].afterwards.append(action)
        else:
            action()

    def drain(self) -> None:
        while self._queue:
            self._retire()

    def _retire(self) -> None:
        dispatch = self._queue.popleft()
        dispatch.marker.block_until_ready()
        now = time.monotonic()
        seconds = now - max(dispatch.sent, self._last_done)
        self._recent_seconds = 0.9 * self._recent_seconds + seconds
        self._recent_steps = 0.9 * self._recent_steps + dispatch.steps
        self._last_done = now
        for action in dispatch.afterwards:
            action()


class Sent(NamedTuple):
    """Where a dispatch leaves the run. Its arrays may not have been computed yet."""

    state: TrainState
    step: int
    records: dict[int, int]
    """For each of its steps that logs, that step's row in `logs`."""
    logs: StepLog | None = None


class Stepper(ABC):
    """Uploads the batches of some steps ahead of time, and dispatches their programs."""

    def __init__(self, compiled: CompiledStep, frozen: Weights, uploads: Iterator[Any]) -> None:
        self.compiled, self.frozen, self.in_flight = compiled, frozen, InFlight()
        self._uploads = prefetched(uploads)

    @staticmethod
    def of(compiled: CompiledStep, frozen: Weights, batches: Batches, steps: range) -> "Stepper":
        kind = ManySteps if compiled.plan.steps_per_upload > 1 else SingleSteps
        return kind(compiled, frozen, batches, steps)

    @abstractmethod
    def advance(self, state: TrainState, step: int, stop: int, is_due: IsDue) -> Sent:
        """Sends at least one step, and none past `stop`."""

    def close(self) -> None:
        self._uploads.close()

    def _next_upload(self) -> Any:
        with self.compiled.compiler.stopwatch.phase("data_wait"):
            return next(self._uploads)


class SingleSteps(Stepper):
    """A step is one program if it is one pass, or if its passes loop on the device. On the CPU,
    where loops are slow and passes differ in shape, each pass is a program of its own."""

    def __init__(
        self, compiled: CompiledStep, frozen: Weights, batches: Batches, steps: range
    ) -> None:
        self._accumulator: Accumulator | None = None
        mesh, rows = compiled.compiler.mesh, compiled.plan.microbatch_size

        def upload(step: int) -> tuple[str, tuple[Any, ...]]:
            passes, weight, room = batches.step(step, rows)
            if not weight:
                return "skip", ()
            if room > 1:
                count = compiled.replicate(len(passes), np.int32)
                return "in_passes", (shard_rows(_stacked(passes, room), mesh, axis=1), count)
            if len(passes) == 1 and (room or not compiled.holds_accumulator):
                return "whole", (shard_rows(passes[0], mesh),)
            total = compiled.replicate(weight, np.float32)
            return "accumulate", (shard_rows(list(passes), mesh), total)

        super().__init__(compiled, frozen, map(upload, steps))

    def advance(self, state: TrainState, step: int, stop: int, is_due: IsDue) -> Sent:
        (state, log), step = self._step(state), step + 1
        if not is_due(step):
            return Sent(state, step, {})
        empty = jax.tree.map(lambda _: self.compiled.replicate(0, np.float32), state.metrics)
        return Sent(state._replace(metrics=empty), step, {step: 0}, log)

    def _step(self, state: TrainState) -> tuple[TrainState, StepLog]:
        step, (kind, arguments) = self.compiled, self._next_upload()
        if kind == "accumulate":
            return self._pass_by_pass(state, *arguments)
        if kind == "skip":
            program = step.skip.compiled
        else:
            for_shape = step.whole if kind == "whole" else step.in_passes
            program, arguments = for_shape(arguments[0]).compiled, (self.frozen, *arguments)
        sent = time.monotonic()
        state, log = program(state, *arguments)
        self.in_flight.add(log.rate, 1, sent)
        return state, log

    def _pass_by_pass(
        self, state: TrainState, passes: list[Any], weight: jax.Array
    ) -> tuple[TrainState, StepLog]:
        programs = [self.compiled.accumulate(batch).compiled for batch in passes]
        apply, share = self.compiled.apply.compiled, 1 / (len(passes) + 1)
        accumulator = self._accumulator or self.compiled.begin(state)
        if self.compiled.pure.comparison:
            table = accumulator.table
            for index, batch in enumerate(passes[1:], 1):
                number = self.compiled.replicate(index, np.int32)
                table = self.compiled.preview(batch)(table, state, self.frozen, batch, number)
            accumulator = accumulator._replace(table=table)
        for accumulate, batch in zip(programs, passes, strict=True):
            sent = time.monotonic()
            accumulator, marker = accumulate(accumulator, state, self.frozen, batch, weight)
            self.in_flight.add(marker, share, sent)
        sent = time.monotonic()
        (state, log), accumulator = apply(state, accumulator)
        self._accumulator = accumulator if self.compiled.holds_accumulator else None
        self.in_flight.add(log.rate, share, sent)
        return state, log


def _stacked(passes: Sequence[Batch], room: int) -> Batch:
    def stack(*parts: np.ndarray) -> np.ndarray:
        whole = np.zeros((room, *parts[0].shape), parts[0].dtype)
        whole[: len(parts)] = parts
        return whole

    return jax.tree.map(stack, *passes)


class ManySteps(Stepper):
    """For models so small that a dispatch would cost as much as a step.

    The batches of many steps are uploaded together, and a loop on the device walks them.
    """

    def __init__(
        self, compiled: CompiledStep, frozen: Weights, batches: Batches, steps: range
    ) -> None:
        assert isinstance(batches, DenseBatches)
        mesh, stack = compiled.compiler.mesh, compiled.plan.steps_per_upload
        uploads = (shard_rows(batches.stacked(at, stack), mesh, axis=1) for at in steps[::stack])
        super().__init__(compiled, frozen, uploads)
        self._stack, self._first = stack, steps.start - stack
        self._batches: Any = None

    def advance(self, state: TrainState, step: int, stop: int, is_due: IsDue) -> Sent:
        if step == self._first + self._stack:
            self._first, self._batches = step, self._next_upload()
        affordable = max(int(_SECONDS_PER_DISPATCH / self.in_flight.seconds_per_step), 1)
        stop = min(stop, step + affordable, self._first + self._stack)
        records = {at: at - 1 - self._first for at in range(step + 1, stop + 1) if is_due(at)}
        span, closes = np.array([step, stop], np.int32) - self._first, np.zeros(self._stack, bool)
        closes[list(records.values())] = True
        schedule = jax.device_put((span, closes), self.compiled.everywhere)
        program = self.compiled.many(self._batches).compiled
        sent = time.monotonic()
        state, logs = program(state, self.frozen, self._batches, *schedule)
        self.in_flight.add(logs.rate, stop - step, sent)
        return Sent(state, stop, records, logs)
