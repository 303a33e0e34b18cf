"""Hands each of a run's records to metrics.jsonl, the progress display and the loggers."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import jax

from jaxtrain.config.cache import cache_folder
from jaxtrain.config.schema import Config, settings_in_force
from jaxtrain.errors import JaxtrainError
from jaxtrain.helper import import_after_trial
from jaxtrain.reporting.console import show_messages
from jaxtrain.reporting.metrics_file import (
    METRICS_FILE,
    SYSTEM_FILE,
    Record,
    RecordFile,
    read_records,
)
from jaxtrain.reporting.progress import ProgressLines, open_progress
from jaxtrain.reporting.system import SystemMonitor
from jaxtrain.reporting.weights_and_biases import WandbWriter, api_key

log = logging.getLogger(__name__)

# How long the end of a run waits for a logger, in seconds.
DISK_PATIENCE = 10.0
WANDB_PATIENCE = 30.0

WRITE_EVERY_SECONDS = 1.0
BACKLOG_LIMIT = 100_000


class Writer(Protocol):
    def write(self, records: Sequence[Record]) -> None: ...

    def close(self) -> None: ...


class BackgroundLogger:
    """Opens a writer and feeds it in batches, on a thread where failing or hanging does no harm."""

    def __init__(self, name: str, open_writer: Callable[[], Writer], patience: float) -> None:
        """`patience` is how long `close` waits, in seconds."""
        self._name = name
        self._patience = patience
        self._backlog: deque[Record] = deque(maxlen=BACKLOG_LIMIT)
        self._closing = threading.Event()
        self._given_up = False
        # A daemon thread does not hold up the interpreter's exit.
        self._thread = threading.Thread(target=self._run, args=[open_writer], daemon=True)
        self._thread.start()

    def record(self, record: Record) -> None:
        self._backlog.append(record)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(self._patience)
        if self._thread.is_alive():
            self._given_up = True
            log.warning(
                "%s did not finish within %g s, and may lack the last records. "
                "metrics.jsonl has them all.",
                self._name,
                self._patience,
            )

    def _take(self) -> list[Record]:
        return [self._backlog.popleft() for _ in range(len(self._backlog))]

    def _run(self, open_writer: Callable[[], Writer]) -> None:
        try:
            with closing(open_writer()) as writer:
                writer.write(self._take())
                is_last = False
                while not is_last:
                    is_last = self._closing.wait(WRITE_EVERY_SECONDS)
                    writer.write(self._take())
        except Exception as error:
            self._backlog = deque(maxlen=0)  # Later records are dropped.
            if not self._given_up:
                log.warning("%s logging stopped; the run is not affected: %s", self._name, error)


class Reporter(ExitStack):
    """Starts from the first `kept_records` records: those that the continued checkpoint saw.

    Only a failure to write metrics.jsonl is an error. Any other output that fails is dropped.
    Closing it closes them all.
    """

    def __init__(
        self,
        folder: Path,
        config: Config,
        *,
        run_id: str,
        total_steps: int,
        steps_per_epoch: int,
        start_step: int,
        kept_records: int,
        devices: Sequence[jax.Device],
        own_optimizer: bool = False,
    ) -> None:
        super().__init__()
        show_messages()
        kept = _kept_records(folder, kept_records, start_step)
        samples = [s for s in read_records(folder, SYSTEM_FILE) if s["step"] <= start_step]
        earlier = sorted([*kept, *samples], key=lambda record: record["step"])
        settings = settings_in_force(config, own_optimizer)
        self._loggers: list[BackgroundLogger] = []
        self._progress: ProgressLines | None = None

        with ExitStack() as on_failure:
            on_failure.push(self)
            self._file = self.enter_context(closing(RecordFile(folder / METRICS_FILE, kept)))
            open_system_file = partial(RecordFile, folder / SYSTEM_FILE, samples)
            self._system_file = self._start(SYSTEM_FILE, open_system_file)
            if config.logging.wandb:
                run = {"id": run_id, "name": Path(config.output).name, "config": settings}
                self._start_wandb(run | config.logging.wandb.model_dump(), earlier)
            if config.logging.tensorboard:
                open_events = partial(_open_tensorboard, folder / "tensorboard", settings, earlier)
                self._loggers.append(self._start("TensorBoard", open_events))

            try:
                self._progress = open_progress(total_steps, steps_per_epoch, start_step, kept)
            except Exception as error:
                self._drop_progress(error)
            self.callback(self._show, lambda progress: progress.close())
            self._monitor = self.enter_context(closing(SystemMonitor(devices, self._record_system)))
            on_failure.pop_all()

    def record(self, record: Record) -> None:
        self._file.write([record])
        record = dict(record)  # The loggers read it later, and a callback may change the original.
        for logger in self._loggers:
            logger.record(record)
        self._show(lambda progress: progress.record(record))

    def advance(self, step: int) -> None:
        """Says that training has reached `step`. Cheap enough to call at every one."""
        self._monitor.step = step
        self._show(lambda progress: progress.advance(step))

    def flush(self) -> None:
        """Puts metrics.jsonl on disk, so that a checkpoint never counts a record that is lost."""
        self._file.sync()

    def system_summary(self) -> dict[str, Any]:
        return self._monitor.summary()

    def _start(
        self, name: str, open_writer: Callable[[], Writer], patience: float = DISK_PATIENCE
    ) -> BackgroundLogger:
        return self.enter_context(closing(BackgroundLogger(name, open_writer, patience)))

    def _start_wandb(self, run: dict[str, Any], earlier: list[Record]) -> None:
        try:
            # The client writes many small files, which must stay out of the mirrored run folder.
            writer = WandbWriter(run | {"dir": str(cache_folder("wandb"))}, api_key())
        except JaxtrainError as error:
            log.warning("W&B logging is off; the run is not affected: %s", error)
            return
        self.callback(writer.kill)
        self._loggers.append(logger := self._start("W&B", writer.open, WANDB_PATIENCE))
        for record in earlier:  # W&B takes those it lacks, as when a machine was lost mid-upload.
            logger.record(record)

    def _record_system(self, sample: Record) -> None:
        for logger in (self._system_file, *self._loggers):
            logger.record(sample)

    def _show(self, update: Callable[[ProgressLines], None]) -> None:
        try:
            if self._progress:
                update(self._progress)
        except Exception as error:
            self._drop_progress(error)

    def _drop_progress(self, error: Exception) -> None:
        self._progress = None
        log.warning("The progress display stopped; the run is not affected: %s", error)


def _open_tensorboard(folder: Path, settings: dict[str, Any], earlier: list[Record]) -> Writer:
    import_after_trial("google_crc32c")  # The writer's only native code.
    from jaxtrain.reporting.tensorboard import TensorBoardWriter

    return TensorBoardWriter(folder, settings, earlier)


def _kept_records(folder: Path, count: int, start_step: int) -> list[Record]:
    # The step is checked too, because the count overshoots in a file that has lost lines.
    kept: list[Record] = [r for r in read_records(folder)[:count] if r["step"] <= start_step]
    if len(kept) < count:
        log.warning(
            "%s has %d of the %d records written before the checkpoint, so its curves have a gap.",
            folder / METRICS_FILE,
            len(kept),
            count,
        )
    return kept
