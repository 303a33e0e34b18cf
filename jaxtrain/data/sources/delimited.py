"""CSV, TSV and their relatives."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.base import Chunk
from jaxtrain.data.sources.cells import in_blocks
from jaxtrain.data.sources.reader import SAMPLE_ROWS, Header, Reader, Record, find_header
from jaxtrain.data.sources.text_file import too_long
from jaxtrain.errors import UserError

_SEPARATORS = ",\t;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_PROPERLY_QUOTED = re.compile(r'[^"]*|"[^"]*(?:""[^"]*)*"')
_SAMPLE_CHARACTERS = 1_000_000
_WORTH_ARROW = 100_000  # cells in a block


class Delimited(Reader):
    follows = "separator", "quotes", "encoding", "header"

    @property
    def where(self) -> str:
        return f"{self.file}, line"

    def _lines(self) -> Iterator[str]:
        """The lines, with Excel's `sep=` line and a pasted code fence made blank."""
        fenced = False
        for number, line in enumerate(self.text.lines()):
            fenced = fenced or (number == 0 and line.startswith("```"))
            hint = number == 0 and _EXCEL_HINT.fullmatch(line)
            yield "\n" if hint or (fenced and line.startswith("```")) else line

    @cached_property
    def _top(self) -> list[str]:
        """The first lines, from the header on if its line is given."""
        lines, size = [], 0
        for line in islice(self._lines(), (self.options.header or 1) - 1, None):
            lines.append(line)
            size += len(line)
            if len(lines) == 5 * SAMPLE_ROWS or size > _SAMPLE_CHARACTERS:
                break
        if not any(line.strip() for line in lines):
            hint = " Check data.header." if self.options.header else ""
            raise UserError(f"{self.text} has no rows of data.{hint}")
        return lines

    @cached_property
    def separator(self) -> str:
        if self.options.separator:
            return self.options.separator
        if hint := _EXCEL_HINT.fullmatch(next(self.text.lines(), "")):
            return hint[1]
        usual = "\t" if self.file.suffix in (".tsv", ".tab") else ","
        scores = {separator: self._evenness(separator) for separator in _SEPARATORS}
        best = [s for s in _SEPARATORS if scores[s] == max(scores.values())]
        if not max(scores.values()):
            numbers = self._top[-1].split()
            spaced = len(numbers) > 1 and all(re.fullmatch(r"[-+.\deE]+", n) for n in numbers)
            return " " if spaced else usual
        if len(best) > 1 and "\t" not in best:
            # Decimal commas and `weight, kg` are why such files use another separator.
            if best == [",", ";"] and not re.search(r"\D,|,\D", self._top[-1]):
                return ";"
            raise UserError(
                f"{self.text} splits at both {best[0]!r} and {best[1]!r}. Set data.separator."
            )
        return "\t" if "\t" in best else best[0]

    def _evenness(self, separator: str) -> float:
        """The share of rows that split into one same number of cells, if that is over one."""
        best, is_tab = 0.0, separator == "\t"
        for quoted in (True, False) if is_tab else (True,):
            rows = _csv_reader(self._top, separator, quoted, skipinitialspace=not is_tab)
            widths = [len(row) for row in islice(rows, SAMPLE_ROWS) if "".join(row).strip()]
            counts = Counter(width for width in widths if width > 1)
            if counts and (widths[0] > 1 or max(counts.values()) > len(widths) / 2):
                # A separator that is in the first row too beats one that is only in the cells.
                best = max(best, max(counts.values()) / len(widths) + (widths[0] > 1) / 4)
        return best

    @cached_property
    def _quoted(self) -> bool:
        """Whether `"` quotes cells. In many TSVs it is only a character, often left unclosed."""
        if self.options.quotes is not None or self.separator != "\t":
            return self.options.quotes is not False
        widths, improper = Counter[int](), False
        for line in self._lines():
            if line.strip() and (widths or "\t" in line):
                cells = line.rstrip("\r\n").split("\t")
                widths[len(cells)] += 1
                if '"' in line and not improper:
                    improper = not all(map(_PROPERLY_QUOTED.fullmatch, cells))
        # Uneven lines mean that quotes hold line breaks or tabs.
        return len(widths) > 1 or not improper

    @cached_property
    def _padded(self) -> bool:
        """Whether a space follows each separator, as in `a, b, c`."""
        first = next((line for line in self._top if self.separator in line and line[0] != "#"), "")
        return self.separator == " " or f"{self.separator} " in first

    def _records(self, lines: Iterable[str], first: int, count: int) -> Iterator[Record]:
        """The rows that begin in the next `count` lines, which start at line `first`."""
        reader = _csv_reader(
            lines, self.separator, self._quoted, skipinitialspace=self._padded, strict=True
        )
        while reader.line_num < count:
            line = first + reader.line_num
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if "limit" in str(error):
                    raise too_long(f"{self.where} {line}") from None
                raise UserError(
                    f"{self.where} {line}: a cell opens with a quote that does not close at its "
                    "end. Correct it, or set data.quotes: false if quotes are ordinary text here."
                ) from None
            if cells is None:
                return
            # In a table of one column, `""` is a missing value and not an empty row.
            if any(map(str.strip, cells)) or cells == [""]:
                yield line, cells

    @cached_property
    def header(self) -> Header:
        first = self.options.header or 1
        lines = islice(self._lines(), first - 1, None)
        top = list(islice(self._records(lines, first, len(self._top)), SAMPLE_ROWS))
        if not any(cell.strip() for _, cells in top for cell in cells):
            raise UserError(f"{self.text} has no rows of data.")
        return find_header(top, self.options.header, self.where)

    def blocks(self) -> Iterator[Chunk]:
        first = self.header.line or 1
        numbered = islice(enumerate(self._lines(), 1), first - 1, None)
        rest = (line for _, line in numbered)
        heading = next(self._records(rest, first, 1))[1] if self.header.line else []
        for block in in_blocks(numbered, lambda item: len(item[1])):
            first, lines = block[0][0], [line for _, line in block]
            if chunk := self._plain_block(lines, first, heading):
                yield chunk
                continue
            # The last row may have a quoted line break, and so run on past the block.
            records = self._records(chain(lines, rest), first, len(lines))
            # Files that were joined end to end repeat their header.
            rows = [(n, self._fitted(c, n)) for n, c in records if c != heading or len(c) == 1]
            if rows:
                columns = zip(*(cells for _, cells in rows), strict=True)
                cells = dict(zip(self.header.names, columns, strict=True))
                yield Chunk(cells, self.where, [line for line, _ in rows])

    def _fitted(self, cells: Any, line: int) -> list[str]:
        names, unnamed = self.header.names, self.header.unnamed
        if len(cells) == len(names):
            return cells
        if any(map(str.strip, cells[len(names) :])) or not unnamed.issuperset(names[len(cells) :]):
            raise UserError(
                f"{self.where} {line} has {len(cells)} cell(s), not {len(names)}, when split at "
                f"{self.separator!r}. Correct the line, and put quotes round any cell that holds "
                f"{self.separator!r}; or set data.separator or data.header."
            )
        return (cells + [""] * len(names))[: len(names)]

    def _plain_block(self, lines: list[str], first: int, heading: Any) -> Chunk | None:
        """Many cells with nothing unusual about them, such as pixels, split by Arrow in bulk."""
        names, separator = self.header.names, self.separator
        if len(lines) * len(names) < _WORTH_ARROW or self._padded or not separator.isascii():
            return None
        text, blank = "".join(lines), f"{separator} \t\r\n"
        repeats_header = heading and separator.join(heading) in text
        if '"' in text or repeats_header or not all(line.strip(blank) for line in lines):
            return None
        from pyarrow import csv as arrow_csv

        content = text.encode()
        try:
            table = arrow_csv.read_csv(
                io.BytesIO(content),
                arrow_csv.ReadOptions(
                    block_size=len(content) + 1, column_names=names, use_threads=False
                ),
                arrow_csv.ParseOptions(delimiter=separator),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, "string")),
            )
        except ValueError:  # an uneven row, which the slow path will pad or report
            return None
        cells = dict(zip(names, table.combine_chunks().to_batches()[0].columns, strict=True))
        return Chunk(cells, self.where, range(first, first + len(lines)))


def _csv_reader(lines: Iterable[str], separator: str, quoted: bool, **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.FIELD_CHARACTERS))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting, **dialect)
