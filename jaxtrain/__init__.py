"""Train and fine-tune JAX models from one config.

The names below, with `jaxtrain.notebook.Runtime`, are the whole public interface. They load on
first use, so importing the package starts no back end.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxtrain.errors import JaxtrainError, UserError

if TYPE_CHECKING:
    from jaxtrain.api import Run, load, suggest, train
    from jaxtrain.config.schema import Config

__all__ = ["Config", "JaxtrainError", "Run", "UserError", "load", "suggest", "train"]

_HOMES = {"Config": "jaxtrain.config.schema"} | dict.fromkeys(
    ("Run", "load", "suggest", "train"), "jaxtrain.api"
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
