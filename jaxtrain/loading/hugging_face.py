"""Hugging Face models, saved as a transformers folder or, with LoRA, as a peft adapter."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxtrain.checkpoints.ownership import replacing_sealed, sealed_weights
from jaxtrain.config.model import ModelConfig
from jaxtrain.data.encoders.embedding import EmbeddingInput
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.order import seeded
from jaxtrain.hf import saving
from jaxtrain.hf.adapter import MODEL_CONFIG, Adapter, save_adapter
from jaxtrain.hf.files import CONFIG
from jaxtrain.hf.heads import EMBEDDING, OUTPUT_BIAS, OUTPUT_KERNEL
from jaxtrain.hf.merge import needs_dither, with_frozen_as_held
from jaxtrain.hf.peft_adapter import KEPT_WEIGHTS, PeftAdapter
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.sentence_files import (
    copy_sentence_files,
    sentence_holder,
    sentence_settings,
    write_sentence_files,
)
from jaxtrain.hf.tensors import Reader, Tensor
from jaxtrain.loading.source import ModelSource, hash_files, sample_weights
from jaxtrain.models.layers import WEIGHT_STD
from jaxtrain.models.lora import adapter_std, add_lora
from jaxtrain.models.pure_model import Shapes
from jaxtrain.tasks.task import ModelTraits, Task

logger = logging.getLogger(__name__)


class HuggingFaceModel(ModelSource):
    """A regression trains on standardised targets, but its files give the user's own units.

    So the scaling is folded into the last layer on the way out, and out of it on the way in.
    """

    keeps_head = False
    """Whether the stored output layer is loaded even if its labels are not the data's."""

    def __init__(
        self,
        task: type[Task],
        settings: ModelConfig,
        base: Pretrained,
        adapter: Adapter | None = None,
        tuned_with: Encoder | None = None,
        earlier_task: str | None = None,
    ) -> None:
        """`adapter` is a saved one, to lay over the base. The last two are as in `ModelNeeds`."""
        self._tuned_with, self._earlier_task = tuned_with, earlier_task
        self.task, self.settings, self.base, self._adapter = task, settings, base, adapter
        self.revision, self.fresh_weight, family = base.revision, _fresh_weight, base.family
        self.dithers = needs_dither(base, settings.quantize)
        self._pooling = family.pooling_settings(base.settings, task.head, settings.pooling)
        head = family.head({**base.settings, **self._pooling}, task.head)  # Or it refuses.
        self.traits = ModelTraits(
            reads_at=None if family.modality != "text" else "last" if family.causal else "first",
            attends=family.attends,
            head_has_bias=head.row(OUTPUT_BIAS) is not None,
            pools_all=head.averages,
        )

    def needs(self) -> ModelNeeds:
        earlier, task = self._tuned_with, self._earlier_task
        return replace(self._needs_of_base(), tuned_with=earlier, earlier_task=task)

    def _needs_of_base(self) -> ModelNeeds:
        base, tokenizer = self.base, self.base.tokenizer_source
        if base.family.modality == "image":
            return ModelNeeds("images", image_processor=base.image_processor, labels=base.labels)
        if is_audio := base.family.modality == "audio":
            base.feature_extractor()  # Refuses one that is not implemented, before any work.
        return ModelNeeds(
            "audio" if is_audio else "tokenizer",
            tokenizer=lambda: self.base.tokenizer(),
            tokenizer_id=tokenizer.commit or hash_files(tokenizer.tokenizer_files()),
            max_positions=base.max_positions,
            token_types=base.family.token_types(base.settings) > 1,
            generation=base.generation if self.task.has_encoder else None,
            max_samples=base.family.max_samples(base.settings),
            labels=base.labels,
            sentences=sentence_settings(base, self.settings.pooling).model_dump()
            if self.task.head == EMBEDDING
            else None,
        )

    def build(self, encoder: Encoder, rngs: nnx.Rngs) -> nnx.Module:
        settings = self.settings
        model = self._base_for(encoder).build(
            self.task.head, encoder.outputs, settings.dropout, rngs, settings.attention_dropout
        )
        if lora := settings.lora:
            targets = self.base.lora_targets(lora.targets)
            add_lora(model, lora.rank, lora.alpha, lora.dropout, targets, rngs)
        return model

    def stored_weights(self, encoder: Encoder, shapes: Shapes) -> dict[str, Reader]:
        base, matched = self._base_for(encoder), getattr(encoder.target, "matched", None)
        adapted = self._adapter.tensors(base) if self._adapter else {}
        wanted = {path: like.shape for path, like in shapes.items() if path not in adapted}
        names = [str(name) for name in _output_names(encoder) or ()]
        keep_head = self.keeps_head or (base.labels or []) in (names, matched)
        stored = base.weights(self.task.head, wanted, keep_head)
        stored |= {path: tensor.read for path, tensor in adapted.items()}
        if base.is_grown and not self._adapter:
            frozen = self.settings.lora or self.settings.freeze == "backbone"
            logger.log(
                logging.WARNING if frozen else logging.INFO,
                "The tokenizer has %d more tokens than the embedding, which grows to match.%s",
                encoder.vocabulary_size - self.base.settings["vocab_size"],
                " It is frozen, so the model cannot learn to tell those apart." if frozen else "",
            )
        if isinstance(encoder.target, ScaledTarget) and OUTPUT_KERNEL in stored:
            kernel, bias, std = stored[OUTPUT_KERNEL], stored.get(OUTPUT_BIAS), encoder.target_std
            stored[OUTPUT_KERNEL] = lambda: kernel() / std
            if bias:
                stored[OUTPUT_BIAS] = lambda: (bias() - encoder.target_mean) / std
        return stored

    def save(self, folder: Path, weights: Mapping[str, Tensor], encoder: Encoder) -> None:
        weights = dict(weights)
        if isinstance(encoder.target, ScaledTarget):
            for path, shift in ((OUTPUT_KERNEL, 0), (OUTPUT_BIAS, encoder.target_mean)):
                if path in weights:
                    scaled = weights[path].read() * encoder.target_std + shift
                    weights[path] = Tensor.of(scaled.astype(np.float32))
        head = self.task.head, _output_names(encoder), self.task.problem_type(encoder)
        base = self._base_for(encoder)
        if lora := self.settings.lora:
            save_adapter(
                base,
                folder,
                weights,
                *head,
                alpha=lora.alpha,
                dropout=lora.dropout,
                base_weights=sealed_weights(base.files.folder, without=KEPT_WEIGHTS),
            )
        else:
            base, weights = with_frozen_as_held(base, head[0], weights, self.settings.quantize)
            saving.save_model(base, folder, weights, *head)
        if isinstance(encoder.inputs, EmbeddingInput):
            write_sentence_files(folder, encoder.inputs.settings)

    def _base_for(self, encoder: Encoder) -> Pretrained:
        """Tokens may have been added to the tokenizer alone. Format 1 left them without rows."""
        if self.base.family.modality == "image":
            return self.base.with_resolution(encoder.input_shape)
        base = self.base.with_vocabulary(encoder.vocabulary_size * (encoder.format_version > 1))
        return replace(base, config=base.config_with(**self._pooling)) if self._pooling else base

    def base_identity(self) -> str:
        return _identity(self.base)

    def base_sample(self) -> str:
        return sample_weights(self.base.files.weight_files(), self.base.files.folder / CONFIG)

    def keep_base(self, folder: Path) -> None:
        if self.base.is_local:
            with replacing_sealed(folder) as copy:
                saving.copy_base(self.base, copy)
                self._keep_sentence_files(copy)
            self.base = Pretrained.open(folder)
        else:
            saving.fetch_base(self.base)

    def _keep_sentence_files(self, folder: Path) -> None:
        if self.task.head == EMBEDDING:
            copy_sentence_files(sentence_holder(self.base), folder)

    def end_ids(self) -> list[int]:
        return self.base.end_ids


