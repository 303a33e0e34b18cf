"""A table or an array that is held in memory, and either one read as the other."""

import hashlib
import logging
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL.Image import Image

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.arrays import ArraySource
from jaxtrain.data.sources.base import Chunk, ColumnFacts, Outline, Source, column_key, require_rows
from jaxtrain.data.sources.files import hash_files
from jaxtrain.data.sources.frames import plain_column
from jaxtrain.data.sources.media import MEDIA, Medium
from jaxtrain.data.sources.media_names import (
    ROWS_JUDGED,
    file_columns_in_memory,
    named_files,
)
from jaxtrain.data.sources.media_places import FileFinder
from jaxtrain.data.sources.spool import Spool
from jaxtrain.errors import UserError, did_you_mean

logger = logging.getLogger(__name__)


class ColumnSource(Source):
    """A table in memory."""

    _media: Sequence[Medium] = MEDIA
    """The kinds of file that its columns may name."""
    _as_given: "ColumnSource | None" = None
    y_columns: Mapping[str, Any] = {}
    """The columns of a `y` that was a table."""
    is_of_list = False
    """Whether `x` was a list, so that its one column has a name that the user did not choose."""
    index: Mapping[str, Any] = {}
    """The levels of pandas' index, where that is not each row's position."""
    category_columns: Collection[str] = ()

    def __init__(
        self,
        name: str,
        columns: Mapping[str, Any],
        keys: Mapping[str, str] = {},
        weights: str | None = None,
        is_on_disk: bool = False,
    ) -> None:
        """`keys` has the key of each column that came in a dict."""
        lengths = {keys.get(column, column): len(cells) for column, cells in columns.items()}
        if len({len(cells) for cells in columns.values()}) > 1:
            raise UserError(
                f"{name}: the columns differ in length: {lengths}. Give each one row an example."
            )
        self.name, self._columns, self._keys, self.weights = name, columns, keys, weights
        self._rows = require_rows(max(lengths.values(), default=0), name)
        size = sum(getattr(cells, "nbytes", 0) for cells in columns.values())
        self._at_once = limits.rows_per_chunk(self._rows, size) if is_on_disk else limits.CHUNK_ROWS

    @cached_property
    def fingerprint(self) -> str:
        total = hashlib.sha256(repr(list(self._columns)).encode())
        total.update(b"weighted" if self.weights else b"")
        for block in self.blocks():
            for cells in block.cells.values():
                for content in _content(cells):
                    total.update(content)
        if self._finders:
            return hash_files(named_files(self.blocks(), self._finders), total.hexdigest())
        return total.hexdigest()

    @cached_property
    def _finders(self) -> dict[str, FileFinder]:
        held = [name for name, cells in self._columns.items() if holds_arrays(cells)]
        top = {n: cells[:ROWS_JUDGED] for n, cells in self._columns.items() if n not in held}
        texts = {name: cells for name, cells in top.items() if not isinstance(cells, np.ndarray)}
        finders: dict[str, FileFinder] = {}
        for medium in self._media:
            is_asked = getattr(self.options, medium.option)  # Then numbers may be ids.
            if is_asked or not held:  # Beside arrays, a path only says where they came from.
                cells = top if is_asked else texts
                finders |= file_columns_in_memory(medium, cells, self)
        return finders

    @cached_property
    def outline(self) -> Outline:
        plain = super().outline
        files = {name: finder.medium.kind for name, finder in self._finders.items()}
        return replace(plain, kinds={**plain.kinds, **files})

    def followed_options(self) -> set[str]:
        return {finder.medium.option for finder in self._finders.values()}

    def in_format_1(self) -> Source:
        return (self._as_given or self)._changed(_media=())

    def with_targets(self, names: Sequence[str]) -> Source:
        if self._as_given or not self.targets:
            return self
        if not names or [*names] == self.targets:
            return super().with_targets(names)
        y, by_name = self._columns["label"], {column_key(n): c for n, c in self.y_columns.items()}
        keys = [column_key(name) for name in names]
        if not (absent := [n for n, key in zip(names, keys, strict=True) if key not in by_name]):
            parts = [by_name[key] for key in keys]
        elif len(absent) < len(names):
            hint = did_you_mean(absent[0], self.y_columns)
            raise UserError(f"{self.name}: y has no column {absent[0]!r}. {hint}")
        else:
            super().with_targets(names)
            if len(keys) > 1 and getattr(y, "shape", ())[1:] != (len(keys),):
                return self
            parts = [*y.T] if len(keys) > 1 else [y]
        kept = {n: c for n, c in self._columns.items() if column_key(n) not in keys}
        kept.pop("label", None)
        # The weights, and the one column of a list, have names that the user did not choose.
        moved = [n for n in self._columns if n not in (*kept, "label")]
        kept |= {f"{n}'": self._columns[n] for n in moved if self.is_of_list or n == self.weights}
        weights = f"{self.weights}'" if self.weights in moved else self.weights
        columns = kept | dict(zip(names, parts, strict=True))
        return self._changed(_columns=columns, _as_given=self, targets=names, weights=weights)

    def with_index(self) -> Source:
        levels = {n: plain_column(level) for n, level in self.index.items() if not self.find(n)}
        index = {n: getattr(cells, "values", cells) for n, cells in levels.items()}
        if not index:
            return self
        return self._changed(_columns={**self._columns, **index}, index_columns=[*index])

    def matched_to(self, columns: Sequence[str] | None) -> Source:
        if self._as_given and columns is None:
            return self._as_given.matched_to(None)
        own = {n: cells for n, cells in self._columns.items() if n not in ("label", self.weights)}
        are_numbers = all(getattr(cells, "ndim", 0) == 1 for cells in own.values())
        if columns is not None or self.find("inputs") or not (own and are_numbers):
            return self
        logger.warning(
            "The model was trained on an array, so the columns of %s are taken in order: %s.",
            *(self.name, _listed([*own])),
        )
        x, weights = np.stack([*own.values()], axis=1), self._columns.get(self.weights or "")
        labels = label_array(self._columns.get("label"))
        return _OfTable(self, x, labels, weights)

    def about(self, column: str) -> ColumnFacts:
        return super().about(column)._replace(key=self._keys.get(column))

    def categorical(self) -> Collection[str]:
        return self.category_columns

    def blocks(self) -> Iterator[Chunk]:
        for start in range(0, self._rows, self._at_once):
            stop = min(start + self._at_once, self._rows)
            cells = {name: column[start:stop] for name, column in self._columns.items()}
            where = f"{self.name}, {'position' if self.index else 'index'}"
            block = Chunk(cells, where, range(start, stop))
            block.finders = self._finders
            yield block


