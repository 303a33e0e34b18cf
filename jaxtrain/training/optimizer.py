"""Optax optimisers and learning-rate schedules.

The optimiser is built with a rate of 1, and the step scales its updates. The rate is then plain
state: a plateau lowers it, and a longer run stretches it, without touching the optimiser's own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxtrain.config.schema import OptimizerConfig


def _decayed(params: dict[str, Any]) -> dict[str, bool]:
    """Matrices and kernels decay. Biases and norms do not."""
    exempt = ("bias", "scale")
    return {
        path: p.ndim > 1 and path.rpartition("/")[2] not in exempt for path, p in params.items()
    }


def _hidden_matrices(params: dict[str, Any]) -> dict[str, str]:
    """Muon is meant for hidden layers; embeddings, the head and vectors go to Adam."""
    return {
        path: "muon"
        if p.ndim == 2 and not path.startswith("head/") and "embed" not in path
        else "adam"
        for path, p in params.items()
    }


def build_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    directions = {
        "adamw": optax.scale_by_adam,
        "adam": optax.scale_by_adam,
        "sgd": lambda: optax.trace(config.momentum) if config.momentum else optax.identity(),
        "lion": optax.scale_by_lion,
        "adafactor": lambda: optax.chain(optax.adafactor(), optax.scale(-1)),
        "muon": lambda: optax.partition(
            {"muon": optax.contrib.scale_by_muon(), "adam": optax.scale_by_adam()}, _hidden_matrices
        ),
    }
    stages = [directions[config.name]()]
    if config.weight_decay:
        decay = optax.add_decayed_weights(config.weight_decay, _decayed)
        stages.insert(0 if config.name in ("adam", "sgd") else 1, decay)
    if config.clip_norm:
        stages.insert(0, optax.clip_by_global_norm(config.clip_norm))
    return optax.chain(*stages, optax.scale(-1))


def warmup_steps(config: OptimizerConfig, total_steps: int) -> int:
    return round(config.warmup * total_steps if config.warmup < 1 else config.warmup)


def rate_factor(
    step: Int[Array, ""], schedule: str | None, warmup: int, total_steps: int
) -> Float[Array, ""]:
    """The share of the peak rate at a step, counted from 0. It matches transformers' schedules."""
    length = max(total_steps - warmup, 1)
    after_warmup = {
        "constant": optax.constant_schedule(1.0),
        "linear": optax.linear_schedule(1.0, 0.0, length),
        "cosine": optax.cosine_decay_schedule(1.0, length),
    }[schedule or "constant"]
    rising = optax.linear_schedule(0.0, 1.0, max(warmup, 1))
    return jax.lax.convert_element_type(
        optax.join_schedules([rising, after_warmup], [warmup])(step), jnp.float32
    )
