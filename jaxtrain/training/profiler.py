"""A JAX profiler trace of chosen steps."""

import logging
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxtrain.training.in_flight import InFlight

logger = logging.getLogger(__name__)


class Profiler:
    def __init__(self, edges: Sequence[int], folder: Path, in_flight: InFlight) -> None:
        """`edges` holds the steps after which the trace starts and stops, or nothing."""
        self._steps = range(*edges) if edges else range(0)
        self._folder, self._in_flight = folder, in_flight
        self._tracing = False

    def at(self, step: int) -> None:
        if (step in self._steps) == self._tracing:
            return
        self._in_flight.drain()  # The trace holds whole steps, and only the chosen ones.
        if self._tracing:
            self.close()
        else:
            jax.profiler.start_trace(self._folder, create_perfetto_trace=True)
            self._tracing = True

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            logger.info("Wrote a profile under %s.", self._folder / "plugins" / "profile")
