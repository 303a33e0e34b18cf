"""The short account of the data that is printed before training."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

from jaxtrain.data.dataset import Column, Dataset, Ragged
from jaxtrain.data.encoders.base import Tally

_LISTED = 10


class SplitReport(BaseModel):
    examples: int
    classes: dict[str, int] = {}
    """Examples of each label; for token classification, words."""
    lengths: dict[str, int] = {}
    """The median, 95th percentile and largest number of tokens."""
    truncated_share: float = 0.0
    missing: dict[str, int] = {}
    """Cells filled in, by column."""
    dropped_rows: dict[str, int] = {}
    """Rows left out, by reason."""


class DataReport(BaseModel):
    splits: dict[str, SplitReport]
    inputs: list[str]
    dropped_columns: dict[str, str]
    """Why each column is not used."""
    overlap: dict[str, int]
    """Examples of validation and of test whose encoded inputs are also in train."""

    @property
    def truncated_share(self) -> float:
        """The share of training examples that `max_length` cut short."""
        return self.splits["train"].truncated_share

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump() | {"truncated_share": self.truncated_share}

    def lines(self) -> list[str]:
        train = self.splits["train"]
        sizes = ", ".join(f"{split.examples:,} {name}" for name, split in self.splits.items())
        lines = [f"Examples: {sizes}", f"Inputs: {_listing(self.inputs)}"]
        if total := sum(train.classes.values()):
            largest = sorted(train.classes.items(), key=lambda item: -item[1])
            shares = [f"{label} {count / total:.1%}" for label, count in largest]
            lines.append(f"Classes: {_listing(shares)}")
        if train.lengths:
            lengths = ", ".join(f"{name} {tokens:,}" for name, tokens in train.lengths.items())
            lines.append(f"Tokens: {lengths}; {train.truncated_share:.1%} truncated")
        if self.dropped_columns:
            reasons = [f"{name} ({reason})" for name, reason in self.dropped_columns.items()]
            lines.append(f"Dropped columns: {_listing(reasons)}")
        for name, split in self.splits.items():
            if split.missing:
                counts = [f"{column} {count:,}" for column, count in split.missing.items()]
                lines.append(f"Missing values in {name}: {_listing(counts)}")
            for reason, count in split.dropped_rows.items():
                lines.append(f"Dropped rows in {name}: {count:,} ({reason})")
            if shared := self.overlap.get(name):
                lines.append(f"Rows in both train and {name}: {shared:,}")
        return lines


def _listing(items: list[str]) -> str:
    more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more


def describe_split(dataset: Dataset, tally: Tally, labels: list[Any] | None) -> SplitReport:
    report = SplitReport(
        examples=len(dataset),
        truncated_share=tally.truncated / len(dataset),
        missing=dict(+tally.missing),
        dropped_rows=dict(+tally.dropped),
    )
    if isinstance(dataset.columns["inputs"], Ragged):
        tokens = np.percentile(dataset.lengths(), [50, 95, 100]).astype(int).tolist()
        report.lengths = dict(zip(["median", "95th percentile", "longest"], tokens, strict=True))
    if labels:
        counts = sum(_class_counts(part, len(labels)) for part in _parts(dataset, "targets"))
        report.classes = dict(zip(map(str, labels), np.asarray(counts).tolist(), strict=True))
    return report


def count_overlap(datasets: Mapping[str, Dataset]) -> dict[str, int]:
    others = [name for name in datasets if name != "train"]
    hashes = {
        name: np.concatenate([_row_hashes(part) for part in _parts(dataset, "inputs")])
        for name, dataset in datasets.items()
        if others
    }
    return {name: int(np.isin(hashes[name], hashes["train"]).sum()) for name in others}


def _parts(dataset: Dataset, name: str) -> Iterator[Column]:
    """A column, a few megabytes at a time."""
    column = dataset.columns[name]
    values = column.values if isinstance(column, Ragged) else column
    step = max(2**21 * len(column) // max(values.nbytes, 1), 1)
    return (column[dataset.rows[first : first + step]] for first in range(0, len(dataset), step))


def _class_counts(targets: Column, classes: int) -> np.ndarray:
    ids = targets.values if isinstance(targets, Ragged) else targets
    if ids.ndim == 2:
        return np.count_nonzero(ids, axis=0)
    return np.bincount(ids[ids >= 0], minlength=classes)


def _row_hashes(inputs: Column) -> np.ndarray:
    if isinstance(inputs, Ragged):
        return np.array([hash(inputs.row(row).tobytes()) for row in range(len(inputs))])
    # A random linear function of each row's bytes, which needs no loop over rows.
    data = inputs.reshape(len(inputs), -1).view(np.uint8)
    words = data if data.shape[1] % 4 else data.view(np.uint32)
    return words @ np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
