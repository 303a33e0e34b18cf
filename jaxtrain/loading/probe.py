"""Tells what a function computes, whatever its text.

A hash of its trace is quick, but another JAX traces the same code differently. What it gives for
made-up arguments is the same anywhere, but needs a compilation. So a `Fingerprint` holds both.
"""

import hashlib
import logging
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.extend.random import define_prng_impl

from jaxtrain.run_dir.formats import Fingerprint, Rows
from jaxtrain.versions import tracing_libraries

logger = logging.getLogger(__name__)

_MOST_WEIGHTS, _MOST_BYTES, _MOST_FLOPS = 5 * 10**7, 10**9, 10**11
"""Beyond these, a trial would take too much of the host's memory or time."""
_FEW_FLOPS = 10**8
"""Up to here compiling is most of the cost. A larger function gets only the first two trials."""
_RANGES = (0, 1), (-1e6, 1e6), (-3, 3), (-30, 30), (-1, 1)
"""Of the inputs in each trial. Some code needs them positive, and some differs only far from 0, as
a clip does on a table that is not scaled."""
_UNOPTIMISED: dict[str, Any] = {"xla_backend_optimization_level": 0}
_PERIOD = 10007
"""Made-up values repeat after this many, so that a large weight costs no more than a copy."""
_NARROW = {np.dtype(np.float16), np.dtype(jnp.bfloat16)}

Arguments = Callable[[int, tuple[float, float]], Any]
"""Made-up ones, from a trial's number and the range of its inputs."""


