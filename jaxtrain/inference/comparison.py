"""Reads an export back, and compares it with the trained model before it is handed over.

Both models run on a few made-up rows, so no data is needed. They go a block at a time, since the
host may have room for neither. Rounding can move outputs more than a gentle update does, so the
weights are compared too: there its noise averages out, and a lost update does not.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jaxtyping import Array, Float

from jaxtrain.config.schema import HardwareConfig
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.streams import Tokens
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hardware.devices import start_backend
from jaxtrain.hardware.precision import matmul_precision
from jaxtrain.hardware.transfers import return_freed_memory
from jaxtrain.hf.adapter import Adapter
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.state_dict import BY_TOKEN, some
from jaxtrain.hf.tensors import Tensor
from jaxtrain.kernels.quantized import Quantized, expand
from jaxtrain.loading.find import saved_source
from jaxtrain.loading.hugging_face import HuggingFaceModel
from jaxtrain.loading.model import Model
from jaxtrain.models.pure_model import SCALES, Mode, Weights
from jaxtrain.run_dir.formats import ModelCard

_ROWS, _LENGTH = 2, 16
_TOKENS = 1024
"""Only so many of the vocabulary, evenly spread, are read and scored."""
_FLOAT32_STEP = 1e-5
"""Its own is less, but sums may be taken in another order."""
_MOST_LOST = 0.1
_USE_THE_RUN = "Export it again, to another disk; or use the run's model/ folder."

_expand = jax.jit(expand, static_argnums=(1, 2))


def check_folder(trained: Path, written: Path, base: Pretrained | None) -> None:
    """`written` is read as transformers would; or, given its `base`, as peft would."""
    ours = _Side.saved_in(trained)
    try:
        theirs = ours.like(base or Pretrained.open(written), Adapter(written) if base else None)
        theirs.require(theirs.model.stored, _USE_THE_RUN)
    except UserError as error:
        raise _disagreement(f"it cannot be read back ({error})", _USE_THE_RUN) from error
    stored = ours.source.base.state_dict.tensors.values()  # An export keeps their precision.
    types = {tensor.dtype for tensor in stored if "float" in tensor.dtype.name}
    step = max(_FLOAT32_STEP, *(float(jnp.finfo(dtype).eps) for dtype in types))
    _Comparison(ours, theirs, step, _USE_THE_RUN).run()


def check_tensors(trained: Path, written: Mapping[str, Tensor], step: float, fix: str) -> None:
    """For a whole model's weights, which rounding may have moved by `step` of their size."""
    ours = _Side.saved_in(trained)
    theirs = ours.like(ours.source.base, None)
    theirs.model.stored = {path: tensor.read for path, tensor in written.items()}
    theirs.require(written, fix)
    _Comparison(ours, theirs, step, fix).run()


def check_program(trained: Callable[..., Any], written: Path, vocabulary: int) -> None:
    """For a StableHLO file, which takes the arguments of `trained`."""
    served, random = export.deserialize(bytearray(written.read_bytes())), np.random.default_rng(0)
    # One row of a language model's logits may take a gigabyte.
    sizes = (math.prod(n for n in like.shape if isinstance(n, int)) for like in served.out_avals)
    rows = 1 if max(sizes) > 2**22 else _ROWS

    def made_up(place: int, like: Any) -> np.ndarray:
        shape = rows, *like.shape[1:]
        if not jnp.issubdtype(like.dtype, jnp.integer):
            return random.random(shape).astype(like.dtype)
        most = 256 if like.dtype.itemsize < 4 else vocabulary if place == 0 else 0
        # A mask, and a column of categories, hold 0 and 1.
        return random.integers(0, max(min(most, np.iinfo(like.dtype).max), 2), shape, like.dtype)

    leaves = [made_up(*each) for each in enumerate(served.in_avals)]
    arguments, _ = jax.tree.unflatten(served.in_tree, leaves)
    with matmul_precision("float32"):
        outputs = trained(*arguments), served.call(*arguments)
    for ours, theirs in zip(*map(jax.tree.leaves, outputs), strict=True):
        _compare_outputs("its outputs", ours, theirs, _FLOAT32_STEP, _USE_THE_RUN)


class _Adapted(NamedTuple):
    frozen: Float[Array, "*shape"]
    a: Float[Array, "inputs rank"] | None
    b: Float[Array, "rank outputs"] | None
    scale: float

    def update(self) -> Float[Array, "*shape"]:
        return jnp.zeros(()) if self.a is None or self.b is None else self.a @ (self.scale * self.b)


