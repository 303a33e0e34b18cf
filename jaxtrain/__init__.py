"""Train and fine-tune JAX models from one config.

The names below are the whole public interface. They load on first use, so importing the package
starts no back end.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxtrain.errors import JaxtrainError, UserError

if TYPE_CHECKING:
    from jaxtrain.config.schema import Config
    from jaxtrain.run.api import load, train
    from jaxtrain.run.saved import Run

__all__ = ["Config", "JaxtrainError", "Run", "UserError", "load", "train"]

_HOMES = {
    "Config": "jaxtrain.config.schema",
    "Run": "jaxtrain.run.saved",
    "load": "jaxtrain.run.api",
    "train": "jaxtrain.run.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
