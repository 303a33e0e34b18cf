"""Inputs that are already numbers."""

import math
from typing import ClassVar, Literal

import numpy as np

from jaxtrain.data.dataset import Ragged
from jaxtrain.data.encoders.base import (
    Columns,
    InputEncoder,
    InputKind,
    Tally,
    cells,
    exact_cast,
    finite_float32,
)
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

_OTHER_SCALE = 10
"""How many times larger or smaller than any of train's a row must be to look rescaled."""


class ArrayInput(InputEncoder):
    """Passes arrays on, unscaled."""

    kind: Literal["array"] = "array"
    channels_first: bool = False
    peaks: tuple[float, float] | None = None
    """The range of the largest magnitude in a row of train. It shows a forgotten `x / 255`."""

    def measured_on(self, train: Source) -> "ArrayInput":
        if self.dtype != "float32":
            return self
        parts = read(train, self.columns, self.rows_at_once)
        peaks = np.concatenate([_peaks(self._values(rows, self.columns)) for rows in parts])
        if not len(peaks := peaks[peaks > 0]):
            return self
        return self.model_copy(update={"peaks": (float(peaks.min()), float(peaks.max()))})

    def find_columns(self, source: Source) -> list[str]:
        return ["inputs"] if source.layout == "arrays" else super().find_columns(source)

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        values = self._values(rows, columns)
        if self.peaks:
            peaks, (low, high) = _peaks(values), self.peaks
            is_tiny = (peaks > 0) & (peaks < low / _OTHER_SCALE)
            tally.note("rescaled", columns[0], rows, is_tiny | (peaks > high * _OTHER_SCALE))
        return {"inputs": values}

    def _values(self, rows: Chunk, columns: list[str]) -> np.ndarray:
        values = cells(rows, columns)
        if self.channels_first and values.ndim == 4:
            values = np.moveaxis(values, 1, -1)
        values = reshaped(values, self.shape, rows)
        if self.dtype == "float32":
            return finite_float32(values, rows, "the input")
        return exact_cast(values, self.dtype, rows)


def _peaks(values: np.ndarray) -> np.ndarray:
    flat = values.reshape(len(values), -1)
    return np.maximum(flat.max(axis=1, initial=0), -flat.min(axis=1, initial=0))


def reshaped(values: np.ndarray, shape: tuple[int, ...], rows: Chunk) -> np.ndarray:
    """Rows in `shape`, if that only flattens them, unflattens them or adds an axis of 1."""
    given, wanted = ([size for size in sizes if size != 1] for sizes in (values.shape[1:], shape))
    one_is_flat = min(len(given), len(wanted)) == 1
    if given != wanted and not (one_is_flat and math.prod(given) == math.prod(wanted)):
        raise UserError(
            f"{rows.source.name}: each input has the shape {list(values.shape[1:])}, but the "
            f"model reads {list(shape)}. Give rows of that shape (one example is x[None]), or "
            "check data.shape."
        )
    return values.reshape(len(values), *shape)


class IdInput(InputEncoder):
    """Token ids that the user made. 0 is padding; the last id stands for any that train lacks."""

    input_kind: ClassVar[InputKind] = "tokens"
    kind: Literal["ids"] = "ids"
    dtype: str = "int32"
    vocabulary_size: int

    @classmethod
    def fit(cls, train: Source, column: str, max_length: int, limit: int | None) -> "IdInput":
        largest = max(int(_ids(r, column).values.max(initial=0)) for r in read(train, [column]))
        size = min(largest + 2, limit or largest + 2)
        return cls(columns=[column], shape=(max_length,), vocabulary_size=size)

    def show(self, example: np.ndarray) -> str:
        return " ".join(map(str, example))

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        ids = _ids(rows, columns[0])
        owner = np.repeat(np.arange(len(ids)), ids.lengths())[ids.values != 0]
        values = np.minimum(ids.values[ids.values != 0], self.vocabulary_size - 1)
        lengths = np.bincount(owner, minlength=len(ids))
        tally.truncated(rows, lengths > self.shape[0])
        places = np.flatnonzero(ids.values)
        gapped = owner[1:][(np.diff(places) > 1) & (np.diff(owner) == 0)]
        tally.note_rows(("gapped", columns[0]), rows.start + np.unique(gapped))
        unknown = np.bincount(owner, values == self.vocabulary_size - 1, len(ids))
        tally.note("unseen", columns[0], rows, 2 * unknown > lengths)  # A few are usual.
        place = np.arange(len(values)) - (np.cumsum(lengths) - lengths)[owner]
        kept = place < self.shape[0]
        offsets = np.concatenate([[0], np.cumsum(lengths.clip(1, self.shape[0]))])
        # A row with no ids keeps one token: the unknown one.
        tokens = np.full(offsets[-1], self.vocabulary_size - 1, np.int32)
        tokens[(offsets[owner] + place)[kept]] = values[kept]
        return {"inputs": Ragged(tokens, offsets)}


def _ids(rows: Chunk, column: str) -> Ragged:
    if rows.source.columns[column] == "array":
        table = rows.arrays(column)
        values, lengths = table.reshape(-1), np.full(len(table), table[0].size)
        fits = table.ndim == 2
    else:
        listed = [row or [] for row in rows.values(column)]
        values = np.array([item for row in listed for item in row])
        lengths, fits = np.array([len(row) for row in listed]), True
    if not fits or values.dtype.kind not in "iuf" or not are_ids(values):
        raise UserError(
            f"{rows.source.name}: this model reads text, or rows of whole-number word ids, and "
            f"{column!r} holds neither. To train on other numbers, pad them to one length."
        )
    return Ragged(values.astype(np.int32), np.concatenate([[0], np.cumsum(lengths)]))


def are_ids(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values < 2**31 - 2) & (values == np.round(values))).all())