class _OfTable(ArraySource):
    def __init__(self, table: Source, x: np.ndarray, y: np.ndarray | None, weights: Any) -> None:
        super().__init__(table.name, x, y, weights=weights)
        self._table = table

    def with_index(self) -> Source:
        return self._table.with_index()


class HeldArrays(ArraySource):
    """`(x, y)`, where `x` may be the values of a table."""

    def matched_to(self, columns: Sequence[str] | None) -> Source:
        if columns is None:
            return self
        arrays: dict[str, Any] = dict(self._arrays)
        x = arrays.pop("inputs")
        if (x.shape[1:] or (1,)) != (len(columns),) or arrays.keys() & columns:
            raise UserError(
                f"{self.name} is an array of the shape {list(x.shape)}, but the model reads a "
                f"table: {_listed(columns)}. Pass a DataFrame that has those columns."
            )
        logger.warning(
            "The model was trained on a table, so the columns of %s are taken to be: %s.",
            *(self.name, _listed(columns)),
        )
        named = dict(zip(columns, x.reshape(len(x), -1).T, strict=True))
        others = {name: a.tolist() if a.dtype == object else a for name, a in arrays.items()}
        return ColumnSource(self.name, named | others, weights=self.weights)


def holds_arrays(cells: Any) -> bool:
    first = cells[:1]
    return len(first) > 0 and isinstance(first[0], np.ndarray | Image)


def label_array(labels: Any) -> np.ndarray | None:
    if not isinstance(labels, list | Spool):
        return labels
    cells = labels[:]
    if all(isinstance(cell, list) and len(cell) == 1 for cell in cells):
        cells = [cell[0] for cell in cells]
    return np.fromiter(cells, object)


def _listed(columns: Sequence[str]) -> str:
    return textwrap.shorten(", ".join(columns), 300)


def _content(value: Any) -> Iterator[bytes]:
    if isinstance(value, Image):
        yield repr((value.mode, value.size, value.getpalette())).encode() + value.tobytes()
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape)).encode()
        rows = 1 + limits.CHUNK_BYTES * len(value) // max(value.nbytes, 1)
        yield from (value[start : start + rows].tobytes() for start in range(0, len(value), rows))
    elif isinstance(value, list) and any(isinstance(item, Image) for item in value):
        for item in value:
            yield from _content(item)
    else:
        yield ascii(value).encode()
