"""Writes a GGUF file and reads it back, with one tensor in memory at a time."""

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage

from jaxtrain.data.progress import with_progress
from jaxtrain.errors import UserError
from jaxtrain.hf.tensors import Tensor, round_stochastically
from jaxtrain.kernels.quantized import dither

TYPES = {
    "f16": (Storage.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Storage.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
STEPS = {"f16": 2**-10, "q8_0": 0.025}
"""The most that each type's rounding moves a tensor, as a share of its size."""
_NEXT_KEY = gguf.Keys.General.FILE_TYPE.encode()
MARK = b"jaxtrain" + struct.pack("<Q", len(_NEXT_KEY)) + _NEXT_KEY
"""In our files only. llama-quantize copies our name, but moves the key that follows it."""

_SLAB_NUMBERS = 2**22


def new_writer(architecture: str, name: str, type: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_quantized_by("jaxtrain")
    writer.add_file_type(TYPES[type][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_name(name)
    return writer


def write_file(
    writer: gguf.GGUFWriter,
    path: Path,
    tensors: Mapping[str, Tensor],
    type: str,
    was_quantised: bool = False,
) -> dict[str, Tensor]:
    """Returns the tensors as the file holds them.

    The nearest step of q8_0 hides a small change to a weight that lies on it, and magnifies one to
    a weight halfway between two. Most quantised weights lie so, and need a whole step of dither.
    For the few in bfloat16 a quarter will do, which adds hardly any noise.
    """
    storages = {name: _storage(tensor, TYPES[type][0]) for name, tensor in tensors.items()}
    for name, storage in storages.items():
        shape = gguf.quant_shape_to_byte_shape(tensors[name].shape, storage)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), storage)
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    written: dict[str, Tensor] = {}

    # The library would take each tensor whole, and would not say that the disk is full.
    def work() -> Iterator[tuple[int, None]]:
        for name, tensor in tensors.items():
            writer.write_padding(stream, stream.tell())
            read = partial(_read, path, stream.tell(), tensor.shape, storages[name])
            written[name] = Tensor(tensor.shape, np.dtype(np.float32), read)
            spread = 1 if was_quantised and name.startswith("blk.") else 0.25
            stream.writelines(_slabs(name, tensor, storages[name], spread))
            yield tensor.shape[0], None
        writer.write_padding(stream, stream.tell())

    with path.open("ab") as stream:
        list(with_progress(work(), "Exporting", sum(t.shape[0] for t in tensors.values())))
    return written


def _storage(tensor: Tensor, wanted: Storage) -> Storage:
    if len(tensor.shape) == 1:
        return Storage.F32
    return Storage.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _slabs(name: str, tensor: Tensor, storage: Storage, spread: float) -> Iterator[bytes]:
    draws = np.random.PCG64(0)
    for rows in _split(tensor.read()):
        slab = np.array(rows, np.float32, order="C")
        largest = float(np.abs(slab).max())
        if not math.isfinite(largest):
            raise UserError(f"The weight {name} is not finite. Train again at a lower rate.")
        if storage == Storage.F16 and largest > float(np.finfo(np.float16).max):
            raise UserError(f"The weight {name} holds {largest:g}, beyond f16. Try --type q8_0.")
        if storage == Storage.F16 and _is_near_float16(slab):
            slab = round_stochastically(slab, np.dtype(np.float16))
        elif storage == Storage.Q8_0:
            slab = slab.reshape(-1, gguf.GGML_QUANT_SIZES[storage][0])
            slab += dither(draws, slab.shape) * (np.abs(slab).max(axis=1)[:, None] * spread / 127)
        yield gguf.quantize(slab, storage).tobytes()


def _is_near_float16(slab: np.ndarray) -> bool:
    """As 16-bit weights are after a small change, which the nearest value would undo.

    Otherwise the 13 bits that are dropped are even, and a quarter lie about halfway.
    """
    eighths = slab.view(np.uint32).astype(np.uint16) >> 10 & 7
    return bool(((eighths == 3) | (eighths == 4)).mean() < 0.24 - slab.size**-0.5)


def _read(path: Path, start: int, shape: tuple[int, ...], storage: Storage) -> np.ndarray:
    """The library's reader makes arrays for each token of the vocabulary, which is slow."""
    array = np.empty(shape, np.float32)
    with path.open("rb") as stream:
        stream.seek(start)
        for rows in _split(array):
            sizes = gguf.quant_shape_to_byte_shape(rows.shape, storage)
            stored = np.fromfile(stream, np.uint8, math.prod(sizes)).reshape(sizes)
            rows[...] = gguf.dequantize(stored, storage)
    return array


def _split(array: np.ndarray) -> list[np.ndarray]:
    rows = np.atleast_2d(array)
    return np.array_split(rows, min(rows.size // _SLAB_NUMBERS + 1, len(rows)))
