"""The train step, compiled for one plan. A program starts compiling when it is first asked for."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any

import jax
import numpy as np

from jaxtrain.compiler import Compiler, Program, program_name, shardings_of
from jaxtrain.data.batches import Batches, Use
from jaxtrain.data.streams import Batch
from jaxtrain.hardware.planner import Strategy
from jaxtrain.hardware.sharding import bytes_per_device, replicated, to_device
from jaxtrain.models.pure_model import Shapes
from jaxtrain.run_dir.formats import Plan
from jaxtrain.training.state import StepLog, TrainState, all_finite
from jaxtrain.training.step import Accumulator, TrainStep


def strategy_of(plan: Plan) -> Strategy:
    return Strategy(plan.sharding, plan.microbatch_size, plan.remat)


class CompiledStep:
    """Its `state`, `frozen` and `accumulator` are abstract: shapes, and where each will live."""

    def __init__(
        self,
        step: TrainStep,
        weights: tuple[Shapes, Shapes, Shapes],
        batches: Batches,
        plan: Plan,
        compiler: Compiler,
    ) -> None:
        """`weights` are the trainable ones, the buffers and the frozen ones."""
        self.pure, self.batches, self.plan, self.compiler = step, batches, plan, compiler
        self.everywhere, fsdp = replicated(compiler.mesh), plan.sharding == "fsdp"
        seed, rate = self._small((), np.uint32), self._small((), np.float32)
        schedule = self._small((2,), np.int32)
        state = jax.eval_shape(step.first_state, *weights[:2], seed, rate, schedule)
        self.state: TrainState = compiler.as_state(state, fsdp)
        self.accumulator: Accumulator = compiler.as_state(jax.eval_shape(step.begin, state), fsdp)
        self.frozen: Shapes = compiler.as_state(weights[2], fsdp)
        self.holds_accumulator = plan.microbatch_size < batches.rows_per_step and not compiler.chip
        """Whether most steps go pass by pass, as they do on the CPU alone."""
        self._state_and_log = shardings_of(self.state), self.everywhere
        self._by_name: dict[str, Program] = {}

    @property
    def weights(self) -> Shapes:
        changing: dict[str, Any] = self.state.buffers | self.state.params
        return self.frozen | changing

    @property
    def idle_bytes(self) -> int:
        """The most that each device holds between steps, besides the weights that are scored."""
        accumulator = None if self.compiler.chip else self.accumulator
        return bytes_per_device((self.state.optimizer, self.state.average, accumulator))

    def replicate(self, value: Any, dtype: type) -> jax.Array:
        """Uploads a small argument of a program to every device."""
        return to_device(np.array(value, dtype), self.everywhere)

    def programs(self, steps: range) -> list[Program]:
        """All that these steps will call, the slowest first."""
        rows = self.plan.microbatch_size
        uses = sorted(self.batches.uses(rows, steps), reverse=True) if steps else []
        found = [self.program(use)[0] for use in uses]
        if split := [use for use in uses if not (use.alone or use.room)]:
            found += [self.preview(self.program(use)[1]) for use in split if self.pure.comparison]
            found += [self.begin, self.apply]
        return found + ([] if steps.start else [self.first_state]) + [self.is_healthy]

    def largest(self) -> tuple[Program, Batch]:
        """The program that needs the most memory."""
        return self.program(self.batches.largest(self.plan.microbatch_size))

    def program(self, use: Use) -> tuple[Program, Batch]:
        """With its abstract batch."""
        batch, stack = self.batches.example(use.shape), max(self.plan.steps_per_upload, use.room)
        if stack == 1:
            like = self.compiler.as_batch(batch)
            return (self.whole if use.alone else self.accumulate)(like), like
        like = self.compiler.as_batch(batch, stack)
        return (self.in_passes if use.room > 1 else self.many)(like), like

    def whole(self, batch: Batch) -> Program:
        return self._for_batch("train", self._with_log(self.pure.whole), batch)

    def in_passes(self, passes: Batch) -> Program:
        step, count = self._with_log(self.pure.in_passes), self._small((), np.int32)
        return self._for_batch("train in passes", step, passes, count)

    def many(self, batches: Batch) -> Program:
        span, closes = self._small((2,), np.int32), self._small(batches.weights.shape[:1], bool)
        return self._for_batch("train many steps", self.pure.many, batches, span, closes)

    def accumulate(self, batch: Batch) -> Program:
        def accumulate(*arguments: Any) -> tuple[Accumulator, jax.Array]:
            accumulator = self.pure.accumulate(*arguments)
            return accumulator, accumulator.passes - 1  # Something for the host to wait on.

        weight = self._small((), np.float32)
        arguments = self.accumulator, self.state, self.frozen, batch, weight
        outputs = shardings_of(self.accumulator), self.everywhere
        return self._once(program_name("train one pass", batch), accumulate, arguments, outputs)

    def preview(self, batch: Batch) -> Program:
        name, table = program_name("preview one pass", batch), self.accumulator.table
        arguments = table, self.state, self.frozen, batch, self._small((), np.int32)
        return self._once(name, self.pure.preview, arguments, shardings_of(table))

    @cached_property
    def apply(self) -> Program:
        """Also empties the accumulator in place, ready for the next step."""

        def apply(state: TrainState, accumulator: Accumulator) -> tuple[Any, Accumulator]:
            state, log = self._with_log(self.pure.apply)(state, accumulator)
            return (state, log), self.pure.begin(state)

        outputs = self._state_and_log, shardings_of(self.accumulator)
        return self.compiler.compile(
            apply, self.state, self.accumulator, outputs=outputs, donate=(0, 1)
        )

    @cached_property
    def begin(self) -> Program:
        return self.compiler.compile(
            self.pure.begin, self.state, outputs=shardings_of(self.accumulator)
        )

    @cached_property
    def skip(self) -> Program:
        skip = self._with_log(self.pure.skip)
        return self.compiler.compile(skip, self.state, outputs=self._state_and_log, donate=(0,))

    @cached_property
    def first_state(self) -> Program:
        like = self.state
        arguments = like.params, like.buffers, like.seed, like.peak_rate, like.schedule
        return self.compiler.compile(
            self.pure.first_state, *arguments, outputs=shardings_of(like), donate=(0, 1)
        )

    @cached_property
    def is_healthy(self) -> Program:
        def is_healthy(state: TrainState) -> jax.Array:
            return all_finite((state.params, state.buffers, state.metrics["loss"]))

        return self.compiler.compile(is_healthy, self.state, outputs=self.everywhere)

    def _with_log(self, update: Callable[..., TrainState]) -> Callable[..., Any]:
        """Adds a stack of one log, for the host to wait on and to log. The state cannot be used, as
        it is donated to the next step."""

        @wraps(update)
        def with_log(*arguments: Any) -> tuple[TrainState, StepLog]:
            state = update(*arguments)
            return state, jax.tree.map(lambda x: x[None], self.pure.log(state))

        return with_log

    def _for_batch(self, kind: str, function: Any, batch: Batch, *rest: Any) -> Program:
        name, arguments = program_name(kind, batch), (self.state, self.frozen, batch, *rest)
        return self._once(name, function, arguments, self._state_and_log, self.plan.small_tiles)

    def _once(
        self, name: str, function: Any, arguments: Any, outputs: Any, small_tiles: bool = False
    ) -> Program:
        """The name holds the batch's shape. The first argument is donated."""
        if name not in self._by_name:
            self._by_name[name] = self.compiler.compile(
                function,
                *arguments,
                outputs=outputs,
                donate=(0,),
                name=name,
                small_tiles=small_tiles,
            )
        return self._by_name[name]

    def _small(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.everywhere)
