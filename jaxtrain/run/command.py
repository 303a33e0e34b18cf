"""Trains a request: opens its storage, finds where the run stands, and runs a session."""

import logging
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from jaxtrain.checkpoints.storage import RunStorage
from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware.devices import describe, start_backend, unused_gpu
from jaxtrain.hardware.distributed import barrier, is_main
from jaxtrain.hardware.host_memory import reusing_memory
from jaxtrain.hardware.planner import is_out_of_memory, out_of_memory_advice
from jaxtrain.run.overview import job_lines, plan_lines
from jaxtrain.run.request import Request
from jaxtrain.run.session import Session
from jaxtrain.run.start import find_job, open_folder, set_up
from jaxtrain.training.progress import Progress
from jaxtrain.training.stopwatch import Stopwatch

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    folder: Path
    signal: int | None


@reusing_memory()
def train_request(request: Request) -> Outcome:
    config, stopwatch = request.config, Stopwatch(request.started)
    devices = start_backend(config.hardware)
    if not is_main():
        logging.getLogger("jaxtrain").setLevel(logging.WARNING)
    logger.info("%s", describe(devices))
    if config.hardware.platform == "auto" and (gpu := unused_gpu()):
        logger.warning(
            "This machine has a %s that JAX cannot use. `jaxtrain devices` says more.", gpu
        )

    mirror = config.checkpoint.mirror
    with RunStorage.open(
        config.output, mirror, restart=request.restart, is_main=is_main()
    ) as storage:
        barrier("storage")
        folder = storage.folder
        with closing(
            CheckpointStore(folder / "checkpoints", config.checkpoint.keep, storage.sync)
        ) as store:
            checkpoint = store.newest()
            job = find_job(request, len(devices), folder, checkpoint)
            if job is None:
                return Outcome(folder, None)
            logger.info("%s", "\n".join(job_lines(job)))
            progress = Progress.model_validate(checkpoint.progress if checkpoint else {})
            if checkpoint:
                logger.info("Continuing from step %d.", checkpoint.step)
                stopwatch.add(progress.seconds)
            try:
                rig, state = set_up(job, devices, stopwatch, store, checkpoint)
                logger.info("%s", "\n".join(plan_lines(rig)))
                open_folder(job, folder, is_new=checkpoint is None)
                return Outcome(folder, Session(request, rig, storage, store, progress).run(state))
            except Exception as error:
                if isinstance(error, JaxtrainError) or not is_out_of_memory(error):
                    raise
                plan = job.record.plan
                raise JaxtrainError(
                    out_of_memory_advice(plan.layout) if plan else _TOO_BIG_TO_LOAD
                ) from error


_TOO_BIG_TO_LOAD = (
    "The device ran out of memory while the weights were loading. Free what else holds its memory, "
    "such as an earlier model in this notebook, or lower hardware.memory_limit."
)
