"""Dates and times, as files spell them and as `str` spells Python's own."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal
from weakref import WeakKeyDictionary

from jaxtrain.data.encoders.amounts import most_strays
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.cells import is_missing
from jaxtrain.data.splits import Subset, read
from jaxtrain.errors import UserError

DateOrder = Literal["day_first", "month_first"]
_Proof = DateOrder | Literal["either"] | None

_TIME = re.compile(
    r"(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)? ?(?:z|utc|gmt)?"
    r"(?:([+-])(\d\d):?(\d\d)?)?(?: [a-z]{3,4})?"
)
_YEAR_FIRST = re.compile(r"(\d{4})(?:([-/.])(\d{1,2})\2(\d{1,2})|[-/](\d\d))(?:[ t_,]+(.+))?")
_YEAR_LAST = re.compile(r"(\d{1,2})([-/.])(\d{1,2})\2(\d{4}|\d\d)(?:[ t_,]+(.+))?")
_COMPACT = re.compile(r"((?:1[89]|20)\d\d)(\d\d)(\d\d)")
_QUARTER = re.compile(r"(\d{4})[- :]?q([1-4])")
_WEEK = re.compile(r"(\d{4})-(\d\d)-(\d\d)/\d{4}-\d\d-\d\d")
_MONTH_NAME = re.compile(r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")
_orders: WeakKeyDictionary[Source, dict[str, _Proof]] = WeakKeyDictionary()


def parse_date(text: str, order: DateOrder | None) -> float | None:
    """Seconds since 1970 in UTC, which a time with no offset is taken to be in; or None."""
    text = text.strip().lower()
    with suppress(ValueError, OverflowError):
        if match := _YEAR_FIRST.fullmatch(text):
            return _seconds(int(match[1]), match[3] or match[5], match[4] or "1", match[6])
        if match := _COMPACT.fullmatch(text) or _WEEK.fullmatch(text):
            return _seconds(int(match[1]), match[2], match[3], None)
        if match := _QUARTER.fullmatch(text):
            return _seconds(int(match[1]), str(3 * int(match[2]) - 2), "1", None)
        if match := _year_last(text):
            day, month = match.group(1, 3) if order == "day_first" else match.group(3, 1)
            return _seconds(_full_year(int(match[4])), month, day, match[5])
        if _TIME.fullmatch(text):
            return _seconds(1970, "1", "1", text)
        has_year = re.search(r"\d{4}|\d\D+\d\d", text)
        if len(text) < 48 and has_year and _MONTH_NAME.search(text):
            # The defaults and the zones are fixed, since dateutil's depend on the date and machine.
            moment = _parser().parse(
                text.upper(), datetime(1970, 1, 1), tzinfos=lambda name, offset: offset or 0
            )
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def holds_dates(counts: Mapping[str, int]) -> bool:
    filled = {text: count for text, count in counts.items() if not is_blank_date(text)}
    strays, allowed = 0, most_strays(sum(filled.values()))
    for text, count in filled.items():
        if parse_date(text, "day_first") is None and parse_date(text, "month_first") is None:
            strays += count
            if strays > allowed:
                return False
    return bool(filled)


def is_blank_date(text: str) -> bool:
    return is_missing(text) or text.startswith("0000-00-00")  # As MySQL writes one.


def date_order(source: Source, column: str) -> DateOrder | None:
    """What the column's own dates prove, or else the table's. None if no date depends on it."""
    if isinstance(source, Subset):  # Which rows are held out must not decide it.
        source = source.whole
    if (own := _proven(source, column)) != "either":
        return own
    others = (name for name, kind in source.columns.items() if kind == "text")
    if len(proven := {_proven(source, name) for name in others} - {"either", None}) == 1:
        return "day_first" if "day_first" in proven else "month_first"
    raise UserError(
        f"{source.name}: every date in {column!r} reads both day first and month first. Set "
        "data.date_order to day_first or month_first."
    )


def _proven(source: Source, column: str) -> _Proof:
    known = _orders.setdefault(source, {})
    if column not in known:
        known[column] = _search_for_order(source, column)
    return known[column]


def _search_for_order(source: Source, column: str) -> _Proof:
    found: _Proof = None
    for rows in read(source, [column]):
        matches = (_year_last(text.strip().lower()) for text in dict.fromkeys(rows.texts(column)))
        for match in filter(None, matches):
            first, second = int(match[1]), int(match[3])
            if max(first, second) > 12:
                return "day_first" if first > 12 else "month_first"
            if match[2] == ".":  # Dates with dots never put the month first.
                return "day_first"
            found = found if first == second else "either"
    return found


def _year_last(text: str) -> re.Match[str] | None:
    match = _YEAR_LAST.fullmatch(text)
    is_version = match and match[2] == "." and len(match[4]) == 2 and len(match[1] + match[3]) < 4
    return None if is_version else match


def _seconds(year: int, month: str, day: str, time: str | None) -> float | None:
    midnight = datetime(year, int(month), int(day), tzinfo=UTC).timestamp()
    if time is None:
        return midnight
    if not (match := _TIME.fullmatch(time)) or int(match[1]) > 24 or int(match[2]) > 59:
        return None
    hour = int(match[1]) % 12 + 12 * (match[4] == "p") if match[4] else int(match[1])
    ahead = (60 * int(match[6] or 0) + int(match[7] or 0)) * (-1 if match[5] == "-" else 1)
    seconds = float((match[3] or "0").replace(",", "."))
    return midnight + 3600 * hour + 60 * (int(match[2]) - ahead) + seconds


def _full_year(year: int) -> int:
    """By POSIX's rule, which does not depend on the current year."""
    return year if year > 99 else year + (1900 if year >= 69 else 2000)


@cache
def _parser() -> Any:
    from dateutil import parser

    class Years(parser.parserinfo):
        def convertyear(self, year: int, century_specified: bool = False) -> int:
            return _full_year(year)

    return parser.parser(Years())
