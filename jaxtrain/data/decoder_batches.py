"""Batches for an encoder-decoder: its `inputs`, and the decoder's tokens as `outputs`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxtrain.data.batches import DenseBatches, ScoringBatch, Step
from jaxtrain.data.dataset import Dataset, Ragged
from jaxtrain.data.packed_batches import PackedBatches
from jaxtrain.data.packing import Placement, Shape, round_up
from jaxtrain.data.streams import Batch, Tokens

_RATIOS = 2 ** np.arange(-2, 5.5, 0.5)


@dataclass(frozen=True, kw_only=True)
class PackedPairs(PackedBatches):
    """The decoder's rows are a fixed share of the encoder's length. An example takes the same share
    of both, that of its fuller side, so that packing one row packs the other."""

    opening: int
    """Tokens at the start of each target that are not scored."""

    @cached_property
    def _ratio(self) -> float:
        sides = [(each.lengths(), _written(each)) for each in self.peers or [self.dataset]]
        read, written = map(np.concatenate, zip(*sides, strict=True))
        # A place costs about the same on either side, as the loss skips the decoder's padding.
        costs = [np.maximum(read, r * written).sum() * (1 + 1 / r) for r in _RATIOS]
        return float(_RATIOS[np.argmin(costs)])

    def _sizes(self, dataset: Dataset) -> np.ndarray:
        return np.maximum(dataset.lengths(), np.ceil(self._ratio * _written(dataset)).astype(int))

    def outputs(self) -> int:
        return int(_written(self.dataset).sum())

    def tokens(self, first: int, stop: int) -> int:
        return self.order.total(self._tokens_each, first, stop)

    @cached_property
    def _tokens_each(self) -> np.ndarray:
        return self.dataset.lengths() + _written(self.dataset)

    def _stream_length(self, name: str, length: int) -> int:
        return round_up(length / self._ratio, 8) if name == "outputs" else length

    def _lay_out(
        self, texts: dict[str, Any], placement: Placement, shape: Shape, slots: int
    ) -> ScoringBatch:
        read = _tokens(texts["inputs"], placement, shape)
        scaled = placement._replace(start=(placement.start / self._ratio + 1e-6).astype(int))
        shape = Shape(shape.rows, self._stream_length("outputs", shape.length))
        batch = _teacher_forced(texts["targets"], scaled, shape, self.opening)
        real = batch.first.segments > 0
        indices = np.where(real, real.cumsum().reshape(real.shape) - 1, -1)
        return ScoringBatch(batch._replace(streams={"inputs": read, **batch.streams}), indices)


@dataclass(frozen=True, kw_only=True)
class PaddedPairs(DenseBatches):
    """For inputs of one size, such as sounds. Each has a row, and its target is padded."""

    opening: int

    @cached_property
    def _length(self) -> int:
        return round_up(max(_written(each).max() for each in (self.dataset, *self.peers)), 16)

    def step(self, step: int, rows: int) -> Step:
        scored = _written(self.dataset.select(self.order.at(step))) + 1 - self.opening
        return super().step(step, rows)._replace(weight=float(scored.sum()))

    def _batch(self, examples: np.ndarray, real: np.ndarray, **drawn: Any) -> Batch:
        columns: dict[str, Any] = self.dataset.take(examples.ravel())
        rows = np.arange(examples.size)
        places, shape = Placement(rows, 0 * rows, 0 * rows), Shape(len(rows), self._length)
        written = _teacher_forced(columns["targets"], places, shape, self.opening)

        def shaped(part: Any) -> Any:
            return None if part is None else part.reshape(*examples.shape, *part.shape[1:])

        read = shaped(self._dense(columns[self.dataset.streams[0]]))
        streams = {"inputs": read, "outputs": Tokens(*map(shaped, written.first))}
        return Batch(streams, shaped(written.weights) * real[..., None], shaped(written.targets))


def _written(dataset: Dataset) -> np.ndarray:
    """The tokens that the decoder reads: all of a target but its end."""
    targets = dataset.columns["targets"]
    assert isinstance(targets, Ragged)
    return targets.offsets[dataset.examples + 1] - targets.offsets[dataset.examples] - 1


def _teacher_forced(whole: Ragged, placement: Placement, shape: Shape, opening: int) -> Batch:
    """At each token of a target, the decoder is scored on the next."""
    offsets = whole.offsets - np.arange(len(whole.offsets))
    given, following = (
        _tokens(Ragged(np.delete(whole.values, ends), offsets), placement, shape)
        for ends in (whole.offsets[1:] - 1, whole.offsets[:-1])
    )
    weights = (given.segments > 0) & (given.positions >= opening - 1)
    return Batch({"outputs": given}, weights.astype(np.float32), following.ids)


def _tokens(texts: Ragged, placement: Placement, shape: Shape) -> Tokens:
    owner = np.repeat(np.arange(len(texts)), texts.lengths())
    positions = np.arange(len(owner)) - texts.offsets[owner]
    grids: Any = np.zeros((3, *shape), np.int32)
    cells = placement.row[owner], placement.start[owner] + positions
    grids[:, *cells] = texts.values, placement.slot[owner] + 1, positions
    return Tokens(*grids)
