"""Encoded examples, held by column so that a batch is one gather."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxtrain.data.sources.base import Source

IGNORE = -100
"""The target of a token that is not scored."""
ROW = "+row"
"""The column of each example's row in its source. Without it, example i is row i."""
WEIGHT = "+weight"
"""The column of how much each example counts in the training loss. Without it, all count alike."""
AUDIO, SAMPLE_RATE = "audio", 16_000
"""The stream of waveforms, and their samples a second."""
_LONG_ROW = 1024
"""From this length, rows are quicker to copy one by one than by an index for each value."""


@dataclass(frozen=True)
class Ragged:
    """Rows of different lengths, end to end: row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[int] | np.ndarray], dtype: type = np.int32) -> Ragged:
        offsets = np.cumsum([0, *(len(row) for row in rows)], dtype=np.int64)
        values = np.concatenate([np.zeros(0, dtype), *(np.asarray(row, dtype) for row in rows)])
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
        if offsets[-1] > _LONG_ROW * len(lengths):
            return Ragged(np.concatenate([self.row(row) for row in rows]), offsets)
        places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Ragged(np.asarray(self.values[places]), offsets)

    def padded(self, length: int) -> np.ndarray:
        """`[rows, length]`, with zeros after each row."""
        padded = np.zeros((len(self), length), self.values.dtype)
        if length > _LONG_ROW:
            for index, size in enumerate(self.lengths()):
                padded[index, :size] = self.row(index)
        else:
            padded[np.arange(length) < self.lengths()[:, None]] = self.values
        return padded


Column = np.ndarray | Ragged


@dataclass(frozen=True)
class Dataset:
    """A view of some examples of encoded columns, which may be memory-mapped and shared.

    - A stream, under any name; a lone one is `inputs`. It is `[n, ...]` numbers or uint8 pixels;
      or ragged token ids, at least one a row. `AUDIO` is ragged too, and holds int16 samples.
    - A note on each token of a stream, such as `inputs+types`: which text of a pair it is from.
    - `targets`: `[n]` class ids, or `[n, k]` floats for multi-label and (scaled) regression; or
      ragged and aligned with the last stream: a tag id, or the token itself where a causal model
      is scored on it, else `IGNORE`. It is absent for unlabelled data and masked language models.
    """

    columns: Mapping[str, Column]
    examples: np.ndarray
    source: Source | None = None

    @classmethod
    def of(cls, columns: Mapping[str, Column], source: Source | None = None) -> Dataset:
        return cls(columns, np.arange(len(next(iter(columns.values())))), source)

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def streams(self) -> list[str]:
        return [name for name in self.columns if name != "targets" and "+" not in name]

    @property
    def is_text(self) -> bool:
        is_ragged = all(isinstance(self.columns[name], Ragged) for name in self.streams)
        return is_ragged and not self.is_audio

    @property
    def is_audio(self) -> bool:
        return isinstance(self.columns.get(AUDIO), Ragged)

    def select(self, examples: np.ndarray) -> Dataset:
        """A narrower view; nothing is read."""
        return Dataset(self.columns, self.examples[examples], self.source)

    def take(self, examples: np.ndarray) -> dict[str, Column]:
        """Every column of some examples, in memory."""
        chosen = self.examples[examples]
        return {name: column[chosen] for name, column in self.columns.items()}

    def column(self, name: str) -> Column:
        """One column of every example, in memory."""
        return self.columns[name][self.examples]

    def ragged(self, name: str) -> Ragged:
        column = self.column(name)
        assert isinstance(column, Ragged)
        return column

    def source_rows(self) -> np.ndarray:
        """The row that each example comes from. They never decrease."""
        return np.asarray(self.column(ROW)) if ROW in self.columns else self.examples

    def row_starts(self) -> np.ndarray:
        """The first example of each row. A long sentence or clip gives several."""
        return np.flatnonzero(np.diff(self.source_rows(), prepend=-1))

    def lengths(self) -> np.ndarray:
        """Tokens in each example of a text set: in its longest stream. For audio, samples."""
        streams = [self.columns[name] for name in self.streams]
        each = [stream.lengths() for stream in streams if isinstance(stream, Ragged)]
        return np.max(each, axis=0)[self.examples]
