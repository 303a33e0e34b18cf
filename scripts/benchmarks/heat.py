"""What every contestant in a job is told, and what each reports."""

import resource
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from processes import KIB, since_start

STRETCHES = 3


class Heat(TypedDict):
    config: dict[str, Any]
    """jaxtrain's config with its defaults filled in. The peers take their settings from it."""
    warm_up: int
    stretch: int
    """Steps before the clock starts, and in each timed stretch."""
    sample: str
    """The file in which jaxtrain leaves its encoded examples and their order, for the peers."""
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


def start_up(moment: float, steps_done: int, seconds_per_step: float) -> float:
    """From launch to the end of the first step, given a moment when `steps_done` had ended."""
    return since_start(moment) - (steps_done - 1) * seconds_per_step


def speeds(
    examples: int, seconds: Sequence[float], work: Sequence[float] | None = None
) -> dict[str, Any]:
    """Examples a second in each stretch of `examples`, and over all of them.

    A stretch of a few texts may happen to be light or heavy. `work`, the tokens computed in each,
    corrects for that, so that every stretch estimates the speed over the whole sample.
    """
    load = np.divide(work, np.mean(work)) if work else 1
    rates = examples * load / np.asarray(seconds)
    return {
        "rates": rates.tolist(),
        "rate": float(np.median(rates)),
        "overall": examples * len(seconds) / float(np.sum(seconds)),
    }


def arrays_by_stretch(heat: Heat) -> list[tuple[np.ndarray, np.ndarray]]:
    """Inputs and labels for the warm-up and each stretch, already shuffled and padded."""
    with np.load(Path(heat["sample"])) as file:
        sample = dict(file)
    inputs = sample["inputs"]
    if "offsets" in sample:  # Padding in front needs no mask, which is an LSTM's fastest way.
        texts = np.split(inputs, sample["offsets"][1:-1])
        length = max(map(len, texts))
        inputs = np.stack([np.pad(text, (length - len(text), 0)) for text in texts])
    parts = np.split(sample["order"], boundaries(heat)[:-1])
    return [(inputs[part.ravel()], sample["targets"][part.ravel()]) for part in parts]
