"""The memory of two large Llamas, by the TPU compiler. It needs libtpu, and no TPU or weights.

python scripts/benchmarks/tpu_compiler.py
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from jaxtrain.hardware.targets import TARGETS, tpu_devices, tpu_environment  # noqa: E402

LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "intermediate_size": 8192,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SIZES = {
    "1B": {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32},
    "3B": {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24},
}
FITS = {
    "1b-xla": ("1B", "v5e-1", "xla", {"model.lora": {}, "hardware.microbatch_size": 1}),
    "3b-splash": ("3B", "v5e-8", "splash", {"hardware": {"sharding": "fsdp", "remat": True}}),
    "1b-splash": ("1B", "v5e-1", "splash", {"model.lora": {}, "hardware.microbatch_size": 1}),
    "3b-xla": ("3B", "v5e-8", "xla", {"hardware": {"sharding": "fsdp", "remat": True}}),
}


def fits(folder: Path, cases: list[str]) -> None:
    from jaxtrain.compiler import Compiler
    from jaxtrain.config.load import load_config
    from jaxtrain.training.job import new_job
    from jaxtrain.training.planner import Planner
    from jaxtrain.training.summary import facts, plan_lines
    from tests.hf.tiny import write_preprocessor

    (folder / "text.txt").write_text("a few words " * 20_000)
    write_preprocessor(folder, "llama")  # Memory does not depend on which tokens these are.
    for case in cases:
        size, target, kernel, changes = FITS[case]
        (folder / "config.json").write_text(json.dumps(LLAMA_3 | SIZES[size]))
        settings = {
            "task": "causal_lm",
            "output": "unused",
            "model": {"pretrained": str(folder)},
            "data": {"train": str(folder / "text.txt"), "max_length": 2048},
            "training": {"batch_size": 8},
        }
        chips = TARGETS[target]
        job, devices = new_job(load_config(settings, changes), chips.count), tpu_devices(target)
        compiler = Compiler.for_target(chips, devices, job.config.hardware, "bfloat16", kernel)
        step = Planner(job, compiler).choose().step
        print(f"{case} on {target}, {facts(job, step)['parameters']}: {plan_lines(job, step)[0]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(FITS), default=list(FITS))
    options = parser.parse_args()
    if not tpu_environment().items() <= os.environ.items():  # JAX reads some when it is imported.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | tpu_environment())
    with tempfile.TemporaryDirectory() as scratch:
        fits(Path(scratch), options.cases)
