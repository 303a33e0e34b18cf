"""Attention behind one function, whichever kernel computes it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxtrain.errors import first_line
from jaxtrain.hardware.distributed import agree
from jaxtrain.hardware.guard import Guard
from jaxtrain.hardware.precision import native_precisions
from jaxtrain.hardware.sharding import active_mesh, make_mesh
from jaxtrain.kernels.blockwise import blockwise_attention
from jaxtrain.kernels.fused import Inputs, fused_attention, kernel_obstacles, kernel_takes
from jaxtrain.kernels.mask import AttentionMask

logger = logging.getLogger(__name__)

Kernel = Literal["xla", "splash", "cudnn"]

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
    mask: AttentionMask,
    query_index: Int[Array, "rows queries"] | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, "rows queries heads size"]:
    """Each query attends to those keys of its own segment that `mask` allows.

    `query_index` is each query's place among the keys, and defaults to 0, 1, 2... Outputs at
    padding (segment 0) are finite and mean nothing. Without a `dropout_key` nothing is dropped.
    A `soft_cap` squeezes the scaled scores, by tanh, to less than that size.
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    dropout_key = dropout_key if dropout_rate else None
    key, value = key.astype(query.dtype), value.astype(query.dtype)
    inputs = Inputs(query, key, value, query_segments, key_segments)
    kernel, mesh = _active_kernel.value, active_mesh.value
    everything = max(query.shape[1], key.shape[1])

    def within(window: int | None, inputs: Inputs) -> Float[Array, "rows queries heads size"]:
        hides = window is not None and window < everything
        own = mask._replace(window=window if hides else None, windows=())
        index = query_index if own.depends_on_place else None
        # Neither fused kernel has dropout or scattered queries, so those calls stay with XLA.
        if index is None and kernel_takes(kernel, mesh, inputs, own):
            obstacles = kernel_obstacles(kernel, inputs, soft_cap)
            if not obstacles and dropout_key is None:
                return fused_attention(kernel, mesh, inputs, own, scale, soft_cap)
            _obstacles.get().update(obstacles or ["dropout"])
        return blockwise_attention(inputs, own, scale, soft_cap, index, dropout_rate, dropout_key)

    if not mask.windows:
        return within(mask.window, inputs)
    # A kernel skips the keys out of reach only if it is compiled for its window.
    windows = sorted({min(window, everything) for window in mask.windows})
    chosen = (mask.window > np.array(windows[:-1], np.int32)).sum()
    return jax.lax.switch(chosen, [partial(within, window) for window in windows], inputs)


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


def preferred_kernel(devices: Sequence[jax.Device], precision: str) -> Kernel:
    """The kernel that suits these devices, unchecked: the devices may be abstract."""
    if devices[0].platform == "tpu" and precision == "bfloat16":
        return "splash"
    is_recent_gpu = devices[0].platform == "gpu" and "bfloat16" in native_precisions(devices[0])
    return "cudnn" if is_recent_gpu and precision != "float32" else "xla"


def choose_kernel(devices: Sequence[jax.Device], precision: str) -> Kernel:
    """The preferred kernel if it works on every host, else XLA."""
    kernel = preferred_kernel(devices, precision)
    if kernel == "xla":
        return kernel
    local = next(device for device in devices if device.process_index == jax.process_index())
    fault = kernel_fault(kernel, local, precision)
    if agree([fault is not None])[0]:
        reason = fault or "on another host"
        logger.warning("Attention uses XLA: the %s kernel failed its check (%s).", kernel, reason)
        return "xla"
    return kernel


def kernel_fault(kernel: Kernel, device: jax.Device, precision: str) -> str | None:
    """What goes wrong with `kernel` on a small packed batch, or None if it agrees with XLA."""
    trial, arrays = kernel_trial(kernel, device, precision)
    versions = jax.__version__, device.client.platform_version
    try:
        with Guard(kernel, versions, device.device_kind, precision) as guard:
            results = guard.call(
                lambda: jax.device_get(jax.jit(trial)(*jax.device_put(arrays, device)))
            )
    except Exception as error:  # An old libtpu or a missing cuDNN can raise nearly anything.
        return first_line(error)
    actual, expected = jax.tree.map(lambda x: x.astype(np.float32), results)
    tolerance = 1e-4 if precision == "float32" else 0.03
    for got, wanted in zip(actual, expected, strict=True):
        if not np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted):
            return "its results differ from the reference"
    return None


def kernel_trial(
    kernel: Kernel, device: jax.Device, precision: str
) -> tuple[Callable[..., Any], list[np.ndarray]]:
    """A function and its arguments. It gives the output and three gradients of causal attention
    with grouped heads and padding, by `kernel` and then by XLA."""
    random = np.random.default_rng(0)
    shapes = [(2, 128, heads, 64) for heads in (2, 2, 1, 1)]
    arrays = [random.normal(size=shape).astype(jnp.dtype(precision)) for shape in shapes]
    segments = np.array([[1] * 50 + [2] * 70 + [0] * 8, [1] * 128], np.int32)

    def attend(query: Array, key: Array, value: Array) -> Array:
        ids, mask = jnp.asarray(segments), AttentionMask(causal=True)
        return attention(query, key, value, query_segments=ids, key_segments=ids, mask=mask)

    def both_passes(chosen: Kernel, cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
        with using_kernel(chosen, make_mesh([device])):
            output, backward = jax.vjp(attend, *inputs)
            return output, *backward(cotangent)

    def check_attention(*arguments: Array) -> tuple[Any, Any]:
        return both_passes(kernel, *arguments), both_passes("xla", *arguments)

    return check_attention, arrays
