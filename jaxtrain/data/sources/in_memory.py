"""Data handed over from Python: arrays, lists, a dict, a DataFrame or an iterable."""

import hashlib
import logging
import os
import textwrap
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL.Image import Image

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.arrays import ArraySource, MaybeBatches
from jaxtrain.data.sources.base import Chunk, ColumnFacts, Outline, Source, column_key, require_rows
from jaxtrain.data.sources.cells import with_fields
from jaxtrain.data.sources.files import hash_files
from jaxtrain.data.sources.frames import (
    categorical_columns,
    category_orders,
    comes_from,
    frame_columns,
    in_another_order,
    index_levels,
    is_frame,
    named_parts,
    plain_column,
    untensored,
)
from jaxtrain.data.sources.iterables import ReadOnce, read_once
from jaxtrain.data.sources.media import (
    MEDIA,
    ROWS_JUDGED,
    FileFinder,
    Medium,
    are_paths,
    file_columns_in_memory,
    named_files,
)
from jaxtrain.data.sources.spool import Spool
from jaxtrain.errors import UserError, did_you_mean

logger = logging.getLogger(__name__)

_ACCEPTED = (
    "Pass (x, y), (x, y, weights), x alone, a DataFrame, a path, or one data set or iterable of "
    "examples. x is an array, a list of texts or pictures, or a dict of those."
)


def open_object(data: Any, name: str) -> Source:
    if isinstance(data := read_once(data), ReadOnce):
        x, y, weights, if_batches = data.examples(name)
        if if_batches is not None:
            return MaybeBatches(name, x, if_batches)
        return _source(name, x, y, weights, is_on_disk=True)
    return _source(name, *(data if _is_parts(data) else [data]))


def _is_parts(data: Any) -> bool:
    """Whether it is `(x, y)` or `(x, y, weights)`, and not a few rows."""
    if not isinstance(data, tuple) or len(data) not in (2, 3) or np.isscalar(data[0]):
        return False
    is_chat = isinstance(data[1], list) and all(isinstance(turn, Mapping) for turn in data[1][:1])
    return len(data) == 2 or not (is_chat or isinstance(data[1], Mapping | Image))


def _source(
    name: str, x: Any, y: Any = None, weights: Any = None, is_on_disk: bool = False
) -> Source:
    labels = {} if y is None else {"label": _labels(y, name)}
    if comes_from(x, "datasets", "DatasetDict") or comes_from(x, "datasets", "IterableDatasetDict"):
        raise UserError(f"{name} holds the splits {[*x]}. Pass one, as in dataset['train'].")
    if comes_from(x, "sklearn", "Bunch") and "DESCR" in x:
        raise UserError(f"{name} is a whole scikit-learn data set. Pass (it.data, it.target).")
    is_pair = y is None and isinstance(x, list) and len(x) in (2, 3) and is_frame(x[0])
    if is_pair and np.shape(x[0]) != np.shape(x[1]):
        raise UserError(f"{name} is a list that holds a table. Pass a tuple, (x, y), or one table.")
    for role, other in {"y": y, "weights": weights}.items():
        if in_another_order(x, other):
            logger.warning(
                "%s: x and %s have the same index in different orders, and are paired by position. "
                "To pair them by index, pass %s.loc[x.index].",
                *(name, role, role),
            )
    parts = named_parts(y)
    if isinstance(x, Mapping) or is_frame(x):
        columns, keys = _entries(x, labels, name)
    elif isinstance(rows := _column(x, name), np.ndarray):
        targets = _label_array(labels.get("label"))
        arrays = _HeldArrays(name, rows, targets, weights=_weights(weights, len(rows), name))
        arrays.y_names, arrays.category_orders = [*parts], category_orders(y)
        return arrays
    elif isinstance(x, np.ndarray) and x.ndim == 2 and _mixes_types(x):
        raise UserError(
            f"{name}: this array holds more than numbers, and has no names for its columns. "
            "Pass the DataFrame itself, without .values or .to_numpy()."
        )
    else:
        columns = _named(rows, name)
        are_records = all(isinstance(row, Mapping) for row in rows[:1])
        keys = {column: column for column in columns if are_records}
    columns = with_fields(columns)
    names_inputs = isinstance(x, Mapping) and any(map(_holds_arrays, columns.values()))
    count, weighted = max(map(len, columns.values()), default=0), None
    columns |= labels
    if weights is not None:
        columns[weighted := _unused("weight", columns)] = _weights(weights, count, name)
    source = ColumnSource(name, columns, keys, weighted, is_on_disk)
    source.names_inputs = names_inputs and y is not None
    source.targets, source.y_names = [*labels], [*parts]
    source.y_columns = {n: _column(cells, name) for n, cells in parts.items() if is_frame(y)}
    source.is_of_list = not (keys or isinstance(x, Mapping) or is_frame(x))
    source.index, source.category_columns = index_levels(x), categorical_columns(x)
    source.category_orders = category_orders(x, y)
    return source


def _mixes_types(x: np.ndarray) -> bool:
    """Rows of words alone are sentences, and rows of dicts are chats."""
    return not all(isinstance(cell, str | Mapping | None) for cell in x[:ROWS_JUDGED].flat)


