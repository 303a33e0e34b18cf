"""Batches of texts, packed so that little arithmetic goes to padding.

Packing rearranges one step's own examples. It never moves an example to another step, so the
gradient is that of the padded batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import numpy as np

from jaxtrain.data.accelerator_shapes import AcceleratorShapes
from jaxtrain.data.augment import TokenMasking
from jaxtrain.data.batches import Batches, ScoringBatch, Step, Use
from jaxtrain.data.cpu_shapes import TOKEN_COSTS, CpuShapes, Format1Shapes
from jaxtrain.data.dataset import IGNORE, WEIGHT, Dataset, Ragged
from jaxtrain.data.order import ExampleOrder, seeded
from jaxtrain.data.packing import Packer, PassCosts, Placement, Shape, pack, round_up
from jaxtrain.data.streams import Batch, Tokens

OutputsAt = Literal["first", "last", "each", "next"]
"""Where outputs are read: at a text's first or last token; or at each token, for that token's
target or for the next one's."""

_SAMPLED_EXAMPLES = 4096
_FEWEST_STEPS = 128
_FORESEEN_GROWTH = 4
_MOST_MEASURED_TEXTS = 250_000
"""Later epochs only shuffle the same texts, and measuring more would delay the start."""
_SCORING_BLOCK = 8192
_SCORING_TOKENS = 2048
_SHORT_ROW, _MIDDLE_ROW, _LONG_ROW = 128, 512, 1024


