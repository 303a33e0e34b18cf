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

from jaxtrain.kernels.context import active_platform, active_precision
from jaxtrain.kernels.products import dot_general


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """By `erf`, as in PyTorch. JAX's own takes `erfc`, which is several times the work."""
    wide = x.astype(jnp.float32)
    return (wide * (1 + jax.lax.erf(wide * math.sqrt(0.5))) / 2).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


@dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    """A transformer's numbers, or one layer's. Each part reads the fields it needs."""

    width: int
    layers: int
    heads: int
    key_heads: int
    """Fewer than `heads` when queries share keys and values in groups."""
    head_width: int
    mlp_width: int
    activation: str
    epsilon: float
    norm: Literal["layer", "rms", "offset_rms"] = "layer"
    norm_bias: bool = True
    """For `layer` norms."""
    attention_norm: bool = True
    """False for a first block that follows the stem's own norm."""
    causal: bool = False
    window: int | None = None
    """A token sees only those fewer than this many positions away. None sets no limit."""
    rotary: tuple[float, ...] | None = None
    """Radians a position for each pair of a head's features, or of its first ones.

    None if the stem adds positions. A layer with no positional encoding has an empty tuple.
    """
    rotary_gain: float = 1.0
    """Multiplies the rotated features."""
    score_scale: float | None = None
    """Multiplies attention's scores. By default, one over the root of `head_width`."""
    score_cap: float | None = None
    """A soft cap on attention's scores."""
    logit_cap: float | None = None
    """A soft cap on a language model's logits."""
    embedding_scale: float = 1.0
    """Multiplies a token's vector as it enters, but not a tied output matrix."""
    wide_range: bool = False
    """Its values come near float16's limit, so it starts in the wide range."""
    query_key_norm: bool = False
    query_key_value_bias: bool = True
    key_bias: bool = True
    """False if the query and the value have a bias, and the key has none."""
    output_bias: bool = True
    mlp_bias: bool = True
    stem_dropout: float = 0.0
    attention_dropout: float = 0.0
    """On the attention probabilities."""
    attention_output_dropout: float = 0.0
    activation_dropout: float = 0.0
    """Inside the MLP."""
    mlp_dropout: float = 0.0
    path_dropout: float = 0.0
    """Stochastic depth, in the blocks that have it."""
    output_dropout: float = 0.0
    """After the last norm."""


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
    return nnx.Linear(
        inputs, outputs, use_bias=bias, kernel_init=uniform(std), dot_general=dot_general, rngs=rngs
    )


def residual_linear(inputs: int, bias: bool, spec: TransformerSpec, rngs: nnx.Rngs) -> nnx.Linear:
    """A layer that adds to the residual stream. It starts small, so depth adds no variance."""
    return linear(inputs, spec.width, bias, rngs, WEIGHT_STD / math.sqrt(2 * spec.layers))


class LayerNorm(nnx.LayerNorm):
    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:  # type: ignore[override]
        if active_platform.value == "cpu" or active_precision.value == "float32":
            return super().__call__(x)
        # An accelerator takes both sums as it writes `x`, and so saves a pass in each direction.
        # The precision that this loses is negligible beside that of 16-bit products.
        assert self.scale is not None
        x = x.astype(jnp.float32)
        mean = x.mean(axis=-1, keepdims=True)
        variance = jnp.maximum(jnp.square(x).mean(axis=-1, keepdims=True) - jnp.square(mean), 0)
        y = (x - mean) * jax.lax.rsqrt(variance + self.epsilon) * self.scale[...]
        return y if self.bias is None else y + self.bias[...]


class OffsetRMSNorm(nnx.RMSNorm):
    """Scales by one plus its weight. Adding the one as it loads would round the stored value."""

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:  # type: ignore[override]
        assert self.scale is not None
        x = x.astype(jnp.float32)
        power = jnp.square(x).mean(axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(power + self.epsilon) * (1 + self.scale[...])


def norm(width: int, spec: TransformerSpec, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
    if spec.norm == "offset_rms":
        zeros = nnx.initializers.zeros
        return OffsetRMSNorm(width, epsilon=spec.epsilon, scale_init=zeros, rngs=rngs)
    if spec.norm == "rms":
        return nnx.RMSNorm(width, epsilon=spec.epsilon, dtype=jnp.float32, rngs=rngs)
    # The one-pass variance loses digits when a few features are huge, as they are in GPT-2.
    return LayerNorm(
        width,
        epsilon=spec.epsilon,
        use_bias=spec.norm_bias,
        use_fast_variance=False,
        dtype=jnp.float32,
        rngs=rngs,
    )


class Embedding(nnx.Module):
    """A table of vectors. Unlike `nnx.Embed`, it casts the rows it reads, not the whole table."""

    def __init__(self, rows: int, width: int, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Param(uniform()(rngs.params(), (rows, width), jnp.float32))

    def __call__(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        # Padding may run past the last position, and the default mode would give NaN there.
        return jnp.take(self.embedding[...], ids, axis=0, mode="clip").astype(jnp.float32)


class FixedEmbedding(Embedding):
    """A stored table that never trains, such as sinusoidal positions."""
