"""Optax optimisers, and the learning rate of each step and each layer.

The optimiser is built with a rate of 1, and the step scales its updates. The rate is then plain
state: a plateau lowers it, and a longer run stretches it, without touching the optimiser's own.
"""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxtrain.config.schema import OptimizerConfig
from jaxtrain.errors import UserError
from jaxtrain.hardware.stacks import layer_paths, stack_at, stack_of
from jaxtrain.models.pure_model import Weights

_BLOCK = re.compile(r"((?:[^/]+/)*?(?:layers|blocks))[/_](\d+)/")
"""Linen calls the items of a list `layers_0` and so on."""
_EMBEDDING = re.compile(
    r"(backbone/|decoder/)?(stem|embed\w*|tokens|positions|position_bias|distances|distance_norm)/"
)
_LAST_NORM = re.compile(r"(backbone/|decoder/)?norm/")
_LISTS_IN_ORDER = (
    ["backbone/blocks/layers", "decoder/blocks/layers"],
    ["backbone/convolutions/layers", "backbone/dense/layers"],
)
"""Paths do not say which of two lists comes first, so only these models may have two."""


def _decayed(params: dict[str, Any]) -> dict[str, bool]:
    """Matrices and kernels decay. Biases and norms do not."""
    exempt = ("bias", "scale")
    return {
        path: p.ndim > 1 and path.rpartition("/")[2] not in exempt for path, p in params.items()
    }


def clipped(gradients: Any, limit: float) -> Any:
    """`optax.clip_by_global_norm` as one multiplication, which fuses into the update after it.

    Optax divides every element, and the compiler then keeps a second copy of the gradients.
    """
    factor = jnp.minimum(limit / optax.tree.norm(gradients), 1)
    return jax.tree.map(lambda gradient: gradient * factor, gradients)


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


