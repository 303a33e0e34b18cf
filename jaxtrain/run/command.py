"""Trains a request: opens its storage, finds where the run stands, and runs a session."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import jax

from jaxtrain.checkpoints.storage import RunStorage
from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hardware.devices import describe, start_backend, unused_gpu
from jaxtrain.hardware.distributed import agree, barrier, from_main, host_count, is_main
from jaxtrain.hardware.host_memory import reusing_memory
from jaxtrain.hardware.planner import is_out_of_memory, out_of_memory_advice
from jaxtrain.run.overview import job_lines, plan_lines
from jaxtrain.run.request import Request
from jaxtrain.run.session import Session
from jaxtrain.run.start import find_job, open_folder, set_up
from jaxtrain.training.progress import Progress
from jaxtrain.training.stopwatch import Stopwatch

logger = logging.getLogger(__name__)

_TOO_BIG_TO_LOAD = (
    "The device ran out of memory while the weights were loading. Free what else holds its memory, "
    "such as an earlier model in this notebook, or lower hardware.memory_limit."
)


class Outcome(NamedTuple):
    folder: Path
    signal: int | None


@reusing_memory()
def train_request(request: Request) -> Outcome:
    config = request.config
    devices = start_backend(config.hardware)
    if not is_main():
        logging.getLogger("jaxtrain").setLevel(logging.WARNING)
    logger.info("%s", describe(devices))
    if config.hardware.platform == "auto" and (gpu := unused_gpu()):
        logger.warning(
            "This machine has a %s that JAX cannot use. `jaxtrain devices` says more.", gpu
        )

    with _open_storage(request) as storage:
        checkpoints = storage.folder / "checkpoints"
        with closing(CheckpointStore(checkpoints, config.checkpoint.keep, storage.sync)) as store:
            signal = _train(request, devices, storage, store)
    barrier("done")  # No host may open the run before the main one has written it.
    return Outcome(storage.folder, signal)


def _train(
    request: Request, devices: list[jax.Device], storage: RunStorage, store: CheckpointStore
) -> int | None:
    stopwatch, checkpoint = Stopwatch(request.started), store.newest()
    job = find_job(request, len(devices), storage.folder, checkpoint)
    if job is None:
        return None
    logger.info("%s", "\n".join(job_lines(job)))
    progress = Progress.model_validate(checkpoint.progress if checkpoint else {})
    if checkpoint:
        logger.info("Continuing from step %d.", checkpoint.step)
        stopwatch.add(progress.seconds)
    try:
        rig, state = set_up(job, devices, stopwatch, store, checkpoint)
        logger.info("%s", "\n".join(plan_lines(rig)))
        open_folder(job, storage.folder, is_new=checkpoint is None)
        return Session(request, rig, storage, store, progress).run(state)
    except Exception as error:
        if isinstance(error, JaxtrainError) or not is_out_of_memory(error):
            raise
        plan = job.record.plan
        advice = out_of_memory_advice(plan.layout) if plan else _TOO_BIG_TO_LOAD
        raise JaxtrainError(advice) from error


@contextmanager
def _open_storage(request: Request) -> Iterator[RunStorage]:
    """The main host opens the run. The others learn of a failure, and do not wait for ever."""
    output, mirror = request.config.output, request.config.checkpoint.mirror
    try:
        storage = RunStorage.open(output, mirror, restart=request.restart, is_main=is_main())
    except JaxtrainError as error:
        from_main(str(error))
        raise
    with storage:
        if failure := from_main(None):
            raise JaxtrainError(f"The main host could not open the run: {failure}")
        if host_count() > 1:
            _require_shared(storage.folder)
        yield storage


def _require_shared(folder: Path) -> None:
    token = folder / f".shared-{from_main(secrets.token_hex(8))}"
    if is_main():
        token.touch()
    barrier("token")
    [unseen] = agree([not token.exists()])
    if is_main():
        token.unlink()
    if unseen:
        raise UserError(
            f"output: not every host sees the same {folder}. Put it on a file system that they "
            "share, such as NFS."
        )
