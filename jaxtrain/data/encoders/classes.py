"""Targets for classification: one label a row, several, or one for each word."""

from collections import Counter
from functools import cached_property
from typing import Any, Literal

import numpy as np

from jaxtrain.data.encoders.base import TargetEncoder, cells
from jaxtrain.data.encoders.labels import Label, LabelIds, distinct, list_labels, meaning
from jaxtrain.data.source import Source
from jaxtrain.data.splits import Rows, read
from jaxtrain.errors import UserError

_FLAGS = {0: 0.0, 1: 1.0, "no": 0.0, "yes": 1.0}


class LabelledTarget(TargetEncoder):
    labels: list[Label]

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @cached_property
    def ids(self) -> LabelIds:
        return LabelIds(self.labels)

    def unknown(self, label: str, place: str) -> UserError:
        if not label:
            return _empty_label(place)
        known = ", ".join(map(str, self.labels[:10])) + (", ..." if self.outputs > 10 else "")
        return UserError(
            f"{place}: the label {label!r} is not in the training data, which has {known}. "
            "Correct it, or add rows with it to data.train."
        )

    def ids_of_lists(self, rows: Rows, column: str) -> list[np.ndarray]:
        found = []
        for index, labels in enumerate(lists(rows, column)):
            ids = self.ids.find(labels)
            if (ids < 0).any():
                raise self.unknown(labels[ids.argmin()], rows.locate(index))
            found.append(ids)
        return found


class ClassTarget(LabelledTarget):
    kind: Literal["class"] = "class"

    def encode(self, rows: Rows, columns: list[str]) -> np.ndarray:
        if _holds_vectors(rows, columns[0]):
            flags = _flags(rows, columns, self.outputs)
            if (wrong := flags.sum(axis=1) != 1).any():
                raise UserError(
                    f"{rows.locate(wrong.argmax())}: the target is not one-hot, as those of "
                    "the training data are. Give each row exactly one 1."
                )
            return flags.argmax(axis=1).astype(np.int32)
        texts, which = _labels(rows, columns[0])
        ids = self.ids.find(texts)[which]
        if (ids < 0).any():
            raise self.unknown(texts[which[ids.argmin()]], rows.locate(ids.argmin()))
        return ids


class MultiLabelTarget(LabelledTarget):
    kind: Literal["multi_label"] = "multi_label"
    named: bool = False
    """Whether a row lists the labels that it has, rather than a 0 or 1 for each."""

    def encode(self, rows: Rows, columns: list[str]) -> np.ndarray:
        if not self.named or rows.source.columns[columns[0]] == "array":
            return _flags(rows, columns, self.outputs)
        flags = np.zeros((len(rows), self.outputs), np.float32)
        for row, ids in zip(flags, self.ids_of_lists(rows, columns[0]), strict=True):
            row[ids] = 1
        return flags


class TagTarget(LabelledTarget):
    kind: Literal["tags"] = "tags"

    def encode(self, rows: Rows, columns: list[str]) -> np.ndarray:
        """The tag of every word, end to end."""
        return np.concatenate(self.ids_of_lists(rows, columns[0]))


def fit_classes(
    source: Source, columns: list[str], order: list[str] | None
) -> ClassTarget | MultiLabelTarget:
    """Lists the labels of a whole source, so that no sample or split can lose one."""
    if len(columns) > 1:
        return MultiLabelTarget(columns=columns, labels=list(columns))
    column, sample = columns[0], next(read(source, columns))
    if source.columns[column] == "list" and not _are_flags(lists(sample, column)):
        return MultiLabelTarget(columns=columns, labels=_listed(source, column, order), named=True)
    if _holds_vectors(sample, column):
        width = cells(sample, columns).shape[-1]
        one_hot = all(
            (_flags(r, columns, width).sum(axis=1) == 1).all() for r in read(source, columns)
        )
        kind = ClassTarget if one_hot else MultiLabelTarget
        return kind(columns=columns, labels=list(range(width)))
    counts = _count_labels(source, column)
    labels = list_labels(counts, order)
    if isinstance(sample.values(column)[0], bool | np.bool_):
        labels = [bool(meaning(str(label))) for label in labels]
    _check_classes(labels, counts, f"{source.name}: the target {column!r}")
    return ClassTarget(columns=columns, labels=labels)


