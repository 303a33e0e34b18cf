"""A model, a task and an encoding, joined. Training and saved runs are both built on this."""

import dataclasses
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxtrain.config.schema import Config
from jaxtrain.data.augment import TokenMasking
from jaxtrain.data.batches import Batches, DenseBatches
from jaxtrain.data.dataset import Dataset, Ragged
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.order import ExampleOrder
from jaxtrain.data.packed_batches import PackedBatches, Reading
from jaxtrain.errors import UserError, did_you_mean
from jaxtrain.hardware.sharding import DATA, local_rows, place
from jaxtrain.hf.tensors import Reader
from jaxtrain.run.blueprint import Blueprint
from jaxtrain.run.freezing import Freezing
from jaxtrain.tasks.classification import Classification, MultiLabelClassification
from jaxtrain.tasks.custom import Custom, CustomLoss
from jaxtrain.tasks.language_modelling import LanguageModelling
from jaxtrain.tasks.regression import Regression
from jaxtrain.tasks.task import Feeder, Task
from jaxtrain.tasks.token_classification import TokenClassification
from jaxtrain.training.compiler import Compiler
from jaxtrain.training.pure_model import Mode, PureModel, Shapes, Weights

_READING: dict[str, Reading] = {
    "causal_lm": "next",
    "masked_lm": "each",
    "token_classification": "each",
}


class Workload:
    def __init__(
        self, config: Config, blueprint: Blueprint, encoder: Encoder, loss: CustomLoss | None
    ) -> None:
        self.config, self.blueprint, self.encoder, self._loss = config, blueprint, encoder, loss
        if config.task == "custom" and blueprint.reads_at:
            raise UserError(
                "task: custom needs one row for each example, and this model packs its texts. "
                "Use your own model, or a built-in task."
            )
        if config.data.augment and len(encoder.input_shape) < 2:
            raise UserError("data.augment is for images, and these inputs are not. Remove it.")
        self.model = PureModel(partial(blueprint.build, encoder))
        self.freezing = Freezing.of(self.model, blueprint.settings, config.task)

    @cached_property
    def stored(self) -> dict[str, Reader]:
        """The weights that come from a file. For a hub model, this is what downloads them."""
        return self.blueprint.stored_weights(self.encoder, self.model.params | self.model.buffers)

    def load_weights(self, like: Shapes) -> Weights:
        """Reads or creates each weight on its own sharding. The host holds one at a time."""
        fresh = {path: shape for path, shape in like.items() if path not in self.stored}
        weights = self.model.initialise(self.config.seed, fresh)
        for path in like.keys() - fresh.keys():
            array = np.asarray(self.stored[path](), like[path].dtype, order="C")
            weights[path] = place(array, like[path].sharding).block_until_ready()
        return weights

    def feeder(self) -> Feeder:
        if self.encoder.input_kind != "image":
            return Feeder()
        return Feeder(self.encoder.pixel_mean.tolist(), self.encoder.pixel_std.tolist())

    def task(self, compiler: Compiler, feeder: Feeder) -> Task:
        encoder, smoothing = self.encoder, self.config.training.label_smoothing
        match self.config.task:
            case "classification":
                kind = MultiLabelClassification if encoder.multi_label else Classification
                return kind(feeder, encoder.labels or [], smoothing)
            case "token_classification":
                return TokenClassification(feeder, encoder.labels or [], smoothing)
            case "regression":
                centred = self.blueprint.centres_targets
                return Regression(feeder, encoder.target_mean, encoder.target_std, centred)
            case "custom":
                return Custom(feeder, self._loss)
        return LanguageModelling(feeder, compiler.precision, compiler.mesh.shape[DATA])

    def with_metric_names(self, task: Task, batch: Any) -> Task:
        """A custom loss tells the names of its metrics only by being traced."""
        if not isinstance(task, Custom):
            return task
        return dataclasses.replace(task, names=tuple(self.trace(task.outputs, batch)))

    def trace(self, function: Any, batch: Any) -> Any:
        """The shapes of `function(module, batch)`, at no cost in arithmetic."""
        weights = self.model.params | self.model.buffers
        return jax.eval_shape(
            lambda w, b: function(self.model.module(w, Mode()), b), weights, batch
        )

    def batches(self, dataset: Dataset, mesh: Mesh, *, training: bool = False) -> Batches:
        config, encoder = self.config, self.encoder
        platform = mesh.devices.flat[0].platform
        shared: dict[str, Any] = {
            "scoring_scale": 1 if platform == "cpu" else 8,
            "dataset": dataset,
            "order": ExampleOrder(len(dataset), config.training.batch_size or 1, config.seed),
            "row_multiple": mesh.shape[DATA],
            "local_rows": partial(local_rows, mesh) if jax.process_count() > 1 else slice,
            "class_weights": self._class_weights(dataset) if training else None,
        }
        if not (self.blueprint.reads_at and isinstance(dataset.columns["inputs"], Ragged)):
            augment = config.data.augment if training else ()
            return DenseBatches(**shared, augment=augment, padded_length=encoder.input_shape[0])
        masking = None
        if config.task == "masked_lm":
            assert encoder.mask_id is not None
            probability = config.data.mask_probability
            masking = TokenMasking(
                probability, encoder.mask_id, encoder.vocabulary_size, encoder.special_ids
            )
        # A TPU's matrix unit and its attention kernel both work in tiles of 128.
        tiled = self.blueprint.is_transformer and platform == "tpu"
        reading = _READING.get(config.task, self.blueprint.reads_at)
        return PackedBatches(
            **shared, reading=reading, masking=masking, length_multiple=128 if tiled else 8
        )

    def _class_weights(self, train: Dataset) -> np.ndarray | None:
        wanted, labels = self.config.training.class_weights, self.encoder.labels or []
        if not wanted:
            return None
        if self.encoder.multi_label:
            raise UserError("training.class_weights needs one label for each example. Remove it.")
        if wanted == "balanced":
            targets = train.column("targets")
            ids = targets.values if isinstance(targets, Ragged) else targets
            counts = np.bincount(ids[ids >= 0], minlength=len(labels))
            return (counts.sum() / len(labels) / np.maximum(counts, 1)).astype(np.float32)
        names = [str(label) for label in labels]
        for name in wanted.keys() - set(names):
            raise UserError(
                f"training.class_weights: no label is {name!r}. {did_you_mean(name, names)}"
            )
        return np.array([wanted.get(name, 1.0) for name in names], np.float32)
