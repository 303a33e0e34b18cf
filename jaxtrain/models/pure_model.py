"""An NNX module as a pure function of flat dicts of arrays.

The module is split once into its structure and its weights. Checkpoints, sharding, freezing and
weight files then all see one thing: a dict from paths such as `head/kernel` to arrays. A
weight keeps its path when an adapter wraps its layer.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxtrain.hardware.stacks import Stack, layer_paths, stack_of
from jaxtrain.kernels.context import active_platform, wide_range
from jaxtrain.models.attention import Attention
from jaxtrain.models.blocks import Block
from jaxtrain.models.linears import QuantizedLinear, WideLinear, add_bias_in_float32
from jaxtrain.models.linen import LinenModel
from jaxtrain.models.lora import LoraLinear
from jaxtrain.models.modes import tell_mode
from jaxtrain.models.parts import Dropout, quick_to_trace

Weights = dict[str, Array]
Shapes = dict[str, jax.ShapeDtypeStruct]

SCALES = "_scales"
"""After a kernel's path, it names the scales of a quantised one. The kernel is then the codes."""

_MAY_OUTGROW_FLOAT16 = ("attention/output", "mlp/gate", "mlp/up", "mlp/down")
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
    in_float32: Collection[str] = ()
    """Paths of the matrix layers that never drop to 16 bits."""

    def __init__(
        self, build: Callable[[nnx.Rngs], nnx.Module], keeps_defaults: bool = False
    ) -> None:
        """Traces `build`, so no weight is allocated yet. `keeps_defaults` is for `tell_mode`."""
        self._builder, self._keeps_defaults = build, keeps_defaults

        def trace() -> tuple[Any, ...]:
            module = self._build(0)
            parts = dict(_submodules(module))
            self._wrapped = {
                f"{p}/base" for p, part in parts.items() if isinstance(part, LoraLinear)
            }
            self.modules = {p: type(part) for p, part in parts.items() if p not in self._wrapped}
            if isinstance(module, LinenModel):
                self.modules |= module.layer_kinds()
            self.layer_specs: dict[str, Hashable] = {
                path: part.spec for path, part in parts.items() if isinstance(part, Block)
            }
            """By the path of each transformer block. Only those with equal specs may loop."""
            self._is_wide = any(isinstance(p, Block) and p.spec.wide_range for p in parts.values())
            self.windows = {
                path: part.spec.window
                for path, part in parts.items()
                if isinstance(part, Attention)
            }
            self.has_dropout = any(
                isinstance(part, Dropout) and part.rate and not path.endswith("lora_dropout")
                for path, part in parts.items()
            )
            """Of the kind that `model.dropout` sets."""
            self.can_remat = any(hasattr(part, "remat") for part in parts.values())
            self._graph, *states = _split(module)
            return tuple(states)

        self._params, self._keys, self._counts, self._buffers = jax.eval_shape(trace)
        self.params: Shapes = self._flatten(self._params)
        self.buffers: Shapes = self._flatten(self._buffers)
        """State that changes without a gradient, such as BatchNorm's averages."""

    @property
    def has_wide_range(self) -> bool:
        """Whether `wide_range` would give it more room in float16."""
        return bool(self.layer_specs) and not self._is_wide

    def initialise(self, seed: UInt32[Array, ""], like: Shapes) -> Weights:
        """Fresh values of the weights in `like`. Compiled, it makes each where it will live."""
        _, params, _, _, buffers = _split(self._build(jax.random.key(seed)))
        weights = self._flatten(params) | self._flatten(buffers)

        def fresh(path: str) -> Array:
            layers = [weights[each] for each in layer_paths(path)]
            return jnp.stack(layers) if stack_of(path) else layers[0]

        return {path: fresh(path).astype(shape.dtype) for path, shape in like.items()}

    def module(
        self, weights: Mapping[str, Array], mode: Mode, key: PRNGKeyArray | None = None
    ) -> Any:
        """The module holding `weights`. Its random streams all derive from `key`.

        Blocks whose weights are all stacked run as a loop, and draw the same random numbers.
        """
        loops, weights = _by_layer(weights)
        params, buffers = (self._unflatten(like, weights) for like in (self._params, self._buffers))
        module = nnx.merge(self._graph, params, *self._streams(key), buffers)
        module.train() if mode.training else module.eval()
        narrowed, parts = [], dict(_submodules(module))
        for path, part in parts.items():
            if mode.training and path in mode.frozen_modules:
                part.eval()
            if mode.remat and isinstance(getattr(part, "remat", None), bool):
                part.remat = True
            # Only matrix products drop to 16 bits. Norms and sums follow the float32 weights.
            if mode.precision != "float32" and isinstance(part, LinenModel):
                part.dtype, part.in_float32 = jnp.dtype(mode.precision), frozenset(self.in_float32)
            elif mode.precision != "float32" and self._follows_precision(path, part):
                part.dtype = jnp.dtype(mode.precision)
                narrowed.append(part)
        tell_mode(module, parts.values(), mode.training, key, self._keeps_defaults)
        wide = (wide_range.value or self._is_wide) and mode.precision == "float16"
        self._replace_linears(parts, weights, wide)
        for part in narrowed:
            # A user's subclass may return anything.
            if active_platform.value == "cpu" and type(part) in _MATRIX_LAYERS:
                add_bias_in_float32(part)
        # A set's order differs between processes, and the program's text must not.
        for folder, layers in sorted(loops, key=lambda stack: (-stack.layers.start, stack.folder)):
            # The loop would run the first block's settings with every block's weights.
            if len({self.layer_specs.get(f"{folder}/{layer}") for layer in layers}) > 1:
                raise ValueError(f"{Stack(folder, layers).prefix} stacks blocks whose specs differ")
            reduce(getattr, folder.split("/")[:-1], module).scan(layers)
        return module

    def buffers_of(self, module: nnx.Module) -> Weights:
        return self._flatten(_split(module)[-1])

    def _build(self, seed: int | PRNGKeyArray) -> nnx.Module:
        rngs = nnx.Rngs(seed)
        quick_to_trace(rngs.default)
        return _with_arrays_as_data(self._builder(rngs))

    def _follows_precision(self, path: str, part: Any) -> bool:
        is_free = isinstance(part, _MATRIX_LAYERS) and part.dtype is None
        return is_free and path not in self.in_float32

    def _replace_linears(
        self, parts: Mapping[str, Any], weights: Mapping[str, Array], wide: bool
    ) -> None:
        if not (wide or any(path.endswith(SCALES) for path in weights)):
            return
        for path, layer in ((p, part) for p, part in parts.items() if type(part) is nnx.Linear):
            (parent, _, name), own = path.rpartition("/"), path.removesuffix("/base")
            scales = weights.get(f"{own}/kernel{SCALES}")
            is_wide = wide and own.endswith(_MAY_OUTGROW_FLOAT16)
            if scales is not None:
                setattr(parts[parent], name, QuantizedLinear(layer, scales, is_wide))
            elif is_wide:
                setattr(parts[parent], name, WideLinear(layer))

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

    def _name(self, path: jax.tree_util.KeyPath) -> str:
        # The last key of a Variable's path is the attribute that holds its array.
        keys = path[:-1] if isinstance(path[-1], jax.tree_util.GetAttrKey) else path
        name = jax.tree_util.keystr(keys, simple=True, separator="/")
        adapter, _, inside = name.rpartition("/base/")
        return f"{adapter}/{inside}" if f"{adapter}/base" in self._wrapped else name

    def _flatten(self, state: Any) -> dict[str, Any]:
        return {self._name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}

    def _unflatten(self, like: Any, weights: Mapping[str, Array]) -> Any:
        return jax.tree.map_with_path(lambda path, _: weights[self._name(path)], like)


