"""The local run folder, and the lock that keeps it to one process."""

import fcntl
import itertools
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from jaxtrain import atomic
from jaxtrain.checkpoints.ownership import CLUTTER, is_run_folder
from jaxtrain.config.cache import MARKER
from jaxtrain.errors import UserError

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


def lock_or_refuse(folder: Path, name: object) -> int:
    """As `try_lock`, for a command that trains. `name` is what the user calls the folder."""
    if (lock := try_lock(folder)) is None:
        raise UserError(
            f"output: another process is training in {name}. Stop it, wait for it, or name "
            "another folder."
        )
    return lock


def not_a_run(key: str, place: object, names: Collection[str]) -> UserError:
    return UserError(
        f"{key}: {place} is not a run folder, and holds other files, such as {min(names)}. "
        "Name a new or empty folder."
    )


def cannot_write(output: str, error: OSError) -> UserError:
    return UserError(f"output: cannot write to {output} ({error.strerror}). Name another folder.")


class LockedFolder:
    def __init__(self, path: Path, name: str) -> None:
        """`name` is what the user calls the folder."""
        self.path, self._name = path, name
        self._created = [level for level in (path, *path.parents) if not level.exists()]
        self._lock = self._claim()

    def has_run(self) -> bool:
        return any(path.is_file() and path.name != MARKER for path in self.path.rglob("*"))

    def move_aside(self) -> Path:
        """Renames the folder, and puts an empty one in its place."""
        names = (self.path.with_name(f"{self.path.name}.old-{n}") for n in itertools.count(1))
        aside = self.path.rename(next(name for name in names if not name.exists()))
        old_lock, self._lock = self._lock, self._claim()
        os.close(old_lock)
        return aside

    def release(self) -> None:
        """Unlocks the folder, and removes it if nothing was written."""
        with suppress(OSError):
            if not self.has_run():
                (self.path / MARKER).unlink()
                for empty in [*sorted(self.path.rglob("*"), reverse=True), *self._created]:
                    empty.rmdir()
        os.close(self._lock)

    def _claim(self) -> int:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {path.name for path in self.path.iterdir()} - CLUTTER
            if names and not is_run_folder(self.path):
                raise not_a_run("output", self._name, names)
            (self.path / MARKER).touch()
            lock = lock_or_refuse(self.path, self._name)
        except OSError as error:
            raise cannot_write(self._name, error) from error
        for folder in (self.path, self.path / "checkpoints"):
            atomic.clean_up(folder)
        return lock
