"""The local run folder, and the lock that keeps it to one process."""

import fcntl
import itertools
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from jaxtrain.checkpoints.ownership import RECORD, has_whole_record, read_run_id
from jaxtrain.checkpoints.parts import MixedError, check_folder
from jaxtrain.config.cache import MARKER
from jaxtrain.errors import JaxtrainError, UserError

logger = logging.getLogger(__name__)


def try_lock(folder: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another holds it.

    The kernel keeps this lock, on the folder itself. It ends with its process, and no file is
    left behind for a copy of the folder to carry.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError as error:
        logger.warning("Cannot lock %s (%s): start only one run in it.", folder, error.strerror)
    return descriptor


class FolderLostError(JaxtrainError):
    """The folder that a live command locked is no longer at its path, or no longer all its own."""


def not_a_run(key: str, place: object, names: Collection[str]) -> UserError:
    return UserError(
        f"{key}: {place} is not a run folder, and holds other files, such as {min(names)}. "
        "Name a new or empty folder."
    )


def check_writable(folder: Path, name: object) -> None:
    """Finds out without writing. `name` is what the user calls the folder."""
    nearest = next(level for level in (folder, *folder.parents) if os.path.exists(level))  # noqa: PTH110
    if not nearest.is_dir():
        raise _cannot_write(name, f"{nearest} is a file")
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise _cannot_write(name, f"{nearest} is read-only")


def _cannot_write(name: object, reason: object) -> UserError:
    return UserError(
        f"output: cannot write to {name} ({reason}). Name a folder that can be written to. To "
        "continue a run, first copy it there."
    )


class LockedFolder:
    def __init__(self, path: Path, name: object) -> None:
        """Locks the folder if it exists, and writes nothing. `name` is what the user calls it."""
        self.path, self._name = path, name
        self.run_ids: set[str | None] = set()
        """Those that its run.json may have: the one that was there, and this command's."""
        self._created: list[Path] = []
        self._lock: int | None = None
        self._last_read: tuple[object, str | None] = None, None
        check_writable(path, name)
        if path.exists():
            self._take_lock()

    def create(self) -> None:
        """Makes and locks the folder, if that is still to do."""
        if self._lock is None:
            self._created += [p for p in (self.path, *self.path.parents) if not p.exists()]
            try:
                self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise _cannot_write(self._name, error.strerror) from error
            self._take_lock()

    def is_in_place(self) -> bool:
        """Whether the path still leads to the locked folder, and that to this command's run."""
        try:
            if self._lock is None or not os.path.samestat(os.fstat(self._lock), self.path.stat()):
                return False
        except (FileNotFoundError, NotADirectoryError):
            return False
        run_id = self._run_id()
        return not (run_id and self.run_ids) or run_id in self.run_ids

    def check(self) -> None:
        """Before anything is committed to the folder, deleted from it or copied out of it."""
        self.check_in_place()
        try:
            check_folder(self.path, self._name)
        except MixedError as error:
            raise FolderLostError(f"Training has stopped, since {error}") from None

    def check_in_place(self) -> None:
        """The part of that which is quick enough for each record."""
        if not self.is_in_place():
            raise FolderLostError(
                f"{self._name} was moved, deleted or replaced while this command was training in "
                "it, so it has stopped. If you moved it, name the new place as output to continue."
            )

    def write_marker(self, text: str) -> None:
        """Through the lock, since another folder may take the path just after the check."""
        opener = partial(os.open, mode=0o666, dir_fd=self._lock)
        if self.is_in_place():
            with suppress(FileNotFoundError), open(MARKER, "w", opener=opener) as file:
                file.write(text)

    def has_run(self) -> bool:
        return any(path.is_file() and path.name != MARKER for path in self.path.rglob("*"))

    def move_aside(self) -> Path:
        """Renames the folder, and puts an empty one in its place."""
        names = (self.path.with_name(f"{self.path.name}.old-{n}") for n in itertools.count(1))
        aside = self.path.rename(next(name for name in names if not name.exists()))
        self.unlock()
        self.create()
        return aside

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            if self.is_in_place() and not self.has_run():
                (self.path / MARKER).unlink(missing_ok=True)
                for empty in [*sorted(self.path.rglob("*"), reverse=True), *self._created]:
                    empty.rmdir()

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def _run_id(self) -> str | None:
        """None unless run.json is whole. Each record asks, so it is read only if it changes."""
        try:
            status = (self.path / RECORD).stat()
        except FileNotFoundError:
            return None
        stamp, (last, run_id) = (status.st_ino, status.st_ctime_ns, status.st_size), self._last_read
        if stamp != last:
            run_id = read_run_id(self.path) if has_whole_record(self.path) else None
            self._last_read = stamp, run_id
        return run_id

    def _take_lock(self) -> None:
        self._lock = try_lock(self.path)
        if self._lock is None:
            raise UserError(
                f"output: another process is training in {self._name}. Stop it, wait for it, or "
                "name another folder."
            )
