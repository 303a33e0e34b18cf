"""One or more table files, of any format, read as one source."""

import io
import logging
import re
import string
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from jaxtrain.config.reading import PLACES, ReadOptions
from jaxtrain.data.sources.base import Chunk, ColumnFacts, Outline, Source, column_key
from jaxtrain.data.sources.cells import as_text
from jaxtrain.data.sources.delimited import Delimited
from jaxtrain.data.sources.files import File, hash_files
from jaxtrain.data.sources.json_rows import JsonRows
from jaxtrain.data.sources.media import IMAGES, MEDIA, FileFinder, Medium, file_columns, named_files
from jaxtrain.data.sources.parquet import Parquet
from jaxtrain.data.sources.reader import Reader
from jaxtrain.data.sources.survey import ColumnKind, decimal_marks
from jaxtrain.data.sources.text_file import TextFile
from jaxtrain.data.sources.workbook import Workbook
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)

READERS: dict[str, type[Reader]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".data", ".dat"), Delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), JsonRows),
    **dict.fromkeys((".parquet", ".pq"), Parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), Workbook),
}
_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt", re.IGNORECASE)


class TableSource(Source):
    def __init__(
        self,
        name: str,
        files: Sequence[File],
        options: ReadOptions,
        media: Sequence[Medium] = MEDIA,
    ) -> None:
        """`media` are the kinds of file that its columns may name."""
        self._media = media
        self.name, self.files, self.options = name, files, options
        self.paths = [file.path for file in files]
        self._last_row: tuple[str, str] = ("", "")

    @cached_property
    def _readers(self) -> list[Reader]:
        readers = [
            READERS.get(file.suffix, Delimited)(file, self.options, self.is_format_1)
            for file in self.files
        ]
        for reader in readers if self.is_decoded_as_format_1 else ():
            reader.text = TextFile(reader.file, self.options.encoding, is_format_1=True)
        return readers

    @cached_property
    def fingerprint(self) -> str:
        options = {key: getattr(self.options, key) for key in ReadOptions.model_fields}
        settings = {k: v for k, v in options.items() if v is not None and k not in PLACES}
        return hash_files([*self.files, *named_files(self.blocks(), self._finders)], settings)

    @cached_property
    def _finders(self) -> dict[str, FileFinder]:
        return file_columns(self._media, self._readers, self.inputs)

    def blocks(self) -> Iterator[Chunk]:
        known: dict[str, str] = {}
        for file, reader in zip(self.files, self._readers, strict=True):
            seen: dict[str, str] = {}
            spelt = set(known.values())
            for block in reader.blocks():
                # Later files may spell and order the same columns another way.
                names = [n if n in spelt else known.get(column_key(n), n) for n in block.cells]
                seen |= {column_key(n): n for n in names if n not in reader.header.unnamed}
                cells = dict(zip(names, block.cells.values(), strict=True))
                block.cells, block.finders = cells, self._finders
                yield block
                self._last_row = (block.place(-1), as_text(next(iter(cells.values()), [""])[-1]))
            if known and seen and seen.keys() != known.keys() and not isinstance(reader, JsonRows):
                odd = ", ".join((seen | known)[key] for key in sorted(seen.keys() ^ known.keys()))
                raise UserError(
                    f"{file} and {self.files[0]} do not have the same columns; only one has {odd}. "
                    "Name files that are parts of one table."
                )
            known = seen | known

    @cached_property
    def outline(self) -> Outline:
        rows, surveys = self.survey()
        place, first_cell = self._last_row
        if _TOTALS.fullmatch(first_cell.strip()):
            log.warning(
                f"{place} starts with {first_cell!r} and is read as an example. "
                "If it is a row of totals, delete it."
            )
        unnamed = frozenset().union(*(reader.header.unnamed for reader in self._readers))
        surveys = {n: t for n, t in surveys.items() if not (n in unnamed and t.is_empty)}
        kinds: dict[str, ColumnKind] = {
            name: self._finders[name].medium.kind if name in self._finders else survey.kind(name)
            for name, survey in surveys.items()
        }
        for name, survey in surveys.items():
            if name not in unnamed or kinds[name] != "number" or survey.marks:
                break
            del kinds[name]  # the row numbers that pandas and R write first
        # Where semicolons separate cells, 1.234 is as likely to mean 1234.
        european = getattr(self._readers[0], "separator", "") == ";"
        decimals = decimal_marks(surveys, self.options.decimal, None if european else ".")
        return Outline(rows, kinds, decimals, surveys)

    def followed_options(self) -> set[str]:
        places = {medium.option for medium in self._media}
        return {key for reader in self._readers for key in reader.follows} | places

    def in_format_1(self) -> Source:
        return self._changed(is_format_1=True, _media=[IMAGES])

    def about(self, column: str) -> ColumnFacts:
        facts, first = super().about(column), self._readers[0]
        if isinstance(first, Parquet):
            return facts._replace(is_padded=True, names=first.label_names.get(column, ()))
        return facts

    def categorical(self) -> Collection[str]:
        first = self._readers[0]
        return first.categorical() if isinstance(first, Parquet) else ()


def is_named_table(file: File, options: ReadOptions) -> bool:
    """Whether its extension, or the config, says that it is a table."""
    return bool(file.suffix in READERS or options.separator or options.header is not None)


def is_tab_table(text: TextFile) -> bool:
    """Excel saves tab-separated tables as `.txt`."""
    head = io.StringIO(text.head(), newline=None).readlines()
    lines = [line for line in head[:-1] if line.strip(string.whitespace)]
    tabs = {line.lstrip("\t").count("\t") for line in lines[:50]}
    return len(lines) > 1 and len(tabs) == 1 and tabs != {0}
