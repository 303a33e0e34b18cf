"""A stand-in for training, which writes a run folder whose every file tells its step."""

import json
import time
from contextlib import ExitStack, closing

import jax
import numpy as np

from jaxtrain.atomic import replacing_folder, write_text
from jaxtrain.checkpoints.storage import RunStorage
from jaxtrain.checkpoints.store import CheckpointStore

SIZE = 4096


def open_run(output, mirror=None, restart=False, **options):
    with ExitStack() as on_failure:
        storage = RunStorage(str(output), mirror and str(mirror), restart=restart, **options)
        on_failure.enter_context(storage).begin()
        on_failure.pop_all()
    return storage


def weights(step, size=SIZE):
    return np.random.default_rng(step).random(size, np.float32)


def save(store, step, best=None, size=SIZE):
    store.save(step, {"params": {"a/w": jax.device_put(weights(step, size))}}, {"at": step}, best)
    store.wait()


def train(storage, steps, *, best=None, keep=2, run_id="one", sync=False):
    folder = storage.folder
    write_text(folder / "run.json", json.dumps({"id": run_id}))
    write_text(folder / "config.yaml", "seed: 0\n")
    with closing(CheckpointStore(folder / "checkpoints", keep)) as store:
        for step in steps:
            write_text(folder / "metrics.jsonl", "".join(f"{s}\n" for s in range(step + 1)))
            save(store, step, best)
            with replacing_folder(folder / "model") as model:
                (model / "model.safetensors").write_bytes(weights(step).tobytes())
                (model / "step.txt").write_text(str(step))
            write_text(folder / "summary.json", json.dumps({"steps": step}))
            if sync:
                storage.sync()


def restored_step(folder):
    """The step that a run would continue from, having checked its arrays and metrics."""
    with closing(CheckpointStore(folder / "checkpoints", 2)) as store:
        step = store.newest().step
        sharding = jax.device_put(0).sharding
        like = {"params": {"a/w": jax.ShapeDtypeStruct((SIZE,), np.float32, sharding=sharding)}}
        np.testing.assert_array_equal(store.restore(step, like)["params"]["a/w"], weights(step))
    assert str(step) in (folder / "metrics.jsonl").read_text().split()
    return step


def model_step(folder):
    """The step of `model/`, having checked that its files agree."""
    step = int((folder / "model" / "step.txt").read_text())
    assert (folder / "model" / "model.safetensors").read_bytes() == weights(step).tobytes()
    return step


def steps_in(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir())


def tree(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
