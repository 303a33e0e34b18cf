"""The one attention module: packed rows, grouped heads, windows, rotary positions and a cache."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxtrain.hardware.attention import attention
from jaxtrain.kernels.products import biased_product, widens_products
from jaxtrain.models.cache import KeyValueCache
from jaxtrain.models.layers import TransformerSpec, linear, norm, residual_linear
from jaxtrain.models.parts import Dropout, kept, read_slots
from jaxtrain.models.positions import rotate

Heads = Float[Array, "rows length heads features"]
Bias = Float[Array, "#rows #heads queries keys"] | None

NO_WINDOW = 2**30
"""A window that hides nothing, for where it must be a number."""


class AttentionContext(NamedTuple):
    """What attention needs besides the tokens' vectors. The first three are as in `Tokens`."""

    segments: Int[Array, "rows length"]
    positions: Int[Array, "rows length"]
    reads: Int[Array, "rows slots"] | None = None
    cache: KeyValueCache | None = None
    bias: Bias = None
    """Added to the scores. With a cache, there is a key for each of its places."""
    distances: Float[Array, "distances width"] | None = None
    """A vector for each distance between tokens, for attention that scores those too."""

    def at_reads(self, values: Int[Array, "rows length"]) -> Int[Array, "rows slots"]:
        return values if self.reads is None else jnp.take_along_axis(values, self.reads, axis=1)


def _by_biased_product(layer: nnx.Linear) -> bool:
    """The gradient comes back split by heads, and a TPU is slow to add that up for the bias."""
    return type(layer) is nnx.Linear and layer.bias is not None and widens_products()


def _project(
    layer: nnx.Linear, x: Float[Array, "rows length width"], scale: float = 1.0
) -> Float[Array, "rows length all_features"]:
    """`scale` is for `_by_biased_product` layers, where scaling the weights costs least."""
    if not _by_biased_product(layer):
        return kept(layer(x))
    assert layer.bias is not None
    parts = x, layer.kernel[...] * scale, layer.bias[...] * scale
    return kept(biased_product(*(part.astype(layer.dtype or jnp.float32) for part in parts)))


class ByLayer(nnx.Module):
    """The windows and rotations of the layers in a loop, which slices them as it does weights."""

    def __init__(self, specs: Sequence[TransformerSpec]) -> None:
        windows = [spec.window or NO_WINDOW for spec in specs]
        still = (0.0,) * max(len(spec.rotary or ()) for spec in specs)
        self.windows = tuple(sorted(set(windows)))
        self.window = nnx.Variable(np.array(windows, np.int32))
        self.speeds = nnx.Variable(np.array([spec.rotary or still for spec in specs], np.float32))
        self.gain = nnx.Variable(np.array([spec.rotary_gain for spec in specs], np.float32))


class Attention(nnx.Module):
    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        queries, keys = spec.heads * spec.head_width, spec.key_heads * spec.head_width
        self.spec = spec
        self.query = linear(spec.width, queries, spec.query_key_value_bias, rngs)
        self.key = linear(spec.width, keys, spec.query_key_value_bias and spec.key_bias, rngs)
        self.value = linear(spec.width, keys, spec.query_key_value_bias, rngs)
        self.output = residual_linear(queries, spec.output_bias, spec, rngs)
        self.query_norm = norm(spec.head_width, spec, rngs) if spec.query_key_norm else None
        self.key_norm = norm(spec.head_width, spec, rngs) if spec.query_key_norm else None
        self.probability_dropout = Dropout(spec.attention_dropout, rngs)
        self.dropout = Dropout(spec.attention_output_dropout, rngs)
        self.by_layer: ByLayer | None = nnx.data(None)
        """In a loop over layers that differ, this overrules `spec`."""

    def __call__(
        self, x: Float[Array, "rows length width"], context: AttentionContext
    ) -> Float[Array, "rows slots width"]:
        """Every token gives a key and a value; only those at `context.reads` give a query."""
        query_positions = context.at_reads(context.positions)
        scale = self.spec.score_scale or self.spec.head_width**-0.5
        early = scale if _by_biased_product(self.query) and self.query_norm is None else 1.0
        query = self._split(_project(self.query, read_slots(x, context.reads), early))
        query = self._norm_and_rotate(query, self.query_norm, query_positions)
        key = self._split(_project(self.key, x))
        key = self._norm_and_rotate(key, self.key_norm, context.positions)
        value = self._split(_project(self.value, x))

        dropout_key = self.probability_dropout.key()
        window, windows = self.spec.window, tuple[int, ...]()
        if self.by_layer is not None and len(self.by_layer.windows) > 1:
            window, windows = self.by_layer.window[...], self.by_layer.windows
        attend = attention if context.cache is None else context.cache.attend
        mixed = attend(
            query,
            key,
            value,
            query_segments=context.at_reads(context.segments),
            key_segments=context.segments,
            causal=self.spec.causal,
            window=window,
            windows=windows,
            bias=self._bias(query, key, early, context),
            query_index=context.reads,
            scale=scale / early,
            soft_cap=self.spec.score_cap,
            dropout_rate=self.probability_dropout.rate,
            dropout_key=dropout_key,
        )
        return self.dropout(kept(self.output(mixed.reshape(*mixed.shape[:2], -1))))

    def _bias(
        self, query: Heads, key: Heads, query_scale: float, context: AttentionContext
    ) -> Bias:
        """A subclass may bias the scores by content. `query` is already `query_scale` times."""
        if context.bias is None or context.reads is None:
            return context.bias
        return jnp.take_along_axis(context.bias, context.reads[:, None, :, None], axis=2)

    def _split(self, x: Float[Array, "rows length all_features"]) -> Heads:
        return x.reshape(*x.shape[:2], x.shape[2] // self.spec.head_width, self.spec.head_width)

    def _norm_and_rotate(
        self,
        x: Heads,
        head_norm: nnx.LayerNorm | nnx.RMSNorm | None,
        positions: Int[Array, "rows length"],
    ) -> Heads:
        """Normalises and rotates, each in float32, if the model does either."""
        y = x if head_norm is None else head_norm(x).astype(x.dtype)
        if self.by_layer is not None and self.spec.rotary is not None:
            y = rotate(y, positions, self.by_layer.speeds[...], self.by_layer.gain[...])
        elif self.spec.rotary:
            y = rotate(y, positions, self.spec.rotary, self.spec.rotary_gain)
        return y.astype(x.dtype)
