"""Targets that are numbers: scaled for regression, or left alone for the user's own loss."""

from typing import Literal

import numpy as np

from jaxtrain.data.encoders.base import TargetEncoder, cells, finite_float32
from jaxtrain.data.source import Source
from jaxtrain.data.splits import Rows, read
from jaxtrain.errors import UserError


class Moments:
    """The running mean and standard deviation of some columns, without their NaNs."""

    def __init__(self, width: int) -> None:
        self.count, self.mean, self._squares = np.zeros((3, width))

    def add(self, values: np.ndarray) -> None:
        # Chan's update, which stays exact for large values such as timestamps.
        count = np.count_nonzero(~np.isnan(values), axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(count, 1)
        shift, weight = mean - self.mean, count / np.maximum(self.count + count, 1)
        self._squares += np.nansum((values - mean) ** 2, axis=0) + shift**2 * self.count * weight
        self.mean += shift * weight
        self.count += count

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
    kind: Literal["scaled"] = "scaled"
    mean: list[float]
    std: list[float]

    @classmethod
    def fit(cls, train: Source, columns: list[str]) -> "ScaledTarget":
        moments = None
        for rows in read(train, columns):
            values = _quantities(rows, columns)
            moments = moments or Moments(values.shape[1])
            moments.add(values)
        assert moments is not None
        return cls(columns=columns, mean=moments.mean.tolist(), std=moments.std.tolist())

    @property
    def outputs(self) -> int:
        return len(self.mean)

    def encode(self, rows: Rows, columns: list[str]) -> np.ndarray:
        values = _quantities(rows, columns)
        if values.shape[1] != self.outputs:
            raise UserError(
                f"{rows.source.name} has {values.shape[1]} targets a row, but the training data "
                f"has {self.outputs}. Give it the same ones."
            )
        return ((values - self.mean) / self.std).astype(np.float32)


def _quantities(rows: Rows, columns: list[str]) -> np.ndarray:
    values = cells(rows, columns).astype(np.float64).reshape(len(rows), -1)
    finite_float32(values, rows, "the target")
    return values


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
                whole = values.dtype.kind != "f"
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

    def encode(self, rows: Rows, columns: list[str]) -> np.ndarray:
        values = _raw(rows, columns)
        as_floats = finite_float32(values, rows, "the target")
        return as_floats if self.dtype == "float32" else exact_cast(values, self.dtype, rows)


def _raw(rows: Rows, columns: list[str]) -> np.ndarray:
    single = len(columns) == 1 and rows.source.columns[columns[0]] == "number"
    return rows.numbers(columns[0]) if single else cells(rows, columns)


def exact_cast(values: np.ndarray, dtype: str, rows: Rows) -> np.ndarray:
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
