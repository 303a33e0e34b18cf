"""Files in a slow and unreliable place: a mounted folder, or a URL that fsspec knows."""

import errno
import itertools
import os
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import fsspec

from jaxtrain.checkpoints.checksums import CHUNK_BYTES, Checksum, checked, checksum_of
from jaxtrain.checkpoints.drive import check_mounted, drive_of
from jaxtrain.errors import UserError
from jaxtrain.passwords import Masked, without_passwords

_PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs", "az": "adlfs", "abfs": "adlfs"}
_CAUTIOUS_BYTES_PER_SECOND = 10e6


def local_path(location: str) -> Path | None:
    """The absolute path that `location` names, or None if it is a remote URL."""
    location = location.removeprefix("file://")
    return None if "://" in location else Path(os.path.realpath(Path(location).expanduser()))


class RemoteFolder:
    """Names are relative to the place, with "/" between their parts. No file stays open."""

    def __init__(self, location: str) -> None:
        self.path = local_path(location)
        self.location = str(self.path or location.rstrip("/"))
        self.sizes: dict[str, int] = {}
        """Every file, as of the last `scan` and our own changes since."""
        self.bytes_written = 0
        self.abandoned = False
        """Set from another thread to stop a copy."""
        self.before_change: Callable[[str], None] = lambda name: None
        """Called with each file that is about to be written or removed."""
        self._timed_bytes, self._timed_seconds = 0, 0.0
        self._folders: set[str] = set()
        self._verified: dict[str, Checksum] = {}
        self._has_existed = False
        if self.path:
            self._fs, self._root = fsspec.filesystem("file"), str(self.path)
        else:
            self._fs, self._root = _open_url(self.location)

    def __str__(self) -> str:
        return without_passwords(self.location)

    @property
    def bytes_per_second(self) -> float:
        if not self._timed_bytes:
            return _CAUTIOUS_BYTES_PER_SECOND
        return self._timed_bytes / self._timed_seconds

    def top_names(self) -> set[str]:
        """The files and folders at the top. Raises if the place cannot be reached."""
        if self.path:
            check_mounted(self.path)
        self._fs.invalidate_cache()
        try:
            names = {name for name, _ in self._list("")}
        except FileNotFoundError:
            if self.path and self._has_existed:
                # Its disk may be unmounted, and a new folder would not persist.
                raise FileNotFoundError("the folder has vanished") from None
            return set()
        self._has_existed = True
        return names

    def names_in(self, folder: str) -> list[str]:
        return [posixpath.basename(name) for name, _ in self._list(folder)]

    def scan(self) -> None:
        sizes, folders = {}, set()
        unlisted = [""] if self.top_names() else []
        while unlisted:
            folders.add(folder := unlisted.pop())
            for name, entry in self._list(folder):
                if entry["type"] == "directory":
                    unlisted.append(name)
                else:
                    sizes[name] = entry["size"]
        self.sizes, self._folders = sizes, folders

    def chunks(self, name: str) -> Iterator[bytes]:
        with self._fs.open(self._full(name), "rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def read(self, name: str) -> bytes:
        return b"".join(self.chunks(name))

    def read_afresh(self, name: str) -> bytes:
        """For a file that another machine may just have written."""
        self._fs.invalidate_cache()
        return self.read(name)

    def distrust(self, names: Iterable[str]) -> None:
        """`holds` will read these again."""
        for name in names:
            self._verified.pop(name, None)

    def holds(self, name: str, checksum: Checksum) -> bool:
        """Whether a file has this content. One that we wrote or read before is only measured."""
        if self.sizes.get(name) != checksum.size:
            return False
        if name not in self._verified:
            self._verified[name] = checksum_of(self.chunks(name))
        return self._verified[name] == checksum

    def download(self, name: str, checksum: Checksum, target: Path) -> None:
        """Raises `DamagedError` if the content is not what `checksum` says."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            file.writelines(checked(self.chunks(name), checksum, name))
        self._verified[name] = checksum

    def write(self, name: str, chunks: Iterable[bytes], checksum: Checksum) -> None:
        """In place, since a remote may refuse renames. `contents.py` copes with a torn file."""
        self.before_change(name)
        self._make_folder(posixpath.dirname(name))
        self._verified.pop(name, None)
        started = time.monotonic()
        with self._fs.open(self._full(name), "wb") as file:
            for chunk in checked(chunks, checksum, name):
                self._stop_if_abandoned()
                file.write(chunk)
                self.bytes_written += len(chunk)
            if self.path:
                _flush(file)
        if self._fs.size(self._full(name)) != checksum.size:
            raise OSError(f"{name} was cut short")
        self.sizes[name], self._verified[name] = checksum.size, checksum
        if checksum.size >= 2**18:  # Smaller files measure only the latency.
            self._timed_seconds += time.monotonic() - started
            self._timed_bytes += checksum.size

    def write_bytes(self, name: str, data: bytes) -> None:
        self.write(name, [data], checksum_of([data]))

    def remove(self, name: str) -> None:
        """Empties the file first: Drive's trash counts against the quota for 30 days."""
        self.before_change(name)
        self._verified.pop(name, None)
        self._fs.open(self._full(name), "wb").close()
        self._fs.rm_file(self._full(name))
        del self.sizes[name]

    def remove_empty_folders(self) -> None:
        for folder in sorted(self._folders - {""}, reverse=True):
            if not any(name.startswith(f"{folder}/") for name in self.sizes):
                self._folders.remove(folder)
                with suppress(OSError):  # Object stores have no folders to remove.
                    self._fs.rmdir(self._full(folder))

    @property
    def is_bucket(self) -> bool:
        """Nothing can be put beside one."""
        return not self.path and "/" not in self.location.partition("://")[2]

    def check_movable(self) -> None:
        if self.is_bucket:
            raise UserError(
                "checkpoint.mirror: --restart cannot move aside a whole bucket. Name a folder in "
                f"it, such as {self}/run."
            )

    def move_aside(self, last: tuple[str, ...]) -> "RemoteFolder":
        """Moves all to `NAME.old-N`. Without renames, names that start with `last` leave last."""
        candidates = (RemoteFolder(f"{self.location}.old-{n}") for n in itertools.count(1))
        other = next(candidate for candidate in candidates if not candidate.top_names())
        if self.path and other.path:
            with suppress(OSError):
                self.path.rename(other.path)
                self._has_existed = False
        self.scan()
        for name in self.sizes:
            other.write(name, self.chunks(name), checksum_of(self.chunks(name)))
        for name in sorted(self.sizes, key=lambda name: name.startswith(last)):
            self.remove(name)
        self.remove_empty_folders()
        self._verified.clear()
        return other

    def _stop_if_abandoned(self) -> None:
        if self.abandoned:
            raise InterruptedError("the copy was interrupted")

    def _full(self, name: str) -> str:
        self._stop_if_abandoned()
        return f"{self._root}/{name}" if name else self._root

    def _list(self, folder: str) -> Iterator[tuple[str, dict]]:
        for entry in self._fs.ls(self._full(folder), detail=True):
            full = entry["name"].rstrip("/")
            if full != self._full(folder):
                yield posixpath.join(folder, posixpath.basename(full)), entry
            elif entry["type"] == "file" and entry["size"]:  # An empty one stands for a folder.
                raise NotADirectoryError(f"{full} is a file")

    def _make_folder(self, folder: str) -> None:
        """Goes a level at a time, so that nothing is made under a mount that has dropped."""
        if folder in self._folders:
            return
        if not self.path:
            self._fs.makedirs(self._full(folder), exist_ok=True)
        if folder:
            self._make_folder(posixpath.dirname(folder))
            if self.path:
                (self.path / folder).mkdir(exist_ok=True)
        elif self.path and not self._has_existed:
            drive = drive_of(self.path)
            for level in [*reversed(self.path.parents), self.path]:
                if not (drive and drive.is_relative_to(level.parent)) and not level.is_dir():
                    level.mkdir()
            self._has_existed = True
        self._folders.add(folder)


def _open_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        fix = f"Run: pip install {_PACKAGES[protocol]}" if protocol in _PACKAGES else str(error)
        raise UserError(f"{protocol}:// needs a package that is not installed. {fix}") from error
    except ValueError as error:
        raise UserError(
            f"{protocol}:// is not a known kind of URL. Use a folder, or gs://, s3:// or another "
            "protocol of fsspec."
        ) from error
    filesystem, root = Masked(fsspec, url).url_to_fs(url)
    return Masked(filesystem, url), root.rstrip("/")


def _flush(file: fsspec.spec.AbstractBufferedFile) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
