"""Which weights train, and which are only read."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from flax import nnx

from jaxtrain.config.model import ModelConfig
from jaxtrain.errors import UserError
from jaxtrain.models.layers import FixedEmbedding
from jaxtrain.models.pure_model import PureModel, Shapes


class Freezing(NamedTuple):
    trainable: Shapes
    changing_buffers: Shapes
    frozen: Shapes
    """All other weights and buffers."""
    frozen_modules: frozenset[str]
    """Those that stay in inference mode."""


def freeze(model: PureModel, settings: ModelConfig, keeps_head: bool) -> Freezing:
    """With LoRA, a language model `keeps_head`: it is pretrained, and very large."""
    frozen = _frozen_paths(list(model.params), settings, keeps_head)
    frozen |= {f"{p}/embedding" for p, kind in model.modules.items() if kind is FixedEmbedding}
    params = {path: like for path, like in model.params.items() if path not in frozen}
    if not params:
        raise UserError(
            "model.freeze leaves nothing to train. Freeze less, or use model.lora."
            if frozen
            else "The model has no parameters to train. Wrap its weights in nnx.Param."
        )
    still = _owners(frozen) - _owners(set(params))
    if settings.lora:  # As in peft, the base keeps its dropout.
        still = {p for p in still if issubclass(model.modules.get(p, object), nnx.BatchNorm)}
    buffers = {path: like for path, like in model.buffers.items() if not _owners({path}) & still}
    changing = params | buffers
    rest = {p: s for p, s in (model.params | model.buffers).items() if p not in changing}
    return Freezing(params, buffers, rest, frozenset(still))


def _owners(paths: set[str]) -> set[str]:
    """Every module that holds one of these weights, however deep inside."""
    split = [path.split("/") for path in paths]
    return {"/".join(parts[:depth]) for parts in split for depth in range(1, len(parts))}


def _frozen_paths(paths: list[str], settings: ModelConfig, keeps_head: bool) -> set[str]:
    backbone = {path for path in paths if not path.startswith("head/")}
    if settings.lora:
        candidates = paths if keeps_head else backbone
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
