"""What sixteen bits would round in the answer itself, where they would gain nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.encoders.quantities import RawTarget, ScaledTarget


def reads_a_table(encoder: Encoder, is_own: bool) -> bool:
    """Whether each input is a row of numbers; or, for a built-in model, a series of rows.

    The user's own model may take a grid for a picture, and whole numbers alone for tokens.
    """
    parts = jax.tree.leaves(encoder.inputs.each(lambda part: part))
    are_rows = all(p.input_kind == "array" and len(p.shape) <= (1 if is_own else 2) for p in parts)
    return are_rows and any(part.dtype == "float32" for part in parts)


def number_heads(params: Mapping[str, Any], encoder: Encoder, is_own: bool) -> frozenset[str]:
    """The paths of the layers that predict a quantity or a score.

    In the user's own model, those are also the ones that give one number, or one for each target.
    """
    target = encoder.target
    is_raw_number = isinstance(target, RawTarget) and target.dtype == "float32"
    gives_numbers = is_raw_number or isinstance(target, ScaledTarget)
    widths = {1, encoder.outputs} if gives_numbers else {1}

    def is_head(path: str) -> bool:
        if gives_numbers and path.startswith("head/"):
            return True
        return is_own and params[path].ndim > 1 and params[path].shape[-1] in widths

    return frozenset(path.rpartition("/")[0] for path in params if is_head(path))


def _widened(outputs: Any) -> Any:
    def one(x: Any) -> Any:
        is_narrow = isinstance(x, jax.Array) and x.dtype in (jnp.float16, jnp.bfloat16)
        return x.astype(jnp.float32) if is_narrow else x

    return jax.tree.map(one, outputs)


@contextmanager
def giving_float32(module: Any) -> Iterator[None]:
    """Calling the module then gives float32, so that what a loss makes of that is float32 too."""
    kind: Any = type(module)
    is_pytree = not jax.tree_util.all_leaves([module])
    if callable(module):
        object.__setattr__(module, "__class__", _widening(kind, is_pytree))
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", kind)


@cache
def _widening(kind: Any, is_pytree: bool) -> type:
    class Widening(kind, pytree=is_pytree):  # type: ignore[call-arg]
        def __call__(self, *inputs: Any, **named: Any) -> Any:
            return _widened(super().__call__(*inputs, **named))

    Widening.__name__ = kind.__name__
    return Widening
