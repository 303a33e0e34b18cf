"""Inputs and labels that are arrays already: in memory, in NumPy's files or in MNIST's."""

import hashlib
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.base import Chunk, Outline, Source, require_rows
from jaxtrain.data.sources.files import File, files_in, hash_files
from jaxtrain.data.sources.survey import ColumnKind
from jaxtrain.errors import UserError

_INPUT_KEYS = ("x", "images", "image", "inputs", "input", "features", "data", "arr_0")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr_1")
_SPLITS = {
    "train": ("train",),
    "validation": ("validation", "valid", "val"),
    "test": ("test", "t10k"),
}
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
IDX_IMAGES = re.compile(r"images[-.]idx3[-.]ubyte(\.gz)?$")


@dataclass(frozen=True)
class StoredArray:
    """An array that lies in a file, after a header, and is read some rows at a time."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


Array = np.ndarray | StoredArray


class ArraySource(Source):
    layout = "arrays"
    located_by_index = True

    def __init__(
        self,
        name: str,
        x: Array,
        y: Array | None,
        files: Sequence[File] = (),
        weights: np.ndarray | None = None,
    ) -> None:
        if not x.shape or x.dtype.kind not in "biufUSV":
            raise UserError(f"{name}: the inputs must be an array of numbers, a row per example.")
        if 0 in x.shape[1:]:
            raise UserError(
                f"{name}: the inputs have the shape {list(x.shape)}, so each row is empty. "
                "Check which columns you selected."
            )
        if y is not None and y.shape[:1] != x.shape[:1]:
            labels = y.shape[0] if y.shape else 1
            is_list = len(x.shape) > 2 and x.shape[1] == labels
            hint = " Several inputs go in a dict: ({'a': a, 'b': b}, y)." * is_list
            raise UserError(f"{name} has {x.shape[0]:,} inputs but {labels:,} labels.{hint}")
        require_rows(x.shape[0], name)
        self.name, self.files = name, files
        self._arrays = {"inputs": x} if y is None else {"inputs": x, "label": y}
        if weights is not None:
            self.weights = "weight"
            self._arrays["weight"] = weights

    @cached_property
    def fingerprint(self) -> str:
        if self.files:
            return hash_files(self.files)
        if self.is_format_1:  # Its labels are hashed as they were given.
            return self._changed(is_format_1=False).fingerprint
        total = hashlib.sha256(repr([(a.shape, a.dtype) for a in self._arrays.values()]).encode())
        total.update(b"weighted" if self.weights else b"")
        for block in self.blocks():
            for cells in block.cells.values():
                total.update(
                    repr(cells.tolist()).encode() if cells.dtype == object else cells.tobytes()
                )
        return total.hexdigest()

    @cached_property
    def outline(self) -> Outline:
        first = next(self.blocks()).cells
        kinds = {name: _kind(cells) for name, cells in first.items()}
        return Outline(self._arrays["inputs"].shape[0], kinds)

    def blocks(self) -> Iterator[Chunk]:
        x = self._arrays["inputs"]
        rows = max(1, limits.CHUNK_BYTES // max(8, math.prod(x.shape[1:]) * x.dtype.itemsize))
        streams = {name: _pieces(array, rows) for name, array in self._arrays.items()}
        for start in range(0, x.shape[0], rows):
            cells = {name: _shaped(name, next(stream)) for name, stream in streams.items()}
            if self.is_format_1 and _holds_long_ids(labels := cells.get("label", np.zeros(0))):
                cells["label"] = labels.astype(np.float64)
            yield Chunk(cells, f"{self.name}, index", range(start, start + len(cells["inputs"])))

    def in_format_1(self) -> Source:
        """Its classes are named by the nearest float."""
        return self._changed(is_format_1=True)


class MaybeBatches(ArraySource):
    """Items of inputs alone, read as examples unless the model's shape shows they are batches."""

    def __init__(self, name: str, x: np.ndarray, if_batches: np.ndarray) -> None:
        super().__init__(name, x, None)
        self._shape, self._if_batches = x.shape[1:], if_batches

    def of_examples_like(self, shape: Any) -> Source:
        if not isinstance(shape, tuple):
            return self
        fits = [math.prod(own) == math.prod(shape) for own in (self._shape, self._shape[1:])]
        is_batch = len(self._shape) > len(shape) or fits == [False, True]
        return ArraySource(self.name, self._if_batches, None) if is_batch else self


def _kind(cells: np.ndarray) -> ColumnKind:
    if cells.ndim > 1:
        return "array" if cells.dtype.kind in "biuf" else "list"
    if cells.dtype == object and any(isinstance(cell, list | tuple) for cell in cells):
        return "list"
    return "number" if cells.dtype.kind in "iuf" else "text"


def _holds_long_ids(cells: np.ndarray) -> bool:
    is_whole = cells.ndim == 1 and cells.dtype.kind in "iu"
    return is_whole and max(int(cells.max()), -int(cells.min())) > 2**53


def _shaped(name: str, piece: np.ndarray) -> np.ndarray:
    if piece.dtype.name == "bfloat16":
        piece = piece.astype(np.float32)
    if name != "inputs":
        return piece[:, 0] if piece.shape[1:] == (1,) else piece
    return piece[:, None] if piece.ndim == 1 and piece.dtype.kind in "biuf" else piece


