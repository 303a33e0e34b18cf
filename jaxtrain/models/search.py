"""How an encoder-decoder writes: by the likeliest token, by sampling, or by beam search.

One program reads a batch of inputs and writes all of their answers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxtrain.hardware.sharding import keep_rows
from jaxtrain.kernels.context import active_precision
from jaxtrain.models.cache import ring_shapes
from jaxtrain.models.encoder_decoder import EncoderDecoder
from jaxtrain.models.generation import ENDED, NOT_FINITE, Sampler


class Rules(NamedTuple):
    """Which tokens a decoder may write where."""

    opening: Sequence[Sequence[int]]
    """The tokens before an answer. Where there is a choice, such as of languages, the model's."""
    end_ids: Sequence[int]
    never: Sequence[int] = ()
    never_first: Sequence[int] = ()

    def narrow(
        self, scores: Float[Array, "*rows vocabulary"], count: Int[Array, ""]
    ) -> Float[Array, "*rows vocabulary"]:
        """`count` tokens of the answer are written. Below 0, that many of the opening are not."""
        opening, size = self.opening[1:], scores.shape[-1]
        allowed = [np.isin(np.arange(size), ids) for ids in opening]
        allowed.append(~np.isin(np.arange(size), [*self.never, *self.never_first]))
        allowed.append(~np.isin(np.arange(size), self.never))
        row = jnp.asarray(np.stack(allowed))[jnp.minimum(count, 1) + len(opening)]
        scores = jnp.where(row, scores, -jnp.inf)
        certain = jnp.where(jnp.arange(size) == scores.argmax(-1, keepdims=True), 0, -jnp.inf)
        return jnp.where(count < 0, certain, scores) if opening else scores

    def ends(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return jnp.isin(tokens, jnp.array(self.end_ids, jnp.int32))


class Search(NamedTuple):
    newest: Int[Array, "rows beams"]
    parents: Int[Array, "rows beams"]
    """The beam that each one continues."""
    texts: Int[Array, "rows beams capacity"]
    scores: Float[Array, "rows beams"]
    """The sum of each text's log-probabilities."""
    finished: Float[Array, "rows beams"]
    """The best means of those that have ended, in order."""
    answers: Int[Array, "rows capacity"]
    is_open: Bool[Array, " rows"]


def write(
    model: EncoderDecoder,
    inputs: Any,
    seeds: UInt32[Array, " rows"],
    most: Int[Array, " rows"],
    *,
    capacity: int,
    rules: Rules,
    beams: int,
    sampler: Sampler,
) -> Int[Array, "rows capacity"]:
    """Up to `most` tokens for each input, and then `ENDED`. `capacity` includes the opening."""
    memory, rows = model.encode(inputs), len(most)
    projected = model.decoder.project(memory)
    shapes = ring_shapes(model.decoder.blocks.layers, rows * beams, capacity)

    def advance(state: tuple) -> tuple:
        position, search, rings, is_finite = state
        newest = model.tokens(search.newest.reshape(-1, 1))
        hidden, rings = model.decoder.step(newest, position, rings, memory, projected)
        logits = model.logits(hidden.reshape(rows, beams, -1).astype(active_precision.value))
        is_finite &= ~search.is_open | jnp.isfinite(logits).all(axis=(1, 2))
        count = position + 1 - len(rules.opening)
        scores = rules.narrow(jax.nn.log_softmax(logits), count)
        if beams == 1:
            search = _one_token(search, scores[:, 0], count, most, rules, sampler, seeds)
        else:
            search = _best_beams(search, scores, count, most, rules)
            rings = jax.tree.map(lambda ring: _following(ring, search.parents), rings)
        return position + 1, keep_rows(search), rings, is_finite

    none = jnp.full((rows, beams), -jnp.inf)
    start = Search(
        newest=jnp.full((rows, beams), rules.opening[0][0], jnp.int32),
        parents=jnp.zeros((rows, beams), jnp.int32),
        texts=jnp.full((rows, beams, capacity), ENDED, jnp.int32),
        scores=none.at[:, 0].set(0),  # The beams start alike, so only one may count.
        finished=none,
        answers=jnp.full((rows, capacity), ENDED, jnp.int32),
        is_open=most > 0,
    )
    rings = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    state = jnp.int32(0), start, rings, jnp.ones(rows, bool)
    _, search, _, is_finite = jax.lax.while_loop(lambda s: s[1].is_open.any(), advance, state)
    return jnp.where(is_finite[:, None], search.answers, NOT_FINITE)


def _one_token(
    search: Search,
    scores: Float[Array, "rows vocabulary"],
    count: Int[Array, ""],
    most: Int[Array, " rows"],
    rules: Rules,
    sampler: Sampler,
    seeds: UInt32[Array, " rows"],
) -> Search:
    # A draw depends on its text's seed and position alone, and not on the batch.
    keys = jax.vmap(lambda seed: jax.random.fold_in(jax.random.key(seed), count))(seeds)
    tokens = jax.vmap(sampler.choose)(scores, keys)
    goes_on = search.is_open & ~rules.ends(tokens)
    answers = _with(search.answers, jnp.where(goes_on, tokens, ENDED), count)
    return search._replace(
        newest=tokens[:, None], answers=answers, is_open=goes_on & (count + 1 < most)
    )


def _best_beams(
    search: Search,
    scores: Float[Array, "rows beams vocabulary"],
    count: Int[Array, ""],
    most: Int[Array, " rows"],
    rules: Rules,
) -> Search:
    """As transformers does by default: a finished text is judged by its mean log-probability."""
    rows, beams, vocabulary = scores.shape
    # There are enough candidates to fill the beams, even if every one that can end does.
    totals = (search.scores[..., None] + scores).reshape(rows, -1)
    totals, chosen = jax.lax.top_k(totals, max(2, 1 + len(rules.end_ids)) * beams)
    parents, tokens = jnp.divmod(chosen, vocabulary)
    ends, length = rules.ends(tokens), jnp.maximum(count + 1, 1)
    texts = _with(_pick(search.texts, parents), jnp.where(ends, ENDED, tokens), count)
    stops = ends | (count + 1 >= most[:, None])

    means = jnp.where(stops & search.is_open[:, None], totals / length, -jnp.inf)[:, :beams]
    finished, ranks = jax.lax.top_k(jnp.hstack([search.finished, means]), beams)
    answers = _pick(
        jnp.hstack([search.answers[:, None], texts]), (ranks[:, :1] - beams + 1).clip(0)
    )

    running, kept = jax.lax.top_k(jnp.where(stops, -jnp.inf, totals), beams)
    is_open = search.is_open & (running[:, 0] / length > finished[:, -1])
    tokens, parents, texts = (_pick(part, kept) for part in (tokens, parents, texts))
    return Search(tokens, parents, texts, running, finished, answers[:, 0], is_open)


def _with(
    texts: Int[Array, "*texts capacity"], tokens: Int[Array, "*texts"], place: Int[Array, ""]
) -> Int[Array, "*texts capacity"]:
    return jnp.where(jnp.arange(texts.shape[-1]) == place, tokens[..., None], texts)


def _pick(options: Int[Array, "rows options ..."], which: Int[Array, "rows picks"]) -> Array:
    return jax.vmap(lambda own, index: own[index])(options, which)


def _following(
    ring: Float[Array, "*layers texts heads places size"], parents: Int[Array, "rows beams"]
) -> Float[Array, "*layers texts heads places size"]:
    """Each beam takes over its parent's keys or values, which are on the same device."""
    by_row = ring.reshape(-1, *parents.shape, *ring.shape[-3:])
    return jax.vmap(_pick, (0, None))(by_row, parents).reshape(ring.shape)
