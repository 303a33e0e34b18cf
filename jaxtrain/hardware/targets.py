"""Accelerators that a run can be planned for without having one."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

import jax

from jaxtrain.config.schema import Precision
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hardware.chips import CHIPS
from jaxtrain.hardware.devices import GPU_SHARE, PLANNED_SHARE
from jaxtrain.hardware.gpus import target_config
from jaxtrain.hardware.jax_internals import assume_default_layouts


@dataclass(frozen=True)
class Target:
    platform: str
    kind: str
    """A key of `CHIPS`."""
    count: int
    precision: Precision
    topology: str | None = None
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


def tpu_devices(target: Target | str) -> list[jax.Device]:
    """Devices that can be compiled for, but not run on.

    Call this in a child process started with `tpu_environment()`: an old libtpu may crash.
    """
    from jax.experimental import topologies

    target = find_target(target) if isinstance(target, str) else target
    if target.topology is None:
        raise ValueError(f"{target.kind} is not a TPU")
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


def gpu_devices(target: Target | str) -> list[jax.Device]:
    """The same for GPUs, in a child process started with `gpu_environment()`."""
    from jax.experimental import topologies

    target = find_target(target) if isinstance(target, str) else target
    try:
        topology = topologies.get_topology_desc(
            platform="cuda",
            topology=f"1x1x{target.count}",
            target_config=target_config(target.kind),
        )
    except RuntimeError as error:
        raise JaxtrainError(f"The GPU compiler did not start ({error}).") from error
    return list(topology.devices)


def has_tpu_compiler() -> bool:
    return bool(find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH"))


def has_gpu_compiler() -> bool:
    return any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
