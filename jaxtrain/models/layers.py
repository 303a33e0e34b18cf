"""The layers that transformers are made of, and the numbers that describe one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


@dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    """A transformer's numbers. Each part reads the fields it needs."""

    width: int
    layers: int
    heads: int
    key_heads: int
    """Fewer than `heads` when queries share keys and values in groups."""
    head_width: int
    mlp_width: int
    activation: str
    epsilon: float
    norm: Literal["layer", "rms"] = "layer"
    causal: bool = False
    rotary: tuple[float, ...] | None = None
    """Radians a position for each pair of a head's features. None if the stem adds positions."""
    query_key_norm: bool = False
    query_key_value_bias: bool = True
    output_bias: bool = True
    mlp_bias: bool = True
    stem_dropout: float = 0.0
    attention_dropout: float = 0.0
    """On the attention probabilities."""
    attention_output_dropout: float = 0.0
    mlp_dropout: float = 0.0


WEIGHT_STD = 0.02


def uniform(std: float = WEIGHT_STD) -> nnx.Initializer:
    """Random weights. Uniform ones train as normal ones do, and compile much sooner."""
    limit = std * math.sqrt(3)

    def initialise(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike = float) -> Array:
        return jax.random.uniform(key, shape, dtype, -limit, limit)

    return initialise  # type: ignore[return-value]


def linear(
    inputs: int, outputs: int, bias: bool, rngs: nnx.Rngs, std: float = WEIGHT_STD
) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=uniform(std), rngs=rngs)


def residual_linear(inputs: int, bias: bool, spec: TransformerSpec, rngs: nnx.Rngs) -> nnx.Linear:
    """A layer that adds to the residual stream. It starts small, so depth adds no variance."""
    return linear(inputs, spec.width, bias, rngs, WEIGHT_STD / math.sqrt(2 * spec.layers))


def norm(width: int, spec: TransformerSpec, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
    if spec.norm == "rms":
        return nnx.RMSNorm(width, epsilon=spec.epsilon, dtype=jnp.float32, rngs=rngs)
    # The one-pass variance loses digits when a few features are huge, as they are in GPT-2.
    return nnx.LayerNorm(
        width, epsilon=spec.epsilon, use_fast_variance=False, dtype=jnp.float32, rngs=rngs
    )


class Embedding(nnx.Module):
    """A table of vectors. Unlike `nnx.Embed`, it casts the rows it reads, not the whole table."""

    def __init__(self, rows: int, width: int, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Param(uniform()(rngs.params(), (rows, width), jnp.float32))

    def __call__(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        # Padding may run past the last position, and the default mode would give NaN there.
        return jnp.take(self.embedding[...], ids, axis=0, mode="clip").astype(jnp.float32)
