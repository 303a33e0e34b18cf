"""Cross-entropy over a vocabulary, without ever holding every token's logits.

Scored tokens are moved to the front and taken a chunk at a time, and the loop ends with the last
of them. JAX cannot differentiate a loop whose length is a run-time value, so each chunk computes
its gradient on the spot, which also saves computing its logits a second time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxtrain.kernels.context import active_platform

CHUNKS = "loss_chunks"
"""The loop's name, in a compiled program or a profile."""


class Vocabulary(NamedTuple):
    matrix: Float[Array, "vocabulary width"]
    bias: Float[Array, " vocabulary"] | None
    cap: float | None = None
    """A soft cap: tanh squeezes the logits to less than this size."""


class Scored(NamedTuple):
    """Tokens in groups, one for each device that shares the rows, so none changes device."""

    hidden: Float[Array, "groups tokens width"]
    targets: Int[Array, "groups tokens"]
    weights: Float[Array, "groups tokens"]


def chunk_size(tokens_per_group: int, on_cpu: bool = False) -> int:
    """Each chunk reads the whole matrix, so it must be large; but the last one is partly waste."""
    return min(tokens_per_group, 128 if on_cpu else 512)


def chunked_cross_entropy(
    hidden: Float[Array, "rows length width"],
    vocabulary: Vocabulary,
    targets: Int[Array, "rows length"],
    weights: Float[Array, "rows length"],
    groups: int = 1,
) -> Float[Array, ""]:
    """The weighted sum of the losses. The product is in `hidden`'s dtype, the rest in float32."""
    size, scored, _ = _to_front(hidden, targets, weights, groups)
    return _total(size, scored, vocabulary)


def token_losses(
    hidden: Float[Array, "rows length width"],
    vocabulary: Vocabulary,
    targets: Int[Array, "rows length"],
    weights: Float[Array, "rows length"],
    groups: int = 1,
) -> Float[Array, "rows length"]:
    """Each token's weighted loss. This cannot be differentiated."""
    size, scored, front = _to_front(hidden, targets, weights, groups)

    def write(start: Array, chunk: Scored, losses: Array) -> Array:
        new = _chunk_losses(chunk, vocabulary)[0]
        return jax.lax.dynamic_update_slice_in_dim(losses, new, start, 1)

    losses = _over_chunks(size, scored, write, jnp.zeros_like(scored.weights))[:, : front.shape[1]]
    back = jax.vmap(lambda group, order: group.at[order].set(group, unique_indices=True))
    return back(losses, front).reshape(weights.shape)


def _to_front(
    hidden: Array, targets: Array, weights: Array, groups: int
) -> tuple[int, Scored, Int[Array, "groups tokens"]]:
    """A chunk's size; the tokens, scored ones first, in whole chunks; and where each came from."""
    weights, targets = weights.reshape(groups, -1), targets.reshape(groups, -1)
    size = chunk_size(weights.shape[1], active_platform.value == "cpu")
    front = jax.vmap(_scored_first)(weights != 0)

    def move(x: Array) -> Array:
        moved = jax.vmap(lambda group, order: group.at[order].get(unique_indices=True))(x, front)
        return jnp.pad(moved, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2))

    parts = hidden.reshape(groups, -1, hidden.shape[-1]), targets, weights
    return size, Scored(*map(move, parts)), front


def _scored_first(scored: Bool[Array, " tokens"]) -> Int[Array, " tokens"]:
    """A stable order, found by counting: a sort takes seconds to compile for a TPU."""
    before, places = jnp.cumsum(scored), jnp.arange(len(scored))
    goes_to = jnp.where(scored, before - 1, before[-1] + places - before)
    return places.at[goes_to].set(places, unique_indices=True)


