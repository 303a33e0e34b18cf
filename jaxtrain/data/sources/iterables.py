"""Reads a data set, loader or iterable once, into columns on the disk."""

import hashlib
import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from jaxtrain.config.cache import MOST_BYTES, cache_folder
from jaxtrain.config.units import format_size
from jaxtrain.data.sources import limits
from jaxtrain.data.sources.feeds import Feed, endless, feed_of, is_indexed, seeded_globals
from jaxtrain.data.sources.frames import comes_from, is_array, is_frame
from jaxtrain.data.sources.spool import Spool, is_pixels
from jaxtrain.errors import JaxtrainError, UserError, writing

logger = logging.getLogger(__name__)

WHY_IT_VARIES = (
    "A data set or iterable is read anew each time. If yours has not changed, it draws random "
    "numbers that jaxtrain cannot seed, as tf.data's random ops and np.random.default_rng() do, or "
    "keeps only some of its shuffled rows. Take that out, since jaxtrain shuffles and has "
    "data.augment, and restart."
)
_IF_FINITE = " If it does end, give it a __len__, or pass it as a list."
_SECONDS_BETWEEN_LINES = 10.0

Slot = tuple[str, Any]
"""`x`, `y` or `weight`, and its key if that is a dict."""


class Examples(NamedTuple):
    """Each part is an array or a spool, and `x` may be a dict of those."""

    x: Any
    y: Any = None
    weight: Any = None
    if_batches: Any = None
    """The other reading of a lone `x` whose items might be batches."""


class ReadOnce:
    """An iterable that can be opened many times."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._examples: Examples | None = None

    def examples(self, name: str) -> Examples:
        if self._examples is None:
            with writing(cache_folder("data")):
                self._examples = _read(self._data, name)
        return self._examples


def read_once(data: Any) -> Any:
    """For a caller that may open the same data again. Other data is left as it is."""
    return ReadOnce(data) if _is_iterable(data) else data


def _is_iterable(data: Any) -> bool:
    if isinstance(data, list):
        return bool(data) and _is_labelled(data[0])
    in_memory = str, bytes, tuple, range, Mapping, set, frozenset
    if isinstance(data, in_memory) or hasattr(data, "__array__") or hasattr(data, "toarray"):
        return False
    is_held = comes_from(data, "datasets", "Dataset") or comes_from(data, "datasets", "Column")
    is_other_source = is_held or comes_from(data, "polars") or hasattr(data, "readline")
    return (isinstance(data, Iterable) or is_indexed(data)) and not is_other_source


def _is_labelled(first: Any) -> bool:
    """Whether a list's first item is `(x, y)`, and not a row of numbers, words or turns."""
    if len(parts := _parts(first)) not in (2, 3):
        return False
    x, y = parts[:2]
    if isinstance(x, str | Mapping | Image):
        return not isinstance(y, str if isinstance(x, str) else Mapping)
    sizes = [getattr(p, "shape", (len(p),) if isinstance(p, list) else ()) for p in (x, y)]
    return tuple(sizes[0]) != tuple(sizes[1])


def _parts(item: Any) -> Sequence[Any]:
    """A tuple is `(x, y, weight)`. So is a list, as loaders make them, unless it is plain data."""
    if isinstance(item, tuple):
        return item
    if not isinstance(item, list) or not 0 < len(item) < 4:
        return [item]
    has_objects = any(is_array(part) or isinstance(part, Image) for part in item)
    is_named = isinstance(item[0], Mapping) and not isinstance(item[-1], Mapping)
    are_pictures = all(isinstance(part, Image) for part in item)
    return item if (has_objects or is_named) and not are_pictures else [item]


