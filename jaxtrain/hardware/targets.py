"""Accelerators that a run can be planned for without having one."""

from dataclasses import dataclass

import jax

from jaxtrain.config.schema import Precision
from jaxtrain.errors import JaxtrainError, UserError, did_you_mean
from jaxtrain.hardware.chips import CHIPS
from jaxtrain.hardware.devices import GPU_SHARE, PLANNED_SHARE
from jaxtrain.hardware.kernels import kernel_flops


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

    @property
    def peak_flops(self) -> float:
        return CHIPS[self.kind].peak_flops


TARGETS = {
    "v5e-1": Target("tpu", "TPU v5 lite", 1, "bfloat16", "v5e:1x1"),
    "v5e-8": Target("tpu", "TPU v5 lite", 8, "bfloat16", "v5e:2x4"),
    "v6e-1": Target("tpu", "TPU v6 lite", 1, "bfloat16", "v6e:1x1"),
    "t4": Target("gpu", "T4", 1, "float16"),
    "l4": Target("gpu", "L4", 1, "bfloat16"),
    "a100": Target("gpu", "A100", 1, "bfloat16"),
}


def find_target(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise UserError(f"There is no target {name!r}. {did_you_mean(name.lower(), TARGETS)}")
    return TARGETS[name.lower()]


def tpu_environment() -> dict[str, str]:
    """Variables for a process that loads the TPU compiler and must not look for a real TPU."""
    return {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # libtpu's lock guards chips, and none is opened.
        "TPU_LOG_DIR": "disabled",
        # A program compiled for absent devices can be written to the cache but not read back.
        "JAX_ENABLE_COMPILATION_CACHE": "false",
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
    return list(topology.devices)


def estimated_seconds(compiled: jax.stages.Compiled, target: Target | None = None) -> float | None:
    """The TPU compiler's best case for one call, with a loop's body counted once.

    The compiler has no figure for Splash. With a `target`, its arithmetic is added at peak rate.
    """
    seconds = (compiled.cost_analysis() or {}).get("optimal_seconds", 0)
    if seconds <= 0:
        return None
    return seconds + (kernel_flops(compiled) / target.peak_flops if target else 0)
