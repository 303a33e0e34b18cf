"""A multilayer perceptron."""

import math
from collections.abc import Sequence

from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.models.parts import Blocks, Dropout, Network, RowMask


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    """A dense layer that starts as Keras's does."""
    return nnx.Linear(inputs, outputs, kernel_init=nnx.initializers.glorot_uniform(), rngs=rngs)


class DenseBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.linear = linear(inputs, outputs, rngs)
        self.dropout = Dropout(dropout, rngs)

    def __call__(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return self.dropout(nnx.relu(self.linear(x)))


class DenseLayers(Blocks):
    """Flattens each row and passes it through dense blocks."""

    def __init__(self, inputs: int, hidden: Sequence[int], dropout: float, rngs: nnx.Rngs) -> None:
        widths = [inputs, *hidden]
        super().__init__(
            DenseBlock(a, b, dropout, rngs) for a, b in zip(widths, hidden, strict=False)
        )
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
    return Network(backbone, linear(backbone.width, outputs, rngs))
