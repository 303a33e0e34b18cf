"""The parts of a report that show which classes and examples a model gets wrong."""

import heapq
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxtrain.reporting.markup import Html, table, tag
from jaxtrain.reporting.metrics_file import is_number
from jaxtrain.reporting.wording import number, shortened

MOST_CLASSES = 20
MOST_MISTAKES = 24

Matrix = Sequence[Sequence[int]]


def confusion(results: Mapping[str, Any], labels: Sequence[Any] | None) -> Html | None:
    """The confusion matrix, or its largest errors where it is too big to read."""
    matrix = results.get("confusion_matrix")
    if not matrix:
        return None
    choices = (labels or [], list(results.get("per_class") or {}), range(len(matrix)))
    names = [str(name) for name in next(c for c in choices if len(c) == len(matrix))]
    if len(matrix) > MOST_CLASSES:
        return _titled("Most frequent confusions", _worst_pairs(matrix, names))
    return _titled("Confusion matrix", _grid(matrix, names), "rows are true, columns predicted")


def _grid(matrix: Matrix, names: list[str]) -> Html:
    upright = max(map(len, names)) > (9 if len(names) <= 4 else 3)
    columns = (tag("th", tag("span", shortened(name, 16)), title=name) for name in names)
    rows = [tag("tr", tag("th"), *columns, class_="upright" if upright else None)]
    for true, (name, counts) in enumerate(zip(names, matrix, strict=True)):
        cells = (_cell(n, sum(counts), true == predicted) for predicted, n in enumerate(counts))
        rows.append(tag("tr", tag("th", shortened(name, 16), title=name), *cells))
    style = "matrix few" if len(names) <= 4 else "matrix"
    return tag("div", tag("table", *rows, class_=style), class_="scroll")


def _cell(count: int, row_total: int, correct: bool) -> Html:
    if not count:
        return tag("td", "·", class_="none")
    # Errors are usually a small share of their row, and the root keeps them visible.
    strength = (count / row_total) ** 0.5
    colour = f"rgba({'47,111,222' if correct else '232,113,10'},{strength:.2f})"
    text = ";color:#fff" if strength > 0.7 else ""
    return tag("td", f"{count:,.0f}", style=f"background:{colour}{text}")


def _worst_pairs(matrix: Matrix, names: list[str]) -> Html:
    errors = (
        (count, true, predicted)
        for true, row in enumerate(matrix)
        for predicted, count in enumerate(row)
        if count and true != predicted
    )
    worst = heapq.nlargest(MOST_CLASSES, errors, key=lambda error: error[0])
    rows = [(shortened(names[t], 30), shortened(names[p], 30), number(n)) for n, t, p in worst]
    return table(("True", "Predicted", "Examples"), rows, "figures") if rows else tag("p", "None.")


def per_class(results: Mapping[str, Any]) -> Html | None:
    classes = list((results.get("per_class") or {}).items())
    if not classes:
        return None
    note = None
    if len(classes) > MOST_CLASSES:
        note = f"the weakest of {len(classes):,}"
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
    header = ("Class", "Precision", "Recall", "F1", "Examples")
    return _titled("By class", table(header, rows, "figures"), note)


def _share(value: Any) -> str:
    return f"{value:.3f}" if is_number(value) else "n/a"


def mistakes(examples: Sequence[Mapping[str, Any]]) -> Html | None:
    if not examples:
        return None
    style = "mistakes texts" if any(example.get("text") for example in examples) else "mistakes"
    return tag("div", *map(_mistake, examples[:MOST_MISTAKES]), class_=style)


def _mistake(example: Mapping[str, Any]) -> Html:
    image, text, confidence = (example.get(key) for key in ("image", "text", "confidence"))
    is_base64 = isinstance(image, str) and re.fullmatch(r"[A-Za-z0-9+/=\s]+", image)
    sureness = f" {confidence:.0%}" if is_number(confidence) else ""
    verdict = (
        tag("span", "true ", tag("b", shortened(example.get("label"), 40))),
        tag("span", "said ", tag("b", shortened(example.get("prediction"), 40)), sureness),
    )
    return tag(
        "div",
        tag("img", src=f"data:image/png;base64,{image}", alt="The example") if is_base64 else None,
        tag("div", *verdict, class_="verdict"),
        tag("p", shortened(text, 400), dir="auto") if text else None,
    )


def _titled(title: str, content: Html, note: str | None = None) -> Html:
    caption = tag("figcaption", tag("b", title), tag("span", note, class_="key") if note else None)
    return tag("figure", caption, content)