def _by_layer(weights: Mapping[str, Array]) -> tuple[set[Stack], dict[str, Array]]:
    """The stacks to loop over, and a value for each layer's path: in a loop, the whole stack."""
    loops = {
        stack
        for stack in set(filter(None, map(stack_of, weights)))
        if not any(path.startswith(f"{stack.folder}/{stack.layers.start}/") for path in weights)
    }
    by_layer: dict[str, Array] = {}
    for path, array in weights.items():
        stack, paths = stack_of(path), layer_paths(path)
        if stack is None or stack in loops:
            by_layer |= dict.fromkeys(paths, array)
        else:
            # A slice fused into each layer's work would make the layers differ, and each would
            # then be compiled anew.
            layers = jax.lax.optimization_barrier(jnp.unstack(array))
            by_layer |= dict(zip(paths, layers, strict=True))
    return loops, by_layer


def _with_arrays_as_data(module: nnx.Module) -> nnx.Module:
    """Flax may take a traced array, such as a table of positions, for part of the structure."""
    for _, part in list(_submodules(module)):
        for name, value in list(vars(part).items()):
            if isinstance(value, jax.Array):
                setattr(part, name, nnx.data(value))
    return module


def _split(module: nnx.Module) -> tuple[Any, ...]:
    return nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, ...)


def _submodules(module: nnx.Module) -> Iterator[tuple[str, Any]]:
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Module):
            yield "/".join(map(str, path)), node