@dataclass(frozen=True, kw_only=True)
class PackedBatches(Batches):
    outputs_at: OutputsAt
    max_length: int
    """No text that the encoder gives is longer."""
    length_multiple: int = 8
    masking: TokenMasking | None = None
    sized_for: int = 0
    """The steps whose lengths decide the shapes."""
    shaped_by: Sequence[Dataset] = ()
    """The training sets that share its shapes, and so its programs. It is one of them."""
    costs: PassCosts = TOKEN_COSTS
    """By which the shapes are chosen."""
    scoring_scale: ClassVar[int] = 2  # More tokens would be no faster, and slower to compile.

    @cached_property
    def _lengths(self) -> np.ndarray:
        return self._sizes(self.dataset)

    def _sizes(self, dataset: Dataset) -> np.ndarray:
        """The places that each example takes in a row."""
        return dataset.lengths()

    @cached_property
    def _runs(self) -> list[tuple[np.ndarray, ExampleOrder]]:
        """The lengths and the order of each training set that takes these shapes."""
        others = [(self._sizes(s), replace(self.order, examples=len(s))) for s in self.shaped_by]
        return others or [(self._lengths, self.order)]

    @cached_property
    def _packer(self) -> Packer:
        every = np.concatenate([lengths for lengths, _ in self._runs])
        longest = int(every.max())
        multiple = self.length_multiple if longest > self.length_multiple / 2 else 8
        return Packer(longest, float(every.mean()), self.row_multiple, multiple)

    @cached_property
    def _on_cpu(self) -> CpuShapes:
        # The sample ignores the run's length, which may grow.
        sampled = int(np.clip(_SAMPLED_EXAMPLES // self.order.batch_size, 8, _FEWEST_STEPS))
        sample = self._lengths_in(range(sampled), every_run=True)
        if not self.sized_for:
            return Format1Shapes(self._packer, TOKEN_COSTS, sample, self.order.steps_per_epoch)
        later = partial(self._lengths_in, range(sampled, self.sized_for), every_run=True)
        return CpuShapes(self._packer, self.costs, sample, self.sized_for * len(self._runs), later)

    @cached_property
    def _on_chip(self) -> AcceleratorShapes:
        foreseen = max(_FORESEEN_GROWTH * self.sized_for, _FEWEST_STEPS)
        steps = self._lengths_in(range(foreseen), every_run=True)
        tops = [np.sort(lengths)[-self.order.batch_size :] for lengths, _ in self._runs]
        longest = np.sort(np.concatenate(tops))[-self.order.batch_size :]
        runs = len(self._runs)
        return AcceleratorShapes(self._packer, self.costs, steps, longest, self.sized_for, runs)

    @cached_property
    def rows_per_step(self) -> int:  # type: ignore[override]
        if self.accelerated:
            return self._on_chip.unsplit[0].shape.rows
        return self._on_cpu.rows_per_step

    def example(self, shape: Shape) -> Batch:
        return self._first_text_in(shape, self._packer.slots(shape.length))

    def one_row(self) -> Batch:
        return self.example(Shape(1, self._packer.full_length))

    def largest(self, rows: int) -> Use:
        if self.accelerated:
            return self._on_chip.shapes(rows)[0]
        return Use(self._on_cpu.shapes(rows)[0], 0, rows >= self.rows_per_step)

    def uses(self, rows: int, steps: range) -> set[Use]:
        if self.accelerated:
            chosen, unforeseen = self._on_chip.shapes(rows), range(0)
            if chosen[0].room == 1:
                unforeseen = range(max(self._on_chip.steps_seen, steps.start), steps.stop)
            late = (self._on_chip.cut(each, rows)[1] for each in self._lengths_in(unforeseen))
            return {*chosen, *late}
        shapes, splits = self._on_cpu.shapes(rows), rows < self.rows_per_step
        found: set[Use] = set()
        for lengths in self._lengths_in(steps):
            cut = self._on_cpu.cut(lengths, shapes)[1]
            found |= {Use(shape, 0, len(cut) == 1 and not splits) for shape in cut}
            if splits and len(found) == len(shapes):  # No later step can add a use.
                break
        return found

    def step(self, step: int, rows: int) -> Step:
        examples = self.order.at(step)
        if self.accelerated:
            placement, (shape, room, _) = self._on_chip.cut(self._lengths[examples], rows)
            shapes = [shape] * -(-placement.rows // shape.rows)
        else:
            placement, shapes = self._on_cpu.cut(self._lengths[examples], self._on_cpu.shapes(rows))
            room = 0
        texts = self._texts(examples, seeded(self.order.seed, "mask", step))
        starts = np.cumsum([0, *(shape.rows for shape in shapes)]).tolist()
        longest, slots = max(shape.length for shape in shapes), self._packer.slots
        whole = self._lay_out(texts, placement, Shape(starts[-1], longest), slots(longest)).batch
        passes = [
            self._cut(whole, start, shape, slots(shape.length))
            for start, shape in zip(starts, shapes, strict=False)
        ]
        return Step(passes, float(whole.weights.sum()), room)

    def outputs(self) -> int:
        return len(self.dataset) if self._one_output_each else int(self._lengths.sum())

    def tokens(self, first: int, stop: int) -> int:
        return self.order.total(self._lengths, first, stop)

    def scoring_rows(self) -> int:
        (length, slots), lengths = self._scoring_row, self._scored[1]
        needed = lengths.sum() / length
        if self._cut_to_fit:
            needed = pack(lengths[:_SCORING_BLOCK], length, slots).rows
        return self._scoring_rows(needed, max(_SCORING_TOKENS // length, 1), 1)

    def scoring_example(self, rows: int) -> Batch:
        length, slots = self._scoring_row
        return self._first_text_in(Shape(rows, length), slots)

    def scoring(self, rows: int) -> Iterator[ScoringBatch]:
        (length, slots), done = self._scoring_row, 0
        for first in range(0, len(self.dataset), _SCORING_BLOCK):
            examples = np.arange(first, min(first + _SCORING_BLOCK, len(self.dataset)))
            placement = pack(self._lengths[examples], length, slots)
            # The same tokens are hidden at every evaluation, so that losses can be compared.
            texts = self._texts(examples, seeded(self.order.seed, "scoring mask", first))
            shape = Shape(round_up(placement.rows, rows), length)
            whole, indices = self._lay_out(texts, placement, shape, slots)
            indices = np.where(indices < 0, -1, indices + done)
            done += int((indices >= 0).sum())
            for start in range(0, shape.rows, rows):
                batch = self._cut(whole, start, Shape(rows, length), slots)
                yield ScoringBatch(batch, indices[start : start + rows])

    @property
    def _cut_to_fit(self) -> bool:
        return self.is_foreseen and not self.accelerated

    @cached_property
    def _scored(self) -> tuple[int, np.ndarray]:
        """Of the sets that share the scoring program: the longest text, and the largest set."""
        lengths = [*map(self._sizes, self.peers), self._lengths]
        return max(int(each.max()) for each in lengths), max(lengths, key=np.sum)

    @cached_property
    def _scoring_row(self) -> tuple[int, int]:
        """Its length and slots. Up to 1,024 tokens, any input takes one of three lengths."""
        longest, lengths = self._scored
        if self._cut_to_fit:
            packer = Packer(longest, float(lengths.mean()), self.row_multiple, 8)
            return packer.full_length, packer.slots(packer.full_length)
        # A large `max_length` must not raise the cost of attention for short texts.
        needed = max(_LONG_ROW, 1 << (longest - 1).bit_length())
        most = max(min(self.max_length, needed), longest)
        most = round_up(most, self.length_multiple if most > self.length_multiple / 2 else 8)
        choices = [_SHORT_ROW, most] + [_MIDDLE_ROW] * int(lengths.sum() > 8 * _SCORING_TOKENS)
        length = min(length for length in choices if length >= longest)
        return length, min(length // 8, 32)

    def _lengths_in(self, steps: range, every_run: bool = False) -> list[np.ndarray]:
        """Of each step's texts: in this run, or in every run that takes these shapes."""
        runs = self._runs if every_run else [(self._lengths, self.order)]
        most = max(_MOST_MEASURED_TEXTS // self.order.batch_size, 8)
        return [lengths[order.at(step)] for lengths, order in runs for step in steps[:most]]

    def _first_text_in(self, shape: Shape, slots: int) -> Batch:
        texts = self._texts(np.array([self._lengths.argmin()]), seeded(0, "mask", 0))
        return self._lay_out(texts, Placement(*np.zeros((3, 1), int)), shape, slots).batch

    def _cut(self, whole: Batch, start: int, shape: Shape, slots: int) -> Batch:
        """One batch out of a larger layout, and of that only this host's rows."""
        rows, local = slice(start, start + shape.rows), self.local_rows(shape.rows)

        def cut(grid: Any, width: int) -> Any:
            return None if grid is None else grid[rows, :width][local]

        streams: dict[str, Any] = {}
        for name, (*per_token, reads) in whole.streams.items():
            length = self._stream_length(name, shape.length)
            streams[name] = Tokens._make([*(cut(g, length) for g in per_token), cut(reads, slots)])
        outputs = slots if self._one_output_each else self._stream_length("outputs", shape.length)
        return Batch(streams, cut(whole.weights, outputs), cut(whole.targets, outputs))

    def _stream_length(self, name: str, length: int) -> int:
        """In a batch of this length. Targets are as long as a stream named `outputs` is."""
        return length

    @property
    def _one_output_each(self) -> bool:
        return self.outputs_at in ("first", "last")

    def _texts(self, examples: np.ndarray, random: np.random.RandomState) -> dict[str, Any]:
        texts: dict[str, Any] = self.dataset.take(examples)
        if self.masking:
            last = self.dataset.streams[-1]
            texts[last], texts["targets"] = self.masking(texts[last], random)
        return texts

    def _lay_out(
        self, texts: dict[str, Any], placement: Placement, shape: Shape, slots: int
    ) -> ScoringBatch:
        by_text, slot_grid = (placement.row, placement.slot), Shape(shape.rows, slots)
        streams = {}
        for name in self.dataset.streams:
            ids, types, lengths = texts[name], texts.get(f"{name}+types"), texts[name].lengths()
            owner = np.repeat(np.arange(len(ids)), lengths)
            positions = np.arange(len(owner)) - ids.offsets[owner]
            cells = placement.row[owner], placement.start[owner] + positions
            reads = placement.start + (lengths - 1 if self.outputs_at == "last" else 0)
            streams[name] = Tokens(
                _scatter(ids.values, cells, shape),
                _scatter(placement.slot[owner] + 1, cells, shape),
                _scatter(positions, cells, shape),
                None if types is None else _scatter(types.values, cells, shape),
                _scatter(reads, by_text, slot_grid) if self._one_output_each else None,
            )

        if self._one_output_each:  # Else there is one for each token of the last stream.
            cells, shape = by_text, slot_grid
        targets, weights = texts.get("targets"), np.ones(len(cells[0]), np.float32)
        if self.is_weighted:
            weights = texts[WEIGHT] if self._one_output_each else texts[WEIGHT][owner]
        if isinstance(targets, Ragged):
            values = targets.values
            if self.outputs_at == "next":
                values = np.where(positions == lengths[owner] - 1, IGNORE, np.roll(values, -1))
            weights, targets = weights * (values != IGNORE), np.maximum(values, 0)
        if targets is not None:
            if self.class_weights is not None:
                weights = weights * self.class_weights[targets]
            targets = _scatter(targets, cells, shape)
        batch = Batch(dict(streams), _scatter(weights, cells, shape), targets)
        return ScoringBatch(batch, _scatter(np.arange(len(weights)) + 1, cells, shape) - 1)


def _scatter(values: np.ndarray, cells: tuple[np.ndarray, np.ndarray], shape: Shape) -> Any:
    dtype = np.float32 if values.dtype.kind == "f" else np.int32
    grid = np.zeros((*shape, *values.shape[1:]), dtype)
    grid[cells] = values
    return grid
