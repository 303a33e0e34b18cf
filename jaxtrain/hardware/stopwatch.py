"""Where a run's time goes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

PHASES = ("compile", "train", "data_wait", "evaluate", "checkpoint")


class Stopwatch:
    """Attributes time to one phase at a time: the innermost that is running."""

    def __init__(self, started: float | None = None) -> None:
        self._seconds = dict.fromkeys((*PHASES, "other"), 0.0)
        self._phase = "other"
        self._since = time.monotonic() if started is None else started

    def restart(self) -> None:
        self._seconds, self._since = dict.fromkeys(self._seconds, 0.0), time.monotonic()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def add(self, earlier: Mapping[str, float]) -> None:
        """Counts what earlier commands spent on this run."""
        for name in PHASES:
            self._seconds[name] += earlier[name]
        self._seconds["other"] += earlier["total"] - sum(earlier[name] for name in PHASES)

    def seconds(self) -> dict[str, float]:
        self._switch(self._phase)
        return {"total": sum(self._seconds.values())} | {
            name: self._seconds[name] for name in PHASES
        }

    def training_seconds(self) -> float:
        self._switch(self._phase)
        return self._seconds["train"] + self._seconds["data_wait"]

    def _switch(self, phase: str) -> str:
        now, previous = time.monotonic(), self._phase
        self._seconds[previous] += now - self._since
        self._phase, self._since = phase, now
        return previous
