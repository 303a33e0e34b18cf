"""What DINOv2 adds to a vision transformer."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.models.attention import AttentionContext
from jaxtrain.models.blocks import FeedForward, PreNormBlock
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.parts import RowMask, read_slots
from jaxtrain.models.residual import DropPath, LayerScale
from jaxtrain.models.transformer import Transformer


class LayerScaleBlock(PreNormBlock):
    def __init__(self, spec: TransformerSpec, mlp: type[FeedForward], rngs: nnx.Rngs) -> None:
        super().__init__(spec, mlp, rngs)
        self.attention_scale = LayerScale(spec.width)
        self.mlp_scale = LayerScale(spec.width)
        self.drop_path = DropPath(spec.path_dropout, rngs)

    def __call__(
        self, x: Float[Array, "rows length width"], context: AttentionContext
    ) -> Float[Array, "rows slots width"]:
        attended = self.attention_scale(self.attention(self.attention_norm(x), context))
        x = read_slots(x, context.reads) + self.drop_path(attended)
        return x + self.drop_path(self.mlp_scale(self.mlp(self.mlp_norm(x))))


class PoolingImageTransformer(Transformer):
    def __call__(
        self, images: Float[Array, "rows height columns channels"], mask: RowMask = None
    ) -> Float[Array, "rows 2*width"]:
        """The class token's features, and beside them the mean of the patches'."""
        x = self.stem(images)
        ones = jnp.ones(x.shape[:2], jnp.int32)
        x = self.transform(x, AttentionContext(segments=ones, positions=ones))
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(axis=1)], axis=-1)
