"""Writes and reads `metrics.jsonl`, a line of strict JSON per record."""

import contextlib
import json
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtrain import atomic
from jaxtrain.errors import JaxtrainError

log = logging.getLogger(__name__)

Record = Mapping[str, Any]

METRICS_FILE = "metrics.jsonl"
SYSTEM_FILE = "system.jsonl"
FLUSH_EVERY_SECONDS = 1.0
# Keys that place or size a record, and keys that time it. The rest measure the model.
BOOKKEEPING = frozenset({"step", "epoch", "split", "weight", "examples", "seconds"})
SPEEDS = ("examples_per_second", "tokens_per_second", "flops_utilisation")
_ENCODER = json.JSONEncoder(allow_nan=False)


class RecordFile:
    """A JSON Lines file that starts out holding exactly `kept`, and is then appended to."""

    def __init__(self, path: Path, kept: Iterable[Record]) -> None:
        self._path = path
        self._next_flush = 0.0
        with self._explained():
            atomic.write_text(path, "".join(map(to_line, kept)))
            self._file = path.open("a", encoding="utf-8")

    def write(self, records: Iterable[Record]) -> None:
        with self._explained():
            self._file.writelines(map(to_line, records))
            if (now := time.monotonic()) >= self._next_flush:
                self._file.flush()
                self._next_flush = now + FLUSH_EVERY_SECONDS

    def sync(self) -> None:
        with self._explained():
            self._file.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._explained():
            self._file.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JaxtrainError(
                f"Cannot write {self._path}: {error.strerror or error}. "
                "Check the disk, then run the same command to continue."
            ) from error


def to_line(record: Record) -> str:
    try:
        return _ENCODER.encode(record) + "\n"
    except (TypeError, ValueError):  # Rare, so most records skip the walk.
        return _ENCODER.encode(_strict(record)) + "\n"


def _strict(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_records(folder: str | Path, name: str = METRICS_FILE) -> list[dict[str, Any]]:
    """A run's records. A last line that was cut off by a crash is left out."""
    path = Path(folder) / name
    lines = path.read_bytes().splitlines() if path.is_file() else []
    with contextlib.suppress(ValueError):  # One call parses a whole file twice as fast.
        return json.loads(b"[" + b",".join(lines) + b"]")
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            records.append(json.loads(line))
        except ValueError:
            if number < len(lines) and line.strip():
                log.warning("Line %d of %s is damaged, and was left out.", number, path)
    return records


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def scalars(record: Record) -> dict[str, float]:
    """The finite figures of a record that are worth a curve."""
    return {k: v for k, v in record.items() if k not in BOOKKEEPING and is_number(v)}


def scores(record: Record) -> dict[str, float | None]:
    """The figures that measure the model, with None for one that was not finite."""
    return {
        key: value if is_number(value) else None
        for key, value in record.items()
        if key not in BOOKKEEPING and key not in SPEEDS and key != "learning_rate"
        if value is None or isinstance(value, int | float)
    }


def history(records: Sequence[Record]) -> dict[str, list]:
    """Equally long lists, as Keras gives: an entry per evaluation, or else per epoch."""
    evaluated = any(record["split"] == "validation" for record in records)
    entries = []
    train: list[Record] = []
    for record in records:
        if record["split"] == "train":
            train.append(record)
        if record["split"] == "validation" or (not evaluated and record["epoch"] % 1 == 0):
            entries.append(_entry(train, record))
            train = []
    if train and not evaluated:
        entries.append(_entry(train, train[-1]))
    keys = dict.fromkeys(key for entry in entries for key in entry)
    return {key: [entry.get(key) for entry in entries] for key in keys}


def _entry(train: Sequence[Record], last: Record) -> dict[str, Any]:
    entry = {"epoch": last["epoch"], "step": last["step"]}
    entry |= {key: weighted_mean(train, key) for key in (scores(train[-1]) if train else ())}
    # The rate that these steps trained with: an evaluation may lower it for the next ones.
    entry["learning_rate"] = (train[-1] if train else last).get("learning_rate")
    if last["split"] == "validation":
        entry |= {f"val_{key}": value for key, value in scores(last).items()}
    return entry


def weighted_mean(records: Sequence[Record], key: str) -> float | None:
    """None if a record that counts has no finite value, so that a NaN is not averaged away."""
    total = weights = 0.0
    for record in records:
        if weight := record.get("weight", 1):
            value = record.get(key)
            total += math.nan if value is None else value * weight
            weights += weight
    return total / weights if weights and math.isfinite(total) else None
