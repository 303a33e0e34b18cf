"""The short account of the data that is printed before training."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
from pydantic import BaseModel

from jaxtrain.data.dataset import AUDIO, SAMPLE_RATE, Column, Dataset, Ragged
from jaxtrain.data.encoders.base import InputEncoder
from jaxtrain.errors import listing


class SplitReport(BaseModel):
    examples: int
    classes: dict[str, int] = {}
    """Examples of each label; for token classification, words."""
    lengths: dict[str, int] = {}
    """The median, 95th percentile and largest number of tokens."""
    seconds: dict[str, float] = {}
    """The same of audio's lengths, and their total."""
    rates: dict[str, int] = {}
    """Audio files, by their own samples a second."""
    truncated_share: float = 0.0
    missing: dict[str, int] = {}
    """Cells filled in, by column."""
    unseen: dict[str, int] = {}
    """Cells of a category that train does not have, by column."""
    far: dict[str, int] = {}
    """Numbers far outside the range of train's, by column."""
    unrendered: dict[str, int] = {}
    """Conversations from which the chat template leaves something out, by what that is."""
    omitted: dict[str, int] = {}
    """Cells for which a text of several columns has no room, by column."""
    cut: dict[str, int] = {}
    """Targets that `max_target_length` cut short."""
    unknown: dict[str, int] = {}
    """Inputs, and targets, with a character for which the tokenizer has no token."""
    unreadable: dict[str, int] = {}
    """Examples in which most words or tokens are unknown, by the columns of their text."""
    gapped: dict[str, int] = {}
    """Rows of word ids that have a 0 between two others, by column."""
    dark: dict[str, int] = {}
    """Pictures that are almost black, by column."""
    rescaled: dict[str, int] = {}
    """Arrays on quite another scale than train's, by column."""
    dropped_rows: dict[str, int] = {}
    """Rows left out, by reason."""

    @classmethod
    def of(cls, examples: int, counts: Mapping[tuple[str, str], int]) -> "SplitReport":
        """`counts` says how many rows had each `Tally` event, which names its field."""
        counted: dict[str, Any] = {}
        for (event, subject), count in counts.items():
            field = "dropped_rows" if event == "dropped" else event
            if count and field in cls.model_fields:
                counted.setdefault(field, {})[subject] = count
        return cls(examples=examples, **counted)

    def lines(self, name: str) -> Iterator[str]:
        for title, cells in (("Missing values", self.missing), ("Unseen categories", self.unseen)):
            if cells:
                counts = [f"{column} {count:,}" for column, count in cells.items()]
                yield f"{title} in {name}: {listing(counts)}"
        for count in self.cut.values():
            yield f"Targets cut at data.max_target_length in {name}: {count:,}"
        for reason, count in self.dropped_rows.items():
            yield f"Dropped rows in {name}: {count:,} ({reason})"

    def warnings(self, name: str, inputs: InputEncoder) -> Iterator[str]:
        for event, cells in (("missing", self.missing), ("unseen", self.unseen)):
            for column, count in cells.items():
                usual, share = inputs.usual_share(event, column), count / self.examples
                is_many = count > 1 and share > 2 * (usual or 0) + 0.05
                if is_many and (usual is not None or event == "unseen"):
                    what = "is missing" if event == "missing" else "has a value unseen in training"
                    against = "" if usual is None else f", where training suggests {usual:.0%}"
                    yield (
                        f"{column!r} {what} in {count:,} of {self.examples:,} rows of {name} "
                        f"({share:.0%}{against}). Check that it is written as in the training data."
                    )
        if self.far:
            counts = listing([f"{column} {count:,}" for column, count in self.far.items()])
            yield (
                f"Numbers in {name} are far outside the training data's range, so their rows' "
                f"predictions may be absurd: {counts}. Check the units, and empty any code such as "
                "999999 that stands for no value."
            )
        for side, count in self.unknown.items():
            if count > self.examples / 100:
                verb = "read" if side == "inputs" else "write"
                yield (
                    f"{count:,} of {self.examples:,} {side} in {name} have characters that the "
                    f"model's tokenizer lacks, and so cannot {verb}. "
                    "If those matter, choose another model."
                )
        for columns, count in self.unreadable.items():
            if count > max(self.examples / 4, 1):
                yield (
                    f"In {count:,} of {self.examples:,} examples of {name}, most of the text "
                    f"({columns}) is not in the model's vocabulary. Check data.inputs, or choose a "
                    "pretrained model that knows those words."
                )
        for column, count in self.gapped.items():
            yield (
                f"{count:,} rows of {name} have a 0 between other ids in {column!r}. It is taken "
                "for padding, and removed. If it stands for something, add 1 to every id."
            )
        for column, count in self.dark.items():
            if count > self.examples / 2:
                yield (
                    f"{count:,} of {self.examples:,} pictures in {name} ({column}) are almost "
                    "black, as the model sees them. Scale them to fill 0 to 255, or 0 to 65535 in "
                    "16 bits. Give arrays that are not pictures as float32."
                )
        for column, count in self.rescaled.items():
            if count > self.examples / 2:
                yield (
                    f"{count:,} of {self.examples:,} rows of {name} ({column}) are far larger or "
                    "smaller than those that the model learned from. Scale them in the same way: "
                    "was one divided by 255, or standardised, and the other not?"
                )
        if self.omitted:
            yield (
                f"data.max_length leaves no room for {listing([*self.omitted])} in up to "
                f"{max(self.omitted.values()):,} of {self.examples:,} rows of {name}. Raise it, or "
                "put the columns that matter most first in data.inputs."
            )
        for what, count in self.unrendered.items():
            yield (
                f"The model's chat template leaves {what} out of {count:,} of {self.examples:,} "
                f"conversations in {name}, so the model never sees that."
            )


