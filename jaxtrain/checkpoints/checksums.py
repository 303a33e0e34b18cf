"""Checksums of files, and JSON that carries its own.

CRC-32 is enough, as only accidental damage has to be detected. It runs at gigabytes a second
and releases the GIL, so it barely slows training.
"""

import json
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

CHUNK_BYTES = 4 * 2**20


class DamagedError(Exception):
    """A file is missing, or is not what its checksum says."""


class Checksum(NamedTuple):
    size: int
    crc32: int


def checksum_of(chunks: Iterable[bytes]) -> Checksum:
    size = crc32 = 0
    for chunk in chunks:
        size, crc32 = size + len(chunk), zlib.crc32(chunk, crc32)
    return Checksum(size, crc32)


def checked(chunks: Iterable[bytes], expected: Checksum, name: str) -> Iterator[bytes]:
    """Passes `chunks` on, and raises at the end if they were not the expected ones."""
    size = crc32 = 0
    for chunk in chunks:
        size, crc32 = size + len(chunk), zlib.crc32(chunk, crc32)
        yield chunk
    if (size, crc32) != expected:
        raise DamagedError(f"{name} fails its checksum")


def read_chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """The first `size` bytes of a file, which may be growing."""
    file.seek(0)
    while size > 0 and (chunk := file.read(min(size, CHUNK_BYTES))):
        size -= len(chunk)
        yield chunk


_remembered: dict[tuple[int, ...], Checksum] = {}


def checksum_of_file(file: BinaryIO) -> Checksum:
    """Reads the file, unless it is large and unchanged since it was last read."""
    status = os.fstat(file.fileno())
    key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if known := _remembered.get(key):
        return known
    # A file changed twice within one tick of the clock would look unchanged.
    settled = time.time() - status.st_ctime > 0.02
    checksum = checksum_of(read_chunks(file, status.st_size))
    if settled and status.st_size >= CHUNK_BYTES:
        _remembered[key] = checksum
    return checksum


def checksum_of_path(path: Path) -> Checksum | None:
    """None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return checksum_of_file(file)


def checksums_in(folder: Path) -> dict[str, Checksum]:
    """Of every file, by its name within the folder."""
    found = ((path, checksum_of_path(path)) for path in sorted(folder.rglob("*")))
    return {path.relative_to(folder).as_posix(): checksum for path, checksum in found if checksum}


def seal(content: dict[str, Any]) -> bytes:
    """`content` as JSON that `unseal` can tell from a torn or altered copy."""
    content = json.loads(json.dumps(content))  # As it will be read: tuples are lists, keys text.
    crc32 = zlib.crc32(json.dumps(content).encode())
    return json.dumps({"crc32": crc32, "content": content}).encode()


def unseal(data: bytes, name: str) -> dict[str, Any]:
    try:
        sealed = json.loads(data)
        if sealed["crc32"] == zlib.crc32(json.dumps(sealed["content"]).encode()):
            return sealed["content"]
    except (ValueError, KeyError, TypeError):
        pass
    raise DamagedError(f"{name} fails its checksum")
