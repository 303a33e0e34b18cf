"""An input encoder and a target encoder: all that stands between the user's data and the model."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, ValidationError

from jaxtrain.data.cache import Store
from jaxtrain.data.dataset import IGNORE, Dataset, Ragged
from jaxtrain.data.encoders.arrays import ArrayInput, IdInput
from jaxtrain.data.encoders.base import Columns, Fitted, InputKind, Tally
from jaxtrain.data.encoders.chat import ChatInput
from jaxtrain.data.encoders.classes import ClassTarget, MultiLabelTarget, TagTarget, lists
from jaxtrain.data.encoders.images import ImageInput
from jaxtrain.data.encoders.labels import Label, meaning
from jaxtrain.data.encoders.language import CompletionInput, LanguageInput
from jaxtrain.data.encoders.progress import with_progress
from jaxtrain.data.encoders.quantities import RawTarget, ScaledTarget
from jaxtrain.data.encoders.table import TableInput
from jaxtrain.data.encoders.text import SentenceInput, TextInput
from jaxtrain.data.encoders.tokens import TokenInput
from jaxtrain.data.encoders.words import WordInput
from jaxtrain.data.source import Source
from jaxtrain.data.splits import Rows, read
from jaxtrain.errors import UserError

FILE_NAME = "preprocessing.json"

LanguageModelInput = LanguageInput | CompletionInput | ChatInput
NumberInput = ArrayInput | TableInput | ImageInput
AnyInput = NumberInput | IdInput | WordInput | TextInput | SentenceInput | LanguageModelInput
AnyTarget = ClassTarget | MultiLabelTarget | TagTarget | ScaledTarget | RawTarget


class Encoder(Fitted):
    format_version: Literal[1] = 1
    inputs: Annotated[AnyInput, Field(discriminator="kind")]
    target: Annotated[AnyTarget, Field(discriminator="kind")] | None

    @property
    def input_kind(self) -> InputKind:
        return self.inputs.input_kind

    @property
    def input_shape(self) -> tuple[int, ...]:
        """One example's shape; `(max_length,)` for tokens."""
        return self.inputs.shape

    @property
    def input_dtype(self) -> str:
        return self.inputs.dtype

    @property
    def input_names(self) -> list[str]:
        return self.inputs.columns

    @property
    def target_names(self) -> list[str]:
        return self.target.columns if self.target else []

    @property
    def outputs(self) -> int:
        """The number of classes, targets or tokens that the model scores; 0 with no target."""
        if isinstance(self.inputs, LanguageModelInput):
            return self.vocabulary_size
        return self.target.outputs if self.target else 0

    @property
    def labels(self) -> list[Label] | None:
        """The user's own labels, in id order."""
        return getattr(self.target, "labels", None)

    @property
    def multi_label(self) -> bool:
        return isinstance(self.target, MultiLabelTarget)

    @property
    def pixel_mean(self) -> np.ndarray:
        """The model reads `(pixels - pixel_mean) / pixel_std`, by channel."""
        return np.array(getattr(self.inputs, "mean", [0]), np.float32)

    @property
    def pixel_std(self) -> np.ndarray:
        return np.array(getattr(self.inputs, "std", [1]), np.float32)

    @property
    def target_mean(self) -> np.ndarray:
        """An output in the user's units is `output * target_std + target_mean`."""
        return np.array(getattr(self.target, "mean", [0]), np.float64)

    @property
    def target_std(self) -> np.ndarray:
        return np.array(getattr(self.target, "std", [1]), np.float64)

    @property
    def vocabulary_size(self) -> int:
        return getattr(self.inputs, "vocabulary_size", 0)

    @property
    def mask_id(self) -> int | None:
        return self.inputs.tokens.mask_id if isinstance(self.inputs, TokenInput) else None

    @property
    def special_ids(self) -> list[int]:
        return self.inputs.tokens.special_ids if isinstance(self.inputs, TokenInput) else []

    @property
    def end_ids(self) -> list[int]:
        """The tokens at which generation stops."""
        return getattr(self.inputs, "end_ids", [])

    @property
    def chat(self) -> bool:
        return isinstance(self.inputs, ChatInput)

    def encode(self, source: Source, *, targets: bool) -> Dataset:
        """Without targets, there is exactly one example for each row, in order."""
        with Store() as store:
            return Dataset.of(self.write(source, store, "data", Tally(), targets))

    def encode_words(self, source: Source) -> tuple[Dataset, list[list[str]]]:
        """Sentences to tag, and their words. A long sentence becomes several examples: the
        `word_starts` of all the examples, in order, are those of all the words."""
        columns = self.inputs.find_columns(source)
        words = [words for rows in read(source, columns) for words in lists(rows, columns[0])]
        return Encoder(inputs=self.inputs, target=None).encode(source, targets=True), words

    def write(
        self, source: Source, store: Store, split: str, tally: Tally, targets: bool
    ) -> Columns:
        if not len(source):
            raise UserError(f"{source.name} has no rows.")
        pieces = self._pieces(source, tally, targets)
        columns = store.write(split, with_progress(pieces, f"Preparing {source.name}", len(source)))
        if not len(columns["inputs"]):
            reasons = " or ".join(tally.dropped) or "the text is too short"
            raise UserError(f"{source.name} gives no examples: {reasons}.")
        return columns

    def _pieces(self, source: Source, tally: Tally, targets: bool) -> Iterator[tuple[int, Columns]]:
        if targets and source.layout == "text" and isinstance(self.inputs, LanguageInput):
            yield from self.inputs.blocks(source)
            return
        target_columns = self.find_targets(source) if targets else []
        columns = self.inputs.find_columns(source)
        encode = self.inputs.encode_scored if targets else self.inputs.encode
        for rows in read(source, columns + target_columns, self.inputs.rows_at_once):
            piece = encode(rows, columns, tally)
            if target_columns:
                piece["targets"] = self._targets(rows, target_columns)
            if target_columns and isinstance(self.target, TagTarget):
                _check_one_tag_a_word(rows, columns[0], target_columns[0])
                piece["targets"] = _at_word_starts(piece)
            yield len(rows), piece

    def find_targets(self, source: Source) -> list[str]:
        try:
            return self.target.find_columns(source) if self.target else []
        except UserError as error:
            raise _unlabelled(source, str(error)) from None

    def _targets(self, rows: Rows, columns: list[str]) -> np.ndarray:
        assert self.target is not None
        try:
            return self.target.encode(rows, columns)
        except UserError:
            if all(_is_blank(part, columns[0]) for part in read(rows.source, columns)):
                cause = f"Every label in {rows.source.name} is empty or -1."
                raise _unlabelled(rows.source, cause) from None
            raise

    def encode_prompt(self, text: str) -> list[int]:
        """The ids that generation starts from; through the chat template if trained with one."""
        return self._subwords().encode_prompt(text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without special tokens."""
        return self._subwords().tokens.backend.decode([int(token) for token in ids])

    def _subwords(self) -> TokenInput:
        if not isinstance(self.inputs, TokenInput):
            raise UserError("This model does not write text. Train one with task: causal_lm.")
        return self.inputs

    def attach(self, tokenizer: Callable[[], Any] | None) -> "Encoder":
        """Says how to load the Hugging Face tokenizer, should it be needed."""
        if isinstance(self.inputs, TokenInput):
            self.inputs.tokens.attach(tokenizer)
        return self

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILE_NAME).write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path, tokenizer: Callable[[], Any] | None = None) -> "Encoder":
        try:
            return cls.model_validate_json((folder / FILE_NAME).read_bytes()).attach(tokenizer)
        except (OSError, ValidationError) as error:
            raise UserError(
                f"{folder / FILE_NAME} is missing, damaged or from a newer jaxtrain. "
                "Copy the run folder again, or upgrade."
            ) from error


def _unlabelled(source: Source, cause: str) -> UserError:
    return UserError(
        f"{cause} An unlabelled split cannot be scored: leave it out of the config, and run "
        f"`jaxtrain predict RUN {source.name} --out predictions.csv` instead."
    )


def _is_blank(rows: Rows, column: str) -> bool:
    if rows.source.columns[column] == "array":
        values = rows.arrays(column)
        return bool(((values == -1) | (values != values)).all())
    return all(meaning(label) in ("", -1) for labels in lists(rows, column) for label in labels)


def _check_one_tag_a_word(rows: Rows, words: str, tags: str) -> None:
    for index, pair in enumerate(zip(lists(rows, words), lists(rows, tags), strict=True)):
        if len(pair[0]) != len(pair[1]):
            raise UserError(
                f"{rows.locate(index)}: there are {len(pair[0])} words but {len(pair[1])} tags. "
                "Give each word one tag."
            )


def _at_word_starts(piece: Columns) -> Ragged:
    starts = piece["word_starts"]
    assert isinstance(starts, Ragged)
    tags = np.full(len(starts.values), IGNORE, np.int32)
    tags[starts.values == 1] = np.asarray(piece["targets"])
    return Ragged(tags, starts.offsets)
