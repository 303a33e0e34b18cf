"""Causal and masked language modelling. They differ in their examples, and share a loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, cast

import numpy as np
from jaxtyping import Array, Float

from jaxtrain.config.schema import Config
from jaxtrain.data.augment import TokenMasking
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.base import InputEncoder, find_column
from jaxtrain.data.encoders.columns import all_named, given_y, of_kind, text_columns
from jaxtrain.data.encoders.conversation import ConversationInput, all_texts
from jaxtrain.data.encoders.encoder import ModelNeeds, no_examples
from jaxtrain.data.encoders.fit import InputChoice, at_most, fit_subwords, max_length
from jaxtrain.data.encoders.format_1 import ChatInput, CompletionInput
from jaxtrain.data.encoders.language import LanguageInput, LanguageModelInput
from jaxtrain.data.encoders.turns import Form, chat_columns, find_form, refuse_judged
from jaxtrain.data.prompts import Prompter
from jaxtrain.data.sources.base import Source
from jaxtrain.data.splits import read
from jaxtrain.data.streams import Batch
from jaxtrain.errors import UserError
from jaxtrain.hardware.sharding import DATA
from jaxtrain.kernels.context import active_mesh, active_precision
from jaxtrain.tasks.chunked_loss import Vocabulary, chunked_cross_entropy
from jaxtrain.tasks.metrics import LOW, RUNNING_LOW, Averages, Metric, Scores, WeightedAverage
from jaxtrain.tasks.optional_metrics import check_names
from jaxtrain.tasks.task import OnBatch, Outputs, Task
from jaxtrain.tasks.text_metrics import TEXT_METRICS


class LanguageModelling(Task):
    scores_vocabulary = True
    target_names: ClassVar = []
    metrics: ClassVar = {"loss": RUNNING_LOW, "perplexity": LOW}

    @classmethod
    def check(cls, config: Config, user_loss: Callable[..., Any] | None) -> None:
        super().check(config, user_loss)
        if cls.generates:
            check_names(config, [*cls.metrics, *TEXT_METRICS])
        if config.generation.answer_pattern and "exact_match" not in config.text_metrics:
            raise UserError(
                "generation.answer_pattern is for exact_match. Add that to training.metrics, or "
                "remove the pattern."
            )

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        assert batch.targets is not None
        hidden, vocabulary, groups = self.before_logits(model, batch)
        total = chunked_cross_entropy(hidden, vocabulary, batch.targets, batch.weights, groups)
        return total, {"loss": WeightedAverage(total=total, count=batch.weights.sum())}

    def before_logits(
        self, model: Any, batch: Batch
    ) -> tuple[Float[Array, "rows length width"], Vocabulary, int]:
        """The two factors of the logits, and the number of devices that share the rows."""
        hidden = model.head(self.features(model, batch)).astype(active_precision.value)
        vocabulary, mesh = Vocabulary(*model.output_embedding()), active_mesh.value
        return hidden, vocabulary, 1 if mesh is None else mesh.shape[DATA]

    def outputs(self, model: Any, batch: Batch) -> WeightedAverage:
        return self.loss(model, batch)[1]["loss"]

    def list_metrics(self, trace: Callable[[OnBatch], Any]) -> Mapping[str, Metric]:
        return {**self.metrics, **{name: TEXT_METRICS[name] for name in self.text_metrics}}

    def collect(self, outputs: Outputs, dataset: Dataset) -> np.ndarray:
        return np.array([(loss.total, loss.count) for loss, _ in outputs], np.float64).sum(axis=0)

    def score(self, outputs: np.ndarray, dataset: Dataset) -> Scores:
        total, tokens = outputs.tolist()
        if not tokens:
            return {"loss": None, "perplexity": None, "tokens": 0}
        loss = total / tokens
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": round(tokens)}


class CausalLM(LanguageModelling):
    head = "causal_lm"
    outputs_at = "next"
    generates = True

    @classmethod
    def check(cls, config: Config, user_loss: Callable[..., Any] | None) -> None:
        super().check(config, user_loss)
        if config.generation.beams > 1:
            raise UserError(
                f"generation.beams: {config.task} has no beam search. Remove it, or set it to 1."
            )

    @property
    def prompter(self) -> Prompter:
        return Prompter(cast(LanguageModelInput, self.encoder.inputs))

    def list_metrics(self, trace: Callable[[OnBatch], Any]) -> Mapping[str, Metric]:
        if (names := self.config.text_metrics) and not self.prompter.has_references:
            raise UserError(
                f"{names[0]} compares answers, and this model's data is running text with none. "
                "Train on chats or prompts, or remove it from training.metrics and monitor."
            )
        return super().list_metrics(trace)

    @classmethod
    def fit_inputs(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        if needs.format_version == 1:
            return _as_in_format_1(config, needs, choice)
        train, length = choice.train, max_length(config, needs)
        if form := conversation_form(config, train, choice.named):
            tokens = fit_subwords(config, needs, train, [form.answer], all_texts(train, form))
            return ConversationInput.fit(train, form, length, tokens, needs.started_from)
        columns = choice.named or text_columns(train, choice.candidates, most=1)
        tokens = fit_subwords(config, needs, train, columns)
        return LanguageInput.fit_causal(train, columns, length, tokens)

    @classmethod
    def fit_unscored(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        """Any text is a prompt, and goes through the chat template if the model has one."""
        source, named, target = choice.train, choice.named, config.data.target
        has_answers = isinstance(target, str) and source.find(target)
        if has_answers or (named and not target):
            form = conversation_form(config, source, named) or Form.of(source, named, "")
        else:
            form = Form(prompt=named or ["prompt"], answer="").asking(source)
        tokens = fit_subwords(config, needs, source, form.columns[:1])
        return ConversationInput.fit(source, form, max_length(config, needs), tokens)

    @classmethod
    def read_through(cls, config: Config, train: Source, targets: list[str]) -> list[str]:
        named = super().read_through(config, train, targets)
        if (form := conversation_form(config, train, named)) is None:
            return named or text_columns(train, list(train.columns), most=1)
        if not sum(
            bool(chat.scored) for rows in read(train, form.columns) for chat in form.read(rows)
        ):
            raise no_examples(train, ["there is no assistant turn"])
        return form.columns


def conversation_form(config: Config, train: Source, named: list[str]) -> Form | None:
    """None for plain text. Columns that the user has named are used as given."""
    target = config.data.target or given_y(train, "text", "number", "messages")
    if train.layout != "table":
        return None
    if not isinstance(target, str | None):
        raise UserError("For causal_lm, data.target is the one column that holds the answer.")
    answer = find_column(train, target, "data.target") if target else None
    if answer in named:
        raise UserError(f"The target {answer!r} is also in data.inputs. Remove it there.")
    if named:
        *prompt, last = [*named, answer] if answer else at_most(2, named, config)
        return Form.of(train, prompt, last) if prompt or last in chat_columns(train) else None
    form = find_form(train, answer)
    if answer and not form:
        others = [name for name in train.columns if name != answer]
        form = Form.of(train, text_columns(train, others, most=1), answer)
    refuse_judged(train, form, answer)
    return form


def _as_in_format_1(config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
    train, named, target = choice.train, choice.named, config.data.target
    if train.layout == "table":
        if isinstance(target, str):
            answer = find_column(train, target, "data.target")
            others = [name for name in choice.candidates if name != answer]
            named = [*(named or text_columns(train, others, most=1)), answer]
        pair = all_named(train, ("prompt", "completion"))
        named = named or (
            pair if len(pair) == 2 else of_kind(train, choice.candidates, "messages")[:1]
        )
    columns = named or text_columns(train, choice.candidates, most=1)
    length, tokens = max_length(config, needs), fit_subwords(config, needs, train, columns)
    if train.columns[columns[0]] == "messages":
        return ChatInput.fit(columns, length, tokens)
    if len(columns) == 2:
        return CompletionInput(columns=columns, shape=(length,), tokens=tokens)
    return LanguageInput(columns=columns, shape=(length,), tokens=tokens, causal=True)


class MaskedLM(LanguageModelling):
    head = "masked_lm"
    options = ("data.mask_probability",)
    outputs_at = "each"
    instead_of_predict = (
        "A language model has no one prediction for a row. Use `evaluate`, or transformers' "
        "fill-mask pipeline."
    )

    @classmethod
    def fit_inputs(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        train = choice.train
        columns = at_most(1, choice.named, config) or text_columns(train, choice.candidates, most=1)
        length, tokens = max_length(config, needs), fit_subwords(config, needs, train, columns)
        if tokens.mask_id is None:
            raise UserError(
                "task: masked_lm needs a tokenizer with a mask token. Set model.pretrained to a "
                "model such as BERT, or set task: causal_lm."
            )
        return LanguageInput(columns=columns, shape=(length,), tokens=tokens, causal=False)

    def masking(self) -> TokenMasking:
        tokens = cast(LanguageInput, self.encoder.inputs).tokens
        assert tokens.mask_id is not None
        share = self.config.data.mask_probability
        return TokenMasking(share, tokens.mask_id, tokens.size, tokens.special_ids)

    def outputs_per_example(self, dataset: Dataset) -> float:
        return self.config.data.mask_probability * dataset.lengths().mean()
