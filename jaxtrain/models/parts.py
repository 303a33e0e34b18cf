"""The small parts that every built-in model shares."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxtrain.config.model import Pooling
from jaxtrain.data.streams import Tokens
from jaxtrain.hardware.sharding import keep_rows
from jaxtrain.kernels.dropout import dropout, keep_mask
from jaxtrain.kernels.fused import KEPT

RowMask = Bool[Array, " rows"] | None
"""Which rows are real. Filler rows complete a short batch, and BatchNorm must not count them."""


def read_slots(
    hidden: Float[Array, "rows length width"], reads: Int[Array, "rows slots"] | None
) -> Float[Array, "rows slots width"]:
    return hidden if reads is None else jnp.take_along_axis(hidden, reads[..., None], axis=1)


def pooled(
    hidden: Float[Array, "rows length width"], tokens: Tokens, pooling: Pooling
) -> Float[Array, "rows slots width"]:
    """One vector for each text of packed rows, from the vectors of its tokens.

    There is a slot for each of `tokens.reads`, wherever those point. An empty one gives zeros.
    `hidden` holds every token, so it comes from a backbone that was given `reads=None`.
    """
    assert tokens.reads is not None
    segments = tokens.segments
    if pooling == "first":
        segments = jnp.where(tokens.positions == 0, segments, 0)
    elif pooling == "last":
        following = jnp.pad(segments[:, 1:], ((0, 0), (0, 1)))
        segments = jnp.where(following != segments, segments, 0)
    # A product, since a gather's gradient is a scatter, which is slow on a TPU.
    chosen = segments[:, None, :] == jnp.arange(1, tokens.reads.shape[1] + 1)[:, None]
    sums = jnp.einsum(
        "rsl,rlw->rsw",
        chosen.astype(hidden.dtype),
        jnp.where(segments[..., None] > 0, hidden, 0),
        precision=jax.lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )
    return (sums / jnp.maximum(chosen.sum(axis=-1, keepdims=True), 1)).astype(hidden.dtype)


class Network(nnx.Module):
    """A backbone that gives features, and a head that turns them into a task's outputs."""

    def __init__(self, backbone: nnx.Module, head: nnx.Module) -> None:
        self.backbone: Any = backbone
        self.head: Any = head

    def pool(self, hidden: Float[Array, "rows *slots width"]) -> Float[Array, "rows *kept width"]:
        """What the head reads of the backbone's features."""
        return hidden

    def __call__(
        self, inputs: Float[Array, "rows ..."] | Tokens, mask: RowMask = None
    ) -> Float[Array, "rows *slots outputs"]:
        return self.head(self.pool(self.backbone(inputs, mask)))


class _Count(nnx.RngCount):
    def __setitem__(self, index: Any, value: Any) -> None:
        if index is ...:
            self.set_value(value)
        else:
            super().__setitem__(index, value)


def quick_to_trace(stream: nnx.RngStream) -> nnx.RngStream:
    """The same stream. At each draw, Flax 0.12 asks a tracer for its sharding, and JAX answers with
    an error that describes the trace so far: for a deep model, that is seconds of start-up."""
    if hasattr(stream.count, "set_value"):
        stream.count = _Count(stream.count[...], tag=stream.tag)
    return stream


class Dropout(nnx.Module):
    """`nnx.Dropout` with cheaper masks."""

    def __init__(self, rate: float, rngs: nnx.Rngs) -> None:
        self.rate = rate
        self.deterministic = False  # Module.train() and Module.eval() set this.
        self.stream = quick_to_trace(rngs.dropout.fork()) if rate else None

    def key(self) -> PRNGKeyArray | None:
        """A fresh key, or None if nothing is to be dropped."""
        return None if self.deterministic or self.stream is None else self.stream()

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        key = self.key()
        return x if key is None else dropout(x, key, self.rate)


