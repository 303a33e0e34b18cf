"""What every contestant in a job is told, and what each reports."""

import resource
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from processes import KIB

STRETCHES = 3


class Heat(TypedDict):
    config: dict[str, Any]
    """jaxtrain's config with its defaults filled in. The peers take their settings from it."""
    warm_up: int
    stretch: int
    """Steps before the clock starts, and in each timed stretch."""
    sample: str
    """The file in which jaxtrain leaves its encoded examples and their order, for the peers."""
    tokens_per_example: float | None
    platform: str
    precision: str


def boundaries(heat: Heat) -> list[int]:
    """The steps at which the warm-up and each stretch end."""
    return [heat["warm_up"] + heat["stretch"] * count for count in range(STRETCHES + 1)]


def host_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB


def jax_peak_bytes() -> int:
    """Device memory on an accelerator, and resident memory on the CPU."""
    import jax

    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or host_peak_bytes()


def speeds(examples: float | Sequence[float], seconds: Sequence[float]) -> dict[str, Any]:
    """Examples a second in each stretch, and over all of them.

    A stretch of texts may happen to be light or heavy, so it counts as the number of average
    examples that its real tokens would make.
    """
    done = np.broadcast_to(examples, len(seconds))
    return {"rates": (done / seconds).tolist(), "rate": float(done.sum() / np.sum(seconds))}


def arrays_by_stretch(heat: Heat) -> list[tuple[np.ndarray, np.ndarray]]:
    """Inputs and labels for the warm-up and each stretch, already shuffled and padded."""
    with np.load(Path(heat["sample"])) as file:
        sample = dict(file)
    inputs = sample["inputs"]
    if "inputs_offsets" in sample:  # Padding in front needs no mask: an LSTM's fastest way.
        texts = np.split(inputs, sample["inputs_offsets"][1:-1])
        length = max(map(len, texts))
        inputs = np.stack([np.pad(text, (length - len(text), 0)) for text in texts])
    parts = np.split(sample["order"], boundaries(heat))[:-1]
    return [(inputs[part.ravel()], sample["targets"][part.ravel()]) for part in parts]
