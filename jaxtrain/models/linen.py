"""A Linen module as an NNX one, so that it is sharded, frozen and saved like any other.

Flax's own bridge cannot tell a module that it is training, nor keep a frozen part out of that.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import errors, linen, nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxtrain.errors import UserError
from jaxtrain.kernels.context import active_platform
from jaxtrain.models.linears import promote_but_bias
from jaxtrain.models.modes import SWITCHES, is_optional_inference
from jaxtrain.models.parts import RowMask

_MATRIX_LAYERS = (
    *(linen.Dense, linen.DenseGeneral, linen.Einsum),
    *(linen.Conv, linen.ConvLocal, linen.ConvTranspose),
)
_RANDOM_LAYERS = linen.Dropout, linen.MultiHeadDotProductAttention
_NOT_REACHED = (
    "Your Linen module uses a layer or variable that `__call__` did not reach when it was "
    "initialised, in inference mode. Give it a `name=`, and use it `if train or "
    "self.is_initializing()`."
)

Path = tuple[str, ...]


class Scope(nnx.Module):
    """The variables of one Linen submodule, of every collection, under their own names."""

    def __init__(self) -> None:
        self.deterministic = False  # Module.train() and Module.eval() set this.

    def __call__(self, *inputs: Any) -> NoReturn:
        raise UserError(
            "A part of a Linen module cannot be called alone, as features need. Give the module "
            "a method that calls it, and use model(x, method='NAME') in a loss or on run.model."
        )


class LinenModel(nnx.Module):
    def __init__(self, make: Callable[[], linen.Module], example: Any, rngs: nnx.Rngs) -> None:
        """`example` is a batch of one row. The module is made anew for each call, since an array
        in its fields would belong to the trace that built it."""
        self._make, self._stream = make, rngs.dropout.fork()
        self.deterministic = False
        self.dtype: Any = None
        """That of the matrix layers which name none."""
        self.in_float32 = frozenset[str]()
        """Paths of those that do not take it."""
        module, options, is_told = _in_mode(make(), "__call__", False, jnp.ones(1, bool), inputs=1)
        _check_call(module, options)
        kinds: dict[str, type] = {}

        def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if (layer := context.module).scope is not None:
                is_norm = isinstance(layer, linen.BatchNorm)
                kinds["/".join(layer.path)] = nnx.BatchNorm if is_norm else type(layer)
            return call(*args, **kwargs)

        with linen.intercept_methods(note), self._intercepting(is_told, training=False):
            variables = module.init(_streams(rngs.params()), example, **options)
        # What `sow` collects is a tuple, and is no part of the model's state.
        found = flatten_dict(linen.meta.unbox(variables))
        found = {path: value for path, value in found.items() if not isinstance(value, tuple)}
        for path, value in found.items():
            self._hold(path, value)
        self._paths, self._kinds = tuple(found), tuple(kinds.items())

    @property
    def variables(self) -> dict[str, Any]:
        """As the Linen module's own `apply` takes them."""
        return unflatten_dict({path: self._at(path[1:])[...] for path in self._paths})

    def layer_kinds(self) -> dict[str, type]:
        """The class of each submodule, by path. BatchNorm is given as NNX's."""
        return dict(self._kinds)

    def __call__(
        self, *inputs: Any, mask: RowMask = None, method: Any = "__call__", **given: Any
    ) -> Any:
        """`method` is a name, or the method itself."""
        training, method = not self.deterministic, getattr(method, "__name__", method)
        module, options, is_told = _in_mode(self._make(), method, training, mask, len(inputs))
        changing = sorted({path[0] for path in self._paths} - {"params"}) if training else []
        # Outside training nothing is written, so a caller may close over the model in `jit`.
        keys = _streams(self._stream() if training else jax.random.key(0))
        with self._intercepting(is_told, training), _explaining_absent_layers():
            outputs, changed = module.apply(
                self.variables,
                *inputs,
                rngs=keys,
                method=method,
                mutable=changing,
                **options | given,
            )
        for path, value in flatten_dict(linen.meta.unbox(changed)).items():
            if path in self._paths:
                self._at(path[1:])[...] = value
            elif not isinstance(value, tuple):
                raise UserError(f"{_NOT_REACHED} It is {'/'.join(path)}.")
        return outputs

    def _intercepting(self, is_told: bool, training: bool) -> AbstractContextManager[None]:
        """Does to each Linen layer what `PureModel.module` does to an NNX one."""

        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            layer, fields = context.module, dict[str, Any]()
            if context.method_name != "__call__":
                return call(*args, **kwargs)
            if isinstance(layer, _MATRIX_LAYERS) and layer.dtype is None:
                # A recurrent cell must return its memory in the type that it was given.
                is_recurrent = isinstance(layer.parent, linen.RNNCellBase)
                is_exact = is_recurrent or "/".join(layer.path) in self.in_float32
                fields["dtype"] = None if is_exact else self.dtype
                if fields["dtype"] is not None and _sums_in_16_bits(layer):
                    with _with_fields(layer, fields | {"promote_dtype": promote_but_bias}):
                        return call(*args, **kwargs).astype(self.dtype)
            if isinstance(layer, (*_RANDOM_LAYERS, linen.BatchNorm)):
                is_frozen = training and self._is_frozen(layer.path)
                if is_frozen or not is_told:
                    is_norm = isinstance(layer, linen.BatchNorm)
                    switch = "use_running_average" if is_norm else "deterministic"
                    fields[switch], kwargs = is_frozen or not training, kwargs | {switch: None}
                    if args[1:] and not isinstance(layer, linen.MultiHeadDotProductAttention):
                        args = args[0], kwargs.pop(switch), *args[2:]
            with _with_fields(layer, fields):
                return call(*args, **kwargs)

        return linen.intercept_methods(intercept)

    def _is_frozen(self, path: Path) -> bool:
        node: Any = self
        for name in path:
            if not isinstance(node := getattr(node, name, None), Scope):
                return False
            if node.deterministic:
                return True
        return False

    def _at(self, path: Path) -> Any:
        return reduce(getattr, path, self)

    def _hold(self, path: Path, value: Any) -> None:
        (collection, *scopes, name), node = path, self
        for scope in scopes:
            if not isinstance(getattr(node, scope, None), Scope):
                _attach(node, scope, Scope(), path)
            node = getattr(node, scope)
        kind = nnx.Param if collection == "params" else nnx.Variable
        _attach(node, name, kind(jnp.asarray(value)), path)