def _layer_by_layer(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Shows `optimizer` one layer of each stack, so that no rule is misled by a stack's rank."""

    def over_stacks(function: Callable[..., Any], arguments: Any, outputs: Any) -> Any:
        stacks = (stack_at(path) for path, _ in jax.tree.leaves_with_path(arguments))
        for stack in dict.fromkeys(filter(None, stacks)):
            axes = jax.tree.map_with_path(
                lambda path, _, stack=stack: 0 if stack_at(path) == stack else None,
                (arguments, outputs),
            )
            function = jax.vmap(function, *axes)
        return function(*arguments)

    def init(params: Any) -> Any:
        one_layer = {
            path: jax.ShapeDtypeStruct(p.shape[1:] if stack_of(path) else p.shape, p.dtype)
            for path, p in params.items()
        }
        return over_stacks(optimizer.init, (params,), jax.eval_shape(optimizer.init, one_layer))

    def update(gradients: Any, state: Any, params: Any) -> Any:
        return over_stacks(optimizer.update, (gradients, state, params), (gradients, state))

    return optax.GradientTransformation(init, update)


def build_optimizer(config: OptimizerConfig, compact: bool = False) -> optax.GradientTransformation:
    """`compact` keeps Adam's first moment in bfloat16, which takes a sixth off a checkpoint."""
    betas: dict[str, Any] = dict(zip(("b1", "b2"), config.betas or (), strict=False))
    # Each step changes a slower moment by too little for bfloat16 to hold.
    first_moment = jnp.bfloat16 if compact and betas.get("b1", 0) <= 0.9 else None
    adam = partial(optax.scale_by_adam, **betas, eps=config.epsilon or 1e-8, mu_dtype=first_moment)
    directions: dict[str, Callable[[], optax.GradientTransformation]] = {
        "adamw": adam,
        "adam": adam,
        "sgd": lambda: optax.trace(config.momentum) if config.momentum else optax.identity(),
        "lion": partial(optax.scale_by_lion, **betas),
        "adafactor": lambda: optax.chain(
            optax.adafactor(multiply_by_parameter_scale=False), optax.scale(-1)
        ),
        "muon": lambda: optax.chain(_muon(), optax.scale(-1)),
    }
    stages = [directions[config.name]()]
    if config.weight_decay:
        decay = optax.add_decayed_weights(config.weight_decay, _decayed)
        stages.insert(0 if config.name in ("adam", "sgd") else 1, decay)
    stages = [_layer_by_layer(stage) for stage in stages]
    if limit := config.clip_norm:
        stages.insert(0, optax.stateless(lambda gradients, _: clipped(gradients, limit)))
    return optax.chain(*stages, optax.scale(-1))


def warmup_steps(config: OptimizerConfig, total_steps: int) -> int:
    steps = round(config.warmup * total_steps if config.warmup < 1 else config.warmup)
    if steps >= 2**31:
        raise UserError(f"optimizer.warmup is {steps:,} steps, too many to count. Lower it.")
    return steps


def rate_factor(
    step: Int[Array, ""], schedule: str | None, warmup: Int[Array, ""], total: Int[Array, ""]
) -> Float[Array, ""]:
    """The share of the peak rate at a step, counted from 0. It matches transformers' schedules.

    Optax's own need their lengths as constants, and a longer run would then be another program.
    """
    done = jnp.clip((step - warmup) / jnp.maximum(total - warmup, 1), 0, 1)
    after_warmup = {
        "constant": jnp.ones_like(done),
        "linear": 1 - done,
        "cosine": (1 + jnp.cos(jnp.pi * done)) / 2,
    }[schedule or "constant"]
    return jnp.where(step < warmup, step / jnp.maximum(warmup, 1), after_warmup)


def rate_shares(paths: Collection[str], trained: Collection[str], decay: float) -> dict[str, float]:
    """`optimizer.layer_decay`: each `trained` weight's share of the learning rate, from its path.

    As in BEiT and timm, the head and the last norm take it all, each block takes `decay` times the
    share of the one above, and the embeddings come one step below the first block. Frozen blocks
    count too, so freezing one changes no other rate.
    """
    own = [path for path in paths if not path.startswith("head/")]
    blocks = sorted({(found[1], int(found[2])) for found in map(_BLOCK.match, own) if found})
    lists = sorted({folder for folder, _ in blocks})
    if not blocks:
        raise _no_layers("this model has no list of layers")
    if len(lists) > 1 and lists not in _LISTS_IN_ORDER:
        raise _no_layers(f"nothing says whether {lists[0]} or {lists[1]} comes first")

    def layers_above(path: str) -> int:
        if path.startswith("head/"):
            return 0
        if found := _BLOCK.match(path):
            return len(blocks) - blocks.index((found[1], int(found[2])))
        if _EMBEDDING.match(path):
            return len(blocks) + 1
        if _LAST_NORM.match(path):  # It goes with what reads it, which may be a decoder.
            in_decoder = sum(folder.startswith("decoder/") for folder, _ in blocks)
            return in_decoder * path.startswith("backbone/")
        raise _no_layers(f"nothing says how deep {path} lies")

    depths = {path: layers_above(path) for path in trained}
    if not any(depths.values()):
        raise UserError("optimizer.layer_decay: only the head trains. Remove it, or freeze less.")
    return {path: decay**depth for path, depth in depths.items()}


def scaled_by_layer(updates: Weights, shares: Mapping[str, float]) -> Weights:
    """Each layer of a stack has its own share."""
    scaled = {}
    for path, update in updates.items():
        each = np.array([shares[layer] for layer in layer_paths(path)], update.dtype)
        scaled[path] = update * each.reshape((-1, *[1] * update.ndim)[: update.ndim])
    return scaled


def _no_layers(cause: str) -> UserError:
    return UserError(
        f"optimizer.layer_decay: {cause}. Remove it. A module of your own needs its weights in "
        "`stem` or `embed`, one list named `layers` or `blocks`, a last `norm`, and `head`."
    )
