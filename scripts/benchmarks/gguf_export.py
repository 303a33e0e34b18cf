"""How faithfully llama.cpp runs a tuned SmolLM2, and the memory that exporting an 8B model takes.

`answers` needs llama-server on the PATH. `memory` needs 33 GB of disk for all 32 layers.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from inputs import DECODER
from large_models import SHAPES
from processes import ROOT, call, run
from tables import markdown

TYPES = ("f16", "q8_0")
PROMPTS, NEW_TOKENS = 20, 256


def tune(train: str, output: str) -> None:
    import jaxtrain

    config = {
        "output": output,
        "task": "causal_lm",
        "model": {"pretrained": DECODER, "lora": {}},
        "data": {"train": train, "limit": 160, "max_length": 512},
        "optimizer": {"learning_rate": 1e-3},
        "training": {"epochs": 1, "batch_size": 4},
    }
    jaxtrain.train(config)


def answers(folder: Path, train: Path, test: Path) -> list[list[str]]:
    """Beside transformers, which runs the unmerged adapter in float32."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import jaxtrain
    from tests.inference.llama_cpp import serving

    call("gguf_export:tune", folder / "work", str(train), str(folder / "run"))
    words = AutoTokenizer.from_pretrained(folder / "run/model")
    base = AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, folder / "run/model")
    chats = [json.loads(line)["messages"] for line in test.read_text().splitlines()]
    asked = [chat[:-1] for chat in chats[:PROMPTS]]
    prompts = words.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    expected = [model.generate(torch.tensor([p]), **greedy)[0, len(p) :].tolist() for p in prompts]
    ended = sum(tokens[-1] == words.eos_token_id for tokens in expected)

    rows = [["Type", "MB", "Chats tokenised alike", "Same answers", "Ended their turn"]]
    for kind in TYPES:
        jaxtrain.load(folder / "run").export(file := folder / "model.gguf", "gguf", type=kind)
        with serving(file, context=1024) as server:
            texts = words.apply_chat_template(chats, tokenize=False)
            alike = sum(server.tokens(text) == words.encode(text) for text in texts)
            written = [server.greedy(server.prompt(chat), NEW_TOKENS) for chat in asked]
        same = sum(w["tokens"] == tokens for w, tokens in zip(written, expected, strict=True))
        stopped = sum(answer["stop_type"] == "eos" for answer in written)
        counts = f"{alike} of {len(chats)}", f"{same} of {PROMPTS}", f"{stopped} of {PROMPTS}"
        rows.append([kind, f"{file.stat().st_size / 1e6:.0f}", *counts])
    return [*rows, ["transformers", "", "", "", f"{ended} of {PROMPTS}"]]


def make_8b(folder: str, layers: int) -> None:
    """A base in bfloat16 and an adapter of rank 16 for it, both of made-up numbers."""
    import jax.numpy as jnp
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from jaxtrain.hf.adapter import save_adapter
    from jaxtrain.hf.pretrained import Pretrained
    from jaxtrain.hf.tensors import Tensor, write_tensors
    from tests.inference.models import describe_as_saved

    def made_up(*shape: int, dtype: type = jnp.bfloat16) -> Tensor:
        numbers = np.random.default_rng(0).normal(0, 0.02, 4099).astype(dtype)
        return Tensor(shape, np.dtype(dtype), lambda: np.resize(numbers, shape))

    base, saved = Path(folder) / "weights", Path(folder) / "adapter"
    shapes = SHAPES["Llama 3.1 8B"] | {"num_hidden_layers": layers}
    config = AutoConfig.for_model(**shapes, num_key_value_heads=8)
    config.save_pretrained(base)
    AutoTokenizer.from_pretrained(DECODER).save_pretrained(base)
    with torch.device("meta"):
        stored = AutoModelForCausalLM.from_config(config).state_dict()
    write_tensors(base / "model.safetensors", {n: made_up(*t.shape) for n, t in stored.items()})
    model, factors = Pretrained.open(base), {}
    for path, kernel in model.state_dict.load("causal_lm").items():
        if path.endswith("/kernel"):
            layer, (inputs, outputs) = path.removesuffix("/kernel"), kernel.shape
            factors[f"{layer}/lora_a"] = made_up(inputs, 16, dtype=np.float32)
            factors[f"{layer}/lora_b"] = made_up(16, outputs, dtype=np.float32)
    save_adapter(model, saved, factors, "causal_lm", alpha=16)
    describe_as_saved(saved, {"pretrained": str(base), "lora": {"rank": 16}})


def memory(folder: Path, layers: int) -> list[list[str]]:
    call("gguf_export:make_8b", folder / "work", str(folder), layers)
    rows, file = [["Type", "File, GB", "Peak memory, GB"]], folder / "model.gguf"
    for kind in TYPES:
        options = "--format", "gguf", "--out", file, "--type", kind
        usage = run(["-m", "jaxtrain", "export", folder / "adapter", *options], folder / "work")
        rows.append([kind, f"{file.stat().st_size / 1e9:.1f}", f"{usage.peak_bytes / 1e9:.1f}"])
        file.unlink()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("memory").add_argument("--layers", type=int, default=32)
    chats = parts.add_parser("answers")
    for name in ("train", "test"):
        chats.add_argument(name, type=Path, help="chats, as JSON lines")
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    sys.path.insert(0, str(ROOT))
    with TemporaryDirectory(prefix="jaxtrain-benchmark-") as scratch:
        if options.part == "memory":
            print(markdown(memory(Path(scratch), options.layers)))
        else:
            print(markdown(answers(Path(scratch), options.train, options.test)))


if __name__ == "__main__":
    main()
