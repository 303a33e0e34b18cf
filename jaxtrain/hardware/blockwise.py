"""Attention in plain XLA operations, a block of queries at a time.

The backward pass is written out because automatic differentiation would store several arrays the
size of the scores, and would multiply matrices in float32 when the inputs have 16 bits.

In the shapes, b is the row, h the key head, k the key and d the head's width. The query heads that
share a key head are laid end to end along q, so grouped heads need no copies of the keys.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxtrain.hardware.dropout import keep_mask
from jaxtrain.hardware.kernels import Heads, Inputs

LONG = 1024
"""Above this many queries, the backward pass recomputes the scores instead of storing them."""

Queries = Float[Array, "b h q d"]
Keys = Float[Array, "b h k d"]
Weights = Float[Array, "b h q k"]

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Masks(NamedTuple):
    query_segments: Int[Array, "b q"]
    key_segments: Int[Array, "b k"]
    query_index: Int[Array, "#b q"] | None
    """None unless causal."""
    dropout_key: PRNGKeyArray | None


class _Settings(NamedTuple):
    scale: float
    dropout_rate: float
    recompute: bool


def blockwise_attention(
    inputs: Inputs,
    causal: bool,
    scale: float,
    query_index: Int[Array, "rows queries"] | None,
    dropout_rate: float,
    dropout_key: PRNGKeyArray | None,
) -> Heads:
    query, key, value, query_segments, key_segments = inputs
    rows, length, heads, size = query.shape
    key_heads = key.shape[2]
    # With heads before positions, each product is a plain batch of contiguous matrices.
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    in_order = causal and query_index is None
    index = jnp.arange(length)[None] if in_order else query_index
    settings = _Settings(scale, 0.0 if dropout_key is None else dropout_rate, length > LONG)
    block = 512 if settings.recompute else 256 if in_order else length

    outputs = []
    for start in range(0, length, block):
        these = slice(start, start + block)
        seen = slice(start + block if in_order else None)  # Later keys are wholly masked.
        masks = _Masks(
            jnp.tile(query_segments[:, these], heads // key_heads),
            key_segments[:, seen],
            None if index is None else jnp.tile(index[:, these], heads // key_heads),
            None if dropout_key is None else jax.random.fold_in(dropout_key, start),
        )
        grouped = query[:, :, these].reshape(rows, key_heads, -1, size)
        output = _attend(settings, grouped, key[:, :, seen], value[:, :, seen], masks)
        outputs.append(output.reshape(rows, heads, -1, size))
    return jnp.concatenate(outputs, axis=2).swapaxes(1, 2)


def _weights(settings: _Settings, query: Queries, key: Keys, masks: _Masks) -> Weights:
    """The softmax's numerators, in float32. All zero for a query that sees no key."""
    visible = masks.query_segments[:, :, None] == masks.key_segments[:, None, :]
    if masks.query_index is not None:
        visible &= jnp.arange(key.shape[2]) <= masks.query_index[:, :, None]
    scores = _einsum("bhqd,bhkd->bhqk", query, key) * settings.scale
    scores = jnp.where(visible[:, None], scores, -jnp.inf)
    return jnp.exp(scores - jnp.maximum(scores.max(-1, keepdims=True), -1e30))


def _drop(settings: _Settings, weights: Weights, masks: _Masks) -> Weights:
    if masks.dropout_key is None:
        return weights
    return jnp.where(keep_mask(masks.dropout_key, weights.shape, settings.dropout_rate), weights, 0)


def _forward(
    settings: _Settings, query: Queries, key: Keys, value: Keys, masks: _Masks
) -> tuple[Queries, tuple]:
    weights = _weights(settings, query, key, masks)
    # The largest weight is 1, so this floor only touches a query that sees no key.
    total = jnp.maximum(weights.sum(-1, keepdims=True), 1)
    weights = weights.astype(value.dtype)
    # Normalising the output is cheaper than normalising the weights, which are more.
    output = _einsum("bhqk,bhkd->bhqd", _drop(settings, weights, masks), value)
    output = (output / (total * (1 - settings.dropout_rate))).astype(query.dtype)
    stored = None if settings.recompute else weights
    return output, (query, key, value, masks, stored, total, output)


def _backward(
    settings: _Settings, saved: tuple, d_output: Queries
) -> tuple[Queries, Keys, Keys, None]:
    query, key, value, masks, weights, total, output = saved
    dtype = query.dtype
    if weights is None:
        # Without the barrier, the compiler would spot the forward pass's scores and keep those.
        query, key, d_output = jax.lax.optimization_barrier((query, key, d_output))
        weights = _weights(settings, query, key, masks).astype(dtype)
    kept = _drop(settings, weights, masks)
    d_output = d_output.astype(jnp.float32) / total
    d_total = -(d_output * output).sum(-1, keepdims=True)
    d_sum = (d_output / (1 - settings.dropout_rate)).astype(dtype)
    d_kept = _einsum("bhqd,bhkd->bhqk", d_sum, value)
    d_scores = (kept * d_kept + weights * d_total).astype(dtype)
    d_query = _einsum("bhqk,bhkd->bhqd", d_scores, key) * settings.scale
    d_key = _sum_over_queries(d_scores, query) * settings.scale
    d_value = _sum_over_queries(kept, d_sum)
    return d_query.astype(dtype), d_key.astype(dtype), d_value.astype(dtype), None


def _sum_over_queries(weights: Weights, x: Queries) -> Keys:
    # With `x` on the left, it is the small operand that the CPU has to transpose.
    axes = ((2,), (2,)), ((0, 1), (0, 1))
    return jax.lax.dot_general(x, weights, axes, preferred_element_type=jnp.float32).swapaxes(2, 3)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, query: Queries, key: Keys, value: Keys, masks: _Masks) -> Queries:
    return _forward(settings, query, key, value, masks)[0]


_attend.defvjp(_forward, _backward)
