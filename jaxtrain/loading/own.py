"""The user's `build(spec, rngs)`: its arguments, its allowed forms and what it may return."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import linen, nnx

from jaxtrain.data.encoders.base import InputEncoder
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.errors import UserError
from jaxtrain.models.linen import LinenModel
from jaxtrain.models.parts import quick_to_trace

_FOREIGN = {"torch": "PyTorch", "keras": "Keras", "tf_keras": "Keras", "tensorflow": "TensorFlow"}


@dataclass(frozen=True)
class Spec:
    """What the data says about the model. `build(spec, rngs)` is given one."""

    input_shape: Any
    """One example's shape, without the batch axis. For a dict of inputs, a dict of those."""
    outputs: int
    """The number of classes, or of regression targets."""
    vocabulary: int = 0
    """For text: how many word ids there are. Id 0 is padding."""
    input_dtype: Any = "float32"
    """The name of the type that the model is given, or a dict of those."""

    @classmethod
    def of(cls, encoder: Encoder) -> "Spec":
        shape = encoder.inputs.each(lambda part: tuple(part.shape))
        return cls(shape, encoder.outputs, encoder.vocabulary_size, encoder.inputs.each(_dtype))


Build = Callable[..., Any]


def check_builder(build: Build) -> None:
    """Refuses what is plainly not a `build(spec, rngs)`, before any data is read."""
    kind = build if isinstance(build, type) else type(build)
    _refuse_foreign(kind, "model= is")
    if isinstance(build, nnx.Module | linen.Module):
        raise UserError(
            f"model= is a module. Give a function that builds it, such as {_form(kind)}, so that "
            "it can be sharded."
        )
    if not callable(build):
        raise UserError(
            f"model= is a {kind.__name__}. Give a function such as {_form(None)}, or a model "
            "section such as {'name': 'mlp'}."
        )
    if (signature := _signature(build)) is None:
        return
    try:
        _call(signature.bind, signature, None, None)
        # A Linen class would take the two as its first fields, whatever those mean.
        fits = not issubclass(kind, linen.Module) or [*signature.parameters][:2] == ["spec", "rngs"]
    except TypeError:
        fits = False
    if not fits:
        raise _wrong_arguments(build, signature)


def build_own(build: Build, encoder: Encoder, rngs: nnx.Rngs) -> nnx.Module:
    spec, signature = Spec.of(encoder), _signature(build)
    try:
        # From 0.12, Flax places an annotated weight as it is made. Here, jaxtrain's rule does.
        with getattr(nnx, "use_eager_sharding", nullcontext)(False):
            module = _call(build, signature, spec, rngs)
    except (TypeError, ValueError, AttributeError) as error:
        if isinstance(build, type) and signature and "spec" not in signature.parameters:
            raise _wrong_arguments(build, signature, f", and it failed ({error})") from error
        raise
    if isinstance(module, linen.Module):
        example = encoder.inputs.each(lambda part: jnp.zeros((1, *part.shape), _dtype(part)))
        return LinenModel(lambda: _call(build, signature, spec, nnx.Rngs(0)), example, rngs)
    if isinstance(module, nnx.Module):
        for stream in [node for _, node in nnx.iter_graph(module) if type(node) is nnx.RngStream]:
            quick_to_trace(stream)
        return module
    kind = module if isinstance(module, type) else type(module)
    _refuse_foreign(kind, f"{_name(build)} returned")
    found = f"the class {kind.__name__}" if module is kind else f"a {kind.__name__}"
    raise UserError(
        f"{_name(build)} returned {'None' if module is None else found}. Return an nnx.Module, or "
        f"a Linen module without its variables, as {_form(kind)} does."
    )


def _dtype(part: InputEncoder) -> str:
    return "float32" if part.input_kind == "image" else part.dtype


def _signature(build: Build) -> inspect.Signature | None:
    try:
        if not isinstance(build, type):
            return inspect.signature(build)
        # NNX's metaclass takes any arguments, which hides those of the class.
        whole = inspect.signature(inspect.getattr_static(build, "__init__"))
        return whole.replace(parameters=[*whole.parameters.values()][1:])
    except (TypeError, ValueError):
        return None


def _call(build: Build, signature: inspect.Signature | None, spec: Any, rngs: Any) -> Any:
    """NNX's own layers take `rngs` only by name, and so do many of its users'."""
    second = [*signature.parameters.values()][1:2] if signature else []
    by_name = any(each.name == "rngs" and each.kind is each.KEYWORD_ONLY for each in second)
    return build(spec, rngs=rngs) if by_name else build(spec, rngs)


def _name(build: Build) -> str:
    return getattr(build, "__name__", type(build).__name__)


def _form(kind: Any) -> str:
    is_flax = isinstance(kind, type) and issubclass(kind, nnx.Module | linen.Module)
    rngs = "" if is_flax and issubclass(kind, linen.Module) else ", rngs=rngs"
    signature = _signature(kind) if is_flax else None
    inputs = "spec.input_shape[-1], " if signature and "in_features" in signature.parameters else ""
    name = kind.__name__ if is_flax else "MyModel"
    return f"`lambda spec, rngs: {name}({inputs}spec.outputs{rngs})`"


def _wrong_arguments(build: Build, signature: inspect.Signature, outcome: str = "") -> UserError:
    names = [name for name in signature.parameters if name not in ("parent", "name")]
    return UserError(
        f"model= is called with (spec, rngs), but {_name(build)} takes ({', '.join(names)})"
        f"{outcome}. Give a function such as {_form(build)}."
    )


def _refuse_foreign(kind: type, subject: str) -> None:
    for base in kind.__mro__:
        if library := _FOREIGN.get(base.__module__.partition(".")[0]):
            raise UserError(
                f"{subject} a {library} model, which JAX cannot train. Write it in Flax and give "
                f"{_form(None)}; or, for a Hugging Face model, set model.pretrained."
            )