def _entries(x: Any, labels: Mapping[str, Any], name: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The columns, and a dict's key for each. Only a dict of inputs may have keys that clash."""
    given = x.items() if isinstance(x, Mapping) else frame_columns(x)
    entries = [(key, _column(cells, name)) for key, cells in given]
    may_clash = isinstance(x, Mapping) and any(_holds_arrays(cells) for _, cells in entries)
    columns: dict[str, Any] = {}
    for key, cells in entries:
        column, taken = str(key).strip(), ChainMap(columns, dict(labels))
        if column in taken and not may_clash:
            one = ", which y goes by" if column in labels else ""
            raise UserError(
                f"{name}: two columns have the same name, {column!r}{one}. Rename or drop one."
            )
        columns[_unused(column, taken)] = cells
    typed = zip(columns, x, strict=True) if isinstance(x, Mapping) else ()
    return columns, {column: key for column, key in typed if isinstance(key, str)}


def _unused(column: str, taken: Mapping[str, Any]) -> str:
    return _unused(f"{column}'", taken) if column in taken else column


def _weights(weights: Any, rows: int, name: str) -> np.ndarray | None:
    if weights is None:
        return None
    cells = _labels(weights, name)
    if not isinstance(cells, np.ndarray) or cells.shape != (rows,):
        found = (
            f"the shape {list(cells.shape)}" if isinstance(cells, np.ndarray) else "other values"
        )
        raise UserError(
            f"{name}: the third of (x, y, weights) must be one number for each of the {rows:,} "
            f"examples, but it has {found}. Several inputs go in a dict: ({{'a': a, 'b': b}}, y)."
        )
    if rows > 9 and cells.dtype.kind in "iu" and np.array_equal(np.sort(cells), np.arange(rows)):
        logger.warning(
            "%s: the third part is taken for each example's weight, but it looks like its index. "
            "If it is, leave it out.",
            name,
        )
    return cells


def _named(rows: Any, name: str) -> dict[str, Any]:
    """Columns for rows that are not numbers: texts, pictures, records, chats or lists of words."""
    start = rows[:ROWS_JUDGED] if isinstance(rows, Spool) else rows
    first = next((row for row in start if row is not None and row != []), "")
    if all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row)
        return {str(key): _column([row.get(key) for row in rows], name) for key in keys}
    if medium := _medium_named(rows):
        return {medium.kind: rows}
    if isinstance(first, str | bytes | Image):
        return {"image" if isinstance(first, Image) else "text": rows}
    if isinstance(first, tuple) and len(first) == 2:
        raise UserError(
            f"{name}: pass (inputs, labels), or a dict of columns, and not a list of pairs."
        )
    if isinstance(first, list | tuple) and isinstance(first[0], str | Mapping):
        return {"tokens" if isinstance(first[0], str) else "messages": rows}
    if isinstance(first, list) and all(isinstance(item, int) for item in first):
        return {"inputs": rows}  # Word ids, in texts of several lengths.
    raise UserError(
        f"{name}: the inputs must be numbers in rows of one shape. "
        "Pad the shorter rows, and fill in any missing number. Labels go in a tuple, (x, y). "
        "Several inputs go in a dict: ({'a': a, 'b': b}, y)."
    )


def _medium_named(cells: Any) -> Medium | None:
    if isinstance(cells, Spool) and cells.forms[0].sort != "json":
        return None  # Without reading that many pictures.
    first = [cell for cell in cells[:ROWS_JUDGED] if cell is not None]
    are_texts = all(isinstance(cell, str) for cell in first)
    return next((each for each in MEDIA if are_texts and are_paths(each, first)), None)


def _labels(y: Any, name: str) -> Any:
    y = np.asarray(y) if is_frame(y) else plain_column(untensored(y))
    labels = _column(y, name)
    if isinstance(y, np.ndarray) or isinstance(labels, np.ndarray):
        return _column(np.asarray(y)[:, 0], name) if np.shape(y)[1:] == (1,) else labels
    return labels


def _column(cells: Any, name: str) -> np.ndarray | list[Any] | Spool:
    """An array if the cells are numbers of one shape, or else a list of plain Python values."""
    if isinstance(cells := untensored(cells), Spool):
        return cells
    if is_frame(cells):
        raise UserError(f"{name}: a DataFrame cannot be an entry of a dict. Give its .to_numpy().")
    if hasattr(cells := plain_column(cells), "__array__") and np.ndim(cells):
        cells = np.asarray(cells)
        if cells.dtype.kind == "M":  # In nanoseconds, they would turn into integers.
            return cells.astype("datetime64[us]").tolist()
        if cells.dtype.kind in "biuf" or cells.dtype.name == "bfloat16":
            return cells
    elif not isinstance(cells, list | tuple | range):
        raise UserError(f"{name}: cannot read a {type(cells).__name__} as rows. {_fix(cells)}")
    if len(cells) and not _has_text(cells):
        try:
            array = np.asarray(cells.tolist() if isinstance(cells, np.ndarray) else cells)
            if array.dtype.kind in "biuf":
                return array
        except ValueError:
            pass  # rows of different lengths
    return [_plain(cell) for cell in cells]


def _fix(data: Any) -> str:
    if comes_from(data, "polars", "LazyFrame"):
        return "Give its .collect()."
    if comes_from(data, "datasets", "Dataset"):
        return "Pass it alone, after .add_column('label', y), or pass its columns."
    if hasattr(data, "toarray"):
        return "Give its .toarray()."
    return "Call it, and pass what it returns." if callable(data) else _ACCEPTED


def _plain(cell: Any) -> Any:
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell


def _has_text(cells: Any) -> bool:
    # NumPy would pad every text to the length of the longest, and unpack every picture.
    firsts = (c[0] if isinstance(c, list | tuple) and c else c for c in cells)
    return any(isinstance(first, str | bytes | Image) for first in firsts)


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
        held = [name for name, cells in self._columns.items() if _holds_arrays(cells)]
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
        labels = _label_array(self._columns.get("label"))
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


class _HeldArrays(ArraySource):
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


def _holds_arrays(cells: Any) -> bool:
    first = cells[:1]
    return len(first) > 0 and isinstance(first[0], np.ndarray | Image)


def _label_array(labels: Any) -> np.ndarray | None:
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
