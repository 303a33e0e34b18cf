"""Direct preference optimisation (DPO): of two answers to a prompt, make the chosen one likelier.

The reference is the starting model. A first pass stores its log-probability of each answer as the
example's targets, so training holds only one model.
"""

import dataclasses
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrain.config.schema import Config
from jaxtrain.data.batches import Batches
from jaxtrain.data.dataset import ROW, Dataset, Ragged
from jaxtrain.data.encoders.base import Columns, InputEncoder, Tally, find_column
from jaxtrain.data.encoders.conversation import ConversationInput, all_texts
from jaxtrain.data.encoders.encoder import ModelNeeds, no_examples
from jaxtrain.data.encoders.fit import InputChoice, fit_subwords, max_length
from jaxtrain.data.encoders.turns import (
    Conversation,
    Form,
    chat_columns,
    find_form,
    is_chat,
    is_transcript,
    judged_columns,
)
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.splits import read
from jaxtrain.data.streams import Batch
from jaxtrain.errors import UserError
from jaxtrain.tasks.chunked_loss import chunked_cross_entropy, token_losses
from jaxtrain.tasks.language_modelling import CausalLM
from jaxtrain.tasks.metrics import RUNNING_HIGH, RUNNING_LOW, Averages, Scores, average
from jaxtrain.tasks.task import FirstPass, Outputs, in_order

_SIDES = ("chosen", "rejected")
_BETA = 0.1
_ALIKE, _UNRELATED = "the two answers are the same", "the two chats have different prompts"


class PreferenceInput(ConversationInput):
    """A stream for each side, whose `types` mark the answer. `form` reads the chosen side."""

    kind: Literal["preference"] = "preference"  # type: ignore[assignment]
    rejected: str = "rejected"

    def find_columns(self, source: Source) -> list[str]:
        return _columns(*self._within(source))

    def column_types(self) -> dict[str, str]:
        answers = {self.form.answer: "chosen answer", self.rejected: "rejected answer"}
        return super().column_types() | answers

    def scored_tokens(self, examples: Columns) -> Iterator[tuple[str, Ragged, Ragged]]:
        for side in _SIDES:
            ids, marks = examples[side], examples[f"{side}+types"]
            assert isinstance(ids, Ragged) and isinstance(marks, Ragged)
            yield side, ids, marks

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        kept, pairs = [], []
        for index, pair in enumerate(_pairs(rows, *self._within(rows.source))):
            if not pair or pair[0].turns == pair[1].turns:
                tally.dropped(_ALIKE if pair else _UNRELATED, rows, index)
                continue
            # The second is not encoded if the first fails, so that a row is dropped only once.
            sides = list(takewhile(bool, (self.example(chat, rows, index, tally) for chat in pair)))
            if len(sides) == 2:
                kept.append(rows.start + index)
                pairs.append(sides)
        encoded: Columns = {}
        for number, side in enumerate(_SIDES):
            examples: list[Any] = [pair[number] for pair in pairs]
            encoded[side] = Ragged.of([ids for ids, _ in examples])
            encoded[f"{side}+types"] = Ragged.of([[0, *scored[1:]] for _, scored in examples])
        # With targets from the start, the first pass can use the program that scores.
        unknown = np.zeros((len(kept), 2), np.float32)
        return encoded | {"targets": unknown, ROW: np.array(kept, np.int64)}

    def form_in(self, source: Source, answered: bool) -> Form:
        if answered or all(map(source.find, self._answers_in(source))):
            return self._within(source)[0]
        form = self.form.asking(source)
        form.transcripts |= is_transcript(_first_cell(source, form.columns[0]))
        return form

    def _answers_in(self, source: Source) -> list[str]:
        own = [self.form.answer, self.rejected]
        return own if all(map(source.find, own)) else judged_columns(source) or own

    def _within(self, source: Source) -> tuple[Form, str]:
        chosen, rejected = (find_column(source, n, "data.target") for n in self._answers_in(source))
        is_named_alike = all(map(source.find, self.form.prompt[:1]))
        prompt = [name for name in map(source.find, self.form.prompt) if name]
        form = _form(source, prompt if is_named_alike else [], chosen, rejected)
        form.prompt += [name for name in prompt if form.prompt and name not in form.prompt]
        form.is_spaced &= self.form.is_spaced
        return form, rejected


