"""Where a run lives: a locked local folder, and the mirrors that outlast the machine."""

import itertools
import logging
import shutil
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType

from jaxtrain.checkpoints import atomic
from jaxtrain.checkpoints.contents import BOOKKEEPING, Contents, checkpoint_folders, step_of
from jaxtrain.checkpoints.download import Download
from jaxtrain.checkpoints.drive import check_mounted, drive_of
from jaxtrain.checkpoints.folder import MARKER, LockedFolder, read_run_id
from jaxtrain.checkpoints.locate import cached_copy, locate_run
from jaxtrain.checkpoints.manifest import saved_steps
from jaxtrain.checkpoints.mirror import Mirror
from jaxtrain.checkpoints.place import Place, local_path
from jaxtrain.checkpoints.upload import FEWEST_KEPT
from jaxtrain.config.units import format_size
from jaxtrain.errors import JaxtrainError, UserError

__all__ = ["RunStorage", "locate_run"]

logger = logging.getLogger(__name__)

_ALL_ON_DRIVE = "mirrored"


class RunStorage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """The absolute local folder to work in."""
        self._locked: LockedFolder | None = None
        self._mirrors: list[Mirror] = []

    @classmethod
    def open(
        cls, output: str, mirror: str | None, *, restart: bool, is_main: bool = True
    ) -> "RunStorage":
        """Locks the run, and brings it back from the mirror if that is further on.

        Other hosts than the main one only learn the folder, and must wait for it to open.
        """
        folder, places = _resolve(output, mirror)
        storage = cls(folder)
        if not is_main:
            return storage
        mirrors = [Mirror(folder, place, key) for key, place in places.items()]
        locked = LockedFolder(folder, output)
        with ExitStack() as on_failure:
            on_failure.callback(locked.release)
            if restart:
                _restart(locked, mirrors)
            else:
                _adopt_copied_mirror(folder)
                for each in mirrors:
                    _reconcile(locked, each)
            (folder / MARKER).write_text("")
            on_failure.pop_all()
        storage._locked, storage._mirrors = locked, mirrors
        for each in mirrors:
            each.start()
        return storage

    def sync(self) -> None:
        """Asks the mirror to catch up. Never blocks, and may be called from any thread."""
        for mirror in self._mirrors:
            mirror.sync()

    def check_room(self, checkpoint_bytes: int, model_bytes: int, keep: int) -> None:
        """Warns if the run, at its largest, will not fit in the folder or the mirror."""
        if self._locked is None:
            return
        places = [(self.folder, keep)]
        places += [(m.place.path, max(keep, FEWEST_KEPT)) for m in self._mirrors if m.place.path]
        for folder, kept in places:
            # The best checkpoint is kept too, and old copies go only once new ones are whole.
            _warn_of_room(folder, (kept + 2) * checkpoint_bytes + 2 * model_bytes)

    def seconds_to_finish(self, pending_bytes: int) -> float:
        """How long `close` would take after `pending_bytes` more were saved locally."""
        return sum(mirror.seconds_to_finish(pending_bytes) for mirror in self._mirrors)

    def close(self) -> None:
        """Finishes mirroring and unlocks the run. Raises if a mirror is still failing."""
        locked, self._locked = self._locked, None
        if locked is None:
            return
        with ExitStack() as closing:
            closing.callback(locked.release)
            with ExitStack() as mirrors:
                for mirror in self._mirrors:
                    mirrors.callback(mirror.close)
            if self._mirrors and locked.has_run():
                (self.folder / MARKER).write_text(_ALL_ON_DRIVE)

    def __enter__(self) -> "RunStorage":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self.close()
        except JaxtrainError as failure:
            if error is None:
                raise
            logger.warning("%s", failure)  # The earlier error is the one to raise.