@dataclass(eq=False)
class Probe:
    traces: Sequence[ClosedJaxpr]
    arrays: Any
    """The shapes of what a run stores for the function. These may never change."""
    function: Callable[..., tuple[Any, ...]]
    """What a trial runs. Each of its results is compared on its own scale."""
    arguments: Arguments
    weights: int = 0
    """How many numbers a trial is given."""
    rounding: float = 2e-5
    """The share by which the results may always differ."""
    rows: Rows = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Without its numbers."""
        operations = self._reading.operations.copy()
        # It changes no result of a trial, so it counts among the constants.
        stops = operations.pop("stop_gradient", 0)
        arrays = [
            (jax.tree_util.keystr(path, simple=True, separator="/"), leaf.shape)
            for path, leaf in jax.tree.leaves_with_path(self.arrays)
        ]
        return Fingerprint(
            arrays=_hash(arrays),
            trace=self._reading.hash,
            operations=_hash(sorted(operations.items())),
            constants=[*sorted(self._reading.constants), stops],
            setup=f"{tracing_libraries()}, {jax.device_count()} {jax.default_backend()}",
            rows=self.rows,
        )

    @cached_property
    def numbers(self) -> list[list[float]] | None:
        """For each result of each trial, its margin and some sums. None if they cannot be had."""
        if self.weights > _MOST_WEIGHTS:
            return None
        try:
            return [*self._trials()] or None
        except Exception:  # Such as a kernel that only an accelerator has.
            logger.debug("A trial failed.", exc_info=True)
            return None

    def matches(self, was: Fingerprint) -> bool | None:
        """Whether it computes what `was` was taken from. None if there is no telling."""
        now = self.fingerprint
        if now.arrays != was.arrays:
            return False
        if self.traces_like(was):
            return True
        is_same_setup = now.setup == was.setup
        # A trial may never reach a threshold, or feel an epsilon.
        if is_same_setup and now.operations == was.operations and not self._has_constants_of(was):
            return False
        if not (was.numbers and self.numbers):
            return False if is_same_setup else None
        # Layers that now compute in 16 bits widen the margin, but only so far.
        return all(
            math.dist(old, new) <= max(margin, min(new_margin, 0.1 * math.hypot(*old)))
            for (margin, *old), (new_margin, *new) in zip(was.numbers, self.numbers, strict=False)
        )

    def traces_like(self, was: Fingerprint) -> bool:
        return self.fingerprint.trace == was.trace and self._has_constants_of(was)

    def _has_constants_of(self, was: Fingerprint) -> bool:
        """Another CPU may round a table of sines otherwise."""
        old, new = was.constants, self.fingerprint.constants
        return len(old) == len(new) and np.allclose(old, new, rtol=1e-5, atol=0)

    @cached_property
    def _reading(self) -> "_Reading":
        return _Reading(self.traces)

    def _trials(self) -> Iterator[list[float]]:
        """On the CPU, in true float32, where they take no memory from a model that trains."""
        first = self.arguments(0, _RANGES[0])
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            lowered = jax.jit(self.function).lower(*first)
            if (flops := (lowered.cost_analysis() or {}).get("flops", 0)) > _MOST_FLOPS:
                return
            is_small = flops < _FEW_FLOPS
            run = lowered.compile(_UNOPTIMISED if is_small else None)
        if (memory := run.memory_analysis()) and memory.temp_size_in_bytes > _MOST_BYTES:
            return
        step, rounding = (1e-3, 5e-3) if self._reading.is_narrow else (1e-6, self.rounding)
        for trial, span in enumerate(_RANGES if is_small else _RANGES[:2]):
            arguments = self.arguments(trial, span) if trial else first
            results = [*map(_flat, run(*arguments))]
            # How far rounding can move a result shows when the arguments move by as much.
            moved = map(_flat, run(*jax.tree.map(partial(_nudged, step), arguments)))
            for result, other in zip(results, moved, strict=True):
                noise, size = np.linalg.norm(result - other), np.linalg.norm(result)
                sums = (result @ made_up(name, result.shape, -1, 1) for name in "abc")
                yield [float(5 * noise + rounding * size), *map(float, sums)]


class _Reading:
    """What traces hold, but for names, places in files, and whatever no output needs."""

    def __init__(self, traces: Sequence[ClosedJaxpr]) -> None:
        self.operations, self.constants, self.is_narrow = Counter[str](), set[float](), False
        self._hashes: dict[int, str] = {}
        self.hash = _hash(self._setting(traces))

    def _program(self, jaxpr: Jaxpr) -> str:
        if known := self._hashes.get(id(jaxpr)):  # Each use of a jitted function has the same one.
            return known
        places = {id(v): n for n, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def operand(value: Any) -> object:
            return self._constant(value.val) if isinstance(value, Literal) else places[id(value)]

        lines: list[object] = []
        for equation in needed(jaxpr):
            name, params = equation.primitive.name, equation.params
            settings = [self._setting(params[key]) for key in sorted(params) if key != "name"]
            lines.append((name, *map(operand, equation.invars), settings))
            self.operations[name] += 1
            for value in equation.outvars:
                places[id(value)] = len(places)
                self.is_narrow |= getattr(value.aval, "dtype", None) in _NARROW
        self._hashes[id(jaxpr)] = _hash([lines, *map(operand, jaxpr.outvars)])
        return self._hashes[id(jaxpr)]

    def _setting(self, value: Any) -> object:
        if isinstance(value, ClosedJaxpr):
            return self._program(value.jaxpr), *map(self._constant, value.consts)
        if isinstance(value, Jaxpr):
            return self._program(value)
        if isinstance(value, tuple | list):
            return [*map(self._setting, value)]
        is_plain = isinstance(value, int | float | str | Enum | np.dtype | np.generic)
        return str(value) if is_plain else None

    def _constant(self, value: Any) -> str:
        if jax.dtypes.issubdtype(getattr(value, "dtype", int), jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        try:
            array = np.asarray(value)
            sample = _flat(array.flat[:: array.size // 2**16 + 1])
        except (TypeError, ValueError):  # It holds no numbers, as an integer's gradient does not.
            return ""
        if not array.ndim:
            self.constants.add(sample.item())
            return str(array)
        # With no negative terms, the sum is as exact as they are.
        self.constants.add(float((abs(sample) + sample / 2) @ made_up("", sample.shape, 1, 2)))
        return str(zlib.crc32(array.tobytes()) if array.dtype.kind in "biu" else array.shape)


def needed(jaxpr: Jaxpr) -> list[Any]:
    """The equations that its outputs depend on."""
    wanted, found = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        # A kernel has no outputs: it writes to references.
        writes = equation.effects and not equation.primitive.name.startswith(("debug_", "io_"))
        if writes or wanted.intersection(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            found.append(equation)
    return found[::-1]


def made_up(name: str, shape: Sequence[int], low: float, high: float) -> np.ndarray:
    """The same in any version of NumPy, which only its raw bits promise."""
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(min(math.prod(shape), _PERIOD))
    return np.resize((low + (high - low) * (bits / 2**64)).astype(np.float32), shape)


def fixed_key() -> jax.Array:
    """Its draws depend on their shape alone, as each Flax may derive a layer's keys otherwise."""
    return jax.random.key(0, impl=_FIXED)


def _fixed_bits(key: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
    # The first is the middle of the range, which a sampler that rejects draws accepts.
    index = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    bits = (index * index * np.uint32(0x9E3779B1) + np.uint32(0x88888888)) >> max(32 - width, 0)
    return bits.astype(f"uint{width}") << max(width - 32, 0)


_FIXED = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.zeros(2, np.uint32),
    split=lambda key, shape: jnp.zeros((*shape, 2), np.uint32),
    fold_in=lambda key, data: key,
    random_bits=_fixed_bits,
    name="fixed",
)


def _nudged(step: float, x: np.ndarray) -> np.ndarray:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return np.asarray(x * made_up("nudge", x.shape, 1 - step, 1 + step), x.dtype)


def _flat(tree: Any) -> np.ndarray:
    parts = [np.asarray(leaf).real.astype(np.float64).ravel() for leaf in jax.tree.leaves(tree)]
    return np.nan_to_num(np.concatenate([[], *parts]), posinf=1e30, neginf=-1e30)


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