def _read(data: Any, name: str) -> Examples:
    is_split = name.startswith("data.")  # A run must find the same rows in it when it continues.
    with seeded_globals(name, data) if is_split else nullcontext():
        feed = feed_of(data, name)
        spools = _spooled(feed, name)
    if not spools:
        used = " A generator can be read only once: make it again." * isinstance(data, Iterator)
        raise UserError(f"{name} has no rows of data.{used}")
    items, batched = len(next(iter(spools.values()))), _are_batches(feed, spools)
    if feed.collated and not batched and min(s.lengths().min() for s in spools.values()) >= 0:
        raise UserError(
            f"{name}: the parts of a batch have the shapes {_shapes(spools)}, so their first axis "
            "is not its examples. Put that first, as pad_sequence does with batch_first=True."
        )
    if batched is None and len(spools) > 1:
        raise UserError(
            f"{name}: items of the shapes {_shapes(spools)} may be single examples or batches. "
            "Yield one example at a time with a first axis of 1, as in (x[None], y[None]), or pass "
            "arrays."
        )
    rows = {slot: spool.unbatched() for slot, spool in spools.items()} if batched else spools
    if not (count := len(next(iter(rows.values())))):
        raise UserError(f"{name} has no rows of data.")
    if feed.shuffled and is_split:
        order = np.argsort(_digests([*rows.values()]), kind="stable").tolist()
        rows = {slot: spool.reordered(order) for slot, spool in rows.items()}
    elif feed.shuffled and name == "data":
        logger.warning("This set shuffles, so the predictions are in an order that is not kept.")
    examples = _examples(rows, name)
    if is_split and not isinstance(data, list):
        logger.info(
            "%s: read %s examples%s, once. Any random transforms in it are now fixed; "
            "data.augment changes images at each step.",
            *(name, f"{count:,}", f" in {items:,} batches" if batched else ""),
        )
    if batched is None and (whole := spools.get(("x", None))):
        return examples._replace(if_batches=whole.unbatched().as_array())
    return examples


def _shapes(spools: Mapping[Slot, Spool]) -> str:
    return " and ".join(str(list(spool.forms[0].shape)) for spool in spools.values())


def _spooled(feed: Feed, name: str) -> dict[Slot, Spool]:
    """The items whole, since only all of them can tell whether they are batches."""
    spools: dict[Slot, Spool] = {}
    watch = _Watch(feed, name, spools)
    for index, item in enumerate(feed.items):
        cells = _cells(item, f"{name}, item {index}")
        spools |= {} if index else {slot: Spool() for slot in cells}
        if cells.keys() != spools.keys():
            raise UserError(
                f"{name}, item {index}: it has {_named(cells)}, but the first has "
                f"{_named(spools)}. Give every item the same parts."
            )
        for slot, cell in cells.items():
            try:
                spools[slot].add(cell)
            except TypeError as error:
                raise UserError(
                    f"{name}, item {index}: cannot read the {error} in {_named([slot])}. Give "
                    "numbers, arrays, texts or PIL images, and several inputs as one flat dict."
                ) from None
        watch.after(index + 1)
    return spools


def _cells(item: Any, place: str) -> dict[Slot, Any]:
    if is_frame(item):
        raise UserError(
            f"{place} is a table. Join the pieces into one, or give the file's name: a file is "
            "read in pieces anyway."
        )
    parts = _parts(item)
    if not 0 < len(parts) < 4 or any(isinstance(part, Mapping) for part in parts[1:]):
        found = ", ".join(type(part).__name__ for part in parts)
        raise UserError(
            f"{place} is ({found}). Yield x, (x, y) or (x, y, weight), with one target. Several "
            "inputs go in a dict: ({'a': a, 'b': b}, y)."
        )
    inputs = parts[0].items() if isinstance(parts[0], Mapping) else [(None, parts[0])]
    others = zip([("y", None), ("weight", None)], parts[1:], strict=False)
    return {("x", key): cell for key, cell in inputs} | dict(others)


def _named(slots: Iterable[Slot]) -> str:
    return ", ".join(part if key is None else f"{part}[{key!r}]" for part, key in slots)


def _examples(rows: Mapping[Slot, Spool], name: str) -> Examples:
    columns = {slot: _column(spool, name, _named([slot])) for slot, spool in rows.items()}
    named = {key: cells for (part, key), cells in columns.items() if part == "x"}
    return Examples(named.get(None, named), *(columns.get((p, None)) for p in ("y", "weight")))


def _column(spool: Spool, name: str, part: str) -> np.ndarray | Spool:
    if (whole := spool.as_array()) is not None:
        return whole
    for form in spool.forms:
        place = f"{name}, index {spool.first_row(form)}"
        if form.sort == "list":
            raise UserError(
                f"{place}: {part} is several arrays or pictures. Stack them into one array, or "
                "name them in a dict: ({'a': a, 'b': b}, y)."
            )
        is_grid = form.sort == "array" and len(form.shape) > 1
        if is_grid and (part == "y" or not all(map(is_pixels, spool.forms))):
            other = next(each for each in spool.forms if each[:2] != form[:2])
            raise UserError(
                f"{place}: {part} has the shape {list(form.shape)}, but at index "
                f"{spool.first_row(other):,} it has {list(other.shape)}. Resize or pad every "
                "example to one shape."
            )
    return spool


