"""What every input and target encoder offers."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, BeforeValidator, ConfigDict, SerializeAsAny

from jaxtrain.data.cache import Store
from jaxtrain.data.dataset import IGNORE, ROW, Column, Dataset, Ragged
from jaxtrain.data.sources.base import Chunk, Source, column_key
from jaxtrain.data.sources.cells import as_text, is_missing
from jaxtrain.errors import UserError, did_you_mean

InputKind = Literal["array", "image", "audio", "tokens"]
Columns = dict[str, Column]


class Tally:
    """Notes the rows that encoding cut short, filled in or left out, so that any view of them can
    be counted. The store's `tally` gets a pair for each: an index into `events`, and the row."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.events: dict[tuple[str, str], int] = {}

    def truncated(self, rows: Chunk, flags: Iterable[bool]) -> None:
        self.note("truncated", "", rows, list(flags))

    def note(self, event: str, subject: str, rows: Chunk, flags: ArrayLike) -> None:
        """Say a cell is `missing` or `unseen`, a row is `dropped`, a clip has a `rate`."""
        self.note_rows((event, subject), rows.start + np.flatnonzero(flags))

    def dropped(self, reason: str, rows: Chunk, index: int) -> None:
        self.note_rows(("dropped", reason), np.array([rows.start + index]))

    def note_rows(self, event: tuple[str, str], rows: np.ndarray) -> None:
        """By their numbers in the source. One that is there twice counts twice."""
        if len(rows):
            number = np.full(len(rows), self.events.setdefault(event, len(self.events)))
            self._store.append("tally", np.stack([number, rows], axis=1).astype(np.uint32))


class Fitted(BaseModel):
    """Holds what it learned from train in its fields, and so is saved as JSON.

    An encoder names itself in a field `kind`, by which its class is found again.
    """

    model_config = ConfigDict(extra="forbid", defer_build=True)

    def warnings(self) -> Iterator[str]:
        """Where it may have read the data in another way than the user meant."""
        yield from ()