class DataReport(BaseModel):
    splits: dict[str, SplitReport]
    inputs: list[str]
    column_types: dict[str, str]
    """What each input and target was read as."""
    dropped_columns: dict[str, str]
    """Why each column is not used."""
    overlap: dict[str, int]
    """Examples of validation and of test whose encoded inputs are also in train."""
    examples: list[dict[str, Any]]
    """The first three texts of train, decoded, with the stretches that are scored."""
    example: str
    """The first example, for people."""

    @property
    def truncated_share(self) -> float:
        """The share of training examples that `max_length` cut short."""
        return self.splits["train"].truncated_share

    def as_dict(self) -> dict[str, Any]:
        """Without examples, since a summary is often shared."""
        shared = self.model_dump(exclude={"examples", "example"})
        return shared | {"truncated_share": self.truncated_share}

    def lines(self) -> list[str]:
        train = self.splits["train"]
        sizes = ", ".join(f"{split.examples:,} {name}" for name, split in self.splits.items())
        lines = [f"Examples: {sizes}", f"Inputs: {listing(self.inputs)}"]
        by_type: dict[str, list[str]] = {}
        for column, kind in self.column_types.items():
            by_type.setdefault(kind, []).append(column)
        lines += ["Read as:", *(f"  {kind}: {listing(names)}" for kind, names in by_type.items())]
        if total := sum(train.classes.values()):
            largest = sorted(train.classes.items(), key=lambda item: -item[1])
            shares = [f"{label} {count / total:.1%}" for label, count in largest]
            lines.append(f"Classes: {listing(shares)}")
        if train.lengths:
            lengths = ", ".join(f"{name} {tokens:,}" for name, tokens in train.lengths.items())
            lines.append(f"Tokens: {lengths}; {train.truncated_share:.1%} truncated")
        if train.seconds:
            lengths = ", ".join(f"{name} {each:,.1f}" for name, each in train.seconds.items())
            rates = [f"{int(rate):,} Hz ({files:,})" for rate, files in train.rates.items()]
            lines += [f"Seconds of audio: {lengths}", f"Sample rates: {listing(rates)}"]
        if self.dropped_columns:
            reasons = [f"{name} ({reason})" for name, reason in self.dropped_columns.items()]
            lines.append(f"Dropped columns: {listing(reasons)}")
        for name, split in self.splits.items():
            lines += split.lines(name)
            if shared := self.overlap.get(name):
                lines.append(f"Rows in both train and {name}: {shared:,}")
        return [*lines, self.example]


def describe_split(
    dataset: Dataset, counts: Mapping[tuple[str, str], int], labels: list[Any] | None
) -> SplitReport:
    report = SplitReport.of(len(dataset), counts)
    report.truncated_share = counts.get(("truncated", ""), 0) / len(dataset.row_starts())
    if dataset.is_text:
        report.lengths = {name: int(each) for name, each in _spread(dataset.lengths()).items()}
    if isinstance(clips := dataset.columns.get(AUDIO), Ragged):
        seconds = clips.lengths()[dataset.examples] / SAMPLE_RATE
        report.seconds = _spread(seconds) | {"total": float(seconds.sum())}
        rates = {rate: n for (event, rate), n in counts.items() if event == "rate" and n}
        report.rates = dict(sorted(rates.items(), key=lambda item: -item[1]))
    if labels:
        totals = sum(_class_counts(part, len(labels)) for part in _parts(dataset, "targets"))
        report.classes = dict(zip(map(str, labels), np.asarray(totals).tolist(), strict=True))
    return report


def _spread(lengths: np.ndarray) -> dict[str, float]:
    figures = np.percentile(lengths, [50, 95, 100]).tolist()
    return dict(zip(["median", "95th percentile", "longest"], figures, strict=True))


def count_overlap(datasets: Mapping[str, Dataset]) -> dict[str, int]:
    others = [name for name in datasets if name != "train"]
    hashes = {name: _hashes(dataset) for name, dataset in datasets.items() if others}
    return {name: int(np.isin(hashes[name], hashes["train"]).sum()) for name in others}


def _hashes(dataset: Dataset) -> np.ndarray:
    each = [np.concatenate([*map(_row_hashes, _parts(dataset, name))]) for name in dataset.streams]
    return reduce(lambda earlier, later: 31 * earlier + later, [h.view(np.uint64) for h in each])


def _parts(dataset: Dataset, name: str) -> Iterator[Column]:
    """A column, a few megabytes at a time."""
    column = dataset.columns[name]
    values = column.values if isinstance(column, Ragged) else column
    step = max(2**21 * len(column) // max(values.nbytes, 1), 1)
    return (column[dataset.examples[at : at + step]] for at in range(0, len(dataset), step))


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
