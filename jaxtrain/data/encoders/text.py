"""Texts, pairs of texts and tagged sentences, cut into subwords."""

from itertools import groupby
from typing import Any, Literal

from jaxtrain.data.dataset import Ragged
from jaxtrain.data.encoders.base import Columns, Tally
from jaxtrain.data.encoders.classes import lists
from jaxtrain.data.encoders.tokens import TokenInput
from jaxtrain.data.encoders.words import texts
from jaxtrain.data.splits import Rows


class TextInput(TokenInput):
    kind: Literal["text"] = "text"
    token_types: bool = False

    def encode(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        if len(columns) == 1:
            whole = self.tokens.bare(texts(rows, columns[0]))
            tally.truncated += sum(len(ids) > self.room for ids in whole)
            return {"inputs": Ragged.of([self.tokens.wrap(ids[: self.room]) for ids in whole])}
        pairs = self._pairs(list(zip(*(texts(rows, c) for c in columns), strict=True)), tally)
        encoded: Columns = {"inputs": Ragged.of([p.ids or [self.tokens.filler_id] for p in pairs])}
        if self.token_types:
            encoded["token_types"] = Ragged.of([pair.type_ids or [0] for pair in pairs])
        return encoded

    def _pairs(self, pairs: list[tuple[str, ...]], tally: Tally) -> list[Any]:
        backend = self.tokens.backend
        encodings = backend.encode_batch_fast(pairs)
        too_long = [row for row, encoding in enumerate(encodings) if len(encoding) > self.shape[0]]
        tally.truncated += len(too_long)
        # Encoding the long ones again leaves the rule for which text loses tokens to the library.
        backend.enable_truncation(self.shape[0], strategy="longest_first")
        try:
            for row in too_long:
                encodings[row] = backend.encode(*pairs[row])
        finally:
            backend.no_truncation()
        return encodings


class SentenceInput(TokenInput):
    """Sentences whose words are each given a tag, at the word's first token."""

    kind: Literal["sentence"] = "sentence"

    def encode(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        windows = [self._windows(words) for words in self._subwords(rows, columns[0])]
        tally.truncated += sum(len(parts) > 1 for parts in windows)
        return self._columns([parts[0] for parts in windows])

    def encode_scored(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        """Cuts a long sentence into several examples, so that no word is lost."""
        sentences = self._subwords(rows, columns[0])
        return self._columns([part for words in sentences for part in self._windows(words)])

    def _subwords(self, rows: Rows, column: str) -> list[list[list[int]]]:
        """The ids of each word of each sentence. Every word gets at least one."""
        backend, sentences = self.tokens.backend, lists(rows, column)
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
        return {"inputs": Ragged.of(inputs), "word_starts": Ragged.of(starts)}
