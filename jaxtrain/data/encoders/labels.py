"""The user's labels, and the targets made of them: one a row, several, or one for each word."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import compress
from typing import Any, Literal

import numpy as np
from pydantic import Field

from jaxtrain.data.dataset import IGNORE, ROW, Ragged
from jaxtrain.data.encoders.base import Columns, Tally, TargetEncoder, cells
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.sources.cells import as_text, is_missing, parse_literal
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

# bool comes first, or pydantic would save True as 1.
Label = bool | int | float | str

_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_TRUTH = {"true": True, "false": False}
_FLAGS = {0: 0.0, 1: 1.0, "no": 0.0, "yes": 1.0}

UNSCORED_TAG = "-100"
"""As in transformers, where it marks a word that is read but has no target."""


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


class LabelledTarget(TargetEncoder):
    labels: list[Label]
    numbered: dict[int, str] | None = None
    """The label that each number stands for, if the data has numbers in place of names."""
    matched: list[str] | None = None
    """The starting model's own labels, if these labels are respellings of them, or their ids."""
    literals: bool = False
    """Whether a cell of text may spell a list, as `['a', 'b']` does."""
    separator: str | None = None
    aliases: dict[str, int] = Field(default_factory=dict, exclude=True)
    """The id for each of one file's own spellings, when a model is scored as it is."""

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @cached_property
    def ids(self) -> LabelIds:
        return LabelIds(self.labels, self.numbered, self.aliases)

    def lists(self, rows: Chunk, column: str) -> list[list[str]]:
        return lists(rows, column, self.literals, self.separator)

    def lacks_value(self, text: str, among_numbers: bool) -> bool:
        return False

    def warnings(self) -> Iterator[str]:
        spellings: dict[str, list[str]] = {}
        for label in map(str, self.labels):
            spellings.setdefault(label.casefold(), []).append(repr(label))
        if alike := [" and ".join(each) for each in spellings.values() if len(each) > 1]:
            yield (
                f"The labels {'; '.join(alike[:3])} differ only in case, and are separate classes. "
                "If they are one, spell them alike."
            )

    def unknown(self, label: str, place: str) -> UserError:
        if not label:
            return empty_label(place)
        known = ", ".join(map(str, self.labels[:10])) + (", ..." if self.outputs > 10 else "")
        return UserError(
            f"{place}: the label {label!r} is not in the training data, which has {known}. "
            "Correct it, or add rows with it to data.train."
        )

    def ids_of_lists(
        self, rows: Chunk, column: str, unscored: str | None = None
    ) -> list[np.ndarray]:
        """`unscored` gives `IGNORE`, unless it is one of the labels."""
        found = []
        for index, labels in enumerate(self.lists(rows, column)):
            ids = self.ids.find(labels)
            if (is_unknown := ids < 0).any():
                if odd := [label for label in compress(labels, is_unknown) if label != unscored]:
                    raise self.unknown(odd[0], rows.locate(index))
                ids = np.where(is_unknown, IGNORE, ids)
            found.append(ids)
        return found


class ClassTarget(LabelledTarget):
    kind: Literal["class"] = "class"
    may_be_quantity: bool = False

    def describe(self) -> str:
        return f"label ({self.outputs:,} classes)"

    def lacks_value(self, text: str, among_numbers: bool) -> bool:
        return is_blank_label(text, among_numbers) and self.ids.find([text.strip()])[0] < 0

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if found := likely_separator(self.labels):
            yield (
                f"The label {found[1]!r} looks like several in one cell, but is read as one class. "
                f"If it is several, set data.label_separator: {found[0]!r}."
            )
        if self.may_be_quantity:
            yield (
                f"{self.columns[0]!r} is read as {self.outputs} classes, but its numbers look "
                "like a quantity. If it is one, set task: regression."
            )
        for label in {"NA", "N/A", "NaN", "nan", "null", "NULL", "?", "."} & set(self.labels):
            yield f"The label {label!r} is read as a class. If it means none, empty those cells."

    def encode(self, rows: Chunk, columns: list[str]) -> np.ndarray:
        if holds_vectors(rows, columns[0], self.literals):
            flags = flags_in(rows, columns, self.outputs)
            if (wrong := flags.sum(axis=1) != 1).any():
                raise UserError(
                    f"{rows.locate(wrong.argmax())}: the target is not one-hot, as those of "
                    "the training data are. Give each row exactly one 1."
                )
            return flags.argmax(axis=1).astype(np.int32)
        texts, which = labels_in(rows, columns[0])
        ids = self.ids.find(texts)[which]
        if (ids < 0).any():
            raise self.unknown(texts[which[ids.argmin()]], rows.locate(ids.argmin()))
        return ids


class MultiLabelTarget(LabelledTarget):
    kind: Literal["multi_label"] = "multi_label"
    named: bool = False
    """Whether a row lists the labels that it has, rather than a 0 or 1 for each."""

    def describe(self) -> str:
        return f"labels (any of {self.outputs:,})" if len(self.columns) == 1 else "flag"

    def encode(self, rows: Chunk, columns: list[str]) -> np.ndarray:
        if not self.named or rows.source.columns[columns[0]] == "array":
            return flags_in(rows, columns, self.outputs)
        flags = np.zeros((len(rows), self.outputs), np.float32)
        for row, ids in zip(flags, self.ids_of_lists(rows, columns[0]), strict=True):
            row[ids] = 1
        return flags


