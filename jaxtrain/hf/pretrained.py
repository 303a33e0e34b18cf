"""A Hugging Face model: what it reads, its network and its weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from flax import nnx

from jaxtrain.data.dataset import SAMPLE_RATE
from jaxtrain.data.encoders.image_processor import processor_settings, resized
from jaxtrain.errors import JaxtrainError, UserError, did_you_mean
from jaxtrain.hf.families import family_of
from jaxtrain.hf.family import Family
from jaxtrain.hf.files import (
    CONFIG,
    GENERATION_CONFIG,
    IMAGE_PROCESSOR,
    TOKENIZER,
    VOCABULARIES,
    ModelFiles,
    read_json,
)
from jaxtrain.hf.heads import OUTPUT_KERNEL
from jaxtrain.hf.settings import Settings, not_implemented, without
from jaxtrain.hf.state_dict import StateDict, some
from jaxtrain.hf.tensors import Reader, open_tensors
from jaxtrain.hf.tokenizer import load_tokenizer
from jaxtrain.kernels.spectrogram import HOP, WINDOW
from jaxtrain.models.heads import OUTPUT_LAYER
from jaxtrain.models.parts import Network

logger = logging.getLogger(__name__)

_FIXED_IN_EVERY_FAMILY = {"add_cross_attention": False, "pruned_heads": {}}


@dataclass(frozen=True)
class Pretrained:
    files: ModelFiles
    family: Family
    config: dict[str, Any]
    """The config.json, as it is written."""
    is_grown: bool = False
    """Whether `config` has been given a larger vocabulary than the files have."""
    other_tokenizer: ModelFiles | None = None
    resolution: tuple[int, int] | None = None
    """The height and width of its pictures, if they are not those of its files."""

    @classmethod
    def open(cls, name: str | Path, revision: str | None = None) -> "Pretrained":
        """Pins a hub model to a commit, and reads its config. A folder has no revisions."""
        return cls.of(ModelFiles.locate(name, revision))

    @classmethod
    def of(cls, located: ModelFiles) -> "Pretrained":
        if not (located.folder / CONFIG).is_file():
            raise UserError(f"{located.name} is an adapter. Merge it into its base with peft.")
        config = read_json(located.folder / CONFIG)
        if config.get("quantization_config"):
            raise UserError(
                f"model.pretrained: {located.name} is already quantised (quantization_config). "
                "Name the 16-bit model that it was made from, and set model.quantize: int4."
            )
        model = cls(located, family_of(located.name, config), config)
        try:
            given = {**config, **model.settings}
            for key, value in {**_FIXED_IN_EVERY_FAMILY, **model.family.fixed}.items():
                if given.get(key) not in (None, value):
                    raise not_implemented(key, given[key], repr(value))
            model.family.check(model.settings)
        except UserError:  # It is a ValueError, and already says what is wrong.
            raise
        except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(
                f"model.pretrained: a setting in the {CONFIG} of {located.name} is missing or "
                f"wrong ({error!r}). Correct it, or download the model again."
            ) from error
        return model

    def with_vocabulary(self, size: int) -> "Pretrained":
        """With rows for at least this many tokens. New ones are the mean, as in transformers."""
        rows = self.settings.get("vocab_size", size)
        if size <= rows or (size == rows + 1 and self._ends_in_placeholder):
            return self
        return replace(self, config=self.config_with(vocab_size=size), is_grown=True)

    def with_resolution(self, shape: Sequence[int]) -> "Pretrained":
        """For pictures of this height and width."""
        size = shape[0], shape[1]
        is_same = size == processor_settings(self.image_processor)["shape"][:2]
        return self if is_same else replace(self, resolution=size)

    def at_resolution(self, config: dict[str, Any]) -> dict[str, Any]:
        """A config.json of this model, for `resolution`."""
        return self.family.with_resolution(config, self.resolution) if self.resolution else config

    def with_tokenizer_of(self, adapter: ModelFiles) -> "Pretrained":
        """An adapter may have been trained with another chat template, or with added tokens."""
        return replace(self, other_tokenizer=adapter) if _has_vocabulary(adapter) else self

    @property
    def tokenizer_source(self) -> ModelFiles:
        return self.other_tokenizer or self.files

    def config_with(self, **settings: Any) -> dict[str, Any]:
        """The config.json with these settings changed, wherever the family keeps them."""
        if key := self.family.text_config:
            outer = {name: settings[name] for name in settings.keys() & {"tie_word_embeddings"}}
            return self.config | outer | {key: (self.config.get(key) or {}) | settings}
        return self.config | settings

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def revision(self) -> str | None:
        """The hub commit."""
        return self.files.commit

    @property
    def is_local(self) -> bool:
        return self.revision is None

    @property
    def settings(self) -> Settings:
        return self.family.settings(self.at_resolution(self.config))

    @property
    def max_positions(self) -> int | None:
        return self.family.max_positions(self.settings)

    @property
    def labels(self) -> list[str] | None:
        return self.family.labels(self.config)

    @cached_property
    def image_processor(self) -> dict[str, Any]:
        """The preprocessor_config.json, which always names its `image_processor_type`."""
        if self.resolution:
            return resized(replace(self, resolution=None).image_processor, self.resolution)
        if own := self.family.image_processor(self.config):
            return own
        stored = self.files.optional_json(IMAGE_PROCESSOR)
        if not stored:
            self.files.confirm_absent()
            raise UserError(
                f"model.pretrained: {self.name} has no {IMAGE_PROCESSOR}. "
                "Save the model's image processor beside it with save_pretrained."
            )
        older = stored.get("feature_extractor_type") or self.family.processor
        name = stored.get("image_processor_type") or older.replace(
            "FeatureExtractor", "ImageProcessor"
        )
        return stored | {"image_processor_type": name}

    def feature_extractor(self) -> dict[str, Any]:
        """An audio model's preprocessor_config.json. The model computes it, so no other will do."""
        ours = {
            "feature_extractor_type": "WhisperFeatureExtractor",
            "feature_size": self.settings["num_mel_bins"],
            "chunk_length": self.family.max_samples(self.settings) // SAMPLE_RATE,
            "sampling_rate": SAMPLE_RATE,
            "n_fft": WINDOW,
            "hop_length": HOP,
            "dither": 0.0,
            "padding_side": "right",
            "padding_value": 0.0,
        }
        # transformers 5 saves a whole processor's parts in one file.
        nested = self.files.optional_json("processor_config.json").get("feature_extractor")
        stored = nested or self.files.optional_json(IMAGE_PROCESSOR)
        for key in (key for key in ours if stored.get(key) not in (None, ours[key])):
            raise UserError(
                f"model.pretrained: the feature extractor of {self.name} has {key}: {stored[key]}, "
                f"and jaxtrain runs this model only with {ours[key]}. Choose another model, or a "
                "local copy with that setting."
            )
        # Older files hold the filters, which transformers computes again.
        return without(stored, ["mel_filters"]) | ours

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens at which generation stops."""
        ids = self.files.optional_json(GENERATION_CONFIG).get("eos_token_id")
        ids = self.config.get("eos_token_id") if ids is None else ids
        return [ids] if isinstance(ids, int) else list(ids or [])

    @cached_property
    def generation(self) -> dict[str, Any]:
        """The special tokens and limits of generation. Older models have them in config.json."""
        given = {**self.settings} | self.files.optional_json(GENERATION_CONFIG)
        wanted = "_id", "_tokens", "max_target_positions", "language", "task"
        return {key: given[key] for key in given if key.endswith(wanted)}

    @cached_property
    def state_dict(self) -> StateDict:
        """Downloads the weights, but reads only their names and shapes."""
        shards = [open_tensors(file) for file in self.files.weight_files()]
        tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
        stored = StateDict(self.name, self.family, self.settings, tensors)
        if self.resolution:
            old = self.family.patch_grid(self.family.settings(self.config))
            if old and (new := self.family.patch_grid(self.settings)):
                return stored.with_patch_grid(old, new)
        return stored.with_resized_embeddings() if self.is_grown else stored

    def tokenizer(self) -> Any:
        """transformers' tokenizer."""
        # Given no vocabulary, transformers makes a tokenizer that maps every word to "unknown".
        if not _has_vocabulary(self.tokenizer_source):
            self.tokenizer_source.confirm_absent()
            raise UserError(
                f"model.pretrained: {self.name} has no {TOKENIZER}. "
                "Save the model's tokenizer beside it with save_pretrained."
            )
        return load_tokenizer(self.tokenizer_source, self.family)

    def lora_targets(self, names: Sequence[str] | None) -> list[str] | None:
        """Our names for layers that are named our way or transformers' way, such as `q_proj`."""
        if not names or list(names) == ["all-linear"]:
            return None
        kernels: dict[str, set[str]] = {}  # Our paths in the first block, by transformers' names.
        for row in self.family.by_module(self.family.all_rows(self.settings)):
            if "/blocks/layers/0/" in row.ours[0] and row.ours[0].endswith("/kernel"):
                for name in (row.theirs, self.family.module_name(row.theirs)):
                    parts = name.partition(".0.")[2].split(".")[:-1]
                    for start in range(len(parts)):  # peft matches any ending of a name.
                        kernels.setdefault(".".join(parts[start:]), set()).update(row.ours)
        layer_of = {path: path.split("/")[-2] for paths in kernels.values() for path in paths}
        theirs = {name: {layer_of[path] for path in paths} for name, paths in kernels.items()}
        ours = {layer: {layer} for layer in layer_of.values()}
        named = {path for name in names for path in kernels.get(name, ())}
        for name in theirs.keys() & names - ours.keys():
            if any(layer_of[path] in theirs[name] for path in layer_of.keys() - named):
                raise UserError(
                    f"model.lora.targets: {name!r} is only some of the layers of its kind, and "
                    f"jaxtrain adapts all or none. Write {name.rpartition('.')[2]!r}."
                )
        known = theirs | ours
        for name in names:
            if name not in known:
                advice = did_you_mean(name, sorted(n for n in known if "." not in n))
                raise UserError(f"model.lora.targets: no layer is named {name!r}. {advice}")
        return sorted({layer for name in names for layer in known[name]})

    def build(
        self,
        head: str,
        outputs: int | None,
        dropout: float | None,
        rngs: nnx.Rngs,
        attention_dropout: float | None = None,
    ) -> Network:
        """The network, with fresh weights. Only a classifier reads `outputs`."""
        family, settings = self.family, dict(self.settings)
        if dropout is not None:
            settings |= dict.fromkeys(family.dropouts + family.attention_dropouts, dropout)
        if attention_dropout is not None:
            if not family.attends:
                raise UserError(
                    f"model.attention_dropout: {self.name} has no attention. Remove the setting."
                )
            settings |= dict.fromkeys(family.attention_dropouts, attention_dropout)
        return family.head(settings, head).attach(family.backbone(settings, rngs), outputs, rngs)

    def weights(
        self, head: str, shapes: Mapping[str, Sequence[int]], keep_head: bool = True
    ) -> dict[str, Reader]:
        """A reader, in our layout and at the stored precision, for each stored path of `shapes`.

        Adapters and parts of a new head are left out, to keep their fresh weights. `keep_head`
        says that the stored output layer means what the run's does: for a classifier, that its
        labels are the run's. A pooler is kept either way.
        """
        stored = self.state_dict.load(head)
        # A classifier of tokens and one of texts may share their names and their shapes.
        suffix, kernel = self.family.head(self.settings, head).suffix, stored.get(OUTPUT_KERNEL)
        fits = kernel is not None and kernel.shape == tuple(shapes.get(OUTPUT_KERNEL, ()))
        classes = self.config.get("architectures") or [suffix]
        if not (keep_head and fits and classes[0].endswith(suffix)):
            stored = {p: t for p, t in stored.items() if not p.startswith(f"{OUTPUT_LAYER}/")}
        for path, tensor in stored.items():
            if path in shapes and tensor.shape != tuple(shapes[path]):
                raise self.state_dict.mismatch(
                    f"give {path} the shape {tensor.shape}, not {tuple(shapes[path])}"
                )
        fresh = {path for path in shapes.keys() - stored.keys() if "/lora_" not in path}
        if unmapped := {path for path in fresh if not path.startswith("head/")}:
            raise JaxtrainError(f"The weight map has no row for {some(unmapped)}.")
        if fresh:
            had = f"a head for {len(self.labels)} other labels" if self.labels else "no such head"
            logger.info("%s has %s: keeping its backbone and starting a new head.", self.name, had)
        return {path: tensor.read for path, tensor in stored.items() if path in shapes}

    @cached_property
    def _ends_in_placeholder(self) -> bool:
        if self.family.placeholder is None:
            return False
        added = self.tokenizer_source.optional_json(TOKENIZER).get("added_tokens") or []
        wanted = self.settings["vocab_size"], self.family.placeholder
        return any((token["id"], token["content"]) == wanted for token in added)


def _has_vocabulary(files: ModelFiles) -> bool:
    return any(file.name in VOCABULARIES for file in files.tokenizer_files())
