"""Batches in which each text of an example is packed alone, wherever it fits best.

A short query then takes no more room than it needs, however long its passage is. With `k` texts
to an example, those of example `e` are numbered from `e * k`.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxtrain.data.dataset import Column, Dataset, Ragged
from jaxtrain.data.encoders.embedding import side
from jaxtrain.data.order import ExampleOrder
from jaxtrain.data.packed_batches import PackedBatches


@dataclass(frozen=True)
class SeparateTexts(Dataset):
    """A view of the same columns, whose one stream holds every text.

    A text's two targets are its place among the texts that were taken, and its example's score.
    """

    @property
    def sides(self) -> list[str]:
        return [*map(side, range(len(super().streams)))]

    @property
    def streams(self) -> list[str]:
        return ["inputs"]

    def __len__(self) -> int:
        return len(self.examples) * len(self.sides)

    def lengths(self) -> np.ndarray:
        columns: list[Any] = [self.columns[name] for name in self.sides]
        return np.stack([column.lengths()[self.examples] for column in columns], axis=1).ravel()

    def take(self, examples: np.ndarray) -> dict[str, Column]:
        columns: list[Any] = [self.columns[name] for name in self.sides]
        owners, sides = np.divmod(examples, len(columns))
        owners = self.examples[owners]
        ids = Ragged.of([columns[s].row(owner) for owner, s in zip(owners, sides, strict=True)])
        scores: Any = self.columns["targets"][owners] if "targets" in self.columns else 0 * owners
        targets = np.stack([np.arange(len(owners)), scores], axis=1).astype(np.float32)
        return {"inputs": ids, "targets": targets}


@dataclass(frozen=True)
class _TextOrder(ExampleOrder):
    """The texts of the examples that `of_examples` gives each step."""

    of_examples: ExampleOrder

    def at(self, step: int) -> np.ndarray:
        each = self.examples // self.of_examples.examples
        return (self.of_examples.at(step)[:, None] * each + np.arange(each)).ravel()


def separately(batches: PackedBatches) -> PackedBatches:
    """The same steps, with an output for each text."""
    texts, *peers = (
        SeparateTexts(each.columns, each.examples, each.source)
        for each in (batches.dataset, *batches.peers)
    )
    order = batches.order
    order = _TextOrder(len(texts), order.batch_size * len(texts.sides), order.seed, order)
    return replace(batches, dataset=texts, peers=peers, order=order)
