"""Word embeddings and an LSTM, over packed rows."""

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
        recurrent = self.recurrent[...]

        def step(memory: Memory, token: tuple[Array, Array]) -> tuple[Memory, Array]:
            projected, is_first = token
            # Forgetting at each text's first token is what lets several texts share a row.
            hidden, cell = (jnp.where(is_first[:, None], 0, part) for part in memory)
            enter, forget, candidate, leave = jnp.split(projected + hidden @ recurrent, 4, axis=-1)
            cell = nnx.sigmoid(forget) * cell + nnx.sigmoid(enter) * jnp.tanh(candidate)
            hidden = nnx.sigmoid(leave) * jnp.tanh(cell)
            return (hidden, cell), hidden

        # One large product for all tokens leaves only the small recurrent one in the loop.
        projected = self.project(x).astype(jnp.float32)
        empty = jnp.zeros((len(x), recurrent.shape[0]))
        _, hidden = jax.lax.scan(step, (empty, empty), (projected.swapaxes(0, 1), starts.T))
        return hidden.swapaxes(0, 1)


class LstmBackbone(nnx.Module):
    def __init__(
        self, vocabulary: int, embedding: int, hidden: Sequence[int], dropout: float, rngs: nnx.Rngs
    ) -> None:
        def small(key: Array, shape: Sequence[int], dtype: jnp.dtype) -> Array:
            return jax.random.uniform(key, shape, dtype, -0.05, 0.05)

        self.embed = nnx.Embed(vocabulary, embedding, embedding_init=small, rngs=rngs)
        widths = zip([embedding, *hidden], hidden, strict=False)
        self.blocks = Blocks(LstmLayer(inputs, width, rngs) for inputs, width in widths)
        self.dropout = Dropout(dropout, rngs)

    def __call__(self, tokens: Tokens, mask: RowMask = None) -> Float[Array, "rows slots width"]:
        hidden = self.blocks(self.embed(tokens.ids), tokens.positions == 0)
        return self.dropout(read_slots(hidden, tokens.reads))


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
