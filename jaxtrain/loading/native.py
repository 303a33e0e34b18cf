"""Built-in models and the user's own, saved as one safetensors file of our paths."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flax import nnx

from jaxtrain.checkpoints.ownership import replacing_sealed
from jaxtrain.config.model import BUILT_IN_OPTIONS, ModelConfig
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.labels import ClassTarget
from jaxtrain.data.encoders.quantities import RawTarget
from jaxtrain.errors import UserError
from jaxtrain.hf.files import WEIGHTS
from jaxtrain.hf.tensors import Reader, Tensor, open_tensors, write_tensors
from jaxtrain.loading.own import Build, Spec, build_own, check_builder
from jaxtrain.loading.source import ModelSource, hash_files, sample_weights
from jaxtrain.models.built_in import VGG16_STAGES, cnn, gpt, lstm, mlp
from jaxtrain.models.pure_model import Shapes
from jaxtrain.models.resnet import resnet18, resnet50
from jaxtrain.tasks.task import ModelTraits, Task

logger = logging.getLogger(__name__)

_POSITIONS = "backbone/stem/positions/embedding"


class _Kind(NamedTuple):
    reads: Any
    """As in `ModelNeeds`."""
    traits: ModelTraits = ModelTraits()
    heads: tuple[str, ...] = ("classification",)


_KINDS: dict[str | None, _Kind] = {
    None: _Kind("anything"),  # The user's own.
    "mlp": _Kind("numbers"),
    **dict.fromkeys(("cnn", "vgg16", "resnet18", "resnet50"), _Kind("images")),
    "lstm": _Kind("words", ModelTraits("last")),
    "gpt": _Kind("subwords", ModelTraits("last", attends=True), ("classification", "causal_lm")),
}


class NativeModel(ModelSource):
    def __init__(
        self,
        task: type[Task],
        settings: ModelConfig,
        factory: Build | None = None,
        start: Path | None = None,
        earlier_task: str | None = None,
    ) -> None:
        """`start` is a saved `model/` to take weights from, which did `earlier_task`."""
        self._reads, self.traits, heads = _KINDS[settings.name]
        if task.head not in heads:
            able = [f"model.name: {n} or " for n, kind in _KINDS.items() if task.head in kind.heads]
            raise UserError(
                f"{settings.name or 'Your own model'} cannot do task: {task.head}. "
                f"Use {''.join(able)}model.pretrained."
            )
        if factory is not None:
            check_builder(factory)
        self.task, self.settings, self._factory, self._start = task, settings, factory, start
        self._earlier, self._earlier_task = Encoder.load(start) if start else None, earlier_task

    def needs(self) -> ModelNeeds:
        vocabulary = self.settings.option("vocabulary")
        labels = [str(name) for name in (self._earlier and self._earlier.labels) or ()] or None
        return ModelNeeds(
            self._reads,
            vocabulary=vocabulary,
            labels=labels,
            earlier=self._earlier,
            earlier_task=self._earlier_task,
        )

    def build(self, encoder: Encoder, rngs: nnx.Rngs) -> nnx.Module:
        if self._factory is not None:
            return build_own(self._factory, encoder, rngs)
        return _built_in(self.settings, Spec.of(encoder), self.task, rngs)

    def unused_settings(self, encoder: Encoder) -> list[str]:
        if self.settings.name != "lstm" or encoder.input_kind == "tokens" or self._start:
            return []
        # The defaults have been filled in by now, so only another value can be the user's.
        usual, keys = BUILT_IN_OPTIONS["lstm"], ("vocabulary", "embedding")
        return [f"model.{key}" for key in keys if self.settings.option(key) != usual[key]]

    def stored_weights(self, encoder: Encoder, shapes: Shapes) -> dict[str, Reader]:
        if self._start is None:
            return {}
        stored = self._stored(encoder)
        if self._has_new_head(encoder):
            logger.info("The earlier run had other targets: keeping its backbone, with a new head.")
            shapes = {path: s for path, s in shapes.items() if not path.startswith("head/")}
        for path in sorted(stored.keys() | shapes.keys()):
            saved, built = (side[path].shape if path in side else None for side in (stored, shapes))
            if saved != built:
                raise UserError(
                    f"{self._start / WEIGHTS} does not fit the model: {path} is "
                    f"{saved or 'absent'} in the file and {built or 'absent'} in the model. "
                    "Build it as it was trained. For other labels, its last layer must be `head`."
                )
        return {path: tensor.read for path, tensor in stored.items()}

    def save(self, folder: Path, weights: Mapping[str, Tensor], encoder: Encoder) -> None:
        write_tensors(folder / WEIGHTS, {**self._stored(encoder), **weights})

    def base_identity(self) -> str | None:
        return hash_files([self._start / WEIGHTS]) if self._start else None

    def base_sample(self) -> str | None:
        return sample_weights([self._start / WEIGHTS]) if self._start else None

    def keep_base(self, folder: Path) -> None:
        if self._start:
            with replacing_sealed(folder) as copy:
                shutil.copytree(
                    self._start, copy, dirs_exist_ok=True, copy_function=shutil.copyfile
                )
            self._start = folder

    def _has_new_head(self, encoder: Encoder) -> bool:
        if self._earlier is None:
            return False
        is_same_kind = type(encoder.target) is type(self._earlier.target)
        is_matched = is_same_kind and getattr(encoder.target, "matched", None)
        return not is_matched and _outputs(self._earlier) != _outputs(encoder)

    def _stored(self, encoder: Encoder) -> dict[str, Tensor]:
        stored = open_tensors(self._start / WEIGHTS) if self._start else {}
        if self.settings.name == "gpt" and _POSITIONS in stored:  # Its texts may now be shorter.
            stored[_POSITIONS] = stored[_POSITIONS].sliced(slice(encoder.input_shape[0]))
        if self._has_new_head(encoder):
            return {path: t for path, t in stored.items() if not path.startswith("head/")}
        return stored


def _outputs(encoder: Encoder) -> tuple[Any, ...]:
    if isinstance(encoder.target, RawTarget) and encoder.target.dtype == "int32":
        return ClassTarget, [*range(encoder.outputs)], encoder.outputs  # The ids of classes.
    return type(encoder.target), encoder.labels or encoder.target_names, encoder.outputs


def _built_in(settings: ModelConfig, spec: Spec, task: type[Task], rngs: nnx.Rngs) -> nnx.Module:
    option, shape, outputs = settings.option, spec.input_shape, spec.outputs
    hidden, dropout = option("hidden"), option("dropout")
    match settings.name:
        case "mlp":
            return mlp(shape, outputs, hidden, dropout, rngs)
        case "cnn":
            stages = [[width] for width in option("channels")]
            return cnn(shape, outputs, stages, hidden, dropout, option("batch_norm"), rngs)
        case "vgg16":
            return cnn(shape, outputs, VGG16_STAGES, hidden, dropout, option("batch_norm"), rngs)
        case "resnet18":
            return resnet18(shape, outputs, rngs)
        case "resnet50":
            return resnet50(shape, outputs, rngs)
        case "lstm":
            inputs = option("embedding") if spec.vocabulary else shape[1]
            return lstm(spec.vocabulary, outputs, inputs, hidden, dropout, rngs)
    sizes = option("embedding"), option("layers"), option("heads")
    head = None if task.scores_vocabulary else outputs
    return gpt(spec.vocabulary, shape[0], *sizes, dropout, head, rngs, option("attention_dropout"))
