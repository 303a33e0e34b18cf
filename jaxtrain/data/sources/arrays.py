"""Inputs and labels that are arrays already, in memory or in a file."""

import gzip
import hashlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxtrain.data.source import ColumnKind
from jaxtrain.data.sources import limits
from jaxtrain.data.sources.block import Block
from jaxtrain.data.sources.streamed import Outline, StreamedSource
from jaxtrain.data.sources.survey import require_rows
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


class ArraySource(StreamedSource):
    layout = "arrays"

    def __init__(
        self, name: str, x: Array, y: Array | None, fingerprint: Callable[[], str] | None = None
    ) -> None:
        if not x.shape or x.dtype.kind not in "biufUSV":
            raise UserError(f"{name}: the inputs must be an array of numbers, a row per example.")
        if y is not None and y.shape[:1] != x.shape[:1]:
            labels = y.shape[0] if y.shape else 1
            raise UserError(f"{name} has {x.shape[0]:,} inputs but {labels:,} labels.")
        require_rows(x.shape[0], name)
        self.name, self._fingerprint = name, fingerprint
        self._arrays = {"inputs": x} if y is None else {"inputs": x, "label": y}

    @cached_property
    def fingerprint(self) -> str:
        if self._fingerprint:
            return self._fingerprint()
        total = hashlib.sha256(repr([(a.shape, a.dtype) for a in self._arrays.values()]).encode())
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
        return Outline(self._arrays["inputs"].shape[0], kinds, {})

    def blocks(self) -> Iterator[Block]:
        x = self._arrays["inputs"]
        rows = max(1, limits.CHUNK_BYTES // max(8, math.prod(x.shape[1:]) * x.dtype.itemsize))
        streams = {name: _pieces(array, rows) for name, array in self._arrays.items()}
        for start in range(0, x.shape[0], rows):
            cells = {name: _shaped(name, next(stream)) for name, stream in streams.items()}
            yield Block(cells, f"{self.name}, index", range(start, start + len(cells["inputs"])))

    def locate(self, row: int) -> str:
        return f"{self.name}, index {row}"


def _kind(cells: np.ndarray) -> ColumnKind:
    if cells.ndim > 1:
        return "array" if cells.dtype.kind in "biuf" else "list"
    if cells.dtype == object and any(isinstance(cell, list | tuple) for cell in cells):
        return "list"
    return "number" if cells.dtype.kind in "iuf" else "text"


def _shaped(name: str, piece: np.ndarray) -> np.ndarray:
    if piece.dtype.name == "bfloat16":
        piece = piece.astype(np.float32)
    if name == "label":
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


def digits() -> ArraySource:
    """scikit-learn's 1,797 handwritten digits, as `[8, 8, 1]` in 0..1."""
    # Importing scikit-learn takes longer than training on these, so go straight to its file.
    spec: Any = importlib.util.find_spec("sklearn")
    path = Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz"
    if path.exists():
        with gzip.open(path) as stream:
            table = np.loadtxt(stream, delimiter=",")
    else:
        from sklearn.datasets import load_digits

        table = np.column_stack(load_digits(return_X_y=True))
    x = (table[:, :-1] / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    return ArraySource("sklearn:digits", x, table[:, -1].astype(np.int64))
