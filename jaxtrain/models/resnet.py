"""Residual networks: a strided stem, stages of residual blocks, and a mean over the image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.errors import UserError
from jaxtrain.models.heads import ClassifierHead
from jaxtrain.models.layers import uniform
from jaxtrain.models.parts import BatchNorm, Blocks, DropPath, Network, RowMask, rising_rates

Images = Float[Array, "rows height width channels"]


class BlockShape(NamedTuple):
    """The channels and stride of a convolution, or of a block of them."""

    inputs: int
    outputs: int
    stride: int = 1
    groups: int = 1

    @property
    def changes(self) -> bool:
        return self.inputs != self.outputs or self.stride != 1


@dataclass(frozen=True, kw_only=True)
class ResNetSpec:
    channels: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    bottleneck: bool
    stem_width: int = 64
    first_stride: int = 1
    """The stride of the first stage. The later ones have 2."""
    stride_early: bool = False
    """A bottleneck strides in its 1x1 convolution, as first published, not in its 3x3."""
    deep_stem: tuple[int, ...] = ()
    """The widths between the stem's 3x3 convolutions. Without them it is a single 7x7."""
    groups: int = 1
    """Of a bottleneck's 3x3 convolution, as in ResNeXt."""
    group_width: int = 64
    """The channels of each group, in a block with 256 outputs."""
    pools_shortcut: bool = False
    """A shortcut averages, where a stride would skip three pixels in four."""
    path_dropout: float = 0.0
    """Stochastic depth in the last block."""

    def blocks(self) -> Iterator[tuple[int, int, BlockShape]]:
        """Each block's stage, its place in that stage, and its shape."""
        inputs = self.stem_width
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            yield stage, 0, BlockShape(inputs, width, 2 if stage else self.first_stride)
            yield from ((stage, place, BlockShape(width, width)) for place in range(1, depth))
            inputs = width

    def convolutions(self, block: BlockShape) -> list[tuple[int, BlockShape]]:
        """The kernel size and shape of each convolution in a block."""
        inputs, outputs, stride, _ = block
        if not self.bottleneck:
            return [(3, block), (3, BlockShape(outputs, outputs))]
        narrow = outputs // 4 * self.group_width // 64 * self.groups
        first, second = (stride, 1) if self.stride_early else (1, stride)
        return [
            (1, BlockShape(inputs, narrow, first)),
            (3, BlockShape(narrow, narrow, second, self.groups)),
            (1, BlockShape(narrow, outputs)),
        ]


class NormalisedConv(nnx.Module):
    def __init__(self, size: int, shape: BlockShape, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            shape.inputs,
            shape.outputs,
            (size, size),
            shape.stride,
            padding=size // 2,  # With a stride, "SAME" would pad the two sides unequally.
            feature_group_count=shape.groups,
            use_bias=False,
            kernel_init=uniform(math.sqrt(2 / (size * size * shape.outputs))),
            rngs=rngs,
        )
        self.norm = BatchNorm(shape.outputs, rngs)

    def __call__(self, x: Images, mask: RowMask) -> Images:
        return self.norm(self.conv(x), mask)


class PoolingShortcut(NormalisedConv):
    def __init__(self, size: int, shape: BlockShape, rngs: nnx.Rngs) -> None:
        super().__init__(size, shape._replace(stride=1), rngs)
        self.window = shape.stride, shape.stride

    def __call__(self, x: Images, mask: RowMask) -> Images:
        x = nnx.avg_pool(x, self.window, self.window, "SAME", count_include_pad=False)
        return super().__call__(x, mask)


class ConvChain(nnx.Module):
    """Convolutions with a ReLU between each and the next."""

    def __init__(self, convolutions: Sequence[tuple[int, BlockShape]], rngs: nnx.Rngs) -> None:
        self.steps = nnx.data([NormalisedConv(size, shape, rngs) for size, shape in convolutions])

    def __call__(self, x: Images, mask: RowMask) -> Images:
        for step in self.steps[:-1]:
            x = jax.nn.relu(step(x, mask))
        return self.steps[-1](x, mask)


class ResidualBlock(ConvChain):
    def __init__(
        self, spec: ResNetSpec, shape: BlockShape, path_dropout: float, rngs: nnx.Rngs
    ) -> None:
        super().__init__(spec.convolutions(shape), rngs)
        shortcut = PoolingShortcut if spec.pools_shortcut else NormalisedConv
        self.shortcut = shortcut(1, shape, rngs) if shape.changes else None
        self.drop_path = DropPath(path_dropout, rngs)

    def __call__(self, x: Images, mask: RowMask) -> Images:
        y = self.drop_path(super().__call__(x, mask))
        return jax.nn.relu((x if self.shortcut is None else self.shortcut(x, mask)) + y)


class ResNet(nnx.Module):
    def __init__(self, spec: ResNetSpec, rngs: nnx.Rngs) -> None:
        widths = pairwise((spec.channels, *spec.deep_stem, spec.stem_width))
        stem = [BlockShape(*pair, 1 if index else 2) for index, pair in enumerate(widths)]
        self.stem: ConvChain | NormalisedConv
        if spec.deep_stem:
            self.stem = ConvChain([(3, shape) for shape in stem], rngs)
        else:
            self.stem = NormalisedConv(7, stem[0], rngs)
        shapes = [shape for _, _, shape in spec.blocks()]
        rates = rising_rates(spec.path_dropout, len(shapes))
        self.blocks = Blocks(
            ResidualBlock(spec, *block, rngs) for block in zip(shapes, rates, strict=True)
        )

    def __call__(self, images: Images, mask: RowMask = None) -> Float[Array, "rows features"]:
        x = jax.nn.relu(self.stem(images, mask))
        x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        return self.blocks(x, mask).mean(axis=(1, 2), dtype=jnp.float32)


def _classifier(
    input_shape: Sequence[int],
    outputs: int,
    rngs: nnx.Rngs,
    depths: tuple[int, ...],
    bottleneck: bool,
) -> Network:
    if len(input_shape) != 3:
        raise UserError(
            f"A ResNet reads images, but each example has shape {tuple(input_shape)}. For a table "
            "of pixels, set data.shape, such as [28, 28, 1]. Otherwise choose another model.name."
        )
    widths = (256, 512, 1024, 2048) if bottleneck else (64, 128, 256, 512)
    spec = ResNetSpec(channels=input_shape[-1], widths=widths, depths=depths, bottleneck=bottleneck)
    return Network(ResNet(spec, rngs), ClassifierHead(widths[-1], outputs, rngs))


resnet18 = partial(_classifier, depths=(2, 2, 2, 2), bottleneck=False)
resnet50 = partial(_classifier, depths=(3, 4, 6, 3), bottleneck=True)
