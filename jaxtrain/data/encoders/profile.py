"""What each column of a training table holds, and whether it is of use."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxtrain.data.encoders.amounts import NumberFormat
from jaxtrain.data.encoders.dates import holds_dates
from jaxtrain.data.encoders.labels import distinct
from jaxtrain.data.encoders.quantities import Moments
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.splits import read

MOST_CATEGORIES = 100
_FEW = 20
_CELLS_COUNTED = 20_000
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|idx|uuid|guid)|index|unnamed.*|)|.*[a-z](Id|ID)")


@dataclass
class Profile:
    """What one column of train holds."""

    name: str
    numeric: bool
    is_typed: bool = True
    """Whether its text may be read as dates or as amounts."""
    decimal: str | None = None
    moments: Moments = field(default_factory=lambda: Moments(1))
    counts: Counter[str] = field(default_factory=Counter)
    """Its cells. Once there are very many, no new ones are added."""

    def add(self, rows: Chunk) -> None:
        if self.numeric:
            self.moments.add(rows.numbers(self.name)[:, None])
        may_be_id = is_id_name(self.name) or self.name.lower().endswith("id")
        if not self.numeric or may_be_id or self._may_be_date:
            texts, which = distinct(rows, self.name)
            for text, count in zip(texts, np.bincount(which).tolist(), strict=True):
                if text in self.counts or len(self.counts) < _CELLS_COUNTED:
                    self.counts[text] += count

    @property
    def filled(self) -> int:
        return self.counts.total() - self.counts[""]

    @property
    def variety(self) -> float:
        """1 if every cell is different; near 0 for a few categories."""
        return len(self.counts.keys() - {""}) / max(self.filled, 1)

    @property
    def words(self) -> float:
        """Words in an average cell."""
        total = sum(count * count_words(text) for text, count in self.counts.most_common(1000))
        return total / max(sum(n for text, n in self.counts.most_common(1000) if text), 1)

    @cached_property
    def is_date(self) -> bool:
        return self._may_be_date and holds_dates(self.counts)

    @property
    def _may_be_date(self) -> bool:
        """Only its name tells 20200304 from any other number."""
        return self.is_typed and (not self.numeric or "date" in self.name.lower())

    @cached_property
    def amounts(self) -> NumberFormat | None:
        if self.numeric or not self.is_typed or is_id_name(self.name):
            return None
        amounts = NumberFormat.of_amounts(self.counts, self.decimal)
        # Among a few values, `5+ rooms` is one more category. Among many it is a slip to correct.
        if amounts and len(self.counts) <= _FEW and not all(map(amounts.can_read, self.counts)):
            return None
        return amounts

    @property
    def is_worded(self) -> bool:
        """Whether it holds categories or text, and not numbers, dates or amounts."""
        return not (self.numeric or self.is_date or self.amounts)

    @property
    def is_free_text(self) -> bool:
        if not self.is_worded:
            return False
        many = len(self.counts) > MOST_CATEGORIES
        return self.words >= (3 if self.variety > 0.5 else 6 if many else 15)

    def is_tick_box(self, rows: int) -> bool:
        """Whether each cell is one and the same number, or is blank."""
        return self.numeric and not self.moments.varies[0] and 0 < self.moments.count[0] < rows

    def flaw(self) -> str | None:
        """Why the column is no use as a feature, if it is not."""
        if not (self.moments.varies[0] if self.numeric else len(self.counts) > 1):
            return "constant"
        if self.is_free_text:
            return "free text"
        is_named_date = self.numeric and self._may_be_date and not is_id_name(self.name)
        if self.is_date or self.amounts or is_named_date:
            return None
        unlabelled_id = self._numbers_the_rows if self.numeric else self.filled >= 20
        return "id" if self.variety > 0.9 and (is_id_name(self.name) or unlabelled_id) else None

    @property
    def _numbers_the_rows(self) -> bool:
        """Tells `passengerid` from `paid`: its whole numbers leave few gaps."""
        if self.filled < 10 or not all(text.isdecimal() for text in self.counts):
            return False
        numbers = [int(text) for text in self.counts]
        return max(numbers) - min(numbers) < 2 * self.filled


def profile(
    train: Source, columns: list[str], categorical: list[str], typed: bool = True
) -> list[Profile]:
    profiles = [
        Profile(name, False, is_typed=False)
        if name in categorical
        else Profile(name, train.columns[name] == "number", typed, train.options.decimal)
        for name in columns
    ]
    for rows in read(train, columns) if columns else ():
        for column in profiles:
            column.add(rows)
    return profiles


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def count_words(text: str) -> float:
    """An estimate. In scripts without spaces, two characters make a word."""
    return max(len(text.split()), sum(c >= "\u0e00" for c in text[:200]) / 2)
