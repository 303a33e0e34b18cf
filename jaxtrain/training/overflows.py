"""The host's side of float16: it counts skipped steps, and finds where the devices have halted."""

import logging

import jax
import numpy as np

from jaxtrain.hardware.precision import Float16OverflowError
from jaxtrain.hardware.sharding import to_device, to_host
from jaxtrain.tasks.metrics import Averages
from jaxtrain.training.progress import Progress
from jaxtrain.training.state import StepLog, TrainState

logger = logging.getLogger(__name__)

_MANY = 0.01
"""The share of skipped steps that is worth a warning. Loss scaling usually costs 1 in 1,000."""


class OverflowWatch:
    """It reads only what the loop has already waited for. In other precisions it does nothing."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._skipped_earlier = progress, progress.skipped_steps
        self._unrecorded: Averages | None = None

    def is_halted(self, log: StepLog) -> bool:
        """If so, this log is no record. Taking it has emptied the state's metrics, so they are
        kept here."""
        if log.overflows and log.overflows.halted:
            self._unrecorded = self._unrecorded or log.metrics
        return self._unrecorded is not None

    def check(self, state: TrainState) -> None:
        if state.overflows:
            skipped, halted = to_host(state.overflows)
            self._progress.skipped_steps = self._skipped_earlier + int(skipped)
            if halted:
                raise Float16OverflowError

    def rewound(self, state: TrainState) -> TrainState:
        """The state as it was before the step that overflowed. The progress goes back there too."""
        assert state.overflows
        self._progress.step = int(to_host(state.step))
        small = self._unrecorded or to_host(state.metrics), np.False_
        metrics, halted = jax.tree.map(lambda x: to_device(np.array(x), state.step.sharding), small)
        self._unrecorded = None
        return state._replace(metrics=metrics, overflows=state.overflows._replace(halted=halted))

    def warn_if_many(self) -> None:
        skipped, steps = self._progress.skipped_steps, self._progress.step
        if skipped > _MANY * steps:
            logger.warning(
                "%d of %d steps were skipped, as their gradients overflowed float16. "
                "hardware.precision: float32 skips none.",
                *(skipped, steps),
            )
