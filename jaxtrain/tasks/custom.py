"""The user's own loss."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrain.config.schema import Config
from jaxtrain.data.augment import MIXING, Augmenter
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.base import TargetEncoder
from jaxtrain.data.encoders.columns import of_kind, target_columns
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.fit_labels import fit_classes
from jaxtrain.data.encoders.quantities import RawTarget
from jaxtrain.data.sources.base import Source
from jaxtrain.data.streams import Batch
from jaxtrain.errors import UserError, listing
from jaxtrain.kernels.context import active_precision
from jaxtrain.models.float32 import giving_float32
from jaxtrain.tasks.classification import Classification
from jaxtrain.tasks.metrics import Averages, Metric, Scores, average
from jaxtrain.tasks.task import ModelTraits, OnBatch, Task

logger = logging.getLogger(__name__)

_RECORD_KEYS = {"loss", "step", "epoch", "split", "weight", "examples", "learning_rate", "seconds"}
_SOUNDS_LIKE_AN_ERROR = re.compile(
    "loss|error|mse|mae|perplexity|nll|(?<![a-z])(wer|cer|r?msle|s?mape|ppl)(?![a-z])"
)


class Custom(Task):
    opens_model = True
    options = "data.labels", "data.label_separator"

    @classmethod
    def check(cls, config: Config, user_loss: Callable[..., Any] | None) -> None:
        super().check(config, user_loss)
        if user_loss is None:
            raise UserError(
                "task: custom needs your loss. Call jaxtrain.train(config, loss=...) from Python."
            )

    @classmethod
    def target_columns(cls, config: Config, source: Source) -> list[str]:
        return target_columns(config, source, required=False)

    @classmethod
    def fit_labels(
        cls, config: Config, needs: ModelNeeds, source: Source, columns: list[str]
    ) -> TargetEncoder:
        if of_kind(source, columns, "text") or config.data.labels or config.data.label_separator:
            return fit_classes(config.data, needs, source, columns)
        return RawTarget.fit(source, columns)

    @classmethod
    def problem_type(cls, encoder: Encoder) -> str | None:
        return Classification.problem_type(encoder)

    @classmethod
    def of(cls, config: Config, encoder: Encoder, traits: ModelTraits, loss: Any = None) -> Task:
        if traits.reads_at and encoder.input_kind == "tokens":
            raise UserError(
                "task: custom needs one row for each example, and this model packs its texts. "
                "Use your own model, or a built-in task."
            )
        return super().of(config, encoder, traits, loss)

    def check_splits(self, splits: Mapping[str, Dataset]) -> None:
        super().check_splits(splits)
        labels, source = [*map(str, self.encoder.labels or ())], splits["train"].source
        for order in source.category_orders if source else ():
            ordered = [name for name in order if name in labels]
            if len(ordered) == len(labels) and ordered != labels:
                logger.warning(
                    "Your loss gets the labels numbered in this order, which is not their type's: "
                    "%s. If that matters, set data.labels: %s.",
                    *(listing(labels), ordered),
                )

    def augmenter(self, train: Dataset) -> Augmenter | None:
        """The user's loss may not accept a blend of two targets. A pasted mask is still valid."""
        found = super().augmenter(train)
        if found and "targets" in train.columns:
            for kind in sorted(found.kinds & ({"mixup"} if found.target_shape else MIXING)):
                raise UserError(
                    f"data.augment: {kind} blends two examples' targets, which your own loss may "
                    "not allow for. Remove it, or use task: classification or regression."
                )
        return found

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        values = self.outputs(model, batch)
        averages = {name: average(value, batch.weights) for name, value in values.items()}
        return averages["loss"].total, averages

    def outputs(self, model: Any, batch: Batch) -> dict[str, Float[Array, " rows"]]:
        if self.user_loss is None:
            raise UserError("task: custom needs your loss. Pass loss= to jaxtrain.train or load.")
        given = {"inputs": self.inputs(batch), "mask": batch.weights > 0}
        if batch.targets is not None:
            given["targets"] = self.targets(batch)
        with nullcontext() if active_precision.value == "float32" else giving_float32(model):
            result = self.user_loss(model, given)
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        if not isinstance(metrics, Mapping):
            raise UserError(
                "loss= returns the losses, and then something other than a dict of metrics. "
                "Return the losses alone, or (losses, {'name': values})."
            )
        if taken := _RECORD_KEYS & metrics.keys():
            raise UserError(
                f"loss= returns a metric named {taken.pop()!r}, which is taken. Rename it."
            )
        rows = len(batch.weights)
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

    def list_metrics(self, trace: Callable[[OnBatch], Any]) -> Mapping[str, Metric]:
        """The metrics' names are known only by tracing the user's loss."""
        return {name: Metric(self._maximizes(name), running=True) for name in trace(self.outputs)}

    def score(self, outputs: dict[str, np.ndarray], dataset: Dataset) -> Scores:
        return {name: float(values.mean(dtype=np.float64)) for name, values in outputs.items()}

    def _maximizes(self, name: str) -> bool:
        training, guess = self.config.training, not _SOUNDS_LIKE_AN_ERROR.search(name.lower())
        if name == "loss" or name != training.monitor:
            return guess
        if training.maximize is None:
            better = "higher" if guess else "lower"
            logger.info("A %s %s counts as better. training.maximize changes that.", better, name)
        return guess if training.maximize is None else training.maximize
