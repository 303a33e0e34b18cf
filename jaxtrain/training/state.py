"""All the device state that a run needs in order to continue."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxtrain.hardware.sharding import to_device, to_host
from jaxtrain.models.pure_model import Weights
from jaxtrain.tasks.metrics import Averages, WeightedAverage

FIRST_SCALE, SMALLEST_SCALE, LARGEST_SCALE = 2.0**15, 1.0, 2.0**24
CALM_STEPS_TO_GROW = 1000


class TrainState(NamedTuple):
    step: Int[Array, ""]
    seed: UInt32[Array, ""]
    peak_rate: Float[Array, ""]
    """The configured learning rate, less any reductions on plateau."""
    params: Weights
    """Only those that train. Frozen weights travel beside the state and are never saved."""
    buffers: Weights
    optimizer: Any
    loss_scale: LossScale
    metrics: Averages
    """The running metrics since the last training record."""
    schedule: Int[Array, "2"]
    """The steps of warm-up, and of the whole run. Each command sets it, so it is never saved."""
    average: MovingAverage | None = None
    """Of the params and the buffers, with `training.ema`."""
    overflows: Overflows | None = None
    """In float16. Each command starts with none, so they are not saved."""

    @property
    def kept(self) -> Weights:
        """The changing weights, as they are evaluated and written to `model/`."""
        return self.average.weights if self.average else self.buffers | self.params


class LossScale(NamedTuple):
    """Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

    scale: Float[Array, ""]
    streak: Int[Array, ""]
    """Finite steps in a row. Older checkpoints count overflows in it, below 0."""

    @classmethod
    def first(cls) -> LossScale:
        return cls(jnp.float32(FIRST_SCALE), jnp.int32(0))

    def after(self, finite: Bool[Array, ""]) -> LossScale:
        streak = jnp.where(finite, jnp.maximum(self.streak, 0) + 1, 0)
        grows = streak >= CALM_STEPS_TO_GROW
        scale = self.scale * jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
        scale = jnp.clip(scale, SMALLEST_SCALE, LARGEST_SCALE)
        return LossScale(scale, jnp.where(grows, 0, streak))


class Overflows(NamedTuple):
    skipped: Int[Array, ""]
    """Steps whose gradients overflowed, and lowered the loss scale."""
    halted: Bool[Array, ""]
    """A step has overflowed where no loss scale can help. From then on no step changes the state,
    so the host may notice late, and still take that step again in a wider precision."""


class MovingAverage(NamedTuple):
    """PyTorch's `AveragedModel` with `get_ema_multi_avg_fn(decay)` and `use_buffers=True`, updated
    after each step. BatchNorm's statistics are averaged too, to suit the averaged weights."""

    weights: Weights
    has_begun: Bool[Array, ""]
    """The first update copies the weights. Float16 may skip steps, so the step does not tell."""

    @classmethod
    def first(cls, weights: Weights) -> MovingAverage:
        return cls({path: jnp.copy(weight) for path, weight in weights.items()}, jnp.bool_(False))

    def after(self, weights: Weights, decay: float) -> MovingAverage:
        def moved(old: Shaped[Array, "*shape"], new: Shaped[Array, "*shape"]) -> Array:
            if not jnp.issubdtype(new.dtype, jnp.floating):  # A count has no average.
                return new
            return jnp.where(self.has_begun, old + (1 - decay) * (new - old), new)

        averaged = {path: moved(old, weights[path]) for path, old in self.weights.items()}
        return MovingAverage(averaged, jnp.bool_(True))


class StepLog(NamedTuple):
    """What a training record takes from the devices."""

    metrics: Averages
    rate: Float[Array, ""]
    overflows: Overflows | None


def all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def as_arrays(state: TrainState) -> dict[str, dict[str, Any]]:
    """The state, real or abstract, as plain dicts: a checkpoint depends on no library's classes."""
    rest = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(_plain_part(state))}
    sums = {f"sums/{name}": _as_pair(average) for name, average in state.metrics.items()}
    return {"params": state.params, "buffers": state.buffers, "training": rest | sums}


def from_arrays(arrays: dict[str, dict[str, Any]], like: TrainState, schedule: Array) -> TrainState:
    rest = arrays["training"]
    state = jax.tree.map_with_path(lambda path, _: rest[_name(path)], _plain_part(like))
    metrics = {name: _from_pair(rest[f"sums/{name}"]) for name in like.metrics}
    params, buffers = dict(arrays["params"]), dict(arrays["buffers"])
    none = jax.tree.map(lambda x: to_device(np.zeros((), x.dtype), x.sharding), like.overflows)
    return state._replace(
        params=params, buffers=buffers, metrics=metrics, schedule=schedule, overflows=none
    )


def restore_kept(restore: Callable[[Any], Any], like: TrainState) -> Weights:
    """A checkpoint's `TrainState.kept`. `restore` reads just the arrays that it is shown."""
    if like.average:
        names = {path: f"average/weights/{path}" for path in like.kept}
        restored = restore({"training": {names[path]: like.kept[path] for path in names}})
        return {path: restored["training"][name] for path, name in names.items()}
    restored = restore({"params": like.params, "buffers": like.buffers})
    return restored["buffers"] | restored["params"]


def _plain_part(state: TrainState) -> Any:
    return state._replace(params={}, buffers={}, metrics={}, schedule=None, overflows=None)  # type: ignore[arg-type]


def _as_pair(average: WeightedAverage) -> Any:
    total = average.total
    if isinstance(total, jax.ShapeDtypeStruct):
        return total.update(shape=(2,))
    return to_device(np.array(to_host([total, average.count])), total.sharding)


def _from_pair(pair: Array) -> WeightedAverage:
    return WeightedAverage(*(to_device(np.array(part), pair.sharding) for part in to_host(pair)))


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
