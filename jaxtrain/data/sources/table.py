"""One or more table files, of any format, read as one source."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Protocol

from jaxtrain.config.reading import PLACES, ReadOptions
from jaxtrain.data.source import ColumnFacts, ColumnKind, Source, column_key
from jaxtrain.data.sources.column_chunk import ColumnChunk, as_text
from jaxtrain.data.sources.delimited import Delimited
from jaxtrain.data.sources.files import File, hash_files
from jaxtrain.data.sources.header import Header
from jaxtrain.data.sources.json_rows import JsonRows
from jaxtrain.data.sources.media import IMAGES, MEDIA, Medium
from jaxtrain.data.sources.media_names import file_columns, may_name, named_files
from jaxtrain.data.sources.media_places import FileFinder, of_own_split
from jaxtrain.data.sources.parquet import Parquet
from jaxtrain.data.sources.streamed import Outline, StreamedSource
from jaxtrain.data.sources.workbook import Workbook
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)


class Reader(Protocol):
    follows: ClassVar[tuple[str, ...]]
    """The keys of `options` that it uses."""

    def __init__(self, file: File, options: ReadOptions) -> None: ...

    @property
    def header(self) -> Header: ...

    def blocks(self) -> Iterator[ColumnChunk]: ...


READERS: dict[str, type[Reader]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".data", ".dat"), Delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), JsonRows),
    **dict.fromkeys((".parquet", ".pq"), Parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), Workbook),
}
_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt", re.IGNORECASE)


class TableSource(StreamedSource):
    _is_format_1 = False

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
        self._readers = [READERS.get(file.suffix, Delimited)(file, options) for file in files]
        self.paths = [file.path for file in files]
        self._last_row: tuple[str, str] = ("", "")

    @cached_property
    def fingerprint(self) -> str:
        options = {key: getattr(self.options, key) for key in ReadOptions.model_fields}
        settings = {k: v for k, v in options.items() if v is not None and k not in PLACES}
        return hash_files([*self.files, *named_files(self.blocks(), self._finders)], settings)

    @cached_property
    def _finders(self) -> dict[str, FileFinder]:
        table, options = self.files[0], self.options
        media = [each for each in self._media if may_name(each, table, options)]
        first = next(self._readers[0].blocks(), None) if media else None
        finders: dict[str, FileFinder] = {}
        inputs = None if self._is_format_1 else self.inputs
        for medium in media:
            found = file_columns(medium, first, table, options, inputs) if first else {}
            for column, finder in found.items():
                blocks = (block for reader in self._readers for block in reader.blocks())
                names = (
                    n for block in blocks if column in block.cells for n in block.texts(column)
                )
                is_named, may_change = bool(getattr(options, medium.option)), not self._is_format_1
                finders[column] = of_own_split(finder, table, names, is_named, may_change)
        return finders

    def blocks(self) -> Iterator[ColumnChunk]:
        known: dict[str, str] = {}
        for file, reader in zip(self.files, self._readers, strict=True):
            seen: dict[str, str] = {}
            for block in reader.blocks():
                # Later files may spell and order the same columns another way.
                names = (
                    [n if n in known.values() else known.get(column_key(n), n) for n in block.cells]
                    if known
                    else list(block.cells)
                )
                seen |= {column_key(n): n for n in names if n not in reader.header.unnamed}
                cells = dict(zip(names, block.cells.values(), strict=True))
                yield replace(block, cells=cells, finders=self._finders)
                self._last_row = (block.locate(-1), as_text(next(iter(cells.values()), [""])[-1]))
            if known and seen and seen.keys() != known.keys() and not isinstance(reader, JsonRows):
                odd = ", ".join((seen | known)[key] for key in sorted(seen.keys() ^ known.keys()))
                raise UserError(
                    f"{file} and {self.files[0]} do not have the same columns; only one has {odd}. "
                    "Name files that are parts of one table."
                )
            known = seen | known

    @cached_property
    def outline(self) -> Outline:
        rows, tallies = self.survey()
        place, first_cell = self._last_row
        if _TOTALS.fullmatch(first_cell.strip()):
            log.warning(
                f"{place} starts with {first_cell!r} and is read as an example. "
                "If it is a row of totals, delete it."
            )
        unnamed = frozenset().union(*(reader.header.unnamed for reader in self._readers))
        tallies = {n: t for n, t in tallies.items() if not (n in unnamed and t.is_empty)}
        kinds: dict[str, ColumnKind] = {
            name: self._finders[name].medium.kind if name in self._finders else tally.kind(name)
            for name, tally in tallies.items()
        }
        for name, kind in list(kinds.items()):
            leads = name == next(iter(kinds))
            if name in unnamed and leads and kind == "number" and not tallies[name].marks:
                del kinds[name]  # the row numbers that pandas and R write
        # Where semicolons separate cells, 1.234 is as likely to mean 1234.
        european = getattr(self._readers[0], "separator", "") == ";"
        return Outline(rows, kinds, self.decimals(tallies, None if european else "."), tallies)

    def followed_options(self) -> set[str]:
        places = {medium.option for medium in self._media}
        return {key for reader in self._readers for key in reader.follows} | places

    def in_format_1(self) -> Source:
        earlier = TableSource(self.name, self.files, self.options, [IMAGES])
        earlier._is_format_1 = True
        for reader in earlier._readers:
            if isinstance(reader, Parquet):
                reader.as_stored = True
        return earlier

    def about(self, column: str) -> ColumnFacts:
        facts, first = super().about(column), self._readers[0]
        if isinstance(first, Parquet):
            return facts._replace(is_padded=True, names=first.label_names.get(column, ()))
        return facts

    def categorical(self) -> Collection[str]:
        first = self._readers[0]
        return first.categorical() if isinstance(first, Parquet) else ()
