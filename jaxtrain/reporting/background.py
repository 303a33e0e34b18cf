"""Runs a logger on a thread of its own, where failing or hanging harms nothing else."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from jaxtrain.reporting.metrics_file import Record

log = logging.getLogger(__name__)

WRITE_EVERY_SECONDS = 1.0
BACKLOG_LIMIT = 100_000


class Writer(Protocol):
    def write(self, records: Sequence[Record]) -> None: ...

    def close(self) -> None: ...


class BackgroundLogger:
    """Opens a writer and feeds it in batches. `patience` is how long `close` waits, in seconds."""

    def __init__(self, name: str, open_writer: Callable[[], Writer], patience: float) -> None:
        self._name = name
        self._patience = patience
        self._backlog: deque[Record] = deque(maxlen=BACKLOG_LIMIT)
        self._closing = threading.Event()
        self._given_up = False
        # A daemon thread does not hold up the interpreter's exit.
        self._thread = threading.Thread(target=self._run, args=[open_writer], daemon=True)
        self._thread.start()

    def record(self, record: Record) -> None:
        self._backlog.append(record)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(self._patience)
        if self._thread.is_alive():
            self._given_up = True
            log.warning(
                "%s did not finish within %g s, and may lack the last records. "
                "metrics.jsonl has them all.",
                self._name,
                self._patience,
            )

    def _take(self) -> list[Record]:
        return [self._backlog.popleft() for _ in range(len(self._backlog))]

    def _run(self, open_writer: Callable[[], Writer]) -> None:
        try:
            writer = open_writer()
            try:
                writer.write(self._take())
                closing = False
                while not closing:
                    closing = self._closing.wait(WRITE_EVERY_SECONDS)
                    writer.write(self._take())
            finally:
                writer.close()
        except Exception as error:
            self._backlog = deque(maxlen=0)  # Later records are dropped.
            if not self._given_up:
                log.warning("%s logging stopped; the run is not affected: %s", self._name, error)
