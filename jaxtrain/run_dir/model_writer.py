"""Keeps `model/` fresh during training, so that a run whose machine is lost can still predict."""

import logging
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

_REST_PER_SECOND_OF_WRITING = 30


class ModelWriter:
    """Runs the newest write that it was offered, on a thread that pauses between writes."""

    def __init__(self) -> None:
        self.last_seconds = self._last_ended = 0.0
        self._pending: Callable[[], None] | None = None
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="jaxtrain-model", daemon=True)
        self._thread.start()

    def offer(self, write: Callable[[], None]) -> None:
        with self._changed:
            self._pending = write
            self._changed.notify()

    def write_if_rested(self, write: Callable[[], None]) -> None:
        """On the caller's thread, for weights that will be donated to the next step."""
        if time.monotonic() - self._last_ended >= self.last_seconds * _REST_PER_SECOND_OF_WRITING:
            self._attempt(write)

    def close(self, *, finish: bool = False) -> None:
        """Waits for a write in progress. One that has not begun is dropped, unless `finish`."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        write, self._pending = self._pending, None
        if finish and write:
            self._attempt(write)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closed, self.last_seconds * _REST_PER_SECOND_OF_WRITING
                )
                self._changed.wait_for(lambda: self._closed or self._pending)
                if self._closed or self._pending is None:
                    return
                write, self._pending = self._pending, None
            self._attempt(write)
            del write  # It holds a copy of the weights.

    def _attempt(self, write: Callable[[], None]) -> None:
        started = time.monotonic()
        try:
            write()
        except Exception as error:  # The checkpoints hold the weights, and the end tries again.
            logger.warning("%s", error)
        self._last_ended = time.monotonic()
        self.last_seconds = self._last_ended - started
