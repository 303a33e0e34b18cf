"""Made-up records and run folders for the reporting tests."""

import base64
import io
import json
import math
import random

import yaml
from PIL import Image

from jaxtrain.config.schema import Config


def config(output, **logging):
    return Config(
        output=str(output), model={"name": "mlp"}, data={"train": "sklearn:digits"}, logging=logging
    )


def open_reporter(folder, start_step=0, kept_records=0, total_steps=20, **logging):
    import jax

    from jaxtrain.reporting.reporter import Reporter

    return Reporter(
        folder,
        config(folder, **logging),
        run_id="run" + "".join(filter(str.isalnum, folder.parent.name)),
        total_steps=total_steps,
        steps_per_epoch=10,
        start_step=start_step,
        kept_records=kept_records,
        devices=jax.devices(),
    )


def train(step, loss, per_epoch=10, **more):
    record = {"step": step, "epoch": step / per_epoch, "split": "train", "loss": loss}
    return record | {"learning_rate": 0.001, "weight": 4, "seconds": step / 2} | more


def validation(step, loss, per_epoch=10, **more):
    record = {"step": step, "epoch": step / per_epoch, "split": "validation", "loss": loss}
    return record | {"examples": 100, "learning_rate": 0.001} | more


def feed(reporter, first, last, loss):
    """Trains from `first` to `last`, and evaluates at every fifth step."""
    for step in range(first, last + 1):
        reporter.advance(step)
        reporter.record(train(step, loss))
        if step % 5 == 0:
            reporter.record(validation(step, loss, accuracy=0.5, confusion_matrix=[[1, 2], [3, 4]]))


def png(seed=0):
    file = io.BytesIO()
    Image.frombytes("L", (8, 8), random.Random(seed).randbytes(64)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def class_figures(labels):
    rng, size = random.Random(0), len(labels)
    matrix = [
        [rng.randint(70, 99) if i == j else rng.choice([0, 0, 0, 1, 2, 9]) for j in range(size)]
        for i in range(size)
    ]
    figures = {"precision": 0.91, "recall": 0.87, "f1": 0.89, "examples": 100}
    return {"confusion_matrix": matrix, "per_class": dict.fromkeys(labels, figures)}


def write_run(folder, labels=("neg", "pos"), batch_size=32, steps=240, mistakes=(), **changes):
    """A finished run of eight epochs. `changes` replace keys of its summary."""
    rng, per_epoch, records = random.Random(batch_size), steps // 8, []
    for step in range(1, steps + 1):
        done = step / steps
        loss = 0.15 + math.exp(-done * 200 / batch_size) + rng.gauss(0, 0.015)
        more = {"accuracy": 1 - loss / 2, "learning_rate": 1e-3 * (1 - done)}
        records.append(train(step, loss, per_epoch, **more))
        if step % per_epoch == 0:
            more = {"accuracy": 0.96 - loss / 2, "macro_f1": 0.95 - loss / 2}
            records.append(validation(step, loss + done**2 / 4, per_epoch, **more))
    scores = {"examples": 1000, "loss": 0.3123, "accuracy": 0.8912, "macro_f1": 0.8871}
    seconds = {"compile": 9, "train": 3840 / batch_size, "evaluate": 11, "checkpoint": 2}
    summary = {
        "status": "finished",
        "steps": steps,
        "best_step": steps // 2,
        "monitor": "loss",
        "parameters": {"total": 235146, "trainable": 235146},
        "labels": list(labels),
        "train": {"examples": 48000, "loss": 0.15},
        "validation": scores | class_figures(labels),
        "test": scores | {"accuracy": 0.8834},
        "devices": {"platform": "gpu", "kind": "Tesla T4", "count": 1, "memory_limit": 14e9},
        "plan": {"precision": "float16", "sharding": "data", "peak_bytes": batch_size * 1e8},
        "system": {"ram_bytes": 1.9e9, "cpu_utilisation": 0.6, "accelerator_utilisation": 0.8},
        "examples_per_second": batch_size * 100.0,
        "seconds": seconds | {"data_wait": 1.5, "total": sum(seconds.values()) + 8},
    }
    settings = config(folder).model_dump(mode="json")
    settings["training"]["batch_size"] = batch_size
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    (folder / "summary.json").write_text(json.dumps(summary | changes))
    (folder / "mistakes.json").write_text(json.dumps(list(mistakes)))
    (folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return folder
