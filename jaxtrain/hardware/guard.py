"""For optional work that needs this process's devices, and so cannot go to a helper.

Work that hangs is abandoned on its thread. A crash ends the process, but leaves a note on disk, so
the next command skips that work.
"""

import fcntl
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import Self, TypeVar

from jaxtrain.config.cache import cache_folder
from jaxtrain.errors import JaxtrainError

T = TypeVar("T")

GUARDED_SECONDS = 180.0


class GuardError(JaxtrainError):
    """The work hangs, or has ended an earlier process."""


class Guard:
    def __init__(self, name: str, *circumstances: object) -> None:
        """A note holds only in the same `circumstances`, such as versions."""
        digest = hashlib.sha256(repr(circumstances).encode()).hexdigest()[:12]
        self._note = cache_folder("crashes") / f"{name}-{digest}"
        self._exits = ExitStack()
        self._hangs = False

    def __enter__(self) -> Self:
        # No note is written if another process is doing the same work or the cache is read-only.
        with suppress(OSError), ExitStack() as exits:
            self._note.parent.mkdir(parents=True, exist_ok=True)
            file = exits.enter_context(self._note.open("ab", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._note.stat().st_size:
                raise GuardError(
                    f"an earlier process ended or hung in it; to try again, delete {self._note}"
                )
            file.write(b"begun\n")
            exits.callback(self._remove_note)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            self._exits.close()

    def _remove_note(self) -> None:
        if not self._hangs:
            self._note.unlink()

    def call(self, function: Callable[[], T]) -> T:
        outcome = in_background(function)
        try:
            wait([outcome], GUARDED_SECONDS)
        except (KeyboardInterrupt, SystemExit):
            wait([outcome], GUARDED_SECONDS)  # Exiting under a thread in native code aborts.
            raise
        if not outcome.done():
            self._hangs = True
            raise GuardError(f"it gave no answer within {GUARDED_SECONDS:g} s")
        return outcome.result()


def in_background(function: Callable[[], T], name: str | None = None) -> Future[T]:
    """For work that may hang: not in an executor, whose threads Python waits for at exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome
