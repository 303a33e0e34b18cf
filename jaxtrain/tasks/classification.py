"""One label an example, or any number of them."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from scipy.special import expit, log_softmax, softmax

from jaxtrain.config.schema import Config
from jaxtrain.data.dataset import Dataset, Ragged
from jaxtrain.data.display import displayed
from jaxtrain.data.encoders.base import TargetEncoder
from jaxtrain.data.encoders.columns import all_named
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.fit_labels import Labelled, fit_classes, match_classes, output_names
from jaxtrain.data.encoders.labels import list_labels, meaning
from jaxtrain.data.predictions import Predictions
from jaxtrain.data.sources.base import Source
from jaxtrain.data.streams import Batch
from jaxtrain.errors import UserError, did_you_mean, listing
from jaxtrain.hf.trained_head import TrainedHead
from jaxtrain.tasks import optional_metrics as optional
from jaxtrain.tasks import own_metrics as own
from jaxtrain.tasks.metrics import (
    HIGH,
    RUNNING_HIGH,
    RUNNING_LOW,
    Averages,
    Metric,
    Scores,
    average,
)
from jaxtrain.tasks.task import ModelTraits, OnBatch, Outputs, Task, checked

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"((?<!\w)-)?(\d+(\.\d+)?|\binf\b)")
"""As in `grade-2` and `(-10.5, 0]`."""

MOST_CLASSES_IN_A_MATRIX = 200
_MISTAKES_SHOWN = 12
_MOST_LOGITS_KEPT, _BINS = 2**23, 512
_AFFIRMATIVE = "1", "true", "yes", "y", "positive", "pos"


def positive_class(labels: Sequence[object], earlier: int = 0) -> int:
    """Of two classes, the later, unless the `earlier` has a name such as `yes`."""
    return earlier if str(labels[earlier]).lower() in _AFFIRMATIVE else 1 - earlier


class Verdicts(NamedTuple):
    """All that is kept of each output, however many classes there are."""

    truth: np.ndarray
    guesses: np.ndarray
    losses: np.ndarray
    confidences: np.ndarray
    margins: np.ndarray
    """The second class's logit, less the first's."""
    probabilities: np.ndarray
    """It has no columns, unless a metric needs them."""


class Classification(Task):
    options = (
        "training.class_weights",
        "training.label_smoothing",
        "data.labels",
        "data.label_separator",
    )
    shows_mistakes = averages = predicts_from_outputs = True
    metrics: ClassVar = {"loss": RUNNING_LOW, "accuracy": RUNNING_HIGH, "macro_f1": HIGH}
    on_request: ClassVar = dict.fromkeys(
        ["f1", "qwk", "mcc", "balanced_accuracy", "average_precision"], HIGH
    )

    @classmethod
    def fit_labels(
        cls, config: Config, needs: ModelNeeds, source: Source, columns: list[str]
    ) -> TargetEncoder:
        return fit_classes(config.data, needs, source, columns)

    @classmethod
    def targets_as_is(cls, config: Config, head: TrainedHead, source: Source) -> list[str]:
        """A model that gives several labels may find a column of flags named for each."""
        if head.is_multi_label and not config.data.target:
            flags = all_named(source, output_names(head.labels, config.data))
            if len(flags) == len(head.labels):
                return flags
        return cls.target_columns(config, source)

    @classmethod
    def target_as_is(
        cls, config: Config, needs: ModelNeeds, head: TrainedHead, scored: Labelled | None
    ) -> TargetEncoder | None:
        if len(head.labels) < 2 and not head.is_multi_label:
            raise UserError("This model has one output, so no classes. Use --task regression.")
        labels = output_names(head.labels, config.data)
        return match_classes(config.data, labels, scored, head.is_multi_label)

    @classmethod
    def problem_type(cls, encoder: Encoder) -> str | None:
        return f"{'multi' if encoder.multi_label else 'single'}_label_classification"

    @classmethod
    def of(cls, config: Config, encoder: Encoder, traits: ModelTraits, loss: Any = None) -> Task:
        task = super().of(config, encoder, traits)
        return MultiLabelClassification(config, encoder, traits) if encoder.multi_label else task

    @property
    def labels(self) -> list[Any]:
        return self.encoder.labels or []

    @classmethod
    def check_target(cls, config: Config, target: TargetEncoder | None) -> None:
        has_qwk = "qwk" in config.named_metrics and "qwk" in cls.on_request
        if has_qwk and _lacks_order(config, target):
            raise UserError(
                f"{optional.key_of(config, 'qwk')}: qwk needs the labels' order, and "
                f"{listing(getattr(target, 'labels', []))} is only the alphabet's. List them in "
                "data.labels, from the lowest to the highest."
            )

    def check_splits(self, splits: Mapping[str, Dataset]) -> None:
        super().check_splits(splits)
        own.try_out(self.user_metrics, splits, self._made_up)

    def class_weights(self, train: Dataset) -> np.ndarray | None:
        wanted, names = self.config.training.class_weights, [str(label) for label in self.labels]
        if not wanted:
            return None
        if self.encoder.multi_label:
            raise UserError("training.class_weights needs one label for each example. Remove it.")
        if wanted == "balanced":
            targets = train.column("targets")
            ids = targets.values if isinstance(targets, Ragged) else targets
            counts = np.bincount(ids[ids >= 0], minlength=len(names))
            return (counts.sum() / len(names) / np.maximum(counts, 1)).astype(np.float32)
        weights, places = np.ones(len(names), np.float32), defaultdict(list)
        for place, name in enumerate(names):
            places[meaning(name)].append(place)  # 1.0 is 1.
        numbered = getattr(self.encoder.target, "numbered", None) or {}
        for name, weight in wanted.items():
            # The file's own number for a class will do, as well as its name.
            alike = places[meaning(name)] or places[meaning(numbered.get(meaning(name), name))]
            found = [place for place in alike if names[place] == name] or alike
            if len(found) != 1:
                raise UserError(
                    f"training.class_weights: no label is {name!r}. {did_you_mean(name, names)}"
                )
            weights[found[0]] = weight
        return weights

    def outputs(self, model: Any, batch: Batch) -> Float[Array, "rows *slots classes"]:
        return checked(self.apply(model, batch), batch, len(self.labels))

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        assert batch.targets is not None
        logits, smoothing = self.outputs(model, batch), self.config.training.label_smoothing
        shares = self.targets(batch, lambda labels: jax.nn.one_hot(labels, len(self.labels)))
        targets = optax.smooth_labels(shares, smoothing)
        loss = average(optax.softmax_cross_entropy(logits, targets), batch.weights)
        right = jnp.argmax(logits, axis=-1) == batch.targets
        return loss.total, {"loss": loss, "accuracy": average(right, jnp.sign(batch.weights))}

    def list_metrics(self, trace: Callable[[OnBatch], Any]) -> Mapping[str, Metric]:
        if "qwk" in self._requested and _lacks_order(self.config, self.encoder.target):
            # It is too late to give data.labels.
            logger.warning("qwk takes the labels in this order: %s.", listing(self.labels))
        usual = {**self.metrics, "roc_auc": HIGH} if len(self.labels) == 2 else self.metrics
        return self._with_named(usual)

    def collect(self, outputs: Outputs, dataset: Dataset) -> Any:
        targets = dataset.column("targets")
        truth = targets.values if isinstance(targets, Ragged) else np.asarray(targets)
        losses, confidences, margins = np.zeros((3, len(truth)))
        guesses = np.zeros(len(truth), np.int32)
        kept = np.zeros((len(truth), len(self.labels) * self._needs_probabilities))
        for batch, places in _in_slices(outputs):
            logits = batch.astype(np.float64)
            with np.errstate(all="ignore"):
                likelihoods = log_softmax(logits, axis=-1)
                guesses[places] = logits.argmax(axis=-1)
                margins[places] = logits[:, 1] - logits[:, 0]
                if kept.size:
                    kept[places] = softmax(logits, axis=-1)
            # scikit-learn's log loss clips, which would hide how wrong a confident model is.
            losses[places] = -likelihoods[np.arange(len(places)), np.maximum(truth[places], 0)]
            confidences[places] = np.nan_to_num(np.exp(likelihoods.max(axis=-1)))
        return Verdicts(truth, guesses, losses, confidences, margins, kept)

    def score(self, outputs: Any, dataset: Dataset) -> Scores:
        truth, guesses, classes = outputs.truth, outputs.guesses, len(self.labels)
        is_right = truth == guesses
        scores: Scores = {"loss": float(outputs.losses.mean()), "accuracy": float(is_right.mean())}
        if classes == 2:
            scores["roc_auc"] = _roc_auc(truth[:, None] == 1, outputs.margins[:, None])
        counts = (
            np.bincount(each, minlength=classes) for each in (truth[is_right], guesses, truth)
        )
        scores |= self._by_class(*counts, averaged=np.union1d(truth, guesses))
        if classes <= MOST_CLASSES_IN_A_MATRIX:
            pairs = np.bincount(truth * classes + guesses, minlength=classes**2)
            scores["confusion_matrix"] = pairs.reshape(classes, classes).tolist()
        scores |= {name: self._optional(name, outputs, scores) for name in self._requested}
        if self.user_metrics:
            scores |= self._own_scores(self._results(truth, guesses, outputs.probabilities), scores)
        return scores

    def predict(self, dataset: Dataset, run: Callable[[OnBatch], Any]) -> Predictions:
        logits, labels = run(self.outputs), self.labels
        guesses = [labels[index] for index in logits.argmax(axis=-1)]
        odds = softmax(logits.astype(np.float64), axis=-1)
        return Predictions(guesses, odds, labels, positive=self._positive)

    def outputs_for(self, numbers: Float[np.ndarray, "rows outputs"]) -> np.ndarray:
        return np.log(np.maximum(numbers, np.finfo(np.float64).tiny))

    def mistakes(self, outputs: Verdicts, dataset: Dataset) -> list[dict[str, Any]]:
        """The most confident."""
        truth, guesses, confidence = outputs.truth, outputs.guesses, outputs.confidences
        wrong = np.flatnonzero(truth != guesses)
        worst = np.sort(wrong[np.argsort(-confidence[wrong], kind="stable")[:_MISTAKES_SHOWN]])
        shown = displayed(dataset.select(worst), self.encoder) if len(worst) else []
        if not shown:
            return []
        labels = self.labels
        found = [
            {"label": labels[truth[i]], "prediction": labels[guesses[i]]}
            | {"confidence": float(confidence[i]), **example}
            for i, example in zip(worst, shown, strict=True)
        ]
        return sorted(found, key=lambda mistake: -mistake["confidence"])

    @property
    def _needs_probabilities(self) -> bool:
        are_asked_for = any(metric.needs_probabilities for metric in self.user_metrics.values())
        return are_asked_for or "average_precision" in self._requested

    @property
    def _ranks(self) -> Int[np.ndarray, " classes"]:
        """Each label's place, from the lowest. A starting model may have them in another order."""
        names = [str(label) for label in self.labels]
        numbered = getattr(self.encoder.target, "numbered", None) or {}
        order = self.config.data.labels or [numbered[number] for number in sorted(numbered)]
        if set(order) != set(names):
            are_numbers = not any(isinstance(meaning(name), str) for name in names)
            order = sorted(names, key=lambda name: float(meaning(name))) if are_numbers else names
        return np.array([order.index(name) for name in names])

    @property
    def _positive(self) -> int:
        if len(self.labels) != 2:
            return 1
        earlier = int(self._ranks.argmin())
        return positive_class(self.labels, earlier)

    def _optional(self, name: str, outputs: Verdicts, scores: Scores) -> float | None:
        truth, guesses, classes = outputs.truth, outputs.guesses, len(self.labels)
        if name in ("mcc", "balanced_accuracy"):
            from sklearn.metrics import balanced_accuracy_score, matthews_corrcoef

            metric = matthews_corrcoef if name == "mcc" else balanced_accuracy_score
            return float(metric(truth, guesses))
        if name == "qwk":
            return optional.qwk(self._ranks[truth], self._ranks[guesses], classes)
        scored = np.array([self._positive]) if classes == 2 else np.arange(classes)
        if name == "f1":
            positive = scores["per_class"][str(self.labels[scored[0]])]
            return positive["f1"] if classes == 2 else scores["macro_f1"]
        present = truth[:, None] == scored
        return optional.average_precision(present, outputs.probabilities[:, scored])

    def _own_scores(self, results: own.Results, scores: Scores) -> Scores:
        if not np.isfinite(scores["loss"]):  # The model has diverged; the metrics are not at fault.
            return dict.fromkeys(self.user_metrics)
        return own.own_scores(self.user_metrics, results)

    def _results(self, truth: np.ndarray, guesses: np.ndarray, odds: np.ndarray) -> own.Results:
        labels = np.asarray(self.labels)
        return own.Results(labels[truth], labels[guesses], odds)

    def _made_up(self, dataset: Dataset) -> own.Results:
        truth = np.asarray(dataset.column("targets"))
        guesses, width = own.made_up_from(truth), len(self.labels) * self._needs_probabilities
        odds = 0.7 * (guesses[:, None] == np.arange(width)) + 0.3 / len(self.labels)
        return self._results(truth, guesses, odds)

    def _by_class(
        self, right: np.ndarray, guessed: np.ndarray, present: np.ndarray, *, averaged: np.ndarray
    ) -> Scores:
        """Each class's figures from its counts, and the mean F1 of the `averaged` ones."""
        precision, recall = right / np.maximum(guessed, 1), right / np.maximum(present, 1)
        f1 = 2 * right / np.maximum(guessed + present, 1)
        figures = {"precision": precision, "recall": recall, "f1": f1, "examples": present}
        per_class = {
            str(label): {name: values[index].item() for name, values in figures.items()}
            for index, label in enumerate(self.labels)
        }
        return {"macro_f1": float(f1[averaged].mean()), "per_class": per_class}


