"""The two things that the devices do to generate text: read prompts, and write tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxtrain.errors import UserError
from jaxtrain.kernels.context import active_precision
from jaxtrain.models.cache import Arrivals, KeyValueCache, Rings, Tick
from jaxtrain.models.heads import LanguageModel
from jaxtrain.models.parts import Tokens

STEPS = 16
"""Tokens that `write` adds to each row before the host may refill rows, or stop."""
ENDED, NOT_FINITE = -1, -2
"""What `write` gives in place of a token."""


class Sampler(NamedTuple):
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def check(self) -> None:
        if not self.temperature >= 0:
            raise UserError(f"temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top_k must be 1 or more, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def narrow(self, logits: Float[Array, " vocabulary"]) -> Float[Array, " vocabulary"]:
        """Applies the temperature, and rules out what `top_k` and then `top_p` reject."""
        logits = logits / self.temperature
        if self.top_k is None and self.top_p is None:
            return logits
        best, _ = jax.lax.top_k(logits, min(self.top_k or len(logits), len(logits)))
        if self.top_p is not None:
            shares = jax.nn.softmax(best)
            best = jnp.where(jnp.cumsum(shares) - shares < self.top_p, best, jnp.inf)
        return jnp.where(logits >= best.min(), logits, -jnp.inf)

    def choose(self, logits: Float[Array, " vocabulary"], key: PRNGKeyArray) -> Int[Array, ""]:
        if self.temperature == 0:
            return jnp.argmax(logits)
        return jax.random.categorical(key, self.narrow(logits))


class Texts(NamedTuple):
    """Where the text in each row of the cache stands."""

    tokens: Int[Array, " rows"]
    """The newest, which is not yet in the cache."""
    positions: Int[Array, " rows"]
    """Of those tokens."""
    starts: Int[Array, " rows"]
    """The position of the prompt's last token."""
    stops: Int[Array, " rows"]
    """The position of the last token that may be written. An idle row has reached it."""
    seeds: UInt32[Array, " rows"]


def read(
    model: LanguageModel, rings: list[Rings], prompts: Tokens, arrivals: Arrivals
) -> list[Rings]:
    """Puts packed prompts into the cache."""
    caches = [KeyValueCache(own, arrivals) for own in rings]
    model.backbone(prompts, caches=caches)
    return [cache.rings for cache in caches]


def write(
    model: LanguageModel,
    rings: list[Rings],
    texts: Texts,
    clock: Int[Array, ""],
    end_ids: tuple[int, ...],
    sampler: Sampler,
) -> tuple[list[Rings], Int[Array, "rows steps"]]:
    """The next `STEPS` tokens of each text. It returns early once all have ended."""
    keys = jax.vmap(jax.random.key)(texts.seeds)

    def unfinished(state: tuple) -> Array:
        step, _, is_open, *_ = state
        return (step < STEPS) & is_open.any()

    def advance(state: tuple) -> tuple:
        step, tokens, is_open, written, rings = state
        positions = texts.positions + step
        caches = [KeyValueCache(own, Tick(clock + step, positions)) for own in rings]
        newest = Tokens(tokens[:, None], jnp.ones_like(tokens)[:, None], positions[:, None])
        hidden = model.backbone(newest, caches=caches)[:, 0]
        # In 16 bits, so that a frozen output matrix is not widened at every step.
        logits = model.logits(hidden.astype(active_precision.value))
        # A draw depends on its text's seed and position alone, and not on the batch.
        draws = jnp.where(positions == texts.starts, 0, positions)
        tokens = jax.vmap(sampler.choose)(logits, jax.vmap(jax.random.fold_in)(keys, draws))
        marked = jnp.where(jnp.isin(tokens, jnp.array(end_ids, jnp.int32)), ENDED, tokens)
        marked = jnp.where(jnp.isfinite(hidden).all(axis=-1), marked, NOT_FINITE)
        written = written.at[:, step].set(jnp.where(is_open, marked, ENDED))
        is_open &= (marked >= 0) & (positions + 1 < texts.stops)
        return step + 1, tokens, is_open, written, [cache.rings for cache in caches]

    written = jnp.full((len(texts.tokens), STEPS), ENDED)
    state = 0, texts.tokens, texts.positions < texts.stops, written, rings
    *_, written, rings = jax.lax.while_loop(unfinished, advance, state)
    return rings, written