def fit_tags(source: Source, column: str, order: list[str] | None) -> TagTarget:
    labels = _listed(source, column, order)
    _check_classes(labels, Counter(), f"{source.name}: the target {column!r}")
    return TagTarget(columns=[column], labels=labels)


def lists(rows: Rows, column: str) -> list[list[str]]:
    """A column of lists as texts. A text is a list of its words."""
    if rows.source.columns[column] not in ("list", "array"):
        return [text.split() for text in rows.texts(column)]
    return [
        [] if items is None else ["" if item is None else str(item) for item in items]
        for items in rows.values(column)
    ]


def _listed(source: Source, column: str, order: list[str] | None) -> list[Label]:
    texts = {text for rows in read(source, [column]) for row in lists(rows, column) for text in row}
    if not (texts := texts - {""}):
        raise UserError(f"{source.name}: {column!r} holds no labels. Check data.target.")
    return list_labels(texts, order)


def _holds_vectors(rows: Rows, column: str) -> bool:
    return rows.source.columns[column] in ("array", "list") and cells(rows, [column])[0].size > 1


def _are_flags(rows: list[list[str]]) -> bool:
    same_width = len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
    return same_width and all(meaning(text) in (0, 1) for row in rows for text in row)


def _labels(rows: Rows, column: str) -> tuple[list[str], np.ndarray]:
    if rows.source.columns[column] not in ("array", "list"):
        return distinct(rows, column)
    values, which = np.unique(cells(rows, [column]).reshape(-1), return_inverse=True)
    return ["" if value != value else str(value) for value in values], which


def _count_labels(source: Source, column: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for rows in read(source, [column]):
        texts, which = _labels(rows, column)
        if "" in texts:
            raise _empty_label(rows.locate((which == texts.index("")).argmax()))
        for text, count in zip(texts, np.bincount(which).tolist(), strict=True):
            counts[text] += count
    return counts


def _flags(rows: Rows, columns: list[str], width: int) -> np.ndarray:
    """Targets given as a 0 or 1 for each label."""
    if rows.source.columns[columns[0]] in ("array", "list"):
        flags = cells(rows, columns).astype(np.float32)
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


def _flag_column(rows: Rows, column: str) -> np.ndarray:
    texts, which = distinct(rows, column)
    return np.array([_FLAGS.get(meaning(t.lower()), np.nan) for t in texts], np.float32)[which]


def _check_classes(labels: list[Any], counts: Counter[str], subject: str) -> None:
    if len(labels) < 2:
        raise UserError(
            f"{subject} has only one class, {labels[0]!r}, and classification needs two or more. "
            "Check data.target."
        )
    if looks_continuous(labels, counts):
        raise UserError(
            f"{subject} has {len(labels):,} different numbers, so it looks like a quantity. Set "
            "task: regression. If they really are classes, write them as text, such as c12."
        )


def looks_continuous(labels: list[Any], counts: Counter[str]) -> bool:
    if isinstance(labels[0], str) or not counts:
        return False
    classes, rows = len(labels), counts.total()
    if any(isinstance(label, float) for label in labels):
        return classes > 20 or classes > max(rows / 2, 4)
    # Class numbers lie close together and repeat; prices and ages leave gaps or do not.
    singles = sum(count == 1 for count in counts.values())
    sparse = max(labels) - min(labels) > 3 * classes and singles > classes / 5
    return classes > 20 and (sparse or classes > 0.8 * rows)


def _empty_label(place: str) -> UserError:
    return UserError(f"{place}: the label is empty. Fill it in, or remove the row.")
