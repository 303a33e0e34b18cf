"""Whether two copies of a run are earlier and later states of one training.

The id fixes the settings, data and code. All that copies can then do differently is to grow at
other steps or to other lengths, which changes the learning rate, and to be stopped by a callback.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

Growth = list[tuple[int, int]]
"""Each step at which a run was made longer, and its new length."""


class History(NamedTuple):
    step: int
    grown: Growth | None
    """None if its record cannot be read."""
    stopped_early: bool

    @staticmethod
    def of(record: dict[str, Any], summary: dict[str, Any], steps: Iterable[int]) -> "History":
        """From run.json, summary.json and the steps of the checkpoints."""
        step = max([*steps, summary.get("steps") or 0])
        stopped = (summary.get("status"), summary.get("steps")) == ("early_stopped", step)
        return History(step, record.get("grown", []) if record else None, stopped)

    def has_forked_from(self, other: "History") -> bool:
        behind, ahead = sorted((self, other), key=lambda history: history.step)
        if behind.stopped_early and behind.step < ahead.step:
            return True
        if behind.grown is None or ahead.grown is None:
            return False
        return before(behind.step, behind.grown) != before(behind.step, ahead.grown)


def before(step: int, grown: Growth) -> Growth:
    """The part that shaped the weights of `step`."""
    return [(at, length) for at, length in grown if at < step]
