"""The shapes of a run's batches on the CPU, where padding costs as much as text does.

A step is one pass if it is small. Otherwise it is several, and each may have a shape of its own.
Every shape is a program, so one is added only if it saves more time than it takes to compile.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxtrain.data.packing import MAX_SHAPES, Packer, PassCosts, Placement, Shape, round_up

_TEXTS_TRIED = 512
"""About this many texts are used to estimate the cost of each set of shapes for split steps."""
_SHARES_OF_A_PASS = (1, 7 / 8, 3 / 4, 5 / 8, 1 / 2, 1 / 4)
_STEPS_PER_SHAPE = 12
TOKEN_COSTS = PassCosts(per_token=1, per_pair=1 / 2000)

Pass = tuple[Shape, list[list[int]]]
"""A shape, and the texts in each of its rows."""


@dataclass
class CpuShapes:
    packer: Packer
    costs: PassCosts
    sample: Sequence[np.ndarray]
    """The lengths of the texts in the first steps."""
    total_steps: int
    later: Callable[[], Sequence[np.ndarray]] = list
    """The same, for the run's other steps."""
    _chosen: dict[int, list[Shape]] = field(default_factory=dict, init=False)

    @cached_property
    def rows_per_step(self) -> int:
        return int(max(self.packer.rows_needed(s, self.packer.full_length) for s in self.sample))

    def shapes(self, rows: int) -> list[Shape]:
        """The shapes for this microbatch size. The first is the largest, and holds any text."""
        if rows not in self._chosen:
            is_split = rows < self.rows_per_step
            self._chosen[rows] = self._for_passes(rows) if is_split else self._for_whole_steps()
        return self._chosen[rows]

    def cut(self, lengths: np.ndarray, shapes: Sequence[Shape]) -> tuple[Placement, list[Shape]]:
        """A step's placement and passes: the cheapest shape that holds it, else several."""
        for shape in sorted(shapes, key=self._price):
            if lengths.max() <= shape.length and lengths.sum() <= shape.rows * shape.length:
                placement = self.packer.pack(lengths, shape.length)
                if placement.rows <= shape.rows:
                    return placement, [shape]
        return self._split(lengths, shapes)

    def _split(self, lengths: np.ndarray, shapes: Sequence[Shape]) -> tuple[Placement, list[Shape]]:
        passes, places = self._passes(lengths, shapes), np.empty((len(lengths), 3), np.int64)
        for row, texts in enumerate(texts for _, rows in passes for texts in rows):
            places[texts, 0], places[texts, 2] = row, range(len(texts))
            places[texts, 1] = np.cumsum(lengths[texts]) - lengths[texts]
        return Placement(*places.T), [shape for shape, _ in passes]

    def _price(self, shape: Shape) -> float:
        return self.costs.of(*shape)

    def _passes(self, lengths: np.ndarray, shapes: Sequence[Shape]) -> list[Pass]:
        """Each pass takes the longest text left, in the shape that costs least for each token."""
        sizes, passes = lengths.tolist(), []
        left = np.argsort(-lengths, kind="stable").tolist()
        while left:
            options = []
            for shape in (shape for shape in shapes if shape.length >= sizes[left[0]]):
                rows, rest, slots = [], left.copy(), self.packer.slots(shape.length)
                for _ in range(shape.rows):
                    rows.append(_fullest_row(sizes, rest, shape.length)[:slots])
                    for text in rows[-1]:
                        rest.remove(text)
                tokens = sum(sizes[text] for row in rows for text in row)
                options.append((self._price(shape) / max(tokens, 1), shape, rows, rest))
            # A full pass can cost more overall if it leaves one text for a pass of its own.
            last = min((self._price(o[1]) for o in options if not o[3]), default=math.inf)
            _, shape, rows, left = min(options)
            if left and last <= self._price(shape) + min(map(self._price, shapes)):
                _, shape, rows, left = min(option for option in options if not option[3])
            passes.append((shape, rows))
        return passes

    def _whole_step_prices(self) -> tuple[Shape, dict[Shape, np.ndarray]]:
        """The cheapest shape that holds every sampled step, and each shape's price for each."""
        packer, steps = self.packer, self.sample
        shortest = min(int(lengths.max()) for lengths in steps)
        spread = np.geomspace(shortest, 1.5 * packer.full_length, 12)
        lengths = {round_up(size, packer.length_multiple) for size in spread} | {packer.full_length}
        prices = {}
        for length in sorted(lengths):
            needed = np.array([packer.rows_needed(step, length) for step in steps])
            for rows in np.unique(needed[np.isfinite(needed)]):
                shape = Shape(int(rows), length)
                prices[shape] = np.where(needed <= rows, self._price(shape), np.inf)
        firsts = (shape for shape in prices if shape.length >= packer.longest)
        return min(firsts, key=lambda shape: prices[shape].max()), prices

    def _for_whole_steps(self) -> list[Shape]:
        packer, (first, prices) = self.packer, self._whole_step_prices()

        def step_seconds(shapes: Sequence[Shape]) -> float:
            return float(np.min([prices[shape] for shape in shapes], axis=0).mean())

        # Another row costs less than the programs that splitting a rare step would need.
        needed_later = (int(packer.rows_needed(step, first.length)) for step in self.later())
        largest = first._replace(rows=max([first.rows, *needed_later]))
        prices[largest] = np.full(len(self.sample), self._price(largest))
        return self._with_those_that_repay(largest, prices, step_seconds)

    def _for_passes(self, rows: int) -> list[Shape]:
        packer, largest = self.packer, Shape(rows, self.packer.full_length)
        steps = self.sample[: max(_TEXTS_TRIED // len(self.sample[0]), 2)]
        options = set()
        # Short rows make attention cheaper. No option holds more tokens than the plan allows.
        for count in {round_up(rows * times, packer.row_multiple) for times in (0.5, 1, 1.5, 2)}:
            longest = min(largest.length, rows * largest.length // count)
            lengths = {round_up(longest * share, 8) for share in _SHARES_OF_A_PASS}
            options |= {Shape(count, n) for n in lengths if n <= longest}

        def step_seconds(shapes: Sequence[Shape]) -> float:
            passes = (shape for step in steps for shape in self.cut(step, shapes)[1])
            return sum(map(self._price, passes)) / len(steps)

        return self._with_those_that_repay(largest, sorted(options), step_seconds)

    def _with_those_that_repay(
        self,
        first: Shape,
        options: Collection[Shape],
        step_seconds: Callable[[Sequence[Shape]], float],
    ) -> list[Shape]:
        # It must also save 1% of the run, as the cost estimates are no more precise.
        shapes, seconds = [first], step_seconds([first])
        worthwhile = max(self.costs.compiling / max(self.total_steps, 1), seconds / 100)
        while options and len(shapes) < MAX_SHAPES and seconds > worthwhile:
            less, best = min((step_seconds([*shapes, option]), option) for option in options)
            if seconds - less < worthwhile:
                break
            shapes, seconds = [*shapes, best], less
        return shapes


def _fullest_row(sizes: Sequence[int], texts: Sequence[int], length: int) -> list[int]:
    """The first of `texts`, which go from long to short, and those that best fill its row."""
    if not texts:
        return []
    room, place = length - sizes[texts[0]], 1
    sums, mask = 1, (2 << room) - 1  # Bit n says whether some of the texts tried add up to n.
    tried = []
    while place < len(texts) and not sums >> room:
        size = sizes[texts[place]]
        more = (sums | sums << size) & mask
        if more == sums:  # Nor will others of this size, or any too long, add a sum.
            shorter = min(size - 1, room)
            place = bisect_left(texts, -shorter, place, key=lambda text: -sizes[text])
        else:
            tried.append((texts[place], sums))
            sums, place = more, place + 1
    row, total = [texts[0]], sums.bit_length() - 1
    for text, without in reversed(tried):
        if not without >> total & 1:
            row.append(text)
            total -= sizes[text]
    return row


class Format1Shapes(CpuShapes):
    """For a run whose plan has no `sized_for`, as the first release saved them.

    Dropout masks follow the layout, so such a run keeps its shapes to end with the same weights.
    Its `costs` are `TOKEN_COSTS`, and its `total_steps` are those of an epoch.
    """

    def _split(self, lengths: np.ndarray, shapes: Sequence[Shape]) -> tuple[Placement, list[Shape]]:
        placement, needs = self._needs(lengths, shapes[0])
        holding = ([s for s in shapes if np.greater_equal(s, need).all()] for need in needs)
        return placement, [min(options, key=self._price) for options in holding]

    def _needs(self, lengths: np.ndarray, largest: Shape) -> tuple[Placement, list[Shape]]:
        """Packs with the fullest rows first, and gives the least shape that each pass needs."""
        packer = self.packer
        placement = packer.pack(lengths, largest.length)
        tokens, texts = np.bincount(placement.row, lengths), np.bincount(placement.row)
        # A shorter row has fewer slots, so many short texts may need more room than they fill.
        for_slots = (texts - 1) * packer.mean_length // 2 + 1
        used = np.maximum(tokens, for_slots).clip(max=largest.length)
        order = np.argsort(-used, kind="stable")
        needs = [
            Shape(
                round_up(min(largest.rows, len(order) - first), packer.row_multiple),
                round_up(used[order[first]], packer.length_multiple),
            )
            for first in range(0, len(order), largest.rows)
        ]
        return placement._replace(row=np.argsort(order)[placement.row]), needs

    def _for_whole_steps(self) -> list[Shape]:
        return self._cheapest(*self._whole_step_prices())

    def _for_passes(self, rows: int) -> list[Shape]:
        largest = Shape(rows, self.packer.full_length)
        needs = [need for step in self.sample for need in self._needs(step, largest)[1]]
        prices = {
            shape: np.where(np.less_equal(needs, shape).all(axis=1), self._price(shape), np.inf)
            for shape in sorted(set(needs))
        }
        return self._cheapest(largest, prices)

    def _cheapest(self, largest: Shape, prices: dict[Shape, np.ndarray]) -> list[Shape]:
        shapes, costs = [largest], np.full(len(next(iter(prices.values()))), self._price(largest))
        while len(shapes) < min(MAX_SHAPES, 1 + self.total_steps // _STEPS_PER_SHAPE):
            options = {shape: np.minimum(costs, price) for shape, price in prices.items()}
            best = min(options, key=lambda shape: options[shape].sum())
            if options[best].sum() > 0.985 * costs.sum():
                break
            shapes, costs = [*shapes, best], options[best]
        return shapes
