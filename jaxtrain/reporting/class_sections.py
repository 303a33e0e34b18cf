"""What a report says of the classes and examples that a model gets wrong."""

import heapq
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxtrain.reporting.metrics_file import Record, is_number
from jaxtrain.reporting.wording import number, shortened

MOST_CLASSES = 20
MOST_MISTAKES = 24

Table = list[Sequence[str]]


def names(results: Record, labels: Sequence[Any] | None) -> list[str]:
    """Of the confusion matrix's rows."""
    size = len(results["confusion_matrix"])
    choices = (labels or [], list(results.get("per_class") or {}), range(size))
    return [str(name) for name in next(choice for choice in choices if len(choice) == size)]


def worst_pairs(matrix: Sequence[Sequence[int]], names: Sequence[str]) -> Table:
    """A header and the largest errors, for a matrix that is too big to read."""
    errors = (
        (count, true, predicted)
        for true, row in enumerate(matrix)
        for predicted, count in enumerate(row)
        if count and true != predicted
    )
    worst = heapq.nlargest(MOST_CLASSES, errors, key=lambda error: error[0])
    rows = [(shortened(names[t], 30), shortened(names[p], 30), number(n)) for n, t, p in worst]
    return [("True", "Predicted", "Examples"), *rows]


def per_class(figures_by_class: Mapping[str, Record]) -> Table:
    """A header and a row per class, or for the weakest where there are many."""
    classes = list(figures_by_class.items())
    if len(classes) > MOST_CLASSES:
        present = [item for item in classes if item[1].get("examples") != 0]
        classes = sorted(present, key=lambda item: item[1].get("f1") or 0)[:MOST_CLASSES]
    rows = [
        [
            shortened(name, 30),
            *(_share(figures.get(key)) for key in ("precision", "recall", "f1")),
            number(figures.get("examples")),
        ]
        for name, figures in classes
    ]
    return [("Class", "Precision", "Recall", "F1", "Examples"), *rows]


def _share(value: Any) -> str:
    return f"{value:.3f}" if is_number(value) else "n/a"


def is_base64(image: Any) -> bool:
    return isinstance(image, str) and bool(re.fullmatch(r"[A-Za-z0-9+/=\s]+", image))


def ending(place: Any) -> str:
    """A path's last folder and its file, which are what tell one example from the next."""
    return "/".join(str(place).split("/")[-2:])
