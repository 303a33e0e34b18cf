"""Excel workbooks."""

import datetime
import io
import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

from jaxtrain.data.sources.base import Chunk
from jaxtrain.data.sources.cells import as_text, in_blocks
from jaxtrain.data.sources.files import check_expansion
from jaxtrain.data.sources.reader import SAMPLE_ROWS, Header, Reader, Record, find_header
from jaxtrain.errors import UserError, did_you_mean

log = logging.getLogger(__name__)


class Workbook(Reader):
    follows = "sheet", "header"

    @contextmanager
    def _open(self, *, formulas: bool = False) -> Iterator[Any]:
        import openpyxl

        with self.file.open() as stream:
            content = io.BytesIO(stream.read())
        try:
            members = zipfile.ZipFile(content).infolist()
            check_expansion(self.file, self.file.size, sum(m.file_size for m in members))
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                book = openpyxl.load_workbook(content, read_only=True, data_only=not formulas)
            with closing(book):
                yield book
        except UserError:
            raise
        except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError, OSError) as error:
            raise UserError(
                f"{self.file} cannot be read as a workbook ({error}). "
                "Save it again as .xlsx, with no password."
            ) from None

    @cached_property
    def _sheet(self) -> str:
        with self._open() as book:
            wanted, titles = self.options.sheet, [sheet.title for sheet in book.worksheets]
            if wanted and wanted not in titles:
                hint = did_you_mean(wanted, titles)
                raise UserError(f"data.sheet: {self.file} has no sheet {wanted!r}. {hint}")
            if wanted:
                return wanted
            widths = {
                sheet.title: [
                    sum(c is not None for c in cells) for _, cells in islice(_records(sheet), 20)
                ]
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
            }
        filled = [title for title, rows in widths.items() if rows]
        # A sheet of notes has one column.
        tables = [title for title in filled if sum(n > 1 for n in widths[title]) > 1] or filled
        if not tables:
            raise UserError(f"{self.file} has no rows of data.")
        if len(tables) > 1:
            raise UserError(
                f"{self.file} has several tables. Set data.sheet to one of: {', '.join(tables)}."
            )
        if len(filled) > 1:
            log.info(f"{self.file}: reading the sheet {tables[0]!r}. data.sheet chooses another.")
        return tables[0]

    @property
    def _where(self) -> str:
        return f"{self.file}, sheet {self._sheet}, row"

    @cached_property
    def header(self) -> Header:
        first = self.options.header or 1
        with self._open() as book:
            records = (record for record in _records(book[self._sheet]) if record[0] >= first)
            top = [(n, [as_text(c) for c in cells]) for n, cells in islice(records, SAMPLE_ROWS)]
            self._check_formulas(book[self._sheet])
        if not top:
            raise UserError(f"{self.file} has no rows of data.")
        width = max(len(cells) for _, cells in top)
        top = [(n, cells + [""] * (width - len(cells))) for n, cells in top]
        return find_header(top, self.options.header, self._where)

    def _check_formulas(self, sheet: Any) -> None:
        """A program that writes formulas leaves out their results, which would look empty."""
        with self._open(formulas=True) as book:
            book[self._sheet].reset_dimensions()
            rows = zip(book[self._sheet].iter_rows(), sheet.iter_rows(), strict=False)
            for typed, computed in islice(rows, SAMPLE_ROWS):
                for cell, result in zip(typed, computed, strict=False):
                    if cell.data_type == "f" and result.value is None and result.data_type == "n":
                        raise UserError(
                            f"{self._where} {cell.row}: the formula in {cell.coordinate} has no "
                            "result. Open the workbook in a spreadsheet program and save it."
                        )

    def blocks(self) -> Iterator[Chunk]:
        names = self.header.names
        with self._open() as book:
            records = (r for r in _records(book[self._sheet]) if r[0] > self.header.line)
            for block in in_blocks(records, lambda record: 16 * len(record[1])):
                for number, row in block:
                    if len(row) > len(names):
                        raise UserError(
                            f"{self._where} {number} has a cell to the right of the table. "
                            "Name its column, or delete it."
                        )
                cells = {
                    name: [row[column] if column < len(row) else None for _, row in block]
                    for column, name in enumerate(names)
                }
                yield Chunk(cells, self._where, [number for number, _ in block])


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut rows off
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [_plain(cell) for cell in row]
        while cells and not as_text(cells[-1]).strip():
            cells.pop()
        if cells:
            yield number, cells


def _plain(cell: Any) -> Any:
    is_date = isinstance(cell, datetime.datetime) and cell.time() == datetime.time()
    return cell.date() if is_date else cell
