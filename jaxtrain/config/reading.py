"""The `data` keys that settle how a file is read. Each is detected when it is left out."""

import io
from typing import Literal

from pydantic import PositiveInt, field_validator

from jaxtrain.config.section import MayBeUrl, Section

SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
PLACES = frozenset({"images", "audio"})
"""The keys that say where files are, and not how to read them."""


class ReadOptions(Section):
    separator: str | None = None
    """The character between a table's cells."""
    quotes: bool | None = None
    """Whether `"` encloses cells; `false` reads it as an ordinary character."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a table's numbers."""
    date_order: Literal["day_first", "month_first"] | None = None
    """How to read a date such as 03/04/2020, where a column reads both ways."""
    encoding: str | None = None
    """A text file's encoding, such as `cp1252`."""
    header: PositiveInt | Literal[False] | None = None
    """The line that holds the column names, counted from 1, or `false` if there is none."""
    sheet: str | None = None
    """The worksheet of a workbook."""
    images: MayBeUrl | None = None
    """The folder or zip in which a table's image paths or ids are found."""
    audio: MayBeUrl | None = None
    """The folder or zip in which a table's audio paths or ids are found."""

    @field_validator("separator")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        value = SEPARATOR_NAMES.get(value or "", value)
        if value is not None and (len(value) != 1 or value in '"\r\n'):
            raise ValueError("a separator is one character, such as ';', or the word tab")
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), value or "utf-8")
        except LookupError:
            raise ValueError("not a known encoding; try utf-8, cp1252 or shift_jis") from None
        return value
