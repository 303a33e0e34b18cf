"""An input encoder and a target encoder: together they prepare the user's data for the model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from jaxtrain.config.schema import NEW_TOKENS, GenerationConfig
from jaxtrain.data.cache import Store
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.base import AnyInput, AnyTarget, Columns, Fitted, InputKind, Tally
from jaxtrain.data.encoders.features import FeatureInput
from jaxtrain.data.encoders.format_1 import TableInput
from jaxtrain.data.encoders.labels import Label, MultiLabelTarget, lists, meaning
from jaxtrain.data.encoders.language import LanguageInput
from jaxtrain.data.encoders.subwords import Subwords
from jaxtrain.data.encoders.text import WrittenTarget
from jaxtrain.data.progress import with_progress
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.splits import Subset, read
from jaxtrain.errors import UserError
from jaxtrain.versions import check_version

FILE_NAME = "preprocessing.json"
NO_TARGET = "there is no target"


class _Versioned(BaseModel):
    """All that can be read of any version's file."""

    format_version: int = 1


class Encoder(Fitted):
    format_version: Literal[1, 2] = 2
    inputs: AnyInput
    target: AnyTarget | None
    left_out: dict[str, str] = Field(default_factory=dict)
    """Why each other column of train is not used."""

    @property
    def input_kind(self) -> InputKind:
        return self.inputs.input_kind

    @property
    def input_shape(self) -> tuple[int, ...]:
        """One example's shape; `(max_length,)` for tokens."""
        return self.inputs.shape

    @property
    def input_names(self) -> list[str]:
        return self.inputs.columns

    @property
    def target_names(self) -> list[str]:
        return self.target.columns if self.target else []

    @property
    def outputs(self) -> int:
        """The number of classes, targets or tokens that the model scores; 0 with no target."""
        return (self.target or self.inputs).outputs

    @property
    def labels(self) -> list[Label] | None:
        """The user's own labels, in id order."""
        return getattr(self.target, "labels", None)

    @property
    def written(self) -> WrittenTarget | None:
        """The target, if it is a text for a decoder to write."""
        return self.target if isinstance(self.target, WrittenTarget) else None

    @property
    def multi_label(self) -> bool:
        return isinstance(self.target, MultiLabelTarget)

    @property
    def target_mean(self) -> np.ndarray:
        """An output in the user's units is `output * target_std + target_mean`."""
        return np.array(getattr(self.target, "mean", [0]), np.float64)

    @property
    def target_std(self) -> np.ndarray:
        return np.array(getattr(self.target, "std", [1]), np.float64)

    @property
    def vocabulary_size(self) -> int:
        return self.outputs if self.written else getattr(self.inputs, "vocabulary_size", 0)

    @property
    def end_ids(self) -> list[int]:
        """The tokens at which generation stops."""
        return getattr(self.written or self.inputs, "end_ids", [])

    def max_new_tokens(self, settings: GenerationConfig) -> int:
        """The longest answer that is scored."""
        return settings.max_new_tokens or (self.written.max_length if self.written else NEW_TOKENS)

    def reading(self, source: Source) -> Source:
        """A source as this encoder's training data was read."""
        source.inputs = self.input_names
        source = source.of_examples_like(self.inputs.each(lambda part: part.shape))
        if self.format_version > 1:
            source = self.as_inherited(source)
        elif self.input_kind == "image" and source.layout == "table":
            source = source.decoded_as_format_1()  # Its pictures are found by today's rules.
        else:
            source = source.in_format_1()
        if "label" not in self.input_names:  # Format 1 could take y for an input.
            source = source.with_targets(self.target_names or self.inputs.answer_columns)
        return self.matched(source)

    def as_inherited(self, source: Source) -> Source:
        """A table's inputs keep their format 1 in every run that starts from theirs."""
        is_old = isinstance(self.inputs, TableInput) and source.layout == "table" and source.paths
        return source.in_format_1() if is_old else source

    def matched(self, source: Source) -> Source:
        """An array for a model of a table, or the reverse, is matched by position."""
        if isinstance(self.inputs, FeatureInput):
            return source.matched_to(self.input_names)
        return source.matched_to(None) if self.input_names == ["inputs"] else source

    def encode(
        self, source: Source, *, targets: bool
    ) -> tuple[Dataset, dict[tuple[str, str], int]]:
        """The examples, and the count of each `Tally` event. Only `targets` drops rows."""
        counts = {}
        if targets and self.target:
            rows = rows_with_targets(source, self._find_targets(source), self.target.lacks_value)
            if rows is not None:
                counts["dropped", NO_TARGET], source = len(source) - len(rows), Subset(source, rows)
        with Store() as store:
            tally = Tally(store)
            dataset = Dataset.of(self.write(source, store, tally, targets), source)
            totals = np.bincount(store.arrays("tally")["tally"][:, 0]) if tally.events else ()
        return dataset, counts | dict(zip(tally.events, map(int, totals), strict=True))

    def warnings(self) -> Iterator[str]:
        if self.format_version > 1:
            for part in filter(None, (self.inputs, self.target)):
                yield from part.warnings()

    def write(self, source: Source, store: Store, tally: Tally, targets: bool) -> Columns:
        """Stores the columns under `examples`, and returns them."""
        if not len(source):
            raise UserError(f"{source.name} has no rows.")
        title, pieces = f"Preparing {source.name}", self._pieces(source, tally, targets)
        columns = store.write("examples", with_progress(pieces, title, len(source)))
        if not any(map(len, columns.values())):
            raise no_examples(source, [name for kind, name in tally.events if kind == "dropped"])
        return columns

    def targets(self, source: Source) -> Iterator[Columns]:
        """The targets alone, in pieces, where each row has one."""
        columns = self._find_targets(source)
        return ({"targets": self._targets(rows, columns)} for rows in read(source, columns))

    def _pieces(self, source: Source, tally: Tally, targets: bool) -> Iterator[tuple[int, Columns]]:
        if targets and source.layout == "text" and isinstance(self.inputs, LanguageInput):
            yield from self.inputs.blocks(source)
            return
        target_columns = self._find_targets(source) if targets else []
        columns = self.inputs.find_columns(source)
        reads_nested = self.inputs.reads_nested or self.input_kind == "array"
        for name in columns:
            if self.format_version > 1 and not reads_nested and source.about(name).is_nested:
                raise UserError(
                    f"{source.name}: {name!r} holds objects or lists of lists, which are not text. "
                    "Name another column in data.inputs. For chats, set task: causal_lm, and give "
                    "each turn a role and content."
                )
        encode = self.inputs.encode_scored if targets else self.inputs.encode
        for rows in read(source, columns + target_columns, self.inputs.rows_at_once):
            piece = encode(rows, columns, tally)
            self.inputs.count(piece, rows, tally)
            if self.target and targets:
                encoded = self._targets(rows, target_columns)
                piece["targets"] = self.target.aligned(encoded, piece, rows, tally)
            yield len(rows), piece

    def _find_targets(self, source: Source) -> list[str]:
        try:
            return self.target.find_columns(source) if self.target else []
        except UserError as error:
            raise _unlabelled(source, str(error)) from None

    def _targets(self, rows: Chunk, columns: list[str]) -> np.ndarray:
        assert self.target is not None
        try:
            return self.target.encode(rows, columns)
        except UserError:
            if all(_is_blank(part, columns[0]) for part in read(rows.source, columns)):
                cause = f"Every label in {rows.source.name} is empty or -1."
                raise _unlabelled(rows.source, cause) from None
            raise

    def attach(self, tokenizer: Callable[[], Any] | None) -> "Encoder":
        """Says how to load the Hugging Face tokenizer, should it be needed."""
        for part in (self.inputs, self.target):
            if isinstance(tokens := getattr(part, "tokens", None), Subwords):
                tokens.attach(tokenizer)
        return self

    def files(self) -> dict[str, bytes]:
        return {FILE_NAME: self.model_dump_json().encode()}

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILE_NAME).write_bytes(self.files()[FILE_NAME])

    @classmethod
    def load(cls, folder: Path, tokenizer: Callable[[], Any] | None = None) -> "Encoder":
        file = folder / FILE_NAME
        try:
            text = file.read_bytes()
            newest = cls.model_fields["format_version"].default
            check_version(_Versioned.model_validate_json(text).format_version, file, newest)
            return cls.model_validate_json(text).attach(tokenizer)
        except (OSError, ValidationError) as error:
            raise UserError(
                f"{file} is missing, damaged or from a newer jaxtrain. "
                "Copy the run folder again, or upgrade."
            ) from error


