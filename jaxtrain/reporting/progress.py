"""Shows how far training is: as a bar, as a notebook display, or as plain lines."""

import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Sequence

from tqdm import tqdm

from jaxtrain.reporting.console import in_kernel
from jaxtrain.reporting.curves import MOST_POINTS, SPLITS, Chart, Curves
from jaxtrain.reporting.metrics_file import Record, scores
from jaxtrain.reporting.rendering import render
from jaxtrain.reporting.wording import duration, number

log = logging.getLogger(__name__)


class ProgressLines:
    """Plain lines, for a log file: one per evaluation, and one now and then between them."""

    seconds_between_draws = 30.0

    def __init__(self, total_steps: int, steps_per_epoch: int, start_step: int) -> None:
        self.step = start_step
        self._total_steps = total_steps
        self._steps_per_epoch = steps_per_epoch
        self._train: Record = {}
        self._first: tuple[float, int] | None = None
        self._drawn_step = self._evaluated_step = start_step
        self._next_draw = 0.0

    def advance(self, step: int) -> None:
        self.step = step
        now = time.monotonic()
        if now >= self._next_draw:
            # The pace is measured from the first step's end, which leaves out compiling it.
            self._first = self._first or (now, step)
            self._drawn_step = step
            self.draw()
            # Where drawing is slow it becomes rarer, and so stays under 0.5% of the time.
            self._next_draw = now + max(self.seconds_between_draws, 200 * (time.monotonic() - now))

    def record(self, record: Record) -> None:
        if record["split"] == "train":
            self._train = record
        else:
            self._evaluated_step = record["step"]
            figures = ", ".join(f"{key} {number(value)}" for key, value in scores(record).items())
            log.info("%s: validation %s", self._place(record["step"]), figures)

    def draw(self) -> None:
        log.info("%s", self._summary())

    def close(self) -> None:
        if self.step not in (self._drawn_step, self._evaluated_step):
            log.info("%s", self._summary(finished=True))

    def _place(self, step: int) -> str:
        epoch = max(1, math.ceil(step / self._steps_per_epoch))
        epochs = math.ceil(self._total_steps / self._steps_per_epoch)
        return f"Epoch {epoch}/{epochs}, step {step:,}/{self._total_steps:,}"

    def _summary(self, finished: bool = False) -> str:
        details = ", ".join(self._details(finished))
        return f"{self._place(self.step)}: {details}" if details else self._place(self.step)

    def _details(self, finished: bool = False) -> list[str]:
        """The most useful first, since a narrow terminal drops the last."""
        details = []
        if self._first and self._first[1] < self.step < self._total_steps and not finished:
            pace = (time.monotonic() - self._first[0]) / (self.step - self._first[1])
            details.append(f"{duration(math.ceil(pace * (self._total_steps - self.step)))} left")
        if "loss" in self._train:
            details.append(f"loss {number(self._train['loss'])}")
        for unit in ("examples", "tokens"):
            if rate := self._train.get(f"{unit}_per_second"):
                details.append(f"{number(round(rate) if rate >= 100 else rate)} {unit}/s")
        return details


class TerminalProgress(ProgressLines):
    """A bar that stays beneath the run's messages."""

    seconds_between_draws = 0.2

    def __init__(self, total_steps: int, steps_per_epoch: int, start_step: int) -> None:
        super().__init__(total_steps, steps_per_epoch, start_step)
        self._bar = tqdm(
            desc=self._place(start_step),
            total=total_steps,
            initial=start_step,
            bar_format="|{bar}| {desc}",
            # By default, tqdm draws no bar in a terminal that reports no size.
            ncols=min(_terminal_columns() - 1, 60),
            nrows=shutil.get_terminal_size().lines,
            leave=False,
        )

    def draw(self) -> None:
        columns = _terminal_columns() - 1  # A full line would wrap, and then could not be erased.
        parts = [self._place(self.step), *self._details()]
        while parts[1:] and len("|#| " + "  ".join(parts)) > columns:
            parts.pop()
        text = "  ".join(parts)
        with tqdm.get_lock():  # tqdm would not release it if Ctrl-C came while it drew.
            self._bar.n, self._bar.desc = self.step, text
            self._bar.ncols = min(columns, len(f"|{'#' * 24}| {text}"))
            self._bar.refresh(nolock=True)

    def close(self) -> None:
        self._bar.close()
        if self.step != self._evaluated_step:
            log.info("%s", self._summary(finished=True))


class NotebookProgress(ProgressLines):
    """A bar and the loss curve, in one output that is updated in place."""

    seconds_between_draws = 1.0
    # A chart holds up training for a tenth of a second.
    seconds_to_first_chart, seconds_between_charts = 3.0, 15.0

    def __init__(
        self, total_steps: int, steps_per_epoch: int, start_step: int, kept: Sequence[Record]
    ) -> None:
        from IPython.display import display

        super().__init__(total_steps, steps_per_epoch, start_step)
        self._shown = {split: _Sample() for split in SPLITS}
        for record in kept:
            self._shown[record["split"]].add(record)
        self._chart = ""
        self._next_chart: float | None = None
        self._output = display(self._content(), raw=True, display_id=True)

    def advance(self, step: int) -> None:
        now = time.monotonic()
        self._next_chart = self._next_chart or now + self.seconds_to_first_chart
        if now >= self._next_chart:
            self._draw_chart()
            self._next_chart = now + self.seconds_between_charts
        super().advance(step)

    def record(self, record: Record) -> None:
        super().record(record)
        self._shown[record["split"]].add(record)

    def draw(self) -> None:
        self._output.update(self._content(), raw=True)

    def close(self) -> None:
        self._draw_chart()
        self._output.update(self._content(finished=True), raw=True)

    def _draw_chart(self) -> None:
        records = [record for sample in self._shown.values() for record in sample.records()]
        if lines := Curves(records).lines("loss"):
            self._chart = render("chart.html", chart=Chart("Loss", lines, legend=True))

    def _content(self, finished: bool = False) -> dict[str, str]:
        text = self._summary(finished)
        page = render(
            "progress.html", step=self.step, total=self._total_steps, text=text, chart=self._chart
        )
        return {"text/html": page, "text/plain": text}


class _Sample:
    """Evenly spaced records and the latest, so that drawing costs no more as the run grows."""

    def __init__(self) -> None:
        self._kept: list[Record] = []
        self._latest: list[Record] = []
        self._seen, self._stride = 0, 1

    def add(self, record: Record) -> None:
        self._latest = [record]
        if self._seen % self._stride == 0:
            self._kept.append(self._latest.pop())
        self._seen += 1
        if len(self._kept) == MOST_POINTS:
            self._kept, self._stride = self._kept[::2], self._stride * 2

    def records(self) -> list[Record]:
        return self._kept + self._latest


def open_progress(
    total_steps: int, steps_per_epoch: int, start_step: int, kept: Sequence[Record]
) -> ProgressLines:
    """The display that suits where the output goes."""
    if log.isEnabledFor(logging.INFO):
        if in_kernel():
            return NotebookProgress(total_steps, steps_per_epoch, start_step, kept)
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return TerminalProgress(total_steps, steps_per_epoch, start_step)
    return ProgressLines(total_steps, steps_per_epoch, start_step)


def _terminal_columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 100
    except (OSError, ValueError):
        return shutil.get_terminal_size().columns
