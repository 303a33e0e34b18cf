"""Which floating-point type the large products use, and what follows if float16 is too narrow."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxtrain.config.schema import Precision

logger = logging.getLogger(__name__)

_CPU_INFO = Path("/proc/cpuinfo")


class Float16OverflowError(Exception):
    """A forward pass was not finite in float16. Its work is done again in a `wider` precision."""


def native_precisions(device: jax.Device) -> list[Precision]:
    """The types that the device has fast arithmetic for, best for training first."""
    if device.platform == "tpu":
        return ["bfloat16", "float32"]
    if device.platform != "gpu":
        return ["float32", "bfloat16"] if _cpu_has_bfloat16() else ["float32"]
    capability = str(getattr(device, "compute_capability", ""))
    if not capability.replace(".", "").isdigit():  # Not an NVIDIA GPU.
        return ["float16", "float32"]
    if float(capability) >= 8:
        return ["bfloat16", "float16", "float32"]
    # Before 6.0 there is no float16 arithmetic, and on 6.1 it is far slower than float32.
    return ["float16", "float32"] if float(capability) >= 7 or capability == "6.0" else ["float32"]


def _cpu_has_bfloat16() -> bool:
    """Linux lists a CPU's instructions. These are x86's two kinds, and Arm's."""
    flags = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else []
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def choose_precision(
    setting: Literal["auto"] | Precision,
    devices: Sequence[jax.Device],
    is_table_model: bool = False,
    of_target: Precision | None = None,
) -> Precision:
    """`setting` is `hardware.precision`. A type that is not native is emulated, with a warning.

    `of_target` is the best one of an accelerator that these devices stand in for.
    """
    native = min((native_precisions(device) for device in devices), key=len)
    if setting == "auto":
        # Sixteen bits would round a table's numbers, and its products are too small to gain.
        return "float32" if is_table_model else of_target or native[0]
    if setting not in native and not of_target:
        logger.warning(
            "%s is not native on %s and will be slow. hardware.precision: auto would use %s.",
            setting,
            devices[0].device_kind,
            "float32" if is_table_model else native[0],
        )
    return setting


def wider(has_wide_range_left: bool) -> Precision:
    """What to try when float16 has overflowed. Float16 again means its wide range."""
    if has_wide_range_left:
        logger.info("This model overflows float16, so its largest values will be in float32.")
        return "float16"
    logger.warning("This model overflows in float16, so it goes on in float32.")
    return "float32"


def fits_float16(inputs: Any) -> Bool[Array, ""]:
    """Outputs do not always show an input that has become infinite: tanh makes it 1."""
    numbers = [x for x in jax.tree.leaves(inputs) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.array([(abs(x) <= jnp.finfo(jnp.float16).max).all() for x in numbers]).all()


def matmul_precision(precision: str) -> AbstractContextManager:
    """Forces true float32: by default, TPUs and GPUs round the inputs of float32 products."""
    return jax.default_matmul_precision("highest" if precision == "float32" else None)
