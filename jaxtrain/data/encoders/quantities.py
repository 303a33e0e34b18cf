"""Targets that are numbers: scaled for regression, or left alone for the user's own loss."""

import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Literal, TypeGuard

import numpy as np

from jaxtrain.data.encoders.amounts import NumberFormat
from jaxtrain.data.encoders.base import TargetEncoder, cells, exact_cast, finite_float32
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

_MOST_DECIMALS = 6
_MOST_SHIFT, _MOST_STRETCH = 3, 5
"""Past this many deviations, or this ratio of two, a target is taken for another quantity."""


class Moments:
    """The running mean, standard deviation and range of some columns, without their NaNs."""

    def __init__(self, width: int) -> None:
        self.count, self.mean, self._squares = np.zeros((3, width))
        self.low, self.high = np.full(width, np.inf), np.full(width, -np.inf)

    def add(self, values: np.ndarray) -> None:
        # Chan's update, which stays exact for large values such as timestamps.
        count = np.count_nonzero(~np.isnan(values), axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(count, 1)
        shift, weight = mean - self.mean, count / np.maximum(self.count + count, 1)
        self._squares += np.nansum((values - mean) ** 2, axis=0) + shift**2 * self.count * weight
        self.mean += shift * weight
        self.count += count
        self.low = np.fmin(self.low, np.fmin.reduce(values, axis=0, initial=np.inf))
        self.high = np.fmax(self.high, np.fmax.reduce(values, axis=0, initial=-np.inf))

    @property
    def varies(self) -> np.ndarray:
        return self._deviation() > 1e-12 * np.abs(self.mean)

    @property
    def std(self) -> np.ndarray:
        """1 for a constant column, so that dividing by it is safe."""
        return np.where(self.varies, self._deviation(), 1.0)

    def _deviation(self) -> np.ndarray:
        return np.sqrt(self._squares / np.maximum(self.count, 1))


class ScaledTarget(TargetEncoder):
    kind: Literal["scaled", "log1p"] = "scaled"
    """With `data.target_transform: log1p`, the mean and the deviation are of the logarithms."""
    mean: list[float]
    std: list[float]
    formats: list[NumberFormat] | None = None
    """For a table's columns of numbers."""

    @classmethod
    def fit(cls, train: Source, columns: list[str], log1p: bool = False) -> "ScaledTarget":
        target = cls(kind="log1p" if log1p else "scaled", columns=columns, mean=[], std=[])
        if train.layout == "table" and train.columns[columns[0]] in ("number", "text"):
            target.formats = [NumberFormat.of_column(train, name) for name in columns]
        moments = None
        for rows in read(train, columns):
            values = target._read(rows, columns)
            moments = moments or Moments(values.shape[1])
            moments.add(np.log1p(values) if log1p else values)
        assert moments is not None
        target.mean, target.std = moments.mean.tolist(), moments.std.tolist()
        return target

    @property
    def is_log(self) -> bool:
        return self.kind == "log1p"

    @property
    def outputs(self) -> int:
        return len(self.mean)

    def keeps_head_of(self, earlier: TargetEncoder | None) -> TypeGuard["ScaledTarget"]:
        return isinstance(earlier, ScaledTarget) and (
            (earlier.kind, earlier.columns, earlier.outputs)
            == (self.kind, self.columns, self.outputs)
        )

    def scaled_as(self, earlier: TargetEncoder | None) -> "ScaledTarget":
        """A head that is kept predicts what it did only under the scale that it learned."""
        if not self.keeps_head_of(earlier) or self.far_from(earlier):
            return self
        return self.model_copy(update={"mean": earlier.mean, "std": earlier.std})

    def far_from(self, earlier: "ScaledTarget") -> list[int]:
        shift = np.abs(np.subtract(self.mean, earlier.mean)) / earlier.std
        stretch = np.abs(np.log(np.divide(self.std, earlier.std)))
        return np.flatnonzero((shift > _MOST_SHIFT) | (stretch > np.log(_MOST_STRETCH))).tolist()

    def warnings(self) -> Iterator[str]:
        for column, each in zip(self.columns, self.formats or (), strict=False):
            yield from each.doubts(column)

    def describe(self) -> str:
        number = (self.formats or [NumberFormat()])[0].describe()
        return f"{number}, learned as log1p" if self.is_log else number

    def encode(self, rows: Chunk, columns: list[str]) -> np.ndarray:
        values = self._read(rows, columns)
        if values.shape[1] != self.outputs:
            raise UserError(
                f"{rows.source.name} has {values.shape[1]} targets a row, but the training data "
                f"has {self.outputs}. Give it the same ones."
            )
        return self.standardised(values).astype(np.float32)

    @property
    def output_names(self) -> list[str]:
        """For a saved head, which undoes the scaling and nothing else."""
        names = self.columns
        if len(names) != self.outputs:
            names = [f"{names[0]}_{index}" for index in range(self.outputs)]
        return [f"log1p({name})" for name in names] if self.is_log else names

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return ((np.log1p(values) if self.is_log else values) - self.mean) / self.std

    def in_units(self, standardised: np.ndarray) -> np.ndarray:
        return self.restored(standardised.astype(np.float64) * self.std + self.mean)

    def as_written(self, encoded: np.ndarray) -> np.ndarray:
        """Targets with the fewest decimals that encode the same: 3, and not 2.9999998."""
        values = self.in_units(encoded)
        unsettled = np.ones(self.outputs, bool)
        for decimals in range(_MOST_DECIMALS + 1):
            rounded = values.round(decimals) + 0.0  # Which turns -0 into 0.
            with np.errstate(all="ignore"):
                is_same = (self.standardised(rounded).astype(np.float32) == encoded).all(axis=0)
            values[:, is_same & unsettled] = rounded[:, is_same & unsettled]
            unsettled &= ~is_same
        return values

    def restored(self, learned: Any, library: ModuleType = np) -> Any:
        return library.expm1(learned) if self.is_log else learned

    def _read(self, rows: Chunk, columns: list[str]) -> np.ndarray:
        formats, are_cells = self.formats, rows.source.columns[columns[0]] in ("number", "text")
        if formats and are_cells and len(formats) == len(columns):
            values = np.stack([f.read(rows, c) for f, c in zip(formats, columns, strict=True)], 1)
        else:
            values = cells(rows, columns).astype(np.float64).reshape(len(rows), -1)
        finite_float32(values, rows, "the target")
        if self.is_log and (wrong := (values <= -1).any(axis=1)).any():
            raise UserError(
                f"{rows.locate(wrong.argmax())}: the target is {values[wrong.argmax()].min():g}, "
                "and log1p needs one above -1. Correct the row, or remove data.target_transform."
            )
        return values


def log1p_columns(output_names: list[str]) -> list[str] | None:
    """None unless these are the outputs of a head that learned logarithms."""
    found = [re.fullmatch(r"log1p\((.+)\)", name) for name in output_names]
    return [each[1] for each in found if each] if all(found) else None


class RawTarget(TargetEncoder):
    kind: Literal["raw"] = "raw"
    dtype: str
    size: int
    """The number of classes if the targets are whole numbers, else the last dimension."""

    @classmethod
    def fit(cls, source: Source, columns: list[str]) -> "RawTarget":
        whole, largest, shape = True, 0, ()
        for rows in read(source, columns):
            values = _raw(rows, columns)
            shape = values.shape[1:]
            if source.columns[columns[0]] == "array":
                whole &= values.dtype.kind != "f"
            else:
                typed_float = isinstance(rows.values(columns[0])[0], float | np.floating)
                whole &= not typed_float and bool((values == np.round(values)).all())
            whole &= bool(np.abs(values.astype(np.float64)).max() < 2**31)
            largest = max(largest, int(values.max())) if whole else 0
        size = shape[-1] if shape else largest + 1
        return cls(columns=columns, dtype="int32" if whole else "float32", size=size)

    @property
    def outputs(self) -> int:
        return self.size

    def lacks_value(self, text: str, among_numbers: bool) -> bool:
        return False

    def encode(self, rows: Chunk, columns: list[str]) -> np.ndarray:
        values = _raw(rows, columns)
        as_floats = finite_float32(values, rows, "the target")
        return as_floats if self.dtype == "float32" else exact_cast(values, self.dtype, rows)


def _raw(rows: Chunk, columns: list[str]) -> np.ndarray:
    single = len(columns) == 1 and rows.source.columns[columns[0]] == "number"
    return rows.numbers(columns[0]) if single else cells(rows, columns)
