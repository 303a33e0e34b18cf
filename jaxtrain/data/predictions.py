"""Writing predictions: a row per input, as CSV, JSON Lines or Parquet."""

import csv
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.cells import as_text, is_number
from jaxtrain.data.sources.files import File
from jaxtrain.data.sources.table import READERS
from jaxtrain.data.splits import Subset
from jaxtrain.data.submission import SampleSubmission, read_cells
from jaxtrain.errors import JaxtrainError, UserError, did_you_mean

logger = logging.getLogger(__name__)

Columns = dict[str, Any]
_OUTPUT_NAME = re.compile(
    r"prediction(_.+)?|probability_.+|features|feature_\d+|score|similarity", re.DOTALL
)
_SIGNS = ("=", "+", "-", "@")
_RUNS_IN_A_SPREADSHEET = re.compile(r"(?s)\s*([-+@=].*([^\W\d][\w.]*\s*\(|\|.*!)|=.*\w[-+*/^&])")
"""A call of a function or of another program, or a sum. `-ve` and `=<` only show as errors."""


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
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Further columns, by name."""
    positive: int = 1
    """Of two `labels`, the one whose probability a single column means."""

    @classmethod
    def joined(cls, blocks: Iterable["Predictions"], probabilities: bool) -> "Predictions":
        """Keeps the `probabilities` only if asked to, since they may be most of the memory."""
        parts = [block if probabilities else replace(block, probabilities=None) for block in blocks]

        def whole(pieces: list[Any]) -> Any:
            if isinstance(pieces[0], list):
                return [item for piece in pieces for item in piece]
            if isinstance(pieces[0], tuple):  # A user's model may give several outputs.
                return tuple(whole([*each]) for each in zip(*pieces, strict=True))
            if isinstance(pieces[0], dict):
                return {key: whole([piece[key] for piece in pieces]) for key in pieces[0]}
            return None if pieces[0] is None else np.concatenate(pieces)

        names = "values", "probabilities", "features"
        fields = {name: whole([getattr(part, name) for part in parts]) for name in names}
        extras = {name: whole([part.extras[name] for part in parts]) for name in parts[0].extras}
        return replace(parts[0], **fields, extras=extras)


class PredictionFile:
    """A request to write predictions. Making one refuses what it can, before any model runs."""

    def __init__(
        self,
        out: Path,
        source: Source,
        keep: Sequence[str] = (),
        like: Path | None = None,
        *,
        labels: Sequence[Any] | None = None,
        target_names: Sequence[str] = (),
        has_probabilities: bool = False,
        vector_width: int = 0,
    ) -> None:
        """`vector_width` is that of an embedding, where that is all that is predicted."""
        source = source.with_index() if keep or like else source
        self._suffix, self._source, self._kept = out.suffix.lower(), source, _kept(source, keep)
        if self._suffix not in (".csv", ".jsonl", ".parquet") or out.is_dir():
            raise UserError(f"--out: {out} must be a file that ends in .csv, .jsonl or .parquet.")
        if like and keep:
            raise UserError("--like decides the columns, so --keep cannot add any. Leave one out.")
        self._sample = SampleSubmission(like, source) if like else None
        self._has_probabilities, self._vector_width = has_probabilities, vector_width
        self._has_many_classes = len(labels or ()) > 2
        if self._sample and (names := [str(name) for name in labels or target_names]):
            self._sample.outputs_for(names, one_column_fits=bool(labels))

    def is_earlier_output(self, path: Path) -> bool:
        """It has our columns; or, for a submission, the sample's columns and ids."""
        try:
            reader = READERS[self._suffix](File(path), ReadOptions(header=1, separator=","))
            names = list(cells := next(reader.blocks()).cells)
            # Others write the same columns, but seldom with our line ends.
            is_csv = self._suffix == ".csv"
            has_our_ends = is_csv and b"\r\n" in File(path).head()
            if self._sample and names == list(self._sample.cells):
                earlier, sample = read_cells(path), self._sample
                has_ids = all(earlier[name] == sample.cells[name] for name in sample.id_columns)
                return has_ids and (has_our_ends or not is_csv)
        except (UserError, StopIteration):
            return False
        # Ours come after any that were kept.
        ours = list(takewhile(_OUTPUT_NAME.fullmatch, reversed(names)))
        has_probabilities = any(name.startswith("probability_") for name in ours)
        is_alike = has_our_ends if is_csv else not self._has_probabilities
        if width := self._vector_width:  # Others write features too, but seldom just as many.
            first = cells["features"][0] if "features" in ours else None
            is_as_wide = hasattr(first, "__len__") and len(first) == width  # type: ignore[arg-type]
            return is_alike and (is_as_wide or ours[:1] == [f"feature_{width - 1}"])
        has_prediction = any(name.startswith("prediction") for name in ours)
        return has_prediction and (has_probabilities or is_alike)

    def write(self, path: Path, blocks: Iterable[Predictions]) -> None:
        sample = self._sample
        tables = [self._filled(sample, blocks)] if sample else self._beside_kept(blocks)
        if self._suffix == ".csv":
            write_csv(path, tables, _cell_text if sample else _guarded)
        elif self._suffix == ".jsonl":
            _write_jsonl(path, tables)
        else:
            _write_parquet(path, tables)

    def _filled(self, sample: SampleSubmission, blocks: Iterable[Predictions]) -> Columns:
        whole = Predictions.joined(blocks, not self._has_many_classes or len(sample.outputs) > 1)
        self._check_count(len(whole.values))
        names = [str(name) for name in whole.labels or whole.target_names]
        values = whole.extras.get("similarity", whole.values)
        columns = sample.filled(values, whole.probabilities, names, whole.positive)
        for name in sample.outputs if self._suffix == ".csv" else ():
            if isinstance(columns[name], list):
                columns[name] = _safe_to_submit(columns[name], are_labels=bool(whole.labels))
        return columns

    def _beside_kept(self, blocks: Iterable[Predictions]) -> Iterator[Columns]:
        kept, done = _read(self._source, self._kept, as_typed=self._suffix == ".csv"), 0
        if self._suffix == ".parquet":  # One block alone may not show a column's type.
            kept = {name: _to_arrow(cells) for name, cells in kept.items()}
        for block in blocks:
            if name := min(kept.keys() & block.extras.keys(), default=None):
                raise UserError(f"--keep: an output is named {name!r} too. Rename that column.")
            rows, done = slice(done, done + len(block.values)), done + len(block.values)
            outputs = _outputs(block)
            if self._suffix == ".parquet" and block.labels and isinstance(block.values[0], list):
                outputs["prediction"] = _to_arrow([block.labels[:1], *block.values])[1:]
            yield {name: cells[rows] for name, cells in kept.items()} | outputs
        self._check_count(done)

    def _check_count(self, count: int) -> None:
        if count != len(self._source):
            counts = f"{count:,} predictions for {len(self._source):,} rows"
            raise JaxtrainError(f"There are {counts} of {self._source.name}.")


