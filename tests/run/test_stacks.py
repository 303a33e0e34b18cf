"""What a first run needs on each of Colab's and Kaggle's stacks, with its real packages."""

import json
import subprocess
import sys
from importlib.metadata import distributions

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxtrain
from tests.data.sources.test_libraries import BUILDERS, needs_tensorflow
from tests.hf import tiny
from tests.reporting.test_system import device, sample
from tests.run.runs import ROOT, command, finish, reviews, summary, train

pytestmark = [pytest.mark.stack, pytest.mark.slow]


def test_the_digits_train_with_every_output(tmp_path):
    _, said = finish(command("train", "--config", ROOT / "configs/digits.yaml", cwd=tmp_path))
    (run,) = tmp_path.glob("runs/*")
    assert summary(run)["validation"]["accuracy"] > 0.95
    assert summary(run)["system"]["ram_bytes"] > 0
    assert "<svg" in (run / "report.html").read_text()
    assert list(run.glob("tensorboard/events.*"))
    assert "Warning: " not in said


def write_distilbert(folder):
    """Random weights under transformers' names, without PyTorch."""
    tiny.configured(folder, "distilbert", n_layers=1)
    tiny.write_preprocessor(folder, "distilbert")
    block, random = "transformer.layer.0", np.random.default_rng(0)
    linear = {f"{block}.attention.{name}_lin": (16, 16) for name in ("q", "k", "v", "out")}
    linear |= {f"{block}.ffn.lin1": (24, 16), f"{block}.ffn.lin2": (16, 24)}
    tensors = {
        "embeddings.word_embeddings.weight": random.normal(size=(tiny.VOCABULARY, 16)),
        "embeddings.position_embeddings.weight": random.normal(0, 0.02, (tiny.POSITIONS, 16)),
    }
    for name, shape in linear.items():
        tensors[f"{name}.weight"] = random.normal(0, 0.2, shape)
        tensors[f"{name}.bias"] = np.zeros(shape[0])
    for name in ("embeddings.LayerNorm", f"{block}.sa_layer_norm", f"{block}.output_layer_norm"):
        tensors |= {f"{name}.weight": np.ones(16), f"{name}.bias": np.zeros(16)}
    stored = {f"distilbert.{name}": array.astype(np.float32) for name, array in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    return str(folder)


def test_a_tiny_transformer_is_fine_tuned(tmp_path):
    settings = {
        "model": {"pretrained": write_distilbert(tmp_path / "base")},
        "training.batch_size": 16,
        "training.steps": 60,
        "optimizer.learning_rate": 0.01,
    }
    train(tmp_path / "run", settings, train=reviews(64, longest=4))
    texts, labels = reviews(8, seed=1, longest=4)
    assert list(jaxtrain.load(tmp_path / "run").predict(texts)) == labels


# A notebook may have tried TFDS itself, which on Colab's GPU runtime leaves an empty module.
TRAIN_ON_TFDS = """
import json, os, sys
import jaxtrain, tensorflow_datasets

sources = {split: f"tfds:{sys.argv[1]}@{split}" for split in ("train", "test")}
settings = {"output": "run", "model": {"name": "mlp"}, "training": {"epochs": 20}, "data": sources}
print(json.dumps(jaxtrain.train(settings).summary))
assert "tensorflow" not in sys.modules
assert not any("PROTOBUF_VERSION_CHECK" in name for name in os.environ)
"""


@needs_tensorflow
def test_a_tfds_set_is_prepared_and_trained_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    arguments = [sys.executable, "-c", TRAIN_ON_TFDS, BUILDERS / "shapes.py"]
    result = json.loads(subprocess.check_output(arguments, cwd=tmp_path))
    assert result["labels"] == ["across", "down"]
    assert result["test"]["accuracy"] > 0.9


def test_the_monitor_starts_with_the_installed_nvml(monkeypatch, caplog):
    first, _ = sample([device("gpu", bytes_in_use=5)], monkeypatch)
    assert first["accelerator_bytes"] == 5 and first["ram_bytes"] > 0
    assert not caplog.messages


@pytest.mark.skipif(
    [found.version for found in distributions(name="libtpu")] != ["0.0.17"]
    or sys.version_info < (3, 12),
    reason="needs Kaggle's libtpu and Python",
)
def test_the_monitor_survives_kaggles_libtpu(monkeypatch, caplog):
    first, _ = sample([device("tpu", bytes_in_use=5)], monkeypatch)
    assert first["accelerator_bytes"] == 5 and "accelerator_utilisation" not in first
    (line,) = caplog.messages
    assert "libtpu.sdk failed: it crashed" in line
