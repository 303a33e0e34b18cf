"""A transformer backbone: a stem, blocks and, after pre-norm blocks, a last norm."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.models.attention import AttentionContext
from jaxtrain.models.blocks import Block, FeedForward, PreNormBlock
from jaxtrain.models.cache import KeyValueCache, through_cache
from jaxtrain.models.layers import TransformerSpec, norm
from jaxtrain.models.parts import (
    Blocks,
    Dropout,
    RowMask,
    ScannedBlocks,
    Tokens,
    pooled,
    read_slots,
)
from jaxtrain.models.positions import RelativeBias


class Transformer(nnx.Module):
    def __init__(
        self,
        spec: TransformerSpec,
        stem: nnx.Module,
        rngs: nnx.Rngs,
        block: type[Block] = PreNormBlock,
        mlp: type[FeedForward] = FeedForward,
        layer_specs: Sequence[TransformerSpec] | None = None,
        position_bias: RelativeBias | None = None,
    ) -> None:
        """`layer_specs` has a spec for each block, if they differ, as local and global ones do."""
        layer_specs = [spec] * spec.layers if layer_specs is None else layer_specs
        if len(layer_specs) != spec.layers:
            raise ValueError(f"{len(layer_specs)} layer specs for {spec.layers} layers")
        self.spec = spec
        self.stem: Any = stem
        self.blocks = Blocks(block(own, mlp, rngs) for own in layer_specs)
        self.norm = norm(spec.width, spec, rngs) if issubclass(block, PreNormBlock) else None
        self.position_bias = position_bias
        self.dropout = Dropout(spec.output_dropout, rngs)

    def transform(
        self,
        x: Float[Array, "rows length width"],
        context: AttentionContext,
        caches: Sequence[KeyValueCache] | None = None,
    ) -> Float[Array, "rows slots width"]:
        """Runs the blocks, each with its own cache if there are any.

        Only the last block can skip the positions that are not read. Each earlier one must give the
        next its keys and values everywhere.
        """
        blocks = self.blocks.layers
        call = self.blocks.call if caches is None else through_cache
        for index, block in enumerate(blocks):
            cache = None if caches is None else caches[index]
            reads = context.reads if block is blocks[-1] else None
            is_loop = isinstance(block, ScannedBlocks)  # Its layers all have one shape.
            x = call(block, x, context._replace(reads=None if is_loop else reads, cache=cache))
            if is_loop:
                x = read_slots(x, reads)
        return self.dropout(x if self.norm is None else self.norm(x))


class TextTransformer(Transformer):
    averages = False
    """Whether a slot holds the mean of its text, and not the token that it points to."""

    def __call__(
        self, tokens: Tokens, mask: RowMask = None, caches: list[KeyValueCache] | None = None
    ) -> Float[Array, "rows slots width"]:
        """With `caches`, the tokens continue the text held there, and are added to it."""
        averages = self.averages and tokens.reads is not None
        context = self.context(tokens._replace(reads=None) if averages else tokens)
        hidden = self.transform(self.stem(tokens), context, caches)
        return pooled(hidden, tokens, "mean") if averages else hidden

    def context(self, tokens: Tokens) -> AttentionContext:
        """What every block is given. A subclass adds what its layers share."""
        context = AttentionContext(tokens.segments, tokens.positions, tokens.reads)
        if self.position_bias is not None:
            places = jnp.arange(tokens.shape[1])[None]
            context = context._replace(bias=self.position_bias(places, places))
        return context


class ImageTransformer(Transformer):
    def __call__(
        self, images: Float[Array, "rows height columns channels"], mask: RowMask = None
    ) -> Float[Array, "rows width"]:
        """The class token's features."""
        x = self.stem(images)
        ones = jnp.ones(x.shape[:2], jnp.int32)
        context = AttentionContext(segments=ones, positions=ones, reads=jnp.zeros_like(ones[:, :1]))
        return self.transform(x, context)[:, 0]


class PoolingImageTransformer(Transformer):
    def __call__(
        self, images: Float[Array, "rows height columns channels"], mask: RowMask = None
    ) -> Float[Array, "rows 2*width"]:
        """The class token's features, and beside them the mean of the patches'."""
        x = self.stem(images)
        ones = jnp.ones(x.shape[:2], jnp.int32)
        x = self.transform(x, AttentionContext(segments=ones, positions=ones))
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(axis=1)], axis=-1)
