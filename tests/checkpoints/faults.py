"""A remote filesystem that misbehaves to order, and ways to damage files.

    remote = Remote(tmp_path / "bucket")
    remote.set(bytes_per_second=20e6)
    mirror = remote.url("run")          # Its files lie in remote.folder / "run".

It always refuses renames. Its faults are kept in a file, so they reach other processes too:
`python -m tests.checkpoints.faults train --config ...` is jaxtrain with `faulty://` registered.
"""

import errno
import json
import os
import resource
import runpy
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import fsspec
from fsspec.implementations.local import LocalFileSystem

_FAULTS = "faults.json"
_watchers = {}


class Remote:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.set()

    def url(self, name="run"):
        return f"faulty://{self.folder / name}"

    def set(self, *, bytes_per_second=None, latency=0.0, down=False):
        """Replaces the faults. `latency` is in seconds per call; `down` fails every call."""
        faults = {"bytes_per_second": bytes_per_second, "latency": latency, "down": down}
        (self.folder / "faults.new").write_text(json.dumps(faults))
        (self.folder / "faults.new").replace(self.folder / _FAULTS)

    @contextmanager
    def watch(self, watcher):
        """Calls `watcher(event, path)` after each "open" and "write", and before each "remove".

        It hears only this process, on the thread that writes, which it may hold up.
        """
        _watchers[self.folder] = watcher
        try:
            yield
        finally:
            del _watchers[self.folder]


def _suffer(path, size=0):
    file = next(p / _FAULTS for p in Path(path).parents if (p / _FAULTS).exists())
    faults = json.loads(file.read_text())
    if faults["down"]:
        raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))
    time.sleep(faults["latency"] + size / (faults["bytes_per_second"] or float("inf")))


def _announce(event, path):
    for folder, watcher in list(_watchers.items()):
        if Path(path).is_relative_to(folder):
            watcher(event, Path(path))


class _FaultyFile:
    def __init__(self, path, mode):
        self._path = path
        self._file = Path(path).open(mode, buffering=0)  # noqa: SIM115
        if "w" in mode:
            _announce("open", path)

    def read(self, size=-1):
        data = self._file.read(size)
        _suffer(self._path, len(data))
        return data

    def write(self, data):
        """Writes in two halves, so that a fault or a kill can tear the file."""
        for half in (data[: len(data) // 2], data[len(data) // 2 :]):
            _suffer(self._path, len(half))
            self._file.write(half)
            _announce("write", self._path)
        return len(data)

    def close(self):
        self._file.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class FaultyFileSystem(fsspec.AbstractFileSystem):
    protocol = "faulty"
    root_marker = "/"

    def ls(self, path, detail=True, **_):
        _suffer(path)
        return LocalFileSystem().ls(path, detail=detail)

    def info(self, path, **_):
        _suffer(path)
        return LocalFileSystem().info(path)

    def _open(self, path, mode="rb", **_):
        _suffer(path)
        return _FaultyFile(path, mode)

    def makedirs(self, path, exist_ok=False):
        _suffer(path)
        Path(path).mkdir(parents=True, exist_ok=exist_ok)

    def rmdir(self, path):
        _suffer(path)
        Path(path).rmdir()

    def rm_file(self, path):
        _suffer(path)
        _announce("remove", path)
        Path(path).unlink()

    def mv(self, *_, **__):
        raise OSError(errno.EPERM, "renames are refused")


fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)


def largest_file(folder):
    return max((p for p in Path(folder).rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def damage(path, how):
    """Makes a file "missing", "empty", or "altered" in one bit."""
    if how == "missing":
        path.unlink()
    elif how == "empty":
        path.write_bytes(b"")
    else:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)


@contextmanager
def full_disk(largest_bytes):
    """No file of this process may grow past `largest_bytes`."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_bytes, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # An import would leave half a .pyc.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


if __name__ == "__main__":
    runpy.run_module("jaxtrain", run_name="__main__")
