"""Attention behind one function, whichever kernel computes it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxtrain.hardware.blockwise import blockwise_attention
from jaxtrain.hardware.distributed import agree
from jaxtrain.hardware.kernels import Inputs, fused_attention, kernel_takes
from jaxtrain.hardware.precision import native_precisions
from jaxtrain.hardware.sharding import active_mesh, make_mesh

logger = logging.getLogger(__name__)

Kernel = Literal["xla", "splash", "cudnn"]

# Unlike a global, this is part of jit's cache key, so a change of kernel traces again.
_active_kernel = jax.make_user_context("xla")


def attention(
    query: Float[Array, "rows queries heads size"],
    key: Float[Array, "rows keys key_heads size"],
    value: Float[Array, "rows keys key_heads size"],
    *,
    query_segments: Int[Array, "rows queries"],
    key_segments: Int[Array, "rows keys"],
    causal: bool,
    query_index: Int[Array, "rows queries"] | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, "rows queries heads size"]:
    """Each query attends to the keys of its own segment; if `causal`, up to its own place.

    `query_index` is each query's place among the keys, and defaults to 0, 1, 2... Outputs at
    padding (segment 0) are finite and mean nothing. Without a `dropout_key` nothing is dropped.
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    dropout_key = dropout_key if dropout_rate else None
    query_index = query_index if causal else None
    key, value = key.astype(query.dtype), value.astype(query.dtype)
    inputs = Inputs(query, key, value, query_segments, key_segments)
    kernel, mesh = _active_kernel.value, active_mesh.value
    # Neither fused kernel has dropout or scattered queries, so those calls stay with XLA.
    if dropout_key is None and query_index is None and kernel_takes(kernel, mesh, query, key):
        return fused_attention(kernel, mesh, inputs, causal, scale)
    return blockwise_attention(inputs, causal, scale, query_index, dropout_rate, dropout_key)


@contextmanager
def using_kernel(kernel: Kernel, mesh: Mesh) -> Iterator[None]:
    """What is traced inside attends with `kernel`, and `keep_rows` there shards over `mesh`."""
    with _active_kernel(kernel), active_mesh(mesh):
        yield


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
    try:
        actual = _probe(kernel, device, precision)
    except Exception as error:  # An old libtpu or a missing cuDNN can raise nearly anything.
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
    expected = _probe("xla", device, precision)
    tolerance = 1e-4 if precision == "float32" else 0.03
    for got, wanted in zip(actual, expected, strict=True):
        if not np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted):
            return "its results differ from the reference"
    return None


def _probe(kernel: Kernel, device: jax.Device, precision: str) -> list[np.ndarray]:
    """The output and three gradients of causal attention with grouped heads and padding."""
    random = np.random.default_rng(0)
    shapes = [(2, 128, heads, 64) for heads in (2, 2, 1, 1)]
    arrays = [random.normal(size=shape).astype(jnp.dtype(precision)) for shape in shapes]
    segments = np.array([[1] * 50 + [2] * 70 + [0] * 8, [1] * 128], np.int32)

    def attend(query: Array, key: Array, value: Array) -> Array:
        ids = jnp.asarray(segments)
        return attention(query, key, value, query_segments=ids, key_segments=ids, causal=True)

    def both_passes(cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
        output, backward = jax.vjp(attend, *inputs)
        return output, *backward(cotangent)

    with using_kernel(kernel, make_mesh([device])):
        results = jax.jit(both_passes)(*jax.device_put(arrays, device))
    return [result.astype(np.float32) for result in jax.device_get(results)]
