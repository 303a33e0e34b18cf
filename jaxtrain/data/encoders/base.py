"""What a model asks of its data, and what every input and target encoder offers."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from jaxtrain.data.dataset import Column
from jaxtrain.data.source import Source, column_key
from jaxtrain.data.splits import Rows
from jaxtrain.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from jaxtrain.data.encoders.encoder import Encoder

InputKind = Literal["array", "image", "tokens"]
Columns = dict[str, Column]


@dataclass(frozen=True)
class ModelNeeds:
    """What the model can read."""

    reads: Literal["anything", "numbers", "images", "words", "subwords", "tokenizer"]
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
    labels: list[str] | None = None
    """The checkpoint's labels in id order, which is kept if the data has the same ones."""
    earlier: Encoder | None = None
    """The encoder of the run whose weights the model starts from. Its inputs are not refitted."""


@dataclass
class Tally:
    """What encoding did to a split, for the data report."""

    truncated: int = 0
    missing: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)


class Fitted(BaseModel):
    """Holds what it learned from train in its fields, and so is saved as JSON."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class InputEncoder(Fitted):
    input_kind: ClassVar[InputKind] = "array"
    columns: list[str]
    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def rows_at_once(self) -> int:
        return min(max(2**22 // int(np.prod(self.shape)), 16), 8192)

    def find_columns(self, source: Source) -> list[str]:
        """This encoder's columns, by the names that `source` gives them."""
        if len(self.columns) == 1 and source.find(self.columns[0]) is None:
            others = [name for name in source.columns if name != "label"]
            only_choice = len(others) == 1 and source.columns[others[0]] != "number"
            if only_choice and _joins(others[0], self.columns[0]):
                raise UserError(
                    f"{source.name} was read as the one column {others[0]!r}. "
                    "Save it with the separator that data.separator names."
                )
            if others and (source.layout != "table" or only_choice):
                return others[:1]
        return [find_column(source, name, "data.inputs") for name in self.columns]

    @abstractmethod
    def encode(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        """One example for each row."""

    def encode_scored(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        """Examples to train or evaluate on, for which rows may be cut up or left out."""
        return self.encode(rows, columns, tally)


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

    @abstractmethod
    def encode(self, rows: Rows, columns: list[str]) -> np.ndarray: ...


def _joins(header: str, name: str) -> bool:
    return column_key(name) in map(column_key, re.split(r"[,;|\t]", header))


def find_column(source: Source, name: str, key: str) -> str:
    found = source.find(name)
    if found is None:
        raise UserError(
            f"{source.name} has no column {name!r} ({key}). {did_you_mean(name, source.columns)}"
        )
    return found


def cells(rows: Rows, columns: list[str]) -> np.ndarray:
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
    return np.stack([rows.numbers(column) for column in columns], axis=1)


def finite_float32(values: np.ndarray, rows: Rows, what: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    bad = ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
    if bad.any():
        raise UserError(
            f"{rows.locate(bad.argmax())}: {what} has a missing (NaN) or infinite value. "
            "Fill it in, or remove the row."
        )
    return values
