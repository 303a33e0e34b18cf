"""Optax optimisers and learning-rate schedules.

The optimiser is built with a rate of 1, and the step scales its updates. The rate is then plain
state: a plateau lowers it, and a longer run stretches it, without touching the optimiser's own.
"""

from functools import partial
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


def _clip(limit: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` as one multiplication, which fuses into the update after it.

    Optax divides every element, and the compiler then keeps a second copy of the gradients.
    """

    def clip(gradients: Any, params: Any) -> Any:
        factor = jnp.minimum(limit / optax.tree.norm(gradients), 1)
        return jax.tree.map(lambda gradient: gradient * factor, gradients)

    return optax.stateless(clip)


def _muon() -> optax.GradientTransformation:
    """Muon is meant for hidden matrices. Embeddings, the head and vectors go to Adam."""

    def axes(path: jax.tree_util.KeyPath, weight: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True)
        is_hidden = weight.ndim == 2 and not name.startswith("head/") and "embed" not in name
        return optax.contrib.MuonDimensionNumbers() if is_hidden else None

    hidden_matrices = partial(jax.tree.map_with_path, axes)
    # An update of this size is about Adam's, so one learning rate suits both.
    return optax.contrib.muon(
        1.0, muon_weight_dimension_numbers=hidden_matrices, consistent_rms=0.2
    )


def build_optimizer(config: OptimizerConfig, compact: bool = False) -> optax.GradientTransformation:
    """`compact` keeps Adam's first moment in bfloat16, which takes a sixth off a checkpoint."""
    adam = partial(optax.scale_by_adam, mu_dtype=jnp.bfloat16 if compact else None)
    directions = {
        "adamw": adam,
        "adam": adam,
        "sgd": lambda: optax.trace(config.momentum) if config.momentum else optax.identity(),
        "lion": optax.scale_by_lion,
        "adafactor": lambda: optax.chain(
            optax.adafactor(multiply_by_parameter_scale=False), optax.scale(-1)
        ),
        "muon": lambda: optax.chain(_muon(), optax.scale(-1)),
    }
    stages = [directions[config.name]()]
    if config.weight_decay:
        decay = optax.add_decayed_weights(config.weight_decay, _decayed)
        stages.insert(0 if config.name in ("adam", "sgd") else 1, decay)
    if config.clip_norm:
        stages.insert(0, _clip(config.clip_norm))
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
