"""What every data source offers, whatever file or library is behind it: its rows, in chunks."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from PIL.Image import Image

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources.cells import as_list, as_numbers, as_text, as_texts
from jaxtrain.data.sources.files import DataChangedError, File
from jaxtrain.data.sources.pictures import decode_picture
from jaxtrain.data.sources.sounds import Sound, decode_sound
from jaxtrain.data.sources.survey import ColumnKind, ColumnSurvey, decimal_marks
from jaxtrain.errors import UserError, did_you_mean, listing

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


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


@dataclass(frozen=True)
class Outline:
    """What a pass over a source finds."""

    rows: int
    kinds: Mapping[str, ColumnKind]
    decimals: Mapping[str, str | None] = field(default_factory=dict)
    surveys: Mapping[str, ColumnSurvey] = field(default_factory=dict)


class Chunk:
    """A run of rows, held by column. The reader picks how to see each column.

    It is no Arrow record batch, since a column may mix types, or hold pictures and files.
    """

    source: "Source"
    start: int
    """The index of the first row in `source`. `Source.chunks` sets both."""
    finders: Mapping[str, Callable[[str, str], Any]] = {}
    """For each column of file names, what turns a name and its place into a file."""

    def __init__(self, cells: dict[str, Any], where: str, places: Sequence[object]) -> None:
        """Each column of `cells` is a list, a NumPy array, or an Arrow array of strings.

        `where`, such as `a.csv, line`, and a row's entry in `places` say where that row is.
        """
        self.cells, self.where, self.places = cells, where, places
        self._taken: np.ndarray | None = None
        self._converted: dict[tuple[str | None, ...], Any] = {}

    def __len__(self) -> int:
        return len(self.places if self._taken is None else self._taken)

    def take(self, indices: np.ndarray) -> "Chunk":
        """These rows, as a view. `cells` stays whole, and all views share its conversions."""
        view = copy.copy(self)
        view._taken = indices if self._taken is None else self._taken[indices]
        return view

    def locate(self, index: int | np.integer) -> str:
        """Where a user finds one of its rows."""
        return self.source.locate(self.start + int(index))

    def place(self, row: int) -> str:
        """Where a row of `cells` is, whether or not it was taken."""
        return f"{self.where} {self.places[row]}".strip()

    def values(self, column: str) -> list[Any]:
        """Cells as the Python values that the source holds; strings if it holds only text."""
        return self._view(("values", column), lambda: as_list(self.cells[column]))

    def texts(self, column: str) -> list[str]:
        """Cells as they were typed: `007` and `NA` stay so, and an empty cell is `""`."""
        return self._view(("texts", column), lambda: as_texts(self.cells[column]))

    def numbers(self, column: str, decimal: str | None = None) -> np.ndarray:
        """Cells as float64, NaN where missing. Any other cell is a UserError with its place.

        `decimal` is the mark, unless the column's own cells or `data.decimal` say otherwise.
        """
        mark = self.source.decimal_mark(column, decimal)
        return self._view(
            ("numbers", column, mark),
            lambda: as_numbers(self.cells[column], mark, lambda r: f"{self.place(r)}: {column!r}"),
        )

    def arrays(self, column: str) -> np.ndarray:
        """An `array` column as `[rows, ...]`, in its own dtype."""
        return self._view(("arrays", column), lambda: np.asarray(self.cells[column]))

    def images(self, column: str) -> Iterator[Image]:
        """An `image` column, upright, 8 bits deep, in mode L or RGB."""
        return (self.image(column, index) for index in range(len(self)))

    def image(self, column: str, index: int) -> Image:
        """One row of `images`. Threads may call it at once."""
        return decode_picture(*self._file_at(column, index))

    def sound(self, column: str, index: int, rate: int, most: float = math.inf) -> Sound:
        """One row of an `audio` column at `rate`. Threads may call it at once.

        If it has over `most` samples, some of those beyond may be left out.
        """
        return decode_sound(*self._file_at(column, index), rate, most)

    def _view(self, key: tuple[str | None, ...], convert: Callable[[], Any]) -> Any:
        """The taken rows of a column. All are converted, so a sample hides no bad cell."""
        if self._taken is None:
            return convert()
        if key not in self._converted:
            self._converted[key] = convert()
        whole = self._converted[key]
        if isinstance(whole, np.ndarray):
            return whole[self._taken]
        return [whole[row] for row in self._taken.tolist()]

    def _file_at(self, column: str, index: int) -> tuple[Any, str]:
        """The file that a cell names or holds, and the cell's place."""
        row = index if self._taken is None else int(self._taken[index])
        cell, place = self.cells[column][row], self.place(row)
        find = self.finders.get(column)
        return find(as_text(cell), place) if find else cell, place


