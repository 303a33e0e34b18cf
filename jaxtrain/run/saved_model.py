"""A `model/` folder on whatever devices are here, ready to score and predict."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.config.schema import HardwareConfig
from jaxtrain.data.dataset import Dataset, Ragged
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.predictions import Predictions
from jaxtrain.data.source import Source
from jaxtrain.errors import UserError
from jaxtrain.hardware.devices import start_backend
from jaxtrain.hardware.host_memory import reusing_memory
from jaxtrain.hardware.precision import matmul_precision, native_precisions
from jaxtrain.models.generation import generate
from jaxtrain.run.machine import Machine
from jaxtrain.run.model_folder import ModelCard
from jaxtrain.run.origins import saved_blueprint
from jaxtrain.run.scoring import Scorer, metrics_of
from jaxtrain.run.workload import Workload
from jaxtrain.tasks.classification import Classification
from jaxtrain.tasks.regression import Regression
from jaxtrain.tasks.task import Metrics, in_order
from jaxtrain.tasks.token_classification import TokenClassification
from jaxtrain.training.compiler import total_bytes
from jaxtrain.training.pure_model import Mode, Weights
from jaxtrain.training.stopwatch import Stopwatch


class SavedModel:
    def __init__(self, folder: Path, factory: Any, loss: Any) -> None:
        card = ModelCard.read(folder)
        self.config = card.config()
        blueprint = saved_blueprint(folder, factory)
        self.encoder = Encoder.load(folder, blueprint.needs().tokenizer)
        hardware = HardwareConfig()
        devices = start_backend(hardware)
        # Weights that are at ease in bfloat16 may overflow in float16, so 16 bits must match.
        precision = card.precision if card.precision in native_precisions(devices[0]) else "float32"
        self.machine = Machine.of(
            devices, hardware, precision, blueprint.is_transformer, Stopwatch()
        )
        self.workload = Workload(self.config, blueprint, self.encoder, loss)
        self.task = self.workload.task(self.machine.compiler, self.workload.feeder())
        self._scorers: dict[Any, Scorer] = {}

    @cached_property
    def weights(self) -> Weights:
        freezing, compiler = self.workload.freezing, self.machine.compiler
        shapes = freezing.params | freezing.buffers | freezing.frozen_in(compiler.precision)
        is_large = total_bytes(shapes) > self.machine.memory_limit / 2
        return self.workload.load_weights(compiler.as_state(shapes, fsdp=is_large))

    def module(self) -> Any:
        return self.workload.model.module(
            self.weights, Mode(precision=self.machine.compiler.precision)
        )

    @reusing_memory()
    def evaluate(self, dataset: Dataset) -> Metrics:
        batches = self.workload.batches(dataset, self.machine.compiler.mesh)
        outputs = self.task.collect(self._scorer(self.task.outputs)(self.weights, batches))
        return metrics_of(self.task, outputs, batches)

    @reusing_memory()
    def predict(self, source: Source, *, features: bool = False) -> Predictions:
        task, encoder = self.task, self.encoder
        if self.config.task.endswith("_lm"):
            use = (
                "`generate`"
                if self.config.task == "causal_lm"
                else "transformers' fill-mask pipeline"
            )
            raise UserError(
                f"A language model has no one prediction for a row. Use `evaluate`, or {use}."
            )
        if features and (isinstance(task, TokenClassification) or not self._has_backbone):
            raise UserError(
                "Features need one vector for each row, from the module's attribute `backbone`, "
                "and this model has none."
            )
        if isinstance(task, TokenClassification):
            return Predictions(self._tags(task, source))
        dataset = encoder.encode(source, targets=False)
        vectors = self._run(task.feeder.features, dataset) if features else None
        if isinstance(task, Classification):
            logits = self._run(task.outputs, dataset)
            return Predictions(
                task.predictions(logits), task.probabilities(logits), task.labels, features=vectors
            )
        if isinstance(task, Regression):
            values = task.in_units(self._run(task.outputs, dataset))
            values = values[:, 0] if encoder.outputs == 1 else values
            return Predictions(values, target_names=encoder.target_names, features=vectors)
        return Predictions(self._run(task.feeder.outputs, dataset), features=vectors)

    def generate(self, prompt: str, **options: Any) -> str:
        if self.config.task != "causal_lm":
            raise UserError(
                f"Only a causal_lm run writes text, and this one is {self.config.task}."
            )
        ends = {*self.encoder.end_ids, *self.workload.blueprint.end_ids()}
        with matmul_precision(self.machine.compiler.precision):
            ids = generate(
                self.module(), self.encoder.encode_prompt(prompt), end_ids=ends, **options
            )
        return self.encoder.decode(ids)

    @property
    def _has_backbone(self) -> bool:
        return "backbone" in self.workload.model.modules

    def _tags(self, task: TokenClassification, source: Source) -> list[list[Any]]:
        dataset, sentences = self.encoder.encode_words(source)
        starts = dataset.column("word_starts")
        assert isinstance(starts, Ragged)
        tags = iter(task.predictions(self._run(task.outputs, dataset)[starts.values == 1]))
        return [[next(tags) for _ in words] for words in sentences]

    def _run(self, function: Callable[..., Any], dataset: Dataset) -> np.ndarray:
        batches = self.workload.batches(dataset, self.machine.compiler.mesh)
        return in_order(self._scorer(function)(self.weights, batches))

    def _scorer(self, function: Callable[..., Any]) -> Scorer:
        if function not in self._scorers:
            self._scorers[function] = Scorer(self.workload.model, self.machine, function)
        return self._scorers[function]