@dataclass(frozen=True)
class ModelNeeds:
    """What the model can read."""

    reads: Literal["anything", "numbers", "images", "audio", "words", "subwords", "tokenizer"]
    """`anything` is the user's own module. `words` and `subwords` learn a vocabulary from train;
    `tokenizer` uses a Hugging Face one."""
    vocabulary: int | None = None
    tokenizer: Callable[[], Any] | None = None
    """Loads a transformers tokenizer. It is slow, and so is not called when the data is cached."""
    tokenizer_id: str = ""
    """Identifies the tokenizer in the cache key."""
    max_positions: int | None = None
    token_types: bool = False
    image_processor: dict[str, Any] | None = None
    """The checkpoint's `preprocessor_config.json`."""
    generation: dict[str, Any] | None = None
    """An encoder-decoder's special tokens, by transformers' names."""
    max_samples: int = 0
    """The longest clip that it takes at once."""
    labels: list[str] | None = None
    """The checkpoint's labels in id order, which is kept if the data has the same ones."""
    sentences: dict[str, Any] | None = None
    """For an embedding model, the checkpoint's `SentenceSettings`."""
    earlier: Encoder | None = None
    """The encoder of the run whose weights a built-in model, or the user's own, starts from."""
    tuned_with: Encoder | None = None
    """The same for a Hugging Face model, whose inputs are always fitted anew."""
    earlier_task: str | None = None
    """The task of either."""
    format_version: Literal[1, 2] = 2
    """1 fits the encoder again for a run of that format which has lost its own."""

    @property
    def started_from(self) -> Encoder | None:
        """The earlier run's encoder, whatever the kind of model."""
        return self.earlier or self.tuned_with


