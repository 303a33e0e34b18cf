"""Other libraries' tables, columns and tensors, as NumPy's arrays and Python's lists.

pandas, polars, Arrow, `datasets`, PyTorch and TensorFlow are recognised without importing them.
"""

import json
import logging
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

PANDAS_INDEX = "__index_level_"
_warn_once = cache(logging.getLogger(__name__).warning)


def comes_from(value: Any, library: str, name: str = "") -> bool:
    """Whether its class, or one that it inherits from, is the library's, and has that name."""
    return any(
        kind.__module__.partition(".")[0] == library and name in ("", kind.__name__)
        for kind in type(value).__mro__
    )


def untensored(value: Any) -> Any:
    """A tensor as an array, wherever it is held. Anything else is left as it is."""
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        value = value.detach().cpu()
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    if hasattr(value, "numpy") and comes_from(value, "tensorflow"):
        return value.numpy()
    return value


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def is_frame(data: Any) -> bool:
    return (
        (hasattr(data, "iloc") and hasattr(data, "columns"))
        or comes_from(data, "polars", "DataFrame")
        or (comes_from(data, "pyarrow") and hasattr(data, "column_names"))
        or (isinstance(data, np.ndarray) and data.ndim == 1 and bool(data.dtype.names))
    )


def frame_columns(frame: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(frame, np.ndarray):
        return [(name, frame[name]) for name in frame.dtype.names or ()]
    if comes_from(frame, "polars"):
        return frame.to_dict().items()
    if comes_from(frame, "pyarrow"):
        return arrow_columns(frame)
    return frame.items()


def arrow_columns(table: Any, as_stored: bool = False) -> list[tuple[str, Any]]:
    """Without pandas' index. `as_stored` leaves a period its ordinal, and an interval its ends."""
    return [
        (field.name, from_arrow(cells) if as_stored else _as_in_pandas(cells, field))
        for field, cells in zip(table.schema, table.columns, strict=True)
        if not field.name.startswith(PANDAS_INDEX)
    ]


def categorical_columns(x: Any) -> set[str]:
    """Those of a table or a dict whose type is a set of categories that have no order."""
    if comes_from(x, "pyarrow") and is_frame(x):
        types = {field.name: field.type for field in x.schema}
    else:
        columns = x.items() if isinstance(x, dict) or comes_from(x, "pandas", "DataFrame") else ()
        types = {name: getattr(cells, "dtype", None) for name, cells in columns}
    return {str(name).strip() for name, kind in types.items() if not getattr(kind, "ordered", True)}


def category_orders(*parts: Any) -> list[list[str]]:
    """Of each ordered categorical among pandas' tables and columns."""
    held = (part for part in parts if comes_from(part, "pandas"))
    types = (kind for part in held for kind in (part.dtypes if is_frame(part) else [part.dtype]))
    return [[*map(str, kind.categories)] for kind in types if getattr(kind, "ordered", False)]


def named_parts(y: Any) -> dict[str, Any]:
    """A table's columns, or a Series by its own name."""
    if is_frame(y):
        return {str(name).strip(): cells for name, cells in frame_columns(y)}
    is_named = comes_from(y, "pandas", "Series") or comes_from(y, "polars", "Series")
    return {y.name.strip(): y} if is_named and y.name and isinstance(y.name, str) else {}


def index_levels(rows: Any) -> dict[str, Any]:
    """Of a DataFrame or a Series, if it says more than each row's position."""
    if not (comes_from(rows, "pandas") and hasattr(rows, "iloc")):
        return {}
    names = rows.index.names
    if names == [None] and np.array_equal(rows.index, np.arange(len(rows))):
        return {}
    return {str(name or "index"): rows.index.get_level_values(n) for n, name in enumerate(names)}


def plain_column(cells: Any) -> Any:
    """With None or NaN for each missing value. What is no library's column is left as it is."""
    if comes_from(cells, "datasets", "Column"):
        return untensored(cells[:])
    if comes_from(cells, "polars", "Series"):
        kind = cells.dtype.base_type().__name__
        if kind == "Extension":
            table = cells.to_frame().to_arrow()
            return _as_in_pandas(table[0], table.field(0))
        # NumPy would round large ids to floats, for the sake of a NaN or for lack of 128 bits.
        is_exact = cells.dtype.is_integer() and not cells.null_count() and "128" not in kind
        is_array = is_exact or cells.dtype.is_float() or kind == "Array"
        return cells.to_numpy() if is_array else cells.to_list()
    if comes_from(cells, "pyarrow") and hasattr(cells, "null_count"):
        return _as_in_pandas(cells)
    if isinstance(cells, np.ma.MaskedArray) and np.ma.is_masked(cells):
        is_numeric = cells.dtype.kind in "biuf"
        return (cells * 1.0).filled(np.nan) if is_numeric else cells.tolist()
    if hasattr(cells, "isna") and not (
        isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf"
    ):
        # pandas has several kinds of missing value.
        return [None if absent else cell for cell, absent in zip(cells, cells.isna(), strict=True)]
    return cells


def in_another_order(x: Any, y: Any) -> bool:
    """Whether two pandas objects hold the same rows, but one has been sorted or shuffled."""
    if not (comes_from(x, "pandas") and hasattr(x, "iloc") and hasattr(y, "iloc")):
        return False
    return len(x) == len(y) and not x.index.equals(y.index) and bool(x.index.isin(y.index).all())


def from_arrow(column: Any) -> Any:
    """Numbers as a NumPy array, and anything else as a list."""
    from pyarrow import types

    if types.is_floating(column.type) or (types.is_integer(column.type) and not column.null_count):
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()


def _as_in_pandas(column: Any, field: Any = None) -> Any:
    """Like `from_arrow`, but a period is `2020Q1` and an interval `(1, 2]`, as in a CSV file.

    They are stored as an ordinal, and as two ends. Until pandas has registered those types with
    Arrow, only the column's `field` names them.
    """
    from pyarrow import types

    kind = column.type.value_type if types.is_dictionary(column.type) else column.type
    marks = getattr(field, "metadata", None) or {}
    name = getattr(kind, "extension_name", None) or marks.get(b"ARROW:extension:name", b"").decode()
    if name not in ("pandas.period", "pandas.interval"):
        return from_arrow(column)
    settings = json.loads(marks.get(b"ARROW:extension:metadata") or kind.__arrow_ext_serialize__())
    cells = column.to_pylist()
    try:
        texts = map(str, _restored([cell for cell in cells if cell is not None], settings))
    except (ImportError, ValueError) as error:
        _warn_once(  # The column may not even be used.
            f"The column {getattr(field, 'name', '')!r} is a {name}, which pandas cannot read here "
            f"({str(error)[:60]}). It is read as it is stored, unlike in a DataFrame. If the model "
            "uses it, install the pandas that wrote it, or save it as text."
        )
        return from_arrow(column)
    return [None if cell is None else next(texts) for cell in cells]


def _restored(cells: list[Any], settings: dict[str, str]) -> Any:
    import pandas as pd

    if "freq" in settings:
        return pd.PeriodIndex.from_ordinals(cells, freq=settings["freq"])
    ends = [(cell["left"], cell["right"]) for cell in cells]
    return pd.IntervalIndex.from_tuples(ends, settings["closed"])
