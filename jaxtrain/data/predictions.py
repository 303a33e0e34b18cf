"""Writing predictions: a row per input, as CSV, JSON Lines or Parquet."""

import csv
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.source import Source
from jaxtrain.data.sources.block import as_text
from jaxtrain.data.sources.numerals import is_number
from jaxtrain.data.submission import Sample
from jaxtrain.errors import JaxtrainError, UserError, did_you_mean

Columns = dict[str, Any]


@dataclass(frozen=True)
class Predictions:
    values: Sequence[Any] | np.ndarray
    """One entry a row: a label, a number, a list of labels or tags, or a vector."""
    probabilities: np.ndarray | None = None
    """`[rows, classes]`, in the order of `labels`."""
    labels: Sequence[Any] | None = None
    target_names: Sequence[str] = ()
    """What a vector's numbers are called, in regression on several outputs."""
    features: np.ndarray | None = None
    """`[rows, width]`."""


def check_request(
    out: Path,
    source: Source,
    keep: Sequence[str] = (),
    like: Path | None = None,
    *,
    labels: Sequence[Any] | None = None,
    target_names: Sequence[str] = (),
) -> None:
    """Refuses what `write_predictions` would, so that no model runs in vain."""
    _check_out(out, [*source.paths, *([like] if like else [])])
    _kept(source, keep)
    if like and keep:
        raise UserError("--like decides the columns, so --keep cannot add any. Leave one out.")
    if like:
        sample = Sample(like, source)
        if names := [str(name) for name in labels or target_names]:
            sample.outputs_for(names, one_column_fits=bool(labels))


def write_predictions(
    out: Path,
    source: Source,
    predictions: Predictions,
    *,
    keep: Sequence[str] = (),
    like: Path | None = None,
) -> None:
    _check_out(out, [*source.paths, *([like] if like else [])])
    if len(predictions.values) != len(source):
        counts = f"{len(predictions.values):,} predictions for {len(source):,} rows"
        raise JaxtrainError(f"There are {counts} of {source.name}.")
    suffix, exact = out.suffix.lower(), []
    if like:
        sample = Sample(like, source)
        columns = sample.filled(
            predictions.values,
            predictions.probabilities,
            [str(name) for name in predictions.labels or predictions.target_names],
        )
        exact = sample.id_columns
    else:
        columns = _read(source, _kept(source, keep), as_typed=suffix == ".csv")
        columns |= _outputs(predictions)
    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            _WRITERS[suffix](partial, columns, exact)
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise JaxtrainError(f"Cannot write {out}: {error.strerror or error}.") from None


def _check_out(out: Path, inputs: Sequence[Path]) -> None:
    if out.suffix.lower() not in _WRITERS or out.is_dir():
        raise UserError(f"--out: {out} must be a file that ends in .csv, .jsonl or .parquet.")
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise UserError(f"--out: writing {out} would overwrite an input. Choose another name.")
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"--out: {folder} is not a folder that can be written to.")


def _kept(source: Source, keep: Sequence[str]) -> list[str]:
    columns = ["path"] if source.layout == "images" else []
    for name in keep:
        column = source.find(name)
        if column is None:
            hint = did_you_mean(name, source.columns)
            raise UserError(f"--keep: {source.name} has no column {name!r}. {hint}")
        if re.fullmatch(r"prediction(_.+)?|probability_.+|features|feature_\d+", column):
            raise UserError(f"--keep: an output may be named {column!r} too. Rename that column.")
        if source.columns[column] == "image" and not _names_images(source, column):
            raise UserError(f"--keep: {column!r} holds pictures, which do not fit in a table.")
        columns.append(column)
    if source.layout == "table":
        images = [name for name, kind in source.columns.items() if kind == "image"]
        columns += [name for name in images if _names_images(source, name)]
    return list(dict.fromkeys(columns))


def _names_images(source: Source, column: str) -> bool:
    return isinstance(next(source.chunks([column])).values(column)[0], str | int | float)


def _read(source: Source, names: list[str], *, as_typed: bool) -> Columns:
    columns: Columns = {name: [] for name in names}
    for chunk in source.chunks(names) if names else ():
        for name in names:
            columns[name] += chunk.texts(name) if as_typed else chunk.values(name)
    return columns


def _outputs(predictions: Predictions) -> Columns:
    values, names = predictions.values, predictions.target_names
    if predictions.labels is None and isinstance(values[0], np.ndarray):
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.shape[1:] == (1,):
        values = values[:, 0]
    columns: Columns = {"prediction": values}
    if len(names) > 1 and predictions.probabilities is None:
        columns = dict(zip([f"prediction_{n}" for n in names], np.asarray(values).T, strict=True))
    if predictions.probabilities is not None:
        labels = predictions.labels or names or range(predictions.probabilities.shape[1])
        for label, column in zip(labels, predictions.probabilities.T, strict=True):
            columns[f"probability_{label}"] = column
    if predictions.features is not None:
        columns["features"] = predictions.features
    return columns


def _write_csv(path: Path, columns: Columns, exact: Collection[str]) -> None:
    flat = dict(_flattened(columns))
    with path.open("w", encoding="utf-8", newline="") as file:
        # With this line end the csv module quotes cells that hold either kind of break.
        writer = csv.writer(file, lineterminator="\r\n")
        writer.writerow(map(_csv_cell, flat))
        cells = (map(_csv_id if name in exact else _csv_cell, flat[name]) for name in flat)
        writer.writerows(zip(*cells, strict=True))


def _flattened(columns: Columns) -> Iterator[tuple[str, Any]]:
    for name, cells in columns.items():
        if isinstance(cells, np.ndarray) and cells.ndim > 1:
            for index, column in enumerate(cells.reshape(len(cells), -1).T):
                yield f"{name.removesuffix('s')}_{index}", column
        else:
            yield name, cells


def _csv_cell(cell: Any) -> str:
    if isinstance(cell, float | np.floating):
        return str(cell)
    if isinstance(cell, list | tuple):
        words = [as_text(item) for item in cell]
        cell = " ".join(words) if all(len(word.split()) == 1 for word in words) else words
    text = as_text(cell)
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not is_number(text) else text


def _csv_id(cell: str) -> str:
    # An id such as -x3Fq must reach Kaggle unchanged, and can call nothing in a spreadsheet.
    return cell if re.fullmatch(r"[\w.-]+", cell) else _csv_cell(cell)


def _write_jsonl(path: Path, columns: Columns, exact: Collection[str]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for row in zip(*columns.values(), strict=True):
            record = dict(zip(columns, map(_json_value, row), strict=True))
            file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")


def _json_value(cell: Any) -> Any:
    if isinstance(cell, float | np.floating):
        return float(str(cell)) if np.isfinite(cell) else None
    if isinstance(cell, np.ndarray | list | tuple):
        return [_json_value(item) for item in cell]
    return cell.item() if isinstance(cell, np.generic) else cell


def _write_parquet(path: Path, columns: Columns, exact: Collection[str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    arrays = {}
    for name, cells in columns.items():
        if isinstance(cells, np.ndarray) and cells.ndim > 1:
            cells = list(cells) if cells.ndim == 2 else cells.tolist()
        try:
            arrays[name] = pa.array(cells)
        except (pa.ArrowException, OverflowError):  # a kept column of mixed types
            arrays[name] = pa.array(map(as_text, cells))
    pq.write_table(pa.table(arrays), path)


_WRITERS: dict[str, Callable[[Path, Columns, Collection[str]], None]] = {
    ".csv": _write_csv,
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
}
