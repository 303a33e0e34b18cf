"""The files that hold compiled programs: small zip archives, whose checksums show any damage."""

import hashlib
import io
import os
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

SMALL_BYTES = 2**18
"""A run has dozens of programs under this size, and a few over it."""
BUNDLE_BYTES = 16 * 2**20

OURS = re.compile(r"jaxtrain-[0-9a-f]{32}\.zip")


def file_name(*parts: str) -> str:
    return f"jaxtrain-{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}.zip"


def pack(members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def read(path: Path) -> dict[str, bytes]:
    """A file's members, or none if it is missing or damaged. It now counts as recently used."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return {}
    touch(path)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except Exception:  # The kind of error depends on which bytes are damaged.
        return {}


def touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def merged(old: Mapping[str, bytes], new: Mapping[str, bytes]) -> dict[str, bytes]:
    """The members of one bundle, oldest first. The oldest go if there is no room."""
    members = {name: data for name, data in old.items() if name not in new} | dict(new)
    excess = sum(map(len, members.values())) - BUNDLE_BYTES
    while excess > 0:
        excess -= len(members.pop(next(iter(members))))
    return members


def listing(folder: Path, ours: re.Pattern[str] = OURS) -> dict[str, os.stat_result]:
    """Our files in `folder`. Links and subfolders are never ours."""
    found = {}
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # Another process may be pruning.
                if ours.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    found[entry.name] = entry.stat()
    return found


def prune(folder: Path, size: int, count: int, ours: re.Pattern[str] = OURS) -> None:
    """Removes the least recently used of our files, until the rest are within both limits."""
    files = listing(folder, ours)
    for name in sorted(files, key=lambda name: -files[name].st_mtime_ns):
        size, count = size - files[name].st_size, count - 1
        if size < 0 or count < 0:
            with suppress(FileNotFoundError):
                os.truncate(folder / name, 0)  # Drive's trash counts against the quota.
                (folder / name).unlink()
