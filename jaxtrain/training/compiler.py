"""Ahead-of-time compilation, so that memory is known and time is counted before anything runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh
from jax.stages import Compiled

from jaxtrain.config.schema import Precision
from jaxtrain.hardware.attention import Kernel, using_kernel
from jaxtrain.hardware.precision import matmul_precision
from jaxtrain.hardware.sharding import batch_sharding, state_shardings
from jaxtrain.training.stopwatch import Stopwatch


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


@dataclass(frozen=True)
class Compiler:
    mesh: Mesh
    precision: Precision
    kernel: Kernel
    stopwatch: Stopwatch

    def compile(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        outputs: Any,
        donate: tuple[int, ...] = (),
    ) -> Compiled:
        """`arguments` are arrays or abstract ones; `outputs` says where the results live."""
        jitted = jax.jit(function, out_shardings=outputs, donate_argnums=donate)
        with (
            self.stopwatch.phase("compile"),
            matmul_precision(self.precision),
            using_kernel(self.kernel, self.mesh),
        ):
            return jitted.lower(*abstract(arguments, shardings_of(arguments))).compile()

    def as_state(self, tree: Any, fsdp: bool) -> Any:
        return abstract(tree, state_shardings(tree, self.mesh, fsdp))

    def as_batch(self, batch: Any, axis: int = 0) -> Any:
        return abstract(batch, dict.fromkeys(batch, batch_sharding(self.mesh, axis)))
