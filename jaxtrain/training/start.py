"""One training command: opens the devices and the folder, finds where the run stands, and fits."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxtrain.checkpoints.manifest import Checkpoint
from jaxtrain.checkpoints.ownership import PREDICTIONS
from jaxtrain.checkpoints.program_folder import choose_folder, keeping_programs
from jaxtrain.checkpoints.rehearsal import Downloads, in_silence
from jaxtrain.compiler import Compiler, SharedPrograms, first_precision, rehearsed_target
from jaxtrain.config.schema import Config, HardwareConfig, Precision
from jaxtrain.errors import UserError
from jaxtrain.hardware.devices import describe, start_backend, unused_gpu
from jaxtrain.hardware.distributed import from_main, host_count, is_main
from jaxtrain.hardware.stopwatch import Stopwatch
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.formats import Plan, RunRecord
from jaxtrain.run_dir.writer import BeforeWriting, RunWriter, opened_by_main
from jaxtrain.tasks import TASKS
from jaxtrain.training.job import Job, UserObjects, check_same_run, continued_job, new_job
from jaxtrain.training.summary import job_lines
from jaxtrain.training.trainer import Float16OverflowError, Trainer

logger = logging.getLogger(__name__)

_GROWTH_TO_PLAN_AGAIN = 10
"""A run that is made this many times longer may gain from other shapes, or unrolled blocks."""
_UNPLANNED = {"time_limit", "distributed", "program_cache"}


class Outcome(NamedTuple):
    folder: Path
    signal: int | None
    """The one that stopped the run, if any did."""
    seconds_to_start: float = 0.0
    """Until its step had compiled. 0 if there was nothing to do."""


class Decision(NamedTuple):
    job: Job
    is_done: bool = False


def train(
    config: Config,
    given: UserObjects,
    restart: bool,
    started: float,
    shared: SharedPrograms | None = None,
    siblings: Mapping[str, RunRecord] = {},
    before_writing: BeforeWriting = lambda trains: None,
    downloads: Downloads | None = None,
) -> Outcome:
    """`hardware.time_limit` counts from `started`. Runs that take turns have `shared` programs.

    Nothing is written until `Trainer.fit` has its state and its programs, so no refusal writes.
    """
    began = time.monotonic() if shared else started
    TASKS[config.task].check(config, given.loss)
    hardware, devices = config.hardware, _open_devices(config.hardware)
    mirror, platform = config.checkpoint.mirror, devices[0].platform
    programs = choose_folder(hardware.program_cache, config.output, mirror, platform)
    admit = partial(check_same_run, config, len(devices), given)
    with (
        RunWriter.open(config, restart, admit, before_writing, downloads) as run_dir,
        keeping_programs(programs, run_dir.folder, devices[0], run_dir.once_settled),
    ):
        find = partial(decide, config, len(devices), given, run_dir, siblings)
        if host_count() > 1 and from_main(run_dir.path != run_dir.folder and not restart):
            with opened_by_main(), in_silence():  # No other host can see the run until it settles.
                if is_main():
                    find(run_dir.checkpoints.newest())
            run_dir.settle()
        job, is_done = find(run_dir.checkpoints.newest())
        if is_done:
            run_dir.settle()
            source = job.model.source
            run_dir.mend_base(source.keep_base, bool(config.model.lora) and not source.revision)
            return Outcome(run_dir.path, None)
        is_later_fold = shared is not None and (config.data.fold or 1) > 1
        logger.info("%s", "\n".join(job_lines(job, layers=not is_later_fold)))
        machine, stopwatch = _describe_machine(hardware, devices), Stopwatch(began)
        plan, continues = _saved_plan(job.record, machine), bool(run_dir.checkpoints.newest())

        def fit(precision: Precision, wide_range: bool = False) -> Outcome:
            options = {"stopwatch": stopwatch, "wide_range": wide_range, "shared": shared}
            compiler = Compiler.for_devices(devices, hardware, precision, job.attends, **options)
            with closing(compiler), closing(Trainer(job, compiler, plan, continues)) as trainer:
                ready = time.monotonic()
                signal = trainer.fit(run_dir, started, machine)
                return Outcome(run_dir.path, signal, ready - began)

        if plan:
            return fit(plan.precision, plan.wide_range)
        with suppress(Float16OverflowError):
            return fit(first_precision(hardware, devices))
        if job.attends:
            logger.info("This model overflows float16, so its largest values will be in float32.")
            with suppress(Float16OverflowError):
                return fit("float16", wide_range=True)
        logger.warning("This model overflows in float16, so it will train in float32.")
        return fit("float32")


def _open_devices(hardware: HardwareConfig) -> list[jax.Device]:
    devices = start_backend(hardware)
    if not is_main():
        logging.getLogger("jaxtrain").setLevel(logging.WARNING)
    logger.info("%s", describe(devices))
    if target := rehearsed_target():
        logger.info("JAXTRAIN_REHEARSE is set, so this runs the programs of a %s.", target.kind)
    if hardware.platform == "auto" and (gpu := unused_gpu()):
        logger.warning(
            "This machine has a %s that JAX cannot use. `jaxtrain devices` says more.", gpu
        )
    return devices


def decide(
    config: Config,
    device_count: int,
    given: UserObjects,
    run_dir: RunDir,
    siblings: Mapping[str, RunRecord],
    checkpoint: Checkpoint | None,
) -> Decision:
    """What the command has to do with this run, or else its refusal. It only reads."""
    summary = run_dir.summary()
    status, steps = summary.get("status"), summary.get("steps")
    is_under_way = status in (None, "running", "failed") or not steps
    if checkpoint is None and is_under_way and not run_dir.model.exists():
        # There is nothing to lose. The id is new, since a copy of the folder may have the old one.
        return Decision(new_job(config, device_count, given, siblings=siblings))

    first, job = run_dir.record(), continued_job(config, device_count, given, run_dir)
    is_unchanged = (job.record.total_steps, job.record.code) == (first.total_steps, first.code)
    if checkpoint is None and is_under_way and is_unchanged:
        # It was killed in its first save, or has lost all but a model that it will make again.
        return Decision(job)
    is_last = checkpoint is None or checkpoint.step == steps
    is_done = status == "early_stopped" or (status == "finished" and steps == job.calendar.total)
    # Without a checkpoint to make it again from, a model that the user has edited will do.
    strictly, kept_step = checkpoint is not None, summary.get("model_step", steps)
    if config.data.folds and checkpoint:  # The whole run is scored by these, so it remakes them.
        splits = job.data.splits().keys() & PREDICTIONS.keys()
        is_done &= all((run_dir.path / PREDICTIONS[split]).is_file() for split in splits)
    is_done = is_done and is_last and run_dir.model_step(strictly) == kept_step
    for name, digest in job.record.code.items():
        if name != "optimizer" and digest != first.code.get(name):
            result = "The results are the old one's" if is_done else "Continuing with the new one"
            logger.warning("Your %s has been edited since this run last trained. %s.", name, result)
    if is_done:
        message = "%s %s at step %d, so there is nothing to do. %s --restart to train again"
        message += " (in Python, restart=True)."
        if status == "early_stopped":
            logger.info(message, config.output, "stopped early", steps, "Use")
        else:
            advice = f"Raise training.{'steps' if job.config.training.steps else 'epochs'}"
            logger.info(message, config.output, "finished", steps, f"{advice} to go on, or use")
        return Decision(job, is_done=True)
    if checkpoint is None and run_dir.model_step(strictly=False) is None:
        raise UserError(
            f"{config.output} has trained, but its checkpoints are gone and it has no whole model. "
            "Put back a good copy, or use --restart."
        )
    if checkpoint is None:
        raise UserError(
            f"{config.output} has trained, but its checkpoints are gone, so it cannot "
            "continue. Use --restart, or start a new run from its weights with model.pretrained."
        )
    if job.calendar.total > first.total_steps:
        logger.info(
            "The run grows from %d to %d steps. Any decay follows the new length, "
            "and warm-up keeps its %d steps.",
            *(first.total_steps, job.calendar.total, first.warmup_steps),
        )
    logger.info("Continuing from step %d.", checkpoint.step)
    return Decision(job)


def _describe_machine(hardware: HardwareConfig, devices: Sequence[jax.Device]) -> dict[str, Any]:
    """All that a plan depends on, besides the run."""
    target = rehearsed_target()
    kind = devices[0].device_kind + (f" as {target.kind}" if target else "")
    counts = {"kind": kind, "count": len(devices), "hosts": host_count()}
    return counts | hardware.model_dump(exclude=_UNPLANNED)


def _saved_plan(record: RunRecord, machine: dict[str, Any]) -> Plan | None:
    # A record from before a setting existed had that setting's default.
    last_machine = HardwareConfig().model_dump(exclude=_UNPLANNED) | (record.machine or {})
    plan = record.plan if last_machine == machine else None
    if plan is None or not plan.sized_for:
        return plan
    if record.total_steps >= _GROWTH_TO_PLAN_AGAIN * plan.sized_for:
        return None
    if machine["kind"] == "cpu":  # There, sizing for a longer run can only add a row.
        return plan.model_copy(update={"sized_for": max(record.total_steps, plan.sized_for)})
    return plan
