"""The shapes of a run's steps on an accelerator, where compiling one costs thousands of steps.

The first shape takes every step of the run, so a rare long one needs no second program. It has
enough rows for the longest step; or, where that costs more, its program loops over as many passes
as a step needs. Another shape is added only if it saves more time than it takes to compile.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxtrain.data.batches import Use
from jaxtrain.data.packing import MAX_SHAPES, Packer, PassCosts, Placement, Shape, round_up

_LENGTHS_TRIED = 6


@dataclass
class AcceleratorShapes:
    packer: Packer
    costs: PassCosts
    steps: Sequence[np.ndarray]
    """The lengths of each step's texts: the run's own, and more in case it is made longer. Of a
    very long run, only the first."""
    longest: np.ndarray
    """The lengths in the longest step that any shuffle could give."""
    total_steps: int
    runs: int = 1
    """The folds that share these shapes. `steps` holds as many of each."""
    _chosen: dict[int, list[Use]] = field(default_factory=dict, init=False)
    _timed: dict[Use, np.ndarray] = field(default_factory=dict, init=False)
    _needed: dict[int, np.ndarray] = field(default_factory=dict, init=False)

    @property
    def steps_seen(self) -> int:
        return len(self.steps) // self.runs

    @cached_property
    def unsplit(self) -> list[Use]:
        """The shapes that cost least in all, where memory lets most steps be one pass."""
        full, multiple = self.packer.full_length, self.packer.length_multiple
        firsts = []
        for length in sorted({round_up(full * stretch, multiple) for stretch in (1, 1.25, 1.5)}):
            needed = self._rows_needed(length)
            sizes = np.unique(np.quantile(needed, [0.5, 0.8, 0.95, 0.99, 1], method="higher"))
            firsts += [self._looped(Shape(int(rows), length)) for rows in sizes]
            if self.steps_seen >= self.total_steps:
                firsts.append(Use(Shape(int(needed.max()), length), room=1, alone=True))
        return min(map(self._with_those_that_repay, firsts), key=self._whole_time)

    def shapes(self, rows: int) -> list[Use]:
        """The shapes for this microbatch size. None is larger than the first."""
        if rows >= self.unsplit[0].shape.rows:
            return self.unsplit
        if rows not in self._chosen:
            first = self._looped(Shape(rows, self.packer.full_length))
            self._chosen[rows] = self._with_those_that_repay(first)
        return self._chosen[rows]

    def cut(self, lengths: np.ndarray, rows: int) -> tuple[Placement, Use]:
        """A step's placement, in the shape that runs it fastest."""
        shapes = [each for each in self.shapes(rows) if each.shape.length >= lengths.max()]
        placements = {n: self.packer.pack(lengths, n) for n in {s.shape.length for s in shapes}}
        seconds = {s: self._step_seconds(s, placements[s.shape.length].rows) for s in shapes}
        best = min(seconds, key=lambda each: float(seconds[each]))
        if np.isinf(seconds[best]):  # The run has been made longer than was planned.
            best = self._looped(shapes[0].shape)
        return placements[best.shape.length], best

    def _whole_time(self, shapes: list[Use]) -> float:
        per_step = np.min([self._seconds(each) for each in shapes], axis=0).mean()
        return per_step * self.total_steps + len(shapes) * self.costs.compiling

    def _with_those_that_repay(self, first: Use) -> list[Use]:
        chosen = [first]
        # An extra shape cannot save time in a run that is shorter than a compilation.
        is_short = self._whole_time(chosen) <= 2 * self.costs.compiling
        options = [] if is_short else self._no_larger_than(first.shape)
        while options and len(chosen) < MAX_SHAPES:
            more = min(([*chosen, option] for option in options), key=self._whole_time)
            if self._whole_time(more) >= self._whole_time(chosen):
                break
            chosen = more
        return chosen

    def _no_larger_than(self, first: Shape) -> list[Use]:
        """These need no more memory than the first, so the plan holds for them."""
        multiple = self.packer.row_multiple
        options = []
        for length in sorted({first.length, *self._shorter_lengths}):
            most = first.rows * first.length // length // multiple * multiple
            needs = {int(rows) for rows in self._rows_needed(length) if rows <= most}
            options += [Use(Shape(rows, length), room=1, alone=True) for rows in sorted(needs)]
            options.append(self._looped(Shape(min(most, first.rows), length)))
        return options

    @cached_property
    def _shorter_lengths(self) -> set[int]:
        shortest = min(int(lengths.max()) for lengths in self.steps)
        spread = np.geomspace(shortest, self.packer.longest, _LENGTHS_TRIED).round()
        return {round_up(size, self.packer.length_multiple) for size in spread}

    def _looped(self, shape: Shape) -> Use:
        """With room for as many passes as any step could need."""
        room = -(-self.packer.most_rows(self.longest, shape.length) // shape.rows)
        return Use(shape, room, alone=room == 1)

    def _rows_needed(self, length: int) -> np.ndarray:
        if length not in self._needed:
            needed = [self.packer.rows_needed(step, length) for step in self.steps]
            self._needed[length] = np.array(needed)
        return self._needed[length]

    def _seconds(self, use: Use) -> np.ndarray:
        """For each step."""
        if use not in self._timed:
            self._timed[use] = self._step_seconds(use, self._rows_needed(use.shape.length))
        return self._timed[use]

    def _step_seconds(self, use: Use, rows_needed: np.ndarray | int) -> np.ndarray:
        (rows, length), room, _ = use
        one = self.costs.of(rows / self.packer.row_multiple, length)
        passes = np.ceil(np.divide(rows_needed, rows))
        return np.where(passes <= room, passes * one + self.costs.looping * (room > 1), np.inf)
