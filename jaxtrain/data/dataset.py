"""Encoded examples, held by column so that a batch is one gather."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

IGNORE = -100
"""The target of a token that is not scored."""


@dataclass(frozen=True)
class Ragged:
    """Rows of different lengths, end to end: row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[int] | np.ndarray]) -> Ragged:
        offsets = np.cumsum([0, *(len(row) for row in rows)], dtype=np.int64)
        values = np.concatenate([np.zeros(0, np.int32), *(np.asarray(r, np.int32) for r in rows)])
        return cls(values, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def row(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __getitem__(self, rows: np.ndarray) -> Ragged:
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Ragged(np.asarray(self.values[places]), offsets)


Column = np.ndarray | Ragged


@dataclass(frozen=True)
class Dataset:
    """A split: chosen rows of some columns, which may be memory-mapped and shared with others.

    - `inputs`: `[n, ...]` numbers or uint8 pixels; or ragged token ids, at least one a row.
    - `token_types`: ragged; which text of a pair each token is from, if the model reads that.
    - `word_starts`: ragged; 1 at a word's first token, for token classification.
    - `targets`: `[n]` class ids, or `[n, k]` floats for multi-label and (scaled) regression; or
      ragged and aligned with `inputs`: a tag id, or the token itself where a causal model is
      scored on it, else `IGNORE`.

    `targets` is absent for unlabelled data and masked language models.
    """

    columns: Mapping[str, Column]
    rows: np.ndarray

    @classmethod
    def of(cls, columns: Mapping[str, Column]) -> Dataset:
        return cls(columns, np.arange(len(columns["inputs"])))

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, examples: np.ndarray) -> Dataset:
        """A view of some examples; nothing is read."""
        return Dataset(self.columns, self.rows[examples])

    def take(self, examples: np.ndarray) -> dict[str, Column]:
        """Every column of some examples, in memory."""
        rows = self.rows[examples]
        return {name: column[rows] for name, column in self.columns.items()}

    def column(self, name: str) -> Column:
        """One column of every example, in memory."""
        return self.columns[name][self.rows]

    def lengths(self) -> np.ndarray:
        """Tokens in each example of a text set."""
        inputs = self.columns["inputs"]
        assert isinstance(inputs, Ragged)
        return inputs.lengths()[self.rows]
