"""What quantising costs: SmolLM2-360M's held-out loss on GSM8K, before and after some LoRA steps.

The yardstick is bitsandbytes' NF4 in blocks of 64, which the `benchmark` extra installs.
"""

import argparse
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import DATA_HELP, GSM8K
from tables import markdown

import jaxtrain

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HELD_OUT = "gsm8k/test_chat.jsonl"


def write_nf4(folder: Path) -> str:
    """The model with each block matrix rounded as bitsandbytes would hold it."""
    import torch
    import transformers
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weight.data = dequantize_4bit(
                *quantize_4bit(weight.data, blocksize=64, quant_type="nf4")
            )
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help=DATA_HELP)
    parser.add_argument("--problems", type=int, default=64, help="held out")
    parser.add_argument("--steps", type=int, default=16, help="of four problems each")
    options = parser.parse_args()
    with TemporaryDirectory(prefix="jaxtrain-benchmark-") as scratch:
        folder = Path(scratch)
        with (options.data / HELD_OUT).open("rb") as file:
            (folder / "held.jsonl").write_bytes(b"".join(islice(file, options.problems)))

        def loss(model: dict[str, str], steps: int, rate: float) -> str:
            config = {
                "task": "causal_lm",
                "output": folder / "run",
                "model": {"pretrained": MODEL, "lora": {"rank": 16}} | model,
                "data": {"train": options.data / GSM8K, "test": folder / "held.jsonl", "limit": 64},
                "optimizer": {"learning_rate": rate},
                "training": {"steps": steps, "batch_size": 4 if steps > 1 else 1},
            }
            return f"{jaxtrain.train(config, restart=True).summary['test']['loss']:.4f}"

        models = {"16 bits": {}, "int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}}
        models["NF4"] = {"pretrained": write_nf4(folder / "nf4")}
        # A step at this rate leaves the model as it was.
        rows = [[name, loss(model, 1, 1e-30)] for name, model in models.items()]
        for row in rows:
            row.append("" if row[0] == "NF4" else loss(models[row[0]], options.steps, 5e-4))
    print(markdown([["Weights", "Untrained", f"After {options.steps} steps"], *rows]))


if __name__ == "__main__":
    main()
