"""Tensors that are read when they are needed, and safetensors files of them."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxtrain.errors import UserError

_DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(jnp.bfloat16),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "U8": np.dtype(np.uint8),
    "BOOL": np.dtype(np.bool_),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_SLAB_BYTES = 2**25

Reader = Callable[[], np.ndarray]


class Tensor(NamedTuple):
    """An array that is not in memory until it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Reader

    @classmethod
    def of(cls, array: Any) -> "Tensor":
        """An array that is on a device stays there until it is read."""
        if isinstance(array, cls):
            return array
        return cls(tuple(array.shape), np.dtype(array.dtype), lambda: np.asarray(array))

    def rearranged(self, view: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        """The same numbers transposed, sliced or reshaped."""
        hollow = np.broadcast_to(np.zeros((), self.dtype), self.shape)  # Takes no memory.
        return Tensor(view(hollow).shape, self.dtype, lambda: view(self.read()))

    def sliced(self, *index: Any) -> "Tensor":
        return self.rearranged(lambda array: array[index])

    def astype(self, dtype: np.dtype) -> "Tensor":
        return Tensor(self.shape, dtype, lambda: self.read().astype(dtype, copy=False))


def round_stochastically(total: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Up or down, so as to be right on average. It overwrites `total`, and its draws are fixed.

    Much of an adapter's change is under half a step of bfloat16, and to the nearest, a weight
    would round back to what it was.
    """
    if dtype.itemsize == 2:
        total = np.ascontiguousarray(total, np.float32)
        dropped = np.uint16(2 ** (23 - jnp.finfo(dtype).nmant) - 1)
        bits, draws = total.reshape(-1).view(np.uint32), np.random.PCG64(0)
        for part in np.array_split(bits, bits.size // 2**22 + 1):  # A whole matrix may be a GB.
            part += draws.random_raw(part.size // 4 + 1).view(np.uint16)[: part.size] & dropped
            part &= ~np.uint32(dropped)
    return total.astype(dtype, copy=False)


def narrowed(trained: Tensor, dtype: np.dtype) -> Tensor:
    """A weight that trained whole, at the base's precision."""
    if trained.dtype.itemsize <= dtype.itemsize:
        return trained.astype(dtype)
    return Tensor(trained.shape, dtype, lambda: round_stochastically(trained.read().copy(), dtype))


def open_tensors(file: Path) -> dict[str, Tensor]:
    """Reads the header alone."""
    try:
        with safe_open(file, framework="np") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            header = {name: (s.get_shape(), s.get_dtype()) for name, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise UserError(f"Cannot read {file}: {error}. Copy or download it again.") from error
    for name, (_, code) in header.items():
        if code not in _DTYPES:
            raise UserError(
                f"{file} stores {name} as {code}. Choose a model that is not quantised."
            )
    return {
        name: Tensor(tuple(shape), _DTYPES[code], partial(_read, file, name))
        for name, (shape, code) in header.items()
    }


def _read(file: Path, name: str) -> np.ndarray:
    # The library maps the file and copies from it, and so holds the tensor twice.
    with file.open("rb") as stream:
        entry = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        found = np.fromfile(stream, np.uint8, end - start, offset=start)
    return found.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> None:
    """In place of the library's writer, which needs every tensor in memory. It is not atomic."""
    # With the widest types first, every tensor starts at a multiple of its item size.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        shape, dtype, _ = tensors[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            _write(stream, tensors[name])


def _write(stream: BinaryIO, tensor: Tensor) -> None:
    """Some rows at a time, or a transposed tensor would be in memory twice."""
    array = np.atleast_1d(tensor.read())
    for rows in np.array_split(array, array.nbytes // _SLAB_BYTES + 1):
        stream.write(np.ascontiguousarray(rows, tensor.dtype).reshape(-1).view(np.uint8).data)
