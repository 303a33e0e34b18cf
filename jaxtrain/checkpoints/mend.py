"""Puts back a local run's damaged or missing files, from its checkpoints or its mirror."""

import logging
from contextlib import suppress
from pathlib import Path

from jaxtrain import atomic
from jaxtrain.checkpoints.checksums import Checksum, DamagedError, checksum_of_path
from jaxtrain.checkpoints.contents import Contents, fetch, is_done
from jaxtrain.checkpoints.manifest import newest_whole
from jaxtrain.checkpoints.ownership import (
    COPIED,
    RECORD,
    SEAL,
    SEALED,
    changed_files,
    is_whole_record,
    sealed_files,
    set_aside,
)
from jaxtrain.checkpoints.remote import RemoteFolder

logger = logging.getLogger(__name__)


def mend_from_checkpoint(folder: Path) -> None:
    if (checkpoint := newest_whole(folder / "checkpoints")) is None:
        return
    for name in checkpoint.files.keys() & COPIED:
        path, saved = folder / name, folder / "checkpoints" / str(checkpoint.step)
        found, copy = path.read_bytes() if path.is_file() else b"", (saved / name).read_bytes()
        # Both go on changing after a checkpoint: the record by rewriting, the metrics by growing.
        is_whole = is_whole_record(found) if name == RECORD else found.startswith(copy)
        if not (is_whole and path.exists()):
            with atomic.replacing_file(path) as mended:
                mended.write_bytes(copy)
                _make_way(folder, name, saved)


def mend_from_mirror(folder: Path, remote: RemoteFolder, contents: Contents, synced: bool) -> None:
    """`synced` says that the last command left the two alike, so that any difference is damage."""
    index, local = contents.index, newest_whole(folder / "checkpoints")
    step, summary = local.step if local else 0, checksum_of_path(folder / "summary.json")
    # With one of its two slots lost, the index that is left may be out of date.
    is_current = len(contents.indexes) == 2 and step == max(index.steps, default=0)
    ended_alike = summary == index.files.get("summary.json") and is_done(remote, index)
    if is_current and (synced or ended_alike):
        wanted = index.files
    else:
        wanted = {} if has_record(folder) else index.under(RECORD)
        for top in (top for top in SEALED if not sealed_files(folder / top)):
            files = index.under(top)
            has_rest = all(
                checksum_of_path(folder / n) == files[n] for n in files if n != f"{top}/{SEAL}"
            )
            # The starting weights never change, so a checkpoint can verify the mirror's.
            if has_rest or (top == "base" and local and len(contents.indexes) == 2):
                wanted |= files
    for name, checksum in wanted.items():
        _put_back(folder, name, checksum, remote)
    for top in SEALED:
        listed = sealed_files(folder / top)
        for name in listed.keys() & changed_files(folder / top):
            _put_back(folder, f"{top}/{name}", listed[name], remote)


def has_record(folder: Path) -> bool:
    return (folder / RECORD).is_file() and is_whole_record((folder / RECORD).read_bytes())


def _put_back(folder: Path, name: str, checksum: Checksum, remote: RemoteFolder) -> None:
    if checksum_of_path(folder / name) != checksum:
        with suppress(DamagedError), atomic.replacing_file(folder / name) as mended:
            fetch(remote, name, checksum, mended)
            _make_way(folder, name, remote)


def _make_way(folder: Path, name: str, source: object) -> None:
    set_aside(folder, name)
    logger.info("Mended %s from %s.", name, source)
