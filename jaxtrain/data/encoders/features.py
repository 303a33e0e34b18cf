"""A table's numbers, dates and categories, as one vector a row.

Each column's type and spelling are settled on train. Cells are read from their text, so a file, a
workbook, Parquet and a DataFrame of one table give the same vectors.
"""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from jaxtrain.data.encoders.amounts import NumberFormat, amounts_among
from jaxtrain.data.encoders.base import Columns, Fitted, InputEncoder, Tally, find_column
from jaxtrain.data.encoders.columns import MOST_CATEGORIES, Profile
from jaxtrain.data.encoders.dates import DateOrder, date_order, is_blank_date, parse_date
from jaxtrain.data.encoders.labels import distinct, meaning
from jaxtrain.data.encoders.quantities import Moments
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.splits import read, spread
from jaxtrain.errors import UserError

_DAY = 86_400
_MOST_COMMON, _COMMON, _CELLS = 1000, 10, 50_000_000
"""Past `MOST_CATEGORIES`: how many may get a place, with how many rows each, and the cells that all
such columns share. From fewer rows, a model learns mostly noise."""
_LONG_TAIL = 8
"""In deviations from the mean."""
_FAR = 10
"""Times as far from the mean as any value of train."""
_CELLS_SAMPLED = 5_000_000
_INTERVAL = re.compile(r"[(\[]\S+, \S+[)\]]")
_CYCLES = {"day": _DAY, "week": 7 * _DAY, "year": 365.2425 * _DAY}
# pandas reads these as missing, so a file must too, or it would differ from its own DataFrame.
_BLANKS = {
    "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan",
    "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN", "?",
}  # fmt: skip


class _Standardised(Fitted):
    """The mean stands in for a missing value."""

    mean: float = 0.0
    std: float = 1.0
    missing_share: float = 0.0

    def learn(self, moments: Moments, rows: int) -> None:
        self.mean, self.std = float(moments.mean[0]), float(moments.std[0])
        self.missing_share = 1 - float(moments.count[0]) / rows

    def standardised(self, values: np.ndarray, rows: Chunk, column: str) -> np.ndarray:
        scaled = np.nan_to_num((values - self.mean) / self.std)
        if (far := np.abs(scaled) > 1e30).any():
            raise UserError(
                f"{rows.locate(far.argmax())}: {column!r} is {values[far.argmax()]:g}, too far "
                "from the training data to compute with. Correct the cell, or empty it."
            )
        return scaled[:, None]


