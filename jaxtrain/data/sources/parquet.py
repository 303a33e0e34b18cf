"""Parquet files, and Arrow's columns as plain values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from io import BytesIO
from typing import Any

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources import limits
from jaxtrain.data.sources.block import Block
from jaxtrain.data.sources.files import File
from jaxtrain.data.sources.header import Header, named_header
from jaxtrain.errors import UserError


class Parquet:
    def __init__(self, file: File, options: ReadOptions) -> None:
        self.file = file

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
    def _stored_names(self) -> list[str]:
        with self._open() as table:
            return [n for n in table.schema_arrow.names if not n.startswith("__index_level_")]

    @cached_property
    def header(self) -> Header:
        return named_header(0, self._stored_names)

    def blocks(self) -> Iterator[Block]:
        with self._open() as table:
            about, first = table.metadata, 1
            size = sum(about.row_group(g).total_byte_size for g in range(about.num_row_groups))
            rows = min(limits.CHUNK_ROWS, 1 + limits.CHUNK_BYTES * about.num_rows // max(size, 1))
            for batch in table.iter_batches(rows, use_threads=False):
                columns = [
                    from_arrow(column)
                    for name, column in zip(batch.schema.names, batch.columns, strict=True)
                    if not name.startswith("__index_level_")
                ]
                cells = dict(zip(self.header.names, columns, strict=True))
                yield Block(cells, f"{self.file}, row", range(first, first + len(batch)))
                first += len(batch)


def from_arrow(column: Any) -> Any:
    """Numbers as a NumPy array, and anything else as a list."""
    from pyarrow import types

    if types.is_floating(column.type) or (types.is_integer(column.type) and not column.null_count):
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()
