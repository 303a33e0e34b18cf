"""What stands in for a Flax layer: when its matrix is quantised, when its values outgrow float16,
or when a CPU would sum its bias's gradient in 16 bits."""

from functools import cache
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxtrain.kernels.products import wide_product
from jaxtrain.kernels.quantized import Quantized, quantized_product


class WideLinear(nnx.Module):
    """Its inputs and outputs are in float32, and its products in float16."""

    def __init__(self, layer: nnx.Linear) -> None:
        self.kernel, self.bias, self.dtype = layer.kernel, layer.bias, jnp.dtype("float32")

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        y = wide_product(x.astype(self.dtype), self.kernel[...])
        return y if self.bias is None else y + self.bias[...]


class QuantizedLinear(nnx.Module):
    def __init__(
        self, layer: nnx.Linear, scales: Float[Array, "groups outputs"], wide: bool
    ) -> None:
        """`layer` holds the codes as its kernel. If `wide`, it computes as a `WideLinear` does."""
        self.kernel, self.bias, self.scales = layer.kernel, layer.bias, nnx.Param(scales)
        self.wide, self.product_dtype = wide, jnp.dtype(layer.dtype or "float32")
        self.dtype = jnp.dtype("float32") if wide else self.product_dtype

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        matrix = Quantized(self.kernel[...], self.scales[...])
        y = quantized_product(self.product_dtype, self.wide, x.astype(self.dtype), matrix)
        return y if self.bias is None else y + self.bias[...].astype(self.dtype)


def promote_but_bias(x: Array, kernel: Array, bias: Any, dtype: DTypeLike) -> tuple[Any, ...]:
    """A Flax layer's `promote_dtype`, for 16 bits on a CPU. There XLA rounds a sum after each
    addition, so over a batch of pictures it would lose most of a 16-bit bias's gradient."""
    return jnp.asarray(x, dtype), jnp.asarray(kernel, dtype), bias


def _promote_tuple(parts: tuple[Array, Array, Array], dtype: DTypeLike) -> tuple[Any, ...]:
    return promote_but_bias(*parts, dtype)


@cache
def _rounding_last(kind: Any) -> type:
    class RoundsLast(kind):
        def __call__(self, *inputs: Any, **named: Any) -> Array:
            return super().__call__(*inputs, **named).astype(self.dtype)

    RoundsLast.__name__ = kind.__name__  # A user's code may print or look up its layers' names.
    return RoundsLast


def add_bias_in_float32(layer: Any) -> None:
    """In place, so that the module which holds the layer still finds all its attributes."""
    if layer.bias is not None and layer.promote_dtype is nnx.nn.dtypes.promote_dtype:
        layer.promote_dtype = _promote_tuple
        object.__setattr__(layer, "__class__", _rounding_last(layer.__class__))
