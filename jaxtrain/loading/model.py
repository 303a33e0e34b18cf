"""A model for one task: which weights train, how the devices hold them, and how they get there."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.compiler import Compiler, Program, shardings_of, total_bytes
from jaxtrain.config.model import ModelConfig
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.streams import Batch
from jaxtrain.errors import UserError
from jaxtrain.hardware import transfers
from jaxtrain.hardware.distributed import host_count, is_main
from jaxtrain.hardware.sharding import replicated, to_device, to_host
from jaxtrain.hardware.stacks import layer_paths, like_layers, stack_of, stacked
from jaxtrain.hardware.transfers import OnDevice, upload_stack
from jaxtrain.hf.tensors import Reader, Tensor
from jaxtrain.kernels.quantized import quantize, quantized_like
from jaxtrain.loading.source import ModelSource
from jaxtrain.models.float32 import number_heads, reads_a_table
from jaxtrain.models.layers import FixedEmbedding
from jaxtrain.models.pure_model import SCALES, Mode, PureModel, Shapes, Weights
from jaxtrain.tasks.task import OnBatch

logger = logging.getLogger(__name__)

DEEP = 12
"""From this many layers, a loop over them compiles noticeably faster."""

_BLOCKS = "backbone/blocks/layers", "decoder/blocks/layers"


class Model(PureModel):
    def __init__(
        self, source: ModelSource, encoder: Encoder, seed: int, trains: bool = True
    ) -> None:
        """Unless it `trains`, every weight is frozen, and so has no float32 copy."""
        # A run of format 1 was trained as plain `model(x)`, and must go on giving those answers.
        super().__init__(partial(source.build, encoder), keeps_defaults=encoder.format_version == 1)
        self.source, self._encoder, self._seed = source, encoder, seed
        task, is_own = source.task, bool(source.settings.factory)
        self.reads_a_table = reads_a_table(encoder, is_own)
        self.in_float32 = number_heads(self.params, encoder, is_own)
        for key in source.unused_settings(encoder):
            logger.warning("%s has no effect on these inputs. Remove it.", key)
        self.trainable = self._trainable() if trains else {}
        self.frozen_modules = self._frozen_modules() if trains else frozenset()
        """Those that stay in inference mode."""
        self.changing_buffers = {
            path: like
            for path, like in self.buffers.items()
            if trains and not _owners({path}) & self.frozen_modules
        }
        changing = self.trainable | self.changing_buffers
        self.frozen = {p: s for p, s in (self.params | self.buffers).items() if p not in changing}
        stacks = source.traits.attends and not task.opens_model
        folders = Counter(path.rpartition("/")[0] for path in self.modules)
        self._depths = {folder: stacks * folders[folder] for folder in _BLOCKS}
        self.layers = sum(self._depths.values())
        """The transformer blocks that can be stacked."""
        self._last_block_differs = task.outputs_at == "example" and not source.traits.pools_all
        """It then works only where the head reads."""
        self._scheme, self._unloaded_scales = source.settings.quantize, dict[str, np.ndarray]()
        self._quantized = {
            path
            for path, like in self.frozen.items()
            if self._scheme and path.startswith(_BLOCKS) and like.ndim == 2 and "/lora_" not in path
        }
        if self._scheme and not self._quantized:
            raise UserError(
                "model.quantize is for the frozen matrices of a transformer's blocks, and this "
                "model has none. Remove it, or freeze some."
            )

    @cached_property
    def stored(self) -> dict[str, Reader]:
        """The weights that come from a file. For a hub model, this is what downloads them."""
        return self.source.stored_weights(self._encoder, self.params | self.buffers)

    def tokens_each(self, dataset: Dataset) -> float:
        """For a transformer, the mean length of an example."""
        if dataset.is_text:
            return float(dataset.lengths().mean()) * len(dataset.streams)
        if (patch := self.params.get("backbone/stem/patches/kernel")) is not None:
            height, width = self._encoder.input_shape[:2]
            return 1 + (height // patch.shape[0]) * (width // patch.shape[1])
        return self.params["backbone/stem/positions/embedding"].shape[0]

    def trace(self, function: OnBatch, batch: Batch) -> Any:
        """The shapes of `function(module, batch)`, at no cost in arithmetic."""
        weights = self.params | self.buffers
        return jax.eval_shape(lambda w, b: function(self.module(w, Mode()), b), weights, batch)

    def held(
        self, precision: str, *, scan: bool = False, stack_small: bool = False
    ) -> tuple[Shapes, Shapes, Shapes]:
        """The trainable weights, the changing buffers and the frozen weights, as devices hold them.

        To `scan`, like blocks' weights are stacked. An accelerator will `stack_small` ones anyway,
        since each argument of a program costs its host some microseconds a step.
        """
        frozen = {  # Frozen matrices need no float32 master copy, so they take half the memory.
            path: jax.ShapeDtypeStruct(like.shape, jnp.dtype(precision))
            if like.ndim > 1
            and like.dtype == jnp.float32
            and path.rpartition("/")[0] not in self.in_float32
            else like
            for path, like in self.frozen.items()
        }
        for path in self._quantized:
            assert self._scheme
            frozen[path], frozen[path + SCALES] = quantized_like(frozen[path].shape, self._scheme)
        if not (scan or stack_small):
            return self.trainable, self.changing_buffers, frozen

        def describe(prefix: str) -> object:
            inside = (path for path in self.params if path.startswith(prefix))
            weights = {(path.removeprefix(prefix), path in self.trainable) for path in inside}
            return self.layer_specs[prefix[:-1]], weights

        stacks = [
            stack
            for folder, depth in self._depths.items()
            for stack in like_layers(
                folder, range(depth - (scan and self._last_block_differs)), describe
            )
        ]
        params, buffers, frozen = (
            stacked(part, stacks, lambda path: scan or "/kernel" not in path)
            for part in (self.trainable, self.changing_buffers, frozen)
        )
        return params, buffers, frozen

    def initialiser(self, like: Shapes, compiler: Compiler) -> Program | None:
        """The program that makes those weights in `like` that the host cannot, if there are any."""
        fresh = {path: shape for path, shape in like.items() if not self._on_host(path)}

        def initialise(seed: jax.Array) -> Weights:
            return self.initialise(seed, fresh)

        seed = jax.ShapeDtypeStruct((), np.uint32, sharding=replicated(compiler.mesh))
        return compiler.compile(initialise, seed, outputs=shardings_of(fresh)) if fresh else None

    def load(self, like: Shapes, compiler: Compiler) -> Weights:
        """Reads or creates each weight on its own sharding. The host holds one at a time."""
        initialise, weights = self.initialiser(like, compiler), {}
        for path in filter(self._on_host, like):
            weights[path] = self._upload(path, like[path])
        if initialise:
            seed = np.array(self._seed, np.uint32)
            weights |= initialise(to_device(seed, replicated(compiler.mesh)))
        return weights

    @property
    def streams(self) -> bool:
        """Whether its files are written from the devices, so that no step may run meanwhile.

        Several hosts must gather a weight together, and only one of them writes.
        """
        return host_count() == 1 and total_bytes(self.trainable) > transfers.COPY_BYTES / 2

    def files(self, weights: Weights) -> Callable[[Path], None]:
        """Returns their writer. Unless the model `streams`, that holds a copy of the weights."""
        unchanged = self.frozen.keys() & self.stored.keys() if self.frozen else ()
        unchanged = {*unchanged, *(path + SCALES for path in self._quantized)}
        like, streams = self.params | self.buffers, self.streams
        tensors: dict[str, Tensor] = {}
        for path in (path for path in weights if layer_paths(path)[0] not in unchanged):
            whole = weights[path] if streams else to_host(weights[path])
            for index, name in enumerate(layer_paths(path) if is_main() else ()):
                layer = None if name == path else index
                if streams:
                    tensors[name] = Tensor.of(OnDevice(whole, layer)).astype(like[name].dtype)
                else:
                    part = whole if layer is None else whole[layer]
                    tensors[name] = Tensor.of(np.array(part, like[name].dtype))

        def write(folder: Path) -> None:
            self.source.save(folder, tensors, self._encoder)
            self._encoder.save(folder)

        return write

    def _trainable(self) -> Shapes:
        source = self.source
        frozen = _frozen_paths(list(self.params), source.settings, source.task.scores_vocabulary)
        frozen |= {f"{p}/embedding" for p, kind in self.modules.items() if kind is FixedEmbedding}
        params = {path: like for path, like in self.params.items() if path not in frozen}
        if not params:
            raise UserError(
                "model.freeze leaves nothing to train. Freeze less, or use model.lora."
                if frozen
                else "The model has no parameters to train. Wrap its weights in nnx.Param."
            )
        return params

    def _frozen_modules(self) -> frozenset[str]:
        paths = _owners(self.params) - _owners(self.trainable)
        if self.source.settings.lora:  # As in peft, the base keeps its dropout.
            paths = {p for p in paths if issubclass(self.modules.get(p, object), nnx.BatchNorm)}
        return frozenset(paths)

    def _on_host(self, path: str) -> bool:
        """Whether the host reads or makes it. Only a head may need the stored files to tell."""
        path = layer_paths(path)[0]
        if self.source.fresh_weight is None:
            return path in self.stored
        # A new weight that is frozen is made again at each start, so it must be made as it was.
        return path in self.trainable or not path.startswith("head/") or path in self.stored

    def _upload(self, path: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        if stack_of(path):
            return upload_stack(layer_paths(path), like, self.read)
        array = np.asarray(self.read(path), like.dtype, order="C")
        return to_device(array, like.sharding).block_until_ready()

    def read(self, path: str) -> np.ndarray:
        """One weight on the host: as it is stored, or its codes or scales."""
        if self._scheme and (kernel := path.removesuffix(SCALES)) in self._quantized:
            if path in self._unloaded_scales:
                return self._unloaded_scales.pop(path)
            codes, scales = quantize(self.stored[kernel](), self._scheme, self.source.dithers)
            if path == kernel:
                self._unloaded_scales[path + SCALES] = scales
            return codes if path == kernel else scales
        if path in self.stored:
            return self.stored[path]()
        assert self.source.fresh_weight is not None
        return self.source.fresh_weight(path, self.params[path].shape, self._seed)


def _owners(paths: Iterable[str]) -> set[str]:
    """Every module that holds one of these weights, however deep inside."""
    split = [path.split("/") for path in paths]
    return {"/".join(parts[:depth]) for parts in split for depth in range(1, len(parts))}


def _frozen_paths(paths: list[str], settings: ModelConfig, keeps_head: bool) -> set[str]:
    """With LoRA, a language model `keeps_head`: it is pretrained, and very large."""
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