class _LogScale(_Standardised):
    """A second view of a long-tailed column, whose extremes squash the rest when standardised.

    `arcsinh` is linear near the median and logarithmic far from it, on both sides.
    """

    median: float
    spread: float

    @classmethod
    def fit(cls, sample: np.ndarray) -> "_LogScale":
        distances = np.abs(sample - (median := float(np.median(sample))))
        usual = max(np.median(distances[distances > 0]), 1e-12 * distances.max())  # No overflow.
        scale = cls(median=median, spread=float(usual))
        (moments := Moments(1)).add(scale.of(sample)[:, None])
        scale.learn(moments, len(sample))
        return scale

    def of(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh((values - self.median) / self.spread)


class Number(_Standardised):
    type: Literal["number"] = "number"
    format: NumberFormat
    has_leading_zeros: bool = False
    extremes: tuple[float, ...] = ()
    """The lowest and the highest value of train, if they differ."""
    log_scale: _LogScale | None = None

    @property
    def width(self) -> int:
        return 2 if self.log_scale else 1

    @property
    def reach(self) -> float:
        """How many deviations the further extreme is from the mean."""
        return max((abs(value - self.mean) / self.std for value in self.extremes), default=0)

    @classmethod
    def fit(cls, train: Source, column: Profile) -> "Number":
        if column.amounts:
            number, moments = cls(format=column.amounts), Moments(1)
            for rows in read(train, [column.name]):
                moments.add(number.format.read(rows, column.name)[:, None])
        else:
            facts, moments = train.about(column.name), column.moments
            written = NumberFormat(decimal=facts.decimal)
            number = cls(format=written, has_leading_zeros=facts.has_leading_zeros)
        number.learn(moments, len(train))
        if moments.varies[0]:
            number.extremes = float(moments.low[0]), float(moments.high[0])
        return number

    def encode(self, rows: Chunk, column: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The vectors, and which rows are missing, unseen or far."""
        values = self.format.read(rows, column)
        parts = [self.standardised(values, rows, column)]
        if self.log_scale:
            parts.append(self.log_scale.standardised(self.log_scale.of(values), rows, column))
        is_far = np.abs(parts[0][:, 0]) > _FAR * (self.reach or np.inf)
        return np.hstack(parts), {"missing": np.isnan(values), "far": is_far}

    def describe(self) -> str:
        kind = self.format.describe()
        return f"{kind}, also on a log scale" if self.log_scale else kind

    def show(self, vector: np.ndarray) -> str:
        return f"{vector[0]:.3g}"


class Date(_Standardised):
    """The time, and a sine and a cosine for its place in each cycle within which train varies."""

    type: Literal["date"] = "date"
    order: DateOrder | None
    cycles: list[str] = Field(default_factory=list)

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.cycles)

    @classmethod
    def fit(cls, train: Source, column: str) -> "Date":
        date = cls(order=train.options.date_order or date_order(train, column))
        moments = Moments(4)
        for rows in read(train, [column]):
            seconds = date.read(rows, column)
            days = seconds // _DAY
            moments.add(np.stack([seconds, seconds % _DAY, days % 7, days], axis=1))
        date.learn(moments, len(train))
        date.cycles = [c for c, varies in zip(_CYCLES, moments.varies[1:], strict=True) if varies]
        return date

    def read(self, rows: Chunk, column: str) -> np.ndarray:
        order = rows.source.options.date_order or self.order or date_order(rows.source, column)
        texts, which = distinct(rows, column)
        seconds = np.full(len(texts), np.nan)
        for index, text in enumerate(texts):
            if re.search(r"\d", text) and not is_blank_date(text):
                if (parsed := parse_date(text, order)) is None:
                    how = f", read {order.replace('_', ' ')}" if order else ""
                    raise UserError(
                        f"{rows.locate((which == index).argmax())}: {column!r} holds "
                        f"{text[:60]!r}, which is not a date{how}. Correct or empty the cell"
                        f"{', or set data.date_order' if order else ''}."
                    )
                seconds[index] = parsed
        return seconds[which]

    def encode(self, rows: Chunk, column: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        seconds = self.read(rows, column)
        angles = 2 * np.pi * (seconds[:, None] / [_CYCLES[cycle] for cycle in self.cycles] % 1)
        parts = self.standardised(seconds, rows, column), np.sin(angles), np.cos(angles)
        return np.nan_to_num(np.hstack(parts)), {"missing": np.isnan(seconds)}

    def describe(self) -> str:
        return f"date ({self.order.replace('_', ' ')})" if self.order else "date"

    def show(self, vector: np.ndarray) -> str:
        return f"[{' '.join(f'{value:.2f}' for value in vector)}]"


class Category(Fitted):
    """One-hot, with a last place for the rare and the unseen. Missing is a category, `""`."""

    type: Literal["category"] = "category"
    names: list[str]
    """Sorted, so that a model that is trained again keeps its places."""
    usual: list[str] = Field(default_factory=list)
    """Of names that differ only in spelling, the most frequent. A new spelling is taken for it."""
    rare: list[int]
    """Checksums of the others. They tell rare from unseen, and put no person's name in a model."""
    missing_share: float
    unseen_share: float
    """Expected in new rows. It is the share of train rows whose category occurs only once."""
    rare_share: float = 0.0
    odd_amount: str | None = None
    """A cell that kept a column of mostly numbers from being read as numbers."""

    @property
    def width(self) -> int:
        return len(self.names) + 1

    @classmethod
    def fit(cls, column: Profile, rows: int, most: int) -> "Category":
        counts: Counter[str] = Counter()
        for text, count in column.counts.items():
            counts[_category(text)] += count
        # In a large table, a category seen once teaches the model what to do with unseen ones.
        ranked = sorted(counts, key=lambda name: (-counts[name], name))
        names = [name for name in ranked[:MOST_CATEGORIES] if counts[name] >= 1 + (rows >= 100)]
        names += [name for name in ranked[MOST_CATEGORIES:most] if counts[name] >= _COMMON]
        alone = sum(count == 1 for count in counts.values()) + rows - counts.total()
        spellings = Counter(map(_loosely, names))
        usual = {_loosely(name): name for name in names[::-1] if spellings[_loosely(name)] > 1}
        return cls(
            names=sorted(names),
            usual=[*usual.values()],
            rare=sorted({_checksum(name) for name in ranked[len(names) :]}),
            missing_share=counts[""] / rows,
            unseen_share=alone / rows,
            rare_share=1 - sum(counts[name] for name in names) / rows,
            odd_amount=_odd_amount(column),
        )

    @cached_property
    def _places(self) -> tuple[dict[str, int], dict[str, int], set[int]]:
        exact = {name: place for place, name in enumerate(self.names)}
        loose = {_loosely(name): exact[name] for name in (*self.names, *self.usual)}
        return exact, loose, set(self.rare)

    def encode(self, rows: Chunk, column: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        (exact, loose, rare), (texts, which) = self._places, distinct(rows, column)
        # In Parquet, a `ClassLabel` has ids, where the data set itself has names.
        coded = {str(code): name for code, name in enumerate(rows.source.about(column).names)}
        names = [_category(text if text in exact else coded.get(text, text)) for text in texts]
        places = np.array([exact.get(name, loose.get(_loosely(name), -1)) for name in names])
        missing = np.array([not name for name in names])
        unseen = (places < 0) & ~missing & [_checksum(name) not in rare for name in names]
        vectors = np.eye(self.width, dtype=np.float32)[places[which]]
        return vectors, {"missing": missing[which], "unseen": unseen[which]}

    def alike(self) -> list[str]:
        """Two categories that differ only in case, spacing or leading zeros, if any do."""
        _, loose, _ = self._places
        pairs = ([self.names[loose[_loosely(name)]], name] for name in self.names)
        return next((pair for pair in pairs if pair[0] != pair[1]), [])

    def describe(self) -> str:
        rest = f", and one for {len(self.rare):,} rare" if self.rare else ""
        rest += f" in {self.rare_share:.0%} of the rows" if self.rare_share >= 0.1 else ""
        return f"category ({len(self.names):,}{rest})"

    def show(self, vector: np.ndarray) -> str:
        shown = [repr(name) if name else "(missing)" for name in self.names]
        return [*shown, "(rare)"][vector.argmax()]


Feature = Annotated[Number | Date | Category, Field(discriminator="type")]


class FeatureInput(InputEncoder):
    kind: Literal["features"] = "features"
    features: list[Feature]

    @classmethod
    def fit(cls, train: Source, profiles: list[Profile], widens: bool) -> "FeatureInput":
        """It `widens` for a built-in model. A user's own may count on its number of inputs."""
        wide = max(sum(p.is_worded and len(p.counts) > MOST_CATEGORIES for p in profiles), 1)
        most = min(_MOST_COMMON, _CELLS // (wide * len(train))) if widens else 0
        features = [_fit_feature(train, column, most) for column in profiles]
        long_tailed = {
            column.name: feature
            for column, feature in zip(profiles, features, strict=True)
            if isinstance(feature, Number) and feature.reach > _LONG_TAIL
        }
        if widens and long_tailed:
            _add_log_scales(train, long_tailed)
        shape = (sum(feature.width for feature in features),)
        return cls(columns=[column.name for column in profiles], shape=shape, features=features)

    def _by_column(self) -> dict[str, Feature]:
        return dict(zip(self.columns, self.features, strict=True))

    def find_columns(self, source: Source) -> list[str]:
        return [find_column(source, name, "data.inputs") for name in self.columns]

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        parts = []
        for name, column, feature in zip(self.columns, columns, self.features, strict=True):
            vectors, flags = feature.encode(rows, column)
            parts.append(vectors)
            for event, flagged in flags.items():
                tally.note(event, name, rows, flagged)
        return {"inputs": np.concatenate(parts, axis=1, dtype=np.float32)}

    def column_types(self) -> dict[str, str]:
        return {name: feature.describe() for name, feature in self._by_column().items()}

    def usual_share(self, event: str, column: str) -> float:
        return getattr(self.features[self.columns.index(column)], f"{event}_share")

    def show(self, example: np.ndarray) -> str:
        vectors = np.split(example, np.cumsum([feature.width for feature in self.features])[:-1])
        each = zip(self.columns, self.features, vectors, strict=True)
        return ", ".join(f"{name} {feature.show(vector)}" for name, feature, vector in each)

    def likely_codes(self, train: Source) -> Iterator[str]:
        """Warnings. A type is asked of `train`, as the same cells share a cached encoder."""
        typed = train.categorical()
        for name, feature in self._by_column().items():
            if isinstance(feature, Number) and (name in typed or feature.has_leading_zeros):
                sign = "a categorical type" if name in typed else "leading zeros"
                yield (
                    f"{name!r} has {sign}, but its numbers are read as quantities. If they are "
                    "codes, list it in data.categorical."
                )

    def warnings(self) -> Iterator[str]:
        for name, feature in self._by_column().items():
            if isinstance(feature, Number):
                yield from feature.format.doubts(name)
            if isinstance(feature, Category) and feature.odd_amount:
                yield (
                    f"{name!r} is mostly numbers, but is read as categories because of cells such "
                    f"as {feature.odd_amount!r}. If it should be numbers, write them in one unit."
                )
            if isinstance(feature, Category) and (alike := feature.alike()):
                yield (
                    f"{name!r} has both {alike[0][:60]!r} and {alike[1][:60]!r}, which are read as "
                    "two categories. If they are one, spell them the same."
                )


def _fit_feature(train: Source, column: Profile, most: int) -> Feature:
    if column.is_worded:
        return Category.fit(column, len(train), most)
    return Date.fit(train, column.name) if column.is_date else Number.fit(train, column)


def _add_log_scales(train: Source, numbers: dict[str, Number]) -> None:
    """From one pass over a sample, since a wide table may have hundreds of them."""
    samples = {name: [np.array(number.extremes)] for name, number in numbers.items()}
    size = np.clip(_CELLS_SAMPLED // len(numbers), 1000, 20_000)
    for rows in read(spread(train, size), [*numbers]):
        for name, number in numbers.items():
            values = number.format.read(rows, name)
            samples[name].append(values[~np.isnan(values)])
    for name, number in numbers.items():
        sample = np.concatenate(samples[name])
        if not np.isin(sample, number.extremes).all():  # A rare flag is the same on any scale.
            number.log_scale = _LogScale.fit(sample)


def _odd_amount(column: Profile) -> str | None:
    if not column.is_typed or amounts_among(column.counts).total() <= column.filled / 2:
        return None

    def unit(text: str) -> str:
        return re.sub(r"[\d\s.,+-]", "", text).lower()

    units: Counter[str] = Counter()
    for text, count in column.counts.items():
        units[unit(text)] += count
    usual = units.most_common(1)[0][0]
    with_digits = [text for text in column.counts if re.search(r"\d", text)]
    # A few codes such as 2A and 3B are categories, as they look.
    is_varied = len(column.counts) > 10 or len(column.counts) > column.filled / 2
    others = [text for text in (*with_digits, *column.counts) if text and unit(text) != usual]
    return others[0][:60] if others and is_varied else None


def _category(text: str) -> str:
    return "" if text in _BLANKS else str(meaning(text))


def _loosely(name: str) -> str:
    """Without case, or the zeros that a spreadsheet or pandas takes off a code or a bin's edges."""
    name = {"True": "1", "False": "0"}.get(name, name)
    if _INTERVAL.fullmatch(name):
        name = re.sub(r"\.0\b", "", name)
    return name.lstrip("0") or "0" if name.isdecimal() else " ".join(name.casefold().split())


def _checksum(name: str) -> int:
    return zlib.crc32(_loosely(name).encode(errors="replace"))
