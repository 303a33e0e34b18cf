"""Finds a saved run for reading, wherever it is."""

import hashlib
import json
import os
from pathlib import Path, PurePosixPath

from filelock import FileLock

from jaxtrain import atomic
from jaxtrain.checkpoints.checksums import DamagedError, checksum_of_path
from jaxtrain.checkpoints.contents import Contents, holds_run
from jaxtrain.checkpoints.drive import Backlog, check_mounted
from jaxtrain.checkpoints.folder import try_lock
from jaxtrain.checkpoints.ownership import BOOKKEEPING, RECORD
from jaxtrain.checkpoints.parts import check_folder
from jaxtrain.checkpoints.recovery import Download
from jaxtrain.checkpoints.remote import RemoteFolder, local_path
from jaxtrain.config.cache import MARKER, cache_folder, mark_used, prune
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.passwords import without_passwords

_ATTEMPTS = 50


def place_in_cache(kind: str, location: str) -> Path:
    """The folder that stands for `location`."""
    location = without_passwords(location)
    digest = hashlib.sha256(os.fsencode(location)).hexdigest()[:12]
    return cache_folder(kind) / f"{PurePosixPath(location).name[:40]}-{digest}"


def cached_copy(kind: str, location: str) -> Path:
    """The same, for one that is about to be used."""
    mark_used(folder := place_in_cache(kind, location))
    prune(kind, is_spare=is_on_drive if kind == "staged" else None)
    return folder


def is_copy_of(copy: Path, original: Path) -> bool:
    """Whether `copy` is the cache's stand-in for that run folder."""
    places = (place_in_cache(kind, str(original)) for kind in ("staged", "fetched"))
    return copy.resolve() in map(Path.resolve, places)


def is_on_drive(staged: Path) -> bool:
    """Whether the run's `output` holds every file of its local copy, whole and uploaded."""
    try:
        remote = RemoteFolder(json.loads((staged / RECORD).read_bytes())["config"]["output"])
        if (backlog := Backlog.of(remote.path)) and backlog.seconds_left():
            return False
        remote.scan()
        files = (path for path in staged.rglob("*") if path.name != MARKER)
        held = ((path.relative_to(staged).as_posix(), checksum_of_path(path)) for path in files)
        return remote.path != staged and all(remote.holds(name, c) for name, c in held if c)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def locate_run(path_or_url: str | os.PathLike[str]) -> Path:
    """A local folder with the run's `model/` and records, all whole and of one run.

    A URL is fetched to the cache without its checkpoints. So is a mirror that is in the middle of a
    copy, or of a run, since its files are overwritten in place. Any other folder is returned as is.
    """
    location = os.fspath(path_or_url)
    if path := local_path(location):
        check_mounted(path)
        if not path.is_dir():
            raise UserError(f"There is no run folder at {location}. Name the `output` of a run.")
        if not (path / BOOKKEEPING).is_dir():
            check_folder(path, location)
            _recover_model(path)
            return path
    remote = RemoteFolder(location)
    try:
        return _locate_in_mirror(remote)
    except JaxtrainError:
        raise
    except DamagedError as damage:
        raise JaxtrainError(
            f"The run in {remote} is damaged: {damage}. If it is still being uploaded, try again "
            "later. Otherwise run its training command again."
        ) from damage
    except Exception as error:  # Each fsspec package has errors of its own.
        raise JaxtrainError(f"Cannot read {remote}: {error}") from error


def _recover_model(folder: Path) -> None:
    interrupted = (folder / MARKER).exists() and not (folder / "model").exists()
    if interrupted and (lock := try_lock(folder)) is not None:
        atomic.clean_up(folder, "model")
        os.close(lock)


def _locate_in_mirror(remote: RemoteFolder) -> Path:
    if not holds_run(remote):
        raise UserError(f"There is no run at {remote}. Name the `checkpoint.mirror` of a run.")
    last = None
    for _ in range(_ATTEMPTS):  # An upload may overtake the reader.
        try:
            contents = Contents(RemoteFolder(remote.location))
            if last == (last := (contents.index, contents.remote.sizes)):
                break
            return _whole_version(contents)
        except (DamagedError, FileNotFoundError) as error:
            failure = error
    raise failure


def _whole_version(contents: Contents) -> Path:
    remote, files = contents.remote, contents.index.files
    model = {name for name in remote.sizes if name.startswith("model/")}
    is_at_rest = contents.summary().get("status") != "running" and model <= files.keys()
    if remote.path and is_at_rest and all(remote.holds(n, c) for n, c in files.items()):
        return remote.path
    folder = cached_copy("fetched", remote.location)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        download = Download(contents, folder, is_cache=True)
        download.files(download.sound_index())
    return folder
