"""`ModelAsIs`: a hub model, a transformers folder or a peft adapter, with no run.

A run fitted its encoder once, to train. This fits one to each source that it is given.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from jaxtrain.compiler import Compiler, first_precision
from jaxtrain.config.load import load_config
from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.arrays import ArrayInput
from jaxtrain.data.encoders.base import TargetEncoder
from jaxtrain.data.encoders.columns import named_inputs
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.fit import InputChoice
from jaxtrain.data.encoders.fit_labels import Labelled
from jaxtrain.data.encoders.image_processor import processor_settings
from jaxtrain.data.prepare import unused_settings
from jaxtrain.data.sources.base import Source
from jaxtrain.errors import UserError, did_you_mean, listing
from jaxtrain.hardware.devices import start_backend
from jaxtrain.hf.files import ModelFiles
from jaxtrain.hf.trained_head import TrainedHead
from jaxtrain.inference.predictor import Predictor
from jaxtrain.loading.find import whole_model
from jaxtrain.loading.hugging_face import Backbone, WholeModel
from jaxtrain.loading.model import Model
from jaxtrain.loading.source import ModelSource
from jaxtrain.tasks import TASKS
from jaxtrain.tasks.classification import Features
from jaxtrain.tasks.task import Task

logger = logging.getLogger(__name__)

_DATA = "inputs target labels label_separator shape max_length max_target_length prefix language"
_SETTINGS = {
    *(f"data.{key}" for key in (*ReadOptions.model_fields, *_DATA.split(), "mask_probability")),
    *(f"generation.{key}" for key in ("max_new_tokens", "beams", "answer_pattern")),
    *(f"hardware.{key}" for key in ("platform", "precision", "attention", "memory_limit")),
    *(f"model.{key}" for key in ("revision", "quantize", "pooling")),
    *("task", "seed", "training.metrics"),
}
"""Those that do something without training."""


def _config(name: str, settings: Mapping[str, Any]) -> Config:
    for key in settings.keys() - _SETTINGS:
        hint = did_you_mean(key, sorted(_SETTINGS))
        raise UserError(f"{key} is not a setting for a model that is used as it is. {hint}")
    model = {"pretrained": name, "freeze": ["*"]}
    return load_config({"output": ".", "model": model, "data": {"train": "(none)"}}, settings)


@contextmanager
def _without_a_config() -> Iterator[None]:
    """Messages are written for a config file, and here there is none."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("model.pretrained: ", "")
        if keys := [key for key in re.findall(r"\bdata\.\w+", message) if key in _SETTINGS]:
            message += f"\nGive it as --set {keys[-1]}=VALUE, or to jaxtrain.load in settings=."
        error.args = (message,)
        raise


