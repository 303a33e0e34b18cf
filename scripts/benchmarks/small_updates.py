"""How much of a short LoRA run's gain each export keeps. Needs llama-server on the PATH.

Each figure is the loss on the four training rows, in the tool that reads the export.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from processes import ROOT
from tables import markdown

MODEL = "HuggingFaceTB/SmolLM2-135M"
DATA = str(ROOT / "tests/cases/inputs/tasks/merge_small_update.jsonl")
RUNS = {"bfloat16, 1e-5": (None, 1e-5), "int4, 2e-4": ("int4", 2e-4)}


def losses(folder: Path, quantize: str | None, rate: float) -> Iterator[tuple[str, float]]:
    import jaxtrain
    from tests.inference.losses import Losses, untrained

    model = {"lora": {}, "quantize": quantize}
    config = {
        "output": str(folder / "run"),
        "task": "causal_lm",
        "model": {"pretrained": MODEL} | model,
        "data": {"train": DATA},
        "optimizer": {"learning_rate": rate},
        "training": {"steps": 30, "batch_size": 4},
    }
    run = jaxtrain.train(config)
    before, scored = untrained(run, folder / "untrained"), Losses(run, DATA)
    yield "Untrained", before.evaluate(DATA)["loss"]
    yield "As trained", run.evaluate(DATA)["loss"]
    run.export(folder / "hf", "hf")
    yield "`hf`, in transformers", scored.in_transformers(folder / "hf")
    run.export(folder / "peft", "peft")
    yield "`peft`, in peft", scored.in_peft(folder / "peft")
    for name, each, kind in (("", run, "f16"), ("", run, "q8_0"), (", untrained", before, "q8_0")):
        each.export(folder / "model.gguf", "gguf", type=kind)
        yield f"`{kind}`, in llama.cpp{name}", scored.in_llama_cpp(folder / "model.gguf")
    model["pretrained"] = str(run.folder)
    yield "`pretrained: RUN`, with the same `lora`", scored.at_the_start_of(**model)
    model["lora"] = {"rank": 4}
    yield "`pretrained: RUN`, with a lower rank", scored.at_the_start_of(**model)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    sys.path.insert(0, str(ROOT))
    columns = []
    for settings in RUNS.values():
        with TemporaryDirectory(prefix="jaxtrain-benchmark-") as scratch:
            os.environ["JAXTRAIN_CACHE"] = scratch
            columns.append(dict(losses(Path(scratch), *settings)))
    rows = [[name, *(f"{column[name]:.3f}" for column in columns)] for name in columns[0]]
    print(markdown([["Loss", *RUNS], *rows]))


if __name__ == "__main__":
    main()
