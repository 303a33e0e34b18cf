"""Transformer blocks. The residual stream stays in float32, whatever the matrices run in."""

from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.models.attention import Attention, Layout
from jaxtrain.models.layers import ACTIVATIONS, TransformerSpec, linear, norm, residual_linear
from jaxtrain.models.parts import Dropout, read_slots


class FeedForward(nnx.Module):
    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        self.activation = spec.activation
        self.up = linear(spec.width, spec.mlp_width, spec.mlp_bias, rngs)
        self.down = residual_linear(spec.mlp_width, spec.mlp_bias, spec, rngs)
        self.dropout = Dropout(spec.mlp_dropout, rngs)

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        return self.dropout(self.down(ACTIVATIONS[self.activation](self.up(x))))


class GatedFeedForward(FeedForward):
    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs)
        self.gate = linear(spec.width, spec.mlp_width, spec.mlp_bias, rngs)

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        return self.dropout(self.down(ACTIVATIONS[self.activation](self.gate(x)) * self.up(x)))


class Block(nnx.Module):
    """Attention and an MLP, each with a norm. Subclasses say where the norms stand."""

    def __init__(self, spec: TransformerSpec, mlp: type[FeedForward], rngs: nnx.Rngs) -> None:
        self.attention = Attention(spec, rngs)
        self.attention_norm = norm(spec.width, spec, rngs)
        self.mlp = mlp(spec, rngs)
        self.mlp_norm = norm(spec.width, spec, rngs)


class PreNormBlock(Block):
    def __call__(
        self, x: Float[Array, "rows length width"], layout: Layout
    ) -> Float[Array, "rows slots width"]:
        x = read_slots(x, layout.reads) + self.attention(self.attention_norm(x), layout)
        return x + self.mlp(self.mlp_norm(x))


class PostNormBlock(Block):
    def __call__(
        self, x: Float[Array, "rows length width"], layout: Layout
    ) -> Float[Array, "rows slots width"]:
        x = self.attention_norm(read_slots(x, layout.reads) + self.attention(x, layout))
        return self.mlp_norm(x + self.mlp(x))
