"""Texts, pairs of texts, named fields and tagged sentences, cut into subwords."""

import re
from itertools import groupby
from typing import Any, ClassVar, Literal

import numpy as np

from jaxtrain.data.dataset import ROW, Ragged
from jaxtrain.data.encoders.base import Columns, Tally
from jaxtrain.data.encoders.labels import holds_lists, lists
from jaxtrain.data.encoders.subwords import TokenInput
from jaxtrain.data.encoders.words import texts
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.sources.cells import is_missing
from jaxtrain.data.splits import read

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
        backend.enable_truncation(self.shape[0], strategy="longest_first")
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

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        """Cuts a long sentence into several examples, so that no word is lost."""
        sentences = [self._windows(words) for words in self._subwords(rows, columns[0])]
        origins = rows.start + np.repeat(np.arange(len(rows)), [len(each) for each in sentences])
        return self._columns([part for parts in sentences for part in parts]) | {ROW: origins}

    def _subwords(self, rows: Chunk, column: str) -> list[list[list[int]]]:
        """The ids of each word of each sentence. Every word gets at least one."""
        backend, sentences = self.tokens.backend, lists(rows, column, self.literals)
        # A byte-level vocabulary, such as RoBERTa's, knows a word by the space before it.
        space = " " if "ByteLevel" in repr(backend.pre_tokenizer) else ""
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
