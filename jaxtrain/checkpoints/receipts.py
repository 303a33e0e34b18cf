"""Tells a backup that was put in a mirror's place from an upload that was cut short.

Both are behind the local run. But a mirror keeps its last two indexes, so wherever an upload stops,
it still has the last one that this folder noted. A backup from before that one does not.
"""

import json
import threading
import zlib
from contextlib import suppress
from pathlib import Path

from jaxtrain.checkpoints.contents import Contents, Index
from jaxtrain.checkpoints.folder import LockedFolder
from jaxtrain.checkpoints.remote import RemoteFolder
from jaxtrain.config.cache import MARKER


class Receipts:
    """The words of a folder's marker: `PLACE=INDEX` for each mirror that it has been copied to, and
    the config key of each that the last command left up to date."""

    def __init__(self, folder: LockedFolder, restart: bool) -> None:
        self._folder, self._lock = folder, threading.Lock()
        words = [] if restart else _words(folder.path)
        self._indexes = dict(word.split("=", 1) for word in words if "=" in word)
        self._synced: list[str] = []

    def is_replaced(self, contents: Contents) -> bool:
        """Whether the mirror holds trained weights, and is not as this folder left it."""
        noted = self._indexes.get(_digest(str(contents.remote)), "")
        return bool(noted) and contents.has_work and noted not in map(_stamp, contents.indexes)

    def note(self, remote: RemoteFolder, index: Index) -> None:
        with self._lock:
            place, stamp = _digest(str(remote)), _stamp(index)
            is_new, self._indexes[place] = self._indexes.get(place) != stamp, stamp
        if is_new:
            with suppress(OSError):  # A full disk leaves it empty, and must not stop the upload.
                self.write()

    def note_synced(self, key: str) -> None:
        self._synced.append(key)
        self.write()

    def write(self) -> None:
        with self._lock:
            pairs = [f"{place}={stamp}" for place, stamp in sorted(self._indexes.items())]
            self._folder.write_marker(" ".join(self._synced + pairs))


def was_synced(folder: Path, key: str) -> bool:
    return key in _words(folder)


def _words(folder: Path) -> list[str]:
    marker = folder / MARKER
    return marker.read_text("ascii", "ignore").split() if marker.is_file() else []


def _stamp(index: Index) -> str:
    """Empty for one that was only worked out from the files, since an upload changes those."""
    return _digest([index.generation, index.files]) if index.generation else ""


def _digest(value: object) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
