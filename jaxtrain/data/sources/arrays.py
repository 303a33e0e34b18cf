"""Inputs and labels that are arrays already, in memory or in a file."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.base import Chunk, Outline, Source, require_rows
from jaxtrain.data.sources.survey import ColumnKind
from jaxtrain.errors import UserError


@dataclass(frozen=True)
class StoredArray:
    """An array that lies in a file, after a header, and is read some rows at a time."""

    name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


Array = np.ndarray | StoredArray


class ArraySource(Source):
    layout = "arrays"
    located_by_index = True

    def __init__(
        self,
        name: str,
        x: Array,
        y: Array | None,
        fingerprint: Callable[[], str] | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        if not x.shape or x.dtype.kind not in "biufUSV":
            raise UserError(f"{name}: the inputs must be an array of numbers, a row per example.")
        if 0 in x.shape[1:]:
            raise UserError(
                f"{name}: the inputs have the shape {list(x.shape)}, so each row is empty. "
                "Check which columns you selected."
            )
        if y is not None and y.shape[:1] != x.shape[:1]:
            labels = y.shape[0] if y.shape else 1
            is_list = len(x.shape) > 2 and x.shape[1] == labels
            hint = " Several inputs go in a dict: ({'a': a, 'b': b}, y)." * is_list
            raise UserError(f"{name} has {x.shape[0]:,} inputs but {labels:,} labels.{hint}")
        require_rows(x.shape[0], name)
        self.name, self._fingerprint = name, fingerprint
        self._arrays = {"inputs": x} if y is None else {"inputs": x, "label": y}
        if weights is not None:
            self.weights = "weight"
            self._arrays["weight"] = weights

    @cached_property
    def fingerprint(self) -> str:
        if self._fingerprint:
            return self._fingerprint()
        total = hashlib.sha256(repr([(a.shape, a.dtype) for a in self._arrays.values()]).encode())
        total.update(b"weighted" if self.weights else b"")
        for block in self.blocks():
            for cells in block.cells.values():
                total.update(
                    repr(cells.tolist()).encode() if cells.dtype == object else cells.tobytes()
                )
        return total.hexdigest()

    @cached_property
    def outline(self) -> Outline:
        first = next(self.blocks()).cells
        kinds = {name: _kind(cells) for name, cells in first.items()}
        return Outline(self._arrays["inputs"].shape[0], kinds)

    def blocks(self) -> Iterator[Chunk]:
        x = self._arrays["inputs"]
        rows = max(1, limits.CHUNK_BYTES // max(8, math.prod(x.shape[1:]) * x.dtype.itemsize))
        streams = {name: _pieces(array, rows) for name, array in self._arrays.items()}
        for start in range(0, x.shape[0], rows):
            cells = {name: _shaped(name, next(stream)) for name, stream in streams.items()}
            if self.is_format_1 and _holds_long_ids(labels := cells.get("label", np.zeros(0))):
                cells["label"] = labels.astype(np.float64)
            yield Chunk(cells, f"{self.name}, index", range(start, start + len(cells["inputs"])))

    def in_format_1(self) -> Source:
        """Its classes are named by the nearest float."""
        return self._changed(is_format_1=True, _fingerprint=lambda: self.fingerprint)


class MaybeBatches(ArraySource):
    """Items of inputs alone, read as examples unless the model's shape shows they are batches."""

    def __init__(self, name: str, x: np.ndarray, if_batches: np.ndarray) -> None:
        super().__init__(name, x, None)
        self._shape, self._if_batches = x.shape[1:], if_batches

    def of_examples_like(self, shape: Any) -> Source:
        if not isinstance(shape, tuple):
            return self
        fits = [math.prod(own) == math.prod(shape) for own in (self._shape, self._shape[1:])]
        is_batch = len(self._shape) > len(shape) or fits == [False, True]
        return ArraySource(self.name, self._if_batches, None) if is_batch else self


def _kind(cells: np.ndarray) -> ColumnKind:
    if cells.ndim > 1:
        return "array" if cells.dtype.kind in "biuf" else "list"
    if cells.dtype == object and any(isinstance(cell, list | tuple) for cell in cells):
        return "list"
    return "number" if cells.dtype.kind in "iuf" else "text"


def _holds_long_ids(cells: np.ndarray) -> bool:
    is_whole = cells.ndim == 1 and cells.dtype.kind in "iu"
    return is_whole and max(int(cells.max()), -int(cells.min())) > 2**53


def _shaped(name: str, piece: np.ndarray) -> np.ndarray:
    if piece.dtype.name == "bfloat16":
        piece = piece.astype(np.float32)
    if name != "inputs":
        return piece[:, 0] if piece.shape[1:] == (1,) else piece
    return piece[:, None] if piece.ndim == 1 and piece.dtype.kind in "biuf" else piece


def _pieces(array: Array, rows: int) -> Iterator[np.ndarray]:
    count, *shape = array.shape
    if isinstance(array, np.ndarray):
        yield from (array[start : start + rows] for start in range(0, count, rows))
        return
    row_bytes = math.prod(shape) * array.dtype.itemsize
    with array.open() as stream:
        stream.read(array.offset)
        for start in range(0, count, rows):
            wanted = min(rows, count - start)
            content = stream.read(wanted * row_bytes)
            if len(content) < wanted * row_bytes:
                raise UserError(f"{array.name} is cut short of its {count:,} rows. Copy it again.")
            piece = np.frombuffer(content, array.dtype).reshape(wanted, *shape)
            yield piece.astype(array.dtype.newbyteorder("="))
