"""A column of Python values that is written to the cache's disk as it comes, and read back."""

import json
import math
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxtrain.config.cache import cache_folder
from jaxtrain.data.sources.frames import is_array, untensored
from jaxtrain.data.sources.pictures import decode_picture


class Form(NamedTuple):
    """How a cell's bytes are read."""

    sort: str
    """`array`, `picture`, `json`, `bytes`, or `list` for a list of other forms."""
    shape: tuple[int, ...] = ()
    """An array's or a picture's; for a list, its length."""
    detail: Any = None
    """An array's dtype, a picture's mode, or the form and size of each thing in a list."""


class Spool:
    """Its file has no name, so nothing is left of it when the process ends, however it does."""

    def __init__(self, cells: Iterable[Any] = ()) -> None:
        (folder := cache_folder("data")).mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, self._which = array("q", [0]), array("i")
        self._numbers: dict[Form, int] = {}
        self.forms: list[Form] = []
        self._owner: Spool | None = None
        for cell in cells:
            self.add(cell)

    def __len__(self) -> int:
        return len(self._which)

    def __iter__(self) -> Iterator[Any]:
        return (_value(*self.packed(row)) for row in range(len(self)))

    @property
    def nbytes(self) -> int:
        return self._ends[-1]

    def add(self, cell: Any) -> None:
        """Raises TypeError for a value that is not data."""
        self._append(*_packed(cell))

    def packed(self, row: int) -> tuple[Form, bytes]:
        self._file.flush()
        start, end = self._ends[row], self._ends[row + 1]
        return self.forms[self._which[row]], os.pread(self._file.fileno(), end - start, start)

    def first_row(self, form: Form) -> int:
        return self._which.index(self._numbers[form])

    def lengths(self) -> np.ndarray:
        """The first axis of each cell; -1 if it has none."""
        has_axis = [form.sort != "picture" and form.shape for form in self.forms]
        return np.array([shape[0] if shape else -1 for shape in has_axis])[np.array(self._which)]

    def unbatched(self) -> "Spool":
        """With each cell's first axis taken as rows."""
        if any(form.sort != "array" for form in self.forms):
            return Spool(row for cell in self for row in cell)
        rows, lengths = Spool(), self.lengths()
        rows._file, rows._owner = self._file, self  # The bytes are already in order.
        forms = [form._replace(shape=form.shape[1:]) for form in self.forms]
        which = np.repeat(np.array([*map(rows._number, forms)], "i")[self._which], lengths)
        sizes = np.array([math.prod(f.shape) * np.dtype(f.detail).itemsize for f in rows.forms])
        rows._which.frombytes(which.tobytes())
        rows._ends.frombytes(np.cumsum(sizes[which], dtype="q").tobytes())
        return rows

    def reordered(self, order: Iterable[int]) -> "Spool":
        other = Spool()
        for row in order:
            other._append(*self.packed(row))
        return other

    def as_array(self) -> np.ndarray | None:
        """Mapped from the disk. None unless the cells are numbers of one shape."""
        if len({form[:2] for form in self.forms}) > 1 or self.forms[0].sort != "array":
            return None
        shape, dtype = self.forms[0].shape, np.result_type(*(form.detail for form in self.forms))
        if len(self.forms) > 1:
            return Spool(np.asarray(cell, dtype) for cell in self).as_array()
        self._file.flush()
        if not self.nbytes:
            return np.zeros((len(self), *shape), dtype)
        return np.asarray(np.memmap(self._file, dtype, mode="r", shape=(len(self), *shape)))

    def __getitem__(self, rows: slice) -> list[Any]:
        """Cells that are not one array, as a list in memory would hold them."""
        return [_as_listed(_value(*self.packed(row))) for row in range(len(self))[rows]]

    def _number(self, form: Form) -> int:
        if form not in self._numbers:
            self._numbers[form] = len(self.forms)
            self.forms.append(form)
        return self._numbers[form]

    def _append(self, form: Form, content: bytes) -> None:
        self._which.append(self._number(form))
        self._ends.append(self._ends[-1] + self._file.write(content))


def is_pixels(form: Form) -> bool:
    """Whether it is an array that Pillow would take for a picture."""
    is_grid = len(form.shape) == 2 or form.shape[2:] in ((1,), (3,), (4,))
    return form.sort == "array" and np.dtype(form.detail) == np.uint8 and is_grid


def _packed(cell: Any) -> tuple[Form, bytes]:
    cell = untensored(cell)
    if isinstance(cell, Image.Image):
        picture = decode_picture(cell, "")
        return Form("picture", picture.size, picture.mode), picture.tobytes()
    if isinstance(cell, bytes):
        try:
            cell = cell.decode()  # TensorFlow's texts are bytes, and so are its files.
        except UnicodeDecodeError:
            return Form("bytes"), cell
    if hasattr(cell, "__array__") or isinstance(cell, int | float) or _starts_with_number(cell):
        values = _as_array(cell)
        if values.dtype.kind in "biuf":
            return Form("array", values.shape, values.dtype.str), values.tobytes()
        if isinstance(cell, np.generic) or is_array(cell):
            return _packed(values.tolist())
    is_list = isinstance(cell, list | tuple)
    if is_list and any(is_array(each) or isinstance(each, Image.Image | bytes) for each in cell):
        forms, contents = zip(*map(_packed, cell), strict=True)
        if all(form == Form("json") for form in forms):
            return _packed([json.loads(content) for content in contents])
        if len(set(forms)) == 1 and forms[0][:2] == ("array", ()):
            return forms[0]._replace(shape=(len(cell),)), b"".join(contents)
        detail = tuple(zip(forms, map(len, contents), strict=True))
        return Form("list", (len(cell),), detail), b"".join(contents)
    return Form("json", (len(cell),) if is_list else ()), json.dumps(cell, default=_plain).encode()


def _starts_with_number(cell: Any) -> bool:
    first = cell
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return isinstance(first, int | float | np.number)


def _as_array(cell: Any) -> np.ndarray:
    try:
        values = np.asarray(cell)
    except ValueError:  # lists of different lengths
        return np.array(None)
    return values.astype(np.float32) if values.dtype.name == "bfloat16" else values


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(type(value).__name__)


def _value(form: Form, content: bytes) -> Any:
    match form.sort:
        case "array":
            return np.frombuffer(content, form.detail).reshape(form.shape)
        case "picture":
            return Image.frombytes(form.detail, (form.shape[0], form.shape[1]), content)
        case "json":
            return json.loads(content)
        case "list":
            ends = np.cumsum([size for _, size in form.detail])
            parts = zip(form.detail, ends, strict=True)
            return [_value(each, content[end - size : end]) for (each, size), end in parts]
    return content


def _as_listed(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if is_pixels(Form("array", value.shape, value.dtype)):
        return Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value)
    return value.tolist()
