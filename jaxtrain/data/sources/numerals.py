"""Numbers as people type them: `1,234.5`, `1.234,5`, `1e-3`, or a word for a missing one."""

import math
import re
import unicodedata
from typing import Any

import numpy as np

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", ".", "\\n"}
_USUALLY_MISSING = _MISSING | {word.upper() for word in _MISSING} | {"None"}


def _pattern(decimal: str, groups: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+"
    digits = rf"(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[+-]?(?:(?:{digits})(?:e[+-]?\d+)?|inf(?:inity)?)", re.ASCII)


_PATTERNS = {".": _pattern(".", ", '"), ",": _pattern(",", ". '")}


def parse_number(text: str, decimal: str) -> float | None:
    """The value with this decimal mark, NaN if it is missing, or None if it is not a number."""
    text = text.strip()
    if len(text) > 64:
        return None
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2212", "-")
    if text in _MISSING:
        return math.nan
    if not _PATTERNS[decimal].fullmatch(text):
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
