"""Writes a GGUF file, with one tensor in memory at a time."""

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage

from jaxtrain.data.progress import with_progress
from jaxtrain.errors import UserError
from jaxtrain.hf.tensors import Tensor

TYPES = {
    "f16": (Storage.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Storage.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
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
    writer: gguf.GGUFWriter, path: Path, tensors: Mapping[str, Tensor], type: str
) -> None:
    storages = {name: _storage(tensor, TYPES[type][0]) for name, tensor in tensors.items()}
    for name, storage in storages.items():
        shape = gguf.quant_shape_to_byte_shape(tensors[name].shape, storage)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), storage)
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    # The library would take each tensor whole, and would not say that the disk is full.
    def work() -> Iterator[tuple[int, None]]:
        for name, tensor in tensors.items():
            writer.write_padding(stream, stream.tell())
            stream.writelines(_slabs(name, tensor, storages[name]))
            yield tensor.shape[0], None
        writer.write_padding(stream, stream.tell())

    with path.open("ab") as stream:
        list(with_progress(work(), "Exporting", sum(t.shape[0] for t in tensors.values())))


def _storage(tensor: Tensor, wanted: Storage) -> Storage:
    if len(tensor.shape) == 1:
        return Storage.F32
    return Storage.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _slabs(name: str, tensor: Tensor, storage: Storage) -> Iterator[bytes]:
    array = np.atleast_2d(tensor.read())
    rows = max(1, _SLAB_NUMBERS // array.shape[1])
    for start in range(0, len(array), rows):
        slab = np.ascontiguousarray(array[start : start + rows], np.float32)
        largest = float(np.abs(slab).max())
        if not math.isfinite(largest):
            raise UserError(f"The weight {name} is not finite. Train again at a lower rate.")
        if storage == Storage.F16 and largest > float(np.finfo(np.float16).max):
            raise UserError(f"The weight {name} holds {largest:g}, beyond f16. Try --type q8_0.")
        yield gguf.quantize(slab, storage).tobytes()
