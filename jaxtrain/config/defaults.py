"""Defaults that depend on other settings, or on the machine."""

from typing import Any

from jaxtrain.config.model import BUILT_IN_OPTIONS
from jaxtrain.config.schema import Config

_FROM_SCRATCH = {"learning_rate": 1e-3, "schedule": "constant", "clip_norm": None}
_FINE_TUNING = {"learning_rate": 5e-5, "schedule": "linear", "clip_norm": 1.0}
_LORA = _FINE_TUNING | {"learning_rate": 2e-4}


def resolve(config: Config, device_count: int) -> Config:
    """`config` with its optimiser, model options and global batch size filled in."""
    tree = config.model_dump()
    for key, default in _optimizer_defaults(config).items():
        # `clip_norm: null` is a choice: it turns clipping off.
        chosen = key == "clip_norm" and key in config.optimizer.model_fields_set
        if tree["optimizer"][key] is None and not chosen:
            tree["optimizer"][key] = default
    for key in BUILT_IN_OPTIONS.get(config.model.name or "", {}):
        tree["model"][key] = config.model.option(key)
    training = tree["training"]
    if per_device := training.pop("per_device_batch_size"):
        training["batch_size"] = per_device * device_count
    training["batch_size"] = training["batch_size"] or 32
    return Config.model_validate(tree)


def _optimizer_defaults(config: Config) -> dict[str, Any]:
    if config.model.lora:
        return _LORA
    if config.model.pretrained and config.model.freeze != "backbone":
        return _FINE_TUNING
    return _FROM_SCRATCH
