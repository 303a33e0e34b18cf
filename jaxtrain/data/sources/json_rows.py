"""JSON Lines, and JSON files that hold a list of records or a table of columns."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources import limits
from jaxtrain.data.sources.block import Block, in_batches
from jaxtrain.data.sources.decoding import TextFile
from jaxtrain.data.sources.files import File
from jaxtrain.data.sources.header import Header
from jaxtrain.errors import UserError

_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]+|(?://|```)[^\n]*\n?)*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_DECODER = json.JSONDecoder(strict=False)


class JsonRows:
    header = Header(0, [])  # each record names its own columns

    def __init__(self, file: File, options: ReadOptions) -> None:
        self.text = TextFile(file, options.encoding)

    def blocks(self) -> Iterator[Block]:
        with self.text.open(newline=None) as stream:
            values = _Scanner(stream, str(self.text))
            items = iter(values)
            top = list(islice(items, 2))
            whole = len(top) == 1 and not values.in_list and self.text.file.suffix == ".json"
            if whole and (rows := _rows_inside(top[0][2], str(self.text))) is not None:
                unit, records = "record", ((n, 0, row) for n, row in enumerate(rows, 1))
                yield from self._blocks(records, unit)
            else:
                yield from self._blocks(chain(top, items), "line")

    def _blocks(self, items: Iterator[tuple[int, int, Any]], unit: str) -> Iterator[Block]:
        where = f"{self.text}, {unit}"
        for batch in in_batches(items, lambda item: item[1]):
            rows = [_record(value, f"{where} {place}") for place, _, value in batch]
            names = dict.fromkeys(name for row in rows for name in row)
            cells = {name: [row.get(name) for row in rows] for name in names}
            places = [place for place, _, _ in batch]
            yield Block(cells, where, places)


def _record(value: Any, place: str) -> dict[str, Any]:
    """A row's cells. An object within it gives columns such as `user.age`."""
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise UserError(
            f'{place} is not an object. Write each row like {{"text": "a", "label": 1}}.'
        )
    row: dict[str, Any] = {}
    for key, cell in value.items():
        if isinstance(cell, dict) and cell:
            row |= {f"{key.strip()}.{name}": inner for name, inner in _record(cell, place).items()}
        else:
            row[key.strip()] = cell
    return row


def _rows_inside(value: Any, name: str) -> list[Any] | None:
    """The rows of a file that is one object, or None if that object is itself the only row."""
    if not isinstance(value, dict) or not value or "messages" in value:
        return None
    if all(
        isinstance(value.get(key), list) for key in ("columns", "data")
    ):  # pandas' orient="split"
        names = [str(column) for column in value["columns"]]
        if all(isinstance(row, list) and len(row) == len(names) for row in value["data"]):
            return [dict(zip(names, row, strict=True)) for row in value["data"]]
    parts = list(value.values())
    tables = [k for k, v in value.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(tables) > 1:
        raise UserError(
            f"{name} has several tables: {', '.join(tables)}. Save each in its own file."
        )
    if tables:
        return value[tables[0]]
    if all(isinstance(part, list) for part in parts):
        if len({len(part) for part in parts}) > 1:
            raise UserError(f"{name}: the columns differ in length.")
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    if all(isinstance(part, dict) for part in parts):
        index = dict.fromkeys(key for part in parts for key in part)
        if all(key.isdigit() for key in index):  # pandas' default: {column: {index: cell}}
            return [{column: cells.get(key) for column, cells in value.items()} for key in index]
        return parts
    return None


class _Scanner:
    """Yields the line, size and value of each item of a top-level list, or each top-level value.

    `json.load` would hold the whole file in memory.
    """

    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._at, self._line = "", 0, 1
        self.in_list = False

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        open_list = False
        while mark := self._next_mark():
            if mark == ("]" if open_list else "["):
                self.in_list, open_list = True, not open_list
                self._advance(self._at + 1)
            else:
                value, end = self._value()
                yield self._line, end - self._at, value
                self._advance(end)
        if open_list:
            raise UserError(f"{self._name} ends before its list does. Copy it again.")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        unread = len(self._text) - self._at
        if unread > limits.JSON_CHARACTERS:
            raise UserError(
                f"{self._name}, line {self._line} starts a record that is over the limit of "
                f"{limits.JSON_CHARACTERS:,} characters. Save the rows as JSON Lines."
            )
        more = self._stream.read(max(1 << 20, unread))  # doubling keeps the retries linear
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _next_mark(self) -> str:
        while True:
            gap = _BETWEEN_VALUES.match(self._text, self._at)
            assert gap
            skipped = gap.end() - self._at
            if gap.end() < len(self._text) or not self._read_more():
                self._advance(self._at + skipped)
                return self._text[self._at : self._at + 1]

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                cut_off = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (cut_off and self._read_more()):
                    start = "" if line == self._line else f", in the record from line {self._line}"
                    problem = f"line {line} is not valid JSON{start}: {error.msg}"
                    raise UserError(f"{self._name}, {problem}. Correct or remove it.") from None
            except (RecursionError, ValueError):
                problem = "nests too deeply or has too long a number. Remove it"
                raise UserError(f"{self._name}, line {self._line} {problem}.") from None
        if _SURROGATE_ESCAPE.search(self._text, self._at, end):
            # Half an emoji, left by cutting a text short, cannot be encoded or tokenised.
            text = json.dumps(value, ensure_ascii=False)
            value = json.loads(re.sub("[\ud800-\udfff]", "\ufffd", text))
        return value, end
