"""Dropout masks from a counter hash.

Threefry, JAX's default generator, spends about a hundred operations on a number. A mask needs no
cryptographic strength, so each element hashes its own index with the key instead. The hash is
elementwise: it fuses with its consumer and gives the same mask under any sharding.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt32


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: each input bit flips each output bit about half the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def keep_mask(key: PRNGKeyArray, shape: tuple[int, ...], rate: float) -> Bool[Array, "*shape"]:
    """True with probability `1 - rate`."""
    words = jax.random.key_data(key)
    index = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        index += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    # The second word enters after a multiplication, so no two keys give shifted copies of a mask.
    bits = _mix(((index + words[0]) * np.uint32(0x9E3779B1)) ^ words[1])
    return bits >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def dropout(x: Float[Array, "*shape"], key: PRNGKeyArray, rate: float) -> Float[Array, "*shape"]:
    return jnp.where(keep_mask(key, x.shape, rate), x / (1 - rate), 0)
