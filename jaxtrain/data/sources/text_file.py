"""A data file as a stream of text."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from jaxtrain.config.decoding import MARKED, detect_encoding, warn_of_cp1252
from jaxtrain.data.sources import limits
from jaxtrain.data.sources.files import File
from jaxtrain.errors import UserError

_PIECE = 1 << 20  # bytes
_OTHER_FORMATS = (b"PK\3\4", b"PAR1", b"\xd0\xcf\x11\xe0")  # .xlsx, .parquet, .xls


class TextFile:
    def __init__(self, file: File, encoding: str | None) -> None:
        self.file, self._given = file, encoding

    def __str__(self) -> str:
        return str(self.file)

    @cached_property
    def encoding(self) -> str:
        sample = self._sample()
        found = detect_encoding(sample)
        if self._given and found not in MARKED:
            return self._given
        text = sample.decode(found or "utf-8", "replace")
        if sample.startswith(_OTHER_FORMATS) or text.count("\0") > 8 + len(text) / 4:
            raise UserError(f"{self} is not text. Give it the extension of its real format.")
        if not found or (found == "cp1252" and not _is_western(sample)):
            raise self._undecodable("UTF-8")
        if found == "cp1252":
            warn_of_cp1252(self, sample, "set data.encoding")
        return found

    @contextmanager
    def open(self, newline: str | None = "") -> Iterator[io.TextIOWrapper]:
        encoding = self.encoding
        try:
            with self.file.open() as stream:
                yield io.TextIOWrapper(stream, encoding, newline=newline)
        except UnicodeError:
            raise self._undecodable(encoding) from None

    def lines(self) -> Iterator[str]:
        """Every line, with its own line end."""
        with self.open() as stream:
            number = 0
            while line := stream.readline(limits.FIELD_CHARACTERS + 1):
                number += 1
                if len(line) > limits.FIELD_CHARACTERS:
                    raise too_long(f"{self}, line {number}")
                yield line

    def _sample(self) -> bytes:
        """The file's start, and the first piece that is not ASCII, however late it comes."""
        with self.file.open() as stream:
            pieces = iter(lambda: stream.read(_PIECE), b"")
            sample = next(pieces, b"")
            if sample.isascii():
                sample += next((piece for piece in pieces if not piece.isascii()), b"")
            rest = stream.read(256)
        return sample + (rest[: _character_start(rest)] if len(rest) == 256 else rest)

    def _undecodable(self, encoding: str) -> UserError:
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
        try:
            with self.file.open() as stream:
                while piece := stream.read(_PIECE):
                    line += decoder.decode(piece).count("\n")
        except UnicodeError as error:
            line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
        return UserError(
            f"{self}, line {line} is not {codecs.lookup(encoding).name.upper()} text. "
            "Correct the line, or set data.encoding."
        )


def _character_start(content: bytes) -> int:
    """Where a cut splits no character, be it of UTF-8, UTF-16 or UTF-32."""

    def risks(at: int) -> tuple[int, ...]:
        in_utf8 = 0x80 <= content[at] <= 0xBF
        in_pair = any(0xDC <= byte <= 0xDF for byte in content[at : at + 2])  # of surrogates
        return in_utf8 and 0 not in content, at % 2, in_pair, at % 4, in_utf8

    return min(range(len(content) - 1), key=risks)


def _is_western(sample: bytes) -> bool:
    """Whether bytes that fit cp1252 are neither another script nor damaged UTF-8."""
    # Western accents stand alone or in pairs; other scripts make whole words of high bytes.
    # So does a mangled quotation mark, but that stands within or against a word in ASCII.
    runs = re.findall(rb"([A-Za-z0-9]?)([\x80-\xff]+)(?=([A-Za-z0-9]?))", sample)
    as_utf8 = re.findall(r"[^\0-\x7f]", sample.decode(errors="replace"))
    in_words = sum(
        len(run) for before, run, after in runs if len(run) > (3 if before or after else 2)
    )
    return in_words < len(runs) / 4 and as_utf8.count("\ufffd") > len(as_utf8) / 2


def too_long(place: str) -> UserError:
    return UserError(
        f"{place} is over the limit of {limits.FIELD_CHARACTERS:,} characters for one line or "
        "cell. Look for a quote that is never closed, or split it."
    )
