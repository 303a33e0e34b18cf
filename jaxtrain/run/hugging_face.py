"""Hugging Face models, saved as a transformers folder or, with LoRA, as a peft adapter."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from flax import nnx

from jaxtrain.checkpoints.atomic import replacing_folder
from jaxtrain.config.model import ModelConfig
from jaxtrain.data.encoders.base import ModelNeeds
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.hf.adapter import Adapter, save_adapter
from jaxtrain.hf.files import CONFIG
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.saving import copy_base, fetch_base, save_model
from jaxtrain.hf.tensors import Reader
from jaxtrain.models.heads import OUTPUT_LAYER
from jaxtrain.models.lora import add_lora
from jaxtrain.run.blueprint import Blueprint, hash_files
from jaxtrain.training.pure_model import Shapes

_KERNEL, _BIAS = f"{OUTPUT_LAYER}/kernel", f"{OUTPUT_LAYER}/bias"


class HuggingFaceBlueprint(Blueprint):
    """A regression trains on standardised targets, but its files give the user's own units.

    So the scaling is folded into the last layer on the way out, and out of it on the way in.
    """

    def __init__(
        self, task: str, settings: ModelConfig, base: Pretrained, adapter: Adapter | None = None
    ) -> None:
        """`adapter` is a saved one, to lay over the base."""
        self.task, self.settings, self.base, self._adapter = task, settings, base, adapter
        self._head_task = "classification" if task == "custom" else task
        self.revision = base.revision
        self.reads_at = None if base.reads_images else "last" if base.is_decoder else "first"
        self.is_transformer = base.config["model_type"] != "resnet"
        has_bias = base.head_has_bias(self._head_task)  # Also refuses a task the family lacks.
        self.centres_targets = has_bias

    def needs(self) -> ModelNeeds:
        base = self.base
        if base.reads_images:
            return ModelNeeds("images", image_processor=base.image_processor, labels=base.labels)
        return ModelNeeds(
            "tokenizer",
            tokenizer=lambda: self.base.tokenizer(),
            tokenizer_id=base.revision or hash_files(base.files.tokenizer_files()),
            max_positions=base.max_positions,
            token_types=base.uses_token_types,
            labels=base.labels,
        )

    def build(self, encoder: Encoder, rngs: nnx.Rngs) -> nnx.Module:
        model = self.base.build(self._head_task, encoder.outputs, self.settings.dropout, rngs)
        if lora := self.settings.lora:
            targets = self.base.lora_targets(lora.targets)
            add_lora(model, lora.rank, lora.alpha, lora.dropout, targets, rngs)
        return model

    def stored_weights(self, encoder: Encoder, shapes: Shapes) -> dict[str, Reader]:
        adapted = self._adapter.weights(self.base) if self._adapter else {}
        wanted = {path: like.shape for path, like in shapes.items() if path not in adapted}
        same_labels = self.base.labels == [str(name) for name in _output_names(encoder) or ()]
        stored = self.base.weights(self._head_task, wanted, keep_head=same_labels) | adapted
        if self.task == "regression" and _KERNEL in stored:
            kernel, bias, std = stored[_KERNEL], stored.get(_BIAS), encoder.target_std
            stored[_KERNEL] = lambda: kernel() / std
            if bias:
                stored[_BIAS] = lambda: (bias() - encoder.target_mean) / std
        return stored

    def save(self, folder: Path, weights: Mapping[str, np.ndarray], encoder: Encoder) -> None:
        weights = dict(weights)
        if self.task == "regression":
            for path, shift in ((_KERNEL, 0), (_BIAS, encoder.target_mean)):
                if path in weights:
                    weights[path] = (weights[path] * encoder.target_std + shift).astype(np.float32)
        head = self._head_task, _output_names(encoder), encoder.multi_label
        if lora := self.settings.lora:
            save_adapter(self.base, folder, weights, *head, alpha=lora.alpha, dropout=lora.dropout)
        else:
            save_model(self.base, folder, weights, *head)

    def base_identity(self) -> str:
        files = self.base.files
        if self.base.is_local:
            return hash_files([files.folder / CONFIG, *files.weight_files()])
        return self.base.name

    def keep_base(self, folder: Path) -> None:
        if self.base.is_local:
            with replacing_folder(folder) as copy:
                copy.rmdir()
                copy_base(self.base, copy)
            self.base = Pretrained.open(folder)
        else:
            fetch_base(self.base)

    def end_ids(self) -> list[int]:
        return self.base.end_ids


def _output_names(encoder: Encoder) -> list | None:
    names = encoder.labels or encoder.target_names
    if encoder.target is None or len(names) == encoder.outputs:
        return names or None
    return [f"{names[0]}_{index}" for index in range(encoder.outputs)]
