"""What each column holds, judged from all of its cells."""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from jaxtrain.data.source import ColumnKind
from jaxtrain.data.sources.block import NUMBER_TYPES, Block, as_list, as_text
from jaxtrain.data.sources.numerals import parse_number, plain_numbers
from jaxtrain.data.sources.pictures import is_picture
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)

_AMOUNT = r"-?\d[\d.,]{0,20}"
_DRESSED_NUMBER = re.compile(
    rf"-?[$€£¥₹] ?{_AMOUNT}|\({_AMOUNT}\)|{_AMOUNT}(-| ?[%$€£°]| [^\W\d][\w/]{{0,4}})"
)


@dataclass
class Tally:
    """Counts one column's cells by sort, and remembers the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By sort, a place and the cell there."""
    marks: Counter[str] = field(default_factory=Counter)
    """Numbers that need a point, need a comma, or read both ways (`1.234`, `1,234`)."""
    shapes: set[tuple[int, ...] | None] = field(default_factory=set)

    def add(self, block: Block, column: str) -> None:
        cells = block.cells[column]
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf" and cells.ndim > 1:
            self.counts["list"] += len(cells)
            self.shapes.add(cells.shape[1:])
        elif self._all_numbers(cells):
            self.counts["number"] += len(cells)
        else:
            sort_text = cache(self._sort_text)  # categories repeat
            for row, cell in enumerate(as_list(cells)):
                sort = sort_text(cell) if isinstance(cell, str) else self._sort(cell)
                self.counts[sort] += 1
                if sort not in self.first:
                    self.first[sort] = (block.locate(row), as_text(cell)[:60])

    def _all_numbers(self, cells: Any) -> bool:
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
            return cells.dtype.kind != "b"
        numbers = plain_numbers(cells)
        if numbers is None or np.isnan(numbers).all():
            return False
        if "." not in self.marks and _has_point(cells):
            for text in as_list(cells):
                self._sort_text(text)
                if "." in self.marks:
                    break
        return True

    def _sort(self, cell: Any) -> str:
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return "empty"
        if isinstance(cell, NUMBER_TYPES) and not isinstance(cell, bool):
            return "number"
        if isinstance(cell, list | tuple | np.ndarray):
            if len(cell) and isinstance(cell[0], dict) and "role" in cell[0]:
                return "messages"
            self.shapes.add(_numeric_shape(cell))
            return "list" if len(cell) else "no items"
        return "image" if is_picture(cell) else "text"

    def _sort_text(self, text: str) -> str:
        point, comma = parse_number(text, "."), parse_number(text, ",")
        if point is None and comma is None:
            return "dressed" if _DRESSED_NUMBER.fullmatch(text.strip()) else "text"
        if point is not None and math.isnan(point):
            return "missing" if text.strip() else "empty"
        if point is None or comma is None:
            self.marks["," if point is None else "."] += 1
        elif point != comma:
            self.marks["1,234" if "," in text else "1.234"] += 1
        return "number"

    @property
    def is_empty(self) -> bool:
        return self.counts.total() == self.counts["empty"]

    def kind(self, name: str) -> ColumnKind:
        counts = self.counts
        numbers, words = counts["number"], counts["text"] + counts["dressed"]
        for nested in ("image", "messages", "list"):
            if counts[nested]:
                return self._nested_kind(name, nested)
        # A few strays leave it a column of numbers, so that reading it reports the first.
        if self.is_empty or (numbers and words <= max(numbers > 2, numbers // 20)):
            return "number"
        if numbers + counts["dressed"] > counts["text"]:
            place, cell = self.first.get("dressed") or self.first["text"]
            log.warning(
                f"{place}: {name!r} is mostly numbers, but is read as text because of cells "
                f"such as {cell!r}. If it should be numbers, write them plainly."
            )
        return "text"

    def _nested_kind(self, name: str, sort: Any) -> ColumnKind:
        if self.counts["text"] + self.counts["number"] and sort != "image":
            place, cell = self.first.get("text") or self.first.get("number") or ("a row", "")
            log.warning(f"{place}: {name!r} holds {cell!r}, where other rows hold a list.")
        regular = len(self.shapes) == 1 and None not in self.shapes
        return "array" if regular and self.counts["list"] == self.counts.total() else sort


def _has_point(cells: Any) -> bool:
    if hasattr(cells, "buffers"):
        return b"." in cells.buffers()[-1].to_pybytes()
    return "." in "".join(cells)


def _numeric_shape(cell: Any) -> tuple[int, ...] | None:
    if not len(cell) or isinstance(cell[0], str):
        return None
    try:
        array = np.asarray(cell)
    except ValueError:
        return None
    return array.shape if array.dtype.kind in "biuf" else None


def decimal_marks(tallies: Mapping[str, Tally], usual: str | None) -> dict[str, str | None]:
    """Each column's decimal mark: by its own cells, or else by the table's other numbers.

    `usual` settles `1.234` when nothing else does. None leaves it open, to be refused when read.
    """
    numeric = [t for t in tallies.values() if t.counts["number"] > t.counts["text"]]
    proven = {mark for tally in numeric for mark in ".," if tally.marks[mark]}
    marks: dict[str, str | None] = {}
    for name, tally in tallies.items():
        seen = tally.marks
        if seen["."] or seen[","]:
            marks[name] = "." if seen["."] else ","
        elif not seen:
            marks[name] = "."
        elif len(proven) == 1 and usual in (None, *proven):
            marks[name] = next(iter(proven))
        else:
            marks[name] = None if seen["1,234"] or "," in proven else usual
    return marks


def require_rows(count: int, name: str) -> int:
    if not count:
        raise UserError(f"{name} has no rows of data.")
    return count
