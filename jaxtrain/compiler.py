"""Ahead-of-time compilation, so that memory is known and time is counted before anything runs."""

import hashlib
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import jax
from jax.sharding import Mesh
from jax.stages import Compiled

from jaxtrain.config.schema import HardwareConfig, Precision
from jaxtrain.config.units import parse_size
from jaxtrain.data.streams import Batch
from jaxtrain.hardware.attention import choose_kernel, using_kernel
from jaxtrain.hardware.chips import CHIPS, Chip, find_chip
from jaxtrain.hardware.devices import free_host_memory, memory_limit
from jaxtrain.hardware.jax_internals import leave_narrow_products_at_default
from jaxtrain.hardware.precision import choose_precision, matmul_precision, wider
from jaxtrain.hardware.sharding import batch_sharding, make_mesh, state_shardings
from jaxtrain.hardware.stopwatch import Stopwatch
from jaxtrain.hardware.targets import Target, find_target
from jaxtrain.kernels.context import active_platform, active_precision, wide_range
from jaxtrain.kernels.fused import Kernel

_UNKNOWN_CHIP = CHIPS["L4"]
_ROOM_FOR_TWO_BYTES = 12 * 10**9
"""For an accelerator, a compilation takes gigabytes of host memory, while the weights load."""
_ONE_ORDER: dict[str, Any] = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
"""Otherwise CPU devices may enter two collectives in opposite orders, and wait for ever."""
_SMALL_TILES: dict[str, Any] = {"xla_tpu_scoped_vmem_limit_kib": "6144"}
"""The TPU compiler unrolls each operation over a tile as large as this memory allows. With less,
it writes half the code in a third of the time, and the program is about a fifth slower."""


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def total_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def abstract(tree: Any, shardings: Any) -> Any:
    """The shapes and dtypes of `tree`, placed by `shardings`."""
    return jax.tree.map(
        lambda leaf, where: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where),
        tree,
        shardings,
    )


def program_name(kind: str, batch: Batch) -> str:
    shapes = ("x".join(map(str, batch.streams[name].shape)) for name in sorted(batch.streams))
    return ", ".join([kind, *shapes])


def rehearsed_target() -> Target | None:
    """The accelerator whose programs the devices here are to run, as a trial of them."""
    name = os.environ.get("JAXTRAIN_REHEARSE")
    return find_target(name) if name else None


def first_precision(
    hardware: HardwareConfig,
    devices: Sequence[jax.Device],
    is_table_model: bool = False,
    target: Target | None = None,
) -> Precision:
    target = target or rehearsed_target()
    of_target = target.precision if target else None
    return choose_precision(hardware.precision, devices, is_table_model, of_target)


@dataclass(eq=False)
class Program:
    """A function that is being compiled on another thread. Using it waits for that."""

    name: str
    future: Future[Compiled]
    stopwatch: Stopwatch
    obstacles: set[str]
    """What kept the fused attention kernel out of it."""
    seconds: float = 0.0
    """CPU time to trace and compile it, if the compiler is `timed`."""

    @cached_property
    def compiled(self) -> Compiled:
        with self.stopwatch.phase("compile"):
            return self.future.result()

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)


class SharedPrograms:
    """What one run hands to the next in a process, as folds and sweeps do.

    A program is keyed by its whole text, so a run can never get one that differs from its own.
    """

    def __init__(self) -> None:
        self._earlier: dict[Hashable, Future[Compiled]] = {}
        self._used: dict[Hashable, Future[Compiled]] = {}

    def next_run(self) -> None:
        """Drops the programs that the last run to compile anything did not use."""
        if self._used:
            self._earlier, self._used = self._used, {}

    def get(self, key: Hashable, start: Callable[[], Future[Compiled]]) -> Future[Compiled]:
        known = self._used.get(key) or self._earlier.get(key)
        self._used[key] = known if known and not known.cancelled() else start()
        return self._used[key]


