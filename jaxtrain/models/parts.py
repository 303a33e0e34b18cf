"""The small parts that every built-in model shares."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxtrain.hardware.dropout import dropout
from jaxtrain.hardware.sharding import keep_rows

RowMask = Bool[Array, " rows"] | None
"""Which rows are real. Filler rows complete a short batch, and BatchNorm must not count them."""


class Tokens(NamedTuple):
    """Rows of tokens. Each row holds one text or several, end to end, and then padding."""

    ids: Int[Array, "rows length"]
    segments: Int[Array, "rows length"]
    """Which text of its row a token is from, counted from 1. Padding is 0."""
    positions: Int[Array, "rows length"]
    """Starts again from 0 with each text."""
    types: Int[Array, "rows length"] | None = None
    """Which half of a pair a token is from."""
    reads: Int[Array, "rows slots"] | None = None
    """The places in each row that the head reads. None means all of them."""


def read_slots(
    hidden: Float[Array, "rows length width"], reads: Int[Array, "rows slots"] | None
) -> Float[Array, "rows slots width"]:
    return hidden if reads is None else jnp.take_along_axis(hidden, reads[..., None], axis=1)


class Network(nnx.Module):
    """A backbone that gives features, and a head that turns them into a task's outputs."""

    def __init__(self, backbone: nnx.Module, head: nnx.Module) -> None:
        self.backbone: Any = backbone
        self.head: Any = head

    def __call__(
        self, inputs: Float[Array, "rows ..."] | Tokens, mask: RowMask = None
    ) -> Float[Array, "rows *slots outputs"]:
        return self.head(self.backbone(inputs, mask))


class Dropout(nnx.Module):
    """`nnx.Dropout` with cheaper masks."""

    def __init__(self, rate: float, rngs: nnx.Rngs) -> None:
        self.rate = rate
        self.deterministic = False  # Module.train() and Module.eval() set this.
        self.stream = rngs.dropout.fork() if rate else None

    def key(self) -> PRNGKeyArray | None:
        """A fresh key, or None if nothing is to be dropped."""
        return None if self.deterministic or self.stream is None else self.stream()

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        key = self.key()
        return x if key is None else dropout(x, key, self.rate)


class BatchNorm(nnx.BatchNorm):
    """BatchNorm over the real rows, with PyTorch's momentum and epsilon."""

    def __init__(self, channels: int, rngs: nnx.Rngs) -> None:
        super().__init__(channels, momentum=0.9, epsilon=1e-5, rngs=rngs)

    def __call__(  # type: ignore[override]
        self, x: Float[Array, "rows ... channels"], mask: RowMask = None
    ) -> Float[Array, "rows ... channels"]:
        where = None if mask is None else mask.reshape(-1, *[1] * (x.ndim - 1))
        return super().__call__(x, mask=where)


class Blocks(nnx.Module):
    """Blocks in a row. With `remat`, the backward pass recomputes each instead of storing it."""

    def __init__(self, blocks: Iterable[nnx.Module]) -> None:
        self.layers: list[Any] = nnx.data(list(blocks))
        self.remat = False  # Set from the memory plan.

    def call(self, block: Any, *args: Any) -> Any:
        def run(module: Any, x: Array, *context: Any) -> Any:
            return keep_rows(module(keep_rows(x), *context))

        return (nnx.remat(run) if self.remat else run)(block, *args)

    def __call__(self, x: Float[Array, "rows ..."], *context: Any) -> Float[Array, "rows ..."]:
        for block in self.layers:
            x = self.call(block, x, *context)
        return x
