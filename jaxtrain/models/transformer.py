"""A transformer backbone: a stem, blocks and, after pre-norm blocks, a last norm."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.models.attention import KeyValueCache, Layout
from jaxtrain.models.blocks import Block, FeedForward, PreNormBlock
from jaxtrain.models.layers import TransformerSpec, norm
from jaxtrain.models.parts import Blocks, RowMask, Tokens
from jaxtrain.models.stems import PatchStem, TextStem


class Transformer(nnx.Module):
    def __init__(
        self,
        spec: TransformerSpec,
        stem: TextStem | PatchStem,
        rngs: nnx.Rngs,
        block: type[Block] = PreNormBlock,
        mlp: type[FeedForward] = FeedForward,
    ) -> None:
        self.spec = spec
        self.stem: Any = stem
        self.blocks = Blocks(block(spec, mlp, rngs) for _ in range(spec.layers))
        self.norm = norm(spec.width, spec, rngs) if block is PreNormBlock else None

    def transform(
        self, x: Float[Array, "rows length width"], layouts: list[Layout]
    ) -> Float[Array, "rows slots width"]:
        """Runs each block with its layout.

        Only the last block can skip the places that nobody reads. Each earlier one must give the
        next its keys and values everywhere.
        """
        layouts = [layout._replace(reads=None) for layout in layouts[:-1]] + layouts[-1:]
        for block, layout in zip(self.blocks.layers, layouts, strict=True):
            x = self.blocks.call(block, x, layout)
        return x if self.norm is None else self.norm(x)


class TextTransformer(Transformer):
    def __call__(
        self, tokens: Tokens, mask: RowMask = None, caches: list[KeyValueCache] | None = None
    ) -> Float[Array, "rows slots width"]:
        """With `caches`, the tokens continue the text held there, and are added to it."""
        layout = Layout(tokens.segments, tokens.positions, tokens.reads)
        layouts = [layout] * self.spec.layers
        if caches is not None:
            layouts = [layout._replace(cache=cache) for cache in caches]
        return self.transform(self.stem(tokens), layouts)


class ImageTransformer(Transformer):
    def __call__(
        self, images: Float[Array, "rows height columns channels"], mask: RowMask = None
    ) -> Float[Array, "rows width"]:
        """The class token's features."""
        x = self.stem(images)
        ones = jnp.ones(x.shape[:2], jnp.int32)
        layout = Layout(segments=ones, positions=ones, reads=jnp.zeros_like(ones[:, :1]))
        return self.transform(x, [layout] * self.spec.layers)[:, 0]
