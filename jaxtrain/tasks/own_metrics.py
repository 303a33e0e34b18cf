"""The user's own metrics: functions of a whole split, in the user's own labels and units."""

import inspect
import logging
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxtrain.config.schema import Config
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.report import SplitReport
from jaxtrain.errors import UserError, quoted
from jaxtrain.tasks.metrics import FAILED, Metric, Scores
from jaxtrain.tasks.optional_metrics import OPTIONAL

logger = logging.getLogger(__name__)

_RIGHT_FORM = '`metrics={"mine": lambda targets, predictions: ...}`'
_TAKEN = {
    *("step", "epoch", "split", "weight", "examples", "learning_rate", "seconds", FAILED),
    *("examples_per_second", "tokens_per_second", "flops_utilisation"),
    *("roc_auc", "per_class", "confusion_matrix", *OPTIONAL, *SplitReport.model_fields),
}
_NAMES_SCORES = re.compile(r"(y_)?(pred_)?(score|prob|proba|logit|decision)s?")


class Results(NamedTuple):
    """A split's rows, in the forms that `run.predict` returns."""

    targets: Any
    predictions: Any
    probabilities: Float[np.ndarray, "rows labels"] | None = None


class OwnMetric:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function, self._has_warned = name, function, False
        try:
            names = list(inspect.signature(function).parameters)
        except ValueError:  # It is written in C.
            names = []
        self.needs_probabilities = "probabilities" in names
        self._needs_predictions = names[1:2] != ["probabilities"]
        # Older scikit-learn calls log_loss's probabilities y_pred.
        self.expects_scores = getattr(function, "__name__", "") == "log_loss" or any(
            map(_NAMES_SCORES.fullmatch, names[1:2])
        )

    def __call__(self, results: Results) -> float:
        # Each gets a copy, as it may sort or change what it is given.
        targets, predictions, probabilities = deepcopy(results)
        arguments = (targets, predictions) if self._needs_predictions else (targets,)
        named = {"probabilities": probabilities} if self.needs_probabilities else {}
        try:
            value = self._function(*arguments, **named)
        except Exception as error:
            cause = quoted(error).rstrip(".")
            raise UserError(f"metrics=: {self._name!r} raised {cause}.") from error
        try:
            is_number = not isinstance(value, str | bytes) and np.ndim(value) == 0
            return float(value if is_number else None)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            shape = getattr(value, "shape", None)
            found = f"an array of shape {tuple(shape)}" if shape else repr(value)[:60]
            raise UserError(f"metrics=: {self._name!r} returned {found}, not one number.") from None

    def or_warn(self, results: Results) -> float | None:
        """A fault in a metric must not cost the steps since the last checkpoint."""
        try:
            return self(results)
        except UserError as error:
            if not self._has_warned:
                logger.warning("%s It is null wherever it fails, and the rest goes on.", error)
            self._has_warned = True
            return None


def own_metrics(given: Any, built_in: Collection[str], has_classes: bool) -> dict[str, OwnMetric]:
    """Refuses what is not a function under a name of its own."""
    if not isinstance(given, Mapping):
        raise UserError(
            f"metrics= is a {type(given).__name__}. Give functions by name: {_RIGHT_FORM}. "
            "Built-in metrics are named in training.metrics."
        )
    found = {}
    for name, function in given.items():
        if not (isinstance(name, str) and name):
            raise UserError(f"metrics=: {name!r} is not a name. Write {_RIGHT_FORM}.")
        if name in _TAKEN or name in built_in:
            raise UserError(f"metrics=: the name {name!r} is taken. Use another, as my_{name}.")
        if not callable(function) or inspect.isclass(function):
            raise UserError(f"metrics=: {name!r} is not a function. Write {_RIGHT_FORM}.")
        found[name] = OwnMetric(name, function)
        if found[name].needs_probabilities and not has_classes:
            raise UserError(
                f"metrics=: {name!r} asks for probabilities, and only classification has those. "
                f"Write {_RIGHT_FORM}."
            )
        if found[name].expects_scores and has_classes:
            raise UserError(
                f"metrics=: {name!r} takes scores, and would be given labels. Name the argument "
                "`probabilities`, as in `lambda targets, probabilities: "
                "roc_auc_score(targets, probabilities[:, 1])`."
            )
    return found


def directions(config: Config, names: Collection[str]) -> dict[str, Metric]:
    """Only the monitored one's is ever read."""
    training = config.training
    if training.monitor in names and training.maximize is None:
        raise UserError(
            f"training.monitor: is a higher {training.monitor!r} better? "
            "Set training.maximize to true or false."
        )
    return dict.fromkeys(names, Metric(bool(training.maximize)))


def try_out(
    metrics: Mapping[str, OwnMetric],
    splits: Mapping[str, Dataset],
    make_up: Callable[[Dataset], Results],
) -> None:
    """Runs before training, on the first split to be scored, to find a mistake in seconds."""
    scored = [splits[name] for name in ("validation", "test") if name in splits]
    if not (metrics and scored):
        return
    made_up = make_up(scored[0])
    for metric in metrics.values():
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                metric(made_up)
        except UserError as error:
            error.args = (
                f"{error} That was a trial before training, with made-up predictions. It must take "
                "a split's targets and predictions, as `run.predict` gives them, and return a "
                "number. For a classifier's probabilities, name an argument `probabilities`.",
            )
            raise


def made_up_from(truth: np.ndarray) -> np.ndarray:
    """Predictions that are right in half the rows, as a metric may divide by either count."""
    guesses = truth.copy()
    guesses[::2] = np.random.RandomState(0).permutation(truth[::2])
    return guesses


def own_scores(metrics: Mapping[str, OwnMetric], results: Results) -> Scores:
    scores: Scores = {name: metric.or_warn(results) for name, metric in metrics.items()}
    failed = [name for name, value in scores.items() if value is None]
    return scores | ({FAILED: failed} if failed else {})
