"""One label an example, or any number of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from scipy.special import expit, log_softmax, softmax

from jaxtrain.data.dataset import Dataset
from jaxtrain.tasks.metrics import class_metrics, confusion_matrix, roc_auc
from jaxtrain.tasks.task import Batch, Metrics, Sums, Task, checked, weighted

MOST_CLASSES_IN_A_MATRIX = 200


@dataclass(frozen=True)
class Classification(Task):
    labels: Sequence[Any]
    smoothing: float = 0.0

    train_metrics = ("loss", "accuracy")

    @property
    def monitors(self) -> Sequence[str]:
        return ["loss", "accuracy", "macro_f1"] + ["roc_auc"] * (len(self.labels) == 2)

    def outputs(self, model: Any, batch: Batch) -> Float[Array, "rows *slots classes"]:
        return checked(self.feeder.outputs(model, batch), batch, len(self.labels))

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Sums]:
        logits, weights = self.outputs(model, batch), batch["weights"]
        targets = jax.nn.one_hot(batch["targets"], len(self.labels))
        losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, self.smoothing))
        right = jnp.argmax(logits, axis=-1) == batch["targets"]
        loss = weighted(losses, weights)
        return loss[0], {"loss": loss, "accuracy": weighted(right, jnp.sign(weights))}

    def score(self, outputs: np.ndarray, dataset: Dataset) -> Metrics:
        return self._score(outputs, np.asarray(dataset.column("targets")))

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits.astype(np.float64), axis=-1)

    def predictions(self, logits: np.ndarray) -> list[Any]:
        return [self.labels[index] for index in logits.argmax(axis=-1)]

    def _score(self, logits: np.ndarray, truth: np.ndarray) -> Metrics:
        log_probabilities = log_softmax(logits.astype(np.float64), axis=-1)
        guesses, classes = logits.argmax(axis=-1), len(self.labels)
        counts = (
            np.bincount(x, minlength=classes) for x in (truth[truth == guesses], guesses, truth)
        )
        metrics: Metrics = {
            "loss": float(-log_probabilities[np.arange(len(truth)), truth].mean()),
            "accuracy": float(np.mean(truth == guesses)),
        }
        if classes == 2:
            metrics["roc_auc"] = roc_auc(truth[:, None], logits[:, 1:] - logits[:, :1])
        metrics |= class_metrics(self.labels, counts)
        if classes <= MOST_CLASSES_IN_A_MATRIX:
            metrics["confusion_matrix"] = confusion_matrix(truth, guesses, classes)
        return metrics


@dataclass(frozen=True)
class MultiLabelClassification(Classification):
    """Each label is its own yes or no. Accuracy counts the examples with every label right."""

    monitors = ("loss", "accuracy", "macro_f1", "roc_auc")

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Sums]:
        logits, targets = self.outputs(model, batch), batch["targets"]
        smoothed = targets * (1 - self.smoothing) + self.smoothing / 2
        losses = optax.sigmoid_binary_cross_entropy(logits, smoothed).mean(axis=-1)
        right = ((logits > 0) == (targets > 0.5)).all(axis=-1)
        loss = weighted(losses, batch["weights"])
        return loss[0], {"loss": loss, "accuracy": weighted(right, batch["weights"])}

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits.astype(np.float64))

    def predictions(self, logits: np.ndarray) -> list[Any]:
        return [
            [self.labels[index] for index in np.flatnonzero(row > 0).tolist()] for row in logits
        ]

    def _score(self, logits: np.ndarray, truth: np.ndarray) -> Metrics:
        present, guesses = truth > 0.5, logits > 0
        counts = (flags.sum(axis=0) for flags in (present & guesses, guesses, present))
        return {
            "loss": float(np.mean(np.logaddexp(0, logits, dtype=np.float64) - logits * truth)),
            "accuracy": float((present == guesses).all(axis=1).mean()),
            "roc_auc": roc_auc(present, logits),
        } | class_metrics(self.labels, counts, count_unseen=True)
