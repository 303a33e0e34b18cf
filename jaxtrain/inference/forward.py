"""Runs a model over a whole data set, in the largest useful batches that fit."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import jax
import numpy as np

from jaxtrain.compiler import Compiler, Program, program_name
from jaxtrain.data.batches import Batches
from jaxtrain.data.progress import with_progress
from jaxtrain.data.streams import Batch
from jaxtrain.hardware.planner import choose_evaluation_rows, peak_bytes
from jaxtrain.hardware.precision import Float16OverflowError, fits_float16
from jaxtrain.hardware.sharding import replicated, shard_rows, to_host
from jaxtrain.hardware.transfers import prefetched
from jaxtrain.models.pure_model import Mode, PureModel, Shapes, Weights
from jaxtrain.tasks.task import OnBatch, Outputs

MustStop = Callable[[], object]


class CutShortError(Exception):
    """The run has to stop before the data set is done."""


class Forward:
    """`function(module, batch)` in inference mode, compiled once for each batch shape."""

    def __init__(
        self,
        function: OnBatch,
        model: PureModel,
        weights: Shapes,
        compiler: Compiler,
        name: str = "score",
        idle_bytes: int = 0,
    ) -> None:
        """`idle_bytes` is what else each device holds, such as the optimiser's state."""

        def forward(weights: Weights, batch: Batch) -> Any:
            outputs = function(model.module(weights, Mode(precision=compiler.precision)), batch)
            return outputs, fits_float16(batch.streams) if compiler.precision == "float16" else None

        self._forward, self._like, self._compiler, self._name = forward, weights, compiler, name
        self._room = compiler.memory_limit - idle_bytes
        self._by_shape: dict[Any, Program] = {}

    def program(self, batches: Batches, rows: int = 0) -> Program:
        """Starts compiling, by default for the rows that are used if they fit."""
        compiler = self._compiler
        batch = compiler.as_batch(batches.scoring_example(rows or batches.scoring_rows()))
        leaves, structure = jax.tree.flatten(batch)
        if (key := (structure, *leaves)) not in self._by_shape:
            name, outputs = program_name(self._name, batch), replicated(compiler.mesh)
            self._by_shape[key] = compiler.compile(
                self._forward, self._like, batch, outputs=outputs, name=name, small_tiles=True
            )
        return self._by_shape[key]

    def rows(self, batches: Batches) -> int:
        """The most that fit at once."""
        return choose_evaluation_rows(
            rows=batches.scoring_rows(),
            data_devices=batches.row_multiple,
            limit=self._room,
            measure=lambda rows: peak_bytes(self.program(batches, rows).compiled),
        )[0]

    def __call__(
        self, weights: Weights, batches: Batches, must_stop: MustStop = lambda: False
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Each batch's outputs on the host, with their indices.

        Outputs are read one batch late: the devices never wait, and nothing piles up on them.
        Raises `Float16OverflowError` rather than give what float16 has made infinite.
        """
        rows, mesh, previous = self.rows(batches), self._compiler.mesh, None
        program = self.program(batches, rows)
        uploads = ((shard_rows(batch, mesh), indices) for batch, indices in batches.scoring(rows))
        with closing(prefetched(uploads)) as ready:
            for batch, indices in ready:
                if must_stop():
                    raise CutShortError
                outputs = program(weights, batch)
                if previous:
                    yield _read(*previous)
                previous = outputs, indices
        if previous:
            yield _read(*previous)


def _read(results: Any, indices: np.ndarray) -> tuple[Any, np.ndarray]:
    outputs, inputs_fit = to_host(results)
    if inputs_fit is not None:
        real = (part[indices >= 0] if part.ndim else part for part in jax.tree.leaves(outputs))
        if not (inputs_fit and all(np.isfinite(part).all() for part in real)):
            raise Float16OverflowError
    return outputs, indices


def counted(outputs: Outputs, batches: Batches, title: str) -> Outputs:
    """Shows progress, once the pass proves slow."""
    done = ((int((each[1] >= 0).sum()), each) for each in outputs)
    return with_progress(done, title, batches.outputs())
