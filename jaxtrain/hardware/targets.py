"""Accelerators that a run can be planned for without having one."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import jax

from jaxtrain.config.schema import Precision
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hardware.chips import CHIPS
from jaxtrain.hardware.devices import GPU_SHARE, PLANNED_SHARE
from jaxtrain.hardware.jax_internals import assume_default_layouts

KIB = 1024


@dataclass(frozen=True)
class Target:
    platform: str
    kind: str
    """A key of `CHIPS`."""
    count: int
    precision: Precision
    topology: str = ""
    """The TPU compiler's name for it."""

    @property
    def memory(self) -> int:
        """The bytes that a plan may use on each device."""
        share = PLANNED_SHARE * (GPU_SHARE if self.platform == "gpu" else 1)
        return int(CHIPS[self.kind].memory * share)


TARGETS = {
    "v5e-1": Target("tpu", "TPU v5 lite", 1, "bfloat16", "v5e:1x1"),
    "v5e-8": Target("tpu", "TPU v5 lite", 8, "bfloat16", "v5e:2x4"),
    "v6e-1": Target("tpu", "TPU v6 lite", 1, "bfloat16", "v6e:1x1"),
    "t4": Target("gpu", "T4", 1, "float16"),
    "t4x2": Target("gpu", "T4", 2, "float16"),
    "l4": Target("gpu", "L4", 1, "bfloat16"),
    "a100": Target("gpu", "A100", 1, "bfloat16"),
    "h100": Target("gpu", "H100 HBM3", 1, "bfloat16"),
}


class Card(NamedTuple):
    """What the GPU compiler must be told of a card that is not there.

    From NVIDIA's data sheets, and the CUDA guide's table of compute capabilities.
    """

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    lanes: int
    """Float32 units in each multiprocessor. The next two are for each, too."""
    threads: int
    shared_kib: int
    l2_mib: int
    gigahertz: float


# Keys are those of `CHIPS`.
CARDS = {
    "T4": Card("Tesla T4", (7, 5), 40, 64, 1024, 64, 4, 1.59),
    "L4": Card("NVIDIA L4", (8, 9), 58, 128, 1536, 100, 48, 2.04),
    "A100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 2048, 164, 40, 1.41),
    "H100 HBM3": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, 228, 50, 1.98),
}


def find_target(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise UserError(f"There is no target {name!r}. Choose from: {', '.join(TARGETS)}.")
    return TARGETS[name.lower()]


# A program compiled for absent devices can be written to the cache but not read back.
_NO_DEVICES = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}


def tpu_environment() -> dict[str, str]:
    """Variables for a process that loads the TPU compiler and must not look for a real TPU."""
    return _NO_DEVICES | {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # libtpu's lock guards chips, and none is opened.
        "TPU_LOG_DIR": "disabled",
    }


def gpu_environment() -> dict[str, str]:
    """Variables for a process that loads the GPU compiler and must not open a real GPU."""
    return _NO_DEVICES | {
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",  # It asks for libraries that only running needs.
        # Autotuning times kernels on the card, and JAX 0.7.2 fails if it cannot.
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip(),
    }


def tpu_devices(target: Target) -> list[jax.Device]:
    """Devices that can be compiled for, but not run on.

    Call this in a child process started with `tpu_environment()`: an old libtpu may crash.
    """
    from jax.experimental import topologies

    try:
        topology = topologies.get_topology_desc(
            target.topology,
            platform="tpu",
            chip_config_name="default",
            chips_per_host_bounds=(1, 1, 1) if target.count == 1 else (2, 2, 1),
            num_slices=1,
            wrap=(False,) * 3,
        )
    except RuntimeError as error:
        raise JaxtrainError(
            f"The TPU compiler did not start ({error}). Run `pip install libtpu`."
        ) from error
    assume_default_layouts()
    return list(topology.devices)


def gpu_devices(target: Target) -> list[jax.Device]:
    """The same for GPUs, in a child process started with `gpu_environment()`."""
    from jax.experimental import topologies

    try:
        topology = topologies.get_topology_desc(
            platform="cuda",
            topology=f"1x1x{target.count}",
            target_config=_gpu_config(target.kind),
        )
    except RuntimeError as error:
        raise JaxtrainError(f"The GPU compiler did not start ({error}).") from error
    return list(topology.devices)


def _gpu_config(kind: str) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    card, chip = CARDS[kind], CHIPS[kind]
    major, minor = card.capability
    reserved_kib = 1 if major >= 8 else 0  # CUDA keeps this much of each block's shared memory.
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 19 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {card.multiprocessors}
          fpus_per_core: {card.lanes}
          clock_rate_ghz: {card.gigahertz}
          device_memory_size: {chip.memory}
          memory_bandwidth: {int(chip.bandwidth)}
          l2_cache_size: {card.l2_mib * KIB * KIB}
          shared_memory_per_core: {card.shared_kib * KIB}
          shared_memory_per_block: {48 * KIB}
          shared_memory_per_block_optin: {(card.shared_kib - reserved_kib) * KIB}
          registers_per_core_limit: {64 * KIB}
          registers_per_block_limit: {64 * KIB}
          threads_per_core_limit: {card.threads}
          threads_per_block_limit: 1024
          threads_per_warp: 32
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}
    """


def has_tpu_compiler() -> bool:
    return bool(find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH"))


def has_gpu_compiler() -> bool:
    return any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
