"""A dict of inputs, each encoded as it would be alone."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from jaxtrain.data.dataset import Ragged
from jaxtrain.data.encoders.base import AnyInput, Columns, InputEncoder, Tally
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.errors import UserError, listing


class NamedInputs(InputEncoder):
    """Its streams are numbered, since a key may be any string. Its `shape` counts a row's bytes."""

    kind: Literal["named"] = "named"
    dtype: str = "uint8"
    parts: dict[str, AnyInput]
    """By the user's keys."""
    others: list[str]
    """Train's columns that are not inputs, such as the target. Other data may hold them too."""

    @classmethod
    def of(cls, parts: dict[str, InputEncoder], train: Source) -> "NamedInputs":
        columns = [part.columns[0] for part in parts.values()]
        size = sum(math.prod(part.shape) * np.dtype(part.dtype).itemsize for part in parts.values())
        others = [name for name in train.columns if name not in columns]
        return cls(columns=columns, shape=(size,), parts=parts, others=others)

    @property
    def vocabulary_size(self) -> int:
        return max(getattr(part, "vocabulary_size", 0) for part in self.parts.values())

    def part(self, stream: str) -> InputEncoder:
        return self.parts[self._keys()[stream]]

    def each(self, function: Callable[[InputEncoder], Any]) -> dict[str, Any]:
        return {key: function(part) for key, part in self.parts.items()}

    def from_streams(self, streams: Mapping[str, Any]) -> dict[str, Any]:
        return {key: streams[stream] for stream, key in self._keys().items()}

    def to_streams(self, inputs: Any) -> dict[str, Any]:
        return {stream: inputs[key] for stream, key in self._keys().items()}

    def find_columns(self, source: Source) -> list[str]:
        keys = {name: source.about(name).key for name in source.columns}
        given = {key: name for name, key in keys.items() if key is not None}
        extra = [key for key, name in given.items() if key not in self.parts]
        extra = [key for key in extra if given[key] not in self.others]
        if not given and source.layout == "table":  # A file's other columns are often notes.
            given = {key: name for key in self.parts if (name := source.find(key))}
        missing = [key for key in self.parts if key not in given]
        if missing or extra:
            fault = f"lacks {_quoted(missing)}" if missing else f"also has {_quoted(extra)}"
            form = listing([f"{key!r}: ..." for key in self.parts])
            raise UserError(f"{source.name} {fault}. Give the inputs as in training: {{{form}}}.")
        return [given[key] for key in self.parts]

    def column_types(self) -> dict[str, str]:
        return {c: kind for part in self.parts.values() for c, kind in part.column_types().items()}

    def show(self, example: np.ndarray) -> str:
        return listing([f"{key!r}: {list(p.shape)} of {p.dtype}" for key, p in self.parts.items()])

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        streams: Columns = {}
        for (stream, key), column in zip(self._keys().items(), columns, strict=True):
            part = self.parts[key]
            try:
                encoded = part.encode(rows, [column], tally)["inputs"]
            except UserError as error:
                raise UserError(f"The input {key!r} of {error}") from None
            if isinstance(encoded, Ragged):
                encoded = encoded.padded(*part.shape)
            streams[stream] = encoded
        return streams

    def _keys(self) -> dict[str, str]:
        return {f"inputs{index}": key for index, key in enumerate(self.parts)}


def _quoted(keys: list[str]) -> str:
    return listing([*map(repr, keys)])