class InputEncoder(Fitted):
    input_kind: ClassVar[InputKind] = "array"
    reads_nested: ClassVar[bool] = False
    """Whether it makes sense of objects, and of lists of lists."""
    reads_any_column: ClassVar[bool] = False
    """Whether it has learned nothing that is particular to its columns."""
    columns: list[str]
    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def outputs(self) -> int:
        """The model's outputs, where the inputs hold their own targets."""
        return 0

    @property
    def answer_columns(self) -> list[str]:
        """Where the inputs hold their own targets, the column that a `y` stands for."""
        return []

    @property
    def rows_at_once(self) -> int:
        return min(max(2**22 // int(np.prod(self.shape)), 16), 8192)

    def part(self, stream: str) -> "InputEncoder":
        """The encoder that makes this stream, if it is made of several."""
        return self

    def each(self, function: Callable[["InputEncoder"], Any]) -> Any:
        """`function` of its one input, or a dict of that for each of several."""
        return function(self)

    def from_streams(self, streams: Mapping[str, Any]) -> Any:
        """What the model is called with: a lone stream, or a dict of several."""
        return streams if len(streams) > 1 else next(iter(streams.values()))

    def to_streams(self, inputs: Any) -> dict[str, Any]:
        return {"inputs": inputs}

    def find_columns(self, source: Source) -> list[str]:
        """This encoder's columns, by the names that `source` gives them."""
        if len(self.columns) == 1 and source.find(self.columns[0]) is None:
            taken = ("label", source.weights, *source.targets)
            others = [name for name in source.columns if name not in taken]
            only_choice = len(others) == 1 and source.columns[others[0]] != "number"
            if only_choice and _joins(others[0], self.columns[0]):
                raise UserError(
                    f"{source.name} was read as the one column {others[0]!r}. "
                    "Save it with the separator that data.separator names."
                )
            if others and (source.layout != "table" or only_choice):
                return others[:1]
        return [find_column(source, name, "data.inputs") for name in self.columns]

    def other_columns(self, source: Source) -> list[str]:
        """Those that it reads, if they were chosen by their roles and are not just train's."""
        return []

    def read_from(self, columns: list[str]) -> None:
        """Takes these columns of other files in place of its own."""
        if not self.reads_any_column or len(columns) != len(self.columns):
            raise UserError(
                f"data.inputs: this run reads {', '.join(self.columns[:12])}. "
                + (f"Name {len(self.columns)}." if self.reads_any_column else "Use those names.")
            )
        self.columns = columns

    def column_types(self) -> dict[str, str]:
        kinds = {"tokens": "text", "image": "image", "audio": "audio", "array": "number"}
        return dict.fromkeys(self.columns, kinds[self.input_kind])

    def usual_share(self, event: str, column: str) -> float | None:
        """Of train's cells that were `missing`, or new rows' that should be `unseen`; if known."""
        return None

    def show(self, example: np.ndarray) -> str:
        """An encoded example, or some tokens of one, in a form that a person can check."""
        low, high = example.min(), example.max()
        return f"{list(example.shape)} of {example.dtype}, from {low:g} to {high:g}"

    def scored_tokens(self, examples: Columns) -> Iterator[tuple[str, Ragged, Ragged]]:
        """For each stream of tokens to show: its name, its ids, and which the loss counts."""
        name = Dataset.of(examples).streams[-1]
        ids, targets = examples[name], examples.get("targets")
        assert isinstance(ids, Ragged)
        scored = targets.values != IGNORE if isinstance(targets, Ragged) else 0 * ids.values
        yield name, ids, Ragged(scored, ids.offsets)

    @abstractmethod
    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        """The examples to predict on. Unless each row gives one, they come with a `ROW` column."""

    def encode_scored(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        """The examples to train or evaluate on, for which rows may be left out."""
        return self.encode(rows, columns, tally)

    def count(self, examples: Columns, rows: Chunk, tally: Tally) -> None:
        """Notes what the encoded examples show of their rows."""

    def by_row(self, outputs: np.ndarray, examples: Dataset) -> np.ndarray:
        """A model's outputs for these examples, with those for the pieces of one input joined."""
        return outputs


class TargetEncoder(Fitted):
    columns: list[str]

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    def find_columns(self, source: Source) -> list[str]:
        # Arrays, image folders and `(x, y)` pairs all call their target `label`.
        fixed_names = source.layout != "table" or not source.paths
        if fixed_names and "label" in source.columns and source.find(self.columns[0]) is None:
            return ["label"]
        return [find_column(source, name, "data.target") for name in self.columns]

    def describe(self) -> str:
        return "number"

    def lacks_value(self, text: str, among_numbers: bool) -> bool:
        """Whether a row with this cell has no target, and so is left out."""
        return is_missing(text)

    @abstractmethod
    def encode(self, rows: Chunk, columns: list[str]) -> np.ndarray: ...

    def aligned(self, targets: np.ndarray, examples: Columns, rows: Chunk, tally: Tally) -> Column:
        """The encoded targets of `rows`, as a column of their `examples`."""
        return targets[np.asarray(examples[ROW]) - rows.start] if ROW in examples else targets


def _by_kind(saved: Any) -> Any:
    """The encoder that a dict describes. Any imported class will do, so a task can bring one."""
    if not isinstance(saved, dict):
        return saved
    for encoder in _subclasses(Fitted):
        kind = encoder.model_fields.get("kind")
        if kind and saved.get("kind") in get_args(kind.annotation):
            return encoder.model_validate(saved)
    raise ValueError(f"no encoder is of the kind {saved.get('kind')!r}")


def _subclasses(base: type[Fitted]) -> Iterator[type[Fitted]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


# For fields that are saved and loaded as whichever subclass they hold.
AnyInput = Annotated[SerializeAsAny[InputEncoder], BeforeValidator(_by_kind)]
AnyTarget = Annotated[SerializeAsAny[TargetEncoder], BeforeValidator(_by_kind)]


def _joins(header: str, name: str) -> bool:
    return column_key(name) in map(column_key, re.split(r"[,;|\t]", header))


def find_column(source: Source, name: str, key: str) -> str:
    if (found := source.find(name)) is not None:
        return found
    lack = f"{source.name} has no column {name!r} ({key})"
    if joined := next((c for c in source.columns if _joins(c, name)), None):
        raise UserError(
            f"{lack}, as {joined[:80]!r} was read as one. "
            "Check the file's separator, or set data.separator."
        )
    if source.layout == "text":
        raise UserError(
            f"{lack}, as it was read as running text. If it is a table, set data.separator."
        )
    raise UserError(f"{lack}. {did_you_mean(name, source.columns)}")


def texts(rows: Chunk, column: str) -> list[str]:
    """A column of texts. A list of words counts as one."""
    kind = rows.source.columns[column]
    if kind == "list":
        cells = rows.values(column)
        return [" ".join(map(str, c)) if isinstance(c, list | tuple) else as_text(c) for c in cells]
    if kind not in ("text", "number"):
        raise UserError(
            f"{rows.source.name}: this model reads text, but {column!r} holds {kind} cells. "
            "Check data.inputs and the task."
        )
    return rows.texts(column)


def cells(rows: Chunk, columns: list[str]) -> np.ndarray:
    """An array column as it is, or columns of numbers side by side."""
    kind = rows.source.columns[columns[0]]
    if kind == "array":
        return rows.arrays(columns[0])
    if kind == "list":
        try:
            return np.array(rows.values(columns[0]), np.float64)
        except (TypeError, ValueError):
            raise UserError(
                f"{rows.source.name}: every {columns[0]!r} must be a list of the same number of "
                "numbers. Pad the lists, or choose another column."
            ) from None
    if kind == "text" and len(columns) == 1 and is_row_of_numbers(rows.texts(columns[0])[0]):
        return _rows_of_numbers(rows, columns[0])
    return np.stack([rows.numbers(column) for column in columns], axis=1)


def is_row_of_numbers(text: str) -> bool:
    """As FER2013 keeps a picture in one cell: `70 80 82 ...`."""
    parts = text.split()
    return len(parts) >= 64 and all(part.isdecimal() and len(part) <= 3 for part in parts)


def _rows_of_numbers(rows: Chunk, column: str) -> np.ndarray:
    texts = rows.texts(column)
    values = np.empty((len(texts), len(texts[0].split())), np.float32)
    for index, text in enumerate(texts):
        try:
            values[index] = np.array(text.split(), np.float32).reshape(values.shape[1])
        except ValueError:
            raise UserError(
                f"{rows.locate(index)}: {column!r} is not {values.shape[1]:,} numbers, as in the "
                "rows before. Correct or remove the row."
            ) from None
    return values


def finite_float32(values: np.ndarray, rows: Chunk, what: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    bad = ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
    if bad.any():
        raise UserError(
            f"{rows.locate(bad.argmax())}: {what} has a missing (NaN), infinite or huge value. "
            "Fill it in, or remove the row."
        )
    return values


def exact_cast(values: np.ndarray, dtype: str, rows: Chunk) -> np.ndarray:
    """The values as integers of a type that must hold them all."""
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    if (wrong := (cast != values).reshape(len(values), -1).any(axis=1)).any():
        limits = np.iinfo(dtype)
        raise UserError(
            f"{rows.locate(wrong.argmax())}: expected whole numbers from {limits.min} to "
            f"{limits.max}, as in the training data. Give the values unscaled, with none missing."
        )
    return cast
