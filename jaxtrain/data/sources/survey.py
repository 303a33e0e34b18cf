"""What each column holds, judged from all of its cells."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import numpy as np

from jaxtrain.data.sources.cells import NUMBER_TYPES, as_list, as_text, parse_number, plain_numbers
from jaxtrain.data.sources.pictures import is_picture
from jaxtrain.data.sources.sounds import is_sound

log = logging.getLogger(__name__)

ColumnKind = Literal["number", "text", "image", "audio", "array", "list", "messages"]
"""`number`: numbers or missing, except for a few stray cells, which `Chunk.numbers` reports.
`image` and `audio`: a file or its bytes. `array`: an array of one shape. `list`: a list of strings
or numbers. `messages`: a list of chat turns."""

_CONTAINERS = frozenset((dict, list, tuple))
_CODE = re.compile(r"0\d{3,}")  # Shorter ones are often months, hours or days of the year.
_CELLS_SEARCHED = 200


@dataclass
class ColumnSurvey:
    """Counts one column's cells by type, and remembers the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By type, a place and the cell there."""
    marks: Counter[str] = field(default_factory=Counter)
    """Numbers that need a point, need a comma, or read both ways (`1.234`, `1,234`)."""
    has_gaps: bool = False
    is_nested: bool = False
    has_leading_zeros: bool = False
    shapes: set[tuple[int, ...] | None] = field(default_factory=set)

    def add(self, cells: Any, place: Callable[[int], str]) -> None:
        """`place` says where a cell is, by its index."""
        if not (self.counts or isinstance(cells, np.ndarray)):
            texts = (cell for cell in as_list(cells[:_CELLS_SEARCHED]) if isinstance(cell, str))
            self.has_leading_zeros = any(map(_CODE.fullmatch, texts))
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf" and cells.ndim > 1:
            self.counts["list"] += len(cells)
            self.shapes.add(cells.shape[1:])
        elif self._all_numbers(cells):
            self.counts["number"] += len(cells)
        else:
            type_of_text = cache(self._type_of_text)  # categories repeat
            for row, cell in enumerate(as_list(cells)):
                cell_type = type_of_text(cell) if isinstance(cell, str) else self._type_of(cell)
                self.counts[cell_type] += 1
                if cell_type not in self.first:
                    self.first[cell_type] = (place(row), as_text(cell)[:60])

    def _all_numbers(self, cells: Any) -> bool:
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
            self.has_gaps |= cells.dtype.kind == "f" and bool(np.isnan(cells).any())
            return cells.dtype.kind != "b"
        numbers = plain_numbers(cells)
        if numbers is None or np.isnan(numbers).all():
            return False
        self.has_gaps |= bool(np.isnan(numbers).any())
        if "." not in self.marks and _has_point(cells):
            for text in as_list(cells):
                self._type_of_text(text)
                if "." in self.marks:
                    break
        return True

    def _type_of(self, cell: Any) -> str:
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return "empty"
        if isinstance(cell, NUMBER_TYPES) and not isinstance(cell, bool):
            return "number"
        if is_sound(cell):
            return "audio"
        if isinstance(cell, dict):
            self.is_nested |= not is_picture(cell)
        elif isinstance(cell, list | tuple | np.ndarray):
            self.is_nested |= isinstance(cell, list | tuple) and not _CONTAINERS.isdisjoint(
                map(type, cell)
            )
            if len(cell) and isinstance(cell[0], dict) and "role" in cell[0]:
                return "messages"
            self.shapes.add(_numeric_shape(cell))
            return "list" if len(cell) else "no items"
        return "image" if is_picture(cell) else "text"

    def _type_of_text(self, text: str) -> str:
        point, comma = parse_number(text, "."), parse_number(text, ",")
        if point is None and comma is None:
            return "with digits" if len(text) < 40 and re.search(r"\d", text) else "text"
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

    @property
    def words(self) -> int:
        return self.counts["text"] + self.counts["with digits"]

    def kind(self, name: str) -> ColumnKind:
        counts = self.counts
        numbers, words = counts["number"], self.words
        for nested in ("image", "audio", "messages", "list"):
            if counts[nested]:
                return self._nested_kind(name, nested)
        # A few strays leave it a column of numbers, so that reading it reports the first.
        if self.is_empty or (numbers and words <= max(numbers > 2, numbers // 20)):
            return "number"
        if numbers > words and not counts["with digits"]:  # Those may have units, or be dates.
            place, cell = self.first["text"]
            log.warning(
                f"{place}: {name!r} is mostly numbers, but is read as text because of cells "
                f"such as {cell!r}. If it should be numbers, write them plainly."
            )
        return "text"

    def _nested_kind(self, name: str, cell_type: Any) -> ColumnKind:
        scalars = [each for each in ("text", "with digits", "number") if self.counts[each]]
        if scalars and cell_type not in ("image", "audio"):
            place, cell = self.first.get(scalars[0], ("a row", ""))
            log.warning(f"{place}: {name!r} holds {cell!r}, where other rows hold a list.")
        regular = len(self.shapes) == 1 and None not in self.shapes
        return "array" if regular and self.counts["list"] == self.counts.total() else cell_type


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


def decimal_marks(
    surveys: Mapping[str, ColumnSurvey], given: str | None, usual: str | None
) -> dict[str, str | None]:
    """Each column's decimal mark: as `given`, or by its own cells, or by the table's other numbers.

    `usual` settles `1.234` when nothing else does. None leaves it open, to be refused when read.
    """
    if given:
        return dict.fromkeys(surveys, given)
    numeric = [s for s in surveys.values() if s.counts["number"] > s.words]
    proven = {mark for survey in numeric for mark in ".," if survey.marks[mark]}
    marks: dict[str, str | None] = {}
    for name, survey in surveys.items():
        seen = survey.marks
        if seen["."] or seen[","]:
            marks[name] = "." if seen["."] else ","
        elif not seen:
            marks[name] = "."
        elif len(proven) == 1 and usual in (None, *proven):
            marks[name] = next(iter(proven))
        else:
            marks[name] = None if seen["1,234"] or "," in proven else usual
    return marks
