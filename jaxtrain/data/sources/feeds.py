"""One pass over a data set, loader or iterable, in a reproducible order."""

import itertools
import logging
import operator
import random
import sys
import zlib
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.sources.frames import comes_from
from jaxtrain.errors import UserError

logger = logging.getLogger(__name__)

_TF_ENDLESS = -1
_TF_BATCHES = {
    **dict.fromkeys(("BatchDataset", "PaddedBatchDataset", "ParallelBatchDataset"), True),
    **dict.fromkeys(("UnbatchDataset", "TensorSliceDataset"), False),
    **dict.fromkeys(("FlatMapDataset", "InterleaveDataset", "ParallelInterleaveDataset"), None),
}
"""Whether the items are batches after each of these steps. The others leave that as it was."""


class Feed(NamedTuple):
    items: Iterable[Any]
    length: int | None = None
    """The most items that it gives, if that is known."""
    batched: bool | None = None
    """None if only the items can tell."""
    shuffled: bool = False
    """Whether each pass has another order, whatever is seeded."""
    collated: bool = False
    """Whether the user's own function makes each item out of several examples."""


def feed_of(data: Any, name: str) -> Feed:
    if comes_from(data, "torch", "DataLoader"):
        return _of_loader(data, name)
    if comes_from(data, "tensorflow", "DatasetV2"):
        return _of_tf_data(data, name)
    is_repeat = isinstance(data, itertools.repeat) and operator.length_hint(data, -1) < 0
    if is_repeat or isinstance(data, itertools.cycle | itertools.count):
        raise endless(name, "it never ends")
    length = _length(data)
    if not is_indexed(data):
        return Feed(data, length)
    batched = False if comes_from(data, "torch", "Dataset") else None
    return Feed((data[index] for index in range(len(data))), length, batched)


def is_indexed(data: Any) -> bool:
    """A map-style data set need not raise IndexError at its end, so it is not iterated."""
    has_rows = hasattr(data, "__getitem__") and isinstance(data, Sized)
    return has_rows and (not isinstance(data, Iterable) or comes_from(data, "keras"))


def endless(name: str, evidence: str, if_finite: str = "") -> UserError:
    return UserError(
        f"{name} is read whole before it is used, but {evidence}. Give one pass of it, without "
        f".repeat(), cycle or `while True`; training.epochs does the repeating.{if_finite}"
    )


@contextmanager
def seeded_globals(name: str, data: Any) -> Iterator[None]:
    """Python's, NumPy's and PyTorch's global generators draw the same each time, and are put back.

    Each split has its own seed, or two made-up sets would be copies of each other.
    """
    seed = zlib.crc32(name.encode())
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            sampler = getattr(data, "sampler", None) if comes_from(data, "torch") else None
            for generator in (torch.default_generator, getattr(sampler, "generator", None)):
                if isinstance(generator, torch.Generator):
                    stack.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(seed)
        yield


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def _of_loader(loader: Any, name: str) -> Feed:
    """Its data set is read here, without workers, whose number would change what is drawn."""
    dataset, collate, batches = loader.dataset, loader.collate_fn, loader.batch_sampler
    if not type(loader).__iter__.__module__.startswith("torch."):  # A custom `__iter__`.
        return Feed(loader, _length(loader), None if batches is None else True)
    if comes_from(dataset, "torch", "IterableDataset"):
        rows, count = dataset, _length(dataset)
        groups: Iterable[Any] = _chunked(dataset, loader.batch_size or 1)
    else:
        picks = _picks(loader, name)
        rows, count = (dataset[index] for index in picks), _length(picks)
        groups = (_fetch(dataset, group) for group in picks)
        if batches is not None and count is not None:
            count *= getattr(batches, "batch_size", None) or len(dataset)
    if batches is None:
        return Feed(map(collate, rows), count)
    if _torch_name(collate) == "default_collate":  # It would only stack them, and cannot stack all.
        return Feed(itertools.chain.from_iterable(groups), count, False)
    return Feed(map(collate, groups), count, True, collated=loader.batch_size != 1)


def _picks(loader: Any, name: str) -> Iterable[Any]:
    """The loader's indices, or lists of them if it makes batches. No short batch is dropped."""
    batches = loader.batch_sampler
    if batches is None:
        if (indices := _each_once(loader.sampler)) is not None:
            return indices
    elif _torch_name(type(batches)) == "BatchSampler":
        indices = _each_once(batches.sampler)
        if indices is not None:
            return [*_chunked(indices, batches.batch_size)]
    logger.warning(
        "%s has a sampler of its own. One pass of it is drawn, and those rows are used in every "
        "epoch. To balance classes, remove it and set training.class_weights.",
        name,
    )
    return loader.sampler if batches is None else batches


def _each_once(sampler: Any) -> Any:
    """The indices of a sampler that gives each of them once, without its shuffling."""
    match _torch_name(type(sampler)):
        case "SequentialSampler":
            return range(len(sampler))
        case "RandomSampler" if not sampler.replacement:
            return range(len(sampler)) if len(sampler) == len(sampler.data_source) else None
        case "SubsetRandomSampler":
            return [*map(operator.index, sampler.indices)]
    return sampler if isinstance(sampler, list | range) else None


def _torch_name(thing: Any) -> str | None:
    is_torchs = getattr(thing, "__module__", "").startswith("torch.")
    return getattr(thing, "__name__", None) if is_torchs else None


def _fetch(dataset: Any, indices: list[Any]) -> Any:
    at_once = getattr(dataset, "__getitems__", None)
    return at_once(indices) if at_once else [dataset[index] for index in indices]


def _chunked(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, size)):
        yield chunk


def _of_tf_data(dataset: Any, name: str) -> Feed:
    if (length := int(dataset.cardinality())) == _TF_ENDLESS:
        raise endless(name, "it never ends")
    steps = [type(step).__name__.lstrip("_") for step in _tf_steps(dataset)]
    batched = next((_TF_BATCHES[step] for step in steps if step in _TF_BATCHES), None)
    return Feed(dataset, length if length >= 0 else None, batched, "ShuffleDataset" in steps)


def _tf_steps(dataset: Any) -> Iterator[Any]:
    """The last first. The method is private; without it, the items alone are judged."""
    yield dataset
    for earlier in getattr(dataset, "_inputs", list)():
        yield from _tf_steps(earlier)
