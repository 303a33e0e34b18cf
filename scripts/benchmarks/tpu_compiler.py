"""What the TPU compiler says of real train steps. It needs libtpu, and no TPU or weights.

    python scripts/benchmarks/tpu_compiler.py fits
    python scripts/benchmarks/tpu_compiler.py arithmetic --data FOLDER

`fits` gives the memory of two large Llamas. `arithmetic` compares the operations that steps execute
with those that their real tokens need, by the formula in jaxtrain/run/flops.py.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from inputs import DECODER, GSM8K, IMDB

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
ARITHMETIC = {
    "distilbert": ("imdb_distilbert", IMDB),
    "smollm2": ("smollm2_lora", GSM8K),
    "llama-1b": ("smollm2_lora", GSM8K),  # Llama 3.2 1B's shapes, on SmolLM2's tokens.
}
SAMPLED_STEPS = 200


def fits(folder: Path, cases: list[str]) -> None:
    from jaxtrain.config.load import load_config
    from jaxtrain.run.dry_run import target_rig
    from jaxtrain.run.overview import facts, plan_lines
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
        rig = target_rig(
            load_config(settings, changes), TARGETS[target], tpu_devices(target), kernel
        )
        print(f"{case} on {target}, {facts(rig)['parameters']}: {plan_lines(rig)[0]}", flush=True)


@cache
def flops_on_each_device(compiled: Any) -> float:
    from jaxtrain.hardware.kernels import kernel_flops

    return compiled.cost_analysis()["flops"] + kernel_flops(compiled)


def executed(rig: Any, batch: dict[str, Any]) -> float:
    """One pass's operations over all devices, the optimiser's included."""
    from jaxtrain.tasks.chunked_loss import chunk_size

    compiler = rig.machine.compiler
    compiled, devices = rig.programs.whole(compiler.as_batch(batch)), compiler.mesh.size
    total = devices * flops_on_each_device(compiled)
    if rig.job.config.task.endswith("_lm"):  # The compiler counts the loss's loop once.
        groups = batch["weights"].reshape(devices, -1)
        size = chunk_size(groups.shape[1])
        more_chunks = -(-int((groups > 0).sum(axis=1).max()) // size) - 1
        matrix = rig.job.workload.model.params["backbone/stem/tokens/embedding"]
        total += more_chunks * devices * size * 4 * matrix.size  # Two products, as it is frozen.
    return total


def llama_1b(folder: Path) -> str:
    from jaxtrain.hf.pretrained import Pretrained
    from jaxtrain.hf.saving import write_preprocessor

    write_preprocessor(Pretrained.open(DECODER), folder)
    (folder / "config.json").write_text(json.dumps(LLAMA_3 | SIZES["1B"]))
    return str(folder)


def arithmetic(folder: Path, data: Path, targets: list[str], jobs: list[str]) -> None:
    import numpy as np

    from jaxtrain.config.load import load_config
    from jaxtrain.run.dry_run import target_rig
    from jaxtrain.run.flops import flops_per_example

    for target in targets:
        for job in jobs:
            name, source = ARITHMETIC[job]
            changes = {
                "data": {"train": data / source, "max_length": 512, "limit": 3000},
                "hardware.remat": False,
            }
            if job == "llama-1b":
                changes["model.pretrained"] = llama_1b(folder)
            config = load_config(ROOT / "configs" / f"{name}.yaml", changes)
            rig = target_rig(config, TARGETS[target], tpu_devices(target))
            batches, steps = rig.planner.batches, range(min(SAMPLED_STEPS, rig.job.calendar.epoch))
            passes = [
                p for step in steps for p in batches.step(step, rig.plan.microbatch_size).passes
            ]
            seen = batches.dataset.select(
                np.concatenate([batches.order.at(step) for step in steps])
            )
            needed = len(seen) * flops_per_example(rig.job.workload, rig.task, seen, passes[0])
            ratio = sum(executed(rig, batch) for batch in passes) / needed
            shapes = dict(Counter(batch["inputs"].shape for batch in passes))
            places = sum(batch["inputs"].size for batch in passes) / seen.lengths().sum()
            print(
                f"{job} on {target}: {ratio:.3f} times what is needed, with {places:.3f} places "
                f"for each real token; shapes {shapes}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["fits", "arithmetic"])
    parser.add_argument("--cases", nargs="+", choices=list(FITS), default=list(FITS))
    parser.add_argument("--data", type=Path, help="holds imdb/ and gsm8k/")
    parser.add_argument("--targets", nargs="+", default=["v5e-1", "v5e-8"])
    parser.add_argument("--jobs", nargs="+", choices=list(ARITHMETIC), default=list(ARITHMETIC))
    options = parser.parse_args()
    if not tpu_environment().items() <= os.environ.items():  # JAX reads some when it is imported.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | tpu_environment())
    if options.part == "arithmetic" and not options.data:
        parser.error("arithmetic needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        if options.part == "arithmetic":
            arithmetic(Path(scratch), options.data, options.targets, options.jobs)
        else:
            fits(Path(scratch), options.cases)
