"""Reading the settings of a config.json."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxtrain.errors import UserError

Settings = Mapping[str, Any]
"""A config.json, with the family's defaults filled in."""

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "tanh": "tanh",
    "swish": "silu",
}


def not_implemented(key: str, value: Any, supported: str) -> UserError:
    return UserError(
        f"The model's config.json sets {key} to {value!r}, which jaxtrain does not implement "
        f"(it supports {supported}). Choose another model.pretrained."
    )


def activation(settings: Settings, key: str) -> str:
    """Our name for the activation that a setting names."""
    if settings[key] not in _ACTIVATIONS:
        raise not_implemented(key, settings[key], ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[settings[key]]


def first_set(settings: Settings, *keys: str) -> Any:
    return next(settings[key] for key in keys if settings.get(key) is not None)


def without(settings: Settings, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
