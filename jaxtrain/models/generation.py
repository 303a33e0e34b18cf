"""Text from a causal language model, a token at a time, with a key-value cache."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxtrain.errors import UserError
from jaxtrain.models.attention import KeyValueCache
from jaxtrain.models.heads import LanguageModel
from jaxtrain.models.parts import Tokens

logger = logging.getLogger(__name__)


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

    def __call__(self, logits: Float[Array, " vocabulary"], key: PRNGKeyArray) -> Int[Array, ""]:
        if self.temperature == 0:
            return jnp.argmax(logits)
        return jax.random.categorical(key, self.narrow(logits))


def generate(
    model: LanguageModel,
    prompt_ids: Sequence[int],
    *,
    max_new_tokens: int,
    end_ids: Collection[int],
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
) -> list[int]:
    """The tokens that follow the prompt, up to but not including one of `end_ids`.

    A temperature of 0 takes the likeliest token each time.
    """
    sampler = Sampler(temperature, top_k, top_p)
    sampler.check()
    count = _room(model, len(prompt_ids), max_new_tokens)
    model = nnx.clone(model)  # The same weights; the caller's model keeps its mode.
    model.eval()
    model.backbone.blocks.remat = False
    graph, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)
    weights = [jnp.asarray(weight) for weight in weights]
    advance = _compile(graph, structure, sampler)

    capacity = _round_up(len(prompt_ids) + count)
    caches = [block.attention.empty_cache(capacity) for block in model.backbone.blocks.layers]
    ids = np.zeros((1, _round_up(len(prompt_ids))), np.int32)
    ids[0, : len(prompt_ids)] = prompt_ids
    start, length, key = 0, len(prompt_ids), jax.random.key(seed)
    generated: list[int] = []
    for _ in range(count):
        token, caches = advance(weights, caches, ids, start, length, key)
        if int(token) in end_ids:
            break
        generated.append(int(token))
        ids, start, length = np.array([generated[-1:]], np.int32), start + length, 1
    return generated


@functools.lru_cache(maxsize=4)
def _compile(graph: nnx.GraphDef, structure: Any, sampler: Sampler) -> Callable[..., Any]:
    """One function reads the prompt and each later token, so it is compiled for two shapes."""

    def advance(
        weights: list[Array],
        caches: list[KeyValueCache],
        ids: Int[Array, "1 padded"],
        start: Int[Array, ""],
        length: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> tuple[Int[Array, ""], list[KeyValueCache]]:
        model = nnx.merge(graph, jax.tree.unflatten(structure, weights))
        # The prompt's padding enters the cache too, but is overwritten before anything sees it.
        positions = start + jnp.arange(ids.shape[1])[None]
        tokens = Tokens(ids, jnp.ones_like(ids), positions, reads=jnp.full((1, 1), length - 1))
        logits = model.logits(model.backbone(tokens, caches=caches))[0, 0]
        return sampler(logits, jax.random.fold_in(key, start)), caches

    return jax.jit(advance, donate_argnames="caches")


def _room(model: LanguageModel, prompt_length: int, wanted: int) -> int:
    """How many of the wanted tokens the model has positions for."""
    if not isinstance(model, LanguageModel) or not model.backbone.spec.causal:
        raise UserError("Only a causal language model generates text. Train with task: causal_lm.")
    limit = model.backbone.stem.max_positions
    if not 0 < prompt_length < limit:
        raise UserError(
            f"The prompt has {prompt_length} tokens. Give one of 1 to {limit - 1} tokens."
        )
    if prompt_length + wanted > limit:
        logger.warning(
            "The model has %d positions, which leaves room for %d new tokens.",
            limit,
            limit - prompt_length,
        )
    return max(0, min(wanted, limit - prompt_length))


def _round_up(length: int) -> int:
    """To a power of two, so that prompts of similar length share their compiled programs."""
    return max(32, 1 << (length - 1).bit_length())
