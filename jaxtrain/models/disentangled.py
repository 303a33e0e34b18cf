"""DeBERTa's layers: a score also counts each token's content against the distance to the other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxtrain.kernels.context import active_precision
from jaxtrain.models.attention import Attention, AttentionContext, Bias, Heads
from jaxtrain.models.blocks import FeedForward, PostNormBlock
from jaxtrain.models.layers import ACTIVATIONS, Embedding, TransformerSpec, linear, norm, uniform
from jaxtrain.models.parts import Dropout, Tokens, read_slots
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer

ByOffset = Float[Array, "offsets heads features"]
Scores = Float[Array, "rows heads length length"]


@dataclass(frozen=True, kw_only=True)
class DisentangledSpec(TransformerSpec):
    span: int
    """Distances in each direction that have a vector. With 0, the model has none."""
    max_distance: int | None
    """If set, the outer half of `span` is buckets that widen to reach this far."""
    distance_norm: bool
    distance_dropout: float
    distance_keys: bool
    """Whether a token's query meets a key made from the distance."""
    distance_queries: bool
    shared_projections: bool
    """Whether distances go through the tokens' own key and query layers."""
    taps: int = 0
    """The width of a convolution over this block's input, if it has one."""
    convolution_activation: str = "tanh"

    def rows_for(self, distances: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Where each has its vector. Float32 rounds as PyTorch does."""
        if self.max_distance is not None:
            exact, size = self.span // 2, np.abs(distances)
            far = np.log(np.maximum(size, exact).astype(np.float32) / exact)
            steps = np.ceil(far / np.log(np.float32((self.max_distance - 1) / exact)) * (exact - 1))
            distances = np.sign(distances) * (np.minimum(size, exact) + steps.astype(int))
        return np.clip(distances + self.span, 0, 2 * self.span - 1)


def _products_by_offset(x: Heads, table: ByOffset, dtype: DTypeLike) -> Scores:
    """At `[i, j]`, the product of `x[i]` and `table[length + j - i]`.

    Each token meets every offset. Read back in rows that are one shorter, each row of those
    products has moved along by one, which picks the right ones without a gather.
    """
    rows, length, heads, _ = x.shape
    products = jnp.einsum("blhd,ohd->bhlo", x, table, preferred_element_type=dtype)
    flat = products.reshape(rows, heads, 2 * length * length)[..., length:]
    return flat.reshape(rows, heads, length, 2 * length - 1)[..., :length]


@jax.custom_vjp
def _scores(x: Heads, table: ByOffset) -> Scores:
    """In float32, which cannot overflow. The backward pass still multiplies in the inputs' type."""
    return _products_by_offset(x, table, jnp.float32)


def _scores_backward(saved: tuple[Heads, ByOffset], d_scores: Scores) -> tuple[Heads, ByOffset]:
    dtype = saved[0].dtype
    return jax.vjp(partial(_products_by_offset, dtype=dtype), *saved)[1](d_scores.astype(dtype))


_scores.defvjp(lambda *inputs: (_scores(*inputs), inputs), _scores_backward)


class DisentangledAttention(Attention):
    spec: DisentangledSpec

    def __init__(self, spec: DisentangledSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs)
        own, sizes = not spec.shared_projections, (spec.width, spec.heads * spec.head_width)
        self.distance_key = linear(*sizes, True, rngs) if own and spec.distance_keys else None
        self.distance_query = linear(*sizes, True, rngs) if own and spec.distance_queries else None
        self.distance_dropout = Dropout(spec.distance_dropout, rngs)

    def __call__(
        self, x: Float[Array, "rows length width"], context: AttentionContext
    ) -> Float[Array, "rows slots width"]:
        """Every token has a query, since scattered ones would have to gather their distances."""
        return read_slots(super().__call__(x, context._replace(reads=None)), context.reads)

    def _bias(
        self, query: Heads, key: Heads, query_scale: float, context: AttentionContext
    ) -> Bias:
        spec, length = self.spec, key.shape[1]
        if not (spec.distance_keys or spec.distance_queries):
            return context.bias
        assert context.distances is not None and spec.score_scale is not None
        # A text's tokens are adjacent, so places in a packed row serve as positions.
        reached = spec.rows_for(np.arange(-length, length + 1))
        vectors = self.distance_dropout(context.distances[reached[0] : reached[-1] + 1])

        def table(layer: nnx.Linear, rows: np.ndarray, scale: float) -> ByOffset:
            # A lookup's gradient would be a scatter.
            chosen = jax.nn.one_hot(rows - reached[0], len(vectors), dtype=key.dtype)
            projected = chosen @ (layer(vectors) * scale).astype(key.dtype)
            return projected.reshape(2 * length, spec.heads, spec.head_width)

        terms = []
        if spec.distance_keys:  # A distance is the query's place less the key's.
            keys = table(
                self.distance_key or self.key, reached[:0:-1], spec.score_scale / query_scale
            )
            terms.append(_scores(query, keys))
        if spec.distance_queries:
            queries = table(self.distance_query or self.query, reached[:-1], spec.score_scale)
            terms.append(_scores(key, queries).swapaxes(2, 3))
        return sum(terms[1:], terms[0])


class TextConvolution(nnx.Module):
    """A convolution along packed rows that sees zeros beyond the ends of each text."""

    def __init__(self, spec: DisentangledSpec, rngs: nnx.Rngs) -> None:
        shape = spec.taps, spec.width, spec.width
        self.filters = nnx.Param(uniform()(rngs.params(), shape, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(spec.width))
        self.activation = spec.convolution_activation
        self.dropout = Dropout(spec.mlp_dropout, rngs)

    def __call__(
        self, x: Float[Array, "rows length width"], segments: Int[Array, "rows length"]
    ) -> Float[Array, "rows length width"]:
        filters, length = self.filters[...].astype(active_precision.value), x.shape[1]
        ends = (len(filters) // 2,) * 2
        x, around = jnp.pad(x, ((0, 0), ends, (0, 0))), jnp.pad(segments, ((0, 0), ends))
        seen = [
            jnp.where((around[:, i : i + length] == segments)[..., None], x[:, i : i + length], 0)
            for i in range(len(filters))
        ]
        y = jnp.concatenate(seen, axis=-1).astype(filters.dtype) @ jnp.concatenate(filters)
        return ACTIVATIONS[self.activation](self.dropout(y + self.bias[...]))


class DisentangledBlock(PostNormBlock):
    attention_class = DisentangledAttention

    def __init__(self, spec: DisentangledSpec, mlp: type[FeedForward], rngs: nnx.Rngs) -> None:
        super().__init__(spec, mlp, rngs)
        self.convolution = TextConvolution(spec, rngs) if spec.taps else None
        self.convolution_norm = norm(spec.width, spec, rngs) if spec.taps else None

    def __call__(
        self, x: Float[Array, "rows length width"], context: AttentionContext
    ) -> Float[Array, "rows slots width"]:
        y = super().__call__(x, context)
        if self.convolution is None or self.convolution_norm is None:
            return y
        beside = read_slots(self.convolution(x, context.segments), context.reads)
        return self.convolution_norm(y + beside)


class DisentangledTransformer(TextTransformer):
    def __init__(self, layers: Sequence[DisentangledSpec], stem: TextStem, rngs: nnx.Rngs) -> None:
        spec = layers[-1]
        super().__init__(spec, stem, rngs, DisentangledBlock, layer_specs=layers)
        self.distances = Embedding(2 * spec.span, spec.width, rngs) if spec.span else None
        self.distance_norm = norm(spec.width, spec, rngs) if spec.distance_norm else None

    def context(self, tokens: Tokens) -> AttentionContext:
        if self.distances is None:
            return super().context(tokens)
        table = self.distances.embedding[...].astype(jnp.float32)
        table = table if self.distance_norm is None else self.distance_norm(table)
        return super().context(tokens)._replace(distances=table)