class MultiLabelClassification(Classification):
    """Each label is its own yes or no. Accuracy counts the examples with every label right."""

    shows_mistakes = False
    metrics: ClassVar = Classification.metrics | {"roc_auc": HIGH}
    on_request: ClassVar = {"f1": HIGH, "average_precision": HIGH}

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        assert batch.targets is not None
        logits, smoothing = self.outputs(model, batch), self.config.training.label_smoothing
        smoothed = self.targets(batch) * (1 - smoothing) + smoothing / 2
        losses = optax.sigmoid_binary_cross_entropy(logits, smoothed).mean(axis=-1)
        right = ((logits > 0) == (batch.targets > 0.5)).all(axis=-1)
        loss = average(losses, batch.weights)
        return loss.total, {"loss": loss, "accuracy": average(right, batch.weights)}

    def collect(self, outputs: Outputs, dataset: Dataset) -> Any:
        counts = _FlagCounts(len(self.labels), len(dataset))
        if self.user_metrics or self._needs_probabilities:
            counts.logits = np.zeros((len(dataset), len(self.labels)))
        for logits, places in _in_slices(outputs):
            truth = dataset.select(places).column("targets")
            with np.errstate(all="ignore"):
                counts.add(logits, np.asarray(truth) > 0.5)
            if counts.logits is not None:
                counts.logits[places] = logits
        return counts

    def score(self, outputs: Any, dataset: Dataset) -> Scores:
        counts = outputs.right, outputs.guessed, outputs.present
        scores = {
            "loss": float(outputs.loss / len(dataset) / len(self.labels)),
            "accuracy": outputs.all_right / len(dataset),
            "roc_auc": outputs.roc_auc(),
        } | self._by_class(*counts, averaged=np.arange(len(self.labels)))
        if "f1" in self._requested:
            scores["f1"] = scores["macro_f1"]
        if (logits := outputs.logits) is None:
            return scores
        truth, odds = np.asarray(dataset.column("targets")) > 0.5, expit(logits)
        if "average_precision" in self._requested:
            scores["average_precision"] = optional.average_precision(truth, odds)
        if self.user_metrics:
            scores |= self._own_scores(self._results(truth, logits > 0, odds), scores)
        return scores

    def predict(self, dataset: Dataset, run: Callable[[OnBatch], Any]) -> Predictions:
        logits = run(self.outputs)
        return Predictions(self._listed(logits > 0), expit(logits.astype(np.float64)), self.labels)

    def outputs_for(self, numbers: Float[np.ndarray, "rows outputs"]) -> np.ndarray:
        return super().outputs_for(numbers) - super().outputs_for(1 - numbers)

    def _listed(self, flags: Bool[np.ndarray, "rows labels"]) -> list[list[Any]]:
        labels = self.labels
        return [[labels[index] for index in np.flatnonzero(row)] for row in flags]

    def _results(self, truth: np.ndarray, guesses: np.ndarray, odds: np.ndarray) -> own.Results:
        return own.Results(self._listed(truth), self._listed(guesses), odds)

    def _made_up(self, dataset: Dataset) -> own.Results:
        truth = np.asarray(dataset.column("targets")) > 0.5
        guesses = own.made_up_from(truth)
        return self._results(truth, guesses, 0.2 + 0.6 * guesses)


