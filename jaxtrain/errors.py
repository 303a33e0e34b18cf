"""Failures that have a message for the user, and so need no traceback."""

import difflib
from collections.abc import Iterable


class JaxtrainError(Exception):
    """A run failed for a reason that the message explains, such as a full disk. Exit status 1."""


class UserError(JaxtrainError, ValueError):
    """A bad config or bad data. The message names the cause, place and fix. Exit status 2."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or lists them if none is near."""
    names = list(choices)
    nearest = difflib.get_close_matches(word, names, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
