"""Targets for a head that is trained already: a file's labels, matched to the model's own."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxtrain.config.schema import DataConfig
from jaxtrain.data.encoders.classes import (
    UNSCORED_TAG,
    ClassTarget,
    LabelledTarget,
    MultiLabelTarget,
    TagTarget,
    holds_vectors,
    labels_in,
)
from jaxtrain.data.encoders.fit_labels import are_flags, count_labels, separator
from jaxtrain.data.encoders.labels import Label, holds_lists, lists, meaning, tidy
from jaxtrain.data.sources.base import Source
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError, listing

logger = logging.getLogger(__name__)


class Labelled(NamedTuple):
    source: Source
    columns: list[str]
    """Those of its targets."""


def output_names(stored: Sequence[str], data: DataConfig) -> list[str]:
    """The model's labels, each once; or `data.labels`, if those are other names for them."""
    if (given := data.labels) and None in (places := [_place(name, stored) for name in given]):
        is_moved = any(place not in (None, index) for index, place in enumerate(places))
        if is_moved or len(given) != len(stored):
            raise UserError(
                f"data.labels: the model has no label {given[places.index(None)]!r}. Give its own "
                f"({listing(list(stored))}) in the order of your numbers, or {len(stored):,} other "
                "names in the order of its own."
            )
        return given
    counts = Counter(stored)  # ImageNet has two kinds of crane.
    return [name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(stored)]


def match_classes(
    data: DataConfig, labels: list[str], scored: Labelled | None, several: bool
) -> LabelledTarget:
    """A row may have `several` labels. With nothing `scored`, it only names the outputs."""
    kind = MultiLabelTarget if several else ClassTarget
    if scored is None:
        return kind(columns=["label"], labels=[*labels])
    source, columns = scored
    if not several and (len(columns) > 1 or data.label_separator):
        key = "data.target names several columns" if columns[1:] else "data.label_separator is set"
        raise UserError(f"{key}, but this model gives each row one label. Change the setting.")
    if len(columns) > 1:
        return kind(columns=match_columns(columns, labels, need_names=True), labels=[*labels])
    column, sample = columns[0], next(read(source, columns))
    is_listed = holds_lists(source, column)
    if are_flags(lists(sample, column, True)) if is_listed else holds_vectors(sample, column):
        return kind(columns=columns, labels=[*labels], literals=source.columns[column] == "text")
    if several:
        reading = {"literals": is_listed, "separator": separator(data), "named": True}
        return _matched(kind(columns=columns, labels=[*labels], **reading), data, source)
    return _matched(kind(columns=columns, labels=[*labels]), data, source)


def match_tags(data: DataConfig, labels: list[str], scored: Labelled | None) -> LabelledTarget:
    if scored is None:
        return TagTarget(columns=["label"], labels=[*labels])
    source, columns = scored
    reading: dict[str, Any] = {"literals": True, "separator": separator(data)}
    return _matched(TagTarget(columns=columns[:1], labels=[*labels], **reading), data, source)


def match_columns(columns: list[str], labels: list[str], need_names: bool) -> list[str]:
    """A column for each output. Unless they `need_names`, any others will do, in order."""
    by_place = {_place(name, labels): name for name in columns}
    if None not in by_place and len(by_place) == len(columns) == len(labels):
        return [by_place[place] for place in range(len(labels))]
    if need_names or len(columns) != len(labels):
        raise UserError(
            f"data.target names {listing(columns)}, but the model's outputs are {listing(labels)}. "
            "Name a column for each."
        )
    return columns


def _matched(target: LabelledTarget, data: DataConfig, source: Source) -> LabelledTarget:
    labels, column = list(map(str, target.labels)), target.columns[0]
    if isinstance(target, ClassTarget):
        texts = sorted(count_labels(source, column))  # It knows which cells are blank.
    else:
        skipped = {"", UNSCORED_TAG} if isinstance(target, TagTarget) else {""}
        texts = sorted({text for text, _ in _cells(target, source)} - skipped)
    numbered = _numbered(texts, labels, data.labels or source.about(column).names)
    for text in texts:
        place = numbered[meaning(text)] if meaning(text) in numbered else _place(text, labels)
        if place is None:
            row = next(row for cell, row in _cells(target, source) if cell == text)
            raise UserError(
                f"{source.locate(row)}: the label {text!r} is not one of the model's, which are "
                f"{listing(labels)}. Use those, or their numbers from 0 to {len(labels) - 1}. If "
                "yours are other names for them, list them in that order in data.labels."
            )
        target.aliases[text] = place
    pairs = [f"{text} = {labels[i]}" for text, i in target.aliases.items() if text != labels[i]]
    if pairs:
        logger.info("Labels matched to the model's: %s.", listing(pairs))
    return target


def _cells(target: LabelledTarget, source: Source) -> Iterator[tuple[str, int]]:
    """Each label as the file spells it, with a row that has it."""
    for rows in read(source, target.columns):
        if isinstance(target, ClassTarget):
            texts, which = labels_in(rows, target.columns[0])
            yield from ((t, rows.start + int((which == i).argmax())) for i, t in enumerate(texts))
        else:
            for row, cell in enumerate(target.lists(rows, target.columns[0]), rows.start):
                yield from ((text, row) for text in cell)


def _numbered(texts: list[str], labels: list[str], names: Sequence[str]) -> dict[Label, int]:
    """The output that each whole number stands for. `names` are the user's or the file's."""
    if not names and any(not isinstance(meaning(label), str) for label in labels):
        return {}  # The model's labels are numbers themselves, and are matched as they stand.
    places = [_place(name, labels) for name in names]
    is_unnamed = all(label == f"LABEL_{index}" for index, label in enumerate(labels))
    if not names or (is_unnamed and None in places and len(names) == len(labels)):
        places = list(range(len(labels)))
    if None in places:
        raise UserError(
            f"The data calls its labels {listing(list(names))}, and the model {listing(labels)}. "
            "Set data.labels to the model's names, in the order of the data's."
        )
    first = int({*map(meaning, texts)} == set(range(1, len(places) + 1)))
    return {number: place for number, place in enumerate(places, first) if place is not None}


def _place(name: str, labels: Sequence[str]) -> int | None:
    """That of the one label that is `name`: as it stands, in another case, or among synonyms."""
    for spellings in (lambda text: [text], lambda text: [_loose(text)], _synonyms):
        wanted = spellings(name)[0]
        found = [index for index, label in enumerate(labels) if wanted in spellings(label)]
        if len(found) == 1:
            return found[0]
    return None


def _loose(text: str) -> Label:
    value = meaning(tidy(text))
    return re.sub(r"[\s_-]+", "_", value.casefold()) if isinstance(value, str) else value


def _synonyms(text: str) -> list[Label]:
    """ImageNet's labels are lists, such as `tench, Tinca tinca`."""
    return [_loose(text), *map(_loose, text.split(", "))]
