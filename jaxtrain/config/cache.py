"""What jaxtrain keeps on this disk and can make again, and when it lets go of it.

`JAXTRAIN_CACHE` may name a folder that holds other things, so only names of our own form are ever
listed or removed.
"""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MARKER = ".jaxtrain"
"""In every local run folder. It is written first, so that a killed run is known to be ours."""

MOST_BYTES = 20 * 10**9
"""For each kind; or a quarter of the disk, if that is less."""
_UNUSED_SECONDS, _IN_USE_SECONDS = 30 * 86400, 3600

IsSpare = Callable[[Path], bool] | None
"""For entries that cannot simply be made again: whether there is another copy."""


class Kind(NamedTuple):
    purpose: str
    names: str
    witnesses: tuple[str, ...] = ()
    """An entry that is a folder has one of these."""


_COPY = r".*-[0-9a-f]{12}(\.old-\d+)?"
_ENTRY_OR_UNFINISHED = r"[0-9a-f]{32}|\.[0-9a-f]{32}\.unfinished-\w+"
KINDS = {
    "data": Kind("encoded data", _ENTRY_OR_UNFINISHED, ("manifest.json", MARKER)),
    "compilation": Kind("compiled programs", r"jaxtrain-[0-9a-f]{32}\.zip|.+-[0-9a-f]{64}-cache"),
    "merged": Kind("adapters merged with their base", "[0-9a-f]{32}", ("config.json",)),
    "fetched": Kind("models fetched from mirrors", _COPY, ("run.json", MARKER)),
    "staged": Kind("local copies of runs on Drive", _COPY, (MARKER,)),
}


class Entry(NamedTuple):
    path: Path
    size: int
    used: float


def cache_folder(kind: str = "") -> Path:
    """`$JAXTRAIN_CACHE/kind`, or `~/.cache/jaxtrain/kind`. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxtrain"
    return Path(os.environ.get("JAXTRAIN_CACHE") or default).absolute() / kind


def entries(kind: str) -> list[Entry]:
    """The most recently used first."""
    found, (_, names, witnesses) = [], KINDS[kind]
    for path in cache_folder(kind).glob("*"):
        is_ours = any((path / name).exists() for name in witnesses) if witnesses else path.is_file()
        if is_ours and re.fullmatch(names, path.name) and not path.is_symlink():
            with suppress(FileNotFoundError):  # Another process may be pruning.
                files = (each for each in [path, *path.rglob("*")] if each.is_file())
                found.append(
                    Entry(path, sum(f.stat().st_size for f in files), path.stat().st_mtime)
                )
    return sorted(found, key=lambda entry: -entry.used)


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def prune(kind: str, needed: int = 0, is_spare: IsSpare = None) -> None:
    """Removes what is long unused, and the oldest until `needed` more bytes are within bounds."""
    if not (found := entries(kind)):
        return
    disk = shutil.disk_usage(cache_folder(kind))
    room = min(MOST_BYTES, disk.total // 4, disk.free + sum(e.size for e in found)) - needed
    for entry in found:
        room, idle = room - entry.size, time.time() - entry.used
        # Drive may be days behind what it acknowledged, so only age removes a staged run.
        is_in_the_way = room < 0 and idle > _IN_USE_SECONDS and kind != "staged"
        if is_in_the_way or idle > _UNUSED_SECONDS:
            remove(entry.path, is_spare)


def remove(path: Path, is_spare: IsSpare = None) -> bool:
    """False for an entry that a process holds, or that is not spare."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_spare and not is_spare(path):
                return False
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
        finally:
            os.close(descriptor)
    except OSError:
        return not path.exists()
    return True
