"""Turns records into curves of a bounded size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxtrain.reporting.metrics_file import Record, scores, weighted_mean

COLOURS = ("#2f6fde", "#e8710a", "#12946a", "#c2399b", "#7a5af0", "#0e9fb8", "#a8860b", "#d13b3b")
SPLITS = ("train", "validation")
MOST_POINTS = 250

Points = list[tuple[float, float]]


class Line(NamedTuple):
    name: str
    points: Points
    colour: str
    faint: bool = False
    marked: bool = False


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_title: str = "epoch"
    legend: bool = False


class Curves:
    """Each figure of a run against the epoch."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = {s: [r for r in records if r["split"] == s] for s in SPLITS}

    def score_names(self) -> list[str]:
        ends = [r for records in self._records.values() for r in records[:1] + records[-1:]]
        names = dict.fromkeys(name for record in ends for name in scores(record))
        return sorted(names, key=lambda name: name != "loss")

    def points(self, split: str, key: str) -> Points:
        """In a long run, each point is the mean of neighbouring records."""
        records = [record for record in self._records[split] if record.get(key) is not None]
        is_average = split == "train" and key != "learning_rate"
        windows = _without_short_windows(records) if is_average else [[each] for each in records]
        size = max(1, math.ceil(len(windows) / MOST_POINTS))
        points = []
        for start in range(0, len(windows), size):
            group = [record for window in windows[start : start + size] for record in window]
            if (mean := weighted_mean(group, key)) is not None:
                points.append((group[-1]["epoch"], mean))
        return points

    def lines(self, key: str) -> list[Line]:
        """Train in one colour and validation in another."""
        splits = SPLITS[:1] if key == "learning_rate" else SPLITS
        lines = [
            Line(split, self.points(split, key), colour, marked=split == "validation")
            for split, colour in zip(splits, COLOURS, strict=False)
        ]
        return [line for line in lines if line.points]


def _without_short_windows(records: Sequence[Record]) -> list[list[Record]]:
    """An epoch's end may leave a record of a few examples, whose noise would look like a spike.

    Such a record joins the one before it.
    """
    weights = [record.get("weight") or 0 for record in records]
    usual = sorted(weights)[len(weights) * 3 // 4] if weights else 0
    windows: list[list[Record]] = []
    for record, weight in zip(records, weights, strict=True):
        if windows and weight < usual / 2:
            windows[-1].append(record)
        else:
            windows.append([record])
    return windows
