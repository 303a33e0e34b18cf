"""Follows a run's metrics.jsonl from another thread, as any outside program could."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from heat import jax_peak_bytes


class Mark(NamedTuple):
    step: int
    moment: float
    """When its record appeared."""
    seconds: float
    """Spent in training so far, by the record: no compiling, evaluating or saving."""
    tokens: float
    """Real tokens since the mark before; 0 for images."""
    peak_bytes: int


@contextmanager
def observed(
    run: Path,
    clock: Callable[[], float] = time.monotonic,
    on_mark: Callable[[list[Mark]], None] = lambda marks: None,
) -> Iterator[list[Mark]]:
    """Marks each training record."""
    marks: list[Mark] = []
    over = threading.Event()

    def follow() -> None:
        seconds = 0.0
        for record in _records(run / "metrics.jsonl", over):
            if record["split"] == "train":
                tokens = record.get("tokens_per_second", 0) * (record["seconds"] - seconds)
                seconds = record["seconds"]
                marks.append(Mark(record["step"], clock(), seconds, tokens, jax_peak_bytes()))
                on_mark(marks)

    follower = threading.Thread(target=follow)
    follower.start()
    try:
        yield marks
    finally:
        over.set()
        follower.join()


def _records(path: Path, over: threading.Event) -> Iterator[dict]:
    read, is_last = 0, False
    while not is_last:
        is_last = over.wait(0.02)
        if path.exists() and path.stat().st_size > read:
            with path.open("rb") as file:
                file.seek(read)
                lines = [line for line in file if line.endswith(b"\n")]
            read += sum(map(len, lines))
            yield from map(json.loads, lines)
