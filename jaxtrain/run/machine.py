"""The devices that a run has, and how it computes on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jaxtrain.config.schema import HardwareConfig, Precision
from jaxtrain.hardware.attention import choose_kernel
from jaxtrain.hardware.devices import memory_limit
from jaxtrain.hardware.sharding import make_mesh
from jaxtrain.training.compiler import Compiler
from jaxtrain.training.stopwatch import Stopwatch


@dataclass(frozen=True)
class Machine:
    compiler: Compiler
    memory_limit: int
    """Bytes on each device."""

    @classmethod
    def of(
        cls,
        devices: Sequence[jax.Device],
        hardware: HardwareConfig,
        precision: Precision,
        attends: bool,
        stopwatch: Stopwatch,
    ) -> "Machine":
        mesh = make_mesh(devices, hardware.tensor_parallel)
        kernel = choose_kernel(devices, precision) if attends else "xla"
        compiler = Compiler(mesh, precision, kernel, stopwatch)
        return cls(compiler, memory_limit(devices, hardware.memory_limit))

    @property
    def device(self) -> jax.Device:
        return self.compiler.mesh.devices.flat[0]
