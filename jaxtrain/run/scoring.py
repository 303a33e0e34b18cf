"""Passes a data set through a model, in the largest useful batches that fit."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxtrain.data.batches import Batches
from jaxtrain.hardware.planner import choose_evaluation_rows, peak_bytes
from jaxtrain.run.machine import Machine
from jaxtrain.tasks.task import Metrics, Task
from jaxtrain.training.forward import Forward
from jaxtrain.training.journal import finite_or_none
from jaxtrain.training.pure_model import PureModel, Weights


class Scorer:
    def __init__(
        self,
        model: PureModel,
        machine: Machine,
        function: Callable[..., Any],
        resident_bytes: int = 0,
    ) -> None:
        """`resident_bytes` is what else each device holds, such as the optimiser's state."""
        self._forward = Forward(model, machine.compiler, function)
        self._compiler, self._limit = machine.compiler, machine.memory_limit - resident_bytes

    def __call__(
        self, weights: Weights, batches: Batches, must_stop: Callable[[], object] = lambda: False
    ) -> Iterator[tuple[Any, np.ndarray]]:
        def measure(rows: int) -> int:
            one_host = next(batches.scoring(rows)).batch
            whole = {
                n: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for n, x in one_host.items()
            }
            return peak_bytes(self._forward.program(weights, self._compiler.as_batch(whole)))

        rows, _ = choose_evaluation_rows(
            rows=batches.scoring_rows(),
            data_devices=batches.row_multiple,
            limit=self._limit,
            measure=measure,
        )
        return self._forward(weights, batches.scoring(rows), must_stop)


def metrics_of(task: Task, outputs: Any, batches: Batches) -> Metrics:
    with np.errstate(all="ignore"):  # A diverged model's NaNs become nulls, not warnings.
        return {"examples": len(batches.dataset)} | finite_or_none(
            task.score(outputs, batches.dataset)
        )
