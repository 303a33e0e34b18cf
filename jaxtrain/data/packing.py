"""Lays texts end to end in rows."""

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_SHAPES = 4


def round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


class Shape(NamedTuple):
    rows: int
    length: int


@dataclass(frozen=True)
class PassCosts:
    """Rough seconds on one device. Only their ratios decide anything."""

    fixed: float = 0
    per_token: float = 0
    per_pair: float = 0
    """Of tokens in a row, for attention."""
    per_position: float = 0
    """In a row, for a recurrence."""
    looping: float = 0
    """What a loop adds to a step: its gradients are cleared, added up and read again."""
    compiling: float = 0

    def of(self, rows: float, length: int) -> float:
        per_token = self.per_token + length * self.per_pair
        return self.fixed + length * self.per_position + rows * length * per_token


class Placement(NamedTuple):
    """Where each text goes: its row, its first column, and how many precede it in that row."""

    row: np.ndarray
    start: np.ndarray
    slot: np.ndarray

    @property
    def rows(self) -> int:
        return int(self.row.max()) + 1


def pack(lengths: np.ndarray, length: int, slots: int) -> Placement:
    """Best fit, longest first: each text joins the fullest row that has room and a free slot."""
    places = np.empty((len(lengths), 3), np.int64)
    open_rows: list[tuple[int, int, int]] = []  # (room, row, texts), sorted
    rows = 0
    for text in np.argsort(-lengths, kind="stable").tolist():
        size = int(lengths[text])
        found = bisect.bisect_left(open_rows, (size, 0, 0))
        if found < len(open_rows):
            room, row, texts = open_rows.pop(found)
        else:
            room, row, texts, rows = length, rows, 0, rows + 1
        places[text] = row, length - room, texts
        if room > size and texts + 1 < slots:
            bisect.insort(open_rows, (room - size, row, texts + 1))
    return Placement(*places.T)


@dataclass(frozen=True)
class Packer:
    """Packing for one data set on one mesh."""

    longest: int
    mean_length: float
    row_multiple: int
    length_multiple: int

    @property
    def full_length(self) -> int:
        """The shortest row that holds any text."""
        return round_up(self.longest, self.length_multiple)

    def slots(self, length: int) -> int:
        """Texts a row may hold. A classifier pays for each slot, used or not."""
        return min(math.ceil(2 * length / self.mean_length), length)

    def pack(self, lengths: np.ndarray, length: int) -> Placement:
        return pack(lengths, length, self.slots(length))

    def rows_needed(self, lengths: np.ndarray, length: int) -> float:
        if lengths.max() > length:
            return math.inf
        return round_up(self.pack(lengths, length).rows, self.row_multiple)

    def most_rows(self, longest: np.ndarray, length: int) -> int:
        """What no step exceeds, given the lengths of the longest texts that one could hold.

        Of the rows with a free slot, best fit leaves at most one half empty.
        """
        tokens = int(np.minimum(longest, length).sum())
        return min(len(longest), 2 * tokens // length + 1 + len(longest) // self.slots(length))
