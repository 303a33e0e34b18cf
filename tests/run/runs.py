"""Small real runs, and ways to stop and compare them."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import jaxtrain
from jaxtrain.config.load import load_config

ROOT = Path(__file__).parents[2]


def settings(output, changes=None, **sections):
    """A tiny MLP on the digits, with dotted `changes`."""
    tree = {
        "output": str(output),
        "model": {"name": "mlp", "hidden": [16]},
        "data": {"train": "sklearn:digits"},
        "logging": {"tensorboard": False},
    }
    return load_config(tree | sections, changes)


@contextmanager
def on_devices(count):
    """JAX reports only its first `count` devices, as a smaller machine would."""
    found = jax.devices

    with mock.patch("jax.devices", lambda *platform: found(*platform)[:count]):
        yield


def train(output, changes=None, *, devices=1, sections=None, **arguments):
    with on_devices(devices):
        return jaxtrain.train(settings(output, changes, **(sections or {})), **arguments)


def interrupt_at(step, split="train"):
    """A callback that presses Stop at a record."""

    def press(record):
        if (record["step"], record["split"]) == (step, split):
            signal.raise_signal(signal.SIGINT)

    return press


def train_until(step, output, changes=None, split="train", **arguments):
    with pytest.raises(KeyboardInterrupt):
        train(output, changes, callbacks=[interrupt_at(step, split)], **arguments)
    assert (summary(output)["status"], summary(output)["steps"]) == ("interrupted", step)


def summary(output):
    return json.loads((Path(output) / "summary.json").read_text())


def records(output, split="train", keys=("step", "loss", "learning_rate")):
    lines = map(json.loads, (Path(output) / "metrics.jsonl").read_text().splitlines())
    return [tuple(line[key] for key in keys) for line in lines if line["split"] == split]


def weights(output):
    [file] = (Path(output) / "model").glob("*.safetensors")
    return load_file(file)


def saved_steps(output):
    return sorted(int(path.name) for path in (Path(output) / "checkpoints").glob("[0-9]*"))


def assert_same_weights(first, second, tolerance=0.0):
    ours, theirs = weights(first), weights(second)
    assert ours.keys() == theirs.keys()
    for path in ours:
        np.testing.assert_allclose(ours[path], theirs[path], atol=tolerance, rtol=0, err_msg=path)


def assert_same_run(first, second):
    assert_same_weights(first, second)
    for split in ("train", "validation"):
        assert records(first, split) == records(second, split)


def blobs(rows, features=4, classes=2, seed=0):
    random = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    return (random.normal(size=(rows, features)) + 2 * labels[:, None]).astype(np.float32), labels


def reviews(rows, seed=0, longest=12):
    """Texts of many lengths whose label is in one word."""
    random = np.random.default_rng(seed)
    labels = [("bad", "good")[row % 2] for row in range(rows)]
    fillers = [random.choice(list("abcdef"), random.integers(0, longest)) for _ in labels]
    return [" ".join([*words, label]) for words, label in zip(fillers, labels, strict=True)], labels


def write_config(folder, config):
    path = Path(folder) / "config.yaml"
    path.write_text(yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True)))
    return path


def command(*arguments, devices=1, module="jaxtrain", cwd=None, env=None):
    """A real process."""
    variables = {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)} | (env or {})
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        env=os.environ | variables,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err