class TagTarget(LabelledTarget):
    kind: Literal["tags"] = "tags"

    def describe(self) -> str:
        return f"tags ({self.outputs:,})"

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if not isinstance(self.labels[0], str):
            yield (
                "The tags are numbers, so entities are not scored. To score them, name the tags "
                "in order, as in data.labels: [O, B-PER, I-PER]."
            )

    def encode(self, rows: Chunk, columns: list[str]) -> np.ndarray:
        """The tag of every word, end to end."""
        return np.concatenate(self.ids_of_lists(rows, columns[0], UNSCORED_TAG))

    def aligned(self, targets: np.ndarray, examples: Columns, rows: Chunk, tally: Tally) -> Ragged:
        """Each tag at its word's first token."""
        starts = examples["inputs+word_starts"]
        assert isinstance(starts, Ragged)
        origins = np.repeat(np.asarray(examples[ROW]) - rows.start, starts.lengths())
        words = np.bincount(origins[starts.values == 1], minlength=len(rows))
        check_tag_counts(rows, words.tolist(), self.lists(rows, self.find_columns(rows.source)[0]))
        by_token = np.full(len(starts.values), IGNORE, np.int32)
        by_token[starts.values == 1] = targets
        return Ragged(by_token, starts.offsets)


def check_tag_counts(rows: Chunk, words: list[int], tags: list[list[str]]) -> None:
    for index, (count, own) in enumerate(zip(words, tags, strict=True)):
        if count != len(own):
            raise UserError(
                f"{rows.locate(index)}: there are {count} words but {len(own)} tags. "
                "Give each word one tag."
            )


def is_blank_label(text: str, among_numbers: bool) -> bool:
    """Among words, `None` and `NA` may be real classes."""
    return is_missing(text) if among_numbers else not text.strip()


def likely_separator(labels: list[Label]) -> tuple[str, str] | None:
    """What seems to join several labels in a cell, and such a cell."""
    texts = {label for label in labels if isinstance(label, str)}
    for separator in "|;,+/ ":
        split = {t: {*map(str.strip, t.split(separator))} for t in sorted(texts) if separator in t}
        known = [text for text, parts in split.items() if len(parts) > 1 and parts <= texts]
        if separator in "|;" and len(split) > len(texts) / 4:  # Seldom part of one name.
            parts = [part for each in split.values() for part in each]
            known = known or (list(split) if len(set(parts)) < len(parts) / 2 else [])
        elif separator == " " and split:
            known = list(split) if _are_combined(texts) else known
        if known and (separator in "|;" or len(known) >= len(split) / 2):
            return separator, known[0]
    return None


def _are_combined(texts: set[str]) -> bool:
    """Whether a few tags make many cells, most of which add to another. One must stand alone."""
    cells = {frozenset(text.split()) for text in texts}
    added = [cell for cell in cells if any(cell - {tag} in cells for tag in cell)]
    are_few = len(frozenset().union(*cells)) <= len(cells) / 2
    return are_few and len(added) > len(cells) / 2 and min(map(len, cells)) == 1


def holds_vectors(rows: Chunk, column: str, literals: bool = False) -> bool:
    if rows.source.columns[column] == "text":
        return literals
    return rows.source.columns[column] in ("array", "list") and cells(rows, [column])[0].size > 1


def labels_in(rows: Chunk, column: str) -> tuple[list[str], np.ndarray]:
    if rows.source.columns[column] not in ("array", "list"):
        return distinct(rows, column)
    values, which = np.unique(cells(rows, [column]).reshape(-1), return_inverse=True)
    return ["" if value != value else str(value) for value in values], which


def flags_in(rows: Chunk, columns: list[str], width: int) -> np.ndarray:
    """Targets given as a 0 or 1 for each label."""
    if rows.source.columns[columns[0]] in ("array", "list"):
        flags = cells(rows, columns).astype(np.float32)
    elif len(columns) == 1 and width > 1:
        listed = lists(rows, columns[0], literals=True)
        flags = np.array(
            [[*map(_flag, row)] if len(row) == width else [np.nan] * width for row in listed],
            np.float32,
        )
    else:
        flags = np.stack([_flag_column(rows, column) for column in columns], axis=1)
    if flags.shape[1:] != (width,):
        raise UserError(
            f"{rows.source.name}: each target has the shape {list(flags.shape[1:])}, but "
            f"classification needs a 0 or 1 for each of {width} labels."
        )
    if (wrong := ~np.isin(flags, (0, 1)).all(axis=1)).any():
        raise UserError(
            f"{rows.locate(wrong.argmax())}: with several targets, each must be 0 or 1. "
            "Correct the row, or set task: regression to predict quantities."
        )
    return flags


def _flag_column(rows: Chunk, column: str) -> np.ndarray:
    texts, which = distinct(rows, column)
    return np.array([*map(_flag, texts)], np.float32)[which]


def _flag(text: str) -> float:
    return _FLAGS.get(meaning(text.lower().removesuffix(".")), np.nan)


def empty_label(place: str) -> UserError:
    return UserError(f"{place}: the label is empty. Fill it in, or remove the row.")
