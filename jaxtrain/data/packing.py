"""Lays texts end to end in rows, and picks the few row shapes that a run compiles."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_SHAPES = 4
_STEPS_TO_REPAY_A_COMPILATION = 12
_TOKENS_AT_WHICH_ATTENTION_DOUBLES_THE_COST = 2000


def round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


class Shape(NamedTuple):
    rows: int
    length: int

    def holds(self, other: "Shape") -> bool:
        return self.rows >= other.rows and self.length >= other.length

    @property
    def cost(self) -> float:
        return (
            self.rows
            * self.length
            * (1 + self.length / _TOKENS_AT_WHICH_ATTENTION_DOUBLES_THE_COST)
        )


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

    def cut(self, lengths: np.ndarray, shapes: Sequence[Shape]) -> tuple[Placement, list[Shape]]:
        """A step's placement and passes: the cheapest shape that holds it, else several.

        The first of `shapes` is the largest, and holds any text.
        """
        for shape in sorted(shapes, key=lambda shape: shape.cost):
            if lengths.max() <= shape.length and lengths.sum() <= shape.rows * shape.length:
                placement = self.pack(lengths, shape.length)
                if placement.rows <= shape.rows:
                    return placement, [shape]
        placement, needs = self._in_passes(lengths, shapes[0])
        passes = [min((s for s in shapes if s.holds(need)), key=lambda s: s.cost) for need in needs]
        return placement, passes

    def _in_passes(self, lengths: np.ndarray, largest: Shape) -> tuple[Placement, list[Shape]]:
        """Packs with the fullest rows first, and gives the least shape that each pass needs."""
        placement = self.pack(lengths, largest.length)
        tokens, texts = np.bincount(placement.row, lengths), np.bincount(placement.row)
        # A shorter row has fewer slots, so many short texts may need more room than they fill.
        used = np.maximum(tokens, (texts - 1) * self.mean_length // 2 + 1).clip(max=largest.length)
        order = np.argsort(-used, kind="stable")
        needs = [
            Shape(
                round_up(min(largest.rows, len(order) - first), self.row_multiple),
                round_up(used[order[first]], self.length_multiple),
            )
            for first in range(0, len(order), largest.rows)
        ]
        return placement._replace(row=np.argsort(order)[placement.row]), needs

    def whole_step_shapes(self, steps: Sequence[np.ndarray], steps_per_epoch: int) -> list[Shape]:
        """Shapes that hold each sampled step in one pass, at the least cost in all."""
        shortest = min(int(lengths.max()) for lengths in steps)
        spread = np.geomspace(shortest, 1.5 * self.full_length, 12)
        lengths = {round_up(size, self.length_multiple) for size in spread} | {self.full_length}
        needed = {
            size: np.array([self.rows_needed(s, size) for s in steps]) for size in sorted(lengths)
        }
        fits = {
            Shape(int(rows), size): needs <= rows
            for size, needs in needed.items()
            for rows in np.unique(needs[np.isfinite(needs)])
        }
        holds_all = [s for s, fit in fits.items() if fit.all() and s.length >= self.longest]
        return _cheapest_shapes(min(holds_all, key=lambda s: s.cost), fits, steps_per_epoch)

    def microbatch_shapes(
        self, steps: Sequence[np.ndarray], steps_per_epoch: int, rows: int
    ) -> list[Shape]:
        """The microbatch's shape, and smaller ones for passes with fewer or emptier rows."""
        largest = Shape(rows, self.full_length)
        needs = [need for lengths in steps for need in self._in_passes(lengths, largest)[1]]
        each_rows, each_length = np.transpose(needs)
        fits = {s: (each_rows <= s.rows) & (each_length <= s.length) for s in sorted(set(needs))}
        return _cheapest_shapes(largest, fits, steps_per_epoch)


def _cheapest_shapes(
    largest: Shape, fits: dict[Shape, np.ndarray], steps_per_epoch: int
) -> list[Shape]:
    """Adds to `largest` whichever shape saves most, for as long as one is worth compiling."""
    shapes = [largest]
    costs = np.full(len(next(iter(fits.values()))), largest.cost)
    while len(shapes) < min(MAX_SHAPES, 1 + steps_per_epoch // _STEPS_TO_REPAY_A_COMPILATION):
        options = {s: np.where(fit, np.minimum(costs, s.cost), costs) for s, fit in fits.items()}
        best = min(options, key=lambda shape: options[shape].sum())
        if options[best].sum() > 0.985 * costs.sum():
            break
        shapes.append(best)
        costs = options[best]
    return shapes
