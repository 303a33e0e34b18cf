"""A progress bar for preparing data, shown only once the work proves slow."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_LINES = 10.0


def with_progress(work: Iterable[tuple[int, T]], title: str, total: int) -> Iterator[T]:
    """Passes on each result of `work`, which comes with the number of rows that it took."""
    done, due, bar = 0, time.monotonic() + _QUIET_SECONDS, None
    with ExitStack() as stack:
        for rows, result in work:
            yield result
            done += rows
            if bar is None and done < total and time.monotonic() > due:
                if sys.stderr.isatty():
                    from rich.console import Console
                    from rich.markup import escape
                    from rich.progress import Progress

                    bar = stack.enter_context(
                        Progress(console=Console(stderr=True), transient=True)
                    )
                    bar.add_task(escape(title), total=total)
                else:
                    logger.info("%s: %.0f%%", title, 100 * done / total)
                    due = time.monotonic() + _SECONDS_BETWEEN_LINES
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done)