def write_scored(
    path: Path, rows: Subset, targets: Sequence[str], predictions: Predictions, folds: Any = None
) -> None:
    """Held-out rows as CSV: each one's number, any fold, its target, any file, and its outputs."""
    numbers = rows.source.rows[rows.rows] if isinstance(rows.source, Subset) else rows.rows
    columns: Columns = {"row": numbers.tolist()}
    if folds is not None:
        columns["fold"] = folds.tolist()
    outputs = _outputs(predictions)
    if predictions.probabilities is not None:  # A row whose output is not a number has no class.
        pairs = zip(predictions.values, np.isnan(predictions.probabilities).any(1), strict=True)
        outputs["prediction"] = ["" if is_nan else value for value, is_nan in pairs]
    loss = "the predictions lack their targets, and number its rows as they were"
    beside = rows.unless_changed(lambda: _beside_scored(rows, targets), loss) or {}
    for name, cells in beside.items():
        is_taken = name in ("row", "fold") or name in outputs
        columns[f"target_{name}" if is_taken else name] = cells
    write_csv(path, [columns | outputs])


def _beside_scored(rows: Subset, targets: Sequence[str]) -> Columns:
    named = [*filter(None, map(rows.find, targets))] or [*{"label"} & rows.columns.keys()]
    columns: dict[str, Any] = {}
    for name in dict.fromkeys(named + _kept(rows, ())):
        if rows.columns[name] == "array":
            columns[name] = np.concatenate([chunk.arrays(name) for chunk in rows.chunks([name])])
        else:
            columns |= _read(rows, [name], as_typed=rows.columns[name] != "list")
    return columns


