"""The built-in models: an MLP, plain convolutional networks, an LSTM and a small GPT.

The ResNets, which can also be pretrained, are in `resnet.py`.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxtrain.kernels.convolution import convolve_3x3, halve
from jaxtrain.models.heads import ClassifierHead, LanguageModel, VocabularyHead
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.parts import BatchNorm, Blocks, Dropout, Network, RowMask, Tokens, read_slots
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer

VGG16_STAGES = [[64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3]

LstmState = tuple[Float[Array, "rows width"], Float[Array, "rows width"]]


def glorot_linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    """A dense layer that starts as Keras's does."""
    return nnx.Linear(inputs, outputs, kernel_init=nnx.initializers.glorot_uniform(), rngs=rngs)


class DenseBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.linear = glorot_linear(inputs, outputs, rngs)
        self.dropout = Dropout(dropout, rngs)

    def __call__(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return self.dropout(nnx.relu(self.linear(x)))


class DenseLayers(Blocks):
    """Flattens each row and passes it through dense blocks."""

    def __init__(self, inputs: int, hidden: Sequence[int], dropout: float, rngs: nnx.Rngs) -> None:
        widths = [inputs, *hidden]
        super().__init__(DenseBlock(*pair, dropout, rngs) for pair in pairwise(widths))
        self.width = widths[-1]

    def __call__(  # type: ignore[override]
        self, x: Float[Array, "rows ..."], mask: RowMask = None
    ) -> Float[Array, "rows width"]:
        return super().__call__(x.reshape(x.shape[0], -1))


def mlp(
    input_shape: tuple[int, ...],
    outputs: int,
    hidden: Sequence[int],
    dropout: float,
    rngs: nnx.Rngs,
) -> Network:
    backbone = DenseLayers(math.prod(input_shape), hidden, dropout, rngs)
    return Network(backbone, glorot_linear(backbone.width, outputs, rngs))


class ConvBlock(nnx.Module):
    """A 3x3 convolution, optional BatchNorm, optional pooling, and ReLU."""

    def __init__(self, inputs: int, outputs: int, norm: bool, pool: bool, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (3, 3),
            use_bias=not norm,
            kernel_init=nnx.initializers.he_uniform(),
            conv_general_dilated=convolve_3x3,
            rngs=rngs,
        )
        self.norm = BatchNorm(outputs, rngs) if norm else None
        self.pool = pool

    def __call__(
        self, x: Float[Array, "rows height width inputs"], mask: RowMask
    ) -> Float[Array, "rows h w outputs"]:
        x = self.conv(x)
        if self.norm is not None:
            x = self.norm(x, mask)
        # ReLU and max commute, and after pooling there is a quarter as much to do.
        return nnx.relu(halve(x) if self.pool else x)


class ConvBackbone(nnx.Module):
    def __init__(self, convolutions: Blocks, dense: DenseLayers) -> None:
        self.convolutions, self.dense = convolutions, dense

    def __call__(
        self, images: Float[Array, "rows height width channels"], mask: RowMask = None
    ) -> Float[Array, "rows features"]:
        return self.dense(self.convolutions(images, mask))


def cnn(
    input_shape: tuple[int, ...],
    outputs: int,
    stages: Sequence[Sequence[int]],
    hidden: Sequence[int],
    dropout: float,
    batch_norm: bool,
    rngs: nnx.Rngs,
) -> Network:
    """Stages of convolutions, each of which ends by halving the picture; then dense layers."""
    *sides, channels = input_shape
    blocks = []
    for stage in stages:
        for count, width in enumerate(stage, start=1):
            blocks.append(ConvBlock(channels, width, batch_norm, count == len(stage), rngs))
            channels = width
        sides = [max(side // 2, 1) for side in sides]
    dense = DenseLayers(math.prod(sides) * channels, hidden, dropout, rngs)
    return Network(ConvBackbone(Blocks(blocks), dense), glorot_linear(dense.width, outputs, rngs))


class LstmLayer(nnx.Module):
    """The gates are in Keras's and PyTorch's order: input, forget, candidate, output."""

    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.project = glorot_linear(inputs, 4 * width, rngs)
        # A forget gate that starts open lets gradients reach the start of a text.
        self.project.bias = nnx.Param(jnp.zeros(4 * width).at[width : 2 * width].set(1))
        self.recurrent = nnx.Param(nnx.initializers.orthogonal()(rngs.params(), (width, 4 * width)))

    def __call__(
        self, x: Float[Array, "rows length inputs"], starts: Bool[Array, "rows length"]
    ) -> Float[Array, "rows length width"]:
        # One large product for all tokens leaves only the small recurrent one in the loop.
        from_inputs, recurrent = self.project(x), self.recurrent[...]
        dtype = from_inputs.dtype

        def step(state: LstmState, token: tuple[Array, Array]) -> tuple[LstmState, Array]:
            projected, is_first = token
            # Forgetting at each text's first token is what lets several texts share a row.
            hidden, cell = (jnp.where(is_first[:, None], 0, part) for part in state)
            # Cast inside the loop, so that the weights' gradient is summed over tokens in float32.
            gates = projected.astype(jnp.float32) + hidden.astype(dtype) @ recurrent.astype(dtype)
            enter, forget, candidate, leave = jnp.split(gates, 4, axis=-1)
            cell = nnx.sigmoid(forget) * cell + nnx.sigmoid(enter) * jnp.tanh(candidate)
            hidden = nnx.sigmoid(leave) * jnp.tanh(cell)
            return (hidden, cell), hidden

        empty = jnp.zeros((x.shape[0], recurrent.shape[0]))
        _, hidden = jax.lax.scan(step, (empty, empty), (from_inputs.swapaxes(0, 1), starts.T))
        return hidden.swapaxes(0, 1)


class LstmBackbone(nnx.Module):
    """Reads the tokens of packed rows; or, with no `vocabulary`, a sequence of numbers a row."""

    def __init__(
        self, vocabulary: int, inputs: int, hidden: Sequence[int], dropout: float, rngs: nnx.Rngs
    ) -> None:
        def small(key: Array, shape: Sequence[int], dtype: jnp.dtype) -> Array:
            return jax.random.uniform(key, shape, dtype, -0.05, 0.05)

        if vocabulary:
            self.embed = nnx.Embed(vocabulary, inputs, embedding_init=small, rngs=rngs)
        self.blocks = Blocks(LstmLayer(*widths, rngs) for widths in pairwise([inputs, *hidden]))
        self.dropout = Dropout(dropout, rngs)

    def __call__(
        self, x: Tokens | Float[Array, "rows time inputs"], mask: RowMask = None
    ) -> Float[Array, "rows *slots width"]:
        if isinstance(x, Tokens):
            hidden = read_slots(self.blocks(self.embed(x.ids), x.positions == 0), x.reads)
        else:
            hidden = self.blocks(x, jnp.zeros(x.shape[:2], bool))[:, -1]
        return self.dropout(hidden)


def lstm(
    vocabulary: int,
    outputs: int,
    inputs: int,
    hidden: Sequence[int],
    dropout: float,
    rngs: nnx.Rngs,
) -> Network:
    """`inputs` is the width of a word's embedding, or the count of numbers at each time."""
    backbone = LstmBackbone(vocabulary, inputs, hidden, dropout, rngs)
    return Network(backbone, glorot_linear(hidden[-1], outputs, rngs))


def gpt(
    vocabulary: int,
    positions: int,
    width: int,
    layers: int,
    heads: int,
    dropout: float,
    outputs: int | None,
    rngs: nnx.Rngs,
    attention_dropout: float | None = None,
) -> Network:
    """A small decoder: a classifier with `outputs` outputs, or a language model if that is None."""
    spec = TransformerSpec(
        width=width,
        layers=layers,
        heads=heads,
        key_heads=heads,
        head_width=width // heads,
        mlp_width=4 * width,
        activation="gelu_tanh",
        epsilon=1e-5,
        causal=True,
        stem_dropout=dropout,
        attention_dropout=dropout if attention_dropout is None else attention_dropout,
        attention_output_dropout=dropout,
        mlp_dropout=dropout,
    )
    stem = TextStem(spec, rngs, vocabulary=vocabulary, positions=positions)
    backbone = TextTransformer(spec, stem, rngs)
    if outputs is None:
        return LanguageModel(backbone, VocabularyHead(spec, vocabulary, rngs))
    return Network(backbone, ClassifierHead(width, outputs, rngs))
