"""Seeded, stratified choices of rows, and views of a source that hold only those rows."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from jaxtrain.data.order import seeded
from jaxtrain.data.sources.base import Chunk, ColumnFacts, Outline, Source
from jaxtrain.errors import UserError


def choose_rows(
    strata: np.ndarray,
    limit: int | None,
    share: float | None,
    seed: int,
    groups: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """The sorted rows of train and of validation. `strata` holds each row's class."""
    rng = np.random.default_rng(seed)
    rows = np.arange(len(strata))
    if limit is not None and limit < len(rows):
        # Two of each class, so that the split below can put one on each side.
        rows = rows[_sample(strata, limit, rng, at_least=2 if share else 1, leave=0)]
    if not share:
        return rows, None
    if len(rows) < 2:
        raise UserError(
            "data.train gives one example, too few to set a share aside. Remove data.validation, "
            "or, for plain text, lower data.max_length."
        )
    size = min(max(round(share * len(rows)), 1), len(rows) - 1)
    if groups is None:
        held_out = _sample(strata[rows], size, rng, at_least=1, leave=1)
    else:
        held_out = _sample_groups(strata[rows], _shuffled(groups[rows], seed, least=2), size)
    if not held_out.any():
        raise UserError("No class has two rows, so none can be spared. Remove data.validation.")
    return rows[~held_out], rows[held_out]


def choose_folds(
    strata: np.ndarray, folds: int, seed: int, groups: np.ndarray | None = None
) -> np.ndarray:
    """The fold that holds out each row, counted from 1."""
    from sklearn.model_selection import KFold, StratifiedGroupKFold, StratifiedKFold

    if len(strata) < folds:
        raise UserError(f"data.train has {len(strata)} rows, too few for data.folds. Lower it.")
    counts = np.bincount(strata)
    is_stratified = folds <= counts.max() < len(strata)
    if groups is None:
        kind = StratifiedKFold if is_stratified else KFold
        splitter = kind(folds, shuffle=True, random_state=seed)
    else:  # Its own shuffle differs between versions, and a run may continue on another.
        splitter, groups = StratifiedGroupKFold(folds), _shuffled(groups, seed, least=folds)
    numbers = np.zeros(len(strata), np.int32)
    with warnings.catch_warnings(action="ignore"):  # A rare class need not be in every fold.
        splits = splitter.split(strata, strata * is_stratified, groups)
        for number, (_, held_out) in enumerate(splits, 1):
            numbers[held_out] = number
    if len(np.unique(numbers)) < folds:
        raise UserError("The groups of data.group leave a fold empty. Lower data.folds.")
    return numbers


def _shuffled(groups: np.ndarray, seed: int, least: int) -> np.ndarray:
    """The same groups, numbered from 0 in a seeded order."""
    distinct, numbers = np.unique(groups, return_inverse=True)
    if len(distinct) < least:
        raise UserError(
            f"The column in data.group has {len(distinct)} distinct values, and this split needs "
            f"{least}. Choose another column{', or lower data.folds' * (least > 2)}."
        )
    return seeded(seed, "groups", 0).permutation(len(distinct))[numbers]


def _sample_groups(strata: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
    """A mask of whole groups, with about `size` rows. A group counts as its commonest class."""
    sizes = np.bincount(groups)
    pairs, counts = np.unique(np.stack([groups, strata]), axis=1, return_counts=True)
    by_count = np.lexsort((-counts, pairs[0]))
    classes = pairs[1, by_count][np.searchsorted(pairs[0], np.arange(len(sizes)))]
    place = np.zeros(len(sizes))
    for own in (classes == each for each in np.unique(classes)):
        place[own] = (np.cumsum(sizes[own]) - sizes[own] / 2) / sizes[own].sum()
    queue = np.argsort(place, kind="stable")
    taken = np.abs(np.cumsum(sizes[queue])[:-1] - size).argmin() + 1
    return np.isin(groups, queue[:taken])


def _sample(
    strata: np.ndarray, size: int, rng: np.random.Generator, at_least: int, leave: int
) -> np.ndarray:
    """A mask of `size` rows, with each class in proportion and `leave` rows of it untouched."""
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    counts = np.unique(strata, return_counts=True)[1]
    class_size = np.repeat(counts, counts)
    rank = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    # Each class is spread evenly over a queue, so any head of the queue is in proportion.
    # Its first rows go to the front, so that a rare class is not left out.
    place = (rank + 0.5) / class_size - np.maximum(at_least - rank, 0)
    allowed = np.flatnonzero(rank < class_size - leave)
    mask = np.zeros(len(strata), bool)
    mask[order[allowed[np.argsort(place[allowed], kind="stable")[:size]]]] = True
    return mask


def read(source: Source, columns: Sequence[str], at_once: int = 8192) -> Iterator[Chunk]:
    """Every row in order, at most `at_once` at a time."""
    for chunk in source.chunks(list(dict.fromkeys(columns))):
        for first in range(0, len(chunk), at_once):
            rows = chunk.take(np.arange(first, min(first + at_once, len(chunk))))
            rows.start = chunk.start + first
            yield rows


class Subset(Source):
    """The given rows of a source, which must be sorted."""

    def __init__(self, source: Source, rows: np.ndarray) -> None:
        self.source, self.rows = source, rows
        self.name, self.layout, self.paths = source.name, source.layout, source.paths
        self.options, self.targets = source.options, source.targets
        self.category_orders, self.files = source.category_orders, source.files
        self.whole: Source = source.whole if isinstance(source, Subset) else source

    @property
    def fingerprint(self) -> str:
        """That of the whole source; the config says which rows are chosen."""
        return self.source.fingerprint

    @property
    def outline(self) -> Outline:
        """That of the whole source, so a column has one kind in every split."""
        return self.source.outline

    def __len__(self) -> int:
        return len(self.rows)

    def about(self, column: str) -> ColumnFacts:
        return self.source.about(column)

    def places(self, rows: Sequence[int]) -> list[str]:
        return self.source.places(self.rows[list(rows)].tolist())

    def blocks(self) -> Iterator[Chunk]:
        for chunk in self.source.chunks([]):
            first, end = np.searchsorted(self.rows, [chunk.start, chunk.start + len(chunk)])
            if first < end:
                yield chunk.take(self.rows[first:end] - chunk.start)
            if end == len(self.rows):
                return


def spread(source: Source, size: int) -> Subset:
    """Up to `size` rows, evenly spaced, so that a sorted file is fairly sampled."""
    return Subset(source, np.unique(np.linspace(0, len(source) - 1, size).astype(int)))