class _Side:
    """One of the two models. Its weights are read when they are asked for, and are not kept."""

    def __init__(self, source: HuggingFaceModel, encoder: Encoder, trains: bool) -> None:
        self.source, self.encoder = source, encoder
        self.model = Model(source, encoder, 0, trains)
        self.shapes = self.model.params | self.model.buffers
        self._frozen = self.model.held("float32")[-1]
        lora = source.settings.lora
        self._scale = lora.alpha / lora.rank if lora else 0.0

    @classmethod
    def saved_in(cls, folder: Path) -> "_Side":
        source = saved_source(folder, None)
        assert isinstance(source, HuggingFaceModel)
        start_backend(HardwareConfig())
        # Only a model that trains knows which of its weights were frozen, and so quantised.
        quantises = bool(ModelCard.read(folder).model.quantize)
        return cls(source, Encoder.load(folder, source.needs().tokenizer), trains=quantises)

    def like(self, base: Pretrained, adapter: Adapter | None) -> "_Side":
        """For the same task, in a tool that quantises nothing."""
        settings, lora = self.source.settings, None
        if adapter and (own := settings.lora):
            lora = own.model_copy(update={"alpha": adapter.scale * own.rank})
        settings = settings.model_copy(update={"lora": lora, "quantize": None})
        source = HuggingFaceModel(self.source.task, settings, base, adapter)
        return _Side(source, self.encoder, trains=False)

    def require(self, found: Iterable[str], fix: str) -> None:
        if missing := self.shapes.keys() - found:
            raise _disagreement(f"it lacks {some(missing)}", fix)

    def read(self, block: str | None) -> Weights:
        """A block's weights, by their paths inside it; or all that are outside the blocks."""
        paths = [p for p in self.shapes if (p.startswith(block) if block else "/blocks/" not in p)]
        return {path.removeprefix(block or ""): self._weight(path) for path in paths}

    def _weight(self, path: str) -> Array:
        array = self.model.read(path)
        if path + SCALES in self._frozen:
            parts: Any = array, self.model.read(path + SCALES)
            return _expand(Quantized(*parts), self.shapes[path].shape[0], "float32")
        if path in BY_TOKEN:
            array = array[:: math.ceil(len(array) / _TOKENS)].copy()
        return jax.device_put(array)

    def adapted(self, weights: Weights, path: str) -> _Adapted:
        a, b = (weights.get(f"{path.removesuffix('/kernel')}/lora_{factor}") for factor in "ab")
        return _Adapted(weights[path], a, b, self._scale)

    def module(self, weights: Weights, block: str = "") -> Any:
        """Any weight that is not given is only a shape."""
        given: Any = {block + path: _widened(array) for path, array in weights.items()}
        return self.model.module(self.shapes | given, Mode())

    def block(self, path: str, weights: Weights) -> Any:
        stack, _, _, index, _ = path.split("/")
        return attrgetter(stack)(self.module(weights, path)).blocks.layers[int(index)]


class _Sums(NamedTuple):
    """Over a weight's numbers. Its error is the written one less the trained one."""

    weight_squared: Float[Array, ""]
    error_squared: Float[Array, ""]
    update_squared: Float[Array, ""]
    error_by_update: Float[Array, ""]
    weight_by_update_squared: Float[Array, ""]


