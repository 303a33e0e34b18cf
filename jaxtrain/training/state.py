"""Everything on the devices that the future of a run depends on."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxtrain.training.loss_scale import LossScale
from jaxtrain.training.pure_model import Weights

Sums = dict[str, Float[Array, "2"]]
"""Each metric as a total and a weight. Unlike means, these add up across batches of any size."""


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
    sums: Sums
    """The metrics since the last training record."""

    @property
    def counters(self) -> "TrainState":
        """Without the large parts. Each argument of a program adds to the cost of calling it."""
        return self._replace(params={}, buffers={}, optimizer=None)


class Reading(NamedTuple):
    """What a training record takes from the devices."""

    sums: Sums
    rate: Float[Array, ""]
    hopeless: Bool[Array, ""]
    """Whether float16 has overflowed too many times in a row to recover."""


def as_arrays(state: TrainState) -> dict[str, dict[str, Any]]:
    """The state as plain dicts, so that a checkpoint's layout depends on no library's classes."""
    arrays = {"params": state.params, "buffers": state.buffers}
    rest = jax.tree.leaves_with_path(state._replace(params={}, buffers={}))
    return arrays | {"training": {_name(path): leaf for path, leaf in rest}}


def from_arrays(arrays: dict[str, dict[str, Any]], like: TrainState) -> TrainState:
    rest = like._replace(params={}, buffers={})
    state = jax.tree.map_with_path(lambda path, _: arrays["training"][_name(path)], rest)
    return state._replace(params=dict(arrays["params"]), buffers=dict(arrays["buffers"]))


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
