"""Hands each of a run's records to metrics.jsonl, the progress display and the loggers."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import jax

from jaxtrain.config.cache import cache_folder
from jaxtrain.config.schema import Config, WandbConfig, settings_in_force
from jaxtrain.errors import JaxtrainError
from jaxtrain.helper import import_after_trial
from jaxtrain.reporting.background import BackgroundLogger, Writer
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


class Reporter:
    """Starts from the first `kept_records` records: those that the continued checkpoint saw.

    Only a failure to write metrics.jsonl is an error. Any other output that fails is dropped.
    """

    def __init__(
        self,
        folder: str | Path,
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
        show_messages()
        folder = Path(folder)
        kept = _kept_records(folder, kept_records, start_step)
        self._loggers: list[BackgroundLogger] = []
        self._exits = contextlib.ExitStack()
        with self._exits:  # Closes what was opened, unless the last line is reached.
            self._file = RecordFile(folder / METRICS_FILE, kept)
            self._exits.callback(self._file.close)
            settings = settings_in_force(config, own_optimizer)
            self._start_loggers(folder, config, settings, run_id, kept, start_step)
            self._progress: ProgressLines | None = None
            try:
                self._progress = open_progress(total_steps, steps_per_epoch, start_step, kept)
            except Exception as error:
                self._drop_progress(error)
            self._exits.callback(self._show, lambda progress: progress.close())
            self._monitor = SystemMonitor(devices, publish=self._record_system)
            self._exits.callback(self._monitor.close)
            self._exits = self._exits.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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

    def close(self) -> None:
        self._exits.close()

    def _start_loggers(
        self,
        folder: Path,
        config: Config,
        settings: dict[str, Any],
        run_id: str,
        kept: list[Record],
        start_step: int,
    ) -> None:
        samples = [s for s in read_records(folder, SYSTEM_FILE) if s["step"] <= start_step]
        earlier = sorted([*kept, *samples], key=lambda record: record["step"])

        def open_tensorboard() -> Writer:
            import_after_trial("google_crc32c")  # The writer's only native code.
            from jaxtrain.reporting.tensorboard import TensorBoardWriter

            return TensorBoardWriter(folder / "tensorboard", settings, earlier)

        self._system_file = BackgroundLogger(
            SYSTEM_FILE, lambda: RecordFile(folder / SYSTEM_FILE, samples), DISK_PATIENCE
        )
        self._exits.callback(self._system_file.close)
        if config.logging.wandb:
            run = {"id": run_id, "name": Path(config.output).name, "config": settings}
            self._start_wandb(config.logging.wandb, run, earlier)
        if config.logging.tensorboard:
            self._add(BackgroundLogger("TensorBoard", open_tensorboard, DISK_PATIENCE))

    def _start_wandb(self, wandb: WandbConfig, run: dict[str, Any], earlier: list[Record]) -> None:
        # The client writes many small files, which must stay out of the mirrored run folder.
        run = {**run, **wandb.model_dump(), "dir": str(cache_folder("wandb"))}
        try:
            writer = WandbWriter(run, api_key())
        except JaxtrainError as error:
            log.warning("W&B logging is off; the run is not affected: %s", error)
            return
        self._exits.callback(writer.kill)
        logger = self._add(BackgroundLogger("W&B", writer.open, WANDB_PATIENCE))
        for record in earlier:  # W&B takes those it lacks, as when a machine was lost mid-upload.
            logger.record(record)

    def _add(self, logger: BackgroundLogger) -> BackgroundLogger:
        self._loggers.append(logger)
        self._exits.callback(logger.close)
        return logger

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
