"""A data file as a stream of text."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from jaxtrain.config.decoding import detect_encoding, is_utf8, warn_of_cp1252
from jaxtrain.data.sources import limits
from jaxtrain.data.sources.files import File
from jaxtrain.errors import UserError

_PIECE = 1 << 20  # bytes
_OTHER_FORMATS = (b"PK\3\4", b"PAR1", b"\xd0\xcf\x11\xe0")  # .xlsx, .parquet, .xls
_BYTE_ORDER_MARKS = {
    "utf_8_sig": (codecs.BOM_UTF8,),
    "utf_32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf_16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class TextFile:
    def __init__(self, file: File, encoding: str | None, is_format_1: bool = False) -> None:
        self.file, self._given = file, encoding
        self._detect = _encoding_in_format_1 if is_format_1 else detect_encoding

    def __str__(self) -> str:
        return str(self.file)

    @cached_property
    def _stated(self) -> str | None:
        """The encoding that a byte-order mark gives, or else `data.encoding`."""
        start = self.file.head(4)
        marked = (name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks))
        return next(marked, self._given)

    @cached_property
    def encoding(self) -> str:
        if self._stated:
            return self._stated
        sample = self._sample()
        found = self._detect(sample)
        text = sample.decode(found or "utf_8", "replace")
        if sample.startswith(_OTHER_FORMATS) or text.count("\0") > 8 + len(text) / 4:
            raise UserError(
                f"{self} is not text. Give it the extension of its real format, or, if it is "
                "text, set data.encoding."
            )
        if not found:
            raise self._undecodable("UTF-8")
        if found == "cp1252":
            warn_of_cp1252(self, sample, "set data.encoding")
        return found

    def head(self, size: int = 65536) -> str:
        """The text of the first `size` bytes, to tell a format by. No encoding is refused yet."""
        head = self.file.head(size)
        sample = _whole_characters(head) if len(head) == size else head
        if encoding := self._stated or self._detect(sample):
            return head.decode(encoding, "replace")
        return head.replace(b"\0", b"").decode(errors="replace")  # Its ASCII still shows.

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
            lines = iter(partial(stream.readline, limits.FIELD_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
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
        return _whole_characters(sample + rest) if len(rest) == 256 else sample + rest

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


def _encoding_in_format_1(sample: bytes) -> str:
    """Its runs may have trained on files that `detect_encoding` refuses, or reads another way."""
    head = sample[:65536]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf_16_be" if even > odd else "utf_16_le"
    return "utf_8" if is_utf8(sample) else "cp1252"


def _whole_characters(content: bytes) -> bytes:
    """Cut within its last 256 bytes, where that splits no character of UTF-8 or UTF-16."""
    has_nuls = 0 in content[-256:]

    def risks(at: int) -> tuple[int, ...]:
        in_utf8 = 0x80 <= content[at] <= 0xBF
        in_pair = any(0xDC <= byte <= 0xDF for byte in content[at : at + 2])  # of surrogates
        return in_utf8 and not has_nuls, at % 2, in_pair, in_utf8

    return content[: min(range(len(content) - 256, len(content) - 1), key=risks)]


def too_long(place: str) -> UserError:
    return UserError(
        f"{place} is over the limit of {limits.FIELD_CHARACTERS:,} characters for one line or "
        "cell. Look for a quote that is never closed, or split it."
    )
