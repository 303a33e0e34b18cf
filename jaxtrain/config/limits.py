"""Settings that cannot be honoured. Left alone, each would be ignored, or crash and name no key."""

import math
from operator import attrgetter

from jaxtrain.config.schema import Config, OptimizerConfig
from jaxtrain.errors import UserError

MOST_STEPS = 2**31 - 1
"""The devices count them in 32 bits."""
_WIDTHS = "hidden", "channels", "embedding", "heads"
_LIMITS = {
    "optimizer.warmup": MOST_STEPS,
    "optimizer.learning_rate": 10**38,
    "training.steps": MOST_STEPS,
    "model.vocabulary": 2**28,
    "model.layers": 2**12,
    **{f"model.{key}": 2**24 for key in _WIDTHS},
}
_OPTIMIZERS_WITH = {"betas": ("adam", "adamw", "lion"), "epsilon": ("adam", "adamw")}


def check_limits(config: Config) -> None:
    _check_optimizer(config.optimizer)
    sizes = {key: (attrgetter(key)(config), most) for key, most in _LIMITS.items()}
    sizes["model.lora.rank"] = config.model.lora and config.model.lora.rank, 2**16
    for key, (value, most) in sizes.items():
        if max(value if isinstance(value, list) else [value or 0], default=0) > most:
            raise UserError(f"{key} is {value}, which no device can take. Set it below {most:,}.")
    if math.prod(config.data.shape or ()) > 2**28:
        raise UserError(
            f"data.shape is {config.data.shape}, and no device can train on pictures that large. "
            "Lower it, such as to [224, 224, 3]."
        )


def _check_optimizer(config: OptimizerConfig) -> None:
    for key, names in _OPTIMIZERS_WITH.items():
        if getattr(config, key) and config.name not in names:
            raise UserError(
                f"optimizer.{key} is for {', '.join(names[:-1])} and {names[-1]}, not "
                f"{config.name}. Remove it, or change optimizer.name."
            )
    # Adam would divide by zero.
    if config.epsilon and config.epsilon < 1e-37:
        raise UserError(f"optimizer.epsilon is {config.epsilon}, which is 0 in float32. Raise it.")
    if config.betas and (beta := max(config.betas)) > 1 - 3e-8:
        raise UserError(f"optimizer.betas has {beta}, which is 1 in float32. Lower it.")
