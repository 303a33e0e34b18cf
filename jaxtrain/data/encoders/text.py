"""Texts cut into subwords: alone, in pairs, as named fields, tagged, or for a decoder to write."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from jaxtrain.data.dataset import ROW, Column, Ragged
from jaxtrain.data.encoders.base import Columns, Tally, TargetEncoder, texts
from jaxtrain.data.encoders.labels import holds_lists, lists
from jaxtrain.data.encoders.subwords import Subwords, TokenInput
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.sources.cells import is_missing
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

SPELLED_LISTS = (
    "Each cell of {!r} spells a list, and is learned with its brackets and quotes. Unless that is "
    "meant, put one text in each cell."
)
_BETWEEN = "; "
_SHORT_CELL = 8
"""In tokens. Such a cell may be a name or a code, whose meaning changes if it is cut."""


def note_blanks(rows: Chunk, columns: list[str], tally: Tally) -> None:
    for column in columns:
        tally.note("missing", column, rows, [not text.strip() for text in texts(rows, column)])


def spells_texts(source: Source, column: str) -> bool:
    """As a CSV file does a list of references or of turns. A model may also be meant to."""
    if source.columns[column] != "text":
        return False
    first = next(read(source, [column], 1)).texts(column)[0]
    return bool(re.match(r"""\s*\[\s*["']""", first)) and holds_lists(source, column)


class TextInput(TokenInput):
    kind: Literal["text"] = "text"
    reads_any_column: ClassVar[bool] = True
    token_types: bool = False

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        note_blanks(rows, columns, tally)
        if len(columns) == 1:
            whole = self.tokens.bare(texts(rows, columns[0]))
            return {"inputs": self.truncated(whole, rows, tally)}
        pairs = self._pairs(rows, columns, tally)
        encoded: Columns = {"inputs": Ragged.of([p.ids or [self.tokens.filler_id] for p in pairs])}
        if self.token_types:
            encoded["inputs+types"] = Ragged.of([pair.type_ids or [0] for pair in pairs])
        return encoded

    def _pairs(self, rows: Chunk, columns: list[str], tally: Tally) -> list[Any]:
        backend = self.tokens.backend
        pairs = list(zip(*(texts(rows, column) for column in columns), strict=True))
        encodings = backend.encode_batch_fast(pairs)
        too_long = [len(encoding) > self.shape[0] for encoding in encodings]
        tally.truncated(rows, too_long)
        # Encoding the long ones again leaves the rule for which text loses tokens to the library.
        backend.enable_truncation(self.shape[0], direction=self.tokens.truncation_side)
        try:
            for row in np.flatnonzero(too_long):
                encodings[row] = backend.encode(*pairs[row])
        finally:
            backend.no_truncation()
        return encodings


