"""Which encoding a config or a data file was saved in."""

import logging
import re

from charset_normalizer import from_bytes

log = logging.getLogger(__name__)

_WIDE = re.compile(rb"\0\n|\n\0|\0.\0")
"""UTF-16 has a NUL beside every line break and Latin letter."""


def detect_encoding(data: bytes) -> str | None:
    """The name of the codec for these bytes, which end with a whole character, if one fits."""
    # The library scores text as prose. It takes the UTF-8 of `the €3 was good` for cp1252, a column
    # of `£5` for UTF-16, and, left to choose from all that it knows, Western text for cp1250.
    is_wide = 0 in data and _WIDE.search(data)
    if not is_wide and is_utf8(data):
        return "utf_8_sig"
    unmarked = ["utf_16_le", "utf_16_be", "utf_8"] if is_wide else ["cp1252"]
    match = from_bytes(data, cp_isolation=["utf_16", "utf_32", *unmarked], threshold=0.5).best()
    return match.encoding if match else None


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def warn_of_cp1252(name: object, data: bytes, fix: str) -> None:
    """Other 8-bit encodings fit it too, so show a word by which the user can tell."""
    found = re.search(rb"\w{0,20}[\x80-\xff]+\w{0,20}", data)
    word = (found[0] if found else data[:20]).decode("cp1252", "replace")
    log.warning(
        f"{name} is not UTF-8, so it is read as Windows-1252. If {word!r} looks wrong, {fix}."
    )
