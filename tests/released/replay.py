"""What a user does with the case in the working folder. The release and today's code both run this.

It uses only the public interface, so that moving a module never calls for a change here.
"""

import json
import tarfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from safetensors.numpy import load_file

import jaxtrain
from jaxtrain.cli.main import run as command
from tests.released import own

SAVED = Path(__file__).parent / "saved"
TIMINGS = {"seconds", "examples_per_second", "tokens_per_second"}
OF_THE_MACHINE = {"devices", "plan", "system", "format_version"}


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def unpack(name, folder):
    with tarfile.open(SAVED / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@contextmanager
def on_devices(count):
    """JAX reports only its first `count` devices. The packing, and so dropout, depends on them."""
    found = jax.devices
    with mock.patch("jax.devices", lambda *platform: found(*platform)[:count]):
        yield


def is_custom(case):
    return case["config"].get("task") == "custom"


def own_arrays():
    with np.load("arrays.npz") as arrays:
        return arrays["x"], arrays["y"]


def train(case, **arguments):
    if is_custom(case):
        arguments |= {"model": own.Net, "loss": own.focal_loss, "train": own_arrays()}
    with on_devices(case["devices"]):
        return jaxtrain.train(case["config"], **arguments)


def saved_folder(case):
    return case["config"].get("checkpoint", {}).get("mirror", "run")


def answers(case):
    """All that the saved model says."""
    folder = saved_folder(case)
    with on_devices(case["devices"]):
        if is_custom(case):
            run, (x, y) = jaxtrain.load(folder, model=own.Net, loss=own.focal_loss), own_arrays()
            found = {"evaluate": run.evaluate((x, y)), "predict": run.predict(x)}
        else:
            run = jaxtrain.load(folder)
            found = {"evaluate": run.evaluate()}
        found["history"] = without(TIMINGS, run.history)
        for source in case.get("new", []):
            found[f"predict {source}"] = run.predict(source)
            assert command(["predict", folder, source, "--out", "predicted.jsonl"]) == 0
            found[f"predict command {source}"] = read_lines("predicted.jsonl")
            Path("predicted.jsonl").unlink()
        if "prompt" in case:
            found["generate"] = run.generate(case["prompt"], max_new_tokens=12)
    return json.loads(json.dumps(found, default=lambda array: array.tolist()))


def outcome(folder="run"):
    """What a run wrote, less what depends on the machine, the clock or its random id."""
    summary = without(TIMINGS | OF_THE_MACHINE | {"run_id"}, read(Path(folder, "summary.json")))
    summary["train"] = without(TIMINGS, summary["train"])
    records = [without(TIMINGS, line) for line in read_lines(Path(folder, "metrics.jsonl"))]
    return {"summary": summary, "records": records}


def weights(folder="run"):
    [file] = Path(folder, "model").glob("*.safetensors")
    return load_file(file)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def without(keys, tree):
    return {key: value for key, value in tree.items() if key not in keys}
