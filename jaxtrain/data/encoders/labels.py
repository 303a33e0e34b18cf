"""The user's labels: listing them, and recognising them in another split or format."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.sources.cells import as_text, parse_literal
from jaxtrain.data.splits import read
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


def distinct(rows: Chunk, column: str) -> tuple[list[str], np.ndarray]:
    """The different cells of a column, as text, and which of them each row holds."""
    numeric = rows.source.columns[column] == "number"
    if numeric and rows.source.layout == "arrays":
        if (stored := rows.arrays(column)).dtype.kind in "iu":  # A float would round a long id.
            numbers, which = np.unique(stored, return_inverse=True)
            return [*map(str, numbers)], which
        numbers, which = np.unique(rows.numbers(column), return_inverse=True)
        texts = ["" if np.isnan(n) else np.format_float_positional(n, trim="-") for n in numbers]
        return texts, which
    index: dict[str, int] = {}
    which = np.array([index.setdefault(text, len(index)) for text in rows.texts(column)])
    texts = [tidy(text) for text in index]
    if numeric and any("," in text for text in texts):
        # Only the source knows whether its commas are decimal marks.
        with suppress(UserError):  # a word among them makes them all text
            numbers = rows.numbers(column)[np.unique(which, return_index=True)[1]]
            texts = [str(n) if "," in t else t for t, n in zip(texts, numbers, strict=True)]
    return texts, which


def lists(
    rows: Chunk, column: str, literals: bool = False, separator: str | None = None
) -> list[list[str]]:
    """A column of lists as texts. A text is a list of its words, unless it spells a list."""

    def items(cell: Any) -> list[str]:
        if not isinstance(cell, list | tuple | np.ndarray):
            text = as_text(cell)
            if not literals or not isinstance(cell := parse_literal(text), list):
                return [*filter(None, map(str.strip, text.split(separator)))]
        return ["" if item is None else str(item) for item in cell]

    is_listed = rows.source.columns[column] in ("list", "array")
    return [items(cell) for cell in (rows.values if is_listed else rows.texts)(column)]


def holds_lists(source: Source, column: str) -> bool:
    """As lists, or as texts that spell them."""
    if source.columns[column] != "text":
        return source.columns[column] == "list"
    texts = [text for text in next(read(source, [column], 200)).texts(column) if text.strip()]
    return bool(texts) and all(isinstance(parse_literal(text), list) for text in texts)


def list_labels(texts: Iterable[str]) -> list[Label]:
    """Sorted: numbers if all are numbers, and else the texts."""
    texts = set(texts)
    meanings = [meaning(text) for text in texts]
    # 1.1 and 1.10 side by side are codes, not numbers.
    fractions = Counter(value for value in meanings if isinstance(value, float))
    if {type(value) for value in meanings} <= {int, float} and set(fractions.values()) <= {1}:
        return sorted(set(meanings), key=float)
    return list(sorted(texts, key=_natural))  # noqa: C413


def in_order_of(labels: list[Label], stored: Sequence[str]) -> list[Label] | None:
    """The labels in the order of a checkpoint's, if they are those, or are their ids."""
    for spelling in (str, lambda label: re.sub(r"[\s_-]+", "_", str(label).casefold())):
        ours = {spelling(label): label for label in labels}
        if len(ours) == len(labels) and sorted(ours) == sorted(map(spelling, stored)):
            return [ours[spelling(name)] for name in stored]
    is_named = not any(isinstance(meaning(name), int | float) for name in stored)
    return labels if is_named and labels == list(range(len(stored))) else None


def _natural(text: str) -> tuple[list[tuple[int, str]], str]:
    """Sorts `class2` before `class10`."""
    parts = re.split(r"([0-9]+)", text.casefold())
    numbers = [part.lstrip("0") if place % 2 else part for place, part in enumerate(parts)]
    return [(len(part) * (place % 2), part) for place, part in enumerate(numbers)], text


class LabelIds:
    """Finds a label's id by its spelling, or else by its meaning."""

    def __init__(
        self,
        labels: Sequence[Label],
        numbered: Mapping[int, str] | None = None,
        aliases: Mapping[str, int] = {},
    ) -> None:
        self._by_text = {str(label): index for index, label in enumerate(labels)}
        self._by_meaning = {meaning(text): index for text, index in self._by_text.items()}
        self._by_meaning |= {n: self._by_text[name] for n, name in (numbered or {}).items()}
        self._by_text |= aliases

    def find(self, texts: Iterable[str]) -> np.ndarray:
        """Each text's id, or -1."""
        ids = [
            self._by_text[text]
            if text in self._by_text
            else self._by_meaning.get(meaning(text), -1)
            for text in texts
        ]
        return np.array(ids, np.int32)
