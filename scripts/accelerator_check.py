"""Tries jaxtrain on whatever accelerator is here, and prints a table fit for a bug report.

    python scripts/accelerator_check.py

It downloads nothing and takes a few minutes. The exit status is 1 if any check fails.
"""

import argparse
import logging
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jaxtrain
from jaxtrain.config.schema import HardwareConfig
from jaxtrain.hardware.attention import kernel_fault, preferred_kernel
from jaxtrain.hardware.devices import describe, start_backend
from jaxtrain.hardware.precision import native_precisions

Check = Callable[[], tuple[bool, str]]
Train = Callable[..., jaxtrain.Run]


def digits(train: Train, name: str, epochs: int = 10, **hardware: Any) -> jaxtrain.Run:
    return train(
        name,
        model={"name": "cnn", "channels": [16], "hidden": [64], "dropout": 0.1, "batch_norm": True},
        data={"train": "sklearn:digits", "validation": 0.2},
        training={"epochs": epochs, "restore_best": False},
        hardware={"deterministic": True} | hardware,
    )


def learns(train: Train, name: str, **hardware: Any) -> tuple[bool, str]:
    accuracy = digits(train, name, **hardware).summary["validation"]["accuracy"]
    return accuracy >= 0.95, f"accuracy {accuracy:.3f} on the digits"


def kernel_agrees(kernel: Any, device: Any, precision: str) -> tuple[bool, str]:
    fault = kernel_fault(kernel, device, precision)
    return fault is None, fault or "values and gradients match the XLA path"


def continues(train: Train) -> tuple[bool, str]:
    digits(train, "stopped", 1)
    stopped, straight = digits(train, "stopped", 2), digits(train, "straight", 2)
    files = [
        (run.folder / "model" / "model.safetensors").read_bytes() for run in (stopped, straight)
    ]
    same = files[0] == files[1]
    return same, f"weights {'identical to' if same else 'differ from'} a straight run's"


def throughput(train: Train, width: int) -> tuple[bool, str]:
    random = np.random.default_rng(0)
    texts = [
        " ".join(map(str, random.integers(0, 99, n))) for n in random.integers(1, width // 2, 2000)
    ]
    summary = train(
        "throughput",
        {"text": texts},
        task="causal_lm",
        model={"name": "gpt", "embedding": width, "layers": width // 64, "heads": width // 64},
        data={"max_length": width // 2},
        training={"steps": 30, "batch_size": 32},
    ).summary
    peak = f", {summary['flops_utilisation']:.0%} of peak" if "flops_utilisation" in summary else ""
    plan = ", ".join(str(summary["plan"][key]) for key in ("precision", "attention", "sharding"))
    speed = f"{summary['tokens_per_second']:,.0f} tokens/s{peak}"
    size = f"{summary['parameters']['total'] / 1e6:.1f}M-parameter GPT"
    return summary["train"]["loss"] is not None, f"{speed}; {size}, {plan}"


def checks(train: Train, devices: list[Any]) -> Iterator[tuple[str, Check]]:
    for precision in native_precisions(devices[0]):
        yield precision, partial(learns, train, precision, precision=precision)
        if (kernel := preferred_kernel(devices, precision)) != "xla":
            yield f"{kernel} in {precision}", partial(kernel_agrees, kernel, devices[0], precision)
    if len(devices) > 1:
        yield "FSDP with remat", partial(learns, train, "fsdp", sharding="fsdp", remat=True)
    yield "continuing", partial(continues, train)
    yield "throughput", partial(throughput, train, 64 if devices[0].platform == "cpu" else 768)


def versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in ("jaxtrain", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint"):
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def main(folder: Path) -> bool:
    def train(name: str, examples: Any = None, **config: Any) -> jaxtrain.Run:
        return jaxtrain.train(config | {"output": folder / name}, train=examples)

    logging.getLogger("jaxtrain").setLevel(logging.WARNING)
    # Continuing is exact on a GPU only with this, so the throughput is that of deterministic mode.
    devices = start_backend(HardwareConfig(deterministic=True))
    print(f"{describe(devices)} {versions()}.\n\n| Check | Result | Detail |\n|---|---|---|")
    all_passed = True
    for name, check in checks(train, devices):
        try:
            passed, detail = check()
        except Exception as error:  # The table is wanted most when something is broken.
            passed, detail = False, f"{type(error).__name__}: {error}".splitlines()[0][:200]
        print(f"| {name} | {'ok' if passed else 'FAILED'} | {detail} |", flush=True)
        all_passed &= passed
    return all_passed


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch)) else 1)
