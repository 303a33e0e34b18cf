"""Sequence to sequence: an encoder reads a text, and a decoder writes another, as in a summary."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
from jaxtyping import Array, Float

from jaxtrain.config.schema import Config
from jaxtrain.data.batches import Batches
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.decoder_batches import PackedPairs, PaddedPairs
from jaxtrain.data.encoders.base import InputEncoder, TargetEncoder, texts
from jaxtrain.data.encoders.columns import first_named, text_columns
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.fit import InputChoice, at_most, fit_subwords, max_length
from jaxtrain.data.encoders.fit_labels import Labelled
from jaxtrain.data.encoders.subwords import Subwords
from jaxtrain.data.encoders.text import PrefixedInput, WrittenTarget, spells_texts
from jaxtrain.data.packed_batches import PackedBatches
from jaxtrain.data.prompts import Prompt, PromptReader
from jaxtrain.data.sources.base import Source
from jaxtrain.data.splits import Subset, read, spread
from jaxtrain.data.streams import Batch, Tokens
from jaxtrain.errors import UserError
from jaxtrain.hf.trained_head import TrainedHead
from jaxtrain.models.search import Rules
from jaxtrain.tasks.language_modelling import LanguageModelling
from jaxtrain.tasks.text_metrics import is_latin

logger = logging.getLogger(__name__)

_MAX_TARGET_LENGTH = 128
_SHORTEST_ROW = 32
_SOURCE_NAMES = ["source", "input", "article", "dialogue", "input_text", "source_text", "src"]


class Seq2Seq(LanguageModelling):
    head = "seq2seq"
    outputs_at = "next"
    generates = True
    has_encoder = True
    takes_weights = False
    options: ClassVar[Sequence[str]] = ("data.prefix", "data.max_target_length")
    target_names: ClassVar = [
        "target", "summary", "highlights", "translation", "target_text", "tgt", "output",
        "completion", "answer", "label",
    ]  # fmt: skip

    @classmethod
    def check(cls, config: Config, user_loss: Callable[..., Any] | None) -> None:
        super().check(config, user_loss)
        if config.model.freeze == "backbone":
            raise UserError(
                f"model.freeze: backbone trains only a new head, and {config.task} has none. To "
                "freeze the encoder and train the decoder, write it as a list: [backbone]."
            )

    @classmethod
    def target_columns(cls, config: Config, source: Source) -> list[str]:
        if not (config.data.target or source.targets or first_named(source, cls.target_names)):
            raise UserError(
                f"Set data.target to the column of {source.name} that holds the text to write. "
                f"Its columns are: {', '.join(list(source.columns)[:12])}."
            )
        if len(columns := super().target_columns(config, source)) > 1:
            raise UserError(f"For {config.task}, data.target is one column: the text to write.")
        return columns

    @classmethod
    def fit_labels(
        cls, config: Config, needs: ModelNeeds, source: Source, columns: list[str]
    ) -> TargetEncoder | None:
        if needs.tokenizer is None:  # As in `init`.
            return None
        target = _texts_to_write(config, needs, columns, is_latin(sample_of(source, columns[0])))
        target.spells_lists = spells_texts(source, columns[0])
        return target

    @classmethod
    def target_as_is(
        cls, config: Config, needs: ModelNeeds, head: TrainedHead, scored: Labelled | None
    ) -> TargetEncoder | None:
        if scored:
            return cls.fit_labels(config, needs, *scored)
        return _texts_to_write(config, needs, ["target"], latin=True)

    @classmethod
    def fit_inputs(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        columns = _source_column(config, choice.train, choice.named, choice.candidates)
        tokens = fit_subwords(config, needs, choice.train, columns)
        if (prefix := config.data.prefix) is None:
            prefix = getattr(needs.tuned_with and needs.tuned_with.inputs, "prefix", "")
        length = max_length(config, needs)
        inputs = PrefixedInput(columns=columns, shape=(length,), tokens=tokens, prefix=prefix)
        if len(inputs.whole([""])[0]) >= inputs.room:
            raise UserError(f"data.prefix fills all {length} tokens. Raise data.max_length.")
        return inputs

    @classmethod
    def read_through(cls, config: Config, train: Source, targets: list[str]) -> list[str]:
        named = super().read_through(config, train, targets)
        sample_of(train, targets[0])
        return _source_column(config, train, named, [c for c in train.columns if c not in targets])

    def batches(self, dataset: Dataset, *arguments: Any, **options: Any) -> Batches:
        plain = super().batches(dataset, *arguments, **options)
        settings = {field.name: getattr(plain, field.name) for field in fields(plain) if field.init}
        pairs: Any = PackedPairs if isinstance(plain, PackedBatches) else PaddedPairs
        return pairs(**settings, opening=len(self.target.opening))

    def outputs_per_example(self, dataset: Dataset) -> float:
        return dataset.ragged("targets").lengths().mean() - len(self.target.opening)

    def features(self, model: Any, batch: Batch) -> Float[Array, "rows length width"]:
        return model.decode(batch.streams)

    def exported(self, model: Any, batch: Batch) -> Any:
        raise UserError(
            "--format stablehlo holds one call of a model, and this one writes a token at a time. "
            "Use --format hf."
        )

    # Writing

    @property
    def target(self) -> WrittenTarget:
        return cast(WrittenTarget, self.encoder.target)

    @property
    def text_metrics(self) -> list[str]:
        usual = "rouge_l" if self.target.is_latin else "bleu"
        return list(dict.fromkeys([usual, *self.config.text_metrics]))

    @property
    def prompter(self) -> PromptReader:
        return _Texts(self.encoder, self.target)

    @property
    def rules(self) -> Rules:
        target = self.target
        opening = [target.choices.get(i, [token]) for i, token in enumerate(target.opening)]
        return Rules(opening, self.encoder.end_ids, target.never, target.never_first)

    def padded_length(self, length: int) -> int:
        """Of a row that holds an input of this length. There are few, as each is a program."""
        return min(max(1 << (length - 1).bit_length(), _SHORTEST_ROW), self.encoder.input_shape[0])

    def padded(self, prompts: Sequence[Any], rows: int, length: int) -> Any:
        """What the encoder is called with to generate: an input in each row."""
        ids, segments = np.zeros((2, rows, length), np.int32)
        for row, prompt in enumerate(prompts):
            ids[row, : len(prompt)], segments[row, : len(prompt)] = prompt, 1
        grids: Any = ids, segments, np.arange(length, dtype=np.int32) * segments
        return Tokens(*grids)


@dataclass(frozen=True)
class WrittenAnswers:
    """The half of a `PromptReader` that does not depend on what the encoder reads."""

    encoder: Encoder
    target: WrittenTarget
    has_references: ClassVar[bool] = True

    def references(self, dataset: Dataset) -> Iterator[str]:
        """As the file has them, and not as they were cut or tokenised."""
        assert dataset.source is not None
        source = Subset(dataset.source, dataset.source_rows())
        columns = self.target.find_columns(source)
        for rows in read(source, columns):
            yield from self.target.references(rows, columns[0])

    def answer(self, prompt: Prompt, ids: Sequence[int]) -> str:
        return self.target.tokens.backend.decode(list(ids)).strip()


class _Texts(WrittenAnswers):
    @property
    def inputs(self) -> PrefixedInput:
        return cast(PrefixedInput, self.encoder.inputs)

    def answer(self, prompt: Prompt, ids: Sequence[int]) -> str:
        """By the tokenizer itself: the first T5s write `end .`, and it removes that space."""
        return self.target.tokens.pretrained.decode(list(ids), skip_special_tokens=True).strip()

    def given(self, asked: Any, system: str | None, place: str) -> Prompt:
        if system is not None or not isinstance(asked, str):
            raise UserError(f"{place}: this model reads one text, with no turns or system prompt.")
        return self._prompts([asked], lambda _: place, warns=True)[0]

    def read(self, source: Source) -> Iterator[Prompt]:
        return iter(self._prompts(self._column(source), source.locate, warns=True))

    def scored(self, dataset: Dataset) -> Iterator[Prompt]:
        assert dataset.source is not None
        source = Subset(dataset.source, dataset.source_rows())
        prompts = self._prompts(self._column(source), source.locate, warns=False)
        for prompt, reference in zip(prompts, self.references(dataset), strict=True):
            yield prompt._replace(reference=reference)

    def _column(self, source: Source) -> list[str]:
        if source.layout == "text":
            raise UserError(
                f"{source.name} is running text. Give a text in each row of a CSV, JSON Lines or "
                "Parquet file, or use `generate`."
            )
        columns = self.inputs.find_columns(source)
        if source.about(columns[0]).is_nested:
            raise UserError(f"{source.name}: {columns[0]!r} holds objects, which are not text.")
        return [text for rows in read(source, columns) for text in texts(rows, columns[0])]

    def _prompts(self, given: list[str], locate: Callable[[int], str], warns: bool) -> list[Prompt]:
        whole = self.inputs.whole(given)
        if warns and (cut := [row for row, ids in enumerate(whole) if len(ids) > self.inputs.room]):
            logger.warning(
                "The model reads only %d tokens of %d of the texts, from %s on.",
                *(self.inputs.shape[0], len(cut), locate(cut[0])),
            )
        if warns and (blank := [row for row, text in enumerate(given) if not text.strip()]):
            logger.warning("%d of the texts are empty, from %s on.", len(blank), locate(blank[0]))
        return [
            Prompt(
                self.inputs.fitted(ids), [{"role": "user", "content": text}], partial(locate, row)
            )
            for row, (ids, text) in enumerate(zip(whole, given, strict=True))
        ]


def sample_of(source: Source, column: str) -> list[str]:
    """Some of the texts to write, from all over the file."""
    rows = read(spread(source, 2000), [column])
    return [text for part in rows for text in WrittenTarget.references(part, column)]


def _texts_to_write(
    config: Config, needs: ModelNeeds, columns: list[str], latin: bool
) -> WrittenTarget:
    if needs.reads != "tokenizer":
        raise UserError(
            f"{config.model.pretrained} reads sound, not text. Set task: speech_recognition."
        )
    return WrittenTarget(
        columns=columns,
        tokens=Subwords.pretrained_by(needs.tokenizer),
        opening=[(needs.generation or {}).get("decoder_start_token_id") or 0],
        max_length=config.data.max_target_length or _MAX_TARGET_LENGTH,
        is_latin=latin,
    )


def _source_column(
    config: Config, train: Source, named: list[str], candidates: list[str]
) -> list[str]:
    parts = [name for name in map(train.find, ("instruction", "input")) if name in candidates]
    if not named and len(parts) == 2 and any(sample_of(train, parts[1])):
        raise UserError(
            f"{train.name} has both {parts[0]!r} and {parts[1]!r}, and the model reads one text. "
            "Join them in one column, or choose with data.inputs."
        )
    if usual := not named and first_named(train, _SOURCE_NAMES):
        named = [usual] if usual in candidates and not train.find("instruction") else []
    return at_most(1, named, config) or text_columns(train, candidates, most=1)
