"""The heads that transformers puts on a backbone. Each family lists those that it has."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flax import nnx

from jaxtrain.hf.settings import Settings
from jaxtrain.hf.weight_map import Row, layer_norm, linear, tensor
from jaxtrain.models.heads import OUTPUT_LAYER, ClassifierHead, LanguageModel, VocabularyHead
from jaxtrain.models.parts import Network

EMBEDDING = "embedding"
OUTPUT_KERNEL, OUTPUT_BIAS = f"{OUTPUT_LAYER}/kernel", f"{OUTPUT_LAYER}/bias"


class Head(NamedTuple):
    suffix: str
    """How the name of transformers' class ends, such as `ForMaskedLM`."""
    peft_task: str | None
    """peft's `task_type`, if it has one for this head."""
    attach: Callable[[Any, Any, nnx.Rngs], Network]
    """Takes a backbone, the number of outputs and the random streams."""
    rows: list[Row]
    tied: tuple[str, ...] = ()
    """The name of the output matrix, if it is the token embedding."""
    poolings: Mapping[str, Settings] = {}
    """If config.json can choose how a text is pooled: the settings for each `model.pooling`."""
    averages: bool = False
    """Whether it reads the mean of a text's tokens."""

    def row(self, path: str) -> Row | None:
        return next((row for row in self.rows if path in row.ours), None)


def _unchanged(features: Any) -> Any:
    return features


def _bare(backbone: Any, outputs: int | None, rngs: nnx.Rngs) -> Network:
    return Network(backbone, _unchanged)  # type: ignore[arg-type]


NO_HEAD = Head("Model", "FEATURE_EXTRACTION", _bare, [])
"""For `EMBEDDING`. Any family with a language model's head has it, and saves its backbone alone."""


def text_classifier(width: int, name: str, averages: bool = False, **options: Any) -> Head:
    head = _classifier("ForSequenceClassification", "SEQ_CLS", width, name, **options)

    def attach(backbone: Any, outputs: int, rngs: nnx.Rngs) -> Network:
        backbone.averages = averages  # Set here, so a frozen backbone's features are pooled.
        return head.attach(backbone, outputs, rngs)

    return head._replace(attach=attach, averages=averages)


def token_classifier(width: int, name: str, **options: Any) -> Head:
    return _classifier("ForTokenClassification", "TOKEN_CLS", width, name, **options)


def image_classifier(width: int, name: str, **options: Any) -> Head:
    return _classifier("ForImageClassification", None, width, name, **options)


def question_answering(width: int, name: str = "qa_outputs", **options: Any) -> Head:
    """Two logits at every token: that the answer starts there, and that it ends there."""
    head = _classifier("ForQuestionAnswering", "QUESTION_ANS", width, name, **options)
    return head._replace(attach=lambda backbone, _, rngs: head.attach(backbone, 2, rngs))


def _classifier(
    suffix: str,
    peft_task: str | None,
    width: int,
    name: str,
    *,
    dense: str | None = None,
    norm: str | None = None,
    **options: Any,
) -> Head:
    """A `ClassifierHead` with these options, and transformers' names for its layers."""

    def attach(backbone: nnx.Module, outputs: int, rngs: nnx.Rngs) -> Network:
        return Network(backbone, ClassifierHead(width, outputs, rngs, **options))

    rows = [
        *(linear("head/dense", dense, options.get("dense_bias", True)) if dense else []),
        *(layer_norm("head/norm", norm, options["norm_like"].norm_bias) if norm else []),
        *linear(OUTPUT_LAYER, name, options.get("bias", True)),
    ]
    return Head(suffix, peft_task, attach, rows)


def causal_lm(suffix: str, settings: Settings, output: str = "lm_head") -> Head:
    return _language_head(suffix, "CAUSAL_LM", settings, output)


def masked_lm(
    settings: Settings,
    activation: str,
    *,
    dense: str,
    norm: str,
    output: str | None,
    bias: str | None,
    dense_bias: bool = True,
    norm_bias: bool = True,
) -> Head:
    """With no `output`, transformers multiplies by the token embedding itself."""
    rows = linear("head/dense", dense, dense_bias) + layer_norm("head/norm", norm, norm_bias)
    if bias:
        # BERT and RoBERTa hold the bias twice. Untied, the output layer's is the one in use.
        names = list(dict.fromkeys([bias, f"{output}.bias" if output else bias]))
        if not settings["tie_word_embeddings"]:
            names.reverse()
        rows.append(Row(("head/bias",), names[0], copies=tuple(names[1:])))
    options = {"activation": activation, "dense_bias": dense_bias, "bias": bool(bias)}
    head = _language_head("ForMaskedLM", None, settings, output, **options)
    return head._replace(rows=rows + head.rows)


def _language_head(
    suffix: str, peft_task: str | None, settings: Settings, output: str | None, **options: Any
) -> Head:
    tied = settings["tie_word_embeddings"] or output is None

    def attach(backbone: Any, _: int | None, rngs: nnx.Rngs) -> Network:
        head = VocabularyHead(backbone.spec, settings["vocab_size"], rngs, tied=tied, **options)
        return LanguageModel(backbone, head)

    if tied:
        return Head(suffix, peft_task, attach, [], tied=(f"{output}.weight",) if output else ())
    return Head(suffix, peft_task, attach, tensor("head/embedding", f"{output}.weight"))
