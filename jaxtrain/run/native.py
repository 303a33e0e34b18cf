"""Built-in models and the user's own, saved as one safetensors file of our paths."""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxtrain.checkpoints.atomic import replacing_folder
from jaxtrain.config.model import ModelConfig
from jaxtrain.data.encoders.base import ModelNeeds
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.errors import UserError
from jaxtrain.hf.files import WEIGHTS
from jaxtrain.hf.tensors import Reader, Tensor, open_tensors, write_tensors
from jaxtrain.models.cnn import VGG16_STAGES, cnn
from jaxtrain.models.gpt import gpt
from jaxtrain.models.lstm import lstm
from jaxtrain.models.mlp import mlp
from jaxtrain.models.resnet import resnet18, resnet50
from jaxtrain.run.blueprint import Blueprint, hash_files
from jaxtrain.training.pure_model import Shapes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Spec:
    """What the data says about the model. `build(spec, rngs)` is given one."""

    input_shape: tuple[int, ...]
    """One example's shape, without the batch axis."""
    outputs: int
    """The number of classes, or of regression targets."""
    vocabulary: int = 0
    """For text: how many word ids there are. Id 0 is padding."""


Build = Callable[[Spec, nnx.Rngs], nnx.Module]

_READS: dict[str | None, Any] = {
    None: "anything",
    "mlp": "numbers",
    "lstm": "words",
    "gpt": "subwords",
}
_PER_EXAMPLE_TASKS = ("classification", "regression", "custom")


class NativeBlueprint(Blueprint):
    def __init__(
        self,
        task: str,
        settings: ModelConfig,
        factory: Build | None = None,
        start: Path | None = None,
    ) -> None:
        """`start` is a saved `model/` to take weights from."""
        if task not in _PER_EXAMPLE_TASKS and (task, settings.name) != ("causal_lm", "gpt"):
            instead = "model.name: gpt or " if task == "causal_lm" else ""
            raise UserError(
                f"{settings.name or 'Your own model'} cannot do task: {task}. "
                f"Use {instead}model.pretrained."
            )
        self.task, self.settings, self._factory, self._start = task, settings, factory, start
        self.reads_at = "last" if settings.name in ("lstm", "gpt") else None
        self.is_transformer = settings.name == "gpt"
        self._earlier = Encoder.load(start) if start else None

    def needs(self) -> ModelNeeds:
        reads = _READS.get(self.settings.name, "images")
        return ModelNeeds(
            reads, vocabulary=self.settings.option("vocabulary"), earlier=self._earlier
        )

    def build(self, encoder: Encoder, rngs: nnx.Rngs) -> nnx.Module:
        spec = Spec(tuple(encoder.input_shape), encoder.outputs, encoder.vocabulary_size)
        if self._factory is None:
            return _built_in(self.settings, spec, self.task, rngs)
        module = self._factory(spec, rngs)
        if not isinstance(module, nnx.Module):
            kind = type(module).__name__
            raise UserError(f"{self.settings.factory} returned a {kind}. Return an nnx.Module.")
        return module

    def stored_weights(self, encoder: Encoder, shapes: Shapes) -> dict[str, Reader]:
        if self._start is None:
            return {}
        stored = self._stored(encoder)
        if self._has_new_head(encoder):
            logger.info("The earlier run had other labels: keeping its backbone, with a new head.")
            shapes = {path: s for path, s in shapes.items() if not path.startswith("head/")}
        for path in sorted(stored.keys() | shapes.keys()):
            saved, built = (side[path].shape if path in side else None for side in (stored, shapes))
            if saved != built:
                raise UserError(
                    f"{self._start / WEIGHTS} does not fit the model: {path} is "
                    f"{saved or 'absent'} in the file and {built or 'absent'} in the model. "
                    "Build it as it was trained."
                )
        return {path: tensor.read for path, tensor in stored.items()}

    def save(self, folder: Path, weights: Mapping[str, np.ndarray], encoder: Encoder) -> None:
        trained = {path: Tensor.of(array) for path, array in weights.items()}
        write_tensors(folder / WEIGHTS, self._stored(encoder) | trained)

    def base_identity(self) -> str | None:
        return hash_files([self._start / WEIGHTS]) if self._start else None

    def keep_base(self, folder: Path) -> None:
        if self._start:
            with replacing_folder(folder) as copy:
                shutil.copytree(
                    self._start, copy, dirs_exist_ok=True, copy_function=shutil.copyfile
                )
            self._start = folder

    def _has_new_head(self, encoder: Encoder) -> bool:
        return self._earlier is not None and _outputs(self._earlier) != _outputs(encoder)

    def _stored(self, encoder: Encoder) -> dict[str, Tensor]:
        stored = open_tensors(self._start / WEIGHTS) if self._start else {}
        if self._has_new_head(encoder):
            return {path: t for path, t in stored.items() if not path.startswith("head/")}
        return stored


def _outputs(encoder: Encoder) -> tuple[Any, ...]:
    return type(encoder.target), encoder.labels or encoder.target_names, encoder.outputs


def _built_in(settings: ModelConfig, spec: Spec, task: str, rngs: nnx.Rngs) -> nnx.Module:
    option, shape, outputs = settings.option, spec.input_shape, spec.outputs
    hidden, dropout = option("hidden"), option("dropout")
    match settings.name:
        case "mlp":
            return mlp(shape, outputs, hidden, dropout, rngs)
        case "cnn" | "vgg16":
            stages = (
                [[width] for width in option("channels")]
                if settings.name == "cnn"
                else VGG16_STAGES
            )
            return cnn(shape, outputs, stages, hidden, dropout, option("batch_norm"), rngs)
        case "resnet18" | "resnet50":
            return (resnet18 if settings.name == "resnet18" else resnet50)(shape, outputs, rngs)
        case "lstm":
            return lstm(spec.vocabulary, outputs, option("embedding"), hidden, dropout, rngs)
    sizes = option("embedding"), option("layers"), option("heads")
    return gpt(
        spec.vocabulary, shape[0], *sizes, dropout, None if task == "causal_lm" else outputs, rngs
    )
