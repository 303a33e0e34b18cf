"""The CPU's shapes for a run whose plan has no `sized_for`, as the first release saved them.

Dropout masks follow the layout, so such a run keeps its shapes to end with the same weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxtrain.data.cpu_shapes import CpuShapes
from jaxtrain.data.packing import MAX_SHAPES, PassCosts, Placement, Shape, round_up

COSTS = PassCosts(fixed=0, per_token=1, per_pair=1 / 2000, per_position=0, looping=0, compiling=0)
_STEPS_PER_SHAPE = 12


@dataclass
class FirstCpuShapes(CpuShapes):
    """Its `costs` are `COSTS`, and its `total_steps` are those of an epoch."""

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
        used = np.maximum(tokens, (texts - 1) * packer.mean_length // 2 + 1).clip(
            max=largest.length
        )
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
        first, prices = self._whole_step_prices()
        return self._cheapest(first, prices)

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
