"""Filling in a Kaggle sample submission: its columns, its ids and its order."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources.base import Source, column_key
from jaxtrain.data.sources.cells import is_number
from jaxtrain.data.sources.files import File, files_in
from jaxtrain.data.sources.table import READERS
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)

_WHOLE = re.compile(r"\s*\+?\d+\s*")


class SampleSubmission:
    """Each of its rows is matched to a row of `source`."""

    def __init__(self, path: Path, source: Source) -> None:
        self.path, self.cells = path, read_cells(path)
        names = list(self.cells)
        # The id is the first column, unless another one is clearly it.
        unique = [name for name, cells in self.cells.items() if len(set(cells)) == len(cells)]
        known = [name for name in unique if source.find(name)]
        self.id_columns = (known or names)[:1] if len(names) > 1 else []
        self.outputs = [name for name in names if name not in self.id_columns]
        self.rows = np.array(self._matching_rows(source))

    def _matching_rows(self, source: Source) -> list[int]:
        name = self.id_columns[0] if self.id_columns else ""
        ids = [cell.strip() for cell in self.cells.get(name, [])]
        files = [column for column, kind in source.columns.items() if kind in ("image", "audio")]
        is_folder = source.layout == "images"
        column = "path" if is_folder else source.find(name) or next(iter(files), None)
        levels = (c for c in source.index_columns if sorted(_texts(source, c)) == sorted(ids))
        column = column or next(levels, None)
        if not ids or column is None:
            return self._rows_in_order(source, name, ids)
        rows: dict[str, set[int]] = {}
        for row, text in enumerate(_texts(source, column)):
            for spelling in _spellings(text.strip(), is_folder or column in files):
                rows.setdefault(spelling, set()).add(row)
        for wanted in ids:
            if len(found := rows.get(wanted, ())) != 1:
                raise UserError(
                    f"--like: {self.path} has the {name} {wanted!r}, but {len(found) or 'no'} rows "
                    f"of {source.name} do. Predict on the test data that goes with the sample."
                )
        if len(ids) < len(source):
            log.warning(f"{len(source) - len(ids):,} rows are not in {self.path}, so are left out.")
        return [next(iter(rows[wanted])) for wanted in ids]

    def _rows_in_order(self, source: Source, name: str, ids: list[str]) -> list[int]:
        count = len(self.cells[self.outputs[0]])
        if count != len(source):
            raise UserError(
                f"--like: {self.path} has {count:,} rows, but {source.name} has {len(source):,}. "
                "Predict on the test data that goes with the sample."
            )
        first = int(ids[0]) if ids and ids[0].isdecimal() else 0
        if ids and ids != [str(first + row) for row in range(count)]:
            raise UserError(
                f"--like: {source.name} has no column {name!r} to match with {self.path}. "
                "Give its id column that name."
            )
        return list(range(count))

    def outputs_for(self, names: Sequence[str], *, one_column_fits: bool) -> list[int] | None:
        """For each output column, which class or target it wants. None: the prediction itself."""
        if len(self.outputs) == 1 and (one_column_fits or len(names) <= 1):
            return None
        chosen = [_match(column, names) for column in self.outputs]
        if None in chosen or len(set(chosen)) < len(chosen):
            raise UserError(
                f"--like: {self.path} wants the columns {', '.join(self.outputs[:12])}, but the "
                f"model predicts {', '.join(names[:12]) or 'one number'}. Train on those targets."
            )
        return [index for index in chosen if index is not None]

    def filled(
        self, values: Any, probabilities: np.ndarray | None, names: Sequence[str], positive: int
    ) -> dict[str, Any]:
        """The sample's columns, holding predictions. `names` are the classes or the targets."""
        columns: dict[str, Any] = dict(self.cells)
        first = np.asarray(values[0])
        is_vector = first.dtype.kind == "f" and first.ndim == 1 and first.size > 0
        chosen = self.outputs_for(names, one_column_fits=not is_vector)
        if chosen is None and probabilities is not None and self._wants_probability(names):
            named = _match(self.outputs[0], names)
            chosen = [positive if named is None else named]
            log.info(f"{self.outputs[0]} is the probability of {names[chosen[0]]!r}.")
        elif chosen is None and probabilities is not None and len(names) == 2:
            log.info(
                f"{self.outputs[0]} holds labels. If the competition scores probabilities, as ROC "
                f"AUC does, write 0.5 in that column of {self.path.name} and predict again."
            )
        if chosen is None and is_vector and first.size > 1:
            raise UserError(
                f"--like: {self.path} has one column to fill, and the model gives {first.size} "
                "numbers for each row. Leave out --like."
            )
        if chosen is None:
            picked = [values[row] for row in self.rows]
            if "+1" in self.cells[self.outputs[0]] and "1" in names:  # It was read as a number.
                picked = ["+1" if str(label) == "1" else label for label in picked]
            return columns | {self.outputs[0]: np.squeeze(picked, 1) if is_vector else picked}
        numbers = np.asarray(values if probabilities is None else probabilities)[self.rows]
        return columns | {c: numbers[:, i] for c, i in zip(self.outputs, chosen, strict=True)}

    def _wants_probability(self, labels: Sequence[str]) -> bool:
        cells = set(self.cells[self.outputs[0]]) - set(labels)
        return len(labels) == 2 and any(is_number(c) and not _WHOLE.fullmatch(c) for c in cells)


def read_cells(path: Path) -> dict[str, list[str]]:
    if not path.is_file():
        raise UserError(f"--like: there is no file at {path}.")
    file = next(iter(files_in(path).values()), File(path)) if path.suffix == ".zip" else File(path)
    if file.suffix not in READERS:
        raise UserError(f"--like: {path} must be a table, such as sample_submission.csv.")
    cells: dict[str, list[str]] = {}
    for block in READERS[file.suffix](file, ReadOptions(header=1)).blocks():
        for name in block.cells:
            cells.setdefault(name, []).extend(block.texts(name))
    if not cells:
        raise UserError(f"--like: {path} has no rows.")
    return cells


def _texts(source: Source, column: str) -> Iterator[str]:
    return (text for chunk in source.chunks([column]) for text in chunk.texts(column))


def _spellings(text: str, is_path: bool) -> set[str]:
    if not is_path:
        return {text}
    path = PurePosixPath(text.replace("\\", "/"))
    return {text, path.name, path.stem, "/".join(path.parts[-2:])}


def _match(column: str, names: Sequence[str]) -> int | None:
    """The class that a column is named for: `cat`, or `Class_1` for the label 1."""
    keys, key = [column_key(name) for name in names], column_key(column)
    if column in names:
        return names.index(column)
    for wanted in (key, key.partition("_")[2], key.rpartition("_")[2], re.sub(r"^\D+", "", key)):
        if keys.count(wanted) == 1:
            return keys.index(wanted)
    return None
