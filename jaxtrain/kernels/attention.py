"""Chooses the attention kernel for a set of devices, and checks it against XLA."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxtrain.errors import first_line
from jaxtrain.hardware.attention import attention, using_kernel
from jaxtrain.hardware.distributed import agree
from jaxtrain.hardware.guard import Guard
from jaxtrain.hardware.precision import native_precisions
from jaxtrain.hardware.sharding import make_mesh
from jaxtrain.kernels.fused import Kernel

logger = logging.getLogger(__name__)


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
        ids = jnp.asarray(segments)
        return attention(query, key, value, query_segments=ids, key_segments=ids, causal=True)

    def both_passes(chosen: Kernel, cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
        with using_kernel(chosen, make_mesh([device])):
            output, backward = jax.vjp(attend, *inputs)
            return output, *backward(cotangent)

    def check_attention(*arguments: Array) -> tuple[Any, Any]:
        return both_passes(kernel, *arguments), both_passes("xla", *arguments)

    return check_attention, arrays
