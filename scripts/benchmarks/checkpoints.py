"""What checkpoints cost: time, with a slow mirror; and space, with LoRA."""

import argparse
import math
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from inputs import DATA_HELP, DECODER, ENCODER, GSM8K, SST2, fetch
from observer import Mark, observed
from processes import ROOT
from tables import markdown

import jaxtrain
from jaxtrain.config.schema import CheckpointConfig
from jaxtrain.config.units import parse_duration

MIRROR_BYTES_PER_SECOND = 20e6
QUIET_SECONDS = 8
"""A mirror that has not been written to for this long has caught up."""


def time_lost(options: argparse.Namespace, folder: Path) -> None:
    """Trains until the first timed checkpoint has reached the mirror."""
    sys.path.insert(0, str(ROOT))
    from tests.checkpoints.faults import Remote

    fetch(options.encoder)
    remote, interval = Remote(folder / "remote"), parse_duration(options.interval)
    remote.set(bytes_per_second=MIRROR_BYTES_PER_SECOND)
    last_write = copied = math.inf

    def note_write(event: str, path: Path) -> None:
        nonlocal last_write
        if "checkpoints" in path.relative_to(remote.folder).parts or last_write < math.inf:
            last_write = time.monotonic()

    def stop_once_copied(record: dict[str, Any]) -> bool:
        nonlocal copied
        if time.monotonic() > last_write + QUIET_SECONDS:
            copied = last_write
            remote.set()  # The copy at the end of the run is not measured, so it may hurry.
        return copied < math.inf

    config = {
        "output": folder / "run",
        "model": {"pretrained": options.encoder},
        "data": {"train": options.data / SST2, "inputs": ["sentence"]},
        "training": {"batch_size": 32, "epochs": 1000},
        "hardware": {"time_limit": f"{interval + 360:.0f}s"},  # In case the copy never ends.
        "checkpoint": {"every": options.interval, "mirror": remote.url(), "keep": 100},
        "logging": {"every": 5},
    }
    with remote.watch(note_write), observed(folder / "run") as marks:
        run = jaxtrain.train(config, callbacks=[stop_once_copied])
    if copied == math.inf:
        sys.exit("The time limit came before the mirror had caught up. Nothing was measured.")
    print(f"### Checkpoints every {options.interval}, {options.encoder}, SST-2, 20 MB/s mirror\n")
    saved = min(int(path.name) for path in (run.folder / "checkpoints").glob("[0-9]*"))
    print(_losses(marks, saved, copied, interval), flush=True)


def _losses(marks: list[Mark], saved_step: int, copied: float, interval: float) -> str:
    saved = next(index for index, mark in enumerate(marks) if mark.step > saved_step)
    caught_up = next(index for index, mark in enumerate(marks) if mark.moment > copied)
    steady, busy = marks[1:saved], marks[saved - 1 : max(caught_up, saved) + 1]
    duration, rate = _training_seconds(busy), _rate(steady)
    blocked = busy[-1].moment - busy[0].moment - duration
    slowdown = duration * (1 - _rate(busy) / rate)
    # The same sum over stretches with no saving shows how much of it is the machine's noise.
    starts = range(len(steady) - len(busy) + 1)
    noise = [duration * (1 - _rate(steady[s : s + len(busy)]) / rate) for s in starts]
    rows = [
        ["Figure", "Value"],
        ["Steady tokens/s", f"{rate:,.1f} over {_training_seconds(steady):.0f} s"],
        ["Tokens/s while saving and copying", f"{_rate(busy):,.1f} over {duration:.0f} s"],
        ["Training blocked by the save", f"{blocked:.2f} s"],
        ["Lost to the background work", f"{slowdown:.2f} s"],
        ["Share of an interval lost", f"{(blocked + slowdown) / interval:.2%} (target: under 3%)"],
    ]
    if len(noise) > 1:
        rows.append(["Noise in that share, one deviation", f"{np.std(noise) / interval:.2%}"])
    return markdown(rows)


def _training_seconds(marks: list[Mark]) -> float:
    return marks[-1].seconds - marks[0].seconds


def _rate(marks: list[Mark]) -> float:
    return sum(mark.tokens for mark in marks[1:]) / _training_seconds(marks)


def lora_sizes(options: argparse.Namespace, folder: Path) -> None:
    file_bytes = fetch(options.decoder)
    run = jaxtrain.train(
        {
            "task": "causal_lm",
            "output": folder / "run",
            "model": {"pretrained": options.decoder, "lora": {}},
            "data": {"train": options.data / GSM8K, "limit": 8, "max_length": 512},
            "training": {"batch_size": 1, "steps": 1},
        }
    )
    counts = run.summary["parameters"]
    float32_bytes = 4 * (counts["total"] - counts["trainable"])
    bases = f"Of its {file_bytes / 1e6:.0f} MB file", f"Of {float32_bytes / 1e6:.0f} MB in float32"
    rows = [["Folder", "MB", *bases]]
    for name in ("checkpoints/1", "model"):
        size = sum(p.stat().st_size for p in (run.folder / name).rglob("*") if p.is_file())
        shares = f"{size / file_bytes:.1%}", f"{size / float32_bytes:.1%}"
        rows.append([f"{name}/", f"{size / 1e6:.1f}", *shares])
    print(f"### Default LoRA on {options.decoder}, as shares of the base (target: under 5%)\n")
    print(markdown(rows), flush=True)


def main() -> None:
    parts = {"time": time_lost, "sizes": lora_sizes}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="FOLDER", help=DATA_HELP)
    add("--parts", nargs="+", choices=parts, default=list(parts))
    add("--interval", default=CheckpointConfig().every, help="default: %(default)s")
    add("--encoder", default=ENCODER, metavar="MODEL", help="stands in for DistilBERT")
    add("--decoder", default=DECODER, metavar="MODEL", help="stands in for SmolLM2")
    options = parser.parse_args()
    for name in options.parts:
        with TemporaryDirectory(prefix="jaxtrain-benchmark-") as scratch:
            parts[name](options, Path(scratch))
        print()


if __name__ == "__main__":
    main()
