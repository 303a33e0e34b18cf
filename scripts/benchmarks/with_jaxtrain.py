"""jaxtrain's entries."""

import json
import shutil
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np
from heat import STRETCHES, Heat, boundaries, jax_peak_bytes, speeds
from observer import Mark, observed
from processes import clock, finish

import jaxtrain
from jaxtrain.cli.main import main

_BATCHES_SORTED = 50
"""Trainer's `group_by_length` sorts this many at a time."""


def train(heat: Heat, precision: str | None = None) -> None:
    """Times the first steps of a run that is planned for its whole length."""
    config, ends = heat["config"], boundaries(heat)
    if precision:
        hardware = config["hardware"] | {"precision": precision}
        config = config | {"hardware": hardware, "output": f"{config['output']}-{precision}"}

    def finish_if_done(marks: list[Mark]) -> None:
        if marks[-1].step < ends[-1]:
            return
        seconds = np.diff([mark.seconds for mark in marks if mark.step in ends])
        examples = heat["stretch"] * config["training"]["batch_size"]
        if each := heat["tokens_per_example"]:
            stretches = ([m.tokens for m in marks if a < m.step <= b] for a, b in pairwise(ends))
            examples = [sum(tokens) / each for tokens in stretches]
        finish(speeds(examples, seconds) | {"peak_bytes": marks[-1].peak_bytes})

    time.monotonic = clock  # The run's own records then leave out the others' turns.
    _train(config, finish_if_done)


def command(heat: Heat) -> dict[str, Any]:
    return {"start_up": _train(heat["config"])[0].moment}


def start(heat: Heat) -> None:
    _train(heat["config"], lambda marks: finish({"start_up": marks[0].moment}))


def overheads(heat: Heat) -> dict[str, float]:
    """As shares of the time spent in training."""
    _train(heat["config"])
    phases = json.loads(Path(heat["config"]["output"], "summary.json").read_text())["seconds"]
    training = phases["train"] + phases["data_wait"]
    return {"logging": _logging_seconds(heat) / training, "wait": phases["data_wait"] / training}


def _logging_seconds(heat: Heat) -> float:
    """Logging costs less than a machine's speed drifts. So the last run's records are reported
    again, at their own pace and with nothing else running, and the CPU time is counted."""
    from jaxtrain.reporting.reporter import Reporter

    config, run = jaxtrain.Config.model_validate(heat["config"]), Path(heat["config"]["output"])
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    steps, epochs = records[-1]["step"], records[-1]["epoch"]
    length = {"total_steps": steps, "steps_per_epoch": round(steps / epochs)}
    start = {"run_id": "replay", "start_step": 0, "kept_records": 0, "devices": jax.devices()}
    with Reporter(run, config, **length, **start) as reporter:
        began, used = time.monotonic(), time.process_time()
        for record in records:
            time.sleep(max(began + record["seconds"] - time.monotonic(), 0))
            reporter.advance(record["step"])
            reporter.record(record)
        return time.process_time() - used


def predict(heat: Heat) -> dict[str, Any]:
    config, moments = heat["config"], []
    embeds = config["task"] == "embedding"
    run = jaxtrain.load(config["model"]["pretrained"] if embeds else config["output"])
    for _ in range(1 + STRETCHES):
        rows = len(run.predict(config["data"]["train"]))
        moments.append(clock())
    return speeds(rows, np.diff(moments)) | {"peak_bytes": jax_peak_bytes()}


def _train(config: dict[str, Any], *on_mark: Callable[[list[Mark]], None]) -> list[Mark]:
    folder = Path(config["output"])
    shutil.rmtree(folder, ignore_errors=True)
    file = folder.with_suffix(".yaml")
    file.write_text(json.dumps(config))
    with observed(folder, clock, *on_mark) as marks:
        try:
            main(["train", "--config", str(file)])
        except SystemExit as ended:
            if ended.code:
                raise
    return marks


def leave_sample(heat: Heat) -> dict[str, float | None]:
    """Writes the encoded examples and their order, and returns what an average one needs."""
    from jaxtrain.config.load import load_config
    from jaxtrain.data.dataset import Ragged
    from jaxtrain.training.flops import flops_per_example
    from jaxtrain.training.job import new_job

    job = new_job(load_config(heat["config"]), jax.device_count())
    dataset, size = job.data.train, job.order.batch_size
    steps = map(job.order.at, range(2 * max(boundaries(heat)[-1], _BATCHES_SORTED)))
    order = np.stack([step for step in steps if len(step) == size])
    arrays = {"order": order[: max(boundaries(heat)[-1], _BATCHES_SORTED)]}
    for name, column in (("inputs", dataset.streams[0]), ("targets", "targets")):
        arrays[name] = values = dataset.column(column)
        if isinstance(values, Ragged):
            arrays[name], arrays[f"{name}_offsets"] = values.values, values.offsets
    np.savez(Path(heat["sample"]), **arrays)
    tokens = job.task.batches(dataset).tokens(0, job.order.steps_per_epoch)
    flops = flops_per_example(job.model, job.task, dataset)
    return {"flops": flops and float(flops), "tokens": tokens and tokens / len(dataset)}
