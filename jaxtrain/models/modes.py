"""Tells a user's module whether it is training, where its `__call__` asks.

`train()` and `eval()` set each layer's own switch, but a module that passes one to its layers
overrules them: with `training=False` as its default, it would never use its dropout.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache, wraps
from typing import Any

import jax
from flax import nnx
from jaxtyping import PRNGKeyArray

SWITCHES = {
    **dict.fromkeys(
        ("train", "training", "is_train", "is_training", "on_train", "train_mode"), True
    ),
    **dict.fromkeys(("deterministic", "use_running_average", "inference"), False),
}
"""The usual names of an argument or field that gives the mode, and its value in training."""
_SWITCHED_LAYERS = nnx.BatchNorm, nnx.Dropout, nnx.MultiHeadAttention


def tell_mode(
    module: Any,
    parts: Collection[Any],
    training: bool,
    key: PRNGKeyArray | None,
    keeps_defaults: bool,
) -> None:
    """In place, once its `parts` are switched. A call then gets the arguments that it omits.

    If it `keeps_defaults`, those are only the ones that it requires.
    """
    taken = inspect.signature(module.__call__).parameters if callable(module) else {}
    switches = tuple(
        name for name in SWITCHES if name in taken and _is_told(taken[name], keeps_defaults)
    )
    draws = "rngs" in taken and taken["rngs"].default is inspect.Parameter.empty
    layers: list[Any] = [part for part in parts if isinstance(part, _SWITCHED_LAYERS)]
    for layer in layers if switches and training else ():
        if getattr(layer, "deterministic", False) or getattr(layer, "use_running_average", False):
            object.__setattr__(layer, "__class__", _frozen(layer.__class__))
    # A loop over stacked blocks would need a stream for each, so there the keys are the user's job.
    if (lacking := [*filter(_lacks_stream, layers)]) and not any(map(_is_stacked, parts)):
        for number, layer in enumerate(lacking, 1):
            layer.rngs = _rngs(key, number).dropout
    if draws and key is not None:
        module._step_rngs = _rngs(key, 0)
    if switches or draws:
        module.deterministic = not training  # `train()` and `eval()` go on setting it.
        object.__setattr__(module, "__class__", _told(module.__class__, switches, draws))


def _is_told(argument: inspect.Parameter, keeps_defaults: bool) -> bool:
    if argument.default is inspect.Parameter.empty:
        return True
    # In Flax's own layers, `deterministic=None` leaves the choice to the attribute.
    is_left = argument.name in ("deterministic", "use_running_average") and argument.default is None
    return not (keeps_defaults or is_left or is_optional_inference(argument))


def may_hide_its_mode(kinds: Mapping[str, type]) -> bool:
    """Whether an NNX module, given as its parts' classes by path, may never be switched."""
    call = kinds[""].__call__
    if not (issubclass(kinds[""], nnx.Module) and callable(call)):
        return False
    has_modes = any(issubclass(kind, _SWITCHED_LAYERS) for kind in kinds.values())
    return has_modes and is_optional_inference(inspect.signature(call).parameters.get("inference"))


def is_optional_inference(argument: inspect.Parameter | None) -> bool:
    """`inference=False` often chooses logits over probabilities, and has no part in the mode."""
    return bool(
        argument and argument.name == "inference" and argument.default is not argument.empty
    )


def _lacks_stream(layer: Any) -> bool:
    rate = getattr(layer, "rate" if isinstance(layer, nnx.Dropout) else "dropout_rate", 0)
    return bool(rate) and getattr(layer, "rngs", True) is None


def _is_stacked(part: Any) -> bool:
    if isinstance(part, nnx.Conv):
        return part.kernel.ndim > len(part.kernel_shape)
    return isinstance(part, nnx.Linear) and part.kernel.ndim > 2


def _rngs(key: PRNGKeyArray | None, number: int) -> nnx.Rngs:
    """The module's own streams are split from `key`, which folds in small numbers."""
    return nnx.Rngs(number if key is None else jax.random.fold_in(key, 2**31 + number))


@cache
def _told(kind: Any, switches: tuple[str, ...], draws: bool) -> type:
    def complete(module: Any, given: dict[str, Any]) -> None:
        for name in switches:
            given.setdefault(name, SWITCHES[name] != module.deterministic)
        if draws and "rngs" not in given:
            # Outside training nothing is written, so a caller may close over the model in `jit`.
            given["rngs"] = vars(module).get("_step_rngs") or nnx.Rngs(0)

    return _with_arguments(kind, complete)


@cache
def _frozen(kind: Any) -> type:
    """Such a layer stays in inference mode, whatever it is passed."""

    def overrule(layer: Any, given: dict[str, Any]) -> None:
        given |= {name: not SWITCHES[name] for name in given if name in SWITCHES}

    return _with_arguments(kind, overrule)


def _with_arguments(kind: Any, change: Callable[[Any, dict[str, Any]], None]) -> type:
    """A subclass whose calls' arguments pass through `change(self, arguments)`, by name."""

    class Told(kind):
        @wraps(kind.__call__)
        def __call__(self, *inputs: Any, **named: Any) -> Any:
            call = super().__call__
            bound = inspect.signature(call).bind_partial(*inputs, **named)
            change(self, bound.arguments)
            return call(*bound.args, **bound.kwargs)

    Told.__name__ = kind.__name__
    return Told
