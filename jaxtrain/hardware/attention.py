"""Attention behind one function, and the choice of the kernel that computes it.

The manual gives users this path to `attention`. The kernels are in `jaxtrain.kernels`.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxtrain.errors import first_line
from jaxtrain.hardware.distributed import agree
from jaxtrain.hardware.guard import Guard
from jaxtrain.hardware.jax_internals import fit_pallas_to_libtpu
from jaxtrain.hardware.precision import native_precisions
from jaxtrain.hardware.sharding import make_mesh
from jaxtrain.kernels.attention import Inputs, Settings
from jaxtrain.kernels.blockwise import blockwise_attention
from jaxtrain.kernels.context import active_kernel, active_mesh
from jaxtrain.kernels.fused import Kernel, fused_attention, kernel_obstacles, kernel_takes

logger = logging.getLogger(__name__)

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
    dropout_rate = 0.0 if dropout_key is None else dropout_rate
    key, value = key.astype(query.dtype), value.astype(query.dtype)
    inputs = Inputs(query, key, value, query_segments, key_segments)
    kernel, mesh = active_kernel.value, active_mesh.value
    everything = max(query.shape[1], key.shape[1])

    def within(window: int | None, inputs: Inputs) -> Float[Array, "rows queries heads size"]:
        window = window if window is not None and window < everything else None
        settings = Settings(causal, window, scale, soft_cap, dropout_rate)
        index = query_index if settings.depends_on_place else None
        # Neither fused kernel has dropout or scattered queries, and Splash has no bias. cuDNN has
        # one, which carries the segments, and may give it no gradient.
        if index is None and bias is None and kernel_takes(kernel, mesh, inputs):
            obstacles = kernel_obstacles(kernel, inputs, soft_cap)
            if not obstacles and dropout_key is None:
                fit_pallas_to_libtpu(mesh.devices.flat[0])
                return fused_attention(kernel, mesh, inputs, settings)
            _obstacles.get().update(obstacles or ["dropout"])
        return blockwise_attention(inputs, settings, bias, index, dropout_key)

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
        with active_kernel(kernel), active_mesh(mesh):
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
        ids = jnp.asarray(segments)
        return attention(query, key, value, query_segments=ids, key_segments=ids, causal=True)

    def both_passes(chosen: Kernel, cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
        with using_kernel(chosen, make_mesh([device])):
            output, backward = jax.vjp(attend, *inputs)
            return output, *backward(cotangent)

    def check_attention(*arguments: Array) -> tuple[Any, Any]:
        return both_passes(kernel, *arguments), both_passes("xla", *arguments)

    return check_attention, arrays
