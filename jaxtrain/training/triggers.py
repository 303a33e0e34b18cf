"""What makes the loop log, evaluate, save or stop: the step's number, a timer or a signal."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, Self

from jaxtrain.config.limits import MOST_STEPS
from jaxtrain.config.schema import Config
from jaxtrain.config.units import parse_duration
from jaxtrain.errors import UserError
from jaxtrain.hardware.distributed import agree, from_main, host_count

logger = logging.getLogger(__name__)

Stop = Literal["interrupted", "paused"]

_SECONDS_BETWEEN_VOTES = 0.5


@dataclass(frozen=True)
class Calendar:
    """The steps after which the loop does more than train."""

    total: int
    epoch: int
    log_every: int
    evaluate_every: int | None
    save_every: int | None
    """None if checkpoints follow a timer."""
    profile: tuple[int, ...]
    """The steps after which a trace starts and stops."""

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int) -> "Calendar":
        def in_steps(every: int | str) -> int | None:
            return every if isinstance(every, int) else {"epoch": steps_per_epoch}.get(every)

        training, profile = config.training, config.logging.profile
        if (total := training.steps or training.epochs * steps_per_epoch) > MOST_STEPS:
            raise UserError(
                f"training.epochs makes {total:,} steps, over {MOST_STEPS:,}. Lower it."
            )
        is_validated = config.data.is_validated
        return cls(
            total=total,
            epoch=steps_per_epoch,
            log_every=config.logging.every,
            evaluate_every=in_steps(training.evaluate_every) if is_validated else None,
            save_every=in_steps(config.checkpoint.every),
            profile=(profile[0] - 1, profile[1]) if profile else (),
        )

    def next_stop(self, step: int, at_records: bool) -> int:
        records = self.log_every if at_records else None
        periods = filter(None, (self.epoch, records, self.evaluate_every, self.save_every))
        multiples = [step - step % period + period for period in periods]
        return min(self.total, *multiples, *(edge for edge in self.profile if edge > step))

    def logs(self, step: int) -> bool:
        periodic = step % self.log_every == 0 or step % self.epoch == 0
        return periodic or self.evaluates(step) or step == self.total

    def evaluates(self, step: int) -> bool:
        return self.evaluate_every is not None and step % self.evaluate_every == 0

    def saves(self, step: int) -> bool:
        return self.save_every is not None and step % self.save_every == 0


class Alarms:
    """Signals and timers. They only set flags, which the loop reads between dispatches."""

    def __init__(
        self,
        config: Config,
        started: float,
        seconds_to_wind_up: Callable[[], float],
        unsaved_since: float,
    ) -> None:
        """`seconds_to_wind_up` says how long before the deadline a pause has to begin."""
        limit, every = config.hardware.time_limit, config.checkpoint.every
        self._deadline = started + parse_duration(limit) if limit else math.inf
        is_timer = isinstance(every, str) and every != "epoch"
        self._interval = parse_duration(str(every)) if is_timer else math.inf
        self._seconds_to_wind_up = seconds_to_wind_up
        self.stop: Stop | None = None
        self.signal: int | None = None
        self.save_due = False
        self._has_worked = False
        self._last_save, self._last_vote = unsaved_since, time.monotonic()
        self._polls_per_vote = self._polls_to_vote = 1
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def worked(self) -> None:
        """The time limit applies only after this call, so that every command makes progress."""
        self._has_worked = True

    def save_soon(self) -> None:
        """Any one host may ask."""
        self._last_save = -math.inf

    def saved(self) -> None:
        self.save_due, self._last_save = False, time.monotonic()

    def poll(self) -> Stop | None:
        """Updates `stop` and `save_due`. Every host gets the same answer at the same call."""
        self._polls_to_vote -= 1
        if self.stop or self._polls_to_vote > 0:
            return self.stop
        now = time.monotonic()
        limited = self._has_worked and self._deadline < math.inf
        late = limited and now + self._seconds_to_wind_up() >= self._deadline
        flags = [self.signal is not None, late, now - self._last_save >= self._interval]
        if host_count() > 1:
            flags = agree(flags)
            self._schedule_vote(now)
        signalled, late, self.save_due = flags
        self.stop = "interrupted" if signalled else "paused" if late else None
        if signalled:
            logger.info("Stopping. The run is being saved; interrupt again to quit without that.")
        return self.stop

    def _schedule_vote(self, now: float) -> None:
        """A vote is a round trip between hosts, so quick steps share one."""
        pace = _SECONDS_BETWEEN_VOTES / max(now - self._last_vote, 1e-3)
        self._polls_per_vote = from_main(min(max(int(self._polls_per_vote * min(pace, 2)), 1), 64))
        self._polls_to_vote, self._last_vote = self._polls_per_vote, now

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.signal is not None:
            raise KeyboardInterrupt
        self.signal = self.signal or number
