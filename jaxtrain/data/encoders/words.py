"""Text as ids from a word vocabulary that is learned from train."""

import re
import string
import unicodedata
from collections import Counter
from functools import cached_property
from itertools import repeat
from typing import ClassVar, Literal

import numpy as np

from jaxtrain.data.dataset import Ragged
from jaxtrain.data.encoders.base import Columns, InputEncoder, InputKind, Tally, texts
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.splits import read

PADDING, UNKNOWN = 0, 1
_MOST_COUNTED = 500_000
_LINE_BREAK = re.compile(r"<br\s*/?>")
_UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff])")
_APOSTROPHES = "'\u2019"


class _Punctuation(dict[int, int | None]):
    """A table for `str.translate` that blanks punctuation in any script, and drops apostrophes."""

    def __missing__(self, code: int) -> int | None:
        character = chr(code)
        is_mark = character in string.punctuation or unicodedata.category(character)[0] == "P"
        self[code] = None if character in _APOSTROPHES else ord(" ") if is_mark else code
        return self[code]


_PUNCTUATION = _Punctuation()


def spaced(text: str) -> str:
    """Thai, Lao, Burmese, Khmer, kana and Han put no spaces between words: a character is one."""
    return _UNSPACED.sub(r" \1 ", text)


def split_words(text: str) -> list[str]:
    text = _LINE_BREAK.sub(" ", text.lower())
    if not text.isascii():
        text = spaced(unicodedata.normalize("NFC", text))
    return text.translate(_PUNCTUATION).split()


class WordInput(InputEncoder):
    input_kind: ClassVar[InputKind] = "tokens"
    kind: Literal["words"] = "words"
    dtype: str = "int32"
    words: list[str]
    """The most frequent first. Their ids follow those of padding and the unknown word."""
    least_size: int = 0
    """Folds learn different numbers of words, and must have one model."""

    @classmethod
    def fit(cls, train: Source, columns: list[str], max_length: int, size: int) -> "WordInput":
        counts: Counter[str] = Counter()
        for rows in read(train, columns):
            for text in joined_texts(rows, columns):
                counts.update(split_words(text))
            if len(counts) > 2 * (kept := max(_MOST_COUNTED, size)):
                counts = Counter(dict(counts.most_common(kept)))
        words = sorted(counts, key=lambda word: (-counts[word], word))[: size - 2]
        return cls(columns=columns, shape=(max_length,), words=words)

    @property
    def vocabulary_size(self) -> int:
        return max(len(self.words) + 2, self.least_size)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words, start=2)}

    def show(self, example: np.ndarray) -> str:
        return " ".join(self.words[i - 2] if i > UNKNOWN else "<unknown>" for i in example)

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        encoded, cut, find = [], [], self.ids.get
        for text in joined_texts(rows, columns):
            words = split_words(text)
            cut.append(len(words) > self.shape[0])
            encoded.append(list(map(find, words[: self.shape[0]], repeat(UNKNOWN))))
        tally.truncated(rows, cut)
        is_unreadable = [2 * ids.count(UNKNOWN) > len(ids) for ids in encoded]
        tally.note("unreadable", ", ".join(columns), rows, is_unreadable)
        return {"inputs": Ragged.of([ids or [UNKNOWN] for ids in encoded])}


def joined_texts(rows: Chunk, columns: list[str]) -> list[str]:
    return [" ".join(parts) for parts in zip(*(texts(rows, c) for c in columns), strict=True)]