def _pieces(array: Array, rows: int) -> Iterator[np.ndarray]:
    count, *shape = array.shape
    if isinstance(array, np.ndarray):
        yield from (array[start : start + rows] for start in range(0, count, rows))
        return
    row_bytes = math.prod(shape) * array.dtype.itemsize
    with array.file.open() as stream:
        stream.read(array.offset)
        for start in range(0, count, rows):
            wanted = min(rows, count - start)
            content = stream.read(wanted * row_bytes)
            if len(content) < wanted * row_bytes:
                raise UserError(f"{array.file} is cut short of its {count:,} rows. Copy it again.")
            piece = np.frombuffer(content, array.dtype).reshape(wanted, *shape)
            yield piece.astype(array.dtype.newbyteorder("="))


def _split_names(split: str | None, key: str) -> tuple[str, ...]:
    """The names to look for. With no `@split`, a file of several gives the one for this key."""
    if split:
        return next((names for names in _SPLITS.values() if split in names), (split,))
    if key == "data.validation":
        return _SPLITS["validation"] + _SPLITS["test"]
    return _SPLITS["train" if key == "data.train" else "test"]


def open_npy(path: Path) -> ArraySource:
    file = File(path)
    return ArraySource(str(path), _stored_array(file), None, [file])


def open_npz(path: Path, split: str | None, key: str) -> ArraySource:
    members = {name.removesuffix(".npy").lower(): file for name, file in files_in(path).items()}
    forms = [form for s in _split_names(split, key) for form in ("{}_" + s, s + "_{}", "{}" + s)]
    for form in forms if split else ["{}", *forms]:
        x, y = (
            next((members[form.format(k)] for k in keys if form.format(k) in members), None)
            for keys in (_INPUT_KEYS, _LABEL_KEYS)
        )
        if x or (form == "{}" and len(members) == 1):
            break
    else:
        raise UserError(
            f"{key}: {path} holds {', '.join(members) or 'nothing'}. Name the arrays x and y, or "
            f"x_train, y_train, x_test and y_test and choose with {path.name}@train or @test."
        )
    files = [x or next(iter(members.values())), *([y] if y else [])]
    inputs, labels = _stored_array(files[0]), _stored_array(y) if y else None
    name = f"{path}@{split}" if split else str(path)
    return ArraySource(name, inputs, labels, files)


def _stored_array(file: File) -> Array:
    with file.open() as stream:
        try:
            is_old = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            shape, fortran_order, dtype = read(stream)
        except ValueError:
            raise UserError(f"{file} is not a NumPy array. Save it with numpy.save.") from None
        if dtype.hasobject or dtype.names:
            raise UserError(
                f"{file} holds Python objects or records, and jaxtrain never unpickles. "
                "Save plain arrays of numbers or strings."
            )
        if file.size - stream.tell() < math.prod(shape) * dtype.itemsize:
            raise UserError(f"{file} is cut short. Copy it again.")
        if fortran_order:  # rows are not contiguous, so it cannot be streamed
            return np.frombuffer(stream.read(), dtype, math.prod(shape)).reshape(shape, order="F")
        return StoredArray(file, stream.tell(), shape, dtype)


def choose_idx_images(files: Mapping[str, File], split: str | None, key: str) -> str:
    names = [name for name in files if IDX_IMAGES.search(name)]
    for word in _split_names(split, key):
        for name in names:
            if word in re.split(r"[-_.]", Path(name).name):
                return name
    if len(names) == 1 and not split:
        return names[0]
    raise UserError(f"{key}: no idx file is for that split. Name one of {', '.join(names)}.")


def open_idx(name: str, files: Mapping[str, File]) -> ArraySource:
    """The images in `files[name]`, with the labels file that lies beside it."""
    stem = IDX_IMAGES.sub("", name)
    pattern = re.compile(re.escape(stem) + r"labels[-.]idx1[-.]ubyte(\.gz)?")
    used = [files[name], *[file for other, file in files.items() if pattern.fullmatch(other)][:1]]
    images, *labels = map(_idx_array, used)
    images = replace(images, shape=(*images.shape, 1))
    y = labels[0] if labels else None
    return ArraySource(str(images.file), images, y, used)


def _idx_array(file: File) -> StoredArray:
    head = file.head(16).ljust(16, b"\xff")
    if head[:2] != b"\0\0" or head[2] not in _IDX_TYPES or head[3] not in (1, 3):
        raise UserError(f"{file} does not start as an idx file does. Download it again.")
    shape = struct.unpack_from(f">{head[3]}I", head, 4)
    return StoredArray(file, 4 + 4 * len(shape), shape, np.dtype(_IDX_TYPES[head[2]]))


def open_digits() -> ArraySource:
    """The 1,797 digits of scikit-learn's `load_digits`, as `[8, 8, 1]` in 0..1, and their labels.

    They are the test set of Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak
    (UCI Machine Learning Repository, 1998). A copy lies beside this file, since importing
    scikit-learn takes longer than training on them.
    """
    with np.load(Path(__file__).with_name("digits.npz")) as stored:
        x, y = (stored["x"] / 16).astype(np.float32), stored["y"].astype(np.int64)
    return ArraySource("sklearn:digits", x, y)
