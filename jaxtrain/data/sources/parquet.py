"""Parquet files, with what pandas and `datasets` note in them about a column."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from io import BytesIO
from typing import Any

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.base import Chunk
from jaxtrain.data.sources.cells import with_fields
from jaxtrain.data.sources.frames import PANDAS_INDEX, arrow_columns
from jaxtrain.data.sources.reader import Header, Reader, named_header
from jaxtrain.errors import UserError


class Parquet(Reader):
    @contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with self.file.open() as stream:
            try:
                seekable = stream if stream.seekable() else BytesIO(stream.read())
                yield pq.ParquetFile(seekable, buffer_size=1 << 20, pre_buffer=False)
            except pa.ArrowException as error:
                raise UserError(f"{self.file} cannot be read as Parquet: {error}") from None

    @cached_property
    def _schema(self) -> Any:
        with self._open() as table:
            return table.schema_arrow

    @cached_property
    def header(self) -> Header:
        return named_header(0, [n for n in self._schema.names if not n.startswith(PANDAS_INDEX)])

    @cached_property
    def label_names(self) -> dict[str, list[str]]:
        """Of each `ClassLabel` column, or list of them, in a file that `datasets` wrote."""
        stored = (self._schema.metadata or {}).get(b"huggingface", b"{}")
        features = json.loads(stored).get("info", {}).get("features") or {}
        found = {name.strip(): _class_names(feature) for name, feature in features.items()}
        return {name: names for name, names in found.items() if names}

    def categorical(self) -> set[str]:
        columns = (self._schema.pandas_metadata or {}).get("columns", [])
        unordered = (c for c in columns if (c.get("metadata") or {}).get("ordered") is False)
        return {*self.label_names, *(str(column["name"]).strip() for column in unordered)}

    def blocks(self) -> Iterator[Chunk]:
        with self._open() as table:
            about, first = table.metadata, 1
            size = sum(about.row_group(g).total_byte_size for g in range(about.num_row_groups))
            rows = limits.rows_per_chunk(about.num_rows, size)
            for batch in table.iter_batches(rows, use_threads=False):
                columns = (cells for _, cells in arrow_columns(batch, as_stored=self.is_format_1))
                cells = dict(zip(self.header.names, columns, strict=True))
                cells = cells if self.is_format_1 else with_fields(cells)
                yield Chunk(cells, f"{self.file}, row", range(first, first + len(batch)))
                first += len(batch)


def _class_names(feature: Any) -> list[str]:
    if isinstance(feature, list):
        return _class_names(feature[0])
    if feature.get("_type") == "ClassLabel":
        return feature.get("names") or []
    return _class_names(feature["feature"]) if "feature" in feature else []
