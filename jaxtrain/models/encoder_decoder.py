"""An encoder, and a decoder that writes text while it attends to what the encoder has read."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxtrain.hardware.attention import attention
from jaxtrain.models.attention import Attention, AttentionContext
from jaxtrain.models.blocks import FeedForward, PreNormBlock
from jaxtrain.models.cache import KeyValueCache, Rings, Tick, through_cache
from jaxtrain.models.heads import LanguageModel, VocabularyHead
from jaxtrain.models.layers import Embedding, TransformerSpec, norm
from jaxtrain.models.parts import Blocks, Dropout, RowMask, ScannedBlocks, Tokens, kept
from jaxtrain.models.positions import RelativeBias

Projected = Float[Array, "*layers rows heads places size"]


class Memory(NamedTuple):
    """What the encoder has read."""

    vectors: Float[Array, "rows places width"]
    segments: Int[Array, "rows places"]
    projected: tuple[Projected, Projected] | None = None
    """A block's or a loop's keys and values, which generation makes once, not for each token."""


class CrossAttention(Attention):
    def project(self, memory: Memory) -> tuple[Projected, Projected]:
        key, value = (self._split(kept(layer(memory.vectors))) for layer in (self.key, self.value))
        return key.swapaxes(1, 2), value.swapaxes(1, 2)

    def __call__(  # type: ignore[override]
        self,
        x: Float[Array, "texts length width"],
        context: AttentionContext,
        memory: Memory,
    ) -> Float[Array, "texts length width"]:
        """Adjacent texts may share a row of `memory`, as an input's beams do."""
        rows = len(memory.segments)
        key, value = memory.projected or self.project(memory)
        if context.cache is not None:
            key, value = key[context.cache.layer], value[context.cache.layer]
        segments, dropout_key = context.segments.reshape(rows, -1), self.probability_dropout.key()
        mixed = attention(
            self._split(kept(self.query(x.reshape(rows, -1, x.shape[-1])))),
            key.swapaxes(1, 2),
            value.swapaxes(1, 2),
            # A full row has no padding for the decoder's to see, and a kernel must see some key.
            query_segments=jnp.where(segments > 0, segments, memory.segments[:, :1]),
            key_segments=memory.segments,
            causal=False,
            scale=self.spec.score_scale,
            dropout_rate=self.probability_dropout.rate,
            dropout_key=dropout_key,
        )
        return self.dropout(kept(self.output(mixed.reshape(*x.shape[:2], -1))))


class DecoderBlock(PreNormBlock):
    def __init__(self, spec: TransformerSpec, mlp: type[FeedForward], rngs: nnx.Rngs) -> None:
        super().__init__(spec, mlp, rngs)
        self.cross_attention = CrossAttention(replace(spec, causal=False), rngs)
        self.cross_attention_norm = norm(spec.width, spec, rngs)

    def __call__(  # type: ignore[override]
        self, x: Float[Array, "texts length width"], context: AttentionContext, memory: Memory
    ) -> Float[Array, "texts length width"]:
        x += self.attention(self.attention_norm(x), context)
        x += self.cross_attention(self.cross_attention_norm(x), context, memory)
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nnx.Module):
    """Positions come from a table of `positions` vectors, or else from a `position_bias`."""

    def __init__(
        self,
        spec: TransformerSpec,
        rngs: nnx.Rngs,
        *,
        mlp: type[FeedForward] = FeedForward,
        vocabulary: int = 0,
        positions: int = 0,
        position_bias: RelativeBias | None = None,
        output_scale: float = 1.0,
    ) -> None:
        """With no `vocabulary`, it shares the encoder's embedding."""
        self.spec, self.output_scale, self.max_positions = spec, output_scale, positions or None
        self.tokens = Embedding(vocabulary, spec.width, rngs) if vocabulary else None
        self.positions = Embedding(positions, spec.width, rngs) if positions else None
        self.position_bias = position_bias
        self.dropout = Dropout(spec.stem_dropout, rngs)
        self.blocks = Blocks(DecoderBlock(spec, mlp, rngs) for _ in range(spec.layers))
        self.norm = norm(spec.width, spec, rngs)
        self.output_dropout = Dropout(spec.output_dropout, rngs)

    def __call__(
        self, x: Float[Array, "rows length width"], tokens: Tokens, memory: Memory
    ) -> Float[Array, "rows length width"]:
        places = jnp.arange(x.shape[1])[None]
        context = AttentionContext(
            tokens.segments, tokens.positions, bias=self._bias(places, places)
        )
        return self._leave(self.blocks(self._enter(x, tokens.positions), context, memory))

    def project(self, memory: Memory) -> list[tuple[Projected, Projected]]:
        """For each block, or each loop over blocks."""

        def of(block: Any) -> tuple[Projected, Projected]:
            return block.cross_attention.project(memory)

        layers = self.blocks.layers
        return [each.map(of) if isinstance(each, ScannedBlocks) else of(each) for each in layers]

    def step(
        self,
        x: Float[Array, "texts 1 width"],
        position: Int[Array, ""],
        rings: list[Rings],
        memory: Memory,
        projected: list[tuple[Projected, Projected]],
    ) -> tuple[Float[Array, "texts 1 width"], list[Rings]]:
        """One new token of each text, all at the same position."""
        here, tick = position.reshape(1, 1), Tick(position, position[None])
        bias = self._bias(here, jnp.arange(rings[0][0].shape[-2])[None])
        context = AttentionContext(jnp.ones(x.shape[:2], jnp.int32), here, bias=bias)
        x, caches = self._enter(x, here), [KeyValueCache(own, tick) for own in rings]
        for block, cache, seen in zip(self.blocks.layers, caches, projected, strict=True):
            ready = memory._replace(projected=seen)
            x = through_cache(block, x, context._replace(cache=cache), ready)
        return self._leave(x), [cache.rings for cache in caches]

    def _bias(self, queries: Int[Array, "1 q"], keys: Int[Array, "1 k"]) -> Array | None:
        return None if self.position_bias is None else self.position_bias(queries, keys)

    def _enter(self, x: Float[Array, "rows length width"], positions: Array) -> Array:
        return self.dropout(x if self.positions is None else x + self.positions(positions))

    def _leave(self, x: Float[Array, "rows length width"]) -> Float[Array, "rows length width"]:
        return self.output_dropout(self.norm(x)) * self.output_scale


class EncoderDecoder(LanguageModel):
    """The backbone is the encoder. It reads tokens, or one example to a row, such as a sound."""

    def __init__(self, backbone: nnx.Module, decoder: Decoder, head: VocabularyHead) -> None:
        super().__init__(backbone, head)
        self.decoder = decoder

    @property
    def tokens(self) -> Embedding:
        own = self.decoder.tokens
        return self.backbone.stem.tokens if own is None else own

    def encode(self, inputs: Tokens | Float[Array, "rows ..."]) -> Memory:
        vectors = self.backbone(inputs)
        if isinstance(inputs, Tokens):
            return Memory(vectors, inputs.segments)
        return Memory(vectors, jnp.ones(vectors.shape[:2], jnp.int32))

    def decode(self, streams: dict[str, Any]) -> Float[Array, "rows length width"]:
        """`outputs` are the decoder's tokens. Each text is in its input's row and segment."""
        written = streams["outputs"]
        return self.decoder(self.tokens(written.ids), written, self.encode(streams["inputs"]))

    def __call__(  # type: ignore[override]
        self, streams: dict[str, Any], mask: RowMask = None
    ) -> Float[Array, "rows length vocabulary"]:
        return self.logits(self.decode(streams))
