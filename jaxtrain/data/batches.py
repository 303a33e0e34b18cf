"""A data set as batches; and those whose examples all have one shape, such as images."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxtrain.data.augment import Augmenter
from jaxtrain.data.dataset import WEIGHT, Column, Dataset, Ragged
from jaxtrain.data.order import ExampleOrder
from jaxtrain.data.packing import Shape, round_up
from jaxtrain.data.streams import Batch, Changes


class Step(NamedTuple):
    """One update's microbatches, and the weight of all their targets together."""

    passes: list[Batch]
    weight: float
    room: int = 0
    """The passes that its one program can loop over. 0 if each pass is a program of its own."""


class Use(NamedTuple):
    """A shape that some steps take."""

    shape: Shape
    room: int
    """As in `Step`. With 1, the program has no loop."""
    alone: bool
    """Whether it holds the whole step."""


class ScoringBatch(NamedTuple):
    batch: Batch
    indices: np.ndarray
    """For each output on every host, its index in the results; -1 for filler."""


@dataclass(frozen=True, kw_only=True)
class Batches(ABC):
    """A data set, as steps to train on or as batches to score."""

    dataset: Dataset
    order: ExampleOrder
    row_multiple: int = 1
    """Rows are shared evenly between this many devices."""
    local_rows: Callable[[int], slice] = slice
    """Which of a batch's rows this host loads. Batches hold only those."""
    class_weights: np.ndarray | None = None
    is_weighted: bool = False
    """Whether each example counts as its `WEIGHT` says."""
    accelerated: bool = False
    """An accelerator is best with few shapes and large batches, and loops over passes itself."""
    peers: Sequence[Dataset] = ()
    """The data sets that share one scoring program with this one."""
    is_foreseen: bool = False
    """Whether nothing but the peers will be scored. The CPU's one shape is then cut to fit them."""
    scoring_scale: ClassVar[int] = 8
    """How many times a CPU's batch an accelerator scores."""

    @property
    @abstractmethod
    def rows_per_step(self) -> int:
        """The microbatch size at which a step is one pass."""

    @abstractmethod
    def example(self, shape: Shape) -> Batch:
        """A whole training batch of this shape."""

    @abstractmethod
    def largest(self, rows: int) -> Use:
        """What needs the most memory, of all that `step` gives with this microbatch size."""

    @abstractmethod
    def uses(self, rows: int, steps: range) -> set[Use]:
        """All that `step` gives for these steps."""

    @abstractmethod
    def step(self, step: int, rows: int) -> Step:
        """A step's examples, in microbatches of at most `rows` rows."""

    @abstractmethod
    def scoring_rows(self) -> int:
        """Rows to score at once if memory allows. Unless foreseen, one of a few for any data."""

    @abstractmethod
    def scoring_example(self, rows: int) -> Batch:
        """A whole batch of the shape that `scoring` gives."""

    @abstractmethod
    def scoring(self, rows: int) -> Iterator[ScoringBatch]:
        """Every example once, unchanged, in batches of one shape."""

    @abstractmethod
    def one_row(self) -> Batch:
        """The smallest batch, for tracing shapes."""

    def two_rows(self) -> Batch:
        """For tracing a user's code, whose `squeeze()` would drop the axis of a single row."""
        return self.scoring_example(2)

    def outputs(self) -> int:
        """How many real ones `scoring` gives."""
        return len(self.dataset)

    def tokens(self, first: int, stop: int) -> int | None:
        """Real tokens in these steps, if the data is text."""
        return None

    def _scoring_rows(self, needed: float, ample: int, few: int) -> int:
        """`ample` rows keep a CPU busy, and a small input gets `few`. On an accelerator, filler
        costs less than a second program."""
        if self.accelerated:
            return self.scoring_scale * ample * self.row_multiple
        if self.is_foreseen:
            passes = math.ceil(needed / (ample * self.row_multiple))
            return round_up(needed / passes, self.row_multiple)
        return (ample if needed > ample * self.row_multiple else few) * self.row_multiple


