"""How 8B and 14B models with LoRA fit a free chip, by its compiler. No chip or weights are needed.

The v5e needs the tpu-plan extra, and the T4 the gpu-plan extra.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from processes import ROOT
from tables import markdown

from jaxtrain.config.load import load_config
from jaxtrain.training.dry_run import plan_for

LENGTH, BATCH = 2048, 8
_SHARED = {"num_key_value_heads": 8, "max_position_embeddings": 8192, "head_dim": 128}
SHAPES = {
    "Llama 3.1 8B": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    "Qwen3 14B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 40,
        "num_attention_heads": 40,
    },
}
CASES = [
    ("Llama 3.1 8B", "int4", "t4"),
    ("Llama 3.1 8B", "int4", "v5e-1"),
    ("Llama 3.1 8B", "int8", "v5e-1"),
    ("Qwen3 14B", "int4", "v5e-1"),
]


def row(folder: Path, model: str, scheme: str, target: str) -> list[str]:
    (folder / "config.json").write_text(json.dumps(_SHARED | SHAPES[model]))
    config = {
        "task": "causal_lm",
        "output": "unused",
        "model": {"pretrained": str(folder), "lora": {"rank": 16}, "quantize": scheme},
        "data": {"train": str(folder / "text.txt"), "max_length": LENGTH},
        "training": {"batch_size": BATCH},
        "hardware": {"microbatch_size": 1, "remat": True},
    }
    plan = plan_for(load_config(config), target)
    if plan["estimated"]:
        sys.exit(f"The compiler for {target} is not installed, or failed.")
    seconds = plan.get("estimated_seconds_per_step")
    speed = f"{LENGTH * BATCH / seconds:,.0f}" if seconds else ""
    return [model, scheme, target, f"{plan['plan']['peak_bytes'] / 1e9:.1f}", speed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    targets = sorted({target for _, _, target in CASES})
    parser.add_argument("--targets", nargs="+", choices=targets, default=targets)
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    from tests.hf.tiny import write_preprocessor

    with TemporaryDirectory(prefix="jaxtrain-benchmark-") as scratch:
        folder = Path(scratch)
        (folder / "text.txt").write_text("a few words " * 20_000)
        write_preprocessor(folder, "llama")  # Memory does not depend on which tokens these are.
        rows = [row(folder, *case) for case in CASES if case[2] in options.targets]
    print(markdown([["Shapes", "Weights", "Chip", "Memory, GB", "Estimated tokens/s"], *rows]))


if __name__ == "__main__":
    main()
