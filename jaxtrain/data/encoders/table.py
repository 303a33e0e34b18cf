"""Columns of numbers and categories, as one vector a row."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from jaxtrain.data.encoders.base import Columns, InputEncoder, Tally, find_column
from jaxtrain.data.encoders.labels import LabelIds, distinct, meaning
from jaxtrain.data.encoders.quantities import Moments
from jaxtrain.data.source import Source
from jaxtrain.data.splits import Rows, read

_MOST_CATEGORIES = 100
_CELLS_COUNTED = 20_000
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|idx|uuid|guid)|index|unnamed.*|)|.*[a-z](Id|ID)")


@dataclass
class Profile:
    """What one column of train holds."""

    name: str
    numeric: bool
    moments: Moments = field(default_factory=lambda: Moments(1))
    counts: Counter[str] = field(default_factory=Counter)
    """Its cells. Once there are very many, no new ones are added."""

    def add(self, rows: Rows) -> None:
        if self.numeric:
            self.moments.add(rows.numbers(self.name)[:, None])
        if not self.numeric or is_id_name(self.name) or self.name.lower().endswith("id"):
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
        """Words in an average cell. In scripts without spaces, two characters make a word."""
        total = sum(
            count * max(len(text.split()), sum(c >= "\u0e00" for c in text[:200]) / 2)
            for text, count in self.counts.most_common(1000)
        )
        return total / max(sum(n for text, n in self.counts.most_common(1000) if text), 1)

    @property
    def is_free_text(self) -> bool:
        if self.numeric:
            return False
        many = len(self.counts) > _MOST_CATEGORIES
        return self.words >= (3 if self.variety > 0.5 else 6 if many else 15)

    def flaw(self) -> str | None:
        """Why the column is no use as a feature, if it is not."""
        if not (self.moments.varies[0] if self.numeric else len(self.counts) > 1):
            return "constant"
        if self.is_free_text:
            return "free text"
        unlabelled_id = self._numbers_the_rows if self.numeric else self.filled >= 20
        return "id" if self.variety > 0.9 and (is_id_name(self.name) or unlabelled_id) else None

    @property
    def _numbers_the_rows(self) -> bool:
        """Tells `passengerid` from `paid`: its whole numbers leave few gaps."""
        if self.filled < 10 or not all(text.isdecimal() for text in self.counts):
            return False
        numbers = [int(text) for text in self.counts]
        return max(numbers) - min(numbers) < 2 * self.filled


def profile(train: Source, columns: list[str], categorical: list[str]) -> list[Profile]:
    profiles = [
        Profile(name, numeric=train.columns[name] == "number" and name not in categorical)
        for name in columns
    ]
    for rows in read(train, columns) if columns else ():
        for column in profiles:
            column.add(rows)
    return profiles


class TableInput(InputEncoder):
    """Numbers are standardised, and the mean stands in for a missing one. Categories are one-hot,
    with a last place for the rare and the unseen."""

    kind: Literal["table"] = "table"
    scales: dict[str, tuple[float, float]]
    categories: dict[str, list[str]]

    @classmethod
    def fit(cls, profiles: list[Profile]) -> "TableInput":
        scales = {
            p.name: (float(p.moments.mean[0]), float(p.moments.std[0]))
            for p in profiles
            if p.numeric
        }
        categories = {p.name: _common(p.counts) for p in profiles if not p.numeric}
        width = len(scales) + sum(len(names) + 1 for names in categories.values())
        columns = [p.name for p in profiles]
        return cls(columns=columns, shape=(width,), scales=scales, categories=categories)

    def find_columns(self, source: Source) -> list[str]:
        return [find_column(source, name, "data.inputs") for name in self.columns]

    def encode(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        parts = []
        for name, column in zip(self.columns, columns, strict=True):
            if name in self.scales:
                values, (mean, std) = rows.numbers(column), self.scales[name]
                missing = np.isnan(values)
                parts.append(np.where(missing, 0, (values - mean) / std)[:, None])
            else:
                texts, which = distinct(rows, column)
                missing = np.array([not text for text in texts])[which]
                # An unknown category has the id -1, which is the last place.
                ids = LabelIds(self.categories[name]).find(self._as_read(texts, name, rows))[which]
                parts.append(np.eye(len(self.categories[name]) + 1, dtype=np.float32)[ids])
            tally.missing[name] += int(missing.sum())
        return {"inputs": np.concatenate(parts, axis=1, dtype=np.float32)}

    def _as_read(self, texts: list[str], name: str, rows: Rows) -> list[str]:
        """pandas turns a file's `NA` into a missing value, which is still that category."""
        if rows.source.paths or "" in self.categories[name]:
            return texts
        return [text or "NA" for text in texts]


def _common(counts: Counter[str]) -> list[str]:
    merged: Counter[str] = Counter()
    for text, count in counts.items():
        merged[str(meaning(text))] += count
    # In a large table, a category seen once teaches the model what to do with unseen ones.
    least = 2 if merged.total() >= 100 else 1
    return sorted(text for text, count in merged.most_common(_MOST_CATEGORIES) if count >= least)


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))
