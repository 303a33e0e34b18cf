"""Causal and masked language modelling. They differ only in the targets that batches hold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrain.data.dataset import Dataset
from jaxtrain.tasks.chunked_loss import Vocabulary, chunked_cross_entropy
from jaxtrain.tasks.task import Batch, Metrics, Sums, Task


@dataclass(frozen=True)
class LanguageModelling(Task):
    precision: str = "float32"
    data_devices: int = 1

    train_metrics = ("loss",)
    monitors = ("loss", "perplexity")

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Sums]:
        hidden = model.before_logits(self.feeder.features(model, batch)).astype(self.precision)
        vocabulary, weights = Vocabulary(*model.output_embedding()), batch["weights"]
        total = chunked_cross_entropy(
            hidden, vocabulary, batch["targets"], weights, self.data_devices
        )
        return total, {"loss": jnp.stack([total, weights.sum()])}

    def outputs(self, model: Any, batch: Batch) -> Float[Array, "2"]:
        return self.loss(model, batch)[1]["loss"]

    def collect(self, results: Iterable[tuple[Any, np.ndarray]]) -> np.ndarray:
        return np.array([sums for sums, _ in results], np.float64).sum(axis=0)

    def score(self, outputs: np.ndarray, dataset: Dataset) -> Metrics:
        total, tokens = outputs.tolist()
        if not tokens:
            return {"loss": None, "perplexity": None, "tokens": 0}
        loss = total / tokens
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": round(tokens)}
