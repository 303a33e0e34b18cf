"""Which floating-point type the arithmetic uses."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

import jax

from jaxtrain.config.schema import Precision

logger = logging.getLogger(__name__)

_CPU_INFO = Path("/proc/cpuinfo")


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
    setting: Literal["auto"] | Precision, devices: Sequence[jax.Device]
) -> Precision:
    """`setting` is `hardware.precision`. A type that is not native is emulated, with a warning."""
    native = min((native_precisions(device) for device in devices), key=len)
    if setting == "auto":
        return native[0]
    if setting not in native:
        logger.warning(
            "%s is not native on %s and will be slow. hardware.precision: auto would use %s.",
            setting,
            devices[0].device_kind,
            native[0],
        )
    return setting


def matmul_precision(precision: str) -> AbstractContextManager:
    """Forces true float32: by default, TPUs and GPUs round the inputs of float32 products."""
    return jax.default_matmul_precision("highest" if precision == "float32" else None)
