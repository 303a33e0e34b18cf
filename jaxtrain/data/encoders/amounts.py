"""Columns of numbers, plain or with one unit: `106kg`, `$24K`, `USD 142`, `12 %`, `10,40,599`."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import median
from typing import NamedTuple

import numpy as np

from jaxtrain.data.encoders.base import Fitted
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.sources.cells import LARGEST, NUMBER_TYPES, as_text, is_missing, parse_number
from jaxtrain.data.splits import read, spread
from jaxtrain.errors import UserError

_CURRENCY = (
    r"[a-z]{0,2}[$€£¥₹₩₽₺₫₦₱]|rs\.?|rp|rm|usd|eur|gbp|inr|jpy|cny|cad|aud|chf|brl|rub|aed|pkr|zar"
)
_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<currency>{_CURRENCY}) ?)?(?P<digits>-?\.?\d(?:[\d.,' ]*\d)?)"
    r"(?P<after>-?) ?(?P<unit>[%+$€£¥₹₽°]?(?:[^\W\d_]{1,12}[23]?(?:[/ .][^\W\d_]{1,8}[23]?)?\.?)?)"
)
_DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):(\d\d):(\d\d(?:\.\d+)?)")
_THREE_DECIMALS = re.compile(r"\d\.\d{3}")
_LAKHS = re.compile(r"-?\d{1,2}(,\d{2})+,\d{3}(\.\d+)?")
_SCALES = {"k": 1e3, "m": 1e6, "mm": 1e6, "b": 1e9, "bn": 1e9, "million": 1e6, "billion": 1e9}
_SCALES |= {"lakh": 1e5, "lac": 1e5, "crore": 1e7, "cr": 1e7}
_ORDINALS = {"st", "nd", "rd", "th"}


class _Parts(NamedTuple):
    sign: int
    digits: str
    currency: str
    unit: str

    def value(self, decimal: str | None) -> float:
        values = (parse_number(self.digits, mark) for mark in (",." if decimal == "," else ".,"))
        return self.sign * next(value for value in values if value is not None)


class NumberFormat(Fitted):
    """How train wrote a column's numbers. It resolves ambiguous cells in later files."""

    decimal: str | None = None
    unit: str | None = None
    """None for plain numbers, which the source reads."""
    scaled: bool = False
    """Whether K and M are thousands and millions, and not units."""
    doubtful: str | None = None
    """A price such as `$1.250`, if no cell showed what its point means."""

    @classmethod
    def of_column(cls, source: Source, column: str) -> "NumberFormat":
        plain = cls(decimal=source.about(column).decimal)
        if source.columns[column] != "text":
            return plain
        sample = read(spread(source, 20_000), [column])
        counts = Counter(text for rows in sample for text in rows.texts(column))
        return cls.of_amounts(counts, source.options.decimal) or plain

    @classmethod
    def of_amounts(cls, counts: Mapping[str, int], decimal: str | None) -> "NumberFormat | None":
        """For a column with these cells, if they are numbers that share one unit."""
        found = amounts_among(counts)
        filled = sum(count for text, count in counts.items() if not is_missing(text))
        if not found or filled - found.total() > most_strays(filled):
            return None
        scaled = any(parts.currency for parts in found) or _has_multipliers(found, decimal)
        units = {_unit(parts, scaled) for parts in found} - {""}
        if len(units) > 1:
            return None
        unit = "".join(units)
        if unit == "day" and not any("day" in text.lower() for text in counts):
            return None  # They are times on a clock.
        is_open = not decimal and all(_THREE_DECIMALS.fullmatch(parts.digits) for parts in found)
        is_doubtful = is_open and re.fullmatch(_CURRENCY, unit)
        doubtful = next(filter(_parts, counts)) if is_doubtful else None
        mark = decimal or _decimal_mark(found, unit)
        return cls(decimal=mark, unit=unit, scaled=scaled, doubtful=doubtful)

    def doubts(self, column: str) -> Iterator[str]:
        if self.doubtful:
            yield (
                f"In {column!r}, {self.doubtful!r} is read as "
                f"{self._value(self.doubtful, self.decimal):g}. If that is wrong, set "
                f"data.decimal: '{',' if self.decimal == '.' else '.'}'."
            )

    def read(self, rows: Chunk, column: str) -> np.ndarray:
        """As float64, with NaN where a value is missing."""
        if self.unit is None:
            return rows.numbers(column, self.decimal)
        numbers, known = np.empty(len(rows)), dict[str, float | None]()
        for index, cell in enumerate(rows.values(column)):
            if isinstance(cell, NUMBER_TYPES):
                value: float | None = float(cell)
            else:
                if (text := as_text(cell)) not in known:
                    known[text] = self._value(text, rows.source.options.decimal or self.decimal)
                value = known[text]
            if value is None or abs(value) > LARGEST:
                raise UserError(
                    f"{rows.locate(index)}: {column!r} holds {as_text(cell)[:60]!r}, where the "
                    f"training data has {self.describe('numbers')}. Correct the cell, or empty it."
                )
            numbers[index] = value
        return numbers

    def can_read(self, text: str) -> bool:
        return self._value(text, self.decimal) is not None

    def describe(self, noun: str = "number") -> str:
        notes = [f"in {self.unit}"] * bool(self.unit) + ["decimal comma"] * (self.decimal == ",")
        return f"{noun} ({', '.join(notes)})" if notes else noun

    def _value(self, text: str, decimal: str | None) -> float | None:
        if not re.search(r"\d", text):  # Such as `unknown`.
            return math.nan
        if (parts := _parts(text)) is None or _unit(parts, self.scaled) not in ("", self.unit):
            return None
        return parts.value(decimal) * (_SCALES.get(parts.unit, 1) if self.scaled else 1)


