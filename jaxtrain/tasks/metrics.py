"""Metrics over a whole data set. One that is undefined for the data is None.

They are counts and ranks in NumPy, because importing scikit-learn takes longer than a small run's
evaluations. The tests hold each to scikit-learn's value.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def class_metrics(
    labels: Sequence[Any],
    counts: Iterable[np.ndarray],
    count_unseen: bool = False,
) -> dict[str, Any]:
    """Macro F1 and each class's figures, from how often it was right, guessed and present."""
    right, guessed, actual = counts
    precision, recall = right / np.maximum(guessed, 1), right / np.maximum(actual, 1)
    f1 = 2 * right / np.maximum(guessed + actual, 1)
    per_class = {
        str(label): {"precision": float(p), "recall": float(r), "f1": float(f), "examples": int(n)}
        for label, p, r, f, n in zip(labels, precision, recall, f1, actual, strict=True)
    }
    counted = (guessed + actual > 0) | count_unseen
    return {"macro_f1": float(f1[counted].mean()), "per_class": per_class}


def confusion_matrix(truth: np.ndarray, guesses: np.ndarray, classes: int) -> list[list[int]]:
    """Rows are true classes, columns predicted ones."""
    counts = np.bincount(truth * classes + guesses, minlength=classes**2)
    return counts.reshape(classes, classes).tolist()


def roc_auc(present: np.ndarray, scores: np.ndarray) -> float | None:
    """The chance that a positive outranks a negative, averaged over the columns that have both."""
    areas = []
    for positive, column in zip(present.T.astype(bool), scores.T, strict=True):
        count, others = int(positive.sum()), int((~positive).sum())
        if count and others:
            areas.append(
                (_ranks(column)[positive].sum() - count * (count + 1) / 2) / (count * others)
            )
    return float(np.mean(areas)) if areas else None


def r2(truth: np.ndarray, guesses: np.ndarray) -> float | None:
    varying = np.ptp(truth, axis=0) > 0
    if not varying.any():
        return None
    errors = np.square(truth - guesses).mean(axis=0)
    return float(np.mean(1 - errors[varying] / truth.var(axis=0)[varying]))


def spearman(truth: np.ndarray, guesses: np.ndarray) -> float | None:
    correlations = [
        np.corrcoef(_ranks(a), _ranks(b))[0, 1]
        for a, b in zip(truth.T, guesses.T, strict=True)
        if np.ptp(a) > 0 and np.ptp(b) > 0
    ]
    return float(np.mean(correlations)) if correlations else None


def _ranks(values: np.ndarray) -> np.ndarray:
    """Counted from 1; ties share their mean rank."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[group]
