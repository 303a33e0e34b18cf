"""Data handed over from Python: arrays, lists, a dict of columns or a DataFrame."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from PIL.Image import Image

from jaxtrain.data.source import Source
from jaxtrain.data.sources import limits
from jaxtrain.data.sources.arrays import ArraySource
from jaxtrain.data.sources.block import Block
from jaxtrain.data.sources.streamed import StreamedSource
from jaxtrain.data.sources.survey import require_rows
from jaxtrain.errors import UserError

_ACCEPTED = "Pass (x, y), an array, a list of texts, a dict of columns, a DataFrame or a path."


class ColumnSource(StreamedSource):
    """A table in memory."""

    def __init__(self, name: str, columns: Mapping[str, Any]) -> None:
        lengths = {column: len(cells) for column, cells in columns.items()}
        if len(set(lengths.values())) > 1:
            raise UserError(f"{name}: the columns differ in length: {lengths}.")
        self.name, self._columns = name, columns
        self._rows = require_rows(max(lengths.values(), default=0), name)

    @cached_property
    def fingerprint(self) -> str:
        total = hashlib.sha256(repr(list(self._columns)).encode())
        for block in self.blocks():
            for cells in block.cells.values():
                for content in _content(cells):
                    total.update(content)
        return total.hexdigest()

    def blocks(self) -> Iterator[Block]:
        for start in range(0, self._rows, limits.CHUNK_ROWS):
            stop = min(start + limits.CHUNK_ROWS, self._rows)
            cells = {name: column[start:stop] for name, column in self._columns.items()}
            yield Block(cells, f"{self.name}, index", range(start, stop))


def _content(value: Any) -> Iterator[bytes]:
    if isinstance(value, Image):
        yield repr((value.mode, value.size, value.getpalette())).encode() + value.tobytes()
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape)).encode() + value.tobytes()
    elif isinstance(value, list) and any(isinstance(item, Image) for item in value):
        for item in value:
            yield from _content(item)
    else:
        yield ascii(value).encode()


def open_object(data: Any, name: str) -> Source:
    x, y = data, None
    if isinstance(data, tuple) and len(data) == 2 and not np.isscalar(data[0]):
        x, y = data
    labels = {} if y is None else {"label": _labels(y, name)}
    if isinstance(x, Mapping) or _is_frame(x):
        columns = {str(column).strip(): _column(cells, name) for column, cells in x.items()}
        if len(columns) < len(x.keys()) or columns.keys() & labels.keys():
            raise UserError(f"{name}: two columns have the same name. Rename or drop one.")
        return ColumnSource(name, columns | labels)
    x = _column(x, name)
    if isinstance(x, np.ndarray):
        if isinstance(labels.get("label"), list):
            cells = labels["label"]
            if all(isinstance(cell, list) and len(cell) == 1 for cell in cells):
                cells = [cell[0] for cell in cells]
            return ArraySource(name, x, np.fromiter(cells, object))
        return ArraySource(name, x, labels.get("label"))
    return ColumnSource(name, _named(x, name) | labels)


def _is_frame(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def _named(rows: list[Any], name: str) -> dict[str, Any]:
    """Columns for rows that are not numbers: texts, pictures, records, chats or lists of words."""
    first = next((row for row in rows if row is not None and row != []), "")
    if all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row)
        return {str(key): _column([row.get(key) for row in rows], name) for key in keys}
    if isinstance(first, str | bytes | Image):
        return {"image" if isinstance(first, Image) else "text": rows}
    if isinstance(first, tuple) and len(first) == 2:
        raise UserError(f"{name}: pass (inputs, labels), not a list of pairs.")
    if isinstance(first, list | tuple) and isinstance(first[0], str | Mapping):
        return {"tokens" if isinstance(first[0], str) else "messages": rows}
    raise UserError(
        f"{name}: the inputs must be numbers in rows of one shape. "
        "Pad the shorter rows, and write a missing number as NaN."
    )


def _labels(y: Any, name: str) -> Any:
    labels = _column(y.to_numpy() if _is_frame(y) else y, name)
    if isinstance(y, np.ndarray) or _is_frame(y) or isinstance(labels, np.ndarray):
        return _column(np.asarray(y)[:, 0], name) if np.shape(y)[1:] == (1,) else labels
    return labels


def _column(cells: Any, name: str) -> np.ndarray | list[Any]:
    """An array if the cells are numbers of one shape, or else a list of plain Python values."""
    if hasattr(cells, "isna") and not (
        isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf"
    ):
        # pandas has several kinds of missing value.
        cells = [None if absent else cell for cell, absent in zip(cells, cells.isna(), strict=True)]
    if hasattr(cells, "__array__") and np.ndim(cells):
        cells = np.asarray(cells)
        if cells.dtype.kind in "biuf" or cells.dtype.name == "bfloat16":
            return cells
    elif not isinstance(cells, list | tuple | range):
        raise UserError(f"{name}: cannot read a {type(cells).__name__} as rows. {_ACCEPTED}")
    if len(cells) and not _has_text(cells):
        try:
            array = np.asarray(cells.tolist() if isinstance(cells, np.ndarray) else cells)
            if array.dtype.kind in "biuf":
                return array
        except ValueError:
            pass  # rows of different lengths
    return [cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell for cell in cells]


def _has_text(cells: Any) -> bool:
    # NumPy would pad every text to the length of the longest, and unpack every picture.
    firsts = (c[0] if isinstance(c, list | tuple) and c else c for c in cells)
    return any(isinstance(first, str | bytes | Image) for first in firsts)
