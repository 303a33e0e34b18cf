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


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")
    home = "jaxtrain.config.schema" if name == "Config" else "jaxtrain.api"
    return getattr(import_module(home), name)


def __dir__() -> list[str]:
    return __all__
