"""Attention in plain XLA operations, a block of queries at a time.

The backward pass is written out because automatic differentiation would store several arrays the
size of the scores, and would multiply matrices in float32 when the inputs have 16 bits.

In the shapes, b is the row, h the key head, k the key and d the head's width. The query heads that
share a key head are laid end to end along q, so grouped heads need no copies of the keys.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxtrain.kernels.attention import Heads, Inputs, Settings
from jaxtrain.kernels.context import active_platform
from jaxtrain.kernels.dropout import keep_mask
from jaxtrain.kernels.products import WIDENS_TRANSPOSES, flat_copy, transposed_product

LONG = 1024
"""Above this many queries, the backward pass recomputes the scores instead of storing them."""
_FEW_QUERIES, _FEW_ROWS = 8, 16

Queries = Float[Array, "b h q d"]
Keys = Float[Array, "b h k d"]
Weights = Float[Array, "b h q k"]
Bias = Float[Array, "#b h q k"] | None


class _Masks(NamedTuple):
    query_segments: Int[Array, "b q"]
    key_segments: Int[Array, "b k"]
    query_index: Int[Array, "#b q"] | None
    """Counted from the block's first key. None unless the mask depends on place."""
    dropout_key: PRNGKeyArray | None


def blockwise_attention(
    inputs: Inputs,
    settings: Settings,
    bias: Float[Array, "#rows #heads queries keys"] | None,
    query_index: Int[Array, "rows queries"] | None,
    dropout_key: PRNGKeyArray | None,
) -> Heads:
    query, key, value, query_segments, key_segments = inputs
    rows, length, heads, size = query.shape
    keys, key_heads = key.shape[1:3]
    # With heads before positions, each product is a plain batch of contiguous matrices.
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    in_order = settings.depends_on_place and query_index is None
    index = jnp.arange(length)[None] if in_order else query_index
    settings = settings._replace(recompute=length > LONG)
    block = 512 if settings.recompute else 256 if in_order else length

    outputs = []
    for start in range(0, length, block):
        these = slice(start, start + block)
        seen = settings.keys_in_reach(these, keys) if in_order else slice(0, keys)
        places = index - seen.start if index is not None and seen.start else index
        masks = _Masks(
            jnp.tile(query_segments[:, these], heads // key_heads),
            key_segments[:, seen],
            None if places is None else jnp.tile(places[:, these], heads // key_heads),
            None if dropout_key is None else jax.random.fold_in(dropout_key, start),
        )
        grouped = query[:, :, these].reshape(rows, key_heads, -1, size)
        own_bias = None if bias is None else _group(bias[..., these, seen], heads, key_heads)
        output = _attend(settings, grouped, key[:, :, seen], value[:, :, seen], own_bias, masks)
        outputs.append(output.reshape(rows, heads, -1, size))
    return jnp.concatenate(outputs, axis=2).swapaxes(1, 2)


def _group(bias: Float[Array, "#b #heads queries k"], heads: int, key_heads: int) -> Bias:
    rows, _, queries, keys = bias.shape
    by_head = jnp.broadcast_to(bias.astype(jnp.float32), (rows, heads, queries, keys))
    return by_head.reshape(rows, key_heads, -1, keys)


def _einsum(axes: str, left: Array, right: Array) -> Array:
    is_few = left.shape[2] <= _FEW_QUERIES  # Then copying a cache costs more than its product.
    if active_platform.value == "cpu" and left.dtype == jnp.bfloat16 and not is_few:
        if WIDENS_TRANSPOSES and axes == "bhqd,bhkd->bhqk":
            axes, right = "bhqd,bhdk->bhqk", right.mT
        left, right = flat_copy(left), flat_copy(right)
    return jnp.einsum(axes, left, right, preferred_element_type=jnp.float32)


def _scores(settings: Settings, query: Queries, key: Keys) -> Weights:
    if active_platform.value == "cpu" and query.shape[2] <= _FEW_QUERIES:
        # The CPU repacks the right operand, which for a cache takes longer than the product.
        axes = ((3,), (3,)), ((0, 1), (0, 1))
        by_key = jax.lax.dot_general(key, query, axes, preferred_element_type=jnp.float32)
        products = jax.lax.optimization_barrier(by_key).swapaxes(2, 3)
    else:
        products = _einsum("bhqd,bhkd->bhqk", query, key)
    scores, cap = products * settings.scale, settings.soft_cap
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def _weights(settings: Settings, query: Queries, key: Keys, bias: Bias, masks: _Masks) -> Weights:
    """The softmax's numerators, in float32. All zero for a query that sees no key."""
    visible = masks.query_segments[:, :, None] == masks.key_segments[:, None, :]
    if masks.query_index is not None:
        key_index = jnp.arange(key.shape[2])
        visible &= settings.allows(masks.query_index[:, :, None], key_index)
    scores = _scores(settings, query, key)
    if bias is not None:
        scores += bias
    scores = jnp.where(visible[:, None], scores, -jnp.inf)
    return jnp.exp(scores - jnp.maximum(scores.max(-1, keepdims=True), -1e30))


def _drop(settings: Settings, weights: Weights, masks: _Masks) -> Weights:
    if masks.dropout_key is None:
        return weights
    return jnp.where(keep_mask(masks.dropout_key, weights.shape, settings.dropout_rate), weights, 0)


def _forward(
    settings: Settings, query: Queries, key: Keys, value: Keys, bias: Bias, masks: _Masks
) -> tuple[Queries, tuple]:
    weights = _weights(settings, query, key, bias, masks)
    # The largest weight is 1, so this floor only touches a query that sees no key.
    total = jnp.maximum(weights.sum(-1, keepdims=True), 1)
    weights = weights.astype(value.dtype)
    # Normalising the output is cheaper than normalising the weights, which are more.
    output = _einsum("bhqk,bhkd->bhqd", _drop(settings, weights, masks), value)
    output = (output / (total * (1 - settings.dropout_rate))).astype(query.dtype)
    stored = None if settings.recompute else weights
    return output, (query, key, value, bias, masks, stored, total, output)


def _by_key(weights: Weights, values: Queries) -> Keys:
    if active_platform.value == "cpu":
        return transposed_product(weights, values)
    return _einsum("bhqk,bhqd->bhkd", weights, values)


def _over_rows(x: Weights) -> Float[Array, "1 h q k"]:
    """The CPU is ten times slower to sum a short first axis than to add its slices."""
    if active_platform.value == "cpu" and len(x) <= _FEW_ROWS:
        return reduce(jnp.add, jnp.split(x, len(x)))
    return x.sum(0, keepdims=True)


def _backward(
    settings: Settings, saved: tuple, d_output: Queries
) -> tuple[Queries, Keys, Keys, Bias, None]:
    query, key, value, bias, masks, weights, total, output = saved
    dtype = query.dtype
    if weights is None or settings.soft_cap is not None:
        # Without the barrier, the compiler would spot the forward pass's scores and keep those.
        query, key, d_output = jax.lax.optimization_barrier((query, key, d_output))
    if weights is None:
        weights = _weights(settings, query, key, bias, masks).astype(dtype)
    kept = _drop(settings, weights, masks)
    d_output = d_output.astype(jnp.float32) / total
    d_total = -(d_output * output).sum(-1, keepdims=True)
    d_sum = (d_output / (1 - settings.dropout_rate)).astype(dtype)
    d_kept = _einsum("bhqd,bhkd->bhqk", d_sum, value)
    d_scores = kept * d_kept + weights * d_total
    d_bias = None
    if bias is not None:
        d_bias = _over_rows(d_scores) if len(bias) == 1 else d_scores
    if settings.soft_cap is not None:
        d_scores *= 1 - jnp.square(_scores(settings, query, key) / settings.soft_cap)
    d_scores = d_scores.astype(dtype)
    d_query = _einsum("bhqk,bhkd->bhqd", d_scores, key) * settings.scale
    d_key = _by_key(d_scores, query) * settings.scale
    d_value = _by_key(kept, d_sum)
    return d_query.astype(dtype), d_key.astype(dtype), d_value.astype(dtype), d_bias, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    settings: Settings, query: Queries, key: Keys, value: Keys, bias: Bias, masks: _Masks
) -> Queries:
    return _forward(settings, query, key, value, bias, masks)[0]


_attend.defvjp(_forward, _backward)
