"""Starting JAX on the right devices, and saying what they are."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.experimental.compilation_cache import compilation_cache

from jaxtrain.config.schema import HardwareConfig
from jaxtrain.config.units import parse_size
from jaxtrain.errors import UserError
from jaxtrain.hardware.chips import find_chip
from jaxtrain.hardware.distributed import from_main, host_count, join_hosts
from jaxtrain.hardware.jax_internals import backends_are_initialized, hush_idle_cuda_plugin
from jaxtrain.hardware.nvml import visible_gpus
from jaxtrain.hardware.precision import native_precisions
from jaxtrain.hardware.program_cache import folder_for_jax

logger = logging.getLogger(__name__)

GPU_SHARE = 0.9
"""How much of a GPU JAX may take. Its own default, 0.75, would waste 2 GB of a T4."""
PLANNED_SHARE = 0.95
"""How much of that a plan may fill. The rest is for prefetched batches and fragmentation."""

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
_PACKAGES = {"gpu": "jax[cuda12]", "tpu": "jax[tpu]"}
_our_settings: dict[str, Any] = {}


def start_backend(hardware: HardwareConfig) -> list[jax.Device]:
    """The devices to train on, over all hosts. It is safe to call this for each run."""
    if not backends_are_initialized():
        set_gpu_flags(hardware.deterministic)
    join_hosts(hardware.distributed)
    devices = _find_devices(hardware.platform)
    _use_compilation_cache(devices[0])
    platform = devices[0].platform
    if jax.process_count() > host_count():
        raise UserError(
            "This TPU has several hosts, and they have not joined. Set hardware.distributed on "
            "each, or list them in the variable TPU_WORKER_HOSTNAMES."
        )
    if hardware.deterministic and platform == "gpu" and not _is_deterministic():
        logger.warning(
            "hardware.deterministic came too late: JAX had already started, so this run may not "
            "repeat bit for bit. Restart Python, and train before any other use of JAX."
        )
    # Otherwise an array made with no sharding would land on an accelerator that was not chosen.
    declined = platform != jax.default_backend()
    _set_unless_user_has("jax_default_device", platform if declined else None)
    return devices


def _is_deterministic() -> bool:
    return bool({_DETERMINISTIC, _DETERMINISTIC.removesuffix("=true")} & set(_xla_flags()))


def _xla_flags() -> list[str]:
    return os.environ.get("XLA_FLAGS", "").split()


def set_gpu_flags(deterministic: bool = False) -> None:
    """They take effect only if JAX has not yet opened its devices."""
    hush_idle_cuda_plugin()
    if deterministic and not _is_deterministic():
        os.environ["XLA_FLAGS"] = " ".join([*_xla_flags(), _DETERMINISTIC])
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # Setting both names is an error.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_SHARE))


def _set_unless_user_has(option: str, value: Any) -> bool:
    """Sets a JAX option that is unset or that we set. Returns whether it changed."""
    current = getattr(jax.config, option)
    if current == value or current not in (None, _our_settings.get(option)):
        return False
    jax.config.update(option, value)
    _our_settings[option] = value
    return True


def _use_compilation_cache(device: jax.Device) -> None:
    keys_hold_stacks = device.platform == "tpu" and jax.__version_info__ < (0, 12, 1)
    if keys_hold_stacks and "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        # The cache key covers the call stacks in a Splash kernel, down to a notebook cell's name.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    folder = folder_for_jax(device)
    if _set_unless_user_has("jax_compilation_cache_dir", str(folder)):
        # By default JAX keeps only slow compilations, and the quick ones add up.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
        compilation_cache.reset_cache()


def _find_devices(platform: str) -> list[jax.Device]:
    try:
        found = jax.devices()
    except RuntimeError as error:
        raise UserError(
            f"JAX could not start: {error}\nIf another process holds the accelerator, such as a "
            "notebook that has used JAX, end it. To use the CPU, set JAX_PLATFORMS=cpu."
        ) from error
    for candidate in ("tpu", "gpu", found[0].platform) if platform == "auto" else (platform,):
        with suppress(RuntimeError):
            return jax.devices(candidate)
    raise UserError(
        f"hardware.platform is {platform}, but JAX finds only {_count(found)}. "
        f"{_how_to_get(platform)} Or set hardware.platform: auto."
    )


def _how_to_get(platform: str) -> str:
    allowed = os.environ.get("JAX_PLATFORMS")
    if allowed and platform not in allowed.replace("cuda", "gpu"):
        return f"JAX_PLATFORMS={allowed} hides any other: unset it."
    install = f'run `pip install "{_PACKAGES.get(platform, "jax")}=={jax.__version__}"`'
    if platform == "gpu" and (gpu := unused_gpu()):
        return f"This machine has a {gpu}: {install}."
    return (
        f"On Colab, pick a {platform.upper()} under Runtime > Change runtime type; on Kaggle, "
        f"under Settings > Accelerator; elsewhere, {install}."
    )


def unused_gpu() -> str | None:
    """The name of a GPU that the driver sees while JAX has only the CPU."""
    is_idle = jax.default_backend() == "cpu"
    return _first_gpu(os.environ.get("CUDA_VISIBLE_DEVICES")) if is_idle else None


@cache
def _first_gpu(allowed: str | None) -> str | None:
    """Asked once for each choice of GPUs, so that a driver that hangs is waited for once."""
    return next((gpu.name for gpu in visible_gpus()), None)


def _count(devices: Sequence[jax.Device]) -> str:
    platform, kind = devices[0].platform, devices[0].device_kind
    counted = f"{len(devices)} {platform.upper()} device{'s' if len(devices) > 1 else ''}"
    return counted if kind == platform else f"{counted} ({kind})"


def describe(devices: Sequence[jax.Device]) -> str:
    """Such as `Using 8 TPU devices (TPU v5 lite).`"""
    hosts = len({device.process_index for device in devices})
    return f"Using {_count(devices)}{f' on {hosts} hosts' if hosts > 1 else ''}."


def device_report(devices: Sequence[jax.Device] | None = None) -> dict[str, Any]:
    """What `jaxtrain devices` prints. A reading that is unavailable is left out."""
    if not backends_are_initialized():
        set_gpu_flags()
    devices = devices or _find_devices("auto")
    local = [device for device in devices if device.process_index == jax.process_index()]
    gpus = visible_gpus() if devices[0].platform == "gpu" else []
    readings = []
    for device in local:
        stats, index = device.memory_stats() or {}, device.local_hardware_id or 0
        numbers = {
            "bytes_in_use": stats.get("bytes_in_use"),
            "peak_bytes_in_use": stats.get("peak_bytes_in_use"),
            "bytes_limit": stats.get("bytes_limit"),
            "utilisation": gpus[index].utilisation if index < len(gpus) else None,
        }
        known = {name: n for name, n in numbers.items() if n is not None and n >= 0}
        readings.append({"name": str(device), **known})
    report = {
        "platform": devices[0].platform,
        "kind": devices[0].device_kind,
        "count": len(devices),
        "hosts": jax.process_count(),
        "names": [str(device) for device in devices],
        "precisions": native_precisions(devices[0]),
        "devices": readings,
        "host_memory": {"bytes_in_use": psutil.Process().memory_info().rss, "bytes_limit": _ram()},
    }
    gpu = unused_gpu()
    return report | {"unused_gpu": gpu} if gpu else report


def memory_limit(devices: Sequence[jax.Device], setting: str) -> int:
    """The bytes a plan may use on each device. `setting` is `hardware.memory_limit`.

    Every host gets the main host's answer, so that all choose the same plan.
    """
    local = [device for device in devices if device.process_index == jax.process_index()]
    capacity = _capacity(local)
    if setting != "auto":
        wanted = parse_size(setting)
        return from_main(min(wanted, capacity or wanted))
    # The CPU's devices share the host's memory with the data and with Python.
    return from_main(int(capacity * PLANNED_SHARE if capacity else _ram() * 0.8 / len(local)))


def _capacity(devices: Sequence[jax.Device]) -> int | None:
    """Less what is in use, such as an earlier model in the same notebook."""
    stats = [device.memory_stats() or {} for device in devices]
    if min(each.get("bytes_limit", -1) for each in stats) > 0:
        return max(min(each["bytes_limit"] - each.get("bytes_in_use", 0) for each in stats), 1)
    chip = find_chip(devices[0].device_kind)
    return int(chip.memory * (GPU_SHARE if devices[0].platform == "gpu" else 1)) if chip else None


def free_host_memory() -> int:
    return min(psutil.virtual_memory().available, _ram() - psutil.Process().memory_info().rss)


def _ram() -> int:
    """The host's memory, or the container's if that is less."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
