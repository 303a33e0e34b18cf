"""What JAX asks for a compiled program: this disk first, and then a lasting folder.

JAX's own cache cannot fetch from a second place, and never replaces a damaged entry.
"""

import logging
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import jax
from jax.extend.backend import get_backend

from jaxtrain.atomic import replacing_file
from jaxtrain.config.cache import cache_folder
from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware import program_files as files
from jaxtrain.hardware.distributed import host_count
from jaxtrain.hardware.jax_internals import TUNING, replace_jax_cache

logger = logging.getLogger(__name__)

LOCAL_BYTES, LOCAL_FILES = 2 * 10**9, 5000

_OURS_OR_JAXS = re.compile(rf"{files.OURS.pattern}|.+-[0-9a-f]{{64}}-cache")
_RESULT = re.compile(rf"{TUNING}/(?!tmp/)(?:[\w+=-][\w+=., -]*/)*[\w+=-]+\.(?:textproto|pb)")


class Lasting(Protocol):
    def fetch(self, key: str) -> bytes | None: ...

    def bundled(self) -> Mapping[str, bytes]: ...

    def keep(self, key: str, value: bytes, *, is_new: bool = False) -> None: ...


def chip_and_versions(device: jax.Device) -> str:
    """Programs and autotuning results are of use only where this is the same."""
    return f"{jax.__version__} {get_backend().platform_version} {device.device_kind}"


class LocalFolder:
    """Programs and autotuning results on this disk. A damaged one reads as missing."""

    def __init__(self, path: Path, device: jax.Device) -> None:
        self.path = self.for_jax = path
        self._tuning_file = path / files.file_name(TUNING, chip_and_versions(device))
        self._tuned: dict[str, bytes] = {}
        self._lock, self._has_warned = threading.Lock(), False
        with self._or_warn():
            path.mkdir(parents=True, exist_ok=True)
            files.prune(path, LOCAL_BYTES, LOCAL_FILES, _OURS_OR_JAXS)
        # Hosts share out the autotuning, so one must not know results that another lacks.
        self._keeps_tuning = device.platform == "gpu" and host_count() == 1
        if device.platform == "gpu" and is_available():
            # XLA fails on a damaged result, so it gets a new folder with only checked ones in it.
            self._scratch = tempfile.TemporaryDirectory(prefix="jaxtrain-tuning-")
            self.for_jax = Path(self._scratch.name)
            with self._or_warn():
                self.add_tuning(files.read(self._tuning_file))

    def get(self, key: str) -> bytes | None:
        with self._or_warn():
            return files.read(self.path / files.file_name(key)).get(key)
        return None

    def put(self, key: str, value: bytes) -> None:
        with self._or_warn():
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / files.file_name(key)).write_bytes(files.pack({key: value}))
            if len(value) > files.SMALL_BYTES:
                files.prune(self.path, LOCAL_BYTES, LOCAL_FILES, _OURS_OR_JAXS)

    def add_tuning(self, members: Mapping[str, bytes]) -> None:
        """Gives XLA the autotuning results among `members`."""
        with self._lock, self._or_warn():
            for name in members.keys() - self._tuned.keys() if self._keeps_tuning else ():
                if _RESULT.fullmatch(name):
                    # XLA may be reading.
                    with replacing_file(self.for_jax / name, flush=False) as unfinished:
                        unfinished.write_bytes(members[name])
                    self._tuned[name] = members[name]

    def save_tuning(self) -> dict[str, bytes]:
        """Stores what XLA has found since the last call. Returns every result."""
        with self._lock, self._or_warn():
            for path in (self.for_jax / TUNING).rglob("*") if self._keeps_tuning else ():
                name = path.relative_to(self.for_jax).as_posix()
                if name not in self._tuned and _RESULT.fullmatch(name):
                    self._tuned[name] = path.read_bytes()
            if self._tuned:
                stored = files.read(self._tuning_file)
                if new := {n: data for n, data in self._tuned.items() if n not in stored}:
                    self._tuning_file.write_bytes(files.pack(files.merged(stored, new)))
        return dict(self._tuned)

    @contextmanager
    def _or_warn(self) -> Iterator[None]:
        try:
            yield
        except (OSError, JaxtrainError) as error:  # `replacing_file` wraps a full disk's error.
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Compiled programs are not kept on this disk: %s. Set JAXTRAIN_CACHE "
                    "elsewhere.",
                    error.__cause__ or error,
                )


_local_folders: dict[tuple[Path, str], LocalFolder] = {}
_lasting: list[Lasting | None] = [None]
_small_programs: dict[str, bytes] = {}
"""JAX holds these in memory and will not ask again, though a later run may use them."""


class _Cache:
    """JAX calls this from any thread that compiles."""

    def __init__(self, path: str, open_jaxs_own: Callable[[], Any]) -> None:
        self._path = path  # JAX logs it.
        self._ours = next((f for f in _local_folders.values() if str(f.for_jax) == path), None)
        self._local = self._ours or open_jaxs_own()

    def get(self, key: str) -> bytes | None:
        value, lasting = self._local.get(key), _lasting[-1]
        if value is None and lasting:
            value = lasting.fetch(key)
            if value is not None:
                self._local.put(key, value)
            elif self._ours:
                self._ours.add_tuning(lasting.bundled())
        # A user's folder has no checksums, so what is found there is not passed on.
        if value is not None and self._ours:
            _pass_on(key, value, is_new=False)
        return value

    def put(self, key: str, value: bytes) -> None:
        _pass_on(key, value, is_new=True)
        self._local.put(key, value)
        tuned = self._ours.save_tuning() if self._ours else {}
        if lasting := _lasting[-1]:
            for name, result in tuned.items():
                lasting.keep(name, result)


def _pass_on(key: str, value: bytes, is_new: bool) -> None:
    global _small_programs
    if len(value) <= files.SMALL_BYTES:
        _small_programs = files.merged(_small_programs, {key: value})
    if lasting := _lasting[-1]:
        lasting.keep(key, value, is_new=is_new)


def folder_for_jax(device: jax.Device) -> Path:
    """Opens the local folder, and returns the value for `jax_compilation_cache_dir`."""
    is_available()
    key = cache_folder("compilation"), chip_and_versions(device)
    if key not in _local_folders:
        _local_folders[key] = LocalFolder(key[0], device)
    return _local_folders[key].for_jax


@contextmanager
def backed_by(lasting: Lasting | None) -> Iterator[None]:
    """Programs that any thread compiles in this block are looked for, and kept, in `lasting`."""
    _lasting.append(lasting)
    try:
        if lasting:
            for key, value in _small_programs.items():
                lasting.keep(key, value)
        yield
    finally:
        _lasting.pop()


@cache
def is_available() -> bool:
    """Whether this JAX lets its cache be replaced. The first call replaces it."""
    return replace_jax_cache(_Cache)
