"""Cells as values, texts, numbers or lists, however people type them, and rows in blocks."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, TypeVar

import numpy as np

from jaxtrain.data.sources import limits
from jaxtrain.errors import UserError

LARGEST = float(np.finfo(np.float32).max)
_SPREAD = "translation", "chosen", "rejected"
Row = TypeVar("Row")
NUMBER_TYPES = (int, float, Decimal, np.number)
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", ".", "\\n"}
_USUALLY_MISSING = _MISSING | {word.upper() for word in _MISSING} | {"None"}
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_NUMPY = re.compile(
    rf"({_QUOTED.pattern})|\b(?:array|np\.\w+)(?=\()|,\s*dtype=[^)]*|(?<=[]}})])(\s+)(?=[\[{{a])",
    re.DOTALL,
)
"""Outside quotes: what NumPy puts around its values, and the gaps where it leaves out a comma."""


def with_fields(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Objects of texts become a column for each key, such as `translation.fr`, as in JSON."""
    columns: dict[str, Any] = {}
    for name, column in cells.items():
        objects = column if name in _SPREAD and isinstance(column, list) else []
        if {*map(type, objects)} - {type(None)} == {dict}:
            keys = dict.fromkeys(key for each in objects for key in each or ())
            columns |= {f"{name}.{k}": [each and each.get(k) for each in objects] for k in keys}
        else:
            columns[name] = column
    return columns


def as_list(cells: Any) -> list[Any]:
    if isinstance(cells, np.ndarray):
        return cells.tolist()
    return cells.to_pylist() if hasattr(cells, "to_pylist") else list(cells)


def as_text(cell: Any) -> str:
    """A typed value as one would type it: 3.0 is `3`, and a missing value is empty."""
    if isinstance(cell, float | np.floating):
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else str(cell)


def as_texts(cells: Any) -> list[str]:
    # NumPy's own scalars print a float32 without the noise that widening it adds.
    cells = cells if getattr(cells, "dtype", None) == np.float32 else as_list(cells)
    return [cell if type(cell) is str else as_text(cell) for cell in cells]


def as_numbers(cells: Any, decimal: str | None, name: Callable[[int], str]) -> np.ndarray:
    """`decimal` is None where the file leaves the mark open. `name` says which cell a row's is."""
    numbers: np.ndarray | None = None
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf" and cells.ndim == 1:
        numbers = cells.astype(np.float64)
    elif decimal == ".":
        numbers = plain_numbers(cells)
    if numbers is None:
        numbers = _numbers_one_by_one(as_list(cells), decimal, name)
    if (huge := np.abs(numbers) > LARGEST).any():
        row = int(huge.argmax())
        size = "infinite" if np.isinf(numbers[row]) else f"too large, at {numbers[row]:g}"
        raise UserError(f"{name(row)} is {size}. Correct the cell, or empty it.")
    return numbers


def _numbers_one_by_one(
    cells: list[Any], decimal: str | None, name: Callable[[int], str]
) -> np.ndarray:
    known = {"True": 1.0, "TRUE": 1.0, "true": 1.0, "False": 0.0, "FALSE": 0.0, "false": 0.0}
    numbers = np.empty(len(cells))
    for row, cell in enumerate(cells):
        if isinstance(cell, float | np.number):
            numbers[row] = cell
        elif isinstance(cell, int | Decimal):
            numbers[row] = float(Decimal(cell))  # too large a one becomes infinite
        else:
            if (text := as_text(cell)) not in known:
                known[text] = _number(text, decimal, name, row)
            numbers[row] = known[text]
    return numbers


def _number(text: str, decimal: str | None, name: Callable[[int], str], row: int) -> float:
    readings = [n for mark in decimal or ".," if (n := parse_number(text, mark)) is not None]
    if readings and (readings[0] == readings[-1] or math.isnan(readings[0])):
        return readings[0]
    found = f"{name(row)} holds {text[:60]!r}"
    if readings:
        raise UserError(
            f"{found}, which may be {readings[0]:g} or {readings[1]:g}. "
            "Set data.decimal to '.' or ','."
        )
    if any(parse_number(text, mark) is not None for mark in ".,"):
        raise UserError(
            f"{found}, but the decimal mark is {decimal!r}. Correct the cell or data.decimal."
        )
    raise UserError(
        f"{found}, which is not a number. Correct the cell or empty it, or remove a row of "
        "units or notes. If this is an input that holds categories, list it in data.categorical."
    )


def in_blocks(rows: Iterable[Row], size: Callable[[Row], int]) -> Iterator[list[Row]]:
    """Rows in lists that are bounded both in number and in total size."""
    block, total = [], 0
    for row in rows:
        block.append(row)
        total += size(row)
        if len(block) == limits.CHUNK_ROWS or total >= limits.CHUNK_BYTES:
            yield block
            block, total = [], 0
    if block:
        yield block


def _number_pattern(decimal: str, groups: str) -> re.Pattern[str]:
    """Such as `1,234.5`, `1.234,5` or `1e-3`."""
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+"
    digits = rf"(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[+-]?(?:(?:{digits})(?:e[+-]?\d+)?|inf(?:inity)?)", re.ASCII)


_NUMBER_PATTERNS = {".": _number_pattern(".", ", '"), ",": _number_pattern(",", ". '")}


def parse_number(text: str, decimal: str) -> float | None:
    """The value with this decimal mark, NaN if it is missing, or None if it is not a number."""
    text = text.strip()
    if len(text) > 64:
        return None
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2212", "-")
    if text in _MISSING:
        return math.nan
    if not _NUMBER_PATTERNS[decimal].fullmatch(text):
        return None
    return float(re.sub("[, ']" if decimal == "." else "[. ']", "", text).replace(",", "."))


def is_missing(text: str) -> bool:
    """Whether it stands for no value, among numbers or dates."""
    return text.strip().lower() in _MISSING


def is_number(text: str) -> bool:
    values = (parse_number(text, decimal) for decimal in ".,")
    return any(value is not None and not math.isnan(value) for value in values)


def plain_numbers(cells: Any) -> np.ndarray | None:
    """The fast path: a whole column of strings at once, or None if any needs a closer look."""
    if hasattr(cells, "to_pylist"):
        try:
            return np.array(cells.cast("float64"))
        except ValueError:
            cells = cells.to_pylist()
    try:
        if "_" in "".join(cells):  # Python would read 1_0 as 10
            return None
        return np.array(["nan" if c in _USUALLY_MISSING else c for c in cells], np.float64)
    except (ValueError, TypeError):
        return None


def parse_literal(text: str) -> Any:
    """The list or object that `text` spells, in JSON or as Python or NumPy print it, or None.

    Nothing is run.
    """
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    between = _QUOTED.sub("", text)[1:-1]
    if text[0] == "[" and not re.search(r"""[][{}'"]""", between) and between == text[1:-1]:
        return [item.strip() for item in between.split("," if "," in between else None)]
    if text[0] == "[" and not between.strip():  # NumPy leaves out the commas.
        text = f"[{','.join(_QUOTED.findall(text))}]"
    text = _NUMPY.sub(lambda match: match[1] or ("," if match[2] else ""), text)
    failures = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    with suppress(*failures), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(text)
        return value if isinstance(value, list | dict) else None
    return None
