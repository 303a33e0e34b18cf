"""The train step: pure functions from a state and a batch to the next state.

A loss is a sum and a weight. Each microbatch's sum is divided by the weight of the whole step, so
gradients simply add up, and short batches and filler rows need no special case.

A loss that compares examples needs the outputs of every microbatch. So all but the first are run
forward beforehand, with the dropout that they will have again. Then each computes the whole
step's loss, with only its own outputs differentiated, and those gradients add up too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxtrain.data.streams import Batch
from jaxtrain.hardware.precision import fits_float16, matmul_precision
from jaxtrain.models.pure_model import Mode, PureModel, Weights
from jaxtrain.tasks.metrics import Averages, WeightedAverage, merged
from jaxtrain.tasks.task import Comparison
from jaxtrain.training.optimizer import rate_factor, scaled_by_layer
from jaxtrain.training.own_optimizer import OwnOptimizer
from jaxtrain.training.state import (
    SMALLEST_SCALE,
    LossScale,
    MovingAverage,
    Overflows,
    StepLog,
    TrainState,
    all_finite,
)

Loss = Callable[[Any, Batch], tuple[Float[Array, ""], Averages]]
"""From a module and a batch to the weighted sum of the losses, and the metrics."""

PASSES = "passes"
"""The name of the loop over a step's microbatches, in a compiled program or a profile."""
PREVIEWS = "previews"
"""Likewise, the loop that runs them forward for a `Comparison`."""


class Accumulator(NamedTuple):
    """What a step's microbatches have added up so far."""

    gradients: Weights
    buffers: Weights
    metrics: Averages
    passes: Int[Array, ""]
    table: Any = None
    """A `Comparison`'s outputs."""


