"""The host memory that loading, saving and exporting add for a model of 2 GB. Needs Linux.

The model has Qwen2.5-0.5B's shapes and random weights. Each figure is the peak resident size
during that work, less what the process holds for the model anyway. On the CPU, that is its state.
"""

import argparse
import os
import re
import shutil
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

from inputs import DECODER
from processes import KIB, call
from tables import markdown

_SHAPES = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def _status(key: str) -> int:
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * KIB


def _start_measuring() -> int:
    from jaxtrain.hardware.transfers import return_freed_memory

    return_freed_memory()  # Otherwise what a step has freed would hide as much again.
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    return _status("VmRSS")


def make_base(folder: str) -> None:
    import transformers

    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**_SHAPES))
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(DECODER).save_pretrained(folder)


def finish(config: dict[str, Any]) -> int:
    """From the last step's record to the end: a checkpoint, `model/` and the report."""
    import jaxtrain

    before = []
    jaxtrain.train(config, callbacks=[lambda record: before.append(_start_measuring())])
    return _status("VmHWM") - before[-1]


def restore(config: dict[str, Any]) -> int:
    """A run that has lost `model/` reads its checkpoint and writes that again, with no step."""
    import jaxtrain

    output = Path(config["output"])
    shutil.rmtree(output / "model")
    state = sum(file.stat().st_size for file in output.glob("checkpoints/1/**/d/*"))
    import_module("jaxtrain.training.start")
    before = _start_measuring()
    jaxtrain.train(config)
    return _status("VmHWM") - before - state


def load(config: dict[str, Any]) -> int:
    import jax

    import jaxtrain

    run = jaxtrain.load(config["output"])
    import_module("jaxtrain.inference.predictor")
    before = _start_measuring()
    assert run.model is not None
    return _status("VmHWM") - before - sum(array.nbytes for array in jax.live_arrays())


def train(config: dict[str, Any]) -> None:
    import jaxtrain

    jaxtrain.train(config)


def export(config: dict[str, Any], form: str, kind: str | None) -> tuple[list[int], list[float]]:
    """The peaks and the CPU seconds of writing, and then of the check. Nothing is left out."""
    import jax

    import jaxtrain
    from jaxtrain.inference import comparison

    run = jaxtrain.load(config["output"])
    import_module("jaxtrain.inference.export"), import_module("jaxtrain.inference.gguf")
    jax.devices()
    peaks, times, before = [], [process_time()], _start_measuring()

    def lap() -> None:
        peaks.append(_status("VmHWM") - before)
        times.append(process_time())
        Path("/proc/self/clear_refs").write_text("5")

    open_run = comparison.saved_source  # It is the first thing that the check calls.
    comparison.saved_source = lambda *given: lap() or open_run(*given)
    with TemporaryDirectory(dir=Path(config["output"]).parent) as folder:
        run.export(Path(folder) / "out", form, type=kind)
        lap()
    return peaks, [end - start for start, end in pairwise(times)]


def exports(folder: Path, config: dict[str, Any]) -> list[list[str]]:
    call("host_memory:train", folder / "work", config)
    rows = [["Export", "Writing, GB", "Checking, GB", "Writing, CPU s", "Checking, CPU s"]]
    for form, kind in (("hf", None), ("gguf", "q8_0")):
        peaks, seconds = call("host_memory:export", folder / "work", config, form, kind)
        rows.append([form, *(f"{n / 1e9:.2f}" for n in peaks), *(f"{n:.0f}" for n in seconds)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", action="store_true", help="measure only those")
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    with TemporaryDirectory(prefix="jaxtrain-benchmark-") as scratch:
        folder = Path(scratch)
        call("host_memory:make_base", folder / "work", str(folder / "base"))
        (folder / "text.txt").write_text("The weights leave the device a piece at a time.\n" * 8)
        config: dict[str, Any] = {
            "output": str(folder / "run"),
            "task": "causal_lm",
            "model": {"pretrained": str(folder / "base")},
            "data": {"train": str(folder / "text.txt"), "max_length": 16},
            "training": {"steps": 1, "batch_size": 1},
        }

        adapted = {"output": str(folder / "adapted")}
        adapted |= {"model": config["model"] | {"lora": {}, "quantize": "int4"}}
        print(markdown(exports(folder, config | adapted)), end="\n\n")
        if options.exports:
            return

        def added(function: str, **changes: Any) -> str:
            return f"{call(f'host_memory:{function}', folder / 'work', config | changes) / 1e9:.2f}"

        rows = [["Work", "Added, GB"]]
        for blocks, remat in (("apart", False), ("stacked", True)):
            for work, function in (("Saving and finishing", "finish"), ("Restoring", "restore")):
                figure = added(function, hardware={"remat": remat})
                rows.append([f"{work}, blocks {blocks}", figure])
            if remat:
                rows.append(["Loading", added("load")])
            shutil.rmtree(config["output"])
        rows.append(["Loading in int4", added("load", **adapted)])
    print(markdown(rows))


if __name__ == "__main__":
    main()