def _digests(columns: Sequence[Spool]) -> np.ndarray:
    def digest(row: int) -> int:
        total = hashlib.blake2b(digest_size=8)
        for form, content in (column.packed(row) for column in columns):
            total.update(repr(form).encode() + content)
        return int.from_bytes(total.digest())

    return np.fromiter(map(digest, range(len(columns[0]))), np.uint64)


class _Watch:
    """Ends a reading that would fill the disk, or never end."""

    def __init__(self, feed: Feed, name: str, spools: Mapping[Slot, Spool]) -> None:
        self._feed, self._name, self._spools = feed, name, spools
        self._folder = cache_folder("data")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._free = shutil.disk_usage(self._folder).free
        self._due, self._scale = time.monotonic() + _SECONDS_BETWEEN_LINES, 1

    def after(self, items: int) -> None:
        size, name = sum(spool.nbytes for spool in self._spools.values()), self._name
        if time.monotonic() > self._due:
            logger.info("Reading %s: %s items, %s", name, f"{items:,}", format_size(size))
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
        if items > (self._feed.length or 0):
            if size > min(MOST_BYTES, self._free / 4) or items > limits.UNSIZED_ITEMS:
                read = f"{items:,} items and {format_size(size)}"
                raise endless(name, f"it has not ended after {read}", _IF_FINITE)
            if max(items / limits.REPEATS_ITEMS, size / limits.REPEATS_BYTES) >= self._scale:
                self._scale *= 2
                self._refuse_repeats()
        if size > self._free / 2:  # The encoded copy needs the other half.
            raise JaxtrainError(
                f"{name} takes over half of the {format_size(self._free)} free in {self._folder}. "
                "Resize its images, leave them as uint8, or set JAXTRAIN_CACHE to a larger disk."
            )

    def _refuse_repeats(self) -> None:
        columns, batched = [*self._spools.values()], _are_batches(self._feed, self._spools)
        digests = _digests([column.unbatched() for column in columns] if batched else columns)
        if len(digests) >= limits.REPEATS * (distinct := len(np.unique(digests))):
            evidence = f"its first {len(digests):,} examples are the same {distinct:,} over again"
            raise endless(self._name, evidence, _IF_FINITE)


def _are_batches(feed: Feed, spools: Mapping[Slot, Spool]) -> bool | None:
    """Whether the items are batches, and not examples. None if both readings make sense."""
    if feed.batched is False:
        return False
    columns = [*spools.values()]
    lengths, *others = (column.lengths() for column in columns)
    if lengths.min() < 0 or not all(np.array_equal(lengths, other) for other in others):
        return False  # The parts of a batch have one length.
    if feed.batched:
        return True
    if any(form.sort == "list" for column in columns for form in column.forms):
        return True  # One example is never a list of pictures, or of arrays.
    forms = [column.forms[0] for column in columns]
    is_flat = all(len(form.shape) == 1 for form in forms)
    is_even = len(set(lengths[:-1].tolist())) <= 1
    is_last_short = is_even and lengths[-1] < lengths[0]
    if len(columns) > 1 and is_last_short and (len(lengths) > 2 or not is_flat):
        return True
    if forms[0].sort == "json":  # Texts; or else one sentence's words, or one chat's turns.
        cells = (cell for column in columns for cell in column[:1][0])
        return any(isinstance(c, list) or (isinstance(c, str) and " " in c.strip()) for c in cells)
    if len(columns) == 1:
        if len({form.shape for form in columns[0].forms}) == 1:
            return None
        # Examples of several sizes are word ids or pictures.
        return not is_flat and not all(map(is_pixels, columns[0].forms))
    # Parts that share a second axis too may be a picture and its mask, or aligned sequences.
    if lengths.max() == 1 or len({form.shape[1:2] for form in forms}) > 1:
        return True
    return False if is_flat and not is_even else None
