"""What the benchmarks run on, and how fast it multiplies matrices."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.hardware.precision import choose_precision, matmul_precision, native_precisions


def survey() -> dict[str, Any]:
    devices = jax.devices()
    platform, precision = devices[0].platform, choose_precision("auto", devices)
    side = 2048 if platform == "cpu" else 8192
    matrix = np.random.default_rng(0).standard_normal((side, side), np.float32)
    placed, product = jnp.asarray(matrix, precision), jax.jit(jnp.matmul)
    with matmul_precision(precision):
        seconds = _quickest(lambda: product(placed, placed).block_until_ready())
    if platform == "cpu":  # The peak is the machine's, whichever library reaches it.
        seconds = min(seconds, _quickest(lambda: matrix @ matrix))
    return {
        "platform": platform,
        "kind": devices[0].device_kind,
        "devices": len(devices),
        "precision": precision,
        "precisions": native_precisions(devices[0]),
        "peak_flops": 2 * side**3 / seconds * len(devices),
    }


def _quickest(action: Callable[[], object]) -> float:
    moments = [time.monotonic()]
    for _ in range(8):
        action()
        moments.append(time.monotonic())
    return float(np.diff(moments).min())
