"""The keys and values of the texts so far, and attention over them.

Each text has a row of the cache, and a row is a ring. At each tick of one clock, every row writes
its newest token at the same place, whatever its position: one slice, which devices update in
place. A prompt is put just behind that place, so it can join a batch at any time. A layer with a
window has a ring no longer than the window, or in a loop than the longest of the loop's windows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxtrain.hardware.attention import attention
from jaxtrain.models.parts import ScannedBlocks, call_block

Ring = Float[Array, "*layers rows key_heads places size"]
Rings = tuple[Ring, Ring]
"""The keys and the values of one block, or of one loop over blocks."""


class Arrivals(NamedTuple):
    """Where the tokens of packed prompts go."""

    clock: Int[Array, ""]
    rows: Int[Array, "packs length"]
    ages: Int[Array, "packs length"]
    """How far each is behind its row's next token. Padding has 0."""


class Tick(NamedTuple):
    """One new token in each row."""

    clock: Int[Array, ""]
    positions: Int[Array, " rows"]


def ring_shapes(blocks: list[Any], rows: int, capacity: int) -> list[Rings]:
    """For texts of up to `capacity` tokens."""
    shapes: list[Any] = []
    for each in blocks:
        block, layers = (
            (each.block, [each.count]) if isinstance(each, ScannedBlocks) else (each, [])
        )
        spec, by_layer = block.attention.spec, block.attention.by_layer
        places = min(capacity, max(by_layer.windows) if by_layer else spec.window or capacity)
        dtype = block.attention.key.dtype or jnp.float32
        ring = jax.ShapeDtypeStruct((*layers, rows, spec.key_heads, places, spec.head_width), dtype)
        shapes.append((ring, ring))
    return shapes


@dataclass
class KeyValueCache:
    """One layer's view of its rings, for one call. The call replaces `rings`."""

    rings: Rings
    event: Arrivals | Tick
    layer: tuple[Int[Array, ""], ...] = ()
    """Its index, in a loop."""

    def attend(
        self,
        query: Float[Array, "rows queries heads size"],
        key: Float[Array, "rows length key_heads size"],
        value: Float[Array, "rows length key_heads size"],
        **settings: Any,
    ) -> Float[Array, "rows queries heads size"]:
        """`attention`, which also keeps the keys and values, and sees those that it has kept."""
        self.rings = self._written(self.rings[0], key), self._written(self.rings[1], value)
        if isinstance(self.event, Arrivals):  # Nothing comes before a prompt.
            return attention(query, key, value, **settings)
        places = self.rings[0].shape[-2]
        ages = (self.event.clock - jnp.arange(places)) % places
        positions = self.event.positions[:, None] - ages
        is_seen = positions >= 0  # The rest are an earlier text's.
        if (window := settings["window"]) is not None:
            is_seen &= ages < window
        bias, index = settings["bias"], positions[:, None, None].clip(0)
        bias = None if bias is None else jnp.take_along_axis(bias, index, axis=3)
        settings |= {
            "key_segments": is_seen.astype(jnp.int32),
            "query_index": jnp.full((1, 1), places),
            "causal": True,
            "window": None,
            "windows": (),
            "bias": bias,
        }
        keys, values = (ring[self.layer].swapaxes(1, 2) for ring in self.rings)
        return attention(query, keys, values, **settings)

    def _written(self, ring: Ring, new: Float[Array, "rows length key_heads size"]) -> Ring:
        event, new, (heads, places) = self.event, new.astype(ring.dtype), ring.shape[-3:-1]
        if isinstance(event, Tick):
            new = jnp.expand_dims(new.swapaxes(1, 2), range(len(self.layer)))
            corner: Any = *self.layer, 0, 0, event.clock % places, 0
            return jax.lax.dynamic_update_slice(ring, new, corner)
        is_kept = (event.ages > 0) & (event.ages < places)
        at = jnp.where(is_kept, (event.clock - event.ages) % places, places)
        # Unless every leading axis is indexed, the compiler transposes the whole ring.
        where = *self.layer, event.rows[..., None], jnp.arange(heads), at[..., None]
        return ring.at[where].set(new, mode="drop")


def through_cache(
    block: Any, x: Float[Array, "rows length width"], context: Any, *more: Any
) -> Float[Array, "rows slots width"]:
    """Calls a block, or a loop over blocks, whose `AttentionContext` has a cache. Not for training.

    The loop carries every layer's rings. As its inputs and outputs, they would be copied.
    """
    if not isinstance(block, ScannedBlocks):
        return call_block(block, x, context, *more)
    cache, (graph, states) = context.cache, nnx.split(block.block)

    def layer(carry: tuple[Array, Rings], own: tuple[nnx.State, Array]) -> tuple[Any, None]:
        (x, rings), (state, index) = carry, own
        view = KeyValueCache(rings, cache.event, (index,))
        x = call_block(nnx.merge(graph, state), x, context._replace(cache=view), *more)
        return (x, view.rings), None

    (x, cache.rings), _ = jax.lax.scan(layer, (x, cache.rings), (states, jnp.arange(block.count)))
    return x