def _first_cell(source: Source, column: str) -> Any:
    return next(read(source, [column], at_once=1)).values(column)[0]


def _form(source: Source, prompt: list[str], chosen: str, rejected: str) -> Form:
    first = _first_cell(source, chosen)
    if is_chat(first) or is_transcript(first):
        alone = Form.of(source, [], chosen)
        alone.transcripts = is_transcript(first)
        turns = next(alone.read(next(read(source, alone.columns, at_once=1)))).turns
        if turns[0]["role"] != "assistant":
            return alone  # Whole chats, which a column of prompts would only repeat.
    if not prompt:
        chats = [name for name in chat_columns(source) if name not in (chosen, rejected)]
        prompt = (find_form(source, chosen) or Form(answer=chosen)).prompt or chats[:1]
    if not prompt:
        raise UserError(
            f"{source.name} has no column of prompts for {chosen!r} and {rejected!r}. Name it in "
            "data.inputs, or give each answer as a whole chat: a list of turns."
        )
    form = Form.of(source, prompt, chosen)
    if is_transcript(_first_cell(source, prompt[0])):
        form.transcripts, form.is_spaced = True, False
    return form


def preference_form(config: Config, source: Source, prompt: list[str]) -> tuple[Form, str]:
    """How to read the chosen side, and the column of the rejected answers."""
    answers = config.data.target or judged_columns(source) or _SIDES
    if isinstance(answers, str) or len(set(answers)) != 2:
        raise UserError(
            "For preference, data.target names two columns, the better answer first, such as "
            "[chosen, rejected]."
        )
    chosen, rejected = (find_column(source, name, "data.target") for name in answers)
    for name in {chosen, rejected}.intersection(prompt):
        raise UserError(f"The target {name!r} is also in data.inputs. Remove it there.")
    return _form(source, prompt, chosen, rejected), rejected


def _columns(form: Form, rejected: str) -> list[str]:
    return [*form.columns, rejected]


def _pairs(rows: Chunk, form: Form, rejected: str) -> Iterator[list[Conversation]]:
    """Each row's two conversations, or none if their prompts differ. No shared turn is scored."""
    others = form.model_copy(update={"answer": rejected}).read(rows)
    if not (form.prompt or form.transcripts or any(map(is_chat, rows.values(rejected)))):
        lone = Form(prompt=[form.answer], answer=rejected).read(rows)
        others = (  # The text stands in for the chosen chat's last turn.
            chat._replace(turns=[*chat.turns[:-1], other.turns[-1]])
            for chat, other in zip(form.read(rows), lone, strict=True)
        )
    for pair in zip(form.read(rows), others, strict=True):
        turns = zip(pair[0].turns, pair[1].turns, strict=False)
        shared = len(list(takewhile(lambda both: both[0] == both[1], turns)))
        next_roles = {turn["role"] for chat in pair for turn in chat.turns[shared:][:1]}
        sides = [chat._replace(scored=[p for p in chat.scored if p >= shared]) for chat in pair]
        yield sides if next_roles <= {"assistant"} else []


