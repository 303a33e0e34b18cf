"""A stand-in for a run folder, in which recovery is tried before a command has decided to write.

It holds a link to each of the run's files. Recovery only renames, replaces and deletes, which
changes the links and never the files. What it downloads is kept, for the real recovery to move.
"""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxtrain import atomic
from jaxtrain.checkpoints.checksums import Checksum
from jaxtrain.checkpoints.ownership import OWN_NAMES, REPLACED
from jaxtrain.checkpoints.remote import RemoteFolder
from jaxtrain.config.cache import MARKER, cache_folder, prune
from jaxtrain.errors import JaxtrainError


class Downloads:
    """In the cache, whose disk is the likeliest to be the run's. Nothing is made until needed."""

    def __init__(self) -> None:
        self._folder = cache_folder("fetched") / f"pending-{os.urandom(6).hex()}"

    def place(self, name: str) -> Path:
        if not self._folder.exists():
            prune("fetched")
            self._folder.mkdir(parents=True)
            (self._folder / MARKER).touch()  # So that the cache can remove what a kill leaves.
        return self._folder / name

    def link(self, remote: RemoteFolder, name: str, checksum: Checksum, target: Path) -> None:
        """As `RemoteFolder.download`, but `target` only points to the file."""
        if not (kept := self.place(_key(remote, name, checksum))).exists():
            with atomic.replacing_file(kept, flush=False) as unfinished:
                remote.download(name, checksum, unfinished)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(kept)

    def move(self, remote: RemoteFolder, name: str, checksum: Checksum, target: Path) -> None:
        """As `RemoteFolder.download`, but it takes what `link` has fetched."""
        if (kept := self._folder / _key(remote, name, checksum)).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(kept, target)
        else:
            remote.download(name, checksum, target)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class Rehearsal:
    def __init__(self, real: Path) -> None:
        self._real, self._scratch = real, Path(tempfile.mkdtemp(prefix="jaxtrain-")).resolve()
        self.folder = self._scratch / "run"
        self.folder.mkdir()

    def link_files(self) -> None:
        self._link(self._real, self.folder)
        self._linked = self._listing()

    def has_changed(self) -> bool:
        return self._listing() != self._linked

    def empty(self) -> Path:
        """Stands for moving the run aside."""
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        return self.folder

    def give_way(self) -> None:
        """Its paths now lead to the real folder, since a model may have been opened here."""
        shutil.rmtree(self.folder)
        self.folder.symlink_to(self._real)

    def __enter__(self) -> "Rehearsal":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        if isinstance(error, JaxtrainError) and str(self.folder) in str(error):
            error.args = (str(error).replace(str(self.folder), str(self._real)),)

    def _link(self, source: Path, target: Path) -> None:
        for path in source.iterdir() if source.is_dir() else ():
            name = path.name
            if source == self._real:
                is_ours = name in OWN_NAMES and name != REPLACED
            else:
                is_ours = not name.startswith(".")
            if not (is_ours or name.endswith(atomic.PREVIOUS)):
                continue
            if path.is_dir():
                (target / name).mkdir()
                self._link(path, target / name)
            else:
                (target / name).symlink_to(path)

    def _listing(self) -> dict[Path, Path | None]:
        return {p: p.readlink() if p.is_symlink() else None for p in self.folder.rglob("*")}


@contextmanager
def in_silence() -> Iterator[None]:
    """For what is only tried, and will be reported when it is done."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)


def _key(remote: RemoteFolder, name: str, checksum: Checksum) -> str:
    return hashlib.sha256(ascii((remote.location, name, checksum)).encode()).hexdigest()