class Features(Classification):
    """A pretrained backbone's vectors alone, as a classifier's head would be given them.

    No config names this task, as it has nothing to train.
    """

    predicts_features = True

    @classmethod
    def target_as_is(cls, *arguments: Any, **options: Any) -> None:
        return None

    def predict(self, dataset: Dataset, run: Callable[[OnBatch], Any]) -> Predictions:
        vectors = run(self.features)
        return Predictions(vectors, features=vectors)


class _FlagCounts:
    """Running totals for each label. ROC AUC is exact while the logits are few enough to keep;
    beyond that it comes from a histogram of them."""

    def __init__(self, labels: int, rows: int) -> None:
        self.loss, self.all_right = 0.0, 0
        self.right, self.guessed, self.present = np.zeros((3, labels), np.int64)
        self.logits: Float[np.ndarray, "rows labels"] | None = None
        """In the rows' order, if a metric needs them all."""
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []
        is_large = labels * rows > _MOST_LOGITS_KEPT
        self._histograms = np.zeros((2, labels, _BINS), np.int32) if is_large else None

    def add(self, logits: np.ndarray, present: np.ndarray) -> None:
        guesses = logits > 0
        self.loss += (np.logaddexp(0, logits, dtype=np.float64) - logits * present).sum()
        self.all_right += int((present == guesses).all(axis=1).sum())
        self.right += (guesses & present).sum(axis=0)
        self.guessed += guesses.sum(axis=0)
        self.present += present.sum(axis=0)
        if self._histograms is None:
            self._kept.append((present, logits))
            return
        # The bins are finest near zero, and reach logits of 27.
        places = (np.arcsinh(np.nan_to_num(logits)) / 8 + 0.5) * _BINS
        bins = np.clip(places, 0, _BINS - 1).astype(np.intp)
        np.add.at(self._histograms, (present.astype(np.intp), np.arange(logits.shape[1]), bins), 1)

    def roc_auc(self) -> float | None:
        if self._histograms is None:
            return _roc_auc(*map(np.concatenate, zip(*self._kept, strict=True)))
        areas = [
            positives @ (np.cumsum(negatives) - negatives / 2) / positives.sum() / negatives.sum()
            for negatives, positives in zip(*self._histograms, strict=True)
            if negatives.any() and positives.any()
        ]
        return float(np.mean(areas)) if areas and np.isfinite(self.loss) else None