def _sums_in_16_bits(layer: Any) -> bool:
    """A user's subclass may return anything, and their own promotion is left to them."""
    is_plain = type(layer) in _MATRIX_LAYERS and layer.promote_dtype is linen.dtypes.promote_dtype
    return active_platform.value == "cpu" and is_plain


def _attach(node: nnx.Module, name: str, value: Any, path: Path) -> None:
    if hasattr(node, name):
        raise UserError(f"The Linen variable {'/'.join(path)}: {name!r} is taken. Rename it.")
    setattr(node, name, value)


def _streams(key: jax.Array) -> dict[str, jax.Array]:
    """Linen draws a stream of any other name from `params`."""
    return dict(zip(("params", "dropout"), jax.random.split(key), strict=True))


def _in_mode(
    module: linen.Module, method: str, training: bool, mask: RowMask, inputs: int
) -> tuple[linen.Module, dict[str, Any], bool]:
    """The module and the arguments that tell it the mode and the real rows, and whether it has a
    switch at all. The caller gives the first `inputs` arguments of its method."""
    if not any(method in vars(kind) for kind in type(module).__mro__):
        raise UserError(f"{type(module).__name__} has no method {method}(self, x). Define it.")
    values = {name: value == training for name, value in SWITCHES.items()}
    signature = inspect.signature(getattr(module, method)).parameters
    if is_optional_inference(signature.get("inference")):
        del values["inference"]
    taken = list(signature)
    arguments = values.keys() & taken[1:]
    fields = values.keys() & {field.name for field in dataclasses.fields(module)}
    # Linen refuses a switch that is given both ways.
    changes: dict[str, Any] = {name: None if name in arguments else values[name] for name in fields}
    known: dict[str, Any] = values | {"mask": mask}
    options = {name: known[name] for name in taken[max(inputs, 1) :] if name in known}
    return module.clone(**changes), options, bool(arguments or fields)


def _check_call(module: linen.Module, options: Mapping[str, Any]) -> None:
    signature = inspect.signature(module.__call__)
    try:
        signature.bind(None, **options)
    except TypeError as error:
        raise UserError(
            f"{type(module).__name__}.__call__ cannot be called with one input ({error}). Write "
            "`def __call__(self, x, train: bool)`. For several inputs, make x a dict: "
            "train=({'a': a, 'b': b}, y). For a random key, call self.make_rng('dropout')."
        ) from None


@contextmanager
def _explaining_absent_layers() -> Iterator[None]:
    try:
        yield
    except (
        errors.ScopeParamNotFoundError,
        errors.ScopeVariableNotFoundError,
        errors.ScopeCollectionNotFound,
    ) as error:
        raise UserError(f"{_NOT_REACHED} {str(error).partition(' (https')[0]}") from error


@contextmanager
def _with_fields(layer: linen.Module, fields: Mapping[str, Any]) -> Iterator[None]:
    """A bound layer cannot be cloned without losing its variables, so it is changed in place."""
    before = {name: getattr(layer, name) for name in fields}
    vars(layer).update(fields)
    try:
        yield
    finally:
        vars(layer).update(before)
