"""Data handed over from Python: arrays, lists, a dict, a DataFrame or an iterable."""

import logging
import os
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image

from jaxtrain.data.sources.arrays import MaybeBatches
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.cells import with_fields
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
from jaxtrain.data.sources.in_memory import ColumnSource, HeldArrays, holds_arrays, label_array
from jaxtrain.data.sources.iterables import ReadOnce, read_once
from jaxtrain.data.sources.media import MEDIA, Medium
from jaxtrain.data.sources.media_names import ROWS_JUDGED, are_paths
from jaxtrain.data.sources.spool import Spool
from jaxtrain.errors import UserError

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
        targets = label_array(labels.get("label"))
        arrays = HeldArrays(name, rows, targets, weights=_weights(weights, len(rows), name))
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
    names_inputs = isinstance(x, Mapping) and any(map(holds_arrays, columns.values()))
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
    may_clash = isinstance(x, Mapping) and any(holds_arrays(cells) for _, cells in entries)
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
