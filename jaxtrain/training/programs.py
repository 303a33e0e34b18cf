"""A run's compiled programs. Each is compiled when it is first needed, once for each shape."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from jaxtrain.hardware.sharding import replicated
from jaxtrain.training.compiler import Compiler, shardings_of
from jaxtrain.training.loss_scale import all_finite
from jaxtrain.training.pure_model import Shapes
from jaxtrain.training.state import Reading, Sums, TrainState
from jaxtrain.training.step import Batch, Gathered, TrainStep


def _marked(update: Callable[..., TrainState]) -> Callable[..., tuple[TrainState, jax.Array]]:
    """Adds an output for the host to wait on. The state will not do: the next step takes it."""

    @wraps(update)
    def marked(*arguments: Any) -> tuple[TrainState, jax.Array]:
        state = update(*arguments)
        return state, state.step - 1

    return marked


class Programs:
    def __init__(
        self,
        step: TrainStep,
        compiler: Compiler,
        params: Shapes,
        buffers: Shapes,
        frozen: Shapes,
        fsdp: bool,
    ) -> None:
        self.step, self.compiler = step, compiler
        self.everywhere = replicated(compiler.mesh)
        seed, rate = self._small((), np.uint32), self._small((), np.float32)
        state = jax.eval_shape(step.first_state, params, buffers, seed, rate)
        self.state: TrainState = compiler.as_state(state, fsdp)
        self.gathered: Gathered = compiler.as_state(jax.eval_shape(step.begin, state), fsdp)
        self.frozen: Shapes = compiler.as_state(frozen, fsdp)
        self._marked_state = shardings_of(self.state), self.everywhere
        self.before_compiling: Callable[[], None] = lambda: None
        self._by_shape: dict[tuple[str, tuple[int, ...]], Compiled] = {}

    def whole(self, batch: Batch) -> Compiled:
        arguments = self.state, self.frozen, batch
        return self._for_batch(_marked(self.step.whole), batch, arguments, self._marked_state)

    def many(self, batches: Batch) -> Compiled:
        span, logs = self._small((2,), np.int32), self._small(batches["inputs"].shape[:1], bool)
        arguments = self.state, self.frozen, batches, span, logs
        return self._for_batch(self.step.many, batches, arguments, self._marked_state)

    def accumulate(self, batch: Batch) -> Compiled:
        arguments = self.gathered, self.state, self.frozen, batch, self._small((), np.float32)
        return self._for_batch(self.step.accumulate, batch, arguments, shardings_of(self.gathered))

    @cached_property
    def apply(self) -> Compiled:
        """Also empties the accumulator in place, ready for the next step."""

        def apply(state: TrainState, gathered: Gathered) -> tuple[Any, Gathered]:
            state, marker = _marked(self.step.apply)(state, gathered)
            return (state, marker), self.step.begin(state)

        outputs = self._marked_state, shardings_of(self.gathered)
        return self.compiler.compile(
            apply, self.state, self.gathered, outputs=outputs, donate=(0, 1)
        )

    @cached_property
    def begin(self) -> Compiled:
        return self.compiler.compile(
            self.step.begin, self.state, outputs=shardings_of(self.gathered)
        )

    @cached_property
    def skip(self) -> Compiled:
        skip = _marked(self.step.skip)
        return self.compiler.compile(skip, self.state, outputs=self._marked_state, donate=(0,))

    @cached_property
    def first_state(self) -> Compiled:
        like = self.state
        arguments = like.params, like.buffers, like.seed, like.peak_rate
        return self.compiler.compile(
            self.step.first_state, *arguments, outputs=shardings_of(like), donate=(0, 1)
        )

    @cached_property
    def close_record(self) -> Compiled:
        """From a state's `counters` to empty sums, and a stack of one reading."""

        def close_record(counters: TrainState) -> tuple[Sums, Reading]:
            return self.step.no_sums(), jax.tree.map(lambda x: x[None], self.step.reading(counters))

        return self.compiler.compile(close_record, self.state.counters, outputs=self.everywhere)

    @cached_property
    def is_healthy(self) -> Compiled:
        def is_healthy(state: TrainState) -> jax.Array:
            finite = all_finite((state.params, state.buffers, state.sums["loss"]))
            return finite & ~state.loss_scale.hopeless

        return self.compiler.compile(is_healthy, self.state, outputs=self.everywhere)

    def _for_batch(self, function: Any, batch: Batch, arguments: Any, outputs: Any) -> Compiled:
        key = function.__name__, batch["inputs"].shape
        if key not in self._by_shape:
            self.before_compiling()
            self._by_shape[key] = self.compiler.compile(
                function, *arguments, outputs=outputs, donate=(0,)
            )
        return self._by_shape[key]

    def _small(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.everywhere)
