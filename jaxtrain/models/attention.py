"""The one attention module: packed rows, grouped heads, rotary positions and a cache."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxtrain.hardware.attention import attention
from jaxtrain.models.layers import TransformerSpec, linear, norm, residual_linear
from jaxtrain.models.parts import Dropout, read_slots
from jaxtrain.models.rotary import rotate

Heads = Float[Array, "rows length heads features"]


@jax.tree_util.register_dataclass
@dataclass
class KeyValueCache:
    """One block's keys and values for the text so far. A token's place is its position."""

    keys: Heads
    values: Heads

    def write(self, keys: Heads, values: Heads, start: Int[Array, ""]) -> None:
        self.keys = jax.lax.dynamic_update_slice_in_dim(self.keys, keys, start, axis=1)
        self.values = jax.lax.dynamic_update_slice_in_dim(self.values, values, start, axis=1)


class Layout(NamedTuple):
    """Where each token of a row stands. The fields mean what they do in `Tokens`."""

    segments: Int[Array, "rows length"]
    positions: Int[Array, "rows length"]
    reads: Int[Array, "rows slots"] | None = None
    cache: KeyValueCache | None = None

    def at_reads(self, values: Int[Array, "rows length"]) -> Int[Array, "rows slots"]:
        return values if self.reads is None else jnp.take_along_axis(values, self.reads, axis=1)


class Attention(nnx.Module):
    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        queries, keys = spec.heads * spec.head_width, spec.key_heads * spec.head_width
        self.spec = spec
        self.query = linear(spec.width, queries, spec.query_key_value_bias, rngs)
        self.key = linear(spec.width, keys, spec.query_key_value_bias, rngs)
        self.value = linear(spec.width, keys, spec.query_key_value_bias, rngs)
        self.output = residual_linear(queries, spec.output_bias, spec, rngs)
        self.query_norm = norm(spec.head_width, spec, rngs) if spec.query_key_norm else None
        self.key_norm = norm(spec.head_width, spec, rngs) if spec.query_key_norm else None
        self.probability_dropout = Dropout(spec.attention_dropout, rngs)
        self.dropout = Dropout(spec.attention_output_dropout, rngs)

    def __call__(
        self, x: Float[Array, "rows length width"], layout: Layout
    ) -> Float[Array, "rows slots width"]:
        """Every token gives a key and a value; only those at `layout.reads` ask."""
        query_positions = layout.at_reads(layout.positions)
        query = self._split(self.query(read_slots(x, layout.reads)))
        query = self._place(query, self.query_norm, query_positions)
        key = self._place(self._split(self.key(x)), self.key_norm, layout.positions)
        value = self._split(self.value(x))

        key_segments, query_index = layout.segments, layout.reads
        if layout.cache is not None:
            layout.cache.write(key, value, start=layout.positions[0, 0])
            key, value = layout.cache.keys, layout.cache.values
            # The causal mask hides the places that are not yet written.
            key_segments, query_index = jnp.ones(key.shape[:2], jnp.int32), query_positions

        dropout_key = self.probability_dropout.key()
        mixed = attention(
            query,
            key,
            value,
            query_segments=layout.at_reads(layout.segments),
            key_segments=key_segments,
            causal=self.spec.causal,
            query_index=query_index,
            dropout_rate=0.0 if dropout_key is None else self.probability_dropout.rate,
            dropout_key=dropout_key,
        )
        return self.dropout(self.output(mixed.reshape(*mixed.shape[:2], -1)))

    def empty_cache(self, capacity: int) -> KeyValueCache:
        shape = (1, capacity, self.spec.key_heads, self.spec.head_width)
        dtype = self.key.dtype or jnp.float32
        return KeyValueCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def _split(self, x: Float[Array, "rows length all_features"]) -> Heads:
        return x.reshape(*x.shape[:2], x.shape[2] // self.spec.head_width, self.spec.head_width)

    def _place(
        self,
        x: Heads,
        head_norm: nnx.LayerNorm | nnx.RMSNorm | None,
        positions: Int[Array, "rows length"],
    ) -> Heads:
        """Normalises and rotates in float32, if the model does either."""
        y = x if head_norm is None else head_norm(x)
        if self.spec.rotary is not None:
            y = rotate(y, positions, self.spec.rotary)
        return y.astype(x.dtype)
