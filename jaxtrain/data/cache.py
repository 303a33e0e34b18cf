"""Encoded columns, streamed to files and mapped back, so that data may be larger than memory.

Each is in NumPy's `.npy` format, which maps as one array however many pieces were written. An Arrow
IPC file maps as an array for each piece, from which a batch is slower to gather.
"""

import hashlib
import json
import logging
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np
from numpy.lib.format import open_memmap, write_array_header_1_0

from jaxtrain.atomic import replacing_folder
from jaxtrain.config.cache import MARKER, cache_folder, mark_used, prune
from jaxtrain.config.units import format_size
from jaxtrain.data.dataset import Column, Ragged
from jaxtrain.errors import JaxtrainError

logger = logging.getLogger(__name__)

KEY_VERSION = 13
"""Part of every key. Raise it when the same data and settings would be encoded differently."""
_MANIFEST = "manifest.json"
_SPILL_BYTES = 256 * 2**20
_CHECKED_WHOLE, _PROBES, _PROBE_BYTES = 2**30, 4096, 4096
"""A larger file is too slow to read at every start, so it is checked in that many places."""

Arrays = dict[str, np.ndarray]


class _NpyFile:
    """An array that grows by rows. NumPy pads the header, so it can be rewritten in place."""

    def __init__(self, file: IO[bytes], like: np.ndarray) -> None:
        self._file, self._dtype, self.shape = file, like.dtype, (0, *like.shape[1:])
        self._write_header()

    def append(self, rows: np.ndarray) -> None:
        assert rows.shape[1:] == self.shape[1:], "the rows changed shape"
        self._file.write(np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data)
        self.shape = (self.shape[0] + len(rows), *self.shape[1:])

    def read(self, always_map: bool) -> np.ndarray:
        """Either way leaves the file at its end, so that more rows can follow."""
        file, size = self._file, self._file.tell()
        self._write_header()
        if always_map or size > _SPILL_BYTES:
            # A plain view, because the memmap subclass slows every index.
            return np.asarray(np.memmap(file, self._dtype, "r", file.tell(), self.shape))
        return np.frombuffer(file.read(), self._dtype).reshape(self.shape)

    def _write_header(self) -> None:
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": self.shape}
        self._file.seek(0)
        write_array_header_1_0(self._file, header)
        self._file.flush()


class Store(ExitStack):
    """Named arrays that grow by rows. Without a folder, they stay in memory while small."""

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__()
        self._folder = folder
        self._files: dict[str, _NpyFile] = {}

    def append(self, name: str, rows: np.ndarray) -> None:
        if name not in self._files:
            self._files[name] = _NpyFile(self.enter_context(self._create(name)), rows)
        self._files[name].append(rows)

    def write(self, group: str, pieces: Iterable[Mapping[str, Column]]) -> dict[str, Column]:
        """Joins the pieces of each column, and returns the whole columns."""
        for piece in pieces:
            for column, rows in piece.items():
                name = f"{group}.{column}"
                if isinstance(rows, Ragged):
                    if name not in self._files:
                        self.append(f"{name}.offsets", np.zeros(1, np.int64))
                    written = self._files[name].shape[0] if name in self._files else 0
                    self.append(f"{name}.offsets", rows.offsets[1:] + written)
                self.append(name, rows.values if isinstance(rows, Ragged) else rows)
        return columns_of(group, self.arrays(f"{group}."))

    def arrays(self, prefix: str = "") -> Arrays:
        names = (name for name in self._files if name.startswith(prefix))
        return {name: self._files[name].read(always_map=bool(self._folder)) for name in names}

    def _create(self, name: str) -> IO[bytes]:
        if self._folder is None:
            return SpooledTemporaryFile(_SPILL_BYTES)
        return (self._folder / name).open("w+b")


def columns_of(group: str, arrays: Arrays) -> dict[str, Column]:
    """The columns that `Store.write` wrote under a name."""
    columns: dict[str, Column] = {}
    for name, values in arrays.items():
        if name.startswith(f"{group}.") and not name.endswith(".offsets"):
            offsets = arrays.get(f"{name}.offsets")
            columns[name.split(".")[1]] = values if offsets is None else Ragged(values, offsets)
    return columns


def cached(
    key: object, build: Callable[[Store], Any], size: Callable[[], int] = lambda: 0
) -> tuple[Any, Arrays]:
    """What `build` returns, which must suit JSON, and what it stores; built once for each key.

    `size` gives the bytes that it will store, where that is known.
    """
    digest = hashlib.sha256(json.dumps([KEY_VERSION, key], sort_keys=True).encode())
    folder = cache_folder("data") / digest.hexdigest()[:32]
    if entry := _load(folder):
        return entry
    from filelock import FileLock

    with _explaining_disk_errors():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            # Another process may have built it while this one waited.
            return _load(folder) or _build(folder, build, size())


def _build(folder: Path, build: Callable[[Store], Any], size: int) -> tuple[Any, Arrays]:
    shutil.rmtree(folder, ignore_errors=True)  # A damaged entry's room may be needed.
    # Disk errors are explained inside, before `replacing_folder` gives its more general advice.
    with replacing_folder(folder) as new, _explaining_disk_errors(), Store(new) as store:
        prune("data", size)
        if size > (free := shutil.disk_usage(new).free) / 2:
            logger.warning(
                "The encoded data will take %s in %s, which has %s free. To need less, lower "
                "data.shape or set data.limit; or set JAXTRAIN_CACHE to a larger disk.",
                *(format_size(size), folder.parent, format_size(free)),
            )
        (new / MARKER).touch()
        details, arrays = build(store), store.arrays()
        manifest = {"details": details, "arrays": [*arrays], "crc32": _checksum(details, arrays)}
        (new / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
    return details, arrays


def _load(folder: Path) -> tuple[Any, Arrays] | None:
    """The entry in a folder, or None unless it is whole."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
        details, names = manifest["details"], manifest["arrays"]
        arrays = {name: np.asarray(open_memmap(folder / name, "r")) for name in names}
        mark_used(folder)
        return (details, arrays) if manifest["crc32"] == _checksum(details, arrays) else None
    except Exception:  # NumPy parses a header as Python, so damage raises errors of many kinds.
        return None


def _checksum(details: Any, arrays: Arrays) -> int:
    layouts = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    crc32 = zlib.crc32(json.dumps([details, layouts]).encode())
    for array in arrays.values():
        content = array.reshape(-1).view(np.uint8)
        if len(content) > _CHECKED_WHOLE:
            starts = np.linspace(0, len(content) - _PROBE_BYTES, _PROBES).astype(np.int64)
            content = np.concatenate([content[start : start + _PROBE_BYTES] for start in starts])
        crc32 = zlib.crc32(content.data, crc32)
    return crc32


@contextmanager
def _explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaxtrainError(
            f"Could not prepare the data in {cache_folder('data')}: {error}. Free some space there "
            "(`jaxtrain cache` shows what can go), or set JAXTRAIN_CACHE to another folder."
        ) from error
