"""Positions as a learned bias on attention's scores, by how far a key is from its query."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxtrain.models.layers import uniform


class RelativeBias(nnx.Module):
    """Near distances have a bucket each, and far ones share buckets that widen, as in T5."""

    def __init__(
        self, heads: int, buckets: int, max_distance: int, causal: bool, rngs: nnx.Rngs
    ) -> None:
        self.embedding = nnx.Param(uniform()(rngs.params(), (buckets, heads), jnp.float32))
        self.causal = causal
        self.starts = _bucket_starts(buckets if causal else buckets // 2, max_distance)

    def __call__(
        self, query_index: Int[Array, "*rows queries"], key_index: Int[Array, "*rows keys"]
    ) -> Float[Array, "*rows heads queries keys"]:
        """A text's tokens are adjacent, so places in a packed row serve as positions."""
        ahead = key_index[..., None, :] - query_index[..., :, None]
        distance = -ahead if self.causal else jnp.abs(ahead)
        bucket = (distance[..., None] >= np.array(self.starts, np.int32)).sum(axis=-1)
        if not self.causal:
            bucket += (ahead > 0) * (len(self.starts) + 1)
        # A lookup's gradient would be a scatter, which a TPU takes one element at a time.
        table = self.embedding[...].astype(jnp.float32)
        chosen = jax.nn.one_hot(bucket, len(table))
        return jnp.einsum("...qkb,bh->...hqk", chosen, table, precision="highest")


def _bucket_starts(buckets: int, max_distance: int) -> tuple[int, ...]:
    """The least distance in each bucket after the first. Float32 rounds as PyTorch does."""
    exact = buckets // 2
    far = np.arange(exact, max_distance + 1, dtype=np.float32)
    steps = np.log(far / exact) / math.log(max_distance / exact) * (buckets - exact)
    later = np.searchsorted(steps.astype(np.int32), np.arange(buckets - exact)) + exact
    return (*range(1, exact), *later.tolist())
