"""`tfds:NAME@SPLIT`, read without TensorFlow."""

import logging
import struct
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.sources.base import Chunk, Outline, Source, require_rows
from jaxtrain.data.sources.cells import in_blocks
from jaxtrain.data.sources.files import File, files_in, hash_files
from jaxtrain.data.sources.libraries import import_tfds, importing, name_and_split
from jaxtrain.data.sources.survey import ColumnSurvey
from jaxtrain.data.sources.tfds_folder import is_path, prepared_folder
from jaxtrain.errors import UserError
from jaxtrain.helper import import_after_trial


def runs_code(location: str) -> bool:
    """Whether opening this source may import a builder of the user's own."""
    return location.startswith("tfds:") and is_path(name_and_split(location[5:])[0])


class TfdsSource(Source):
    located_by_index = True

    def __init__(self, spec: str, key: str) -> None:
        self.name, self._key = f"tfds:{spec}", key
        name, split = name_and_split(spec)
        self._split = split or ("train" if key == "data.train" else "test")
        self._folder = prepared_folder(name, key)

    @cached_property
    def fingerprint(self) -> str:
        return hash_files(files_in(self._folder).values(), self._split)

    @cached_property
    def _tfds(self) -> Any:
        return import_tfds(self._key)

    @cached_property
    def _builder(self) -> Any:
        # TFDS advises installing OpenCV, which gains little when images are decoded only once.
        logging.getLogger("absl").addFilter(lambda record: "OpenCV" not in str(record.msg))
        return self._tfds.builder_from_directory(self._folder)

    @cached_property
    def _rows(self) -> Any:
        splits = self._builder.info.splits
        try:
            return splits[self._split]
        except (ValueError, KeyError, AssertionError):
            raise UserError(
                f"{self._key}: {self.name} has no split {self._split!r}. After the @, put one of "
                f"{', '.join(splits)}, or a slice such as train[:10%]."
            ) from None

    @cached_property
    def _names(self) -> dict[str, str]:
        """The column for each feature that is read. A supervised set gives its input and label."""
        info = self._builder.info
        keys = list(info.supervised_keys or ())
        if len(keys) != 2 or not all(isinstance(key, str) for key in keys) or keys[0] == keys[1]:
            return {name: name for name in info.features}
        feature = info.features[keys[0]]
        shape = getattr(feature, "shape", ())
        is_array = isinstance(shape, tuple) and shape and None not in shape
        return {keys[0]: "inputs" if is_array else keys[0], keys[1]: "label"}

    @property
    def layout(self) -> Any:  # type: ignore[override]
        return "arrays" if set(self._names.values()) == {"inputs", "label"} else "table"

    @cached_property
    def outline(self) -> Outline:
        # Features have one type throughout, so the first rows tell it.
        rows = require_rows(self._rows.num_examples, self.name)
        first, kinds = self._block(list(islice(self._records(), 64)), 0), {}
        for name, cells in first.cells.items():
            survey = ColumnSurvey()
            survey.add(cells, first.place)
            kinds[name] = survey.kind(name)
        return Outline(rows, kinds)

    def _records(self) -> Iterator[bytes]:
        if "array_record" in self._builder.info.file_format.value:
            with importing("array-record", self._key):
                reader = import_after_trial("array_record.python.array_record_data_source")
            records = reader.ArrayRecordDataSource(self._rows.file_instructions)
            for start in range(0, len(records), 256):
                yield from records.__getitems__(range(start, min(start + 256, len(records))))
            return
        if self._builder.info.file_format.value != "tfrecord":
            raise UserError(f"{self._key}: prepare {self.name} as tfrecord or array_record.")
        for part in self._rows.file_instructions:
            stop = None if part.take < 0 else part.skip + part.take
            yield from islice(_tfrecords(File(Path(part.filename))), part.skip, stop)

    def blocks(self) -> Iterator[Chunk]:
        start = 0
        for records in in_blocks(self._records(), len):
            yield self._block(records, start)
            start += len(records)

    def _block(self, records: list[bytes], start: int) -> Chunk:
        tfds, features = self._tfds, self._builder.info.features
        # Pictures of varying size stay as bytes, to be decoded like any image file.
        decoders = {
            name: tfds.decode.SkipDecoding()
            for name, column in self._names.items()
            if isinstance(features[name], tfds.features.Image) and column != "inputs"
        }
        rows = [features.deserialize_example_np(record, decoders=decoders) for record in records]
        cells: dict[str, Any] = {}
        for name, column in self._names.items():
            values = [row[name] for row in rows]
            if name in decoders or column == "inputs":
                cells[column] = values if name in decoders else np.stack(values)
            else:
                cells |= _columns(column, values, features[name])
        return Chunk(cells, f"{self.name}, index", range(start, start + len(rows)))


def _tfrecords(file: File) -> Iterator[bytes]:
    """Each record is its length, a checksum, its bytes and another checksum."""
    with file.open(unpack=False) as stream:
        while head := stream.read(12):
            size = min(struct.unpack("<Q4x", head.ljust(12))[0], file.size)
            record = stream.read(size + 4)
            if len(record) < size + 4:
                raise UserError(f"{file} is cut short. Delete its folder to prepare it again.")
            yield record[:size]


def _columns(name: str, values: list[Any], feature: Any) -> dict[str, list[Any]]:
    if not isinstance(values[0], Mapping):
        labels = getattr(feature, "names", None)
        return {name: [_plain(value, labels) for value in values]}
    columns: dict[str, list[Any]] = {}
    for key in values[0]:
        columns |= _columns(f"{name}.{key}", [value[key] for value in values], feature[key])
    return columns


def _plain(value: Any, labels: list[str] | None) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return [_plain(item, labels) for item in value]
    if labels:
        return labels[value] if value >= 0 else ""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
