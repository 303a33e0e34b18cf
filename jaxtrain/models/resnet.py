"""Residual networks: a strided stem, stages of residual blocks, and a mean over the image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.errors import UserError
from jaxtrain.models.heads import ClassifierHead
from jaxtrain.models.layers import uniform
from jaxtrain.models.parts import BatchNorm, Blocks, Network, RowMask

Images = Float[Array, "rows height width channels"]


class Shape(NamedTuple):
    """The channels and stride of a convolution, or of a block of them."""

    inputs: int
    outputs: int
    stride: int = 1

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

    def blocks(self) -> Iterator[tuple[int, int, Shape]]:
        """Each block's stage, its place in that stage, and its shape."""
        inputs = self.stem_width
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            yield stage, 0, Shape(inputs, width, 2 if stage else self.first_stride)
            yield from ((stage, place, Shape(width, width)) for place in range(1, depth))
            inputs = width

    def convolutions(self, block: Shape) -> list[tuple[int, Shape]]:
        """The kernel size and shape of each convolution in a block."""
        inputs, outputs, stride = block
        if not self.bottleneck:
            return [(3, block), (3, Shape(outputs, outputs))]
        narrow = outputs // 4
        first, second = (stride, 1) if self.stride_early else (1, stride)
        return [
            (1, Shape(inputs, narrow, first)),
            (3, Shape(narrow, narrow, second)),
            (1, Shape(narrow, outputs)),
        ]


class NormalisedConv(nnx.Module):
    def __init__(self, size: int, shape: Shape, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            shape.inputs,
            shape.outputs,
            (size, size),
            shape.stride,
            padding=size // 2,  # With a stride, "SAME" would pad the two sides unequally.
            use_bias=False,
            kernel_init=uniform(math.sqrt(2 / (size * size * shape.outputs))),
            rngs=rngs,
        )
        self.norm = BatchNorm(shape.outputs, rngs)

    def __call__(self, x: Images, mask: RowMask) -> Images:
        return self.norm(self.conv(x), mask)


class ResidualBlock(nnx.Module):
    def __init__(self, spec: ResNetSpec, shape: Shape, rngs: nnx.Rngs) -> None:
        self.steps = nnx.data([NormalisedConv(*conv, rngs) for conv in spec.convolutions(shape)])
        self.shortcut = NormalisedConv(1, shape, rngs) if shape.changes else None

    def __call__(self, x: Images, mask: RowMask) -> Images:
        y = x
        for step in self.steps[:-1]:
            y = jax.nn.relu(step(y, mask))
        skipped = x if self.shortcut is None else self.shortcut(x, mask)
        return jax.nn.relu(skipped + self.steps[-1](y, mask))


class ResNet(nnx.Module):
    def __init__(self, spec: ResNetSpec, rngs: nnx.Rngs) -> None:
        self.stem = NormalisedConv(7, Shape(spec.channels, spec.stem_width, 2), rngs)
        self.blocks = Blocks(ResidualBlock(spec, shape, rngs) for _, _, shape in spec.blocks())

    def __call__(self, images: Images, mask: RowMask = None) -> Float[Array, "rows features"]:
        x = jax.nn.relu(self.stem(images, mask))
        x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        return self.blocks(x, mask).mean(axis=(1, 2), dtype=jnp.float32)


def resnet18(input_shape: Sequence[int], outputs: int, rngs: nnx.Rngs) -> Network:
    return _classifier(input_shape, outputs, rngs, depths=(2, 2, 2, 2), bottleneck=False)


def resnet50(input_shape: Sequence[int], outputs: int, rngs: nnx.Rngs) -> Network:
    return _classifier(input_shape, outputs, rngs, depths=(3, 4, 6, 3), bottleneck=True)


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
