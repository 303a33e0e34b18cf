"""Encoded columns, streamed to files and mapped back, so that data may be larger than memory."""

import hashlib
import json
import logging
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxtrain.config.cache import MARKER, cache_folder, mark_used, prune
from jaxtrain.config.units import format_size
from jaxtrain.data.dataset import Column, Ragged
from jaxtrain.errors import JaxtrainError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 11
"""Part of every key. Raise it when the same data and settings would be encoded differently."""
_MANIFEST = "manifest.json"
_SPILL_BYTES = 256 * 2**20
_CHECKED_WHOLE, _PROBES, _PROBE_BYTES = 2**30, 4096, 4096
"""A larger file is too slow to read at every start, so it is checked in that many places."""

Arrays = dict[str, np.ndarray]
Piece = Mapping[str, Column]


class Store:
    """Named arrays that grow by rows. Without a folder, they stay in memory while small."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {}
        self._open = ExitStack()
        self.layout: dict[str, tuple[str, list[int]]] = {}

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *error: object) -> None:
        self._open.close()

    def append(self, name: str, rows: np.ndarray) -> None:
        if name not in self._files:
            self._files[name] = self._open.enter_context(self._create(name))
            self.layout[name] = (rows.dtype.str, [0, *rows.shape[1:]])
        dtype, shape = self.layout[name]
        assert list(rows.shape[1:]) == shape[1:], f"the rows of {name} changed shape"
        self._files[name].write(np.ascontiguousarray(rows, dtype).reshape(-1).view(np.uint8).data)
        shape[0] += len(rows)

    def write(self, group: str, pieces: Iterable[Piece]) -> dict[str, Column]:
        """Joins the pieces of each column, and returns the whole columns."""
        for piece in pieces:
            for column, rows in piece.items():
                name = f"{group}.{column}"
                if isinstance(rows, Ragged):
                    if name not in self.layout:
                        self.append(f"{name}.offsets", np.zeros(1, np.int64))
                    written = self.layout[name][1][0] if name in self.layout else 0
                    self.append(f"{name}.offsets", rows.offsets[1:] + written)
                self.append(name, rows.values if isinstance(rows, Ragged) else rows)
        return columns_of(group, self.arrays(f"{group}."))

    def arrays(self, prefix: str = "") -> Arrays:
        return {name: self._read(name) for name in self._files if name.startswith(prefix)}

    def sync(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def _create(self, name: str) -> IO[bytes]:
        if self._folder is None:
            return tempfile.SpooledTemporaryFile(_SPILL_BYTES)
        return (self._folder / name).open("w+b")

    def _read(self, name: str) -> np.ndarray:
        file, (dtype, shape) = self._files[name], self.layout[name]
        file.flush()
        if self._folder or file.tell() > _SPILL_BYTES:
            return _mapped(file, dtype, shape)
        file.seek(0)
        return np.frombuffer(file.read(), dtype).reshape(shape)


def columns_of(group: str, arrays: Arrays) -> dict[str, Column]:
    """The columns that `Store.write` wrote under a name."""
    columns: dict[str, Column] = {}
    for name, values in arrays.items():
        if name.startswith(f"{group}.") and not name.endswith(".offsets"):
            offsets = arrays.get(f"{name}.offsets")
            columns[name.split(".")[1]] = values if offsets is None else Ragged(values, offsets)
    return columns


def cached(
    key: object, build: Callable[[Store], Any], size: Callable[[], int] = int
) -> tuple[Any, Arrays]:
    """What `build` returns, which must suit JSON, and what it stores; built once for each key.

    `size` gives the bytes that it will store, where that is known.
    """
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, key], sort_keys=True).encode())
    folder = cache_folder("data") / digest.hexdigest()[:32]
    if entry := _load(folder):
        return entry
    from filelock import FileLock

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            # Another process may have built it while this one waited.
            return _load(folder) or _build(folder, build, size())
    except OSError as error:
        raise JaxtrainError(
            f"Could not prepare the data in {folder.parent}: {error}. Free some space there "
            "(`jaxtrain cache` shows what can go), or set JAXTRAIN_CACHE to another folder."
        ) from error


def _build(folder: Path, build: Callable[[Store], Any], size: int) -> tuple[Any, Arrays]:
    shutil.rmtree(folder, ignore_errors=True)
    prune("data", size)
    if size > (free := shutil.disk_usage(folder.parent).free) / 2:
        logger.warning(
            "The encoded data will take %s in %s, which has %s free. To need less, lower "
            "data.shape or set data.limit; or set JAXTRAIN_CACHE to a larger disk.",
            *(format_size(size), folder.parent, format_size(free)),
        )
    folder.mkdir()
    try:
        (folder / MARKER).touch()
        with Store(folder) as store:
            details = build(store)
            store.sync()
            arrays = store.arrays()
            # The manifest comes last: without it, the files are never read.
            content = {"details": details, "arrays": store.layout}
            manifest = json.dumps(content | {"crc32": _checksum(content, arrays)})
            (folder / _MANIFEST).write_text(manifest, encoding="utf-8")
            return details, arrays
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _load(folder: Path) -> tuple[Any, Arrays] | None:
    """The entry in a folder, or None unless it is whole."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
        stated, arrays = manifest.pop("crc32"), {}
        for name, (dtype, shape) in manifest["arrays"].items():
            if (folder / name).stat().st_size != math.prod(shape) * np.dtype(dtype).itemsize:
                return None
            with (folder / name).open("rb") as file:
                arrays[name] = _mapped(file, dtype, shape)
        mark_used(folder)
        return (manifest["details"], arrays) if stated == _checksum(manifest, arrays) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _checksum(manifest: Any, arrays: Arrays) -> int:
    crc32 = zlib.crc32(json.dumps(manifest).encode())
    for array in arrays.values():
        content = array.reshape(-1).view(np.uint8)
        if len(content) > _CHECKED_WHOLE:
            starts = np.linspace(0, len(content) - _PROBE_BYTES, _PROBES).astype(np.int64)
            content = np.concatenate([content[start : start + _PROBE_BYTES] for start in starts])
        crc32 = zlib.crc32(content.data, crc32)
    return crc32


def _mapped(file: IO[bytes], dtype: str, shape: list[int]) -> np.ndarray:
    if not math.prod(shape):
        return np.zeros(shape, dtype)
    # A plain view, because the memmap subclass slows every index.
    return np.asarray(np.memmap(file, dtype, mode="r", shape=tuple(shape)))
