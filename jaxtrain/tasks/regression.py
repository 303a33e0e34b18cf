"""Numbers. The model learns standardised targets; every figure is in the user's own units."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrain.config.schema import Config
from jaxtrain.data.batches import Batches
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.base import TargetEncoder
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.fit_labels import Labelled, match_columns
from jaxtrain.data.encoders.quantities import ScaledTarget, log1p_columns
from jaxtrain.data.predictions import Predictions
from jaxtrain.data.sources.base import Source
from jaxtrain.data.streams import Batch
from jaxtrain.errors import UserError
from jaxtrain.hf.trained_head import TrainedHead
from jaxtrain.tasks import optional_metrics as optional
from jaxtrain.tasks import own_metrics as own
from jaxtrain.tasks.metrics import HIGH, LOW, RUNNING_LOW, Averages, Scores, average
from jaxtrain.tasks.task import FirstPass, OnBatch, Task, checked

_MOST_TARGETS_TO_CARRY, _MOST_VALUES_TO_CARRY = 32, 2**22
"""With their scale, targets take four times the room, which masks or a huge table cannot afford."""


class Regression(Task):
    options = ("data.target_transform",)
    loss_settings = ("data.target_transform",)
    averages = predicts_from_outputs = True
    metrics: ClassVar = {
        "loss": RUNNING_LOW,
        "rmse": LOW,
        "mae": RUNNING_LOW,
        "r2": HIGH,
        "spearman": HIGH,
    }
    on_request: ClassVar = {"qwk": HIGH, "rmsle": LOW}

    @classmethod
    def fit_scale(cls, config: Config, train: Source, columns: list[str]) -> TargetEncoder:
        return ScaledTarget.fit(train, columns, log1p=bool(config.data.target_transform))

    @classmethod
    def claims(cls, head: TrainedHead) -> bool:
        """As in transformers, a lone output is a quantity unless the config says otherwise."""
        if head.name != cls.head:
            return False
        return head.problem_type == "regression" if head.problem_type else len(head.labels) == 1

    @classmethod
    def target_as_is(
        cls, config: Config, needs: ModelNeeds, head: TrainedHead, scored: Labelled | None
    ) -> TargetEncoder:
        """A stored head gives its own units, or their log1p if it says so. Nothing is scaled."""
        logged = log1p_columns(head.labels)
        names = logged or head.labels
        unscaled: dict[str, Any] = {"mean": [0.0] * len(names), "std": [1.0] * len(names)}
        if scored is None:
            return ScaledTarget(kind="log1p" if logged else "scaled", columns=names, **unscaled)
        source, columns = scored
        if source.columns[columns[0]] not in ("array", "list"):
            columns = match_columns(columns, names, need_names=False)
        return ScaledTarget.fit(source, columns, log1p=bool(logged)).model_copy(update=unscaled)

    @classmethod
    def problem_type(cls, encoder: Encoder) -> str:
        return "regression"

    def check_splits(self, splits: Mapping[str, Dataset]) -> None:
        super().check_splits(splits)
        for split, dataset in splits.items() if self._requested else ():
            truth = self._target.as_written(self._encoded(dataset))
            if "qwk" in self._requested and not optional.are_grades(truth):
                raise UserError(
                    f"{optional.key_of(self.config, 'qwk')}: qwk needs grades, which are whole "
                    f"numbers less than {optional.MOST_GRADES:,} apart, and the targets of "
                    f"data.{split} are not. Use spearman or rmse."
                )
            if "rmsle" in self._requested and truth.min() <= -1:
                raise UserError(
                    f"{optional.key_of(self.config, 'rmsle')}: rmsle needs targets above -1, and "
                    f"data.{split} has {truth.min():g}. Use rmse."
                )
        own.try_out(self.user_metrics, splits, self._made_up)

    def batches(self, dataset: Dataset, *arguments: Any, **options: Any) -> Batches:
        return super().batches(self._carrying_scale(dataset), *arguments, **options)

    def first_pass(self, frozen_backbone: bool) -> FirstPass | None:
        """The trainer puts this pass's data set straight into batches that were made before it."""
        if (first := super().first_pass(frozen_backbone)) is None:
            return None
        plain = first.dataset
        return first._replace(dataset=lambda *parts: self._carrying_scale(plain(*parts)))

    def outputs(self, model: Any, batch: Batch) -> Float[Array, "rows *slots targets"]:
        """Standardised, plus the `_offset`."""
        return checked(self.apply(model, batch), batch, self.encoder.outputs)

    def exported(self, model: Any, batch: Batch) -> Float[Array, "rows *slots targets"]:
        mean, std, offset = self._scale
        return self._target.restored((self.outputs(model, batch) - offset) * std + mean, jnp)

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        assert batch.targets is not None
        width, scale = self.encoder.outputs, batch.targets[..., self.encoder.outputs :]
        mean, std, offset = jnp.split(scale, 3, axis=-1) if scale.size else self._scale
        outputs, targets = self.outputs(model, batch) - offset, self.targets(batch)[..., :width]
        errors = outputs - targets
        learned = in_units = errors * std
        if self._target.is_log:
            in_units = jnp.expm1(outputs * std + mean) - jnp.expm1(targets * std + mean)
        return average(jnp.square(errors).mean(axis=-1), batch.weights).total, {
            "loss": average(jnp.square(learned).mean(axis=-1), batch.weights),
            "mae": average(jnp.abs(in_units).mean(axis=-1), batch.weights),
        }

    def score(self, outputs: np.ndarray, dataset: Dataset) -> Scores:
        from scipy.stats import spearmanr
        from sklearn.metrics import mean_absolute_error, mean_squared_error, r2_score

        encoded, standardised = self._encoded(dataset), outputs - self._offset
        truth, guesses = map(self._target.in_units, (encoded, standardised))
        if not np.isfinite(guesses).all():
            return dict.fromkeys([*self.metrics, *self._requested, *self.user_metrics])
        varies, squared = np.ptp(truth, axis=0) > 0, float(mean_squared_error(truth, guesses))
        ranked = np.flatnonzero(varies & (np.ptp(guesses, axis=0) > 0))
        correlations = [spearmanr(truth[:, i], guesses[:, i]).statistic for i in ranked]
        scores: Scores = {
            "loss": squared,
            "rmse": squared**0.5,
            "mae": float(mean_absolute_error(truth, guesses)),
            "r2": float(r2_score(truth[:, varies], guesses[:, varies])) if varies.any() else None,
            "spearman": float(np.mean(correlations)) if correlations else None,
        }
        if self._target.is_log:  # The loss is of what the model learns.
            errors = (standardised.astype(np.float64) - encoded) * self._target.std
            scores["loss"] = float(np.square(errors).mean())
        if self._requested or self.user_metrics:
            truth = self._target.as_written(encoded)
            if "qwk" in self._requested:
                scores["qwk"] = optional.rounded_qwk(truth, guesses)
            if "rmsle" in self._requested:  # A model of logarithms can validly go below 0.
                lowest = math.nextafter(-1, 0) if self._target.is_log else 0
                scores["rmsle"] = optional.rmsle(truth, guesses, lowest)
            scores |= own.own_scores(self.user_metrics, _results(truth, guesses))
        return scores

    def predict(self, dataset: Dataset, run: Callable[[OnBatch], Any]) -> Predictions:
        values = self._target.in_units(run(self.outputs) - self._offset)
        return Predictions(_as_predicted(values), target_names=self.encoder.target_names)

    def outputs_for(self, numbers: Float[np.ndarray, "rows outputs"]) -> np.ndarray:
        return self._target.standardised(numbers) + self._offset

    @property
    def _target(self) -> ScaledTarget:
        assert isinstance(self.encoder.target, ScaledTarget)
        return self.encoder.target

    @property
    def _offset(self) -> Float[np.ndarray, " targets"]:
        """A head with no bias learns `target / std`, which its kernel alone can undo when saved."""
        mean, std = self.encoder.target_mean, self.encoder.target_std
        return (np.zeros_like(mean) if self.traits.head_has_bias else mean / std).astype(np.float32)

    @property
    def _scale(self) -> Float[np.ndarray, "3 targets"]:
        return np.array([self._target.mean, self._target.std, self._offset], np.float32)

    def _carrying_scale(self, dataset: Dataset) -> Dataset:
        """With `_scale` after each row's targets. Folds differ in it, and must share programs."""
        targets, width = dataset.columns.get("targets"), self.encoder.outputs
        if not isinstance(targets, np.ndarray) or targets.shape[1:] != (width,):
            return dataset
        if width > _MOST_TARGETS_TO_CARRY or targets.size > _MOST_VALUES_TO_CARRY:
            return dataset
        if self.config.data.augment and 4 * width >= math.prod(self.encoder.input_shape[:2]):
            return dataset  # They would be as many as the pixels, and be taken for a mask.
        scale = np.broadcast_to(self._scale.ravel(), (len(targets), 3 * width))
        return replace(dataset, columns={**dataset.columns, "targets": np.hstack([targets, scale])})

    def _encoded(self, dataset: Dataset) -> Float[np.ndarray, "rows targets"]:
        return np.asarray(dataset.column("targets"))[:, : self.encoder.outputs]

    def _made_up(self, dataset: Dataset) -> own.Results:
        truth = self._target.as_written(self._encoded(dataset))
        return _results(truth, own.made_up_from(truth))


def _results(truth: np.ndarray, guesses: np.ndarray) -> own.Results:
    return own.Results(_as_predicted(truth), _as_predicted(guesses))


def _as_predicted(values: Float[np.ndarray, "rows targets"]) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values
