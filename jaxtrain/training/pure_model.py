"""An NNX module as a pure function of flat dicts of arrays.

The module is split once into its structure and its weights. Checkpoints, sharding, freezing and
weight files then all see one thing: a dict from paths such as `head/kernel` to arrays.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

Weights = dict[str, Array]
Shapes = dict[str, jax.ShapeDtypeStruct]

_MATRIX_LAYERS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose)


@dataclass(frozen=True)
class Mode:
    """How a module computes. None of this changes its weights' names or shapes."""

    training: bool = False
    precision: str = "float32"
    remat: bool = False
    frozen_modules: Collection[str] = ()
    """Paths of the modules that stay in inference mode while the rest trains."""


class PureModel:
    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module]) -> None:
        """Traces `build`, so no weight is allocated yet."""
        self._build = lambda rngs: _with_arrays_as_data(build(rngs))

        def trace() -> tuple[Any, ...]:
            module = self._build(nnx.Rngs(0))
            self.modules = {path: type(part) for path, part in _submodules(module)}
            self.can_remat = any(hasattr(part, "remat") for _, part in _submodules(module))
            self._graph, *states = _split(module)
            return tuple(states)

        self._params, self._keys, self._counts, self._buffers = jax.eval_shape(trace)
        self.params: Shapes = _flatten(self._params)
        self.buffers: Shapes = _flatten(self._buffers)
        """State that changes without a gradient, such as BatchNorm's averages."""

    def initialise(self, seed: int, like: Shapes) -> Weights:
        """Fresh values of the weights in `like`, each created on the devices where it will live."""

        def create() -> Weights:
            rngs = nnx.Rngs(jax.random.key(np.uint32(seed)))
            _, params, _, _, buffers = _split(self._build(rngs))
            weights = _flatten(params) | _flatten(buffers)
            return {path: weights[path].astype(shape.dtype) for path, shape in like.items()}

        shardings = {path: shape.sharding for path, shape in like.items()}
        return jax.jit(create, out_shardings=shardings)() if like else {}

    def module(
        self, weights: Mapping[str, Array], mode: Mode, key: PRNGKeyArray | None = None
    ) -> Any:
        """The module holding `weights`. Its random streams all derive from `key`."""
        params, buffers = (_unflatten(like, weights) for like in (self._params, self._buffers))
        module = nnx.merge(self._graph, params, *self._streams(key), buffers)
        module.train() if mode.training else module.eval()
        for path, part in _submodules(module):
            if mode.training and path in mode.frozen_modules:
                part.eval()
            if mode.remat and isinstance(getattr(part, "remat", None), bool):
                part.remat = True
            # Only matrix products drop to 16 bits. Norms and sums follow the float32 weights.
            if mode.precision != "float32" and _follows_precision(part):
                part.dtype = jnp.dtype(mode.precision)
        return module

    def buffers_of(self, module: nnx.Module) -> Weights:
        return _flatten(_split(module)[-1])

    def _streams(self, key: PRNGKeyArray | None) -> tuple[Any, Any]:
        """Random state is never stored: a step's key decides it, so continuing needs no replay."""
        keys, structure = jax.tree.flatten(self._keys)
        if keys:
            parts = jax.random.split(jax.random.key(0) if key is None else key, len(keys))
            keys = [
                jax.random.split(parts[i], like.shape) if like.shape else parts[i]
                for i, like in enumerate(keys)
            ]
        counts = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self._counts)
        return jax.tree.unflatten(structure, keys), counts


def _with_arrays_as_data(module: nnx.Module) -> nnx.Module:
    """Flax may take a traced array, such as a table of positions, for part of the structure."""
    for _, part in list(_submodules(module)):
        for name, value in list(vars(part).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(part, name, nnx.data(value))
    return module


def _follows_precision(module: Any) -> bool:
    return isinstance(module, _MATRIX_LAYERS) and module.dtype is None


def _split(module: nnx.Module) -> tuple[Any, ...]:
    return nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, ...)


def _submodules(module: nnx.Module) -> Iterator[tuple[str, Any]]:
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Module):
            yield "/".join(map(str, path)), node


def _name(path: jax.tree_util.KeyPath) -> str:
    # The last key of a Variable's path is the attribute that holds its array.
    keys = path[:-1] if isinstance(path[-1], jax.tree_util.GetAttrKey) else path
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _flatten(state: Any) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _unflatten(like: Any, weights: Mapping[str, Array]) -> Any:
    return jax.tree.map_with_path(lambda path, _: weights[_name(path)], like)