class ModelAsIs:
    @_without_a_config()
    def __init__(self, files: ModelFiles, settings: Mapping[str, Any]) -> None:
        config = _config(files.name, settings)
        self.name, self._head = files.name, TrainedHead(whole_model(files))
        self._task_name = config.task if "task" in settings else self._own_task()
        """None for a bare backbone, whose files are then read as the default task would."""
        self._config = config.model_copy(update={"task": self._task_name or config.task})
        self._task = TASKS[self._config.task]
        self._task.check(self._config, None)
        self._last: Predictor | None = None

    @property
    def summary(self) -> dict[str, Any]:
        return {"task": self._task_name, "labels": getattr(self._outputs, "labels", None)}

    @_without_a_config()
    def open(self, data: Any, key: str) -> Source:
        return self._task.open(data, self._config.data, key)

    @_without_a_config()
    def predictor(self, source: Source, *, targets: bool, features: bool) -> Predictor:
        """One that reads `source`, with its `targets` if it is to be scored."""
        is_headless = features and not (self._task.outputs_at == "example" and self._has_head)
        origin = self._backbone if is_headless else self._whole
        if not targets and origin.task.instead_of_predict:
            raise UserError(origin.task.instead_of_predict)
        encoder = self._fit_encoder(origin.task, self._config, source, is_scored=targets)
        read = encoder.input_names
        is_guess = source.layout == "table" and not self._config.data.inputs
        if is_guess and set(source.columns) - {*read, *encoder.target_names}:
            logger.info("%s: using %s. data.inputs can name others.", source.name, listing(read))
        predictor = self._reading(origin, encoder)
        if targets:
            predictor.check_metrics()
        return predictor

    @_without_a_config()
    def writer(self) -> Predictor:
        """One that takes prompts, with no file to choose columns from."""
        if not self._task.generates:
            raise UserError(
                f"{self._described}, and as {self._task_name or 'a bare backbone'} it writes no "
                "text. Use predict, or name another --task."
            )
        if self._needs.reads != "tokenizer":
            raise UserError(f"{self.name} reads {self._needs.reads}, not a prompt. Use predict.")
        return self._reading(self._whole, self._for_prompts)

    @_without_a_config()
    def module(self) -> Any:
        """It takes encoded inputs, so it needs no columns."""
        origin = self._whole if self._has_head else self._backbone
        if self._last and self._last.model.source is origin:
            return self._last.module()
        processor = self._needs.image_processor
        shape = self._config.data.shape or (processor and processor_settings(processor)["shape"])
        encoder = Encoder(inputs=ArrayInput(columns=[], shape=shape or ()), target=self._outputs)
        # Tasks expect encoders of their own, and loading the weights does not use one.
        task = Features(self._config, encoder, origin.traits)
        return self._new_predictor(origin, task).module()

    def _own_task(self) -> str | None:
        claims = (name for name, task in TASKS.items() if task.claims(self._head))
        has_head = (name for name, task in TASKS.items() if task.head == self._head.name)
        return next(claims, None) or next(has_head, None)

    @property
    def _described(self) -> str:
        kind = self._head.architecture
        return f"{self.name} {f'was saved as {kind}' if kind else 'names no architecture'}"

    @cached_property
    def _has_head(self) -> bool:
        return self._task_name is not None and self._head.serves_as(self._task.head)

    @cached_property
    def _whole(self) -> ModelSource:
        if self._has_head:
            return WholeModel(self._task, self._config.model, self._head.model)
        own, asked = self._own_task(), self._task_name
        other = f"--task {own}" if own not in (None, asked) else "--task for any head that it has"
        raise UserError(
            f"{self._described}, with no trained head{f' for {asked}' if asked else ''}, so its "
            "answers would be random. Train one by naming it in a config's model.pretrained; or "
            f"use predict --features for its vectors, or {other}."
        )

    @cached_property
    def _backbone(self) -> ModelSource:
        try:
            return Backbone(Features, self._config.model, self._head.model)
        except UserError:  # Its family has no classifier.
            raise UserError(f"{self.name} has no one vector for a row, so no features.") from None

    @cached_property
    def _needs(self) -> ModelNeeds:
        needs = (self._whole if self._has_head else self._backbone).needs()
        return replace(needs, tokenizer=needs.tokenizer and cache(needs.tokenizer))

    @cached_property
    def _outputs(self) -> TargetEncoder | None:
        if not self._has_head:
            return None
        return self._task.target_as_is(self._config, self._needs, self._head, None)

    @cached_property
    def _for_prompts(self) -> Encoder:
        data = self._config.data.model_copy(update={"inputs": None, "target": None})
        config = self._config.model_copy(update={"data": data})
        source = self._task.open({"prompt": ["Hello"]}, data, "prompt")
        return self._fit_encoder(self._task, config, source, is_scored=False)

    def _fit_encoder(
        self, task: type[Task], config: Config, source: Source, is_scored: bool
    ) -> Encoder:
        """For the columns that training would choose."""
        needs = self._needs
        try:
            targets = task.targets_as_is(config, self._head, source)
        except UserError:
            if is_scored:
                raise
            targets = []
        named = named_inputs(config, source, targets if is_scored else [])
        others = [name for name in source.columns if name in named or name not in targets]
        choice = InputChoice(source, named, others, {})
        inputs = (task.fit_inputs if is_scored else task.fit_unscored)(config, needs, choice)
        scored = Labelled(source, targets) if is_scored and targets else None
        return Encoder(inputs=inputs, target=task.target_as_is(config, needs, self._head, scored))

    def _reading(self, origin: ModelSource, encoder: Encoder) -> Predictor:
        """The last one's weights are kept, and its programs too if it read the same columns."""
        last = self._last if self._last and self._last.model.source is origin else None
        if last is None or repr(last.encoder) != repr(encoder):
            unused = unused_settings(self._config, self._task, encoder)
            for warning in (*encoder.inputs.warnings(), *unused):
                logger.warning("%s", warning)
            task = origin.task.of(self._config, encoder, origin.traits)
            last = last.with_task(task) if last else self._new_predictor(origin, task)
        self._last = last
        return last

    def _new_predictor(self, origin: ModelSource, task: Task) -> Predictor:
        model = Model(origin, task.encoder, self._config.seed, trains=False)
        if model.params.keys() - model.stored.keys():
            raise UserError(
                f"The stored head of {self.name} does not have the {task.encoder.outputs:,} "
                "outputs that its config.json names. Correct id2label there."
            )
        hardware, attends = self._config.hardware, origin.traits.attends
        devices = start_backend(hardware)
        precision = first_precision(hardware, devices)
        # No training has shown that float16 is wide enough for this model.
        is_narrow = precision == "float16" and attends
        compiler = Compiler.for_devices(devices, hardware, precision, attends, wide_range=is_narrow)
        return Predictor(task, model, compiler, self._needs)