def _chunk_losses(
    chunk: Scored, vocabulary: Vocabulary
) -> tuple[Float[Array, "groups tokens"], Float[Array, "groups tokens vocabulary"]]:
    """The losses, and their gradient with respect to the logits before any cap."""
    logits = _product("gtw,vw->gtv", chunk.hidden, vocabulary.matrix, chunk.hidden.dtype)
    if vocabulary.bias is not None:
        logits += vocabulary.bias
    if vocabulary.cap is not None:
        logits = vocabulary.cap * jnp.tanh(logits / vocabulary.cap)
    is_target = chunk.targets[..., None] == jnp.arange(logits.shape[-1])
    normaliser = jax.nn.logsumexp(logits, axis=-1)
    losses = normaliser - jnp.where(is_target, logits, 0).sum(axis=-1)
    slopes = jnp.exp(logits - normaliser[..., None]) - is_target
    if vocabulary.cap is not None:
        slopes *= 1 - jnp.square(logits / vocabulary.cap)
    return losses * chunk.weights, slopes * chunk.weights[..., None]


def _product(axes: str, left: Array, right: Array, dtype: Any) -> Array:
    """Automatic differentiation would run the backward products in float32."""
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(axes, *operands, preferred_element_type=jnp.float32)


def _over_chunks(size: int, scored: Scored, body: Callable[..., Any], carry: Any) -> Any:
    def one(index: Int[Array, ""], carry: Any) -> Any:
        chunk = Scored(*(jax.lax.dynamic_slice_in_dim(x, index * size, size, 1) for x in scored))
        return body(index * size, chunk, carry)

    most = (scored.weights != 0).sum(axis=1).max()
    with jax.named_scope(CHUNKS):
        return jax.lax.fori_loop(0, (most + size - 1) // size, one, carry)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(size: int, scored: Scored, vocabulary: Vocabulary) -> Float[Array, ""]:
    def add(start: Array, chunk: Scored, total: Array) -> Array:
        return total + _chunk_losses(chunk, vocabulary)[0].sum()

    return _over_chunks(size, scored, add, jnp.float32(0))


def _total_and_gradients(size: int, scored: Any, vocabulary: Any) -> tuple[Array, Any]:
    # A frozen matrix needs no gradient, and that gradient is a third of the work.
    trains = any(part is not None and part.perturbed for part in vocabulary[:2])
    scored, vocabulary = jax.custom_derivatives.custom_vjp_primal_tree_values((scored, vocabulary))

    def add(start: Array, chunk: Scored, carry: Any) -> Any:
        total, to_hidden, to_vocabulary = carry
        (losses, slopes), dtype = _chunk_losses(chunk, vocabulary), chunk.hidden.dtype
        to_chunk = _product("gtv,vw->gtw", slopes, vocabulary.matrix, dtype).astype(dtype)
        to_hidden = jax.lax.dynamic_update_slice_in_dim(to_hidden, to_chunk, start, 1)
        if trains:
            to_matrix = _product("gtv,gtw->vw", slopes, chunk.hidden, dtype)
            to_bias = None if vocabulary.bias is None else slopes.sum(axis=(0, 1))
            to_vocabulary = jax.tree.map(
                lambda old, new: old + new.astype(old.dtype),
                to_vocabulary,
                Vocabulary(to_matrix, to_bias),
            )
        return total + losses.sum(), to_hidden, to_vocabulary

    weights = vocabulary._replace(cap=None) if trains else None
    zeros = jax.tree.map(jnp.zeros_like, (scored.hidden, weights))
    total, *gradients = _over_chunks(size, scored, add, (jnp.float32(0), *zeros))
    return total, gradients


def _scaled_gradients(size: int, gradients: Any, factor: Float[Array, ""]) -> tuple[Any, Any]:
    to_hidden, to_vocabulary = jax.tree.map(lambda g: (g * factor).astype(g.dtype), gradients)
    return Scored(to_hidden, None, None), to_vocabulary  # type: ignore[arg-type]


_total.defvjp(_total_and_gradients, _scaled_gradients, symbolic_zeros=True)
