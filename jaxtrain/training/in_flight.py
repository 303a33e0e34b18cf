"""Keeps the host ahead of the devices, but not far ahead.

JAX returns from a call before the devices have done the work. That keeps them busy, but a signal
or a timer can act only after the queue has emptied. So the queue is held to about a second.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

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
