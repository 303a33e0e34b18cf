"""The real train steps compile for TPUs and lower for CUDA, with no accelerator here."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import export

from jaxtrain.cli.main import run
from jaxtrain.hardware.targets import TARGETS, tpu_devices, tpu_environment
from jaxtrain.run.dry_run import target_rig
from jaxtrain.run.job import new_job
from jaxtrain.run.machine import Machine
from jaxtrain.run.record import Plan
from jaxtrain.run.request import Request
from jaxtrain.run.rig import Rig
from jaxtrain.training.stopwatch import Stopwatch
from tests.hardware.children import results, start
from tests.hf.tiny import configured, write_preprocessor
from tests.run.runs import ROOT, settings

needs_libtpu = pytest.mark.skipif(not find_spec("libtpu"), reason="needs the tpu-plan extra")

MODELS = ["mlp", "vgg16", "lstm", "distilbert", "vit", "llama"]
TRANSFORMERS = MODELS[3:]
HEADS_OF_64 = {
    "distilbert": {"dim": 128, "n_heads": 2, "max_position_embeddings": 128},
    "vit": {"hidden_size": 128, "num_attention_heads": 2},
    "llama": {"hidden_size": 128, "head_dim": 64, "max_position_embeddings": 128},
}


def config_of(name, folder):
    """Pretrained models have a config and no weights, which planning must not need."""
    folder = Path(folder)
    texts = "".join(f"{'a ' * (10 + 2 * row)},{row % 2}\n" for row in range(40))
    (folder / "texts.csv").write_text("text,label\n" + texts)
    np.savez(folder / "images.npz", x=np.zeros((40, 16, 16, 3), np.uint8), y=np.arange(40) % 2)
    changes = {"model": {"name": name}, "training.batch_size": 16}
    changes["data.train"] = folder / (
        "images.npz" if name in ("mlp", "vgg16", "vit") else "texts.csv"
    )
    if name in TRANSFORMERS:
        configured(folder / name, name, **HEADS_OF_64[name])
        write_preprocessor(folder / name, name)
        # Splash has no dropout, so with dropout DistilBERT takes the XLA path.
        changes["model"] = {"pretrained": str(folder / name), "dropout": 0.0}
    if name == "llama":
        changes |= {
            "task": "causal_lm",
            "model.lora": {},
            "hardware.sharding": "fsdp",
            "data.inputs": "text",
        }
    return settings(folder / "run", changes)


def compile_for_tpus(folder):
    found = {}
    for target, names in (("v5e-1", MODELS), ("v5e-8", TRANSFORMERS)):
        for name in names:
            rig = target_rig(config_of(name, folder), TARGETS[target], tpu_devices(target))
            text = rig.planner.largest_program(rig.plan)[0].as_text()
            found[f"{name} on {target}"] = {
                "splash": "splash_mha" in text,
                "bfloat16": "bf16[" in text,
                "communicates": "all-reduce" in text or "reduce-scatter" in text,
            }
    return found


@pytest.mark.tpu_compiler
@needs_libtpu
def test_train_steps_compile_for_v5e(tmp_path):
    [found] = results(start(compile_for_tpus, str(tmp_path), **tpu_environment()))
    assert found == {
        f"{name} on {target}": {
            "splash": name in ("distilbert", "llama"),
            "bfloat16": True,
            "communicates": target == "v5e-8",
        }
        for target, names in (("v5e-1", MODELS), ("v5e-8", TRANSFORMERS))
        for name in names
    }


def test_a_target_takes_the_kernel_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxtrain.run.dry_run.Rig", lambda job, machine: machine.compiler.kernel)
    config, devices = config_of("llama", tmp_path), jax.devices()[:1]
    assert target_rig(config, TARGETS["v5e-1"], devices, "splash") == "splash"


@pytest.mark.tpu_compiler
@needs_libtpu
def test_plan_for_a_tpu_adds_the_compilers_time(capsys):
    assert (
        run(["plan", "--config", str(ROOT / "configs" / "digits.yaml"), "--for", "v6e-1", "--json"])
        == 0
    )
    plan = json.loads(capsys.readouterr().out)
    assert (plan["estimated"], plan["devices"]["kind"]) == (False, "TPU v6 lite")
    assert plan["estimated_seconds_per_step"] > 0


@pytest.mark.skipif(find_spec("libtpu") is not None, reason="the TPU compiler is installed")
def test_plan_for_a_tpu_without_its_compiler_says_that_it_estimates(capsys):
    assert run(["plan", "--config", str(ROOT / "configs" / "digits.yaml"), "--for", "v5e-8"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("An estimate")
    assert "8 ways" in out
    assert "pip install libtpu" in err


@pytest.mark.parametrize("name", MODELS)
def test_train_steps_lower_for_cuda_in_float16(tmp_path, name):
    job = new_job(Request(config_of(name, tmp_path)), 1)
    machine = Machine.of(jax.devices()[:1], job.config.hardware, "float16", False, Stopwatch())
    rig = Rig(
        job, machine, Plan(precision="float16", sharding="data", microbatch_size=16, remat=False)
    )
    arguments = rig.programs.state, rig.programs.frozen, rig.planner.batches.largest(16)
    lowered = export.export(jax.jit(rig.programs.step.whole), platforms=["cuda"])(*arguments)
    products = [
        line
        for line in lowered.mlir_module().splitlines()
        if re.search(r"stablehlo\.(dot_general|convolution)", line)
    ]
    narrow = [line for line in products if "xf16>" in line]
    assert narrow
    assert narrow == products or name == "lstm"  # Its recurrence stays in float32.
