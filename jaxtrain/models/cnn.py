"""Plain convolutional networks: a small one, and VGG16."""

import math
from collections.abc import Sequence

from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.kernels.convolution import convolve_3x3, halve
from jaxtrain.models.mlp import DenseLayers, linear
from jaxtrain.models.parts import BatchNorm, Blocks, Network, RowMask

VGG16_STAGES = [[64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3]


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
    return Network(ConvBackbone(Blocks(blocks), dense), linear(dense.width, outputs, rngs))
