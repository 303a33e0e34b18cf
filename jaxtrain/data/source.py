"""What every data source offers, whatever file or library is behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL.Image import Image

ColumnKind = Literal["number", "text", "image", "array", "list", "messages"]
"""`number`: numbers or missing, but for a stray cell or few, which `Chunk.numbers` reports.
`image`: a picture file or its bytes. `array`: an array of one shape. `list`: a list of strings or
numbers. `messages`: a list of chat turns."""


class Chunk(ABC):
    """Consecutive rows of a source. The reader picks how to see each column."""

    start: int
    """The index of the first row."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def texts(self, column: str) -> list[str]:
        """Cells as they were typed: `007` and `NA` stay so, and an empty cell is `""`."""

    @abstractmethod
    def numbers(self, column: str) -> np.ndarray:
        """Cells as float64, NaN where missing. Any other cell is a UserError with its place."""

    @abstractmethod
    def arrays(self, column: str) -> np.ndarray:
        """An `array` column as `[rows, ...]`, in its own dtype."""

    @abstractmethod
    def images(self, column: str) -> Iterator[Image]:
        """An `image` column, upright, 8 bits deep, in mode L or RGB."""

    def image(self, column: str, index: int) -> Image:
        """One row of `images`, counted from this chunk's first. Threads may call it at once."""
        return next(islice(self.images(column), index, None))

    @abstractmethod
    def values(self, column: str) -> list[Any]:
        """Cells as the Python values that the source holds; strings if it holds only text."""


class Source(ABC):
    """Rows that can be read several times, a chunk at a time. Opening one parses nothing."""

    name: str
    """What messages call it."""
    paths: Sequence[Path] = ()
    """The files on disk that hold its rows, where it has any."""
    layout: Literal["table", "arrays", "images", "conll", "text"] = "table"
    """Sources that are not tables have fixed column names: `inputs` and `label` for arrays;
    `image`, `label` and `path` for image folders; `tokens` and `label` for CoNLL; and `text`, in
    pieces that join to the whole file, for plain text. `label` is absent if there is none."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the content. Moving or renaming the files does not change it."""

    @property
    @abstractmethod
    def columns(self) -> Mapping[str, ColumnKind]:
        """The columns in order, by their names as typed, less surrounding space."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Every row in order, in chunks small enough to hold in memory."""

    @abstractmethod
    def locate(self, row: int) -> str:
        """Where a user finds this row, such as `reviews.csv, line 12`."""

    def find(self, name: str) -> str | None:
        """The column that `name` means, whatever its case or spacing."""
        if name in self.columns:
            return name
        return next((c for c in self.columns if column_key(c) == column_key(name)), None)


def column_key(name: str) -> str:
    """A column's name without the case and spacing that people vary."""
    return "_".join(name.casefold().replace("_", " ").split())
