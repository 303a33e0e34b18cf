"""Fits a job in its first precision and, each time float16 overflows, goes on in a wider one.

The trainer saves a checkpoint at the step that overflowed, and the next one continues from there.
So the precision changes at the same step, whenever the host notices and wherever a run is killed.
"""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax

from jaxtrain.compiler import Compiler, first_precision
from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware.precision import Float16OverflowError
from jaxtrain.run_dir.formats import Plan
from jaxtrain.run_dir.writer import RunWriter
from jaxtrain.training.job import Job
from jaxtrain.training.trainer import Trainer


def fit(
    job: Job,
    run_dir: RunWriter,
    devices: Sequence[jax.Device],
    plan: Plan | None,
    started: float,
    machine: dict[str, Any],
    **options: Any,
) -> tuple[int | None, float]:
    """Returns the signal that stopped the run, if any, and when its first step had compiled.

    `plan` is a saved one, and `options` are the compiler's.
    """
    hardware, model = job.config.hardware, job.model
    precision = plan.precision if plan else first_precision(hardware, devices, model.reads_a_table)
    options["wide_range"] = bool(plan and plan.wide_range)
    compiler = Compiler.for_devices(devices, hardware, precision, job.attends, **options)
    ready, began_at = 0.0, None
    while True:
        continues = bool(run_dir.checkpoints.newest())
        try:
            with closing(compiler), closing(Trainer(job, compiler, plan, continues)) as trainer:
                ready = ready or time.monotonic()
                return trainer.fit(run_dir, started, machine, began_at), ready
        except Float16OverflowError:
            job, began_at = replace(job, record=trainer.record), trainer.resumed_from or 0
            compiler, plan = compiler.widened(model.has_wide_range), None
        except JaxtrainError:
            # The wider model may not fit, and then no trainer is left to say how the run ended.
            if began_at is not None and (summary := run_dir.summary()).get("status") == "running":
                run_dir.write_summary(summary | {"status": "failed"})
            raise
