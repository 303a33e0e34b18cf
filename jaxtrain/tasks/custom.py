"""The user's own loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrain.data.dataset import Dataset
from jaxtrain.errors import UserError
from jaxtrain.tasks.task import Batch, Metrics, Sums, Task, weighted

CustomLoss = Callable[[Any, dict[str, Any]], Any]

_RECORD_KEYS = {"loss", "step", "epoch", "split", "weight", "examples", "learning_rate", "seconds"}


@dataclass(frozen=True)
class Custom(Task):
    function: CustomLoss | None
    names: Sequence[str] = ("loss",)

    @property
    def train_metrics(self) -> Sequence[str]:
        return self.names

    @property
    def monitors(self) -> Sequence[str]:
        return self.names

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Sums]:
        values = self.outputs(model, batch)
        sums = {name: weighted(value, batch["weights"]) for name, value in values.items()}
        return sums["loss"][0], sums

    def outputs(self, model: Any, batch: Batch) -> dict[str, Float[Array, " rows"]]:
        if self.function is None:
            raise UserError("task: custom needs your loss. Pass loss= to jaxtrain.train or load.")
        given = {"inputs": self.feeder.inputs(batch), "mask": batch["weights"] > 0}
        if "targets" in batch:
            given["targets"] = batch["targets"]
        result = self.function(model, given)
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        if taken := _RECORD_KEYS & metrics.keys():
            raise UserError(
                f"loss= returns a metric named {taken.pop()!r}, which is taken. Rename it."
            )
        rows = len(batch["weights"])
        values = {"loss": losses, **metrics}
        for name, value in values.items():
            if jnp.shape(value) not in ((rows,), (rows, 1)):
                raise UserError(
                    f"loss= returned {name!r} with shape {jnp.shape(value)} for {rows} rows. "
                    "Return one value per example; jaxtrain takes the mean over the real ones."
                )
        return {
            name: jnp.asarray(value, jnp.float32).reshape(rows) for name, value in values.items()
        }

    def score(self, outputs: dict[str, np.ndarray], dataset: Dataset) -> Metrics:
        return {name: float(values.mean(dtype=np.float64)) for name, values in outputs.items()}
