"""Makes the target encoder for a file's labels.

`fit_*` list those of a whole source, so that no sample or split can lose one. `match_*` match them
to the model's own, for a head that is trained already.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.config.schema import DataConfig
from jaxtrain.data.encoders.amounts import NumberFormat
from jaxtrain.data.encoders.base import cells
from jaxtrain.data.encoders.columns import count_words
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.encoders.labels import (
    UNSCORED_TAG,
    ClassTarget,
    Label,
    LabelledTarget,
    MultiLabelTarget,
    TagTarget,
    empty_label,
    flags_in,
    holds_lists,
    holds_vectors,
    in_order_of,
    is_blank_label,
    labels_in,
    list_labels,
    lists,
    meaning,
    tidy,
)
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.cells import as_text, parse_literal
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError, listing

logger = logging.getLogger(__name__)

_CLASS_NAME = re.compile(
    r"class|type|code|categor|(?<![a-z])(sub)?cat(s|num)?(?![a-z])|(?<!pa|ac)(?<!\b[ab])id$"
    r"|\bid(?![a-z])"
)
"""Is in `covertype` and `userid`, but not in `medications` or `paid`."""
_RANGE = re.compile(r"\[(-?\d+(?:\.\d+)?), ?(-?\d+(?:\.\d+)?)\]")


def fit_classes(
    data: DataConfig, needs: ModelNeeds, source: Source, columns: list[str]
) -> ClassTarget | MultiLabelTarget:
    if len(columns) > 1:
        for key in ("labels", "label_separator"):
            if getattr(data, key):
                raise UserError(f"data.{key} is for one target column, not several. Remove it.")
        return MultiLabelTarget(columns=columns, labels=list(columns))
    column, sample = columns[0], next(read(source, columns))
    subject, is_new = f"{source.name}: the target {column!r}", needs.format_version > 1
    if is_new:
        _refuse_nested(source, column)
    is_listed = holds_lists(source, column) and (is_new or source.columns[column] == "list")
    if data.label_separator and source.columns[column] not in ("text", "number"):
        raise UserError(f"{subject} holds lists already. Remove data.label_separator.")
    is_listed = is_listed and not _holds_ranges(source, column)
    listed = lists(sample, column, is_listed) if is_listed else []
    if data.label_separator or (is_listed and not _are_flags(listed)):
        reading = {"literals": is_listed, "separator": _separator(data)}
        labels = _labels_in_lists(source, column, **reading)
        fields = _label_fields(labels, data, needs, source, column)
        return MultiLabelTarget(columns=columns, named=True, **reading, **fields)
    if holds_vectors(sample, column, is_listed):
        width = len(listed[0]) if listed else cells(sample, columns).shape[-1]
        one_hot = all(
            (flags_in(r, columns, width).sum(axis=1) == 1).all() for r in read(source, columns)
        )
        if data.labels and len(data.labels) != width:
            raise UserError(f"{subject} has {width} flags a row. Give data.labels that many names.")
        kind, names = ClassTarget if one_hot else MultiLabelTarget, data.labels or range(width)
        return kind(columns=columns, labels=list(names), literals=source.columns[column] == "text")
    counts = count_labels(source, column, keep_blanks=not is_new)
    labels = list_labels(counts)
    are_truths = all(meaning(text) in (0, 1) for text in counts)
    first = next((cell for cell in sample.values(column) if cell is not None), None)
    is_typed = isinstance(first, bool | np.bool_)
    if are_truths and (is_typed or (is_new and len(labels) > len({*map(meaning, counts)}))):
        labels = list(sorted({bool(meaning(text)) for text in counts}))  # noqa: C413
    fields = _label_fields(labels, data, needs, source, column)
    _check_classes(fields["labels"], subject)
    if is_new and not (data.labels or source.about(column).names):
        if looks_continuous(labels, counts):
            raise UserError(
                f"{subject} has {len(labels):,} different numbers, so it looks like a quantity. "
                "Set task: regression. If they really are classes, write them as text, such as c12."
            )
        if has_a_class_a_row(counts) and np.mean([count_words(text) for text in counts]) >= 3:
            raise UserError(
                f"{subject} is a different text in nearly every row, so it holds no classes. Set "
                "task: causal_lm to learn to write it, or name another data.target."
            )
        fields["may_be_quantity"] = may_be_quantity(labels, counts, column)
    return ClassTarget(columns=columns, **fields)


def fit_tags(data: DataConfig, needs: ModelNeeds, source: Source, column: str) -> TagTarget:
    if needs.format_version > 1:
        _refuse_nested(source, column)
    reading: dict[str, Any] = {"literals": needs.format_version > 1, "separator": _separator(data)}
    tags = _labels_in_lists(source, column, UNSCORED_TAG * (needs.format_version > 1), **reading)
    fields = _label_fields(tags, data, needs, source, column)
    _check_classes(fields["labels"], f"{source.name}: the target {column!r}")
    return TagTarget(columns=[column], **reading, **fields)


def _holds_ranges(source: Source, column: str) -> bool:
    """`[0, 10]` and `[11, 20]` are classes. Lists of two labels would overlap."""
    ranges: set[tuple[float, float]] = set()
    for rows in read(source, [column]) if source.columns[column] == "text" else ():
        for text in {*rows.texts(column)} - {""}:
            if not (match := _RANGE.fullmatch(text.strip())):
                return False
            ranges.add((float(match[1]), float(match[2])))
    edges = [edge for each in sorted(ranges) for edge in each]
    return len(ranges) > 1 and edges == sorted(edges) and all(low < high for low, high in ranges)


def _refuse_nested(source: Source, column: str) -> None:
    """As text, each span or object would be a class of its own."""
    if source.columns[column] not in ("text", "list", "messages"):
        return
    rows = next(read(source, [column], 200))
    for index, cell in enumerate(rows.values(column)):
        items = parse_literal(cell) if isinstance(cell, str) else cell
        if isinstance(items, list) and any(isinstance(item, list | dict) for item in items):
            raise UserError(
                f"{rows.locate(index)}: the target {column!r} holds {as_text(cell)[:60]}, and a "
                "label is one name or number. Spans are not read: export the data as CoNLL, or "
                "give a list of words and a list of their tags."
            )


def count_labels(source: Source, column: str, keep_blanks: bool = False) -> Counter[str]:
    """In a table, a row may lack its label."""
    counts: Counter[str] = Counter()
    kind = source.columns[column]
    may_lack = source.layout == "table" and kind in ("number", "text") and not keep_blanks
    for rows in read(source, [column]):
        texts, which = labels_in(rows, column)
        if "" in texts and not may_lack:
            raise empty_label(rows.locate((which == texts.index("")).argmax()))
        for text, count in zip(texts, np.bincount(which).tolist(), strict=True):
            if text == "." or not (may_lack and is_blank_label(text, kind == "number")):
                counts[text] += count
    if may_lack and kind == "number" and not {*counts} <= {*".0123456789"}:
        del counts["."]  # Only among single digits may it be a class.
    if not counts:
        raise _no_labels(source, column)
    return counts


def looks_continuous(labels: list[Any], counts: Counter[str]) -> bool:
    classes, rows = len(labels), counts.total()
    if isinstance(labels[0], str):
        amounts = NumberFormat.of_amounts(counts, None) if classes > 20 else None
        return amounts is not None and classes > rows / 5
    if any(isinstance(label, float) for label in labels):
        return classes > 20 or classes > max(rows / 2, 4)
    # Class numbers lie close together and repeat; prices and ages leave gaps or do not.
    singles = sum(count == 1 for count in counts.values())
    sparse = max(labels) - min(labels) > 3 * classes and singles > classes / 5
    return classes > 20 and (sparse or classes > 0.8 * rows)


def may_be_quantity(labels: list[Any], counts: Counter[str], column: str) -> bool:
    """Class numbers count up from 0 or 1 with few gaps, or have a name that says what they are."""
    words = re.sub("(?<=[a-z])(?=[A-Z])|_", " ", column).lower()
    if isinstance(labels[0], str) or _CLASS_NAME.search(words):
        return False
    if any(isinstance(label, float) for label in labels):
        return len(labels) > 5
    has_gaps = min(labels) > 1 or max(labels) > 1.25 * len(labels)
    # Ids that were given out by frequency are smooth too, so only a name tells those from counts.
    is_count = not re.search("label|species|topic|intent", words) and _is_smooth(counts)
    return len(labels) > 10 and (has_gaps or is_count)


def _is_smooth(counts: Counter[str]) -> bool:
    """Whether neighbouring numbers are about equally common, as ages are and arbitrary ids are not.

    Even classes have no such shape, and a few rows either way would decide.
    """
    sizes = np.log([counts[text] for text in sorted(counts, key=meaning)])
    centred = sizes - sizes.mean()
    return bool(np.ptp(sizes) >= np.log(5) and centred[1:] @ centred[:-1] > 0.4 * centred @ centred)


def has_a_class_a_row(counts: Counter[str]) -> bool:
    """Or so nearly that most classes could not be both learned and tested."""
    return len(counts) > max(counts.total() * 0.6, 4)


def _label_fields(
    labels: list[Label], data: DataConfig, needs: ModelNeeds, source: Source, column: str
) -> dict[str, Any]:
    """A target's `labels`, by the user's names or the file's, and in the starting model's order."""
    stored = needs.labels or []
    if needs.format_version == 1:
        is_same = sorted(stored) == sorted(map(str, labels))
        return {"labels": (is_same and in_order_of(labels, stored)) or labels}
    fields: dict[str, Any] = {}
    if names := data.labels or source.about(column).names:
        is_named = set(map(str, labels)) <= set(names)
        if not is_named:
            first = _first_id(labels, names, f"{source.name}: {column!r}", bool(data.labels))
            fields["numbered"] = dict(enumerate(names, first))
        labels = list(names)
    if ordered := in_order_of(labels, stored):
        labels = ordered
        fields["matched"] = None if list(map(str, labels)) == stored else stored
    return fields | {"labels": labels}


def _first_id(labels: Iterable[Any], names: Sequence[str], subject: str, is_given: bool) -> int:
    ids = [label for label in labels if is_given or label != -1]
    for first in (0, 1):
        fit = all(i in range(first, first + len(names)) for i in ids)
        if fit and (first == 0 or len(ids) == len(names)):
            return first
    odd = next(i for i in ids if str(i) not in names and i not in range(len(names)))
    raise UserError(
        f"{subject} holds the label {odd!r}, which is not one of the {len(names)} names in "
        f"{'data.labels' if is_given else 'the file'}, nor a number from 0 to {len(names) - 1}. "
        "Give data.labels a name for each."
    )


def _separator(data: DataConfig) -> str | None:
    return None if data.label_separator == " " else data.label_separator  # Any run of space.


def _labels_in_lists(source: Source, column: str, but: str = "", /, **reading: Any) -> list[Label]:
    each = (row for rows in read(source, [column]) for row in lists(rows, column, **reading))
    if not (texts := {text for row in each for text in row} - {"", but}):
        raise _no_labels(source, column)
    return list_labels(texts)


def _are_flags(rows: list[list[str]]) -> bool:
    same_width = len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
    return same_width and all(meaning(t.removesuffix(".")) in (0, 1) for row in rows for t in row)


def _check_classes(labels: list[Any], subject: str) -> None:
    if len(labels) < 2:
        raise UserError(
            f"{subject} has only one class, {labels[0]!r}, and classification needs two or more. "
            "Check data.target."
        )


def _no_labels(source: Source, column: str) -> UserError:
    return UserError(f"{source.name}: {column!r} holds no labels. Check data.target.")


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
    if _are_flags(lists(sample, column, True)) if is_listed else holds_vectors(sample, column):
        return kind(columns=columns, labels=[*labels], literals=source.columns[column] == "text")
    if several:
        reading = {"literals": is_listed, "separator": _separator(data), "named": True}
        return _matched(kind(columns=columns, labels=[*labels], **reading), data, source)
    return _matched(kind(columns=columns, labels=[*labels]), data, source)


def match_tags(data: DataConfig, labels: list[str], scored: Labelled | None) -> LabelledTarget:
    if scored is None:
        return TagTarget(columns=["label"], labels=[*labels])
    source, columns = scored
    reading: dict[str, Any] = {"literals": True, "separator": _separator(data)}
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
