"""Runs a model over a whole data set, for evaluation, prediction and features."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
from jax.stages import Compiled

from jaxtrain.hardware.sharding import place_rows, replicated, to_host
from jaxtrain.training.compiler import Compiler
from jaxtrain.training.prefetch import prefetched
from jaxtrain.training.pure_model import Mode, PureModel, Weights
from jaxtrain.training.step import Batch


class CutShortError(Exception):
    """The run has to stop before the data set is done."""


class Forward:
    """`function(module, batch)` in inference mode, compiled once for each batch shape."""

    def __init__(
        self, model: PureModel, compiler: Compiler, function: Callable[[Any, Batch], Any]
    ) -> None:
        def forward(weights: Weights, batch: Batch) -> Any:
            return function(model.module(weights, Mode(precision=compiler.precision)), batch)

        self._forward, self._compiler = forward, compiler
        self._by_shape: dict[Any, Compiled] = {}

    def program(self, weights: Mapping[str, Any], batch: Mapping[str, Any]) -> Compiled:
        key = tuple((name, batch[name].shape, batch[name].dtype) for name in sorted(batch))
        if key not in self._by_shape:
            everywhere = replicated(self._compiler.mesh)
            self._by_shape[key] = self._compiler.compile(
                self._forward, weights, batch, outputs=everywhere
            )
        return self._by_shape[key]

    def __call__(
        self,
        weights: Weights,
        batches: Iterator[tuple[dict[str, np.ndarray], np.ndarray]],
        must_stop: Callable[[], object] = lambda: False,
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Each batch's outputs on the host, with the batch's places.

        Outputs are read one batch late: the devices never wait, and nothing piles up on them.
        """
        mesh, previous = self._compiler.mesh, None
        uploads = ((place_rows(batch, mesh), places) for batch, places in batches)
        with closing(prefetched(uploads)) as ready:
            for batch, places in ready:
                if must_stop():
                    raise CutShortError
                outputs = self.program(weights, batch)(weights, batch)
                if previous:
                    yield to_host(previous[0]), previous[1]
                previous = outputs, places
        if previous:
            yield to_host(previous[0]), previous[1]
