"""The train step: pure functions from a state and a batch to the next state.

A loss is a sum and a weight. Each microbatch's sum is divided by the weight of the whole step, so
gradients simply add up, and short batches and filler rows need no special case.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxtrain.training.loss_scale import LossScale, all_finite
from jaxtrain.training.pure_model import Mode, PureModel, Weights
from jaxtrain.training.state import Reading, Sums, TrainState

Batch = dict[str, Array]
Loss = Callable[[Any, Batch], tuple[Float[Array, ""], Sums]]
"""From a module and a batch to the weighted sum of the losses, and the metrics."""


class Gathered(NamedTuple):
    """What a step's microbatches have added up so far."""

    gradients: Weights
    buffers: Weights
    sums: Sums
    passes: Int[Array, ""]


@dataclass(frozen=True)
class TrainStep:
    model: PureModel
    mode: Mode
    loss: Loss
    metric_names: Sequence[str]
    optimizer: optax.GradientTransformation
    rate_factor: Callable[[Int[Array, ""]], Float[Array, ""]]

    def first_state(
        self, params: Weights, buffers: Weights, seed: UInt32[Array, ""], rate: Float[Array, ""]
    ) -> TrainState:
        optimizer = self.optimizer.init(params)
        return TrainState(
            jnp.int32(0), seed, rate, params, buffers, optimizer, LossScale.first(), self.no_sums()
        )

    def no_sums(self) -> Sums:
        return {name: jnp.zeros(2) for name in self.metric_names}

    def whole(self, state: TrainState, frozen: Weights, batch: Batch) -> TrainState:
        """A step that fits in one pass."""
        weight = batch["weights"].sum()
        return self.apply(state, self._gradients(state, frozen, batch, weight, state.buffers, 0))

    def many(
        self,
        state: TrainState,
        frozen: Weights,
        batches: Batch,
        span: Int[Array, "2"],
        logs: Bool[Array, " steps"],
    ) -> tuple[TrainState, Reading]:
        """The steps from `span[0]` to `span[1]` of stacked batches, and a reading after each.

        The sums start again after a step that `logs`. That and the span are values, not shapes, so
        logging does not end the dispatch, and stopping to save needs no other program.
        """

        def one(index: Int[Array, ""], carry: Any) -> Any:
            state, readings = carry
            state = self.whole(state, frozen, {name: part[index] for name, part in batches.items()})
            readings = jax.tree.map(lambda a, b: a.at[index].set(b), readings, self.reading(state))
            sums = jax.tree.map(lambda part: jnp.where(logs[index], 0, part), state.sums)
            return state._replace(sums=sums), readings

        blank = jax.tree.map(
            lambda x: jnp.zeros((len(logs), *x.shape), x.dtype), self.reading(state)
        )
        return jax.lax.fori_loop(span[0], span[1], one, (state, blank))

    def reading(self, state: TrainState) -> Reading:
        rate = self.rate(state.peak_rate, state.step - 1)
        return Reading(state.sums, rate, state.loss_scale.hopeless)

    def begin(self, state: TrainState) -> Gathered:
        zeros = jax.tree.map(jnp.zeros_like, state.params)
        return Gathered(zeros, state.buffers, self.no_sums(), jnp.int32(0))

    def accumulate(
        self, so_far: Gathered, state: TrainState, frozen: Weights, batch: Batch, weight: Array
    ) -> Gathered:
        """One microbatch of a step whose targets weigh `weight` in all."""
        new = self._gradients(state, frozen, batch, weight, so_far.buffers, so_far.passes)
        gradients, sums = jax.tree.map(
            jnp.add, (so_far.gradients, so_far.sums), (new.gradients, new.sums)
        )
        return Gathered(gradients, new.buffers, sums, so_far.passes + 1)

    def apply(self, state: TrainState, gathered: Gathered) -> TrainState:
        gradients, sums = gathered.gradients, gathered.sums
        if self._scales_loss:
            gradients = jax.tree.map(lambda g: g / state.loss_scale.scale, gradients)
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.params)
        rate = self.rate(state.peak_rate, state.step)
        params = optax.apply_updates(state.params, jax.tree.map(lambda u: rate * u, updates))
        new = state._replace(params=params, buffers=gathered.buffers, optimizer=optimizer)
        if self._scales_loss:
            finite = all_finite(gradients)
            new = jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, state)
            new = new._replace(loss_scale=state.loss_scale.after(finite))
            sums = jax.tree.map(lambda part: jnp.where(all_finite(gathered.sums), part, 0), sums)
        return new._replace(step=state.step + 1, sums=jax.tree.map(jnp.add, state.sums, sums))

    def skip(self, state: TrainState) -> TrainState:
        """A step with no scored target changes nothing. Momentum would still move the weights."""
        return state._replace(step=state.step + 1)

    def rate(self, peak: Float[Array, ""], step: Int[Array, ""]) -> Float[Array, ""]:
        return peak * self.rate_factor(step)

    @property
    def _scales_loss(self) -> bool:
        return self.mode.precision == "float16"

    def _gradients(
        self,
        state: TrainState,
        frozen: Weights,
        batch: Batch,
        weight: Float[Array, ""],
        buffers: Weights,
        microbatch: Int[Array, ""] | int,
    ) -> Gathered:
        key = jax.random.fold_in(
            jax.random.fold_in(jax.random.key(state.seed), state.step), microbatch
        )

        def objective(params: Weights) -> tuple[Float[Array, ""], tuple[Weights, Sums]]:
            module = self.model.module(frozen | buffers | params, self.mode, key)
            total, sums = self.loss(module, batch)
            after = self.model.buffers_of(module)
            changed = {path: after[path].astype(old.dtype) for path, old in buffers.items()}
            scale = state.loss_scale.scale if self._scales_loss else 1
            return total / weight * scale, (changed, sums)

        gradients, (changed, sums) = jax.grad(objective, has_aux=True)(state.params)
        return Gathered(gradients, changed, sums, jnp.int32(1))
