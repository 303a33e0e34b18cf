"""What image models do to a branch before it joins the residual stream."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.kernels.dropout import keep_mask
from jaxtrain.models.parts import Dropout


class LayerScale(nnx.Module):
    """A learned factor for each feature. It may be too small for float16, so it gives float32."""

    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width))

    def __call__(self, x: Float[Array, "*shape width"]) -> Float[Array, "*shape width"]:
        return x.astype(jnp.float32) * self.scale[...]


class DropPath(Dropout):
    """Stochastic depth: drops the whole branch for some examples."""

    def __call__(self, x: Float[Array, "rows ..."]) -> Float[Array, "rows ..."]:
        if (key := self.key()) is None:
            return x
        keep = keep_mask(key, (x.shape[0], *[1] * (x.ndim - 1)), self.rate)
        return jnp.where(keep, x / (1 - self.rate), 0)


def rising_rates(last: float, blocks: int) -> list[float]:
    """A `DropPath` rate for each block, from 0 in the first."""
    return [last * index / max(blocks - 1, 1) for index in range(blocks)]