class Source(ABC):
    """Rows that can be read several times, a chunk at a time. Opening one parses nothing.

    A subclass gives a `name`, a `fingerprint` and `blocks`.
    """

    name: str
    """What messages call it."""
    paths: Sequence[Path] = ()
    """The files on disk that hold its rows, where it has any."""
    files: Sequence[File] = ()
    """Those that `check_files` watches."""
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
    is_format_1 = False
    """Set by `in_format_1`, where the reading depends on it."""
    is_decoded_as_format_1 = False
    located_by_index = False
    """Whether a row's place is just its index, so that finding it takes no reading."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the content. Moving or renaming the files does not change it."""

    @abstractmethod
    def blocks(self) -> Iterator[Chunk]:
        """Every row from the start, in new chunks that are small enough to hold in memory."""

    def check_files(self) -> None:
        """Raises DataChangedError. Reading does too, unless it stops early or a library does it."""
        for file in self.files:
            file.check()

    def unless_changed(self, read: Callable[[], _T], loss: str) -> _T | None:
        """For what reads it again after training, and is not worth failing a run for."""
        try:
            try:
                return read()
            finally:  # This also takes the place of any error that other rows have caused.
                self.check_files()
        except DataChangedError as error:
            logger.warning("%s was changed or moved during the run, so %s.", error.path, loss)
            return None

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """The blocks, each with at least these columns, and with its `source` and `start`."""
        for name in columns:
            if name not in self.columns:
                hint = did_you_mean(name, self.columns)
                raise UserError(f"{self.name} has no column {name!r}. {hint}")
        start = 0
        for chunk in self.blocks():
            absent = [name for name in columns if name not in chunk.cells]
            chunk.cells = chunk.cells | {name: [None] * len(chunk.places) for name in absent}
            chunk.source, chunk.start = self, start
            yield chunk
            start += len(chunk)

    @cached_property
    def outline(self) -> Outline:
        """Takes a pass over the data, unless a subclass knows it without one."""
        rows, surveys = self.survey()
        kinds = {name: survey.kind(name) for name, survey in surveys.items()}
        return Outline(rows, kinds, decimal_marks(surveys, self.options.decimal, "."), surveys)

    def survey(self) -> tuple[int, dict[str, ColumnSurvey]]:
        rows = 0
        surveys: dict[str, ColumnSurvey] = defaultdict(ColumnSurvey)
        for block in self.blocks():
            rows += len(block)
            for name, cells in block.cells.items():
                surveys[name].add(cells, block.place)
        for survey in surveys.values():  # a JSON key may be absent from whole blocks
            survey.counts["empty"] += rows - survey.counts.total()
        return require_rows(rows, self.name), dict(surveys)

    @property
    def columns(self) -> Mapping[str, ColumnKind]:
        """The columns in order, by their names as typed, less surrounding space."""
        return self.outline.kinds

    def __len__(self) -> int:
        return self.outline.rows

    def about(self, column: str) -> ColumnFacts:
        if (survey := self.outline.surveys.get(column)) is None:
            return ColumnFacts()
        return ColumnFacts(
            decimal=self.outline.decimals[column] if survey.marks else None,
            has_gaps=survey.has_gaps or bool(survey.counts["empty"] + survey.counts["missing"]),
            is_nested=survey.is_nested and self.columns[column] != "array",
            has_leading_zeros=survey.has_leading_zeros,
        )

    def decimal_mark(self, column: str, fallback: str | None) -> str | None:
        """`fallback` serves if neither `data.decimal` nor the column's cells settle the mark."""
        survey = self.outline.surveys.get(column)
        is_guess = survey and not (self.options.decimal or survey.marks["."] or survey.marks[","])
        return fallback if fallback and is_guess else self.outline.decimals.get(column, ".")

    def places(self, rows: Sequence[int]) -> list[str]:
        """Where a user finds each of these sorted rows, such as `reviews.csv, line 12`."""
        if self.located_by_index:
            return [f"{self.name}, index {row}" for row in rows]
        # Reading again is slow, but only messages ask, and it keeps memory flat.
        found: list[str] = []
        start = 0
        for block in self.blocks():
            found += [block.place(row - start) for row in rows if 0 <= row - start < len(block)]
            start += len(block)
            if len(found) == len(rows):
                break
        return found + [self.name] * (len(rows) - len(found))

    def locate(self, row: int) -> str:
        return self.places([row])[0]

    def followed_options(self) -> set[str]:
        """The keys of `options` that decide how its files are found and parsed."""
        return set()

    def categorical(self) -> Collection[str]:
        """The columns typed as categories without an order. Finding them parses no row."""
        return ()

    def _changed(self, **attributes: Any) -> Self:
        """A copy with other attributes, and without what was worked out from the old ones."""
        other = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(other)[name]
        vars(other).update(attributes)
        return other

    def in_format_1(self) -> "Source":
        """The same files, read as they were for a run whose encoder is of format 1."""
        return self

    def decoded_as_format_1(self) -> "Source":
        """A table that is read as today, but whose text encoding is found as it was then."""
        return self._changed(is_decoded_as_format_1=True) if self.paths else self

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


def require_rows(count: int, name: str) -> int:
    if not count:
        raise UserError(f"{name} has no rows of data.")
    return count
