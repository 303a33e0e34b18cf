"""The host neither uploads by accident, nor reads at each step, nor compiles for each length."""

import logging
import sys

import jax
import numpy as np
import pytest

from jaxtrain.compiler import Compiler
from jaxtrain.inference.forward import Forward
from jaxtrain.inference.predictor import Predictor
from tests.run.runs import blobs, train

PATHS = {
    "many steps a dispatch": {},
    "one step a dispatch": {"model": {"name": "cnn", "channels": [2], "hidden": []}},
    "accumulation": {"hardware.microbatch_size": 16},
}


@pytest.fixture
def no_implicit_uploads():
    jax.config.update("jax_transfer_guard_host_to_device", "disallow")  # On every thread.
    yield
    jax.config.update("jax_transfer_guard_host_to_device", "allow")


def host_reads(action):
    """How many times the main thread brings an array's value to the host."""
    count = 0

    def watch(frame, event, argument):
        nonlocal count
        in_jax = frame.f_code.co_filename.endswith("jax/_src/array.py")
        count += event == "call" and in_jax and frame.f_code.co_name in ("_value", "__array__")

    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [pytest.param(name, marks=[pytest.mark.core] * (name == "accumulation")) for name in PATHS],
)
def test_more_steps_need_no_more_host_reads_and_no_implicit_upload(
    tmp_path, no_implicit_uploads, path
):
    def reads(steps):
        changes = PATHS[path] | {"training.steps": steps, "logging.every": 100}
        return host_reads(lambda: train(tmp_path / str(steps), changes, devices=2))

    assert 0 < reads(5) == reads(50)


def test_a_thousand_batches_hold_no_more_outputs_on_the_device_than_the_first(tmp_path):
    run = train(tmp_path, {"training.steps": 1}, train=blobs(9, classes=3))
    predictor = Predictor.saved_in(run.folder / "model")
    dataset = predictor.encoder.encode(
        predictor.open(blobs(8000, classes=3), "data"), targets=True
    )[0]
    batches, weights = predictor.task.batches(dataset, predictor.compiler), predictor.weights()
    forward = Forward(predictor.task.outputs, predictor.model, weights, predictor.compiler)
    forward.rows = lambda _: 8
    live = [
        sum(array.shape == (8, 3) for array in jax.live_arrays()) if index % 100 == 0 else 0
        for index, _ in enumerate(forward(weights, batches))
    ]
    assert len(live) == 1000
    assert 0 < live[900] == max(live) == live[0]


@pytest.mark.slow
def test_texts_of_3_to_500_tokens_compile_at_most_four_train_shapes(tmp_path, monkeypatch):
    compiled, compile = [], Compiler.compile

    def counting(self, function, *arguments, **options):
        compiled.append(function.__name__)
        return compile(self, function, *arguments, **options)

    monkeypatch.setattr(Compiler, "compile", counting)
    monkeypatch.setattr("jaxtrain.training.costs._CPU_COMPILING_SECONDS", 0)  # Every shape pays.
    lengths = np.random.default_rng(0).integers(3, 501, 600)
    data = ["word " * length for length in lengths], np.arange(600) % 2
    model = {"name": "lstm", "embedding": 2, "hidden": [2]}
    train(
        tmp_path,
        {"model": model, "training.batch_size": 8, "training.epochs": 1},
        train=data,
        validation=0.1,
    )
    assert 2 <= compiled.count("whole") + compiled.count("accumulate") <= 4
    assert compiled.count("forward") == 1


@pytest.mark.slow
def test_a_warm_start_compiles_nothing(tmp_path, caplog):
    changes = {"model.hidden": [7], "data.validation": 0.2, "training.epochs": 1}
    with caplog.at_level(logging.DEBUG, "jax._src.compiler"):
        train(tmp_path / "cold", changes)
        assert "CACHE MISS" in caplog.text
        caplog.clear()
        jax.clear_caches()
        train(tmp_path / "warm", changes | {"optimizer.learning_rate": 0.01})
    assert "cache hit" in caplog.text
    assert "CACHE MISS" not in caplog.text
