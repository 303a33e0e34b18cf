"""JSON Lines, and JSON files that hold a list of records or a table of columns."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.base import Chunk
from jaxtrain.data.sources.cells import in_blocks
from jaxtrain.data.sources.reader import Reader
from jaxtrain.errors import UserError

_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]+|(?://|```)[^\n]*\n?)*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_DECODER = json.JSONDecoder(strict=False)


class _Item(NamedTuple):
    place: int
    value: Any
    size: int = 0
    in_list: bool = False


class JsonRows(Reader):
    follows = ("encoding",)

    def blocks(self) -> Iterator[Chunk]:
        with self.text.open(newline=None) as stream:
            items = _items(stream, str(self.text))
            top = list(islice(items, 2))
            whole = len(top) == 1 and not top[0].in_list and self.file.suffix == ".json"
            if whole and (rows := _rows_inside(top[0].value, str(self.text))) is not None:
                yield from self._blocks((_Item(*row) for row in enumerate(rows, 1)), "record")
            else:
                yield from self._blocks(chain(top, items), "line")

    def _blocks(self, items: Iterator[_Item], unit: str) -> Iterator[Chunk]:
        where = f"{self.text}, {unit}"
        for block in in_blocks(items, lambda item: item.size):
            rows = [_record(item.value, f"{where} {item.place}") for item in block]
            names = dict.fromkeys(name for row in rows for name in row)
            cells = {name: [row.get(name) for row in rows] for name in names}
            yield Chunk(cells, where, [item.place for item in block])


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
    if all(isinstance(value.get(key), list) for key in ("columns", "data")):  # pandas' "split"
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


def _items(stream: IO[str], name: str) -> Iterator[_Item]:
    """Each item of a top-level list, or each top-level value, with its line.

    `json.load` would hold the whole file in memory, and tell no record's line.
    """
    text, at, line, in_list = "", 0, 1, False
    while True:
        gap = _BETWEEN_VALUES.match(text, at)
        assert gap
        start, first = gap.end(), line + gap[0].count("\n")
        try:
            if text.startswith("]" if in_list else "[", start):
                in_list, end = not in_list, start + 1
            else:
                value, end = _parse(text, start)
                yield _Item(first, value, end - start, in_list)
            at, line = end, first + text.count("\n", start, end)
        except json.JSONDecodeError as error:
            cut_off = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            if cut_off and len(text) - at > limits.JSON_CHARACTERS:
                raise UserError(
                    f"{name}, line {first} starts a record that is over the limit of "
                    f"{limits.JSON_CHARACTERS:,} characters. Save the rows as JSON Lines."
                ) from None
            # Doubling keeps the retries linear.
            if cut_off and (more := stream.read(max(1 << 20, len(text) - at))):
                text, at = text[at:] + more, 0
            elif start < len(text):
                bad = first + text.count("\n", start, error.pos)
                record = "" if bad == first else f", in the record from line {first}"
                problem = f"line {bad} is not valid JSON{record}: {error.msg}"
                raise UserError(f"{name}, {problem}. Correct or remove it.") from None
            elif in_list:
                raise UserError(f"{name} ends before its list does. Copy it again.") from None
            else:
                return
        except (RecursionError, ValueError):
            problem = "nests too deeply or has too long a number. Remove it"
            raise UserError(f"{name}, line {first} {problem}.") from None


def _parse(text: str, start: int) -> tuple[Any, int]:
    value, end = _DECODER.raw_decode(text, start)
    if _SURROGATE_ESCAPE.search(text, start, end):
        # Half an emoji, left by cutting a text short, cannot be encoded or tokenised.
        written = json.dumps(value, ensure_ascii=False)
        value = json.loads(re.sub("[\ud800-\udfff]", "\ufffd", written))
    return value, end
