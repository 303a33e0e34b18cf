"""Finding, opening and hashing files. Archives are read in place and never extracted."""

from __future__ import annotations

import glob
import gzip
import hashlib
import io
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

from jaxtrain.data.sources import limits
from jaxtrain.errors import UserError, did_you_mean

_SPLIT = re.compile(r"(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev)\d*")


class DataChangedError(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} was changed or moved while it was in use. If it is still being saved or "
            "uploaded, wait for that. Then run the same command."
        )
        self.path = path


@dataclass(unsafe_hash=True)
class File:
    """A file on disk, or the `member` of the zip at `path`.

    Data is read several times, and must be the same each time: that of its fingerprint.
    """

    path: Path
    member: str = ""
    archive: zipfile.ZipFile | None = None
    _stamp: tuple[int, ...] = field(default=(), compare=False, repr=False)
    _digest: bytes = field(default=b"", compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @cached_property
    def suffix(self) -> str:
        """The extension that tells the format: `.csv` for `Train.CSV.gz`."""
        return PurePosixPath(str(self).lower().removesuffix(".gz")).suffix

    @property
    def size(self) -> int:
        if self.archive:
            return self.archive.getinfo(self.member).file_size
        return self.path.stat().st_size

    @contextmanager
    def open(self, *, unpack: bool = True) -> Iterator[IO[bytes]]:
        """The content, gunzipped if need be. A failure to read it is a UserError."""
        self.check()
        stamp = self._stamp
        try:
            with self._open(unpack) as stream:
                yield stream
        except Exception:
            self._require(stamp)  # Half a file may look like a faulty one.
            raise
        self._require(stamp)

    def check(self) -> None:
        """Refuses a file that has changed since its first use. It may have been saved again."""
        now = self._stamp_now()
        if self._stamp and now != self._stamp:
            is_comparable = self._digest and now[:1] == self._stamp[:1] and not self.archive
            if not (is_comparable and File(self.path).digest() == self._digest):
                raise DataChangedError(self.path)
        self._stamp = now

    def digest(self) -> bytes:
        with self.open(unpack=False) as stream:
            digest = hashlib.file_digest(stream, "sha256").digest()  # type: ignore[call-overload]
        self._digest = digest
        return digest

    def _stamp_now(self) -> tuple[int, ...]:
        with suppress(OSError):
            found = self.path.stat()
            return found.st_size, found.st_mtime_ns, found.st_ino
        return ()

    def _require(self, stamp: tuple[int, ...]) -> None:
        if self._stamp_now() != stamp:
            raise DataChangedError(self.path) from None

    @contextmanager
    def _open(self, unpack: bool) -> Iterator[IO[bytes]]:
        try:
            with ExitStack() as stack:
                stream: Any = self._open_member() if self.archive else self.path.open("rb")
                stack.enter_context(stream)
                if unpack and stream.peek(2)[:2] == b"\x1f\x8b":
                    stream = stack.enter_context(io.BufferedReader(_Gunzipped(stream, self)))
                yield stream
        except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
            raise UserError(f"{self} is damaged or cut short ({error}). Copy it again.") from None
        except OSError as error:
            raise UserError(f"Cannot read {self}: {error.strerror or error}.") from None

    def head(self, size: int = 65536) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def _open_member(self) -> IO[bytes]:
        assert self.archive
        try:
            return self.archive.open(self.member)
        except RuntimeError:
            message = f"{self.path} has a password or an unusual compression. Unzip it first."
            raise UserError(message) from None


class _Gunzipped(io.RawIOBase):
    """Counts as it unpacks, because a gzip file does not state its size reliably."""

    def __init__(self, packed: IO[bytes], file: File) -> None:
        self._stream = gzip.GzipFile(fileobj=packed)
        self._file, self._packed, self._unpacked = file, file.size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._unpacked += count
        check_expansion(self._file, self._packed, self._unpacked)
        return count


def check_expansion(name: object, packed: int, unpacked: int) -> None:
    if unpacked > max(limits.SMALL_ARCHIVE, limits.EXPANSION * packed):
        raise UserError(
            f"{name} unpacks to more than {limits.EXPANSION} times its size, which is the limit. "
            "If you trust it, unpack it yourself and name the result."
        )


def is_junk(name: str) -> bool:
    """Whether a file or folder is one that systems and editors leave beside the data."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__", "Thumbs.db")


def files_in(path: Path) -> dict[str, File]:
    """Everything but junk in a folder or a zip, by relative name, in order."""
    if not path.is_dir():
        return _files_in_zip(path)
    found = {}
    for folder, subfolders, names in os.walk(path, followlinks=True):
        here = Path(folder)
        ancestors = {here.resolve(), *here.resolve().parents}  # a link may point back up
        subfolders[:] = [
            s for s in subfolders if not is_junk(s) and (here / s).resolve() not in ancestors
        ]
        for file in (here / name for name in names if not is_junk(name)):
            found[file.relative_to(path).as_posix()] = File(file)
    return dict(sorted(found.items()))


def _files_in_zip(path: Path) -> dict[str, File]:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, OSError):
        raise UserError(f"{path} is not a whole zip file. Copy it again.") from None
    check_expansion(path, path.stat().st_size, sum(m.file_size for m in archive.infolist()))
    found = {}
    for member in archive.namelist():
        name = PurePosixPath(member.replace("\\", "/"))  # as older Windows tools write them
        if not member.endswith(("/", "\\")) and not any(map(is_junk, name.parts)):
            found[str(name)] = File(path, member, archive)
    return dict(sorted(found.items()))


def matching_paths(location: str, key: str) -> list[Path]:
    """The file or folder of this very name, or else whatever matches it as a glob."""
    path = Path(os.path.expanduser(location))  # noqa: PTH111 (pathlib's raises for `~name.csv`)
    if os.path.exists(path):  # noqa: PTH110 (pathlib's raises if the name is too long)
        return [path]
    folder = next(filter(os.path.isdir, path.parents), Path())  # Its name may hold brackets.
    pattern = Path(glob.escape(str(folder)), path.relative_to(folder))
    matches = map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    paths = [m for m in matches if not any(is_junk(p) and p not in path.parts for p in m.parts)]
    if paths:
        return paths
    beside = sorted(glob.glob("*", root_dir=path.parent))  # noqa: PTH207
    hint = did_you_mean(path.name, beside) if beside else ""
    raise UserError(f"{key}: nothing is at {location} (from {Path.cwd()}). {hint}".strip())


def hash_files(files: Iterable[File], *details: object) -> str:
    """A hash of the files' bytes in order, and of any details that decide how they are read."""
    total = hashlib.sha256(repr(details).encode())
    for file in files:
        total.update(file.digest())
    return total.hexdigest()


def splits_among(names: Iterable[str]) -> list[str]:
    """Names that differ only in a split's word, as seg_train and seg_test do. Train's is first."""
    alike: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in sorted(set(names), key=lambda name: ("train" not in name.lower(), name)):
        for match in _SPLIT.finditer(lower := name.lower()):
            alike[lower[: match.start()], lower[match.end() :]].setdefault(match[1], name)
    return next((list(found.values()) for found in alike.values() if len(found) > 1), [])
