"""An LSTM, over the word embeddings of packed rows or over sequences of numbers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxtrain.models.mlp import linear
from jaxtrain.models.parts import Blocks, Dropout, Network, RowMask, Tokens, read_slots

Memory = tuple[Float[Array, "rows width"], Float[Array, "rows width"]]


class LstmLayer(nnx.Module):
    """The gates are in Keras's and PyTorch's order: input, forget, candidate, output."""

    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.project = linear(inputs, 4 * width, rngs)
        # A forget gate that starts open lets gradients reach the start of a text.
        self.project.bias = nnx.Param(jnp.zeros(4 * width).at[width : 2 * width].set(1))
        self.recurrent = nnx.Param(nnx.initializers.orthogonal()(rngs.params(), (width, 4 * width)))

    def __call__(
        self, x: Float[Array, "rows length inputs"], starts: Bool[Array, "rows length"]
    ) -> Float[Array, "rows length width"]:
        # One large product for all tokens leaves only the small recurrent one in the loop.
        from_inputs, recurrent = self.project(x), self.recurrent[...]
        dtype = from_inputs.dtype

        def step(memory: Memory, token: tuple[Array, Array]) -> tuple[Memory, Array]:
            projected, is_first = token
            # Forgetting at each text's first token is what lets several texts share a row.
            hidden, cell = (jnp.where(is_first[:, None], 0, part) for part in memory)
            # Cast inside the loop, so that the weights' gradient is summed over tokens in float32.
            gates = projected.astype(jnp.float32) + hidden.astype(dtype) @ recurrent.astype(dtype)
            enter, forget, candidate, leave = jnp.split(gates, 4, axis=-1)
            cell = nnx.sigmoid(forget) * cell + nnx.sigmoid(enter) * jnp.tanh(candidate)
            hidden = nnx.sigmoid(leave) * jnp.tanh(cell)
            return (hidden, cell), hidden

        empty = jnp.zeros((x.shape[0], recurrent.shape[0]))
        _, hidden = jax.lax.scan(step, (empty, empty), (from_inputs.swapaxes(0, 1), starts.T))
        return hidden.swapaxes(0, 1)


def _layers(inputs: int, hidden: Sequence[int], rngs: nnx.Rngs) -> Blocks:
    widths = zip([inputs, *hidden], hidden, strict=False)
    return Blocks(LstmLayer(before, width, rngs) for before, width in widths)


class LstmBackbone(nnx.Module):
    def __init__(
        self, vocabulary: int, embedding: int, hidden: Sequence[int], dropout: float, rngs: nnx.Rngs
    ) -> None:
        def small(key: Array, shape: Sequence[int], dtype: jnp.dtype) -> Array:
            return jax.random.uniform(key, shape, dtype, -0.05, 0.05)

        self.embed = nnx.Embed(vocabulary, embedding, embedding_init=small, rngs=rngs)
        self.blocks = _layers(embedding, hidden, rngs)
        self.dropout = Dropout(dropout, rngs)

    def __call__(self, tokens: Tokens, mask: RowMask = None) -> Float[Array, "rows slots width"]:
        hidden = self.blocks(self.embed(tokens.ids), tokens.positions == 0)
        return self.dropout(read_slots(hidden, tokens.reads))


class SequenceBackbone(nnx.Module):
    def __init__(
        self, features: int, hidden: Sequence[int], dropout: float, rngs: nnx.Rngs
    ) -> None:
        self.blocks = _layers(features, hidden, rngs)
        self.dropout = Dropout(dropout, rngs)

    def __call__(
        self, x: Float[Array, "rows time features"], mask: RowMask = None
    ) -> Float[Array, "rows width"]:
        return self.dropout(self.blocks(x, jnp.zeros(x.shape[:2], bool))[:, -1])


def sequence_lstm(
    features: int, outputs: int, hidden: Sequence[int], dropout: float, rngs: nnx.Rngs
) -> Network:
    backbone = SequenceBackbone(features, hidden, dropout, rngs)
    return Network(backbone, linear(hidden[-1], outputs, rngs))


def lstm(
    vocabulary: int,
    outputs: int,
    embedding: int,
    hidden: Sequence[int],
    dropout: float,
    rngs: nnx.Rngs,
) -> Network:
    backbone = LstmBackbone(vocabulary, embedding, hidden, dropout, rngs)
    return Network(backbone, linear(hidden[-1], outputs, rngs))
