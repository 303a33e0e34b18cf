"""The tables and columns of pandas, polars, Arrow, NumPy and `datasets`, as arrays and lists."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxtrain.data.sources.arrow import PANDAS_INDEX, as_in_pandas
from jaxtrain.data.sources.tensors import comes_from, untensored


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
        return [
            (field.name, as_in_pandas(cells, field))
            for field, cells in zip(frame.schema, frame.columns, strict=True)
            if not field.name.startswith(PANDAS_INDEX)
        ]
    return frame.items()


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
            return as_in_pandas(table[0], table.field(0))
        # NumPy would round large ids to floats, for the sake of a NaN or for lack of 128 bits.
        is_exact = cells.dtype.is_integer() and not cells.null_count() and "128" not in kind
        is_array = is_exact or cells.dtype.is_float() or kind == "Array"
        return cells.to_numpy() if is_array else cells.to_list()
    if comes_from(cells, "pyarrow") and hasattr(cells, "null_count"):
        return as_in_pandas(cells)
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