def _resolve(output: str, mirror: str | None) -> tuple[Path, dict[str, Place]]:
    """The local folder, and the places to copy it to, by the config key that names each."""
    path = local_path(output)
    if path is None:
        raise UserError(f"output: {output} is a URL. Name a folder, and set checkpoint.mirror.")
    check_mounted(path)
    places = {"output": Place(str(path))} if drive_of(path) else {}
    if mirror is not None:
        try:
            place = Place(mirror)
            if place.path:
                check_mounted(place.path)
        except UserError as error:
            raise UserError(f"checkpoint.mirror: {error}") from error
        if place.path and (place.path.is_relative_to(path) or path.is_relative_to(place.path)):
            raise UserError(
                f"checkpoint.mirror: {mirror} overlaps output, {output}. Name a separate folder."
            )
        places["checkpoint.mirror"] = place
    return cached_copy("staged", str(path)) if "output" in places else path, places


def _restart(locked: LockedFolder, mirrors: list[Mirror]) -> None:
    # Mirrors go first: one left behind would bring the old run back.
    for mirror in mirrors:
        try:
            mirror.check_is_run()
            if mirror.place.top_names():
                aside = _free_place_beside(mirror.place)
                mirror.place.move_to(aside, last=(BOOKKEEPING, "run.json"))
                logger.info("Moved the old run to %s.", aside)
        except JaxtrainError:
            raise
        except Exception as error:  # Each fsspec package has errors of its own.
            raise JaxtrainError(f"Cannot move {mirror.place} aside: {error}") from error
    if locked.has_run():
        try:
            logger.info("Moved the old run to %s.", locked.move_aside())
        except OSError as error:
            raise JaxtrainError(f"Cannot move {locked.path} aside: {error}") from error


def _free_place_beside(place: Place) -> Place:
    if not place.path and "/" not in place.location.partition("://")[2]:
        raise UserError(
            f"checkpoint.mirror: --restart cannot move aside a whole bucket. Name a folder in it, "
            f"such as {place}/run."
        )
    candidates = (Place(f"{place.location}.old-{n}") for n in itertools.count(1))
    return next(candidate for candidate in candidates if not candidate.top_names())


def _reconcile(locked: LockedFolder, mirror: Mirror) -> None:
    """Makes the local folder at least as new as the mirror."""
    folder, place = locked.path, mirror.place
    try:
        mirror.check_is_run()
        contents = Contents.read(place)
        run_id = read_run_id(folder)
        different = run_id is not None and contents.belongs_to_another({run_id})
        if mirror.key == "output":
            # The user knows only the folder on Drive, and may have deleted or replaced it.
            deleted = not place.sizes and (folder / MARKER).read_text() == _ALL_ON_DRIVE
            if different or deleted:
                aside = locked.move_aside()
                logger.info("%s no longer holds the run staged here, now in %s.", place, aside)
        elif different:
            raise UserError(
                f"checkpoint.mirror: {place} holds a different run from {folder}. Name another "
                "mirror or another output, or use --restart to move both aside."
            )
        Download(place, contents, folder).catch_up()
    except JaxtrainError:
        raise
    except Exception as error:
        if not saved_steps(folder / "checkpoints"):  # Starting afresh could repeat hours of work.
            raise JaxtrainError(
                f"{mirror.key}: cannot fetch from {place}, which may hold this run: {error}"
            ) from error
        logger.warning("Cannot read %s (%s). Continuing from the local copy.", place, error)


def _adopt_copied_mirror(folder: Path) -> None:
    """Turns a mirror that is now used as `output` into a plain run folder, mending torn files."""
    if not (folder / BOOKKEEPING).is_dir():
        return
    place = Place(str(folder))
    contents = Contents.read(place)
    Download(place, contents, folder).mend_in_place()
    for name in checkpoint_folders(place):
        unfinished = name not in contents.checkpoints and step_of(name) not in contents.index.steps
        if name.endswith(".spare") or unfinished:
            atomic.remove_folder(folder / name)
    atomic.remove_folder(folder / BOOKKEEPING)


def _warn_of_room(folder: Path, needed: int) -> None:
    try:
        free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
        own = (path for top in ("checkpoints", "model") for path in (folder / top).rglob("*"))
        room = free + sum(path.stat().st_size for path in own if path.is_file())
    except OSError:
        return  # The mirror reports its own failures.
    if room < needed:
        logger.warning(
            "%s has room for %s, and this run may need %s. Free some, or lower checkpoint.keep.",
            folder,
            format_size(room),
            format_size(needed),
        )
