"""Numbers. The model learns standardised targets; every figure is in the user's own units."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrain.data.dataset import Dataset
from jaxtrain.tasks.metrics import r2, spearman
from jaxtrain.tasks.task import Batch, Metrics, Sums, Task, checked, weighted


@dataclass(frozen=True)
class Regression(Task):
    mean: np.ndarray
    std: np.ndarray
    centred: bool = True
    """False for a head with no bias: it learns `target / std`, which its kernel alone can undo."""

    train_metrics = ("loss", "mae")
    monitors = ("loss", "rmse", "mae", "r2", "spearman")

    def outputs(self, model: Any, batch: Batch) -> Float[Array, "rows *slots targets"]:
        outputs = checked(self.feeder.outputs(model, batch), batch, len(self.std))
        return outputs if self.centred else outputs - (self.mean / self.std).astype(np.float32)

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Sums]:
        errors, weights = self.outputs(model, batch) - batch["targets"], batch["weights"]
        in_units = errors * self.std.astype(np.float32)
        return weighted(jnp.square(errors).mean(axis=-1), weights)[0], {
            "loss": weighted(jnp.square(in_units).mean(axis=-1), weights),
            "mae": weighted(jnp.abs(in_units).mean(axis=-1), weights),
        }

    def in_units(self, standardised: np.ndarray) -> np.ndarray:
        return standardised.astype(np.float64) * self.std + self.mean

    def score(self, outputs: np.ndarray, dataset: Dataset) -> Metrics:
        truth, guesses = (
            self.in_units(np.asarray(dataset.column("targets"))),
            self.in_units(outputs),
        )
        squared = float(np.square(guesses - truth).mean())
        return {
            "loss": squared,
            "rmse": squared**0.5,
            "mae": float(np.abs(guesses - truth).mean()),
            "r2": r2(truth, guesses),
            "spearman": spearman(truth, guesses),
        }
