"""The host's CPU time for one step of a run on a v5e-1. whole_time.py gives it a config as JSON.

Batches are made, uploaded and dispatched as they would be there, to CPU programs that take the real
arguments and do no arithmetic. So this counts JAX's dispatch, and not the TPU runtime's.
"""

import json
import os
import sys
import time
from contextlib import closing
from dataclasses import fields
from typing import Any

import jax

from jaxtrain.compiler import Compiler
from jaxtrain.config.load import load_config
from jaxtrain.training.job import Job, new_job
from jaxtrain.training.state import TrainState
from jaxtrain.training.step import TrainStep
from jaxtrain.training.steppers import Stepper
from jaxtrain.training.trainer import Trainer

WARM_UP, STEPS = 20, 300


class IdleStep(TrainStep):
    def whole(self, state: TrainState, *rest: Any) -> TrainState:
        # An argument that is never read would not be passed at all.
        read = sum(x[(0,) * x.ndim].astype("float32") for x in jax.tree.leaves(rest))
        return state._replace(step=state.step + 1, peak_rate=state.peak_rate + read)

    in_passes = whole


class IdleJob(Job):
    def train_step(self, precision: str, remat: bool) -> TrainStep:
        return IdleStep(**vars(super().train_step(precision, remat)))


def main(settings: dict[str, Any]) -> tuple[int, float]:
    os.environ["JAXTRAIN_REHEARSE"] = "v5e-1"
    config = load_config(settings, {"data.validation": None})
    job = new_job(config, 1)
    if job.calendar.total < WARM_UP + STEPS:
        job = new_job(load_config(config, {"training.steps": WARM_UP + STEPS}), 1)
    job = IdleJob(*(getattr(job, field.name) for field in fields(job)))
    trainer = Trainer(
        job, Compiler.for_devices(jax.devices()[:1], config.hardware, "bfloat16", False)
    )
    state, batches = trainer.start(), trainer.compiled.batches
    with closing(
        Stepper.of(trainer.compiled, trainer.frozen, batches, range(job.calendar.total))
    ) as stepper:
        for step in range(WARM_UP + STEPS):
            if step == WARM_UP:
                began = time.process_time()
            state = stepper.advance(state, step, step + 1, job.calendar.logs).state
        stepper.in_flight.drain()
        seconds = (time.process_time() - began) / STEPS
    return len(jax.tree.leaves((state, trainer.frozen, batches.one_row()))), seconds


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
