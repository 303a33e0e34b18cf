"""The user's labels: listing them, and knowing one again in another split or format."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from jaxtrain.data.splits import Rows
from jaxtrain.errors import UserError

# bool comes first, or pydantic would save True as 1.
Label = bool | int | float | str

_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_TRUTH = {"true": True, "false": False}


def meaning(text: str) -> Label:
    """What `1`, `1.0` and `True` have in common. A code such as `007` stays text."""
    if not (match := _NUMBER.fullmatch(text)):
        return _TRUTH.get(text.lower(), text)
    if (match[2] or "").strip(".0"):
        return float(text)
    return int(text.partition(".")[0])


def tidy(text: str) -> str:
    """Without stray space, and with accents in one form: macOS names folders in another."""
    return unicodedata.normalize("NFC", text.strip())


def distinct(rows: Rows, column: str) -> tuple[list[str], np.ndarray]:
    """The different cells of a column, as text, and which of them each row holds."""
    numeric = rows.source.columns[column] == "number"
    if numeric and rows.source.layout == "arrays":
        numbers, which = np.unique(rows.numbers(column), return_inverse=True)
        return [
            "" if np.isnan(n) else np.format_float_positional(n, trim="-") for n in numbers
        ], which
    index: dict[str, int] = {}
    which = np.array([index.setdefault(text, len(index)) for text in rows.texts(column)])
    texts = [tidy(text) for text in index]
    if numeric and any("," in text for text in texts):
        # Only the source knows whether its commas are decimal marks.
        with suppress(UserError):  # a word among them makes them all text
            numbers = rows.numbers(column)[np.unique(which, return_index=True)[1]]
            texts = [str(n) if "," in t else t for t, n in zip(texts, numbers, strict=True)]
    return texts, which


def list_labels(texts: Iterable[str], order: Sequence[str] | None = None) -> list[Label]:
    """Numbers if all are numbers, else the texts; sorted, or in `order` if it holds the same."""
    texts = set(texts)
    meanings = [meaning(text) for text in texts]
    # 1.1 and 1.10 side by side are codes, not numbers.
    fractions = Counter(value for value in meanings if isinstance(value, float))
    labels: list[Label]
    if {type(value) for value in meanings} <= {int, float} and set(fractions.values()) <= {1}:
        labels = sorted(set(meanings), key=float)
    else:
        labels = list(sorted(texts, key=_natural))  # noqa: C413
    if order and sorted(order) == sorted(map(str, labels)):
        places = {name: place for place, name in enumerate(order)}
        labels.sort(key=lambda label: places[str(label)])
    return labels


def _natural(text: str) -> tuple[list[tuple[int, str]], str]:
    """Sorts `class2` before `class10`."""
    parts = re.split(r"([0-9]+)", text.casefold())
    numbers = [part.lstrip("0") if place % 2 else part for place, part in enumerate(parts)]
    return [(len(part) * (place % 2), part) for place, part in enumerate(numbers)], text


class LabelIds:
    """Finds a label's id by its spelling, or else by its meaning."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._by_text = {str(label): index for index, label in enumerate(labels)}
        self._by_meaning = {meaning(text): index for text, index in self._by_text.items()}

    def find(self, texts: Iterable[str]) -> np.ndarray:
        """Each text's id, or -1."""
        ids = [
            self._by_text[text]
            if text in self._by_text
            else self._by_meaning.get(meaning(text), -1)
            for text in texts
        ]
        return np.array(ids, np.int32)