def rows_with_targets(
    source: Source, columns: list[str], lacks_value: Callable[[str, bool], bool]
) -> np.ndarray | None:
    """None if every row has them; or if none has, which encoding will report."""
    gaps = [name for name in columns if source.about(name).has_gaps]
    gaps = [name for name in gaps if source.columns[name] in ("number", "text")]
    if not gaps or source.layout != "table":
        return None
    lacks = np.zeros(len(source), bool)
    for rows in read(source, gaps):
        for name in gaps:
            texts, among_numbers = rows.texts(name), source.columns[name] == "number"
            blanks = {text for text in set(texts) if lacks_value(text, among_numbers)}
            lacks[rows.start : rows.start + len(rows)] |= [text in blanks for text in texts]
    return np.flatnonzero(~lacks) if lacks.any() and not lacks.all() else None


def no_examples(source: Source, reasons: Iterable[str]) -> UserError:
    cause = " or ".join(reasons) or "the text is too short"
    return UserError(f"{source.name} gives no examples: {cause}.")


def _unlabelled(source: Source, cause: str) -> UserError:
    return UserError(
        f"{cause} An unlabelled split cannot be scored: leave it out of the config, and run "
        f"`jaxtrain predict RUN {source.name} --out predictions.csv` instead."
    )


def _is_blank(rows: Chunk, column: str) -> bool:
    if rows.source.columns[column] == "array":
        values = rows.arrays(column)
        return bool(((values == -1) | (values != values)).all())
    return all(meaning(label) in ("", -1) for labels in lists(rows, column) for label in labels)
