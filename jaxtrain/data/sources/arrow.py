"""Arrow's columns as plain values, with the types that pandas stores in them."""

import json
import logging
from functools import cache
from typing import Any

PANDAS_INDEX = "__index_level_"
_warn_once = cache(logging.getLogger(__name__).warning)


def from_arrow(column: Any) -> Any:
    """Numbers as a NumPy array, and anything else as a list."""
    from pyarrow import types

    if types.is_floating(column.type) or (types.is_integer(column.type) and not column.null_count):
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()


def as_in_pandas(column: Any, field: Any = None) -> Any:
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