def most_strays(cells: int) -> int:
    """How many cells of another sort a column may have, and still be read by its type."""
    return max(cells > 5, cells // 20)


def amounts_among(counts: Mapping[str, int]) -> Counter[_Parts]:
    found: Counter[_Parts] = Counter()
    for text, count in counts.items():
        if len(text) < 40 and (parts := _parts(text)):
            found[parts] += count
    return found


def _parts(text: str) -> _Parts | None:
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("\u2212", "-")
    if duration := _DURATION.fullmatch(text):  # As pandas and Python write one.
        days, hours, minutes, seconds = (float(part or 0) for part in duration.groups())
        days += (hours + minutes / 60 + seconds / 3600) / 24
        return _Parts(-1 if days < 0 else 1, f"{abs(days):.15f}", "", "day")
    in_brackets = text[:1] + text[-1:] == "()"  # Accounting notation for a negative.
    match = _AMOUNT.fullmatch(text[1:-1] if in_brackets else text)
    if not match or match["unit"] in _ORDINALS or (match["after"] and match["unit"]):
        return None
    digits = match["digits"]
    digits = digits.replace(",", "") if _LAKHS.fullmatch(digits) else digits
    if all(parse_number(digits, mark) is None for mark in ".,"):
        return None
    unit = match["unit"].rstrip(".")
    if len(unit) > 2 and "/" not in unit:
        unit = unit.removesuffix("s")  # 1 month, 2 months
    sign = -1 if in_brackets or "-" in (match["sign"], match["after"]) else 1
    return _Parts(sign, digits, (match["currency"] or "").rstrip("."), unit)


def _has_multipliers(found: Counter[_Parts], decimal: str | None) -> bool:
    """Whether M is a million, say, and not the unit of the whole column."""
    suffixes = {parts.unit for parts in found} - {""}
    if not suffixes or not suffixes <= _SCALES.keys() or suffixes == {"m", "mm"}:
        return False
    if len(suffixes) > 1 or suffixes == {"k"}:
        return True
    # Beside 1.2 lakh, a bare 1.5 is in lakhs too, and a bare 85,000 is not.
    mark, sizes = decimal or _decimal_mark(found, ""), defaultdict[str, list[float]](list)
    for parts in found:
        if size := abs(parts.value(mark)):
            sizes[parts.unit].append(size)
    bare, suffixed = sizes[""], sizes[suffix := suffixes.pop()]
    return bool(bare and suffixed) and median(bare) > median(suffixed) * _SCALES[suffix] ** 0.5


def _unit(parts: _Parts, scaled: bool) -> str:
    return parts.currency + ("" if scaled and parts.unit in _SCALES else parts.unit)


def _decimal_mark(found: Counter[_Parts], unit: str) -> str:
    for mark, other in (".,", ",."):
        if any(parse_number(parts.digits, other) is None for parts in found):
            return mark
    # Only values such as 1.250 are left. Few prices have three decimals, but fuel's do: 3.459.
    is_price = re.fullmatch(_CURRENCY, unit) and not any(parts.unit in _SCALES for parts in found)
    is_unit_price = all(_THREE_DECIMALS.fullmatch(parts.digits) for parts in found) and (
        sum(parts.digits.endswith(("0", "99")) for parts in found) < len(found) / 2
    )
    has_points = any("." in parts.digits for parts in found)
    return "," if is_price and has_points and not is_unit_price else "."
