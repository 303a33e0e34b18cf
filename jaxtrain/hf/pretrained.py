"""A Hugging Face model: what it reads, its network and its weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from flax import nnx

from jaxtrain.errors import JaxtrainError, UserError, did_you_mean
from jaxtrain.hf.checkpoint import Checkpoint, some
from jaxtrain.hf.families import FAMILIES
from jaxtrain.hf.family import Family, Settings, not_implemented
from jaxtrain.hf.files import (
    CONFIG,
    GENERATION_CONFIG,
    IMAGE_PROCESSOR,
    TOKENIZER,
    VOCABULARIES,
    ModelFiles,
    read_json,
)
from jaxtrain.hf.tensors import Reader, open_tensors
from jaxtrain.hf.tokenizer import load_tokenizer
from jaxtrain.models.heads import OUTPUT_LAYER
from jaxtrain.models.parts import Network

logger = logging.getLogger(__name__)

DEFAULT_MAX_LENGTH = 1024
_FIXED_IN_EVERY_FAMILY = {
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
}


@dataclass(frozen=True)
class Pretrained:
    files: ModelFiles
    family: Family
    config: dict[str, Any]
    """The config.json, as it is written."""

    @classmethod
    def open(cls, name: str | Path, revision: str | None = None) -> "Pretrained":
        """Pins a hub model to a commit, and reads its config. A folder has no revisions."""
        located = ModelFiles.locate(name, revision)
        config = read_json(located.folder / CONFIG)
        model = cls(located, _family(located.name, config), config)
        for key, value in {**_FIXED_IN_EVERY_FAMILY, **model.family.fixed}.items():
            if config.get(key) not in (None, value):
                raise not_implemented(key, config[key], repr(value))
        try:
            model.family.check(model.settings)
        except (KeyError, TypeError, ZeroDivisionError) as error:
            raise UserError(
                f"model.pretrained: a setting in the {CONFIG} of {located.name} is missing or "
                f"wrong ({error!r}). Correct it, or download the model again."
            ) from error
        return model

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
        aliases = self.family.aliases
        renamed = {aliases[key]: value for key, value in self.config.items() if key in aliases}
        return {**self.family.defaults, **self.config, **renamed}

    @property
    def reads_images(self) -> bool:
        return self.family.max_positions is None

    @property
    def is_decoder(self) -> bool:
        return "causal_lm" in self.family.heads(self.settings)

    @property
    def max_positions(self) -> int | None:
        return self.family.max_positions(self.settings) if self.family.max_positions else None

    @property
    def uses_token_types(self) -> bool:
        return self.settings.get("type_vocab_size", 0) > 1

    @property
    def labels(self) -> list[str] | None:
        """The labels of the stored head, in the order of its outputs, if it has any."""
        names = self.config.get("id2label")
        architectures = self.config.get("architectures") or ["Classification"]
        if not names or not architectures[0].endswith("Classification"):
            return None
        return [str(names[index]) for index in sorted(names, key=int)]

    @cached_property
    def image_processor(self) -> dict[str, Any]:
        """The preprocessor_config.json, which always names its `image_processor_type`."""
        stored = self.files.optional_json(IMAGE_PROCESSOR)
        if not stored:
            raise UserError(
                f"model.pretrained: {self.name} has no {IMAGE_PROCESSOR}. "
                "Save the model's image processor beside it with save_pretrained."
            )
        older = stored.get("feature_extractor_type") or self.family.preprocessor
        return {
            "image_processor_type": older.replace("FeatureExtractor", "ImageProcessor")
        } | stored

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens at which generation stops."""
        ids = self.files.optional_json(GENERATION_CONFIG).get("eos_token_id")
        ids = self.config.get("eos_token_id") if ids is None else ids
        return [ids] if isinstance(ids, int) else list(ids or [])

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Downloads the weights, but reads only their names and shapes."""
        shards = [open_tensors(file) for file in self.files.weight_files()]
        tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
        return Checkpoint(self.name, self.family, self.settings, tensors)

    def tokenizer(self) -> Any:
        """transformers' tokenizer."""
        # Given no vocabulary, transformers makes a tokenizer that maps every word to "unknown".
        if all(file.name not in VOCABULARIES for file in self.files.tokenizer_files()):
            raise UserError(
                f"model.pretrained: {self.name} has no {TOKENIZER}. "
                "Save the model's tokenizer beside it with save_pretrained."
            )
        return load_tokenizer(self.files)

    def max_length(self, wanted: int | None) -> int:
        """`data.max_length` if the model can read that many tokens, or else its default."""
        limit = self.max_positions or DEFAULT_MAX_LENGTH
        if wanted is not None and wanted > limit:
            raise UserError(
                f"data.max_length is {wanted}, but {self.name} reads at most {limit} tokens. "
                f"Set it to {limit} or less."
            )
        return wanted or min(limit, DEFAULT_MAX_LENGTH)

    def head_has_bias(self, task: str) -> bool:
        """Whether the layer at `OUTPUT_LAYER` has one. A decoder's, for whole texts, has none."""
        rows = self.family.head(self.settings, task).rows
        return any(row.ours == (f"{OUTPUT_LAYER}/bias",) for row in rows)

    def lora_targets(self, names: Sequence[str] | None) -> list[str] | None:
        """Our names for layers that are named our way or transformers' way, such as `q_proj`."""
        if not names or list(names) == ["all-linear"]:
            return None
        ours: dict[str, set[str]] = {}
        theirs: dict[str, set[str]] = {}
        for row in self.family.backbone_rows(self.settings):
            if row.ours[0].startswith("blocks/layers/0/") and row.ours[0].endswith("/kernel"):
                layers = {path.split("/")[-2] for path in row.ours}
                ours |= {layer: {layer} for layer in layers}
                for name in (row.theirs, self.family.module_name(row.theirs)):
                    parts = name.partition(".0.")[2].split(".")[:-1]
                    for start in range(len(parts)):  # peft matches any ending of a name.
                        theirs.setdefault(".".join(parts[start:]), set()).update(layers)
        known = theirs | ours
        for name in names:
            if name not in known:
                advice = did_you_mean(name, sorted(n for n in known if "." not in n))
                raise UserError(f"model.lora.targets: no layer is named {name!r}. {advice}")
        return sorted({layer for name in names for layer in known[name]})

    def build(
        self, task: str, outputs: int | None, dropout: float | None, rngs: nnx.Rngs
    ) -> Network:
        """The network, with fresh weights. A language model ignores `outputs`."""
        settings = dict(self.settings)
        if dropout is not None:
            settings |= {key: dropout for key in self.family.defaults if "drop" in key}
        head = self.family.head(settings, task)
        return head.attach(self.family.backbone(settings, rngs), outputs, rngs)

    def weights(
        self, task: str, shapes: Mapping[str, Sequence[int]], keep_head: bool = True
    ) -> dict[str, Reader]:
        """A reader, in our layout and at the stored precision, for each stored path of `shapes`.

        Adapters and parts of a new head are left out, to keep their fresh weights. `keep_head`
        says that the stored classifier's labels are the run's. A pooler is kept either way.
        """
        stored = self.checkpoint.load(task)
        if not (keep_head and self._classifier_fits(task, shapes)):
            stored = {p: t for p, t in stored.items() if not p.startswith(f"{OUTPUT_LAYER}/")}
        for path, tensor in stored.items():
            if path in shapes and tensor.shape != tuple(shapes[path]):
                raise self.checkpoint.mismatch(
                    f"give {path} the shape {tensor.shape}, not {tuple(shapes[path])}"
                )
        fresh = {path for path in shapes.keys() - stored.keys() if "/lora_" not in path}
        if unmapped := {path for path in fresh if not path.startswith("head/")}:
            raise JaxtrainError(f"The weight map has no row for {some(unmapped)}.")
        if fresh:
            had = f"a head for {len(self.labels)} other labels" if self.labels else "no such head"
            logger.info("%s has %s: keeping its backbone and starting a new head.", self.name, had)
        return {path: tensor.read for path, tensor in stored.items() if path in shapes}

    def architecture(self, task: str) -> str:
        """The name of transformers' class for a task."""
        return self.family.name + self.family.head(self.settings, task).suffix

    def _classifier_fits(self, task: str, shapes: Mapping[str, Sequence[int]]) -> bool:
        # A classifier of tokens and one of texts may share their names and their shapes.
        suffix = self.family.head(self.settings, task).suffix
        same_task = (self.config.get("architectures") or [suffix])[0].endswith(suffix)
        path = f"{OUTPUT_LAYER}/kernel"
        kernel = self.checkpoint.load(task).get(path)
        return same_task and kernel is not None and kernel.shape == tuple(shapes.get(path, ()))


def _family(name: str, config: Settings) -> Family:
    supported = ", ".join(FAMILIES)
    if any(key.startswith("AutoModel") for key in config.get("auto_map") or {}):
        raise UserError(
            f"model.pretrained: {name} needs remote code, which jaxtrain never runs. If it is "
            f"really one of {supported}, convert it: load it with that class of transformers, call "
            "save_pretrained, and remove auto_map from the new config.json."
        )
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(
            f"model.pretrained: {name} has model_type {kind!r}. Choose one of: {supported}."
        )
    return FAMILIES[kind]
