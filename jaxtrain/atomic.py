"""Writes that a kill leaves either done or not begun."""

import ctypes
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxtrain.errors import writing

REPLACING = threading.Lock()
"""No folder is replaced while this is held, so a thread can open all of its files."""

_UNFINISHED = ".unfinished"
PREVIOUS = ".previous"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def write_text(path: Path, text: str) -> None:
    """Replaces a file with `text`, in UTF-8."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    with replacing_file(path) as temporary:
        temporary.write_bytes(content)


@contextmanager
def replacing_file(path: Path, flush: bool = True) -> Iterator[Path]:
    """Yields a name to write to. That file becomes `path` if the block succeeds.

    A file that will not outlive the process needs no `flush` to disk, which takes milliseconds.
    """
    temporary = unfinished_name(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            if flush:
                _flush(temporary)
            temporary.replace(path)
            if flush:
                _flush(path.parent)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which replaces `path` if the block succeeds."""
    clean_up(path.parent, path.name)
    temporary = unfinished_name(path)
    try:
        with writing(path):
            temporary.mkdir(parents=True)
            yield temporary
            commit_folder(temporary, path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def commit_folder(finished: Path, path: Path) -> None:
    """Flushes the folder `finished` to disk and makes it `path`."""
    for entry in [*finished.rglob("*"), finished]:
        if entry.is_file() or entry.is_dir():  # Not a link that leads nowhere.
            _flush(entry)
    with REPLACING:
        if not path.exists():
            finished.rename(path)
        elif not _exchange(finished, path):
            # A kill between these two renames is undone by `clean_up`.
            previous = path.rename(path.with_name(f".{path.name}{PREVIOUS}"))
            finished.rename(path)
            previous.rename(finished)
    _flush(path.parent)
    shutil.rmtree(finished, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Deletes a folder, so that no part of it is ever found under its name."""
    shutil.rmtree(path.rename(unfinished_name(path)))


def unfinished_name(path: Path, tag: str | None = None) -> Path:
    """A hidden name beside `path`, which `clean_up` recognises as temporary."""
    return path.with_name(f".{path.name}{_UNFINISHED}-{tag or os.urandom(4).hex()}")


def clean_up(folder: Path, name: str | None = None) -> None:
    """Removes what killed writes of `name`, or of anything, left in `folder`."""
    for entry in list(folder.glob(".*")):
        if entry.name.endswith(PREVIOUS):
            target = entry.name[1:].removesuffix(PREVIOUS)
        elif _UNFINISHED in entry.name:
            target = entry.name[1:].partition(_UNFINISHED)[0]
        else:
            continue
        if name not in (None, target):
            continue
        if entry.name.endswith(PREVIOUS) and not (folder / target).exists():
            entry.rename(folder / target)
        elif entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink(missing_ok=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system can. `os` has no call for this."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None:
        return False
    return rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some filesystems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
