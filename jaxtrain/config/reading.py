"""The `data` keys that settle how a file is read. Each is detected when it is left out."""

from typing import Literal

from pydantic import PositiveInt

from jaxtrain.config.section import Section


class ReadOptions(Section):
    separator: str | None = None
    """The character between a table's cells."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a table's numbers."""
    encoding: str | None = None
    """A text file's encoding, such as `cp1252`."""
    header: PositiveInt | Literal[False] | None = None
    """The line that holds the column names, counted from 1, or `false` if there is none."""
    sheet: str | None = None
    """The worksheet of a workbook."""
    images: str | None = None
    """The folder in which a table's image paths or ids are found."""
