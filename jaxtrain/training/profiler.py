"""A JAX profiler trace of chosen steps. If it fails, the run goes on without one."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import jax

from jaxtrain.checkpoints.folder import FolderLostError
from jaxtrain.errors import first_line
from jaxtrain.hardware.guard import Guard

logger = logging.getLogger(__name__)


class Profiler:
    def __init__(
        self,
        edges: Sequence[int],
        folder: Path,
        drain: Callable[[], None],
        check: Callable[[], None],
    ) -> None:
        """`edges` holds the steps after which the trace starts and stops, or nothing. `drain` waits
        for the devices, and `check` raises if the folder is no longer this run's."""
        self._steps = range(*edges) if edges else range(0)
        self._folder, self._drain, self._check = folder, drain, check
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
        try:
            with ExitStack() as exits:  # The guard stays while the steps are traced.
                # JAX is told now where to write later, and by then the run may have moved.
                self._traced = exits.enter_context(tempfile.TemporaryDirectory(prefix="jaxtrain-"))
                start = partial(jax.profiler.start_trace, self._traced, create_perfetto_trace=True)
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
                    self._check()
                    shutil.copytree(self._traced, self._folder, dirs_exist_ok=True)
            except FolderLostError:
                pass  # Training stops with it, at its next write.
            except Exception as error:
                self._give_up(error)
            else:
                logger.info("Wrote a profile under %s.", self._folder / "plugins" / "profile")

    def _give_up(self, error: Exception) -> None:
        self._steps = range(0)
        logger.warning("The profiler failed; the run is not affected: %s", first_line(error))
