"""Adds a small change to a frozen matrix, as training held it, so that rounding loses neither."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from jaxtrain.config.model import Rounding
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.settings import without
from jaxtrain.hf.tensors import Reader, Tensor, round_stochastically
from jaxtrain.kernels.quantized import Scheme, rounded

NEAR_GRID = "jaxtrain_merged_into"
"""In a config.json: the weights are those of this scheme, plus an adapter's change. Quantising
them to the nearest code would give back the first, and lose the second."""


def merged(
    stored: Tensor,
    change: Reader | None,
    rounding: Rounding | None = "stochastic",
    as_held: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Tensor:
    """At the precision of `stored`, or without `rounding` in float32. It is made when read."""
    dtype = stored.dtype if rounding else np.dtype(np.float32)

    def read() -> np.ndarray:
        total = as_held(stored.read()) if as_held else stored.read().astype(np.float32)
        if change:
            total += change()
        if rounding == "stochastic":
            return round_stochastically(total, dtype)
        return total.astype(dtype, copy=False)

    return Tensor(stored.shape, dtype, read)


def merged_matrices(
    base: Pretrained,
    head: str,
    changes: Mapping[str, Reader],
    scheme: Scheme | None,
    rounding: Rounding | None,
) -> dict[str, Tensor]:
    """Those that differ from the base's, by our paths.

    An adapter learns to suit the quantised matrices, adapted or not, so those are what it joins.
    """
    as_held = (
        partial(rounded, scheme=scheme, dithers=needs_dither(base, scheme)) if scheme else None
    )
    return {
        path: merged(stored, changes.get(path), rounding, as_held)
        for path, stored in base.state_dict.load(head).items()
        if path in changes or (scheme and "/blocks/layers/" in path and len(stored.shape) == 2)
    }


def with_frozen_as_held(
    base: Pretrained, head: str, trained: Mapping[str, Tensor], scheme: Scheme | None
) -> tuple[Pretrained, dict[str, Tensor]]:
    """What to save of a run without an adapter. Quantising that again gives the same codes."""
    if not scheme:
        return base, dict(trained)
    frozen = merged_matrices(base, head, {}, scheme, "nearest")
    return replace(base, config=without(base.config, [NEAR_GRID])), frozen | dict(trained)


def needs_dither(base: Pretrained, scheme: Scheme | None) -> bool:
    return scheme is not None and base.config.get(NEAR_GRID) == scheme
