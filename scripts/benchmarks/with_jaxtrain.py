"""jaxtrain's entries. Each returns results by contestant name."""

import shutil
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np
from heat import STRETCHES, Heat, boundaries, jax_peak_bytes, speeds, start_up
from observer import Mark, logging_timed, observed, seconds_between, spent
from processes import since_start

import jaxtrain


def train(heat: Heat) -> dict[str, Any]:
    return {"jaxtrain": _result(heat, [_train(heat)]) | _leave_sample(heat)}


def train_and_time_logging(heat: Heat) -> dict[str, Any]:
    """Logging costs less than a machine's speed drifts, so it is counted in CPU time."""
    with logging_timed() as spans:
        runs = [_train(heat) for _ in range(STRETCHES)]
    share = sum(spans) / sum(marks[-1].phases["train"] for marks in runs)
    return {"jaxtrain": _result(heat, runs) | _leave_sample(heat) | {"logging": share}}


def train_head(heat: Heat) -> dict[str, Any]:
    """Times whole runs, since the pass that makes the features is most of one."""
    runs = [_train(heat) for _ in range(STRETCHES)]
    ends = [marks[-1] for marks in runs]
    seconds = [end.phases["train"] + end.phases["data_wait"] for end in ends]
    examples = ends[0].step * heat["config"]["training"]["batch_size"]
    first, sample = runs[0][0], _leave_sample(heat)
    result = speeds(examples, seconds) | {
        "start_up": since_start(first.moment) + spent("compile", first, ends[0]),
        "peak_bytes": ends[0].peak_bytes,
        "data_wait": sum(end.phases["data_wait"] for end in ends) / sum(seconds),
        # The backbone's arithmetic is needed once, not in every epoch.
        "flops_per_example": sample["flops_per_example"] * heat["warm_up"] / ends[0].step,
    }
    return {"jaxtrain": result}


def make_model(heat: Heat) -> dict[str, float]:
    """Saves a run for `predict` to load."""
    jaxtrain.train(heat["config"])
    return _leave_sample(heat, whole=True)


def predict(heat: Heat) -> dict[str, Any]:
    run, moments = jaxtrain.load(heat["config"]["output"]), []
    for _ in range(1 + STRETCHES):
        rows = len(run.predict(heat["config"]["data"]["train"]))
        moments.append(time.monotonic())
    seconds = np.diff(moments)
    batches = rows / heat["config"]["training"]["batch_size"]
    result = speeds(rows, seconds) | {
        "start_up": start_up(moments[0], batches, np.median(seconds) / batches),
        "peak_bytes": jax_peak_bytes(),
    }
    return {"jaxtrain": result}


def _train(heat: Heat) -> list[Mark]:
    shutil.rmtree(heat["config"]["output"], ignore_errors=True)
    with observed(every=heat["warm_up"]) as marks:
        jaxtrain.train(heat["config"])
    return marks


def _result(heat: Heat, runs: list[list[Mark]]) -> dict[str, Any]:
    seconds, tokens, waited = [], [], 0.0
    for marks in runs:
        ends = [mark for mark in marks if mark.step in boundaries(heat)]
        for first, last in pairwise(ends):
            seconds.append(seconds_between(first, last))
            tokens.append(sum(mark.tokens for mark in marks if first.step < mark.step <= last.step))
            waited += spent("data_wait", first, last)
    first, last = runs[0][0], runs[0][-1]
    examples = heat["stretch"] * heat["config"]["training"]["batch_size"]
    begun = start_up(first.moment, first.step, np.median(seconds) / heat["stretch"])
    return speeds(examples, seconds, tokens if any(tokens) else None) | {
        "start_up": begun + spent("compile", first, last),
        "peak_bytes": last.peak_bytes,
        "data_wait": waited / sum(seconds),
    }


def _leave_sample(heat: Heat, *, whole: bool = False) -> dict[str, float]:
    """Writes the examples that were trained on, and returns what an average timed one needs."""
    from jaxtrain.config.load import load_config
    from jaxtrain.data.dataset import Ragged
    from jaxtrain.run.flops import flops_per_example
    from jaxtrain.run.job import new_job
    from jaxtrain.run.machine import Machine
    from jaxtrain.run.request import Request
    from jaxtrain.training.stopwatch import Stopwatch

    job = new_job(Request(load_config(heat["config"])), jax.device_count())
    timed = dataset = job.data.train
    if not whole:
        order = np.stack([job.order.at(step) for step in range(boundaries(heat)[-1])])
        timed, arrays = dataset.select(order[heat["warm_up"] :].ravel()), {"order": order}
        for name in ("inputs", "targets"):
            arrays[name] = column = dataset.column(name)
            if isinstance(column, Ragged):
                arrays[name], arrays["offsets"] = column.values, column.offsets
        np.savez(Path(heat["sample"]), **arrays)

    workload, hardware = job.workload, job.config.hardware
    compiler = Machine.of(jax.devices(), hardware, heat["precision"], False, Stopwatch()).compiler
    task = workload.task(compiler, workload.feeder())
    one_row = workload.batches(dataset, compiler.mesh).one_row()
    needs = {"flops_per_example": float(flops_per_example(workload, task, timed, one_row))}
    if "segments" in one_row:
        needs["tokens_per_example"] = float(timed.lengths().mean())
    return needs
