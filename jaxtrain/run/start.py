"""From a request to a state on the devices: a fresh one, or the newest checkpoint's."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import yaml

from jaxtrain.checkpoints.atomic import remove_folder, write_text
from jaxtrain.checkpoints.folder import read_run_id
from jaxtrain.checkpoints.manifest import Checkpoint
from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.config.schema import Precision
from jaxtrain.errors import UserError
from jaxtrain.hardware.distributed import barrier, host_count, is_main
from jaxtrain.hardware.precision import choose_precision
from jaxtrain.run.job import Job, continued_job, new_job
from jaxtrain.run.machine import Machine
from jaxtrain.run.origins import BASE
from jaxtrain.run.record import RunRecord
from jaxtrain.run.request import Request
from jaxtrain.run.rig import Rig, free
from jaxtrain.run.summary import read_summary
from jaxtrain.training.state import TrainState
from jaxtrain.training.stopwatch import Stopwatch

logger = logging.getLogger(__name__)


def find_job(
    request: Request, device_count: int, folder: Path, checkpoint: Checkpoint | None
) -> Job | None:
    """The job to train, or None if the run in `folder` has nothing left to do."""
    summary = read_summary(folder)
    status = summary.get("status")
    if checkpoint is None and (status in (None, "running", "failed") or not summary.get("steps")):
        return new_job(request, device_count, read_run_id(folder))  # There is nothing to lose.

    first = RunRecord.read(folder)
    job = continued_job(request, device_count, first, folder)
    is_current = checkpoint is None or checkpoint.step == summary.get("steps")
    if is_current and (folder / "model").is_dir():
        message = "%s %s at step %d, so there is nothing to do. %s --restart to train again."
        output, steps = job.config.output, summary.get("steps")
        if status == "early_stopped":
            logger.info(message, output, "stopped early", steps, "Use")
            return None
        if status == "finished" and steps == job.calendar.total:
            length = "steps" if job.config.training.steps else "epochs"
            logger.info(
                message, output, "finished", steps, f"Raise training.{length} to go on, or use"
            )
            return None
    if checkpoint is None:
        raise UserError(
            f"{job.config.output} has trained, but its checkpoints are gone, so it cannot "
            "continue. Use --restart, or start a new run from its weights with model.pretrained."
        )
    if job.calendar.total > first.total_steps:
        logger.info(
            "The run grows from %d to %d steps. Any decay follows the new length, "
            "and warm-up keeps its %d steps.",
            *(first.total_steps, job.calendar.total, first.warmup_steps),
        )
    return job


def set_up(
    job: Job,
    devices: Sequence[jax.Device],
    stopwatch: Stopwatch,
    store: CheckpointStore,
    checkpoint: Checkpoint | None,
) -> tuple[Rig, TrainState]:
    hardware, record = job.config.hardware, job.record
    this_machine: dict[str, Any] = {
        "kind": devices[0].device_kind,
        "count": len(devices),
        "hosts": host_count(),
    }
    this_machine |= hardware.model_dump(exclude={"time_limit", "distributed"})
    plan = record.plan if record.machine == this_machine else None

    def attempt(precision: Precision) -> tuple[Rig, TrainState]:
        machine = Machine.of(
            devices, hardware, precision, job.workload.blueprint.is_transformer, stopwatch
        )
        rig = Rig(job, machine, plan)
        return rig, rig.restored_state(store, checkpoint.step) if checkpoint else rig.first_state()

    rig, state = attempt(plan.precision if plan else choose_precision(hardware.precision, devices))
    on_trial = plan is None and hardware.precision == "auto" and rig.plan.precision == "float16"
    if on_trial and rig.overflows(state):
        logger.warning("This model overflows in float16, so it will train in float32.")
        free((state, rig.frozen))
        rig, state = attempt("float32")
    record.machine, record.plan = this_machine, rig.plan
    return rig, state


def open_folder(job: Job, folder: Path, *, is_new: bool) -> None:
    """Writes what identifies the run. Until now, a mistake has left the folder untouched."""
    if is_main():
        if is_new:
            job.record.base = job.workload.blueprint.base_identity()
        job.record.write(folder)
        if is_new:
            for stale in (folder / BASE, folder / "model"):
                if stale.is_dir():
                    remove_folder(stale)
        if not (folder / BASE).is_dir():
            job.workload.blueprint.keep_base(folder / BASE)
        settings = job.config.model_dump(mode="json")
        for section in ("model", "data"):  # Most of their keys belong to other models and formats.
            settings[section] = {k: v for k, v in settings[section].items() if v is not None}
        write_text(
            folder / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        )
    barrier("folder")
