"""Every program of the tasks with a decoder, of embedding and of the newer encoders compiles for a
TPU and a T4."""

import pytest

from jaxtrain.hardware import targets
from tests.hardware.children import results, start
from tests.run.narrow import config_of
from tests.run.test_accelerator_programs import (
    QUICK,
    compiled_texts,
    input_types,
    needs_cuda,
    needs_libtpu,
    planned,
    products_in,
)


def compile_others(folder, target):
    """The types in the train steps of the newer encoders, and of every change to an image."""
    changes = ["flip", "resized_crop", "rotate", "color", "erase", "mixup", "cutmix"]
    tuned = {"data.augment": changes, "training.ema": 0.99, "optimizer.layer_decay": 0.8}
    found = {}
    for kind, more in (("modernbert", {}), ("deberta-v2", {}), ("vit", tuned)):
        [text] = compiled_texts(config_of(kind, folder, QUICK | more), target)
        found[kind] = types_in(text, target)
    return found


def types_in(text, target):
    square = [p for p in products_in(text) if any("[128,128]" in each for each in p[1:])]
    return sorted(input_types(square)) if target == "t4" else ["bf16"] * ("bf16[" in text)


def compile_all(folder, target):
    """For each task and program, the types that the products with its weights take."""
    found = {}
    for kind in ("embedding", "t5", "whisper"):
        config = config_of(kind, folder, QUICK | {"data.validation": 0.25})
        _, step, evaluator = planned(config, target)
        for program in [step.largest()[0], *evaluator.programs(), *evaluator.answers.programs()]:
            types = types_in(program.compiled.as_text(), target)
            found[f"{config.task}: {program.name.partition(',')[0].split()[0]}"] = types
    return found | compile_others(folder, target)


PROGRAMS = [
    *(f"embedding: {name}" for name in ("train", "score")),
    *(f"seq2seq: {name}" for name in ("train", "score", "generate")),
    *(f"speech_recognition: {name}" for name in ("train", "score", "generate")),
    *("modernbert", "deberta-v2", "vit"),
]


@pytest.mark.tpu_compiler
@needs_libtpu
def test_they_compile_for_a_v5e(tmp_path):
    [found] = results(start(compile_all, str(tmp_path), "v5e-1", **targets.tpu_environment()))
    assert found == {name: ["bf16"] for name in PROGRAMS}


@pytest.mark.gpu_compiler
@needs_cuda
def test_they_compile_for_a_t4(tmp_path):
    variables = targets.gpu_environment()
    variables["XLA_FLAGS"] += " --xla_gpu_disable_gpuasm_optimizations=true"  # Nothing is run.
    [found] = results(start(compile_all, str(tmp_path), "t4", **variables))
    assert found == {name: ["f16"] for name in PROGRAMS}
