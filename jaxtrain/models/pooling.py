"""One vector for each text of packed rows, from the vectors of its tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtrain.config.model import Pooling
from jaxtrain.data.streams import Tokens


def pooled(
    hidden: Float[Array, "rows length width"], tokens: Tokens, pooling: Pooling
) -> Float[Array, "rows slots width"]:
    """There is a slot for each of `tokens.reads`, wherever those point. An empty one gives zeros.

    `hidden` holds every token, so it comes from a backbone that was given `reads=None`.
    """
    assert tokens.reads is not None
    segments = tokens.segments
    if pooling == "first":
        segments = jnp.where(tokens.positions == 0, segments, 0)
    elif pooling == "last":
        following = jnp.pad(segments[:, 1:], ((0, 0), (0, 1)))
        segments = jnp.where(following != segments, segments, 0)
    # A product, since a gather's gradient is a scatter, which is slow on a TPU.
    chosen = segments[:, None, :] == jnp.arange(1, tokens.reads.shape[1] + 1)[:, None]
    sums = jnp.einsum(
        "rsl,rlw->rsw",
        chosen.astype(hidden.dtype),
        jnp.where(segments[..., None] > 0, hidden, 0),
        precision=jax.lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )
    return (sums / jnp.maximum(chosen.sum(axis=-1, keepdims=True), 1)).astype(hidden.dtype)
