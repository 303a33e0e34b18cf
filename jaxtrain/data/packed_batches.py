"""Batches of texts, packed so that little arithmetic goes to padding.

Packing rearranges one step's own examples. It never moves an example to another step, so the
gradient is that of the padded batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from jaxtrain.data.augment import TokenMasking
from jaxtrain.data.batches import Batch, Batches, ScoringBatch, Step
from jaxtrain.data.dataset import IGNORE, Column, Ragged
from jaxtrain.data.order import seeded
from jaxtrain.data.packing import Packer, Placement, Shape, round_up

Reading = Literal["first", "last", "each", "next"]
"""Where outputs are read: at a text's first or last token; or at each token, for that token's
target or for the next one's."""

_SAMPLED_EXAMPLES = 4096
_SCORING_BLOCK = 8192
_SCORING_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class PackedBatches(Batches):
    reading: Reading
    length_multiple: int = 8
    masking: TokenMasking | None = None
    _shapes: dict[int, list[Shape]] = field(default_factory=dict, init=False)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return self.dataset.lengths()

    @cached_property
    def _packer(self) -> Packer:
        longest = int(self._lengths.max())
        multiple = self.length_multiple if longest > self.length_multiple / 2 else 8
        return Packer(longest, float(self._lengths.mean()), self.row_multiple, multiple)

    @cached_property
    def _sample(self) -> list[np.ndarray]:
        """The lengths in the first steps. It ignores the run's length, which may grow."""
        steps = int(np.clip(_SAMPLED_EXAMPLES // self.order.batch_size, 8, 128))
        return [self._lengths[self.order.at(step)] for step in range(steps)]

    @cached_property
    def rows_per_step(self) -> int:  # type: ignore[override]
        packer = self._packer
        return int(max(packer.rows_needed(step, packer.full_length) for step in self._sample))

    def shapes(self, rows: int) -> list[Shape]:
        """The shapes that steps take with this microbatch size, the largest first."""
        if rows not in self._shapes:
            packer, epoch = self._packer, self.order.steps_per_epoch
            if rows >= self.rows_per_step:
                self._shapes[rows] = packer.whole_step_shapes(self._sample, epoch)
            else:
                self._shapes[rows] = packer.microbatch_shapes(self._sample, epoch, rows)
        return self._shapes[rows]

    def largest(self, rows: int) -> Batch:
        return self._first_text_in(self.shapes(rows)[0])

    def one_row(self) -> Batch:
        return self._first_text_in(Shape(1, self._packer.full_length))

    def step(self, step: int, rows: int) -> Step:
        examples = self.order.at(step)
        placement, shapes = self._packer.cut(self._lengths[examples], self.shapes(rows))
        texts = self._texts(examples, seeded(self.order.seed, "mask", step))
        starts = np.cumsum([0, *(shape.rows for shape in shapes)]).tolist()
        longest = max(shape.length for shape in shapes)
        whole = self._lay_out(texts, placement, Shape(starts[-1], longest)).batch
        passes = [self._cut(whole, *where) for where in zip(starts, shapes, strict=False)]
        return Step(passes, float(whole["weights"].sum()))

    def tokens(self, first: int, stop: int) -> int:
        epochs, rest = divmod(stop - first, self.order.steps_per_epoch)
        if first % self.order.steps_per_epoch:
            epochs, rest = 0, stop - first
        last = (self._lengths[self.order.at(step)].sum() for step in range(stop - rest, stop))
        return int(epochs * self._lengths.sum() + sum(last))

    def scoring_rows(self) -> int:
        length = self._packer.full_length
        needed = self._packer.pack(self._lengths[:_SCORING_BLOCK], length).rows
        return self._evenly(
            needed, max(_SCORING_TOKENS * self.scoring_scale // length, 1) * self.row_multiple
        )

    def scoring(self, rows: int) -> Iterator[ScoringBatch]:
        length, done = self._packer.full_length, 0
        for first in range(0, len(self.dataset), _SCORING_BLOCK):
            examples = np.arange(first, min(first + _SCORING_BLOCK, len(self.dataset)))
            placement = self._packer.pack(self._lengths[examples], length)
            # The same tokens are hidden at every evaluation, so that losses can be compared.
            texts = self._texts(examples, seeded(self.order.seed, "scoring mask", first))
            shape = Shape(round_up(placement.rows, rows), length)
            whole, places = self._lay_out(texts, placement, shape)
            places, done = np.where(places < 0, -1, places + done), done + int((places >= 0).sum())
            for start in range(0, shape.rows, rows):
                batch = self._cut(whole, start, Shape(rows, length))
                yield ScoringBatch(batch, places[start : start + rows])

    def _first_text_in(self, shape: Shape) -> Batch:
        texts = self._texts(np.zeros(1, int), seeded(0, "mask", 0))
        return self._lay_out(texts, self._packer.pack(self._lengths[:1], shape.length), shape).batch

    def _cut(self, whole: Batch, start: int, shape: Shape) -> Batch:
        outputs = self._packer.slots(shape.length) if "reads" in whole else shape.length
        widths = dict.fromkeys(("reads", "targets", "weights"), outputs)
        rows, local = slice(start, start + shape.rows), self.local_rows(shape.rows)
        return {
            name: part[rows, : widths.get(name, shape.length)][local]
            for name, part in whole.items()
        }

    def _texts(self, examples: np.ndarray, random: np.random.RandomState) -> dict[str, Column]:
        texts = self.dataset.take(examples)
        if self.masking:
            assert isinstance(texts["inputs"], Ragged)
            texts["inputs"], texts["targets"] = self.masking(texts["inputs"], random)
        return texts

    def _lay_out(
        self, texts: dict[str, Column], placement: Placement, shape: Shape
    ) -> ScoringBatch:
        ids, targets = texts["inputs"], texts.get("targets")
        assert isinstance(ids, Ragged)
        lengths = ids.lengths()
        owner = np.repeat(np.arange(len(ids)), lengths)
        positions = np.arange(len(owner)) - ids.offsets[owner]
        cells = placement.row[owner], placement.start[owner] + positions
        batch = {
            "inputs": _scatter(ids.values, cells, shape),
            "segments": _scatter(placement.slot[owner] + 1, cells, shape),
            "positions": _scatter(positions, cells, shape),
        }
        if isinstance(types := texts.get("token_types"), Ragged):
            batch["types"] = _scatter(types.values, cells, shape)

        if self.reading in ("first", "last"):  # One output a text, in place of one a token.
            cells = placement.row, placement.slot
            shape = Shape(shape.rows, self._packer.slots(shape.length))
            reads = placement.start + (lengths - 1 if self.reading == "last" else 0)
            batch["reads"] = _scatter(reads, cells, shape)
        weights = np.ones(len(cells[0]), np.float32)
        if isinstance(targets, Ragged):
            values = targets.values
            if self.reading == "next":
                values = np.where(positions == lengths[owner] - 1, IGNORE, np.roll(values, -1))
            weights, targets = weights * (values != IGNORE), np.maximum(values, 0)
        if targets is not None:
            batch["targets"] = _scatter(targets, cells, shape)
            if self.class_weights is not None:
                weights = weights * self.class_weights[targets]
        batch["weights"] = _scatter(weights, cells, shape)
        return ScoringBatch(batch, _scatter(np.arange(len(weights)) + 1, cells, shape) - 1)


def _scatter(values: np.ndarray, cells: tuple[np.ndarray, np.ndarray], shape: Shape) -> np.ndarray:
    dtype = np.float32 if values.dtype.kind == "f" else np.int32
    grid = np.zeros((*shape, *values.shape[1:]), dtype)
    grid[cells] = values
    return grid
