"""Speech recognition: sequence to sequence, with a recording as the encoder's input."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.dataset import AUDIO, SAMPLE_RATE, Dataset, Ragged
from jaxtrain.data.encoders.audio import by_clip
from jaxtrain.data.encoders.base import InputEncoder, TargetEncoder
from jaxtrain.data.encoders.columns import audio_columns, named_inputs
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.encoders.fit import InputChoice
from jaxtrain.data.encoders.fit_labels import Labelled
from jaxtrain.data.encoders.subwords import Subwords
from jaxtrain.data.encoders.text import WrittenTarget
from jaxtrain.data.prompts import Prompt, PromptReader
from jaxtrain.data.sources.base import Source
from jaxtrain.errors import UserError
from jaxtrain.hf.trained_head import TrainedHead
from jaxtrain.tasks.seq2seq import Seq2Seq, WrittenAnswers, sample_of
from jaxtrain.tasks.task import Task

logger = logging.getLogger(__name__)

_MOST_FOREIGN_LETTERS = 0.005
"""Of English text. French, German and Spanish have three times that share outside ASCII."""


class SpeechRecognition(Seq2Seq):
    options = ("data.language",)
    target_names: ClassVar = [
        "transcript", "transcription", "sentence", "text", "normalized_text", "raw_text", "target",
    ]  # fmt: skip

    @classmethod
    def claims(cls, head: TrainedHead) -> bool:
        return head.name == cls.head and head.model.family.modality == "audio"

    @classmethod
    def fit_labels(
        cls, config: Config, needs: ModelNeeds, source: Source, columns: list[str]
    ) -> TargetEncoder | None:
        if needs.tokenizer is None:  # As in `init`.
            return None
        if _lacks_language(config, needs):
            check_english(source, columns[0])
            logger.warning("The clips are taken to be English. If not, set data.language.")
        return _transcripts(config, needs, columns)

    @classmethod
    def target_as_is(
        cls, config: Config, needs: ModelNeeds, head: TrainedHead, scored: Labelled | None
    ) -> TargetEncoder | None:
        """With no language named, the model detects each clip's, as it does in transformers."""
        target = _transcripts(config, needs, scored.columns if scored else ["transcript"])
        if _lacks_language(config, needs):
            target.choices = {1: sorted((needs.generation or {})["lang_to_id"].values())}
        return target

    @classmethod
    def fit_inputs(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        return Task.fit_inputs(config, needs, choice)

    @classmethod
    def read_through(cls, config: Config, train: Source, targets: list[str]) -> list[str]:
        return audio_columns(train, named_inputs(config, train, targets) or list(train.columns))[:1]

    @property
    def text_metrics(self) -> list[str]:
        return list(dict.fromkeys(["wer", *self.config.text_metrics]))

    @property
    def prompter(self) -> PromptReader:
        return _Clips(self.encoder, self.target)

    def padded_length(self, length: int) -> int:
        return self.encoder.input_shape[0]

    def padded(self, prompts: Sequence[Any], rows: int, length: int) -> Any:
        return Ragged.of([*prompts, *[()] * (rows - len(prompts))], np.int16).padded(length)


class _Clips(WrittenAnswers):
    def given(self, asked: Any, system: str | None, place: str) -> Prompt:
        raise UserError("This model transcribes recordings, and takes no prompt. Use predict.")

    def read(self, source: Source) -> Iterator[Prompt]:
        return _clips(self.encoder.encode(source, targets=False)[0])

    def scored(self, dataset: Dataset) -> Iterator[Prompt]:
        for prompt, reference in zip(_clips(dataset), self.references(dataset), strict=True):
            yield prompt._replace(reference=reference)

    def answer(self, prompt: Prompt, ids: Sequence[int]) -> str:
        """The tokens from the end on are languages and times, which are not all called special."""
        return super().answer(prompt, [token for token in ids if token < self.target.end_ids[0]])


def _clips(dataset: Dataset) -> Iterator[Prompt]:
    """The samples stay in the cache until the model needs them."""
    audio, source, rows = dataset.columns[AUDIO], dataset.source, np.unique(dataset.source_rows())
    assert isinstance(audio, Ragged) and source is not None
    pieces: list[Any] = list(map(audio.row, dataset.examples))
    for row, own in zip(rows.tolist(), by_clip(pieces, dataset), strict=True):
        seconds = sum(map(len, own)) / SAMPLE_RATE
        turn = {"role": "user", "content": f"Clip {row + 1}, {seconds:.1f} s"}
        yield Prompt(own[0], [turn], partial(source.locate, row), rest=own[1:])


def check_english(source: Source, column: str) -> None:
    letters = [c for text in sample_of(source, column) for c in text if c.isalpha()]
    if sum(not c.isascii() for c in letters) > _MOST_FOREIGN_LETTERS * len(letters):
        raise UserError(
            f"{source.name}: {column!r} does not look like English. Set data.language to the "
            "language that is spoken, such as fr or hindi."
        )


def _lacks_language(config: Config, needs: ModelNeeds) -> bool:
    settings = needs.generation or {}
    return bool(settings.get("lang_to_id")) and not (
        config.data.language or settings.get("language")
    )


def _transcripts(config: Config, needs: ModelNeeds, columns: list[str]) -> WrittenTarget:
    name, settings = config.model.pretrained, needs.generation or {}
    if needs.reads != "audio":
        raise UserError(
            f"{name} reads text, not sound. Set model.pretrained: openai/whisper-small, or "
            "task: seq2seq."
        )
    if "no_timestamps_token_id" not in settings:
        raise UserError(
            f"{name} has no generation_config.json that names Whisper's special tokens. Copy in "
            "that of the Whisper model that it was made from."
        )
    tokens, opening = Subwords.pretrained_by(needs.tokenizer), [settings["decoder_start_token_id"]]
    language = config.data.language or settings.get("language") or "en"
    code = _language_code(language)
    if languages := settings.get("lang_to_id"):
        if f"<|{code}|>" not in languages:
            known = ", ".join(sorted(token.strip("<|>") for token in languages))
            raise UserError(f"data.language: {name} knows no {language!r}. Choose from: {known}.")
        task = settings["task_to_id"][settings.get("task") or "transcribe"]
        opening += [languages[f"<|{code}|>"], task]
    elif code != "en":
        raise UserError(f"data.language is {language!r}, and {name} knows only English.")
    opening.append(settings["no_timestamps_token_id"])
    return WrittenTarget(
        columns=columns,
        tokens=tokens,
        opening=opening,
        max_length=settings["max_target_positions"] - len(opening),
        space=" ",
        may_cut=False,
        language=code if languages else None,
        never=settings.get("suppress_tokens") or [],
        never_first=settings.get("begin_suppress_tokens") or [],
    )


def _language_code(language: str) -> str:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = language.strip("<|>").lower()
    return TO_LANGUAGE_CODE.get(name, name)