class FieldsInput(TokenInput):
    """Several columns written into one text by name: `price: 12; review: It fits.`"""

    kind: Literal["fields"] = "fields"
    numeric: list[bool]
    """Of each column. There, a word such as `NA` is a missing value."""

    def column_types(self) -> dict[str, str]:
        return dict.fromkeys(self.columns, "text, after its name")

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        fields = []
        for name, column, is_numeric in zip(self.columns, columns, self.numeric, strict=True):
            cells = [_written(cell.strip(), is_numeric) for cell in texts(rows, column)]
            tally.note("missing", column, rows, [not cell for cell in cells])
            fields.append([cell and f"{name}: {cell}" for cell in cells])
        each_row = [
            {place: field for place, field in enumerate(row) if field}
            for row in zip(*fields, strict=True)
        ]
        encoded = self.tokens.bare([_BETWEEN.join(row.values()) for row in each_row])
        tally.truncated(rows, too_long := [len(ids) > self.room for ids in encoded])
        omitted = np.zeros((len(columns), len(rows)), bool)
        for row in np.flatnonzero(too_long):
            encoded[row], lost = self._shortened(each_row[row])
            omitted[lost, row] = True
        for column, flags in zip(columns, omitted, strict=True):
            tally.note("omitted", column, rows, flags)
        return {"inputs": Ragged.of([self.tokens.wrap(ids) for ids in encoded])}

    def _shortened(self, fields: dict[int, str]) -> tuple[list[int], list[int]]:
        """The longest texts lose their ends. Numbers and short cells stay whole, and if even those
        do not fit, the last columns go. Returns the ids, and the places of those columns."""
        text = _BETWEEN.join(fields.values())
        encoding = self.tokens.backend.encode(text, add_special_tokens=False)
        places, (starts, stops) = np.array([*fields]), np.array(encoding.offsets).T
        sizes = np.array([len(field) for field in fields.values()])
        ends = np.cumsum(sizes + len(_BETWEEN)) - len(_BETWEEN)
        owners = np.searchsorted(ends, starts, side="right").clip(max=len(fields) - 1)
        cell_starts = ends - sizes + [len(f"{self.columns[place]}: ") for place in places]
        cell_tokens = np.cumsum(stops > cell_starts[owners])
        before = np.concatenate([[0], cell_tokens])[np.searchsorted(owners, owners)]
        is_text = ~np.take(self.numeric, places)
        depths = (cell_tokens - before - _SHORT_CELL).clip(0) * is_text[owners]
        needed = np.cumsum(np.bincount(owners, depths == 0, len(fields)))
        count = max(int((needed <= self.room).sum()), 1)
        kept = np.sort(np.argsort(depths[owners < count], kind="stable")[: self.room])
        return np.take(encoding.ids, kept).tolist(), places[count:].tolist()


def _written(cell: str, is_numeric: bool) -> str:
    if not is_numeric:
        return cell
    # pandas writes a column of whole numbers as 12.0 once one is missing.
    return "" if is_missing(cell) else re.sub(r"^(-?\d+)\.0$", r"\1", cell)


class SentenceInput(TokenInput):
    """Sentences whose words are each given a tag, at the word's first token."""

    kind: Literal["sentence"] = "sentence"
    literals: bool = False
    """Whether a cell of text may spell a list of words, as `['Ann', 'left']` does."""

    def column_types(self) -> dict[str, str]:
        return dict.fromkeys(self.columns, "words")

    @property
    def space(self) -> str:
        """A byte-level vocabulary, such as RoBERTa's, knows a word by the space before it."""
        return " " if "ByteLevel" in repr(self.tokens.backend.pre_tokenizer) else ""

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        """Cuts a long sentence into several examples, so that no word is lost."""
        sentences = [self._windows(words) for words in self._subwords(rows, columns[0])]
        origins = rows.start + np.repeat(np.arange(len(rows)), [len(each) for each in sentences])
        return self._columns([part for parts in sentences for part in parts]) | {ROW: origins}

    def _subwords(self, rows: Chunk, column: str) -> list[list[list[int]]]:
        """The ids of each word of each sentence. Every word gets at least one."""
        backend, sentences = self.tokens.backend, lists(rows, column, self.literals)
        space = self.space
        spaced = [[space + word for word in words] for words in sentences]
        encodings = backend.encode_batch(spaced, is_pretokenized=True, add_special_tokens=False)
        result = []
        for words, encoding in zip(sentences, encodings, strict=True):
            ids = [[self.tokens.filler_id] for _ in words]
            pairs = zip(encoding.word_ids, encoding.ids, strict=True)
            for word, group in groupby(pairs, key=lambda pair: pair[0]):
                ids[word] = [token for _, token in group][: self.room]
            result.append(ids)
        return result

    def _windows(self, words: list[list[int]]) -> list[list[list[int]]]:
        windows: list[list[list[int]]] = [[]]
        used = 0
        for word in words:
            if used + len(word) > self.room:
                windows.append([])
                used = 0
            windows[-1].append(word)
            used += len(word)
        return windows

    def _columns(self, windows: list[list[list[int]]]) -> Columns:
        inputs, starts = [], []
        for words in windows:
            inputs.append(self.tokens.wrap([token for word in words for token in word]))
            flags = [0] * len(self.tokens.prefix)
            flags += [int(place == 0) for word in words for place in range(len(word))]
            starts.append(flags + [0] * (len(inputs[-1]) - len(flags)))
        return {"inputs": Ragged.of(inputs), "inputs+word_starts": Ragged.of(starts)}