class WholeModel(HuggingFaceModel):
    """Used as it is, with no run. Its head is the stored one, whatever the outputs are called."""

    keeps_head = True


class Backbone(HuggingFaceModel):
    """Used as it is, with no run. It has no head at all, and so gives only features."""

    def build(self, encoder: Encoder, rngs: nnx.Rngs) -> nnx.Module:
        model = super().build(encoder, rngs)
        delattr(model, "head")
        return model


class AdaptedModel(HuggingFaceModel):
    """Its LoRA starts as an adapter that peft made, so the result is for that adapter's base."""

    def __init__(
        self, task: type[Task], settings: ModelConfig, start: PeftAdapter, **earlier: Any
    ) -> None:
        super().__init__(task, settings, start.base, **earlier)
        self._start, self.revision, self.fresh_weight = start, start.files.commit, self._weight

    def stored_weights(self, encoder: Encoder, shapes: Shapes) -> dict[str, Reader]:
        self._start.check()
        return super().stored_weights(encoder, shapes)

    def base_identity(self) -> str:
        return adapter_identity(self._start)

    def keep_base(self, folder: Path) -> None:
        with replacing_sealed(folder) as copy:
            if self.base.is_local:
                saving.copy_base(self.base, copy)
            else:
                saving.fetch_base(self.base)
                saving.write_preprocessor(self.base, copy)
            self._keep_sentence_files(copy)
            self._start.keep(copy)
        self._start = PeftAdapter.kept_in(folder)
        self.base = self._start.base

    def _weight(self, path: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
        lora = self.settings.lora
        assert lora
        return self._start.laid_over(path, _fresh_weight(path, shape, seed), lora.alpha / lora.rank)


def adapter_identity(adapter: PeftAdapter) -> str:
    """A hash of all that the adapted model is made of."""
    base, settings = adapter.base, {**adapter.config, "base_model_name_or_path": None}
    described = adapter.files.fetch([MODEL_CONFIG, CONFIG]) + adapter.files.tokenizer_files()
    parts = _identity(base), base.revision, settings, hash_files([adapter.weight_file, *described])
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _identity(model: Pretrained) -> str:
    files = model.files
    if model.is_local:
        return hash_files([files.folder / CONFIG, *files.weight_files()])
    return model.name


def _fresh_weight(path: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """For a head or an adapter, drawn as the module's own code would draw it."""
    name = path.rpartition("/")[2]
    if name in ("bias", "lora_b", "scale"):
        return np.full(shape, name == "scale", np.float32)
    limit = math.sqrt(3) * (adapter_std(shape[0]) if name == "lora_a" else WEIGHT_STD)
    return seeded(seed, path, 0).uniform(-limit, limit, shape)


def _output_names(encoder: Encoder) -> list | None:
    if isinstance(encoder.target, ScaledTarget):
        return encoder.target.output_names
    names = encoder.labels or ([] if encoder.written else encoder.target_names)
    if not names or len(names) == encoder.outputs:
        return names or None
    return [f"{names[0]}_{index}" for index in range(encoder.outputs)]
