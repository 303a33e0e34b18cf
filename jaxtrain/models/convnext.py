"""ConvNeXt: stages of blocks that mix pixels by a depthwise convolution, and features by an MLP."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.models.layers import ACTIVATIONS, LayerNorm, linear, uniform
from jaxtrain.models.parts import Blocks, DropPath, LayerScale, RowMask, rising_rates
from jaxtrain.models.stems import check_sides

Images = Float[Array, "rows height width channels"]

_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class ConvNextSpec:
    channels: int
    patch: tuple[int, int]
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    activation: str
    last_epsilon: float
    """Of the norm after pooling."""
    layer_scale: bool
    path_dropout: float
    """In the last block."""

    def blocks(self) -> Iterator[tuple[int, int]]:
        """Each block's stage, and its place in that stage."""
        for stage, depth in enumerate(self.depths):
            yield from ((stage, place) for place in range(depth))


def _norm(width: int, rngs: nnx.Rngs, epsilon: float = _EPSILON) -> LayerNorm:
    return LayerNorm(width, epsilon=epsilon, use_fast_variance=False, dtype=jnp.float32, rngs=rngs)


def _patches(inputs: int, outputs: int, size: tuple[int, int], rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(inputs, outputs, size, size, padding="VALID", kernel_init=uniform(), rngs=rngs)


class Stem(nnx.Module):
    def __init__(self, spec: ConvNextSpec, rngs: nnx.Rngs) -> None:
        self.conv = _patches(spec.channels, spec.widths[0], spec.patch, rngs)
        self.norm = _norm(spec.widths[0], rngs)

    def __call__(self, images: Images) -> Images:
        return self.norm(self.conv(images))


class Downsample(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.norm = _norm(inputs, rngs)
        self.conv = _patches(inputs, outputs, (2, 2), rngs)

    def __call__(self, x: Images) -> Images:
        return self.conv(self.norm(x)).astype(jnp.float32)


class Pointwise(nnx.Module):
    def __init__(self, width: int, activation: str, rngs: nnx.Rngs) -> None:
        self.activation = activation
        self.up = linear(width, 4 * width, True, rngs)
        self.down = linear(4 * width, width, True, rngs)

    def __call__(self, x: Images) -> Images:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))


class ConvNextBlock(nnx.Module):
    """The first block of each later stage halves the image. The residual stream is float32."""

    def __init__(
        self, spec: ConvNextSpec, stage: int, place: int, path_dropout: float, rngs: nnx.Rngs
    ) -> None:
        width, halves = spec.widths[stage], stage > 0 and place == 0
        self.downsample = Downsample(spec.widths[stage - 1], width, rngs) if halves else None
        self.depthwise = nnx.Conv(
            width, width, (7, 7), feature_group_count=width, kernel_init=uniform(), rngs=rngs
        )
        self.norm = _norm(width, rngs)
        self.mlp = Pointwise(width, spec.activation, rngs)
        self.mlp_scale = LayerScale(width) if spec.layer_scale else None
        self.drop_path = DropPath(path_dropout, rngs)

    def __call__(self, x: Images) -> Images:
        x = x if self.downsample is None else self.downsample(x)
        y = self.mlp(self.norm(self.depthwise(x)))
        return x + self.drop_path(y if self.mlp_scale is None else self.mlp_scale(y))


class ConvNext(nnx.Module):
    def __init__(self, spec: ConvNextSpec, rngs: nnx.Rngs) -> None:
        shrinks = 2 ** (len(spec.depths) - 1)
        self.smallest = spec.patch[0] * shrinks, spec.patch[1] * shrinks
        self.stem = Stem(spec, rngs)
        rates = rising_rates(spec.path_dropout, sum(spec.depths))
        self.blocks = Blocks(
            ConvNextBlock(spec, stage, place, rate, rngs)
            for (stage, place), rate in zip(spec.blocks(), rates, strict=True)
        )
        self.norm = _norm(spec.widths[-1], rngs, spec.last_epsilon)

    def __call__(self, images: Images, mask: RowMask = None) -> Float[Array, "rows features"]:
        check_sides(images.shape[1:3], self.smallest)
        return self.norm(self.blocks(self.stem(images)).mean(axis=(1, 2)))
