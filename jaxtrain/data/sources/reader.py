"""What reads one table file, and how it finds the column names among titles and data."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Literal

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources.base import Chunk
from jaxtrain.data.sources.cells import is_number, parse_number
from jaxtrain.data.sources.files import File
from jaxtrain.data.sources.text_file import TextFile
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)

Record = tuple[int, Sequence[Any]]
"""A row's first line, counted from 1, and its cells."""
SAMPLE_ROWS = 100
"""How many rows are looked at to learn a file's layout."""


@dataclass(frozen=True)
class Header:
    line: int
    """Where the names are; 0 if there are none."""
    names: list[str]
    unnamed: frozenset[str] = frozenset()
    """The names made up for columns that have none."""


class Reader(ABC):
    """A table file of one format."""

    follows: ClassVar[tuple[str, ...]] = ()
    """The keys of `options` that it uses."""

    def __init__(self, file: File, options: ReadOptions, is_format_1: bool = False) -> None:
        self.file, self.options, self.is_format_1 = file, options, is_format_1
        self.text = TextFile(file, options.encoding, is_format_1)

    @property
    def header(self) -> Header:
        """Empty where each record names its own columns."""
        return Header(0, [])

    @abstractmethod
    def blocks(self) -> Iterator[Chunk]: ...


def find_header(top: Sequence[Record], given: int | Literal[False] | None, where: str) -> Header:
    """The header, from the first rows that are not empty. `where` is like `a.csv, line`."""
    rows = [[cell.strip() for cell in cells] for _, cells in top]
    width = max(len(row) for row in rows)
    if given is False:
        last = max(column for row in rows for column, cell in enumerate(row) if cell)
        return Header(0, [f"column_{column + 1}" for column in range(last + 1)])
    lines = [line for line, _ in top]
    if given:
        if given not in lines:
            raise UserError(f"{where} {given} holds no column names. Correct data.header.")
        return named_header(given, rows[lines.index(given)])
    padded = [row + [""] * (width - len(row)) for row in rows]
    index = next(i for i in range(len(rows)) if not _is_title(padded[i], padded[i + 1 :]))
    if _looks_like_data(padded[index], padded[index + 1 :]):
        raise UserError(
            f"{where} {lines[index]} looks like data, not column names. If there are no names, set "
            "data.header: false, and the columns are column_1, column_2 and so on. Otherwise set "
            "data.header to the number of the line that has them."
        )
    if index:
        names = ", ".join(filter(None, rows[index][:4]))[:60]
        log.warning(
            f"{where} {lines[index]} is taken for the column names ({names}), and what is above "
            "it is skipped. If that is wrong, set data.header."
        )
    return named_header(lines[index], rows[index])


def named_header(line: int, cells: Sequence[str]) -> Header:
    names: dict[str, bool] = {}
    for column, cell in enumerate(cells, 1):
        name = cell.strip().lstrip("\ufeff")
        blank = re.fullmatch(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__", name)  # pandas' names
        name = f"column_{column}" if blank else name
        while name in names:
            log.warning(f"Two columns are named {name!r}; the second is read as '{name}_{column}'.")
            name = f"{name}_{column}"
        names[name] = bool(blank)
    return Header(line, list(names), frozenset(name for name, blank in names.items() if blank))


def _is_title(row: list[str], below: list[list[str]]) -> bool:
    if not below:
        return False
    used = {c for other in below[len(below) // 2 :] for c, cell in enumerate(other) if cell}
    filled = {c for c, cell in enumerate(row) if cell}
    if row[0].startswith(("# ", "//")):
        return not any(map(is_number, below[0])) or len(filled) < len(used)
    if row[0].endswith(":") and len(filled) <= 2:  # such as `Source:,lab`
        return True
    if used - filled <= {0}:  # an index column has no name
        return False
    if len(filled) == 1:
        return True
    # Gaps alone may be unnamed columns, so a full row of names must come later.
    full = [all(other[c] and not is_number(other[c]) for c in used - {0}) for other in below]
    if len(filled) <= len(used) / 2:
        return any(full[:10])
    return full[0] and any(is_number(cell) for other in below[1:4] for cell in other)


def _looks_like_data(row: list[str], below: list[list[str]]) -> bool:
    below = [other for other in below if other != row]
    columns = [[other[c] for other in below if other[c]] for c in range(len(row))]
    numeric = [sum(map(is_number, cells[:9])) > len(cells[:9]) / 2 for cells in columns]
    words = [parse_number(cell, ".") is None and not is_number(cell) for cell in row]
    if any(word and number for word, number in zip(words, numeric, strict=True)):
        return False
    numbers = [cell for cell in row if is_number(cell)]
    if numbers:
        # pandas numbers its columns 0, 1, 2, and a column may be named for a year.
        whole = [int(cell) for cell in numbers if cell.isascii() and cell.isdigit()]
        rising = len(whole) == len(numbers) and all(b == a + 1 for a, b in pairwise(whole))
        years = len(whole) > 1 and 1900 < whole[0] < 2100
        return not (rising and (len(whole) > 2 or years or row[:2] == ["", "0"]))
    # A label such as `spam` comes again further down; a column's name does not.
    return any(cells.count(name) > 1 for name, cells in zip(row, columns, strict=True))
