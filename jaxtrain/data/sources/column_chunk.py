"""A run of rows held by column. Every reader yields these, and they are the chunks."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeVar

import numpy as np
from PIL.Image import Image

from jaxtrain.data.source import Chunk, Sound
from jaxtrain.data.sources import limits
from jaxtrain.data.sources.numerals import parse_number, plain_numbers
from jaxtrain.data.sources.pictures import decode_picture
from jaxtrain.data.sources.sounds import decode_sound
from jaxtrain.errors import UserError

LARGEST = float(np.finfo(np.float32).max)
_SPREAD = "translation", "chosen", "rejected"
Row = TypeVar("Row")
NUMBER_TYPES = (int, float, Decimal, np.number)


@dataclass
class ColumnChunk(Chunk):
    cells: dict[str, Any]
    """Each column as a list, a NumPy array, or an Arrow array of strings."""
    where: str
    """With a row's entry in `places` after it, this says where the row is: `a.csv, line`."""
    places: Sequence[object]
    start: int = 0
    decimals: Mapping[str, str | None] = field(default_factory=dict)
    """Each column's decimal mark, or None where the file leaves it open. Default: a point."""
    guessed: Collection[str] = ()
    """The columns whose own cells do not prove that mark."""
    finders: Mapping[str, Callable[[str, str], Any]] = field(default_factory=dict)
    """For each column of file names, what turns a name and its place into a file."""

    def __len__(self) -> int:
        return len(self.places)

    def locate(self, row: int) -> str:
        return f"{self.where} {self.places[row]}".strip()

    def values(self, column: str) -> list[Any]:
        return as_list(self.cells[column])

    def texts(self, column: str) -> list[str]:
        cells = self.cells[column]
        # NumPy's own scalars print a float32 without the noise that widening it adds.
        cells = cells if getattr(cells, "dtype", None) == np.float32 else as_list(cells)
        return [cell if type(cell) is str else as_text(cell) for cell in cells]

    def numbers(self, column: str, decimal: str | None = None) -> np.ndarray:
        cells = self.cells[column]
        if not (decimal and column in self.guessed):
            decimal = self.decimals.get(column, ".")
        numbers: np.ndarray | None = None
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf" and cells.ndim == 1:
            numbers = cells.astype(np.float64)
        elif decimal == ".":
            numbers = plain_numbers(cells)
        if numbers is None:
            numbers = self._numbers_one_by_one(column, decimal)
        if (huge := np.abs(numbers) > LARGEST).any():
            row = int(huge.argmax())
            size = "infinite" if np.isinf(numbers[row]) else f"too large, at {numbers[row]:g}"
            raise UserError(
                f"{self.locate(row)}: {column!r} is {size}. Correct the cell, or empty it."
            )
        return numbers

    def _numbers_one_by_one(self, column: str, decimal: str | None) -> np.ndarray:
        known = {"True": 1.0, "TRUE": 1.0, "true": 1.0, "False": 0.0, "FALSE": 0.0, "false": 0.0}
        numbers = np.empty(len(self))
        for row, cell in enumerate(self.values(column)):
            if isinstance(cell, float | np.number):
                numbers[row] = cell
                continue
            if isinstance(cell, int | Decimal):
                numbers[row] = float(Decimal(cell))  # too large a one becomes infinite
                continue
            text = as_text(cell)
            if text not in known:
                known[text] = self._number(text, decimal, column, row)
            numbers[row] = known[text]
        return numbers

    def _number(self, text: str, decimal: str | None, column: str, row: int) -> float:
        readings = [n for mark in decimal or ".," if (n := parse_number(text, mark)) is not None]
        if readings and (readings[0] == readings[-1] or math.isnan(readings[0])):
            return readings[0]
        found = f"{self.locate(row)}: {column!r} holds {text[:60]!r}"
        if readings:
            raise UserError(
                f"{found}, which may be {readings[0]:g} or {readings[1]:g}. "
                "Set data.decimal to '.' or ','."
            )
        if any(parse_number(text, mark) is not None for mark in ".,"):
            raise UserError(
                f"{found}, but the decimal mark is {decimal!r}. Correct the cell or data.decimal."
            )
        raise UserError(
            f"{found}, which is not a number. Correct the cell or empty it, or remove a row of "
            "units or notes. If this is an input that holds categories, list it in "
            "data.categorical."
        )

    def arrays(self, column: str) -> np.ndarray:
        return np.asarray(self.cells[column])

    def images(self, column: str) -> Iterator[Image]:
        return (self.image(column, row) for row in range(len(self)))

    def image(self, column: str, index: int) -> Image:
        return decode_picture(*self._file_at(column, index))

    def sound(self, column: str, index: int, rate: int, most: float = math.inf) -> Sound:
        return decode_sound(*self._file_at(column, index), rate, most)

    def _file_at(self, column: str, index: int) -> tuple[Any, str]:
        """The file that a cell names or holds, and the cell's place."""
        cell, place = self.cells[column][index], self.locate(index)
        find = self.finders.get(column)
        return find(as_text(cell), place) if find else cell, place


def with_fields(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Objects of texts become a column for each key, such as `translation.fr`, as in JSON."""
    columns: dict[str, Any] = {}
    for name, column in cells.items():
        objects = column if name in _SPREAD and isinstance(column, list) else []
        if {*map(type, objects)} - {type(None)} == {dict}:
            keys = dict.fromkeys(key for each in objects for key in each or ())
            columns |= {f"{name}.{k}": [each and each.get(k) for each in objects] for k in keys}
        else:
            columns[name] = column
    return columns


def as_list(cells: Any) -> list[Any]:
    if isinstance(cells, np.ndarray):
        return cells.tolist()
    return cells.to_pylist() if hasattr(cells, "to_pylist") else list(cells)


def as_text(cell: Any) -> str:
    """A typed value as one would type it: 3.0 is `3`, and a missing value is empty."""
    if isinstance(cell, float | np.floating):
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else str(cell)


def in_batches(rows: Iterable[Row], size: Callable[[Row], int]) -> Iterator[list[Row]]:
    """Rows in lists that are bounded both in number and in total size."""
    batch, total = [], 0
    for row in rows:
        batch.append(row)
        total += size(row)
        if len(batch) == limits.CHUNK_ROWS or total >= limits.CHUNK_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
