"""What a task is: a loss to train on, outputs to collect, and metrics over them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrain.data.dataset import Dataset
from jaxtrain.errors import UserError
from jaxtrain.models.parts import Tokens

Batch = dict[str, Array]
Sums = dict[str, Float[Array, "2"]]
Metrics = dict[str, Any]


def weighted(
    values: Float[Array, "*places"], weights: Float[Array, "*places"]
) -> Float[Array, "2"]:
    """A total and its weight. Filler is selected away, as 0 times NaN would be NaN."""
    return jnp.stack([jnp.where(weights > 0, values * weights, 0).sum(), weights.sum()])


def checked(outputs: Any, batch: Batch, width: int) -> Float[Array, "rows *slots width"]:
    """A user's model with the wrong output shape would otherwise broadcast in silence."""
    wanted, shape = (*batch["weights"].shape, width), getattr(outputs, "shape", None)
    if shape != wanted and not (width == 1 and shape == wanted[:-1]):
        found = f"shape {shape}" if shape is not None else f"a {type(outputs).__name__}"
        raise UserError(
            f"The model returned {found} where the task needs shape {wanted}. "
            "End it with a layer of spec.outputs units, or use task: custom."
        )
    return outputs.reshape(wanted)


@dataclass(frozen=True)
class Feeder:
    """How a batch reaches a model."""

    pixel_mean: Sequence[float] | None = None
    pixel_std: Sequence[float] | None = None
    features_given: bool = False
    """The batch holds the frozen backbone's outputs, so only the head runs."""

    def inputs(self, batch: Batch) -> Array | Tokens:
        inputs = batch["inputs"]
        if "segments" in batch:
            context = batch["segments"], batch["positions"], batch.get("types"), batch.get("reads")
            return Tokens(inputs, *context)
        if self.pixel_mean is None:
            return inputs
        # Pixels travel as bytes, a quarter of the size, and are scaled on the device.
        mean, std = np.asarray(self.pixel_mean, np.float32), np.asarray(self.pixel_std, np.float32)
        return (inputs.astype(jnp.float32) - mean) / std

    def outputs(self, model: Any, batch: Batch) -> Any:
        if self.features_given:
            return _widened(model.head(batch["inputs"]))
        return jax.tree.map(_widened, self._call(model, batch))

    def features(self, model: Any, batch: Batch) -> Float[Array, "rows *slots width"]:
        return _widened(self._call(model.backbone, batch))

    def _call(self, module: Any, batch: Batch) -> Any:
        if "segments" not in batch and "mask" in inspect.signature(module.__call__).parameters:
            return module(self.inputs(batch), mask=batch["weights"] > 0)
        return module(self.inputs(batch))


def _widened(x: Array) -> Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def in_order(results: Iterable[tuple[Any, np.ndarray]]) -> Any:
    """Joins batches of outputs, drops the filler, and restores the examples' order."""
    kept, indices = [], []
    for outputs, places in results:
        real = places >= 0
        kept.append(jax.tree.map(lambda part, real=real: part[real], outputs))
        indices.append(places[real])
    order = np.argsort(np.concatenate(indices))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[order], *kept)


@dataclass(frozen=True)
class Task(ABC):
    feeder: Feeder

    @property
    @abstractmethod
    def train_metrics(self) -> Sequence[str]:
        """The keys of the sums that `loss` returns."""

    @property
    @abstractmethod
    def monitors(self) -> Sequence[str]:
        """The single figures that `score` returns."""

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Sums]:
        """On the device: the weighted sum of the losses, and the running metrics."""

    def outputs(self, model: Any, batch: Batch) -> Any:
        """On the device: what `score` needs of a batch."""
        return self.feeder.outputs(model, batch)

    def collect(self, results: Iterable[tuple[Any, np.ndarray]]) -> Any:
        """On the host: the outputs of a whole data set."""
        return in_order(results)

    @abstractmethod
    def score(self, outputs: Any, dataset: Dataset) -> Metrics:
        """On the host: the metrics of a whole data set."""
