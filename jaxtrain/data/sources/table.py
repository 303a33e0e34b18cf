"""One or more table files, of any format, read as one source."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.source import ColumnKind, column_key
from jaxtrain.data.sources.block import Block, as_text
from jaxtrain.data.sources.delimited import Delimited
from jaxtrain.data.sources.files import File, hash_files
from jaxtrain.data.sources.header import Header
from jaxtrain.data.sources.image_names import ImageFinder, image_columns, may_name_images
from jaxtrain.data.sources.json_rows import JsonRows
from jaxtrain.data.sources.parquet import Parquet
from jaxtrain.data.sources.streamed import Outline, StreamedSource
from jaxtrain.data.sources.survey import decimal_marks
from jaxtrain.data.sources.workbook import Workbook
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)


class Reader(Protocol):
    def __init__(self, file: File, options: ReadOptions) -> None: ...

    @property
    def header(self) -> Header: ...

    def blocks(self) -> Iterator[Block]: ...


READERS: dict[str, type[Reader]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".data", ".dat"), Delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), JsonRows),
    **dict.fromkeys((".parquet", ".pq"), Parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), Workbook),
}
_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt", re.IGNORECASE)


class TableSource(StreamedSource):
    def __init__(self, name: str, files: Sequence[File], options: ReadOptions) -> None:
        self.name, self.files, self._options = name, files, options
        self._readers = [READERS.get(file.suffix, Delimited)(file, options) for file in files]
        self.paths = [file.path for file in files]
        self._last_row: tuple[str, str] = ("", "")

    @cached_property
    def fingerprint(self) -> str:
        options = {key: getattr(self._options, key) for key in ReadOptions.model_fields}
        settings = {k: v for k, v in options.items() if v is not None and k != "images"}
        return hash_files([*self.files, *self._named_images()], settings)

    def _named_images(self) -> Iterator[File]:
        if self._finders:
            for block in self.blocks():
                for column, finder in self._finders.items():
                    yield from filter(None, map(finder.look_up, block.texts(column)))

    @cached_property
    def _finders(self) -> dict[str, ImageFinder]:
        if not may_name_images(self.files[0], self._options):
            return {}
        first = next(self._readers[0].blocks(), None)
        return image_columns(first, self.files[0], self._options) if first else {}

    def blocks(self) -> Iterator[Block]:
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
            name: "image" if name in self._finders else tally.kind(name)
            for name, tally in tallies.items()
        }
        for name, kind in list(kinds.items()):
            leads = name == next(iter(kinds))
            if name in unnamed and leads and kind == "number" and not tallies[name].marks:
                del kinds[name]  # the row numbers that pandas and R write
        if self._options.decimal:
            return Outline(rows, kinds, dict.fromkeys(kinds, self._options.decimal))
        # Where semicolons separate cells, 1.234 is as likely to be a thousand and more.
        european = getattr(self._readers[0], "separator", "") == ";"
        return Outline(rows, kinds, decimal_marks(tallies, None if european else "."))