class Preference(CausalLM):
    options = ("training.beta",)
    loss_settings = ("training.beta",)
    takes_weights = False
    metrics: ClassVar = {"loss": RUNNING_LOW, "accuracy": RUNNING_HIGH, "margin": RUNNING_HIGH}

    @classmethod
    def fit_inputs(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        train = choice.train
        form, rejected = preference_form(config, train, choice.named)
        tokens = fit_subwords(config, needs, train, [form.answer], all_texts(train, form))
        length = max_length(config, needs)
        inputs = PreferenceInput.fit(train, form, length, tokens, needs.started_from)
        inputs.rejected, inputs.columns, inputs.verdicts = rejected, _columns(form, rejected), None
        return inputs

    @classmethod
    def read_through(cls, config: Config, train: Source, targets: list[str]) -> list[str]:
        named = [find_column(train, name, "data.inputs") for name in config.data.inputs or ()]
        form, rejected = preference_form(config, train, named)
        columns = _columns(form, rejected)
        pairs = (pair for rows in read(train, columns) for pair in _pairs(rows, form, rejected))
        if not sum(all(chat.scored for chat in pair) for pair in pairs if pair):
            raise no_examples(train, [_ALIKE, _UNRELATED])
        return columns

    def first_pass(self, frozen_backbone: bool) -> FirstPass:
        def with_reference(split: Dataset, reference: np.ndarray) -> Dataset:
            targets = np.zeros(split.columns["targets"].shape, np.float32)  # type: ignore[union-attr]
            targets[split.examples] = reference
            return dataclasses.replace(split, columns={**split.columns, "targets": targets})

        title = "Running the starting model"
        return FirstPass("reference", title, self.outputs, with_reference, of_starting_weights=True)

    def batches(self, dataset: Dataset, *arguments: Any, **options: Any) -> Batches:
        """A pair has one weight and one target, as a text to be classified has."""
        packed: Any = super().batches(dataset, *arguments, **options)
        return dataclasses.replace(packed, outputs_at="last")

    def outputs_per_example(self, dataset: Dataset) -> float:
        return sum(dataset.ragged(f"{side}+types").values.sum() for side in _SIDES) / len(dataset)

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        answers = self._both_sides(batch)
        hidden, vocabulary, groups = self.before_logits(model, answers)
        frozen = jax.lax.stop_gradient((hidden, vocabulary))

        def of_token_losses(losses: Float[Array, "rows length"]) -> tuple[Array, Averages]:
            margins = self._margins(_log_probabilities(losses, answers, batch), batch.targets)
            figures = {"loss": jax.nn.softplus(-margins), "accuracy": margins > 0}
            figures["margin"] = margins
            metrics = {name: average(each, batch.weights) for name, each in figures.items()}
            return metrics["loss"].total, metrics

        losses = token_losses(*frozen, answers.targets, answers.weights, groups)
        (total, metrics), slopes = jax.value_and_grad(of_token_losses, has_aux=True)(losses)
        # By the chain rule, the gradient is that of a cross-entropy weighted by these slopes, which
        # needs no token's logits kept. Weights near 1 keep float16's products from underflowing.
        slopes = slopes * answers.weights
        size = jnp.maximum(jnp.abs(slopes).max(), 1e-30)
        weighted = size * chunked_cross_entropy(
            hidden, vocabulary, answers.targets, slopes / size, groups
        )
        return total + (weighted - jax.lax.stop_gradient(weighted)), metrics

    def outputs(self, model: Any, batch: Batch) -> Float[Array, "rows slots 2"]:  # type: ignore[override]
        answers = self._both_sides(batch)
        hidden, vocabulary, groups = self.before_logits(model, answers)
        losses = token_losses(hidden, vocabulary, answers.targets, answers.weights, groups)
        return _log_probabilities(losses, answers, batch)

    def collect(self, outputs: Outputs, dataset: Dataset) -> np.ndarray:
        return in_order(outputs)

    def score(self, outputs: np.ndarray, dataset: Dataset) -> Scores:
        margins = self._margins(outputs.astype(np.float64), dataset.column("targets"))
        figures = {"loss": np.logaddexp(0, -margins), "accuracy": margins > 0, "margin": margins}
        return {name: float(each.mean()) for name, each in figures.items()}

    def _margins(self, log_probabilities: Any, reference: Any) -> Any:
        """The chosen answer's reward, less the rejected one's."""
        rewards = (self.config.training.beta or _BETA) * (log_probabilities - reference)
        return rewards[..., 0] - rewards[..., 1]

    def _both_sides(self, batch: Batch) -> Any:
        """A language model's batch. The sides take turns by row, so no row changes device."""
        both = jax.tree.map(
            lambda *sides: jnp.stack(sides, axis=1).reshape(-1, sides[0].shape[1]),
            *(batch.streams[side] for side in _SIDES),
        )
        # No text's first token is marked, so a mark never rolls into the text before it.
        targets, scored = (jnp.roll(each, -1, axis=1) for each in (both.ids, both.types))
        tokens = both._replace(types=None, reads=None)
        return Batch({"inputs": tokens}, scored.astype(jnp.float32), targets)


def _log_probabilities(
    losses: Float[Array, "rows length"], answers: Batch, pairs: Batch
) -> Float[Array, "pair_rows slots 2"]:
    rows, slots = pairs.weights.shape
    in_slot = answers.first.segments[..., None] == jnp.arange(1, slots + 1)
    sums = jnp.where(in_slot, losses[..., None], 0).sum(axis=1)
    return -sums.reshape(rows, 2, slots).swapaxes(1, 2)