class _Comparison:
    def __init__(self, ours: _Side, theirs: _Side, step: float, fix: str) -> None:
        self._ours, self._theirs, self._step, self._fix = ours, theirs, step, fix
        self._programs: dict[Any, Callable[..., Any]] = {}
        self._sums: list[_Sums] = []
        self._ends: dict[str, list[Array]] = {}
        """What goes into each stack of trained blocks, and what comes out."""

    def run(self) -> None:
        with matmul_precision("float32"):
            ours, theirs = self._compared_weights(None)
            tokens = min((len(ours[path]) for path in BY_TOKEN & ours.keys()), default=0)
            rows = _made_up_rows(self._ours, tokens)
            expected = _with_blocks(self._ours.module(ours), self._both_blocks)(rows)
            found = _with_blocks(self._theirs.module(theirs), self._no_block)(rows)
        _compare_outputs("its outputs", expected, found, self._step, self._fix)
        self._compare_updates()

    def _both_blocks(self, path: str, block: Any, x: Array, *context: Any) -> Array:
        """Each is given what the trained model gave, so that rounding does not build up."""
        ours, theirs = self._compared_weights(path)
        spec = block.attention.spec if hasattr(block, "attention") else None
        kind = spec, *((name, array.shape) for name, array in ours.items())
        program = self._programs.setdefault(kind, jax.jit(partial(self._run_blocks, path)))
        expected, found = program(ours, theirs, x, *context)
        _compare_outputs(f"the outputs of {path[:-1]}", expected, found, self._step, self._fix)
        self._ends.setdefault(path.partition("/")[0], [x, x])[1] = expected
        return expected

    def _run_blocks(self, path: str, ours: Weights, theirs: Weights, *inputs: Any) -> Any:
        blocks = self._ours.block(path, ours), self._theirs.block(path, theirs)
        return [block(*inputs) for block in blocks]

    def _no_block(self, path: str, block: Any, x: Array, *context: Any) -> Array:
        """The written blocks have run already, which leaves what comes before and after them."""
        before, after = self._ends[path.partition("/")[0]]
        if path.endswith("/0/"):
            _compare_outputs(f"the inputs of {path[:-1]}", before, x, self._step, self._fix)
        return after

    def _compared_weights(self, block: str | None) -> tuple[Weights, Weights]:
        return_freed_memory()
        ours, theirs = self._ours.read(block), self._theirs.read(block)
        for path in (path for path in theirs if "lora_" not in path):
            name = (block or "") + path
            if theirs[path].shape != ours[path].shape:
                raise _disagreement(f"{name} has another shape", self._fix)
            pair = self._ours.adapted(ours, path), self._theirs.adapted(theirs, path)
            self._sums.append(sums := jax.device_get(_summed(*pair)))
            size, error = math.sqrt(sums.weight_squared), math.sqrt(sums.error_squared)
            if not error <= self._step * size + _FLOAT32_STEP * math.sqrt(ours[path].size):
                raise _differs(f"{name} differs", error, size, self._fix)
        return ours, theirs

    def _compare_updates(self) -> None:
        """Honest errors have nothing to do with the update, so they cancel along its direction."""
        total = _Sums(*np.sum(np.array(self._sums, np.float64), axis=0))
        # Rounding errs by about 0.3 steps, so this is five standard deviations.
        chance = 1.5 * self._step * math.sqrt(total.weight_by_update_squared)
        if abs(total.error_by_update) > _MOST_LOST * total.update_squared + chance:
            kept = 1 + total.error_by_update / total.update_squared
            raise _disagreement(f"it holds {kept:.0%} of the adapter's update", self._fix)


@jax.jit
def _summed(ours: _Adapted, theirs: _Adapted) -> _Sums:
    update = ours.update()
    weight = _widened(ours.frozen) + update
    error = _widened(theirs.frozen) + theirs.update() - weight
    terms = weight**2, error**2, update**2, error * update, (weight * update) ** 2
    return _Sums(*map(jnp.sum, terms))


def _with_blocks(module: Any, call: Callable[..., Array]) -> Any:
    """The module, with `call(path, block, *inputs)` in place of each of its blocks."""

    def named(stack: str, layers: list[Any], block: Any, *inputs: Any) -> Array:
        index = [each is block for each in layers].index(True)
        return call(f"{stack}/blocks/layers/{index}/", block, *inputs)

    for stack in ("backbone", "decoder"):
        if part := getattr(module, stack, None):
            part.blocks.call = partial(named, stack, list(part.blocks.layers))
    return module


def _made_up_rows(side: _Side, tokens: int) -> Any:
    random, shape = np.random.default_rng(0), side.encoder.input_shape
    modality = side.source.base.family.modality
    rows = 1 if modality == "audio" else _ROWS  # A clip is 1,500 positions.
    ids = random.integers(0, max(tokens, 1), (rows, min(_LENGTH, shape[0])), np.int32)
    parts: Any = ids, np.ones_like(ids), np.indices(ids.shape, np.int32)[1]
    text = Tokens(*parts)
    inputs = text if modality == "text" else random.uniform(-1, 1, (rows, *shape)).astype("float32")
    return {"inputs": inputs, "outputs": text} if side.source.task.has_encoder else inputs


def _compare_outputs(what: str, expected: Array, found: Array, step: float, fix: str) -> None:
    """Layers magnify rounding, hence the root. Made-up rows may give a user's model NaN."""
    pair = (np.asarray(each, np.float32).ravel() for each in (expected, found))
    ours, theirs = (np.nan_to_num(each, posinf=0, neginf=0) for each in pair)
    size, error = np.linalg.norm(ours), np.linalg.norm(theirs - ours)
    if error > 2 * math.sqrt(step) * size + _FLOAT32_STEP:
        raise _differs(f"{what} differ", float(error), float(size), fix)


def _widened(array: Array) -> Array:
    return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _differs(problem: str, error: float, size: float, fix: str) -> JaxtrainError:
    return _disagreement(f"{problem} by {error / size:.1%}" if size else problem, fix)


def _disagreement(problem: str, fix: str) -> JaxtrainError:
    return JaxtrainError(
        f"The export is not the trained model, so it was not kept: {problem}. {fix}"
    )
