"""What jaxtrain must know about a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from flax import nnx

from jaxtrain.errors import UserError
from jaxtrain.hf.heads import EMBEDDING, NO_HEAD, Head
from jaxtrain.hf.settings import Settings, without
from jaxtrain.hf.weight_map import Row, within

TOKEN_EMBEDDING = "backbone/stem/tokens/embedding"

_OF_THE_OLD_HEAD = {"id2label", "label2id", "num_labels", "_num_labels", "problem_type"}
_OF_THE_OLD_FILES = {"_name_or_path", "torch_dtype", "finetuning_task", "auto_map"}


class Family(ABC):
    """A subclass holds no state. Its methods take `s`, the `settings` of one config.json."""

    name: str
    """How the names of transformers' classes start, such as `Bert`."""
    prefix: str
    """The attribute that holds the backbone in those classes, if one does."""
    modality: Literal["text", "image", "audio"] = "text"
    processor: str
    """The tokenizer or image processor class, where a model's own files name none."""
    attends: bool = True
    causal: bool = False
    """Whether a token sees only those before it."""
    defaults: dict[str, Any]
    """What transformers assumes for the settings that a config.json leaves out.

    Its config classes would tell us, but importing them takes seconds.
    """
    dropouts: list[str]
    """The settings that are dropout rates, other than `attention_dropouts`."""
    attention_dropouts: list[str] = []
    """The settings for dropout on attention's probabilities."""
    overrides_tokenizer: bool = False
    """Whether transformers may ignore a class that a model's files name."""
    placeholder: str | None = None
    """A token that may follow the last one with an embedding, and never stands in a text."""
    text_config: str | None = None
    """The key of config.json that holds the settings, if the model is part of a larger one."""
    built_in_code: str | None = None
    """A module that `auto_map` may name, since transformers now runs its own copy of it."""
    aliases: dict[str, str] = {}
    """Second names for settings. In transformers they win over the family's own."""
    fixed: dict[str, Any] = {}
    """Settings that change the mathematics, each with the one value that is implemented."""
    ignored: list[str] = []
    """Patterns of stored tensors that no head of ours needs."""
    carried: list[str] = []
    """Patterns of stored tensors that we do not need but transformers does."""
    renamed: dict[str, str] = {}
    """Replacements, in order, that turn a name in a file into the name of transformers' module."""
    split: dict[str, tuple[str, ...]] = {}
    """Layers that are one tensor in a file, with the modules that transformers makes of each."""

    @abstractmethod
    def spec(self, s: Settings) -> object:
        """The numbers that describe the backbone."""

    @abstractmethod
    def backbone(self, s: Settings, rngs: nnx.Rngs) -> nnx.Module: ...

    @abstractmethod
    def backbone_rows(self, s: Settings) -> list[Row]: ...

    @abstractmethod
    def heads(self, s: Settings) -> dict[str, Head]:
        """By the name that a task asks for."""

    def check(self, s: Settings) -> object:
        """Raises for a setting that is not implemented, other than the `fixed` ones."""
        return self.spec(s)

    def max_positions(self, s: Settings) -> int | None:
        """The most tokens that a text may have, if there is a limit."""
        return None

    def max_samples(self, s: Settings) -> int:
        """The length of the waveforms that it takes."""
        return 0

    def token_types(self, s: Settings) -> int:
        """How many kinds of token have an embedding, such as the two halves of a pair."""
        return 0

    def patch_grid(self, s: Settings) -> tuple[int, int] | None:
        """The rows and columns of patches, if transformers reads only pictures of `image_size`."""
        return None

    def settings(self, config: Settings) -> Settings:
        """Those of a config.json, with the defaults."""
        if self.text_config:
            outer = {key: config[key] for key in config.keys() & {"tie_word_embeddings"}}
            config = {**(config.get(self.text_config) or {}), **outer}
        renamed = {self.aliases[key]: value for key, value in config.items() if key in self.aliases}
        return {**self.defaults, **config, **renamed}

    def labels(self, config: Settings) -> list[str] | None:
        """The labels of the stored head, in the order of its outputs, if it has any."""
        names = config.get("id2label")
        architectures = config.get("architectures") or ["Classification"]
        if not names or not architectures[0].endswith("Classification"):
            return None
        return [str(names[index]) for index in sorted(names, key=int)]

    def image_processor(self, config: Settings) -> dict[str, Any] | None:
        """How pictures are prepared, if config.json says that and no other file does."""
        return None

    def with_resolution(self, config: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        """The config.json for pictures of this height and width."""
        if not self.patch_grid(self.settings(config)):
            return config
        return config | {"image_size": size[0] if size[0] == size[1] else list(size)}

    def with_head(
        self, config: Settings, head: str, labels: Sequence[object] | None, problem_type: str | None
    ) -> dict[str, Any]:
        """The config.json, changed to describe a new head.

        `labels` names each output: the classes, or a regression's target columns. `problem_type`
        is transformers' name for the loss, by which its pipeline turns logits into scores.
        """
        new = without(config, _OF_THE_OLD_HEAD | _OF_THE_OLD_FILES)
        new["architectures"] = [self.name + self.head(self.settings(config), head).suffix]
        if labels is not None:
            new["id2label"] = {str(index): str(label) for index, label in enumerate(labels)}
            new["label2id"] = {str(label): index for index, label in enumerate(labels)}
        if problem_type is not None:
            new["problem_type"] = problem_type
        return new

    def head(self, s: Settings, name: str) -> Head:
        heads = self.heads(s)
        if heads.keys() & {"masked_lm", "causal_lm"} and not self.text_config:
            # As in Gemma3TextModel, what precedes "For" in a head's class is in the backbone's.
            part = heads.get("classification", NO_HEAD).suffix.rpartition("For")[0]
            heads = heads | {EMBEDDING: NO_HEAD._replace(suffix=part + NO_HEAD.suffix)}
        if name not in heads:
            raise UserError(
                f"A {self.name} model has no {name} head. Choose another model.pretrained, "
                f"or a task that uses one of its heads: {', '.join(heads)}."
            )
        return heads[name]

    def pooling_settings(self, s: Settings, head: str, pooling: str | None) -> Settings:
        """What a config.json must say for transformers to pool as `model.pooling` asks."""
        if pooling is None or head == EMBEDDING:  # That task records it in files of its own.
            return {}
        if head != "classification" or self.modality != "text":
            raise UserError(
                "model.pooling is for a task with one output for each text. Remove the setting."
            )
        own: dict[str, Settings] = {"last" if self.causal else "first": {}}
        choices = self.head(s, head).poolings or own
        if pooling not in choices:
            raise UserError(
                f"model.pooling: transformers could not load a {self.name} classifier that pools "
                f"by {pooling}. Use {' or '.join(choices)}, or remove the setting."
            )
        return choices[pooling]

    def rows(self, s: Settings, head: str) -> list[Row]:
        """The weight map of the backbone and one head."""
        top = self.head(s, head)
        backbone = within("backbone", self.prefix, self.backbone_rows(s))
        return [
            row._replace(copies=top.tied) if row.ours == (TOKEN_EMBEDDING,) else row
            for row in backbone + top.rows
        ]

    def all_rows(self, s: Settings) -> list[Row]:
        """The weight maps of all its heads, each row once."""
        return list(dict.fromkeys(row for head in self.heads(s) for row in self.rows(s, head)))

    def saved_name(self, name: str, head: str) -> str:
        """With no head, transformers' class is the backbone itself."""
        return name.removeprefix(f"{self.prefix}.") if head == EMBEDDING else name

    def module_name(self, name: str) -> str:
        for old, new in self.renamed.items():
            name = name.replace(old, new)
        return name

    def by_module(self, rows: list[Row]) -> list[Row]:
        """With a row for each part of a `split` layer, since peft adapts those one by one."""

        def parts(row: Row) -> list[Row]:
            for whole, names in self.split.items():
                if f".{whole}." in row.theirs:
                    pairs = zip(row.ours, names, strict=True)
                    return [Row((o,), row.theirs.replace(whole, n), row.codec) for o, n in pairs]
            return [row]

        return [part for row in rows for part in parts(row)]

    def spellings(self, name: str) -> list[str]:
        """The names under which files of any age store a tensor."""
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        names = [name, old, self.module_name(name)]
        bare = [n.removeprefix(f"{self.prefix}.") for n in names]
        return list(dict.fromkeys([*names, *bare, f"{self.prefix}.{bare[0]}"]))
