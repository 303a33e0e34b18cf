"""What jaxtrain must know about a family of models, and the pieces that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flax import nnx

from jaxtrain.errors import UserError
from jaxtrain.hf.weight_map import Row, layer_norm, linear, tensor, within
from jaxtrain.models.heads import ClassifierHead, LanguageModel, VocabularyHead
from jaxtrain.models.parts import Network

Settings = Mapping[str, Any]
"""A config.json, with the family's defaults filled in."""

TOKEN_EMBEDDING = "backbone/stem/tokens/embedding"

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def not_implemented(key: str, value: Any, supported: str) -> UserError:
    return UserError(
        f"The model's config.json sets {key} to {value!r}, which jaxtrain does not implement "
        f"(it supports {supported}). Choose another model.pretrained."
    )


def activation(settings: Settings, key: str) -> str:
    """Our name for the activation that a setting names."""
    if settings[key] not in _ACTIVATIONS:
        raise not_implemented(key, settings[key], ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[settings[key]]


def first_set(settings: Settings, *keys: str) -> Any:
    return next(settings[key] for key in keys if settings.get(key) is not None)


class Head(NamedTuple):
    suffix: str
    """How the name of transformers' class ends, such as `ForMaskedLM`."""
    attach: Callable[[Any, Any, nnx.Rngs], Network]
    """Takes a backbone, the number of outputs and the random streams."""
    rows: list[Row]
    tied: tuple[str, ...] = ()
    """The name of the output matrix, if it is the token embedding."""


def classifier(
    suffix: str, width: int, name: str, *, dense: str | None = None, **options: Any
) -> Head:
    """A `ClassifierHead` with these options, whose layers transformers calls `name` and `dense`."""

    def attach(backbone: nnx.Module, outputs: int, rngs: nnx.Rngs) -> Network:
        return Network(backbone, ClassifierHead(width, outputs, rngs, **options))

    rows = linear("head/classifier", name, options.get("bias", True))
    return Head(suffix, attach, (linear("head/dense", dense) if dense else []) + rows)


def causal_lm(suffix: str, settings: Settings) -> Head:
    return _language_head(suffix, settings, "lm_head", None, [])


def masked_lm(
    settings: Settings, activation: str, *, dense: str, norm: str, output: str, bias: str
) -> Head:
    # BERT and RoBERTa hold the bias twice. Untied, the output layer's is the one in use.
    names = list(dict.fromkeys([bias, f"{output}.bias"]))
    if not settings["tie_word_embeddings"]:
        names.reverse()
    rows = [
        *linear("head/dense", dense),
        *layer_norm("head/norm", norm),
        Row(("head/bias",), names[0], copies=tuple(names[1:])),
    ]
    return _language_head("ForMaskedLM", settings, output, activation, rows)


def _language_head(
    suffix: str, settings: Settings, output: str, activation: str | None, rows: list[Row]
) -> Head:
    tied = settings["tie_word_embeddings"]

    def attach(backbone: Any, _: int | None, rngs: nnx.Rngs) -> Network:
        head = VocabularyHead(
            backbone.spec, settings["vocab_size"], rngs, tied=tied, activation=activation
        )
        return LanguageModel(backbone, head)

    if tied:
        return Head(suffix, attach, rows, tied=(f"{output}.weight",))
    return Head(suffix, attach, rows + tensor("head/embedding", f"{output}.weight"))


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    """How the names of transformers' classes start, such as `Bert`."""
    prefix: str
    """The attribute that holds the backbone in those classes."""
    preprocessor: str
    """The tokenizer or image processor class, where a model's own files name none."""
    defaults: Settings
    """What transformers assumes for the settings that a config.json leaves out."""
    backbone: Callable[[Settings, nnx.Rngs], nnx.Module]
    backbone_rows: Callable[[Settings], list[Row]]
    heads: Callable[[Settings], dict[str, Head]]
    """By task. Regression uses the head of classification."""
    max_positions: Callable[[Settings], int] | None = None
    """None for a model that reads images."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Second names for settings. In transformers they win over the family's own."""
    fixed: Settings = field(default_factory=dict)
    """Settings that change the mathematics, each with the one value that is implemented."""
    check: Callable[[Settings], object] = lambda settings: None
    """Raises for any other setting that is not implemented."""
    ignored: tuple[str, ...] = ()
    """Patterns of stored tensors that no task of ours needs."""
    carried: tuple[str, ...] = ()
    """Patterns of stored tensors that we do not need but transformers does."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Replacements, in order, that turn a name in a file into the name of transformers' module."""

    def head(self, settings: Settings, task: str) -> Head:
        heads = self.heads(settings)
        kind = "classification" if task in ("regression", "custom") else task
        if kind not in heads:
            raise UserError(
                f"A {self.name} model cannot do task: {task}. Choose another model.pretrained, "
                f"or one of these tasks: {', '.join([*heads, 'regression'])}."
            )
        return heads[kind]

    def rows(self, settings: Settings, task: str) -> list[Row]:
        """The whole weight map for a task."""
        head = self.head(settings, task)
        backbone = within("backbone", self.prefix, self.backbone_rows(settings))
        return [
            row._replace(copies=head.tied) if row.ours == (TOKEN_EMBEDDING,) else row
            for row in backbone + head.rows
        ]

    def module_name(self, name: str) -> str:
        for old, new in self.renamed.items():
            name = name.replace(old, new)
        return name

    def spellings(self, name: str) -> list[str]:
        """The names under which files of any age store a tensor."""
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        names = [name, old, self.module_name(name)]
        return list(dict.fromkeys(names + [n.removeprefix(f"{self.prefix}.") for n in names]))
