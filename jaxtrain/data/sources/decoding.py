"""Text files as lines, in whatever encoding they were saved."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.files import File
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class TextFile:
    def __init__(self, file: File, encoding: str | None) -> None:
        self.file, self._given = file, encoding

    def __str__(self) -> str:
        return str(self.file)

    @cached_property
    def encoding(self) -> str:
        head = self.file.head()
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return encoding
        if self._given:
            return self._given
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 4:
            return "utf-16-be" if even > odd else "utf-16-le"
        if (
            head.startswith((b"PK\3\4", b"PAR1", b"\xd0\xcf\x11\xe0"))
            or even + odd > 8 + len(head) / 4
        ):
            raise UserError(f"{self} is not text. Give it the extension of its real format.")
        return "utf-8" if self._first_bad_line("utf-8") is None else self._legacy_encoding()

    @contextmanager
    def open(self, newline: str | None = "") -> Iterator[io.TextIOWrapper]:
        encoding = self.encoding
        try:
            with self.file.open() as stream:
                yield io.TextIOWrapper(stream, encoding, newline=newline)
        except UnicodeError:
            raise UserError(
                f"{self}, line {self._first_bad_line(encoding)} is not {encoding} text. "
                "Correct the line, or set data.encoding."
            ) from None

    def lines(self) -> Iterator[str]:
        """Every line, with its own line end."""
        with self.open() as stream:
            number = 0
            while line := stream.readline(limits.FIELD_CHARACTERS + 1):
                number += 1
                if len(line) > limits.FIELD_CHARACTERS:
                    raise too_long(f"{self}, line {number}")
                yield line

    def _pieces(self) -> Iterator[bytes]:
        with self.file.open() as stream:
            yield from iter(lambda: stream.read(1 << 20), b"")

    def _first_bad_line(self, encoding: str) -> int | None:
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
        try:
            for piece in self._pieces():
                line += decoder.decode(piece).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            return line + getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
        return None

    def _legacy_encoding(self) -> str:
        """Windows-1252, which includes Latin-1's letters, if the text looks Western European."""
        line = self._first_bad_line("utf-8")
        sample = next(piece for piece in self._pieces() if not piece.isascii())
        as_utf8 = sample.decode(errors="replace")
        broken = as_utf8.count("\ufffd")
        if len(re.findall(r"[^\0-\x7f]", as_utf8)) - broken >= broken:
            raise UserError(
                f"{self} is UTF-8 except at line {line}. Correct that line, or set data.encoding."
            )
        # Western accents stand alone or in pairs; other scripts make whole words of high bytes.
        runs = re.findall(rb"[\x80-\xff]+", sample)
        western = sum(len(run) for run in runs if len(run) > 2) < len(runs) / 4
        if not western or self._first_bad_line("cp1252"):
            from charset_normalizer import from_bytes

            guess = from_bytes(sample[:65536]).best()
            hint = f", perhaps to {guess.encoding}" if guess else ""
            raise UserError(f"{self}, line {line} is not UTF-8. Set data.encoding{hint}.")
        word = re.findall(rb"\w{0,20}[\x80-\xff]+\w{0,20}", sample)[0].decode("cp1252")
        log.warning(
            f"{self} is not UTF-8, so it is read as Windows-1252. "
            f"If {word!r} on line {line} looks wrong, set data.encoding."
        )
        return "cp1252"


def too_long(place: str) -> UserError:
    return UserError(
        f"{place} is over the limit of {limits.FIELD_CHARACTERS:,} characters for one line or "
        "cell. Look for a quote that is never closed, or split it."
    )