class DropPath(Dropout):
    """Stochastic depth: drops the whole branch for some examples."""

    def __call__(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows ..."]:
        if (key := self.key()) is None:
            return x
        keep = keep_mask(key, (x.shape[0], *[1] * (x.ndim - 1)), self.rate)
        return jnp.where(keep, x / (1 - self.rate), 0)


def rising_rates(last: float, blocks: int) -> list[float]:
    """A `DropPath` rate for each block, from 0 in the first."""
    return [last * index / max(blocks - 1, 1) for index in range(blocks)]


class LayerScale(nnx.Module):
    """A learned factor for each feature. It may be too small for float16, so it gives float32."""

    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width))

    def __call__(self, x: Float[Array, "*shape width"]) -> Float[Array, "*shape width"]:
        return x.astype(jnp.float32) * self.scale[...]


class BatchNorm(nnx.BatchNorm):
    """BatchNorm over the real rows, with PyTorch's momentum and epsilon."""

    def __init__(self, channels: int, rngs: nnx.Rngs) -> None:
        super().__init__(channels, momentum=0.9, epsilon=1e-5, rngs=rngs)

    def __call__(  # type: ignore[override]
        self, x: Float[Array, "rows ... channels"], mask: RowMask = None
    ) -> Float[Array, "rows ... channels"]:
        where = None if mask is None else mask.reshape(-1, *[1] * (x.ndim - 1))
        return super().__call__(x, mask=where)


def kept(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Marks what a loop over blocks stores for its backward pass, which recomputes the rest.

    By default it would store every value, as the compiler cannot see across the two loops.
    """
    return checkpoint_name(x, KEPT)


def call_block(block: Any, x: Float[Array, "rows ..."], *context: Any) -> Float[Array, "rows ..."]:
    return keep_rows(block(keep_rows(x), *context))


class ScannedBlocks(nnx.Module):
    """Like blocks in a row, as a loop over one block whose weights have a leading axis of layers.

    It is compiled once, however deep. Its steps are slower, as no work crosses between layers.
    """

    def __init__(self, blocks: list[Any], remat: bool) -> None:
        """Each of `blocks` holds the stacked weights already, and its own random streams."""
        graph, _, *weights = nnx.split(blocks[0], nnx.RngState, ...)
        streams = [nnx.state(block, nnx.RngState) for block in blocks]
        self.block = nnx.merge(graph, jax.tree.map(lambda *x: jnp.stack(x), *streams), *weights)
        self.block.stand_for(blocks)
        self.count, self.remat = len(blocks), remat

    def __call__(self, x: Float[Array, "rows ..."], *context: Any) -> Float[Array, "rows ..."]:
        graph, state = nnx.split(self.block)
        policy = None if self.remat else jax.checkpoint_policies.save_only_these_names(KEPT)

        @partial(jax.checkpoint, prevent_cse=False, policy=policy)
        def layer(x: Array, own: nnx.State) -> tuple[Array, None]:
            return call_block(nnx.merge(graph, own), x, *context), None

        return jax.lax.scan(layer, x, state)[0]

    def map(self, function: Callable[[Any], Any]) -> Any:
        """`function(block)` for each block, stacked."""
        graph, state = nnx.split(self.block)
        return jax.lax.map(lambda own: function(nnx.merge(graph, own)), state)


class Blocks(nnx.Module):
    """Blocks in a row. With `remat`, the backward pass recomputes each instead of storing it."""

    def __init__(self, blocks: Iterable[nnx.Module]) -> None:
        self.layers: list[Any] = nnx.data(list(blocks))
        self.remat = False  # Set from the memory plan.

    def scan(self, layers: range) -> None:
        """Makes these blocks one. Later blocks move up the list."""
        these = slice(layers.start, layers.stop)
        self.layers[these] = [ScannedBlocks(self.layers[these], self.remat)]

    def call(self, block: Any, *args: Any) -> Any:
        if isinstance(block, ScannedBlocks):
            return block(*args)
        return (nnx.remat(call_block) if self.remat else call_block)(block, *args)

    def __call__(self, x: Float[Array, "rows ..."], *context: Any) -> Float[Array, "rows ..."]:
        for block in self.layers:
            x = self.call(block, x, *context)
        return x