@dataclass(frozen=True)
class Compiler:
    """Compiles for one set of devices, in one precision."""

    mesh: Mesh
    precision: Precision
    kernel: Kernel
    platform: str
    """The platform to write programs for: the mesh's, unless it stands in for other devices."""
    chip: Chip | None
    """The accelerator that shapes and loops are chosen for. None on the CPU."""
    memory_limit: int
    """Bytes on each device."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    wide_range: bool = False
    """For a model that overflows float16: some layers keep their values in float32."""
    timed: bool = False
    """Compile one program at a time, so that the process's CPU time is that program's."""
    shared: SharedPrograms | None = None

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        """No more than two, since each compilation already uses several cores."""
        has_room = self.platform == "cpu" or free_host_memory() >= _ROOM_FOR_TWO_BYTES
        return ThreadPoolExecutor(2 if has_room else 1, "jaxtrain-compile")

    @classmethod
    def for_devices(
        cls,
        devices: Sequence[jax.Device],
        hardware: HardwareConfig,
        precision: Precision,
        attends: bool,
        **options: Any,
    ) -> Self:
        mesh, target = make_mesh(devices, hardware.tensor_parallel), rehearsed_target()
        platform = (target or devices[0]).platform
        kind = target.kind if target else devices[0].device_kind
        kernel: Kernel = "xla"
        if attends and hardware.attention == "auto":
            interpreted = target and platform == "tpu" and precision == "bfloat16"
            kernel = "splash" if interpreted else choose_kernel(devices, precision)
        chip = None if platform == "cpu" else find_chip(kind) or _UNKNOWN_CHIP
        limit = memory_limit(devices, hardware.memory_limit)
        return cls(mesh, precision, kernel, platform, chip, limit, **options)

    @classmethod
    def for_target(
        cls,
        target: Target,
        devices: Sequence[jax.Device],
        hardware: HardwareConfig,
        precision: Precision,
        kernel: Kernel,
    ) -> Self:
        """For devices that are not here. `devices` stand in for them."""
        mesh, setting = make_mesh(devices, hardware.tensor_parallel), hardware.memory_limit
        limit = target.memory if setting == "auto" else min(parse_size(setting), target.memory)
        return cls(mesh, precision, kernel, target.platform, CHIPS[target.kind], limit, timed=True)

    def widened(self, has_wide_range: bool) -> Self:
        """For a model that has overflowed this one's float16, and may have a wide range to try."""
        if wider(has_wide_range and not self.wide_range) == "float16":
            return replace(self, wide_range=True)
        return replace(self, precision="float32", wide_range=False, kernel="xla")

    @property
    def device(self) -> jax.Device:
        return self.mesh.devices.flat[0]

    @contextmanager
    def tracing(self) -> Iterator[set[str]]:
        """Traces with these devices' settings. Yields what rules out the fused attention kernel."""
        with (
            matmul_precision("float32"),  # For what is float32, in a 16-bit run too.
            active_precision(self.precision),
            wide_range(self.wide_range),
            active_platform(self.platform),
            using_kernel(self.kernel, self.mesh) as obstacles,
        ):
            yield obstacles

    def compile(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        outputs: Any,
        donate: tuple[int, ...] = (),
        name: str | None = None,
        small_tiles: bool = False,
    ) -> Program:
        """`arguments` are arrays or abstract ones; `outputs` says where the results live.

        Tracing is Python, and happens here. The compiler proper leaves this thread free.
        """
        began = time.process_time()
        lowered, obstacles = self.lower(function, arguments, outputs, donate)
        options = _SMALL_TILES if small_tiles and self.device.platform == "tpu" else {}
        if self.device.platform == "cpu" and self.mesh.size > 1:
            options = _ONE_ORDER
        start = partial(self._threads.submit, _compile, lowered, options)
        if self.shared:
            text = hashlib.sha256(lowered.as_text().encode()).digest()
            future = self.shared.get((text, lowered.in_tree, lowered.out_tree, *options), start)
        else:
            future = start()
        program = Program(name or function.__name__, future, self.stopwatch, obstacles)
        if self.timed:
            future.exception()
            program.seconds = time.process_time() - began
        return program

    def lower(
        self, function: Callable[..., Any], arguments: Any, outputs: Any, donate: tuple[int, ...]
    ) -> tuple[Any, set[str]]:
        jitted = jax.jit(function, out_shardings=outputs, donate_argnums=donate)
        with self.stopwatch.phase("compile"), self.tracing() as obstacles:
            lowered = jitted.lower(*abstract(arguments, shardings_of(arguments)))
            if self.precision != "float32":
                leave_narrow_products_at_default(lowered)
        return lowered, obstacles

    def close(self) -> None:
        """Drops the programs that are not yet begun, or the process would wait for them to exit."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def as_state(self, tree: Any, fsdp: bool) -> Any:
        return abstract(tree, state_shardings(tree, self.mesh, fsdp))

    def as_batch(self, batch: Batch, stack: int = 0) -> Batch:
        """An abstract batch, with its rows shared out; or this many, along a new first axis."""
        sharding, steps = batch_sharding(self.mesh, int(stack > 0)), (stack,) if stack else ()
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*steps, *x.shape), x.dtype, sharding=sharding), batch
        )


def _compile(lowered: Any, options: dict[str, Any]) -> Compiled:
    if options:
        try:
            return lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            # A kernel may need larger tiles, or a later XLA may lack the option.
            if not any(word in str(error).lower() for word in ("vmem", *options)):
                raise
    return lowered.compile()
