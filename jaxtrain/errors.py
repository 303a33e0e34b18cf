"""Failures that have a message for the user, and so need no traceback."""

import difflib
import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from jaxtrain.passwords import without_passwords

_LISTED = 10
_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


class JaxtrainError(Exception):
    """A run failed for a reason that the message explains, such as a full disk. Exit status 1."""

    def __init__(self, message: str = "") -> None:
        super().__init__(without_passwords(message))

    def _render_traceback_(self) -> list[str]:
        return _message_alone(self)


class UserError(JaxtrainError, ValueError):
    """A bad config or bad data. The message names the cause, place and fix. Exit status 2."""


def interruption(message: str) -> KeyboardInterrupt:
    """Shows as its message in a notebook. Python's exit status for a subclass would not be 130."""
    error = KeyboardInterrupt(message)
    vars(error)["_render_traceback_"] = partial(list, _message_alone(error))
    return error


def _message_alone(error: BaseException) -> list[str]:
    """What IPython shows in place of a traceback. The cell still fails."""
    return [f"{type(error).__name__}: {error}"]


def quoted(error: BaseException) -> str:
    """Our own error's message, or a library's after the name of its class."""
    if isinstance(error, JaxtrainError):
        return str(error)
    return f"{type(error).__name__}: {str(error).strip()}"


def first_line(error: Exception) -> str:
    """A library's error, short enough to quote in a message. Our own are quoted whole."""
    text = quoted(error)
    return text if isinstance(error, JaxtrainError) else text.splitlines()[0][:200]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or lists them if none is near."""
    names = list(choices)
    nearest = difflib.get_close_matches(word, names, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."


def listing(items: list[str]) -> str:
    more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more


@contextmanager
def writing(place: object) -> Iterator[None]:
    """Says where a disk filled up. Libraries report that in errors of their own, often nested."""
    try:
        yield
    except Exception as error:
        reason = next((text for text in _NO_ROOM if text in str(error)), None)
        if reason is None or isinstance(error, JaxtrainError):
            raise
        raise JaxtrainError(
            f"Could not write {place}: {reason}. Nothing was replaced. Free some room "
            "(`jaxtrain cache` shows what can go), then run the same command."
        ) from error
