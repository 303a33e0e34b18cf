"""The devices that a run has, and how it computes on them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jaxtrain.config.schema import HardwareConfig, Precision
from jaxtrain.hardware.attention import choose_kernel
from jaxtrain.hardware.devices import memory_limit
from jaxtrain.hardware.sharding import make_mesh
from jaxtrain.training.compiler import Compiler
from jaxtrain.training.stopwatch import Stopwatch

_AMPLE_TOKENS_PER_CORE = 512


@dataclass(frozen=True)
class Machine:
    compiler: Compiler
    memory_limit: int
    """Bytes on each device."""
    ample_tokens: int | None = None
    """Tokens in a pass beyond which it gets no faster. None if there is no such limit."""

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
        cores = os.cpu_count() or 1
        ample = cores * _AMPLE_TOKENS_PER_CORE if devices[0].platform == "cpu" else None
        return cls(compiler, memory_limit(devices, hardware.memory_limit), ample)

    @property
    def device(self) -> jax.Device:
        return self.compiler.mesh.devices.flat[0]
