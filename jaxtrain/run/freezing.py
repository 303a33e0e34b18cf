"""Which weights train, and which are only read."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.config.model import ModelConfig
from jaxtrain.errors import UserError
from jaxtrain.training.pure_model import PureModel, Shapes


@dataclass(frozen=True)
class Freezing:
    params: Shapes
    """Those that train."""
    buffers: Shapes
    """Those that training changes."""
    frozen: Shapes
    frozen_modules: frozenset[str]

    @classmethod
    def of(cls, model: PureModel, settings: ModelConfig, task: str) -> "Freezing":
        frozen = _frozen_paths(list(model.params), settings, task)
        params = {path: like for path, like in model.params.items() if path not in frozen}
        if not params:
            raise UserError(
                "model.freeze leaves nothing to train. Freeze less, or use model.lora."
                if frozen
                else "The model has no parameters to train. Wrap its weights in nnx.Param."
            )
        still = _owners(frozen) - _owners(set(params))
        if settings.lora:  # As in peft, the base keeps its dropout.
            still = {
                path for path in still if issubclass(model.modules.get(path, object), nnx.BatchNorm)
            }
        buffers = {
            path: like for path, like in model.buffers.items() if not _owners({path}) & still
        }
        changing = params | buffers
        rest = {p: s for p, s in (model.params | model.buffers).items() if p not in changing}
        return cls(params, buffers, rest, frozenset(still))

    def frozen_in(self, precision: str) -> Shapes:
        """Frozen matrices need no float32 master copy, so they take half the memory."""
        return {
            path: jax.ShapeDtypeStruct(like.shape, jnp.dtype(precision))
            if like.ndim > 1 and like.dtype == jnp.float32
            else like
            for path, like in self.frozen.items()
        }


def _owners(paths: set[str]) -> set[str]:
    """Every module that holds one of these weights, however deep inside."""
    split = [path.split("/") for path in paths]
    return {"/".join(parts[:depth]) for parts in split for depth in range(1, len(parts))}


def _frozen_paths(paths: list[str], settings: ModelConfig, task: str) -> set[str]:
    backbone = {path for path in paths if not path.startswith("head/")}
    if settings.lora:
        # A language model's head is pretrained and as large as its vocabulary: it stays frozen.
        candidates = paths if task.endswith("_lm") else backbone
        return {path for path in candidates if "/lora_" not in path}
    if settings.freeze == "backbone":
        if settings.factory and len(backbone) == len(paths):
            raise UserError(
                "model.freeze: backbone trains the module's attribute `head`, and it has none. "
                "Name the last layer so, or give a list of path patterns."
            )
        return backbone
    frozen: set[str] = set()
    for pattern in settings.freeze or ():
        if not (matched := {path for path in paths if _matches(path, pattern)}):
            raise UserError(
                f"model.freeze: {pattern!r} matches no parameter. Paths look like {paths[0]}; "
                "`jaxtrain plan` lists them."
            )
        frozen |= matched
    return frozen


def _matches(path: str, pattern: str) -> bool:
    """A pattern matches any run of whole path parts, so `layers/1` does not match `layers/10`."""
    return fnmatchcase(f"/{path}/", f"*/{pattern.replace('.', '/').strip('/')}/*")
