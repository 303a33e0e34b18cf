"""One training command, from a state on the devices to a closed run folder."""

import logging
from contextlib import ExitStack, closing, suppress
from typing import Any

import psutil

from jaxtrain.checkpoints.manifest import saved_steps
from jaxtrain.checkpoints.storage import RunStorage
from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware.distributed import agree, is_main
from jaxtrain.reporting.reporter import Reporter
from jaxtrain.run.ending import Ending
from jaxtrain.run.model_writer import ModelWriter
from jaxtrain.run.outputs import Outputs
from jaxtrain.run.request import Request
from jaxtrain.run.rig import Rig, free
from jaxtrain.run.summary import Status
from jaxtrain.training.alarms import Alarms
from jaxtrain.training.compiler import total_bytes
from jaxtrain.training.in_flight import InFlight
from jaxtrain.training.journal import Journal
from jaxtrain.training.loop import Loop
from jaxtrain.training.profiler import Profiler
from jaxtrain.training.progress import Progress
from jaxtrain.training.state import TrainState, as_arrays
from jaxtrain.training.steppers import Stepper

logger = logging.getLogger(__name__)

_CAUTIOUS_DISK_BYTES_PER_SECOND = 100e6
_SECONDS_TO_EXIT = 2.0


class Session:
    def __init__(
        self,
        request: Request,
        rig: Rig,
        storage: RunStorage,
        store: CheckpointStore,
        progress: Progress,
    ) -> None:
        self._request, self._rig, self._storage, self._store = request, rig, storage, store
        self._config, self._progress = rig.job.config, progress
        self._stopwatch = rig.machine.compiler.stopwatch
        self._outputs = Outputs(rig, storage.folder, progress, storage.sync)
        self._alarms = Alarms(self._config, request.started)
        self._ending = Ending(rig, store, self._outputs, progress, self._alarms)
        self._reporter: Reporter | None = None
        self._loop: Loop | None = None
        state = rig.programs.state
        self._checkpoint_bytes = total_bytes(state)
        self._model_bytes = total_bytes(
            (state.params, None if self._config.model.lora else rig.programs.frozen)
        )

    def run(self, state: TrainState) -> int | None:
        """Trains and winds up. Returns the signal that stopped it, if one did."""
        self._storage.check_room(
            self._checkpoint_bytes, self._model_bytes, self._config.checkpoint.keep
        )
        self._outputs.write_summary(self._outputs.summary("running"))
        self._model_writer = ModelWriter()
        try:
            with self._stopwatch.phase("train"):
                stepper = self._rig.stepper(state, self._progress.step)
            with self._alarms:
                with closing(stepper):
                    state, system = self._train(state, stepper)
                self._model_writer.close()
                self._outputs.close(self._ending.conclude(state) | {"system": system})
        except BaseException as error:
            self._note_failure(error)
            raise
        finally:
            free((state, self._loop and self._loop.state, self._rig.frozen))
        return self._alarms.signal

    def _train(
        self, state: TrainState, stepper: Stepper
    ) -> tuple[TrainState, dict[str, Any] | None]:
        job, progress = self._rig.job, self._progress
        self._alarms.seconds_to_wind_up = lambda: self._seconds_to_wind_up(stepper.in_flight)
        with ExitStack() as stack:
            reporter = self._reporter = (
                stack.enter_context(self._open_reporter()) if is_main() else None
            )
            profiler = Profiler(
                job.calendar.profile, self._storage.folder / "tensorboard", stepper.in_flight
            )
            stack.enter_context(closing(profiler))

            def on_step(step: int) -> None:
                profiler.at(step)
                if reporter:
                    reporter.advance(step)

            write = reporter.record if reporter else lambda record: None
            journal = Journal(
                progress,
                self._stopwatch,
                job.calendar.epoch,
                self._outputs.work_between,
                write,
                self._request.callbacks,
            )
            self._loop = Loop(
                job.config,
                job.calendar,
                state,
                stepper,
                journal,
                self._alarms,
                validate=self._ending.validate,
                write_checkpoint=self._write_checkpoint,
                on_step=on_step,
            )
            with self._stopwatch.phase("train"):
                self._loop.run()
            return self._loop.state, reporter.system_summary() if reporter else None

    def _open_reporter(self) -> Reporter:
        job = self._rig.job
        return Reporter(
            self._storage.folder,
            job.config,
            run_id=job.record.id,
            total_steps=job.calendar.total,
            steps_per_epoch=job.calendar.epoch,
            start_step=self._progress.step,
            kept_records=self._progress.records,
            devices=self._rig.machine.compiler.mesh.local_devices,
        )

    def _write_checkpoint(self, state: TrainState, is_last: bool) -> None:
        progress = self._progress
        if self._reporter:
            self._reporter.flush()
        best = progress.best.step if progress.best else None
        self._store.save(progress.step, as_arrays(state), progress.model_dump(), protect=best)
        kept = progress.best if self._config.training.restore_best else None
        if not is_last and (kept is None or kept.step == progress.step) and self._host_has_room():
            write_model = self._outputs.model_write(self._rig.weights(state), progress.step)
            summary = self._outputs.summary("running", validation=kept and kept.metrics)

            def write() -> None:
                write_model()
                self._outputs.write_summary(summary)

            self._model_writer.offer(write)

    def _host_has_room(self) -> bool:
        """For a copy of the weights beside the checkpoint's. Else `model/` waits for the end."""
        needed = 3 * total_bytes(self._rig.programs.state.params)
        return not agree([psutil.virtual_memory().available < needed])[0]

    def _seconds_to_wind_up(self, in_flight: InFlight) -> float:
        written = self._checkpoint_bytes + self._model_bytes
        measured = self._store.last_save_seconds + self._model_writer.last_seconds
        disk = max(2 * measured, written / _CAUTIOUS_DISK_BYTES_PER_SECOND)
        one_more_step = in_flight.seconds + in_flight.seconds_per_step
        return one_more_step + disk + self._storage.seconds_to_finish(written) + _SECONDS_TO_EXIT

    def _note_failure(self, error: BaseException) -> None:
        is_signal = isinstance(error, KeyboardInterrupt | SystemExit)
        self._model_writer.close(finish=not is_signal)
        with suppress(OSError, JaxtrainError):  # The first error is the one to report.
            saved = max(saved_steps(self._store.folder), default=0)
            status: Status = "interrupted" if is_signal else "failed"
            self._outputs.close(self._outputs.summary(status, steps=saved))
