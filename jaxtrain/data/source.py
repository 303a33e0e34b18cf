"""What every data source offers, whatever file or library is behind it."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL.Image import Image

from jaxtrain.config.reading import ReadOptions
from jaxtrain.errors import listing

logger = logging.getLogger(__name__)

ColumnKind = Literal["number", "text", "image", "audio", "array", "list", "messages"]
"""`number`: numbers or missing, except for a few stray cells, which `Chunk.numbers` reports.
`image` and `audio`: a file or its bytes. `array`: an array of one shape. `list`: a list of strings
or numbers. `messages`: a list of chat turns."""


class Sound(NamedTuple):
    samples: np.ndarray
    """One channel of int16."""
    original_rate: int


class ColumnFacts(NamedTuple):
    """What a source has learned of a column, besides its kind."""

    decimal: str | None = None
    """The mark that its numbers are read with, if any of them has one."""
    has_gaps: bool = False
    """Whether some cells are empty, or hold a word such as `NA`."""
    is_nested: bool = False
    """Whether it holds objects, or lists of lists or objects."""
    is_padded: bool = False
    """Whether the format gives each object every other's keys, as nulls."""
    names: Sequence[str] = ()
    """What its whole numbers stand for."""
    has_leading_zeros: bool = False
    """Whether some of its first cells are written like the postcode `02134`."""
    key: str | None = None
    """Its key as typed, if it came in a dict from Python."""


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
    def numbers(self, column: str, decimal: str | None = None) -> np.ndarray:
        """Cells as float64, NaN where missing. Any other cell is a UserError with its place.

        `decimal` is the mark, unless the column's own cells or `data.decimal` say otherwise.
        """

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
    def sound(self, column: str, index: int, rate: int, most: float = math.inf) -> Sound:
        """One row of an `audio` column at `rate`. Threads may call it at once.

        If it has over `most` samples, some of those beyond may be left out.
        """

    @abstractmethod
    def values(self, column: str) -> list[Any]:
        """Cells as the Python values that the source holds; strings if it holds only text."""


class Source(ABC):
    """Rows that can be read several times, a chunk at a time. Opening one parses nothing."""

    name: str
    """What messages call it."""
    paths: Sequence[Path] = ()
    """The files on disk that hold its rows, where it has any."""
    options = ReadOptions()
    weights: str | None = None
    """The column of each row's weight, if the source itself has one, as `(x, y, weights)` does."""
    inputs: Sequence[str] = ()
    """The columns that the model is known to read. They settle which one holds ids of files."""
    targets: Sequence[str] = ()
    """The columns that came as the `y` of `(x, y)`, whatever else `x` holds."""
    y_names: Sequence[str] = ()
    """What that `y` was called if it was a Series, or its columns if it was a table."""
    category_orders: Sequence[Sequence[str]] = ()
    """Those that pandas' types give. No file keeps one, so they only serve to warn."""
    index_columns: Sequence[str] = ()
    """Those that `with_index` has added."""
    names_inputs = False
    """Whether it was given as `(a dict, y)`, which says that every entry is an input."""
    layout: Literal["table", "arrays", "images", "conll", "text"] = "table"
    """Sources that are not tables have fixed column names: `inputs` and `label` for arrays;
    `image` or `audio`, `label` and `path` for folders of such files, whose layout is `images`;
    `tokens` and `label` for CoNLL; and `text`, in pieces that join to the whole file, for plain
    text. `label` is absent if there is none."""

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
    def places(self, rows: Sequence[int]) -> list[str]:
        """Where a user finds each of these sorted rows, such as `reviews.csv, line 12`."""

    def locate(self, row: int) -> str:
        return self.places([row])[0]

    def followed_options(self) -> set[str]:
        """The keys of `options` that decide how its files are found and parsed."""
        return set()

    def about(self, column: str) -> ColumnFacts:
        return ColumnFacts()

    def categorical(self) -> Collection[str]:
        """The columns typed as categories without an order. Finding them parses no row."""
        return ()

    def in_format_1(self) -> "Source":
        """The same files, read as they were for a run whose encoder is of format 1."""
        return self

    def of_examples_like(self, shape: Any) -> "Source":
        """Where its rows may really be batches, a model's input shape, or a dict of them, tells."""
        return self

    def matched_to(self, columns: Sequence[str] | None) -> "Source":
        """Numbers from Python as a table of these columns, or with None as one array."""
        return self

    def with_targets(self, names: Sequence[str]) -> "Source":
        """A table whose `y` has these names, and takes the place of such columns of `x`."""
        if len(self.y_names) > 1:
            can_name = self.layout == "table" and len(names) < 2
            logger.warning(
                "%s: the columns of y are taken by position: %s.%s",
                *(self.name, listing([*self.y_names])),
                " To match them by name, train with a list of them in data.target." * can_name,
            )
        return self

    def with_index(self) -> "Source":
        """With pandas' index as columns: it identifies rows, but is no input."""
        return self

    def find(self, name: str) -> str | None:
        """The column that `name` means, whatever its case or spacing."""
        if name in self.columns:
            return name
        return next((c for c in self.columns if column_key(c) == column_key(name)), None)


def column_key(name: str) -> str:
    """A column's name without the case and spacing that people vary."""
    return "_".join(name.casefold().replace("_", " ").split())
