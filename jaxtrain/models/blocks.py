"""Transformer blocks. The residual stream stays in float32, whatever the matrices run in."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.kernels.context import active_platform
from jaxtrain.models.attention import Attention, AttentionContext, ByLayer
from jaxtrain.models.layers import ACTIVATIONS, TransformerSpec, linear, norm, residual_linear
from jaxtrain.models.parts import Dropout, DropPath, LayerScale, kept, read_slots


class FeedForward(nnx.Module):
    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        self.activation = spec.activation
        self.up = linear(spec.width, spec.mlp_width, spec.mlp_bias, rngs)
        self.down = residual_linear(spec.mlp_width, spec.mlp_bias, spec, rngs)
        self.activation_dropout = Dropout(spec.activation_dropout, rngs)
        self.dropout = Dropout(spec.mlp_dropout, rngs)

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        return self._narrow(ACTIVATIONS[self.activation](kept(self.up(x))))

    def _narrow(self, x: Float[Array, "*tokens inner"]) -> Float[Array, "*tokens width"]:
        return self.dropout(kept(self.down(self.activation_dropout(x))))


class GatedFeedForward(FeedForward):
    def __init__(self, spec: TransformerSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs)
        self.gate = linear(spec.width, spec.mlp_width, spec.mlp_bias, rngs)

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        gate = ACTIVATIONS[self.activation](kept(self.gate(x)))
        return self._narrow(gate * kept(self.up(x)))


def _unchanged(x: Array) -> Array:
    return x


def _with_stored_gradient(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The residual stream's gradient is a sum over all later blocks, which the CPU compiler would
    add up again for each block. It does not repeat a division, and the barrier hides the 1."""
    if active_platform.value != "cpu":
        return x
    return x / jax.lax.optimization_barrier(jnp.ones((), x.dtype))


class Block(nnx.Module):
    """Attention and an MLP, each with a norm. Subclasses say where the norms stand."""

    attention_class: type[Attention] = Attention

    def __init__(self, spec: TransformerSpec, mlp: type[FeedForward], rngs: nnx.Rngs) -> None:
        self.spec = replace(spec, window=None, rotary=None, rotary_gain=1.0)
        """What blocks must share to run as one loop. `attention.spec` is the layer's whole spec."""
        self.attention = self.attention_class(spec, rngs)
        self.attention_norm: Callable[[Array], Array] = (
            norm(spec.width, spec, rngs) if spec.attention_norm else _unchanged
        )
        self.mlp = mlp(spec, rngs)
        self.mlp_norm = norm(spec.width, spec, rngs)

    def stand_for(self, blocks: Sequence["Block"]) -> None:
        """Makes this the body of a loop over `blocks`, such as local and global ones in turn."""
        specs = [block.attention.spec for block in blocks]
        if len(set(specs)) > 1:
            self.attention.by_layer = ByLayer(specs)


class PreNormBlock(Block):
    def __call__(
        self, x: Float[Array, "rows length width"], context: AttentionContext
    ) -> Float[Array, "rows slots width"]:
        if self.spec.norm == "layer":  # With RMS norms, the compiler stores it unasked.
            x = _with_stored_gradient(x)
        x = read_slots(x, context.reads) + self.attention(self.attention_norm(x), context)
        return x + self.mlp(self.mlp_norm(x))


class SandwichNormBlock(PreNormBlock):
    """Also normalises what attention and the MLP give, before it joins the residual stream."""

    def __init__(self, spec: TransformerSpec, mlp: type[FeedForward], rngs: nnx.Rngs) -> None:
        super().__init__(spec, mlp, rngs)
        self.attention_output_norm = norm(spec.width, spec, rngs)
        self.mlp_output_norm = norm(spec.width, spec, rngs)

    def __call__(
        self, x: Float[Array, "rows length width"], context: AttentionContext
    ) -> Float[Array, "rows slots width"]:
        attended = self.attention(self.attention_norm(x), context)
        x = read_slots(x, context.reads) + self.attention_output_norm(attended)
        return x + self.mlp_output_norm(self.mlp(self.mlp_norm(x)))


class LayerScaleBlock(PreNormBlock):
    """Scales each branch, and may drop it, as in DINOv2."""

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


class PostNormBlock(Block):
    def __call__(
        self, x: Float[Array, "rows length width"], context: AttentionContext
    ) -> Float[Array, "rows slots width"]:
        x = self.attention_norm(read_slots(x, context.reads) + self.attention(x, context))
        return self.mlp_norm(x + self.mlp(x))
