"""Google Drive, as Colab mounts it.

The mount acknowledges a write at once, uploads it later and in any order, and never says when.
What is pending is lost with the machine. So arrival can only be estimated.
"""

import hashlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from jaxtrain.atomic import write_text
from jaxtrain.config.cache import cache_folder
from jaxtrain.config.schema import CheckpointConfig
from jaxtrain.config.units import parse_size
from jaxtrain.errors import UserError

DELAY_SECONDS = 60.0
"""How long even a small file may wait."""

_MOUNT_POINTS = (Path("/content/drive"), Path("/content/gdrive"))

unmounted: dict[Path, Callable[[], None]] = {}
"""How to mount each Drive that a notebook has unmounted, which is the only way to flush one."""


def drive_of(path: Path) -> Path | None:
    """The mount point that `path` is under, mounted or not. `JAXTRAIN_DRIVE` names another."""
    other = os.environ.get("JAXTRAIN_DRIVE")
    points = (Path(os.path.realpath(other)),) if other else _MOUNT_POINTS
    return next((point for point in points if path.is_relative_to(point)), None)


def mount_again(*places: object) -> None:
    """Before a call uses these, of which any may be a path on an `unmounted` Drive."""
    for place in places if unmounted else ():
        path = Path(os.path.realpath(place)) if isinstance(place, str | os.PathLike) else None
        if path and (drive := drive_of(path)) in unmounted:
            unmounted[drive]()


def is_mounted(drive: Path) -> bool:
    # A mount that has dropped raises OSError, which `os.path` reads as "no".
    return os.path.isdir(drive / "MyDrive")  # noqa: PTH112


def check_mounted(path: Path) -> None:
    """Writing under an unmounted Drive would fill the local disk and block the next mount."""
    drive = drive_of(path)
    if drive is None:
        return
    if not is_mounted(drive) or (drive in _MOUNT_POINTS and not os.path.ismount(drive)):
        raise UserError(
            f"{path} is on Google Drive, which is not mounted. Run this in a notebook cell: "
            f"from google.colab import drive; drive.mount('{drive}')"
        )
    inside = path.relative_to(drive).parts
    if not inside or not (drive / inside[0]).is_dir():
        raise UserError(f"Drive has no place for {path}. Name a folder under {drive}/MyDrive.")


class _Estimates(BaseModel):
    bytes_per_second: int = parse_size(CheckpointConfig().drive_speed)
    busy_until: float = 0.0
    arrivals: dict[Path, float] = {}


class Backlog:
    """What this machine has written to a Drive, and when that is likely to have arrived.

    It is kept on the local disk, so it outlives a process and ends with the machine, as the
    pending uploads do.
    """

    def __init__(self, drive: Path) -> None:
        name = hashlib.sha256(os.fsencode(drive)).hexdigest()[:12]
        self._file = cache_folder("drive") / f"{name}.json"

    @staticmethod
    def of(path: Path | None) -> "Backlog | None":
        drive = path and drive_of(path)
        return Backlog(drive) if drive else None

    def assume_speed(self, bytes_per_second: int) -> None:
        with self._changing() as known:
            left = max(known.busy_until - time.time(), 0)
            change = left * (known.bytes_per_second / bytes_per_second - 1)
            known.bytes_per_second, known.busy_until = bytes_per_second, known.busy_until + change
            known.arrivals = {path: moment + change for path, moment in known.arrivals.items()}

    def add(self, size: int, folders: Iterable[Path] = ()) -> None:
        """Queues this many bytes. The `folders` are pending until all of those have arrived."""
        with self._changing() as known:
            known.busy_until = max(known.busy_until, time.time()) + size / known.bytes_per_second
            known.arrivals |= dict.fromkeys(folders, known.busy_until + DELAY_SECONDS)

    def clear(self) -> None:
        """For when Drive has been flushed."""
        self._file.unlink(missing_ok=True)

    def pending(self, parent: Path) -> dict[str, float]:
        """The seconds that each folder in `parent` may still need, by its name."""
        arrivals, now = self._read().arrivals, time.time()
        return {p.name: t - now for p, t in arrivals.items() if p.parent == parent and t > now}

    def seconds_left(self) -> float:
        return max(self._read().busy_until + DELAY_SECONDS - time.time(), 0)

    def seconds_for(self, size: int) -> float:
        """Until this many more bytes would have arrived."""
        return max(self.seconds_left(), DELAY_SECONDS) + size / self._read().bytes_per_second

    def _read(self) -> _Estimates:
        with suppress(FileNotFoundError):
            return _Estimates.model_validate_json(self._file.read_bytes())
        return _Estimates()

    @contextmanager
    def _changing(self) -> Iterator[_Estimates]:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._file.with_suffix(".lock")):
            yield (known := self._read())
            known.arrivals = {path: t for path, t in known.arrivals.items() if t > time.time()}
            write_text(self._file, known.model_dump_json())


def lack_of_protection(places: Sequence[Path | None]) -> str | None:
    """A warning, if a run's output and mirror all end with a Colab runtime. None is a URL."""
    # Kaggle's GPU image is built on Colab's. A `!jaxtrain` line has only the variable.
    is_colab = "COLAB_RELEASE_TAG" in os.environ or "google.colab" in sys.modules
    if not is_colab or "KAGGLE_KERNEL_RUN_TYPE" in os.environ or any(map(_lasts, places)):
        return None
    return (
        f"The run is not protected: {places[0]} is on Colab's own disk, which goes with the "
        "runtime. Set checkpoint.mirror to a folder in /content/drive/MyDrive, or download the run."
    )


def _lasts(place: Path | None) -> bool:
    import psutil

    if place is None or drive_of(place):
        return True
    mounts = (m for m in psutil.disk_partitions(all=True) if m.fstype.startswith(("fuse", "nfs")))
    return any(place.is_relative_to(m.mountpoint) for m in mounts if m.mountpoint != "/")


def flush_advice(locations: Iterable[Path | None]) -> str | None:
    """What to tell the user last, if the run in these places would not outlast the machine."""
    places = list(locations)
    if (warning := lack_of_protection(places)) and places[0] and places[0].exists():
        return warning
    drives = {drive_of(place) for place in places if place}
    seconds = max((Backlog(d).seconds_left() for d in drives if d and is_mounted(d)), default=0)
    if not seconds:
        return None
    return (
        f"Drive is not up to date until it has uploaded, which may take {math.ceil(seconds / 60)} "
        "min. Before the runtime ends, wait for that with: "
        "from google.colab import drive; drive.flush_and_unmount()"
    )