def _in_slices(outputs: Outputs) -> Outputs:
    """Without filler, and about a million logits at a time."""
    for batch, indices in outputs:
        logits, places = batch.reshape(indices.size, -1), indices.reshape(-1)
        real, rows = np.flatnonzero(places >= 0), max(2**20 // logits.shape[1], 1)
        for chosen in (real[first : first + rows] for first in range(0, len(real), rows)):
            yield logits[chosen], places[chosen]


def _roc_auc(present: np.ndarray, scores: np.ndarray) -> float | None:
    """The mean over the columns that have both a positive and a negative."""
    from sklearn.metrics import roc_auc_score

    both = np.flatnonzero(present.any(axis=0) & ~present.all(axis=0))
    if not (len(both) and np.isfinite(scores).all()):
        return None
    return float(np.mean([roc_auc_score(present[:, i], scores[:, i]) for i in both]))


def _lacks_order(config: Config, target: TargetEncoder | None) -> bool:
    """Whether the labels are merely sorted, and hold no rising numbers. Two labels need none."""
    if config.data.labels or getattr(target, "numbered", None):
        return False
    names = [str(label) for label in getattr(target, "labels", ())]
    numbers = [float(found[0]) for found in map(_NUMBER.search, names) if found]
    do_rise = len(numbers) == len(names) and numbers == sorted(numbers)
    return len(names) > 2 and not do_rise and names == list_labels(names)
