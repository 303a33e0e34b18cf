"""A progress bar for preparing data, shown only once the work proves slow."""

import logging
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

logger = logging.getLogger(__name__)
T = TypeVar("T")

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_LINES = 10.0


def with_progress(work: Iterable[tuple[int, T]], title: str, total: int) -> Iterator[T]:
    """Passes on each result of `work`, which comes with the number of rows that it took."""
    terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    # By default, tqdm draws no bar in a terminal that reports no size.
    columns, lines = shutil.get_terminal_size()
    done, due = 0, time.monotonic() + _QUIET_SECONDS
    with tqdm(
        desc=title,
        total=total,
        unit=" rows",
        unit_scale=True,
        ncols=columns - 1,
        nrows=lines,
        delay=_QUIET_SECONDS,
        leave=False,
        disable=not (terminal and logger.isEnabledFor(logging.INFO)),
    ) as bar:
        for rows, result in work:
            yield result
            bar.update(rows)
            done += rows
            if not terminal and done < total and time.monotonic() > due:
                logger.info("%s: %.0f%%", title, 100 * done / total)
                due = time.monotonic() + _SECONDS_BETWEEN_LINES
