"""Finds a saved run for reading, wherever it is."""

import hashlib
import os
from pathlib import Path, PurePosixPath

from filelock import FileLock

from jaxtrain.checkpoints import atomic
from jaxtrain.checkpoints.checksums import DamagedError
from jaxtrain.checkpoints.contents import BOOKKEEPING, Contents
from jaxtrain.checkpoints.download import Download
from jaxtrain.checkpoints.drive import check_mounted
from jaxtrain.checkpoints.folder import MARKER, try_lock
from jaxtrain.checkpoints.place import Place, local_path
from jaxtrain.config.cache import cache_folder
from jaxtrain.errors import JaxtrainError, UserError


def cached_copy(kind: str, location: str) -> Path:
    """A folder in the cache that stands for `location`."""
    digest = hashlib.sha256(os.fsencode(location)).hexdigest()[:12]
    return cache_folder(kind) / f"{PurePosixPath(location).name[:40]}-{digest}"


def locate_run(path_or_url: str | os.PathLike[str]) -> Path:
    """A local folder with the run's `model/` and records, all whole.

    A URL, or a mirror that was cut off in the middle of a copy, is fetched to the cache without
    its checkpoints. Any other folder is returned as it is.
    """
    location = os.fspath(path_or_url)
    if path := local_path(location):
        check_mounted(path)
        if not path.is_dir():
            raise UserError(f"There is no run folder at {location}. Name the `output` of a run.")
        if not (path / BOOKKEEPING).is_dir():
            _recover_model(path)
            return path
    place = Place(location)
    try:
        return _locate_in_mirror(place)
    except JaxtrainError:
        raise
    except DamagedError as damage:
        raise JaxtrainError(
            f"The run in {place} is damaged: {damage}. If it is still being uploaded, try again "
            "later. Otherwise run its training command again."
        ) from damage
    except Exception as error:  # Each fsspec package has errors of its own.
        raise JaxtrainError(f"Cannot read {place}: {error}") from error


def _recover_model(folder: Path) -> None:
    interrupted = (folder / MARKER).exists() and not (folder / "model").exists()
    if interrupted and (lock := try_lock(folder)) is not None:
        atomic.clean_up(folder, "model")
        os.close(lock)


def _locate_in_mirror(place: Place) -> Path:
    if not place.top_names() & {BOOKKEEPING, "run.json"}:
        raise UserError(f"There is no run at {place}. Name the `checkpoint.mirror` of a run.")
    contents = Contents.read(place)
    files = contents.index.files
    model = {name for name in place.sizes if name.startswith("model/")}
    if place.path and model <= files.keys() and all(place.holds(n, c) for n, c in files.items()):
        return place.path
    folder = cached_copy("fetched", place.location)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        download = Download(place, contents, folder)
        index = download.sound_index()
        download.files(index)
    for top in ("model", "base"):
        if index.under(top) and not (folder / top).exists():
            raise DamagedError(f"{top}/ fails its checksums")
    return folder