def read_scored(path: Path, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The row numbers in such a file, and its last columns: the probabilities, or the values."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            header, *lines = csv.reader(file)
        if header[0] == "row" and all(map(_OUTPUT_NAME.fullmatch, header[-outputs:])):
            rows = np.array([int(line[0]) for line in lines])
            return rows, np.array([line[len(header) - outputs :] for line in lines], np.float64)
    except (OSError, ValueError, IndexError, csv.Error):
        pass
    raise JaxtrainError(f"{path} is missing or damaged. Delete it, and run the same command.")


def _kept(source: Source, keep: Sequence[str]) -> list[str]:
    columns = ["path"] if source.layout == "images" else []
    for name in keep:
        column = source.find(name)
        if column is None:
            hint = did_you_mean(name, source.columns)
            raise UserError(f"--keep: {source.name} has no column {name!r}. {hint}")
        if _OUTPUT_NAME.fullmatch(column) and column not in ("score", "similarity"):
            raise UserError(f"--keep: an output may be named {column!r} too. Rename that column.")
        if source.columns[column] in ("image", "audio") and not names_files(source, column):
            held = "pictures" if source.columns[column] == "image" else "recordings"
            raise UserError(f"--keep: {column!r} holds {held}, which do not fit in a table.")
        columns.append(column)
    if source.layout == "table":
        columns += [name for name in source.columns if names_files(source, name)]
    return list(dict.fromkeys(columns))


def names_files(source: Source, column: str) -> bool:
    """Whether it holds the names of images or audio, rather than their content."""
    if source.columns[column] not in ("image", "audio"):
        return False
    return isinstance(next(source.chunks([column])).values(column)[0], str | int | float)


def _read(source: Source, names: list[str], *, as_typed: bool) -> Columns:
    columns: Columns = {name: [] for name in names}
    for chunk in source.chunks(names) if names else ():
        for name in names:
            columns[name] += chunk.texts(name) if as_typed else chunk.values(name)
    return columns


def _outputs(predictions: Predictions) -> Columns:
    values, names = predictions.values, predictions.target_names
    if not isinstance(values, list | np.ndarray):
        raise UserError("A file holds one output, and this model has several. Use run.predict.")
    if predictions.labels is None and isinstance(values[0], np.ndarray):
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.shape[1:] == (1,):
        values = values[:, 0]
    columns: Columns = {} if values is predictions.features else {"prediction": values}
    if len(names) > 1 and predictions.probabilities is None:
        columns = dict(zip([f"prediction_{n}" for n in names], np.asarray(values).T, strict=True))
    if predictions.probabilities is not None:
        labels = predictions.labels or names or range(predictions.probabilities.shape[1])
        for label, column in zip(labels, predictions.probabilities.T, strict=True):
            columns[f"probability_{label}"] = column
    columns |= predictions.extras
    if predictions.features is not None:
        columns["features"] = predictions.features
    return columns


def _cell_text(cell: Any) -> str:
    if isinstance(cell, float | np.floating):
        return str(cell)
    if isinstance(cell, list | tuple):
        words = [as_text(item) for item in cell]
        cell = " ".join(words) if all(len(word.split()) == 1 for word in words) else words
    return as_text(cell)


def _guarded(cell: Any) -> str:
    """After a `'`, a spreadsheet shows what it would otherwise take for a formula."""
    text = _cell_text(cell)
    is_signed = text.lstrip().startswith(_SIGNS) and text.strip() not in _SIGNS
    is_formula = is_signed or text.startswith(("\t", "\r"))
    is_plain = not is_formula or isinstance(cell, float | np.floating) or is_number(text)
    return text if is_plain else f"'{text}"


def _safe_to_submit(cells: list[Any], are_labels: bool) -> list[str]:
    """A label with a `'` would be scored as wrong. One stray answer must not cost all the rest."""
    texts = [_cell_text(cell) for cell in cells]
    unsafe = set(filter(_RUNS_IN_A_SPREADSHEET.match, texts))
    if unsafe and are_labels:
        raise UserError(
            f"--like writes labels exactly, and a spreadsheet would run {min(unsafe)!r} as a "
            "function. Rename that label in the training data, or write .jsonl or .parquet."
        )
    if unsafe:
        logger.warning("Answers that a spreadsheet would run get a leading ': %r.", min(unsafe))
    return [f"'{text}" if text in unsafe else text for text in texts]


def write_csv(path: Path, blocks: Iterable[Columns], text: Callable[[Any], str] = _guarded) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        # With this line end the csv module quotes cells that hold either kind of break.
        writer = csv.writer(file, lineterminator="\r\n")
        for number, columns in enumerate(blocks):
            flat = dict(_flattened(columns))
            if not number:
                writer.writerow(map(text, flat))
            writer.writerows(zip(*(map(text, cells) for cells in flat.values()), strict=True))


def _flattened(columns: Columns) -> Iterator[tuple[str, Any]]:
    for name, cells in columns.items():
        if isinstance(cells, np.ndarray) and cells.ndim > 1:
            for index, column in enumerate(cells.reshape(len(cells), -1).T):
                yield f"{name.removesuffix('s')}_{index}", column
        else:
            yield name, cells


def _write_jsonl(path: Path, blocks: Iterable[Columns]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for columns in blocks:
            for row in zip(*columns.values(), strict=True):
                record = dict(zip(columns, map(_json_value, row), strict=True))
                file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")


def _json_value(cell: Any) -> Any:
    if isinstance(cell, float | np.floating):
        return float(str(cell)) if np.isfinite(cell) else None
    if isinstance(cell, np.ndarray | list | tuple):
        return [_json_value(item) for item in cell]
    return cell.item() if isinstance(cell, np.generic) else cell


def _write_parquet(path: Path, blocks: Iterable[Columns]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = (pa.table({name: _to_arrow(cells) for name, cells in each.items()}) for each in blocks)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))


def _to_arrow(cells: Any) -> Any:
    import pyarrow as pa

    if isinstance(cells, np.ndarray) and cells.ndim > 1:
        cells = list(cells) if cells.ndim == 2 else cells.tolist()
    try:
        return cells if isinstance(cells, pa.Array) else pa.array(cells)
    except (pa.ArrowException, OverflowError):  # a kept column of mixed types
        return pa.array(map(as_text, cells))
