"""A JAX profiler trace of chosen steps. If it fails, the run goes on without one."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import jax

from jaxtrain.errors import first_line
from jaxtrain.hardware.guard import Guard

logger = logging.getLogger(__name__)


class Profiler:
    def __init__(self, edges: Sequence[int], folder: Path, drain: Callable[[], None]) -> None:
        """`edges` holds the steps after which the trace starts and stops, or nothing. `drain` waits
        for the devices."""
        self._steps = range(*edges) if edges else range(0)
        self._folder, self._drain = folder, drain
        self._guard = Guard("profiler", jax.__version__, folder)
        self._exits = ExitStack()
        self._tracing = False

    def at(self, step: int) -> None:
        if (step in self._steps) == self._tracing:
            return
        self._drain()  # The trace holds whole steps, and only the chosen ones.
        if self._tracing:
            self.close()
            return
        start = partial(jax.profiler.start_trace, self._folder, create_perfetto_trace=True)
        try:
            with ExitStack() as exits:  # The guard stays while the steps are traced.
                exits.enter_context(self._guard).call(start)
                self._exits, self._tracing = exits.pop_all(), True
        except Exception as error:
            self._give_up(error)

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            try:
                with self._exits:
                    self._guard.call(jax.profiler.stop_trace)
            except Exception as error:
                self._give_up(error)
            else:
                logger.info("Wrote a profile under %s.", self._folder / "plugins" / "profile")

    def _give_up(self, error: Exception) -> None:
        self._steps = range(0)
        logger.warning("The profiler failed; the run is not affected: %s", first_line(error))