class PrefixedInput(TokenInput):
    kind: Literal["prefixed"] = "prefixed"
    reads_any_column: ClassVar[bool] = True
    prefix: str = ""

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        note_blanks(rows, columns, tally)
        whole = self.whole(texts(rows, columns[0]))
        inputs = self.truncated(whole, rows, tally)
        # T5's vocabulary lacks braces, `<`, most accents and most scripts.
        tally.note("unknown", "inputs", rows, [self.tokens.unknown_id in ids for ids in whole])
        return {"inputs": inputs}

    def whole(self, given: list[str]) -> list[list[int]]:
        return self.tokens.bare([self.prefix + text for text in given])


class WrittenTarget(TargetEncoder):
    """An example's target is all of the decoder's tokens: the opening, the text, and the end."""

    kind: Literal["written"] = "written"
    tokens: Subwords
    opening: list[int]
    """It is given to the decoder, and is not scored."""
    max_length: int
    """Of the text and its end."""
    space: str = ""
    """What stands before the text. Whisper starts each with a space."""
    may_cut: bool = True
    is_latin: bool = True
    """Whether ROUGE can read most of train's targets."""
    spells_lists: bool = False
    language: str | None = None
    """The one that the opening names."""
    choices: dict[int, list[int]] = Field(default={})
    """Places in the opening at which the model chooses among these tokens as it generates."""
    never: list[int] = Field(default=[])
    never_first: list[int] = Field(default=[])

    @property
    def outputs(self) -> int:
        return self.tokens.size

    @property
    def end_ids(self) -> list[int]:
        return self.tokens.end_ids

    def describe(self) -> str:
        return "text to write"

    def warnings(self) -> Iterator[str]:
        if self.spells_lists:
            yield SPELLED_LISTS.format(self.columns[0])

    def lacks_value(self, text: str, among_numbers: bool) -> bool:
        return not text.strip()  # `None` and `NA` may be just what is to be written.

    @staticmethod
    def references(rows: Chunk, column: str) -> list[str]:
        if rows.source.columns[column] == "list" or rows.source.about(column).is_nested:
            raise UserError(
                f"{rows.source.name}: {column!r} holds lists or objects, and the model writes one "
                "text for each row. Name a column of text in data.target."
            )
        return [text.strip() for text in texts(rows, column)]

    def encode(self, rows: Chunk, columns: list[str]) -> Any:
        references = self.references(rows, columns[0])
        if "" in references:
            raise UserError(f"{rows.locate(references.index(''))}: {columns[0]!r} is empty.")
        return self.tokens.bare([self.space + text for text in references])

    def aligned(self, targets: Any, examples: Columns, rows: Chunk, tally: Tally) -> Column:
        is_long = np.array([len(ids) >= self.max_length for ids in targets])
        if is_long.any() and not self.may_cut:
            raise UserError(
                f"{rows.locate(is_long.argmax())}: the text has more than the "
                f"{self.max_length - 1} tokens that the model can write. Split or remove the row."
            )
        tally.note("cut", "targets", rows, is_long)
        tally.note("unknown", "targets", rows, [self.tokens.unknown_id in ids for ids in targets])
        room = self.max_length - 1
        whole: Any = Ragged.of([[*self.opening, *ids[:room], *self.end_ids] for ids in targets])
        return super().aligned(whole, examples, rows, tally)

    def shown(self, ids: np.ndarray) -> Iterator[str]:
        """The opening, and then what is scored."""
        for part in np.split(ids, [len(self.opening)]):
            yield self.tokens.backend.decode(part.tolist(), skip_special_tokens=False)