@dataclass(frozen=True, kw_only=True)
class DenseBatches(Batches):
    augmenter: Augmenter | None = None
    padded_length: int = 0
    """Waveforms are padded to this length with zeros, as are texts for a model that cannot pack."""
    output_width: int = 0
    """With thousands of classes, the outputs and not the inputs fill the memory."""

    @property
    def rows_per_step(self) -> int:
        return round_up(min(self.order.batch_size, len(self.dataset)), self.row_multiple)

    def example(self, shape: Shape) -> Batch:
        return self._batch(**self._choose(0, shape.rows))

    def one_row(self) -> Batch:
        return self.scoring_example(1)

    def largest(self, rows: int) -> Use:
        passes = -(-self.rows_per_step // rows)
        return Use(Shape(rows, 0), passes if self.accelerated else 0, passes == 1)

    def uses(self, rows: int, steps: range) -> set[Use]:
        return {self.largest(rows)}

    def step(self, step: int, rows: int) -> Step:
        examples = self.order.at(step)
        whole = self._choose(step, round_up(len(examples), rows))
        starts, local = range(0, len(examples), rows), self.local_rows(rows)
        passes = [
            self._batch(**{name: part[i : i + rows][local] for name, part in whole.items()})
            for i in starts
        ]
        weights, _ = self._mixed_weights(whole["examples"], whole)
        return Step(passes, float(weights[: len(examples)].sum()), self.largest(rows).room)

    def stacked(self, first: int, count: int) -> Batch:
        """`count` one-pass steps, stacked on a new first axis."""
        steps = [self._choose(step, self.rows_per_step) for step in range(first, first + count)]
        return self._batch(**{name: np.stack([each[name] for each in steps]) for name in steps[0]})

    def scoring_rows(self) -> int:
        values = max(sum(math.prod(each.shape) for each in self.one_row().streams.values()), 1)
        ample = int(np.clip(2**18 // max(values, self.output_width // 8), 16, 1024))
        ample = 4 if self.dataset.is_audio else ample  # A clip is as much work as ten pictures.
        needed = max(map(len, (self.dataset, *self.peers)))
        return self._scoring_rows(needed, ample, few=ample // 8 or 1)

    def scoring_example(self, rows: int) -> Batch:
        return self._batch(*_filled(np.zeros(1, int), rows))

    def scoring(self, rows: int) -> Iterator[ScoringBatch]:
        for start in range(0, len(self.dataset), rows):
            examples, real = _filled(np.arange(start, min(start + rows, len(self.dataset))), rows)
            local = self.local_rows(rows)
            batch = self._batch(examples[local], real[local])
            yield ScoringBatch(batch, np.where(real, examples, -1))

    def _choose(self, step: int, rows: int) -> dict[str, np.ndarray]:
        """For each row of a step: its example, whether it is real, and how to change it."""
        examples, real = _filled(self.order.at(step), rows)
        drawn = self.augmenter.draw(self.order, step) if self.augmenter else {}
        changes = {name: _filled(part, rows)[0] for name, part in drawn.items()}
        return {"examples": examples, "real": real, **changes}

    def _batch(self, examples: np.ndarray, real: np.ndarray, **drawn: Any) -> Batch:
        """`examples` may have an axis of steps before its rows."""
        columns = {
            name: (dense := self._dense(column)).reshape(*examples.shape, *dense.shape[1:])
            for name, column in self.dataset.take(examples.ravel()).items()
        }
        streams = {name: columns[name] for name in self.dataset.streams}
        if self.augmenter and self.augmenter.target_shape:
            shape = *examples.shape, *self.augmenter.target_shape
            columns["targets"] = columns["targets"].reshape(shape)
        weights, target_share = self._mixed_weights(examples, drawn)
        if "partner" in drawn:
            # Each row brings its partner along, so no device or pass needs another's rows.
            drawn |= {"partner": self._batch(drawn["partner"], real), "target_share": target_share}
        changes = Changes(**drawn) if drawn else None
        return Batch(streams, real * weights, columns.get("targets"), changes)

    def _mixed_weights(self, examples: np.ndarray, drawn: Mapping[str, Any]) -> tuple[Any, Any]:
        """Each row's weight, and the share of it that is its partner's.

        Aiming at targets mixed by that share gives the gradient of the two examples' own weighted
        losses, mixed as their pixels are. That holds for cross-entropies and the squared error.
        """
        weights = self._weights(examples)
        if "partner" not in drawn:
            return weights, None
        theirs = drawn["share"] * self._weights(drawn["partner"])
        weights = (1 - drawn["share"]) * weights + theirs
        return weights, theirs / np.where(weights > 0, weights, 1)

    def _weights(self, examples: np.ndarray) -> np.ndarray:
        chosen, weights = self.dataset.select(examples), np.ones(examples.shape, np.float32)
        if self.class_weights is not None:
            weights *= self.class_weights[np.asarray(chosen.column("targets"))]
        return weights * np.asarray(chosen.column(WEIGHT)) if self.is_weighted else weights

    def _dense(self, column: Column) -> Any:
        if isinstance(column, Ragged):
            return column.padded(self.padded_length)
        return np.asarray(column)


def _filled(examples: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """`examples`, repeated to fill `rows`, and which rows are real."""
    row = np.arange(rows)
    return examples[row % len(examples)], row < len(examples)
