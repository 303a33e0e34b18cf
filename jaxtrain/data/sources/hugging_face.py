"""`hf:OWNER/NAME[:CONFIG]@SPLIT`, and folders written by `save_to_disk`."""

import hashlib
import importlib.util
import logging
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.base import Chunk, ColumnFacts, Source
from jaxtrain.data.sources.cells import with_fields
from jaxtrain.data.sources.files import File, hash_files
from jaxtrain.data.sources.frames import PANDAS_INDEX, from_arrow
from jaxtrain.data.sources.libraries import importing, name_and_split
from jaxtrain.errors import UserError
from jaxtrain.helper import import_after_trial

logger = logging.getLogger(__name__)


class HuggingFaceSource(Source):
    located_by_index = True

    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self._dataset = name, dataset
        self.files = [File(Path(mapped["filename"])) for mapped in dataset.cache_files]
        self._file_at = cache(lambda path: File(Path(path)))
        """So that the picture or recording which is read is the one that was hashed."""

    @classmethod
    def given(cls, name: str, dataset: Any) -> "HuggingFaceSource":
        shown = dataset.format
        hides = not shown["output_all_columns"] and {*dataset.features} - {*shown["columns"]}
        unapplied = "%s is read as it is stored, without the %s. Apply that first, with %s."
        if shown["type"] == "custom":
            logger.warning(unapplied, name, "transform that is set on it", ".map()")
        elif hides:
            logger.warning(unapplied, name, "choice of columns in its format", ".select_columns()")
        return cls(name, dataset)

    def in_format_1(self) -> Source:
        """It keeps the index that `from_pandas` stores, though that may give y away."""
        return self._changed(is_format_1=True)

    def decoded_as_format_1(self) -> Source:
        return self._changed(is_decoded_as_format_1=True)

    def _tables(self) -> Iterator[Any]:
        self.check_files()
        stored = self._dataset.data
        rows = limits.rows_per_chunk(stored.num_rows, stored.nbytes)
        return self._dataset.with_format("arrow").iter(rows)

    @cached_property
    def fingerprint(self) -> str:
        total = hashlib.sha256(repr(self._dataset.features).encode())
        media = [name for name, feature in self._dataset.features.items() if _is_medium(feature)]
        if self.is_format_1 or self.is_decoded_as_format_1:  # It hashed only the files' names.
            media = []
        paths: list[str] = []
        for table in self._tables():
            for batch in table.to_batches():
                total.update(batch.serialize())
                for cells in map(batch.column, media):
                    paths += cells.field("path").filter(cells.field("bytes").is_null()).to_pylist()
        named = [self._file_at(path) for path in paths if path and Path(path).is_file()]
        return hash_files(named, total.hexdigest()) if named else total.hexdigest()

    def blocks(self) -> Iterator[Chunk]:
        start = 0
        for table in self._tables():
            cells = {
                name.strip(): self._decoded(from_arrow(table[name].combine_chunks()), feature)
                for name, feature in self._dataset.features.items()
                if self.is_format_1 or not name.startswith(PANDAS_INDEX)
            }
            cells = cells if self.is_format_1 else with_fields(cells)
            yield Chunk(cells, f"{self.name}, index", range(start, start + len(table)))
            start += len(table)

    def about(self, column: str) -> ColumnFacts:
        return super().about(column)._replace(is_padded=True)

    def _decoded(self, cells: Any, feature: Any) -> Any:
        """Class ids as their names, and images and audio that are stored by path as files."""
        if names := getattr(feature, "names", None):
            return ["" if cell is None or cell < 0 else names[cell] for cell in cells]
        if inner := getattr(feature, "feature", None):
            return [cell and self._decoded(cell, inner) for cell in cells]
        if _is_medium(feature):
            return [cell and (cell["bytes"] or self._file_at(cell["path"])) for cell in cells]
        return cells


def _is_medium(feature: Any) -> bool:
    return type(feature).__name__ in ("Image", "Audio")


def open_hugging_face(spec: str, key: str) -> HuggingFaceSource:
    if importlib.util.find_spec("datasets") is None:
        raise UserError(
            f"{key}: {spec} needs Hugging Face's datasets. "
            "Run: pip install datasets (the jaxtrain[hf] extra)."
        )
    with importing("datasets", key):
        datasets = import_after_trial("datasets")
    name, split = name_and_split(spec)
    default = "train" if key == "data.train" else "test"
    folder = Path(name).expanduser()
    try:
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(str(folder))
            if isinstance(saved, dict):
                dataset = _rows_of(saved, split or default)
            else:
                dataset = _rows_of({"train": saved}, split or "train")
        else:
            path, _, config = name.partition(":")
            dataset = datasets.load_dataset(path, config or None, split=split or default)
    except Exception as error:  # the library raises many kinds, with good messages
        raise UserError(
            f"{key}: cannot load hf:{spec}: {str(error)[:400].rstrip('.')}. The form is "
            "hf:OWNER/NAME[:CONFIG]@SPLIT; a private or gated set needs HF_TOKEN."
        ) from None
    return HuggingFaceSource(f"hf:{spec}", dataset)


def _rows_of(splits: dict[str, Any], split: str) -> Any:
    """A split such as `train[:10%]+test` of a saved set, which `load_from_disk` cannot choose."""
    import datasets

    sizes = {name: len(rows) for name, rows in splits.items()}
    parts = datasets.ReadInstruction.from_spec(split).to_absolute(sizes)
    return datasets.concatenate_datasets(
        [
            splits[part.splitname].select(range(sizes[part.splitname])[part.from_ : part.to])
            for part in parts
        ]
    )
