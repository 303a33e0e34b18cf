"""Batches of examples that all have one shape: tables, arrays and images.

A batch is a dict of arrays whose first axis is rows. `weights` says how much each target counts,
and is 0 for the filler that gives every batch the same shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxtrain.data.augment import DRAWS_PER_IMAGE, augment_images
from jaxtrain.data.dataset import Column, Dataset, Ragged
from jaxtrain.data.order import ExampleOrder, seeded
from jaxtrain.data.packing import round_up

Batch = dict[str, np.ndarray]


class Step(NamedTuple):
    """One update's microbatches, and the weight of all their targets together."""

    passes: list[Batch]
    weight: float


class ScoringBatch(NamedTuple):
    batch: Batch
    places: np.ndarray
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
    scoring_scale: int = 1
    """An accelerator needs this many times a CPU's batch to be kept busy."""

    @property
    @abstractmethod
    def rows_per_step(self) -> int:
        """The microbatch size at which a step is one pass."""

    @abstractmethod
    def largest(self, rows: int) -> Batch:
        """A whole batch of the largest shape that `step` gives with this microbatch size."""

    @abstractmethod
    def step(self, step: int, rows: int) -> Step:
        """A step's examples, in microbatches of at most `rows` rows."""

    @abstractmethod
    def scoring_rows(self) -> int:
        """Rows to score at once if memory allows: enough to keep the devices busy."""

    @abstractmethod
    def scoring(self, rows: int) -> Iterator[ScoringBatch]:
        """Every example once, unchanged, in batches of one shape with at most `rows` rows."""

    def one_row(self) -> Batch:
        """The smallest batch, for tracing shapes."""
        return self.largest(1)

    def tokens(self, first: int, stop: int) -> int | None:
        """Real tokens in these steps, if the data is text."""
        return None

    def _evenly(self, needed: int, most: int) -> int:
        """The fewest rows that cover `needed` in as few batches as `most` would."""
        return round_up(needed / -(-needed // most), self.row_multiple)


@dataclass(frozen=True, kw_only=True)
class DenseBatches(Batches):
    augment: Collection[str] = ()
    padded_length: int = 0
    """Texts are padded to this length with zeros, for a model that knows nothing of packing."""

    @property
    def rows_per_step(self) -> int:
        return round_up(min(self.order.batch_size, len(self.dataset)), self.row_multiple)

    def largest(self, rows: int) -> Batch:
        return self._batch(*_filled(np.zeros(1, int), rows))

    def step(self, step: int, rows: int) -> Step:
        examples = self.order.at(step)
        whole = self._choose(step, round_up(len(examples), rows))
        starts, local = range(0, len(examples), rows), self.local_rows(rows)
        passes = [self._batch(*(part[i : i + rows][local] for part in whole)) for i in starts]
        if self.class_weights is None:
            return Step(passes, len(examples))
        labels = self.dataset.select(examples).column("targets")
        return Step(passes, float(self.class_weights[np.asarray(labels)].sum()))

    def stacked(self, first: int, count: int) -> Batch:
        """`count` one-pass steps, stacked on a new first axis."""
        rows = self.rows_per_step
        chosen = zip(
            *(self._choose(step, rows) for step in range(first, first + count)), strict=True
        )
        flat = self._batch(*(np.concatenate(parts) for parts in chosen))
        return {name: part.reshape(count, rows, *part.shape[1:]) for name, part in flat.items()}

    def scoring_rows(self) -> int:
        values = max(self.one_row()["inputs"].size, 1)
        per_device = int(np.clip(2**18 // values, 16, 1024)) * self.scoring_scale
        return self._evenly(len(self.dataset), per_device * self.row_multiple)

    def scoring(self, rows: int) -> Iterator[ScoringBatch]:
        for start in range(0, len(self.dataset), rows):
            examples, real = _filled(np.arange(start, min(start + rows, len(self.dataset))), rows)
            local = self.local_rows(rows)
            batch = self._batch(examples[local], real[local])
            yield ScoringBatch(batch, np.where(real, examples, -1))

    def _choose(self, step: int, rows: int) -> tuple[np.ndarray, ...]:
        """For each row of a step: its example, whether it is real, and any random numbers."""
        examples = self.order.at(step)
        if not self.augment:
            return _filled(examples, rows)
        random = seeded(self.order.seed, "augment", step)
        draws = random.random_sample((len(examples), DRAWS_PER_IMAGE))
        return *_filled(examples, rows), _filled(draws, rows)[0]

    def _batch(
        self, examples: np.ndarray, real: np.ndarray, draws: np.ndarray | None = None
    ) -> Batch:
        batch = {name: self._dense(column) for name, column in self.dataset.take(examples).items()}
        if draws is not None:
            batch["inputs"] = augment_images(batch["inputs"], self.augment, draws)
        batch["weights"] = real.astype(np.float32)
        if self.class_weights is not None:
            batch["weights"] *= self.class_weights[batch["targets"]]
        return batch

    def _dense(self, column: Column) -> np.ndarray:
        if not isinstance(column, Ragged):
            return np.asarray(column)
        padded = np.zeros((len(column), self.padded_length), np.int32)
        padded[np.arange(self.padded_length) < column.lengths()[:, None]] = column.values
        return padded


def _filled(examples: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """`examples`, repeated to fill `rows`, and which rows are real."""
    places = np.arange(rows)
    return examples[places % len(examples)], places < len(examples)
