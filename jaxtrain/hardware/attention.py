"""Attention behind one function, whichever kernel computes it. Users' models call it too."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxtrain.hardware.jax_internals import fit_pallas_to_libtpu
from jaxtrain.hardware.sharding import active_mesh
from jaxtrain.kernels.blockwise import blockwise_attention
from jaxtrain.kernels.fused import Inputs, Kernel, fused_attention, kernel_obstacles, kernel_takes
from jaxtrain.kernels.mask import AttentionMask

# Unlike a global, this is part of jit's cache key, so a change of kernel traces again.
_active_kernel = jax.make_user_context("xla")
_obstacles: ContextVar[set[str]] = ContextVar("obstacles")


def attention(
    query: Float[Array, "rows queries heads size"],
    key: Float[Array, "rows keys key_heads size"],
    value: Float[Array, "rows keys key_heads size"],
    *,
    query_segments: Int[Array, "rows queries"],
    key_segments: Int[Array, "rows keys"],
    causal: bool,
    window: Any = None,
    windows: Sequence[int] = (),
    bias: Float[Array, "#rows #heads queries keys"] | None = None,
    query_index: Int[Array, "rows queries"] | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, "rows queries heads size"]:
    """Each query attends to the keys of its own segment; if `causal`, up to its own place.

    With a `window`, it sees only keys fewer than that many places away. In a loop over layers the
    window may be traced, and `windows` then lists the values that it can take.

    A `soft_cap` squeezes the scaled scores, by tanh, to less than that size. A `bias` is added
    after that, and gets a gradient. Without a `dropout_key` nothing is dropped.

    `query_index` is each query's place among the keys, and defaults to 0, 1, 2... Outputs at
    padding (segment 0) are finite and mean nothing.
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    dropout_key = dropout_key if dropout_rate else None
    key, value = key.astype(query.dtype), value.astype(query.dtype)
    inputs = Inputs(query, key, value, query_segments, key_segments)
    kernel, mesh = _active_kernel.value, active_mesh.value
    everything = max(query.shape[1], key.shape[1])

    def within(window: int | None, inputs: Inputs) -> Float[Array, "rows queries heads size"]:
        mask = AttentionMask(causal, window if window is not None and window < everything else None)
        index = query_index if mask.depends_on_place else None
        # Neither fused kernel has dropout or scattered queries, and Splash has no bias. cuDNN has
        # one, which carries the segments, and may give it no gradient.
        if index is None and bias is None and kernel_takes(kernel, mesh, inputs):
            obstacles = kernel_obstacles(kernel, inputs, soft_cap)
            if not obstacles and dropout_key is None:
                fit_pallas_to_libtpu(mesh.devices.flat[0])
                return fused_attention(kernel, mesh, inputs, mask, scale, soft_cap)
            _obstacles.get().update(obstacles or ["dropout"])
        return blockwise_attention(
            inputs, mask, bias, scale, soft_cap, index, dropout_rate, dropout_key
        )

    if not windows:
        return within(window, inputs)
    # A kernel skips the keys out of reach only if it is compiled for its window.
    windows = sorted({min(each, everything) for each in windows})
    chosen = (window > np.array(windows[:-1], np.int32)).sum()
    return jax.lax.switch(chosen, [partial(within, each) for each in windows], inputs)


@contextmanager
def using_kernel(kernel: Kernel, mesh: Mesh) -> Iterator[set[str]]:
    """What is traced inside attends with `kernel`, and `keep_rows` there shards over `mesh`.

    The set gains what the model has and the kernel lacks, or "dropout" if that alone keeps the
    kernel from a call.
    """
    token = _obstacles.set(set())
    try:
        with _active_kernel(kernel), active_mesh(mesh):
            yield _obstacles.get()
    finally:
        _obstacles.reset(token)