@dataclass(frozen=True)
class TrainStep:
    model: PureModel
    mode: Mode
    loss: Loss
    metric_names: Sequence[str]
    optimizer: optax.GradientTransformation | OwnOptimizer
    """A built-in one has a rate of 1. The user's own is handed each step's."""
    schedule: str | None
    comparison: Comparison | None = None
    """Stands in for `loss`."""
    table: Any = None
    """The shapes of the comparison's table."""
    rate_shares: Mapping[str, float] | None = None
    """By path, with `optimizer.layer_decay`."""
    ema: float | None = None

    def first_state(
        self,
        params: Weights,
        buffers: Weights,
        seed: UInt32[Array, ""],
        rate: Float[Array, ""],
        schedule: Int[Array, "2"],
    ) -> TrainState:
        if isinstance(self.optimizer, OwnOptimizer):
            optimizer = self.optimizer.init(params, rate)
        else:
            optimizer = self.optimizer.init(params)
        scale, metrics = LossScale.first(), self.no_metrics()
        average = MovingAverage.first(buffers | params) if self.ema else None
        overflows = Overflows(jnp.int32(0), jnp.bool_(False)) if self._scales_loss else None
        rest = optimizer, scale, metrics, schedule, average, overflows
        return TrainState(jnp.int32(0), seed, rate, params, buffers, *rest)

    def no_metrics(self) -> Averages:
        return {name: WeightedAverage.empty() for name in self.metric_names}

    def whole(self, state: TrainState, frozen: Weights, batch: Batch) -> TrainState:
        """A step that fits in one pass."""
        weight = batch.weights.sum()
        return self.apply(state, self._gradients(state, frozen, batch, weight, state.buffers, 0))

    def in_passes(
        self, state: TrainState, frozen: Weights, passes: Batch, count: Int[Array, ""]
    ) -> TrainState:
        """A step of the first `count` of some stacked microbatches. The rest weigh nothing.

        The count is a value, so a step with unusually long texts needs no other program.
        """
        weight = passes.weights.sum()

        def one(index: Int[Array, ""], so_far: Accumulator) -> Accumulator:
            batch = jax.tree.map(lambda part: part[index], passes)
            return self.accumulate(so_far, state, frozen, batch, weight)

        def ahead(index: Int[Array, ""], table: Any) -> Any:
            batch = jax.tree.map(lambda part: part[index], passes)
            return self.preview(table, state, frozen, batch, index)

        accumulator = self.begin(state)
        if self.comparison:
            with jax.named_scope(PREVIEWS):
                table = jax.lax.fori_loop(1, count, ahead, accumulator.table)
            accumulator = accumulator._replace(table=table)
        with jax.named_scope(PASSES):
            accumulator = jax.lax.fori_loop(0, count, one, accumulator)
        return self.apply(state, accumulator)

    def many(
        self,
        state: TrainState,
        frozen: Weights,
        batches: Batch,
        span: Int[Array, "2"],
        closes: Bool[Array, " steps"],
    ) -> tuple[TrainState, StepLog]:
        """The steps from `span[0]` to `span[1]` of stacked batches, and the log of each.

        The metrics start again after a step that `closes` a record. That and the span are values,
        so logging does not end the dispatch, and stopping to save needs no other program.
        """

        def one(index: Int[Array, ""], carry: Any) -> Any:
            state, logs = carry
            state = self.whole(state, frozen, jax.tree.map(lambda part: part[index], batches))
            logs = jax.tree.map(lambda a, b: a.at[index].set(b), logs, self.log(state))
            metrics = jax.tree.map(lambda part: jnp.where(closes[index], 0, part), state.metrics)
            return state._replace(metrics=metrics), logs

        blank = jax.tree.map(lambda x: jnp.zeros((len(closes), *x.shape), x.dtype), self.log(state))
        return jax.lax.fori_loop(span[0], span[1], one, (state, blank))

    def log(self, state: TrainState) -> StepLog:
        rate = self.rate(state, state.step - 1)
        return StepLog(state.metrics, rate, state.overflows)

    def begin(self, state: TrainState) -> Accumulator:
        zeros, table = jax.tree.map(jnp.zeros_like, (state.params, self.table))
        return Accumulator(zeros, state.buffers, self.no_metrics(), jnp.int32(0), table)

    def preview(
        self, table: Any, state: TrainState, frozen: Weights, batch: Batch, index: Int[Array, ""]
    ) -> Any:
        """The comparison's table, with the outputs of the step's microbatch of that index."""
        assert self.comparison
        weights, key = frozen | state.buffers | state.params, _key(state, index)
        return self.comparison.filled(self.model.module(weights, self.mode, key), batch, table)

    def accumulate(
        self, so_far: Accumulator, state: TrainState, frozen: Weights, batch: Batch, weight: Array
    ) -> Accumulator:
        """One microbatch of a step whose targets weigh `weight` in all."""
        new = self._gradients(
            state, frozen, batch, weight, so_far.buffers, so_far.passes, so_far.table
        )
        gradients = jax.tree.map(jnp.add, so_far.gradients, new.gradients)
        metrics = merged(so_far.metrics, new.metrics)
        return Accumulator(gradients, new.buffers, metrics, so_far.passes + 1, new.table)

    def apply(self, state: TrainState, accumulator: Accumulator) -> TrainState:
        gradients, metrics = accumulator.gradients, accumulator.metrics
        if self._scales_loss:
            scale = state.loss_scale.scale  # It must not widen a user's 16-bit weights' moments.
            gradients = jax.tree.map(lambda g: (g / scale).astype(g.dtype), gradients)
        updates, optimizer = self._updates(state, gradients)
        params = optax.apply_updates(state.params, updates)
        new = state._replace(params=params, buffers=accumulator.buffers, optimizer=optimizer)
        if self.ema and state.average:
            new = new._replace(average=state.average.after(new.buffers | new.params, self.ema))
        new = new._replace(step=state.step + 1, metrics=merged(state.metrics, metrics))
        return _unless_it_overflowed(state, new, gradients) if self._scales_loss else new

    def skip(self, state: TrainState) -> TrainState:
        """A step with no scored target changes nothing. Momentum would still move the weights."""
        return state._replace(step=state.step + (~state.overflows.halted if state.overflows else 1))

    def rate(self, state: TrainState, step: Int[Array, ""]) -> Float[Array, ""]:
        return state.peak_rate * rate_factor(step, self.schedule, *state.schedule)

    @property
    def _scales_loss(self) -> bool:
        return self.mode.precision == "float16"

    def _updates(self, state: TrainState, gradients: Weights) -> tuple[Weights, Any]:
        """What to add to the weights, and the optimiser's next state."""
        arguments = gradients, state.optimizer, state.params
        if isinstance(self.optimizer, OwnOptimizer):
            updates, optimizer = self.optimizer.update(*arguments, self.rate(state, state.step))
        else:
            # Muon's products are large, and were designed for 16 bits.
            with matmul_precision(self.mode.precision):
                directions, optimizer = self.optimizer.update(*arguments)
            rate = self.rate(state, state.step)
            updates = jax.tree.map(lambda direction: rate * direction, directions)
        if self.rate_shares:
            updates = scaled_by_layer(updates, self.rate_shares)
        return updates, optimizer

    def _gradients(
        self,
        state: TrainState,
        frozen: Weights,
        batch: Batch,
        weight: Float[Array, ""],
        buffers: Weights,
        microbatch: Int[Array, ""] | int,
        table: Any = None,
    ) -> Accumulator:
        key = _key(state, microbatch)

        def objective(params: Weights) -> tuple[Float[Array, ""], tuple[Weights, Averages, Any]]:
            module = self.model.module(frozen | buffers | params, self.mode, key)
            if self.comparison:
                filled = self.comparison.filled(module, batch, table)
                total, metrics = self.comparison.loss(filled, batch)
            else:
                filled, (total, metrics) = None, self.loss(module, batch)
            after = self.model.buffers_of(module)
            changed = {path: after[path].astype(old.dtype) for path, old in buffers.items()}
            scale = state.loss_scale.scale if self._scales_loss else 1
            return total / weight * scale, (changed, metrics, filled)

        gradients, (changed, metrics, filled) = jax.grad(objective, has_aux=True)(state.params)
        if self._scales_loss:
            total = jnp.where(fits_float16(batch.streams), metrics["loss"].total, jnp.inf)
            metrics = metrics | {"loss": WeightedAverage(total, metrics["loss"].count)}
        return Accumulator(gradients, changed, metrics, jnp.int32(1), filled)


def _unless_it_overflowed(old: TrainState, new: TrainState, gradients: Weights) -> TrainState:
    """In float16. Gradients that are not finite skip their step, and lower the loss scale.
    If the loss is not, or the scale can go no lower, the run halts before that step."""
    assert old.overflows
    finite, scale = all_finite(gradients), old.loss_scale
    is_beyond_scaling = ~finite & (scale.scale <= SMALLEST_SCALE)
    halted = old.overflows.halted | ~jnp.isfinite(new.metrics["loss"].total) | is_beyond_scaling
    counted = new.step, new.metrics, scale.after(finite), old.overflows.skipped + ~finite
    before = old.step, old.metrics, scale, old.overflows.skipped
    step, metrics, scale, skipped = jax.tree.map(partial(jnp.where, halted), before, counted)
    return jax.tree.map(partial(jnp.where, finite & ~halted), new, old)._replace(
        step=step, metrics=metrics, loss_scale=scale, overflows=Overflows(skipped, halted)
    )


def _key(state: TrainState, microbatch: Int[Array, ""] | int) -> PRNGKeyArray:
    step = jax.random.fold_in(jax.random.key(state.seed), state.step)
    return jax.random.fold_in(step, microbatch)
