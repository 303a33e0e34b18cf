"""Which encoding a config or a data file was saved in."""

import codecs
import logging
import re

log = logging.getLogger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
"""Left to choose from all that it knows, the library takes Western text for cp1250."""


def detect_encoding(data: bytes) -> str | None:
    """The name of the codec for these bytes, which end with a whole character, if one fits."""
    # The library scores text as prose. It takes the UTF-8 of `the €3 was good` for cp1252, and
    # that of a column of `£5` for UTF-16, even after a byte-order mark.
    if data.startswith(codecs.BOM_UTF8):
        return "utf_8_sig"
    if is_utf8(data) and not _may_be_utf16(data):
        return "utf_8"
    from charset_normalizer import from_bytes

    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=0.5).best()
    return match.encoding if match else None


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _may_be_utf16(data: bytes) -> bool:
    """That is often valid UTF-8 too, but it has many NULs, and one beside every line break."""
    return data.count(0) > len(data) / 50 and not re.search(rb"(?<!\0)\n(?!\0)", data)


def warn_of_cp1252(name: object, data: bytes, fix: str) -> None:
    """Other 8-bit encodings fit it too, so show a word by which the user can tell."""
    found = re.search(rb"\w{0,20}[\x80-\xff]+\w{0,20}", data)
    word = (found[0] if found else data[:20]).decode("cp1252", "replace")
    log.warning(
        f"{name} is not UTF-8, so it is read as Windows-1252. If {word!r} looks wrong, {fix}."
    )
