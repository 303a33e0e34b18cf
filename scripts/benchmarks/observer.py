"""Reads jaxtrain's clocks at each training record, without making its loop wait."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
from heat import jax_peak_bytes

from jaxtrain.reporting.background import BackgroundLogger
from jaxtrain.reporting.reporter import Reporter
from jaxtrain.reporting.system import SystemMonitor
from jaxtrain.training.compiler import Compiler
from jaxtrain.training.in_flight import InFlight
from jaxtrain.training.journal import Journal


class Mark(NamedTuple):
    step: int
    moment: float
    phases: dict[str, float]
    """The run's seconds so far, by phase."""
    tokens: float
    """Real tokens since the mark before; 0 for images."""
    peak_bytes: int


@contextmanager
def observed(every: int = 1) -> Iterator[list[Mark]]:
    """Marks the first record, and those at multiples of `every` steps."""
    marks: list[Mark] = []
    record, compile_program = Journal.train_record, Compiler.compile

    def record_and_mark(journal: Journal, step: int, *rest: Any, **named: Any) -> None:
        seconds = record(journal, step, *rest, **named)["seconds"]
        if step % every == 0 or not marks:
            late = journal.stopwatch.training_seconds() - seconds  # Its dispatch may have gone on.
            moment, phases = time.monotonic() - late, journal.stopwatch.seconds()
            work = journal.work_between(marks[-1].step if marks else 0, step)
            tokens = work.get("tokens_per_second", 0)
            marks.append(Mark(step, moment, phases, tokens, jax_peak_bytes()))

    def compile_when_idle(*arguments: Any, **named: Any) -> Any:
        # Compilation is taken off the clock, so no step may run behind it for free.
        jax.block_until_ready([array for array in jax.live_arrays() if not array.is_deleted()])
        return compile_program(*arguments, **named)

    with (
        patch.object(Journal, "train_record", record_and_mark),
        patch.object(Compiler, "compile", compile_when_idle),
    ):
        yield marks


@contextmanager
def logging_timed() -> Iterator[list[float]]:
    """CPU seconds in reading and writing records, showing progress, and the loggers' threads."""
    spans, then = [], InFlight.then

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def run(*arguments: Any) -> None:
            began = time.thread_time()
            function(*arguments)
            spans.append(time.thread_time() - began)

        return run

    with (
        patch.object(InFlight, "then", lambda queue, read: then(queue, timed(read))),
        patch.object(Reporter, "advance", timed(Reporter.advance)),
        patch.object(BackgroundLogger, "_run", timed(BackgroundLogger._run)),
        patch.object(SystemMonitor, "_run", timed(SystemMonitor._run)),
    ):
        yield spans


def spent(phase: str, first: Mark, last: Mark) -> float:
    return last.phases[phase] - first.phases[phase]


def seconds_between(first: Mark, last: Mark) -> float:
    """By the wall clock, less any compilation."""
    return last.moment - first.moment - spent("compile", first, last)
