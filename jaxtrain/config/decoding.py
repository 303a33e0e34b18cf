"""Which encoding a config or a data file was saved in."""

import logging
import math
import re

from charset_normalizer import CharsetMatch, from_bytes

log = logging.getLogger(__name__)

MARKED = ("utf_8_sig", "utf_16", "utf_32")
"""The answers that come from a byte-order mark, and so are certain."""


def detect_encoding(sample: bytes) -> str | None:
    """The name of the codec for these bytes, which end with a whole character, if one fits."""
    # Left to choose from all that it knows, the library takes Western text for cp1250.
    known = ["utf_8", "utf_16", "utf_32", "cp1252"]
    if b"\0" in sample:  # almost any bytes are valid UTF-16
        known += ["utf_16_le", "utf_16_be"]
    matches = from_bytes(
        sample,
        cp_isolation=known,
        threshold=math.inf,  # its score is for prose, and rejects a column of `£5`
        preemptive_behaviour=False,  # `encoding: cp1252` in the text is not about this file
    )
    # That score also puts cp1252 above UTF-8 for `€3`, so `best()` will not do.
    match = min(matches, key=_oddness, default=None)
    if match is None:
        return None
    return "utf_8_sig" if match.bom and match.encoding == "utf_8" else match.encoding


def _oddness(match: CharsetMatch) -> tuple[bool, int, bool]:
    """A wrong reading has rarer characters, which are longer in UTF-8, or is full of NULs."""
    text = str(match)
    return not match.bom, len(text.encode()) + 3 * text.count("\0"), match.encoding != "utf_8"


def warn_of_cp1252(name: object, sample: bytes, fix: str) -> None:
    """Other 8-bit encodings fit it too, so show a word by which the user can tell."""
    word = re.findall(rb"\w{0,20}[\x80-\xff]+\w{0,20}", sample)[0].decode("cp1252")
    log.warning(
        f"{name} is not UTF-8, so it is read as Windows-1252. If {word!r} looks wrong, {fix}."
    )
