"""Metrics that a run has only if its config names them. scikit-learn is imported when one is."""

from collections.abc import Collection

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrain.config.schema import Config
from jaxtrain.errors import UserError, did_you_mean

MOST_GRADES = 1000
"""Kappa needs a matrix of grades by grades."""
OPTIONAL = {
    "f1": "classification, named tags or question_answering",
    "qwk": "classification with one label a row, or regression",
    "mcc": "classification with one label a row",
    "balanced_accuracy": "classification with one label a row",
    "average_precision": "classification",
    "rmsle": "regression",
}
"""Each, with the tasks that have it."""


def key_of(config: Config, name: str) -> str:
    return "training.monitor" if name == config.training.monitor else "training.metrics"


def check_names(config: Config, available: Collection[str]) -> None:
    for name in (name for name in config.named_metrics if name not in available):
        hint = did_you_mean(name.removeprefix("val_"), available)
        if name in OPTIONAL:
            hint = f"It is for {OPTIONAL[name]}. Choose from: {', '.join(available)}."
        raise UserError(f"{key_of(config, name)}: this task has no metric {name!r}. {hint}")


def qwk(truth: Int[np.ndarray, " rows"], guesses: Int[np.ndarray, " rows"], grades: int) -> float:
    """Of grades counted from 0. One that these rows lack still keeps its neighbours apart."""
    from sklearn.metrics import cohen_kappa_score

    return float(cohen_kappa_score(truth, guesses, labels=np.arange(grades), weights="quadratic"))


def rounded_qwk(
    truth: Float[np.ndarray, "rows targets"], guesses: Float[np.ndarray, "rows targets"]
) -> float | None:
    """Each guess is rounded to a whole number within the targets' range."""
    if not are_grades(truth):
        return None
    low, spans = truth.min(axis=0), np.ptp(truth, axis=0).astype(int)
    ranks = (truth - low).astype(int).T, np.clip(np.rint(guesses) - low, 0, spans).astype(int).T
    return float(np.mean([qwk(*each) for each in zip(*ranks, spans + 1, strict=True)]))


def are_grades(values: Float[np.ndarray, "rows targets"]) -> bool:
    return bool((values == np.rint(values)).all() and np.ptp(values, axis=0).max() < MOST_GRADES)


def average_precision(
    present: Bool[np.ndarray, "rows labels"], probabilities: Float[np.ndarray, "rows labels"]
) -> float | None:
    """The mean over the labels that some row has."""
    from sklearn.metrics import average_precision_score

    found = np.flatnonzero(present.any(axis=0))
    if not (len(found) and np.isfinite(probabilities).all()):
        return None
    each = [average_precision_score(present[:, i], probabilities[:, i]) for i in found]
    return float(np.mean(each))


def rmsle(
    truth: Float[np.ndarray, "rows targets"],
    guesses: Float[np.ndarray, "rows targets"],
    lowest: float,
) -> float | None:
    """A guess may have no logarithm, so none counts as below both `lowest` and every target."""
    from sklearn.metrics import root_mean_squared_log_error

    if truth.min() <= -1:
        return None
    return float(root_mean_squared_log_error(truth, np.maximum(guesses, min(truth.min(), lowest))))
