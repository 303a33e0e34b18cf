"""Where a run lives: a locked local folder, and the mirrors that outlast the machine."""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from jaxtrain.checkpoints.contents import Contents, final_step
from jaxtrain.checkpoints.drive import check_mounted, drive_of
from jaxtrain.checkpoints.folder import LockedFolder
from jaxtrain.checkpoints.locate import cached_copy
from jaxtrain.checkpoints.manifest import saved_steps
from jaxtrain.checkpoints.mirror import Mirror
from jaxtrain.checkpoints.ownership import (
    BOOKKEEPING,
    OWN_NAMES,
    RECORD,
    has_whole_record,
    read_json,
    read_run_id,
)
from jaxtrain.checkpoints.recovery import (
    Download,
    adopt_copied_mirror,
    mend_from_checkpoint,
    mend_from_mirror,
)
from jaxtrain.checkpoints.remote import RemoteFolder, local_path
from jaxtrain.checkpoints.upload import FEWEST_KEPT
from jaxtrain.config.cache import MARKER
from jaxtrain.config.units import format_size
from jaxtrain.errors import JaxtrainError, UserError

logger = logging.getLogger(__name__)

MIRRORED = "mirrored"
"""What the marker holds once a command has ended with every mirror up to date."""
Admit = Callable[[bytes, str], object]
"""Given the `run.json` of a mirror, and that mirror's name, refuses a run that is not this one."""


class RunStorage:
    def __init__(
        self,
        output: str,
        mirror: str | None,
        *,
        restart: bool,
        is_main: bool = True,
        inputs: Sequence[str] = (),
        admit: Admit = lambda record, place: None,
        drive_speed: int | None = None,
    ) -> None:
        """Locks the run, and brings it back from the mirror if that is further on.

        Other hosts than the main one only learn the folder, and must wait for it to open.
        A restart leaves the user's `inputs` where they are, even inside the old run.
        """
        folder, remotes = resolve_places(output, mirror)
        self.folder = folder
        """The absolute local folder to work in."""
        self.moved: dict[str, str] = {}
        """Where a restart has put each place of the old run."""
        self._mirrors = [Mirror(folder, place, key) for key, place in remotes.items() if is_main]
        self._locked = LockedFolder(folder, output) if is_main else None
        if self._locked is None:
            return
        with ExitStack() as on_failure:
            on_failure.callback(self._locked.release)
            if restart:
                self.moved = _restart(self._locked, self._mirrors, inputs)
            else:
                adopt_copied_mirror(folder)
                mend_from_checkpoint(folder)
                for each in self._mirrors:
                    _reconcile(self._locked, each, admit)
            (folder / MARKER).write_text("")
            on_failure.pop_all()
        for each in self._mirrors:
            if each.backlog and drive_speed:
                each.backlog.assume_speed(drive_speed)
            each.start()

    def sync(self) -> None:
        """Asks the mirror to catch up. Never blocks, and may be called from any thread."""
        for mirror in self._mirrors:
            mirror.sync()

    def check_room(self, checkpoint_bytes: int, model_bytes: int, keep: int) -> None:
        """Warns if the run, at its largest, will not fit in the folder or the mirror."""
        if self._locked is None:
            return
        remotes = [(self.folder, keep)]
        remotes += [(m.remote.path, max(keep, FEWEST_KEPT)) for m in self._mirrors if m.remote.path]
        for folder, kept in remotes:
            # The best checkpoint is kept too, and old copies go only once new ones are whole.
            _warn_of_room(folder, (kept + 2) * checkpoint_bytes + 2 * model_bytes)

    def seconds_to_finish(self, pending_bytes: int) -> float:
        """How long the mirrors would need after `pending_bytes` more were saved locally."""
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
                (self.folder / MARKER).write_text(MIRRORED)

    def __enter__(self) -> "RunStorage":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except JaxtrainError as failure:
            if error is None:
                raise
            logger.warning("%s", failure)  # The earlier error is the one to raise.


def resolve_places(output: str, mirror: str | None) -> tuple[Path, dict[str, RemoteFolder]]:
    """The local folder, and the places to copy it to, by the config key that names each."""
    path = local_path(output)
    if path is None:
        raise UserError(f"output: {output} is a URL. Name a folder, and set checkpoint.mirror.")
    check_mounted(path)
    remotes = {"output": RemoteFolder(str(path))} if drive_of(path) else {}
    if mirror is not None:
        try:
            remote = RemoteFolder(mirror)
            if remote.path:
                check_mounted(remote.path)
        except UserError as error:
            raise UserError(f"checkpoint.mirror: {error}") from error
        if remote.path and remote.path.is_file():
            raise UserError(f"checkpoint.mirror: {mirror} is a file. Name a new or empty folder.")
        if remote.path and (remote.path.is_relative_to(path) or path.is_relative_to(remote.path)):
            raise UserError(
                f"checkpoint.mirror: {mirror} overlaps output, {output}. Name a separate folder."
            )
        remotes["checkpoint.mirror"] = remote
    return cached_copy("staged", str(path)) if "output" in remotes else path, remotes


def _restart(locked: LockedFolder, mirrors: list[Mirror], inputs: Sequence[str]) -> dict[str, str]:
    moved: dict[str, str] = {}
    # Mirrors go first: one left behind would bring the old run back.
    for mirror in mirrors:
        try:
            mirror.check_is_run()
            if mirror.remote.top_names():
                aside = mirror.remote.move_aside(last=(BOOKKEEPING, RECORD))
                moved[mirror.remote.location] = aside.location
                logger.info("Moved the old run to %s.", aside)
                if mirror.remote.path and aside.path:
                    _return_inputs(mirror.remote.path, aside.path, inputs, BOOKKEEPING)
        except JaxtrainError:
            raise
        except Exception as error:  # Each fsspec package has errors of its own.
            raise JaxtrainError(f"Cannot move {mirror.remote} aside: {error}") from error
    if locked.has_run():
        try:
            moved[str(locked.path)] = str(old := locked.move_aside())
            logger.info("Moved the old run to %s.", old)
            _return_inputs(locked.path, old, inputs, MARKER)
        except OSError as error:
            raise JaxtrainError(f"Cannot move {locked.path} aside: {error}") from error
    return moved


def _return_inputs(folder: Path, aside: Path, inputs: Sequence[str], mark: str) -> None:
    """If any input was in the run, all the user's files go back: a table may name the others."""
    paths = [path for path in map(local_path, inputs) if path and folder in path.parents]
    if any(path.relative_to(folder).parts[0] not in OWN_NAMES for path in paths):
        folder.mkdir(exist_ok=True)
        (Path.mkdir if mark == BOOKKEEPING else Path.touch)(folder / mark)
        for entry in [entry for entry in aside.iterdir() if entry.name not in OWN_NAMES]:
            entry.rename(folder / entry.name)


def _reconcile(locked: LockedFolder, mirror: Mirror, admit: Admit) -> None:
    """Makes the local folder at least as new and as whole as the mirror."""
    folder, remote = locked.path, mirror.remote
    try:
        mirror.check_is_run()
        contents = Contents(remote)
        is_known = has_whole_record(folder)
        synced = (folder / MARKER).read_bytes() == MIRRORED.encode()
        conflict = _conflict(folder, contents, mirror.key) if is_known else None
        if mirror.key == "output" and (conflict or (synced and not remote.sizes)):
            # The user knows only the folder on Drive, and may have deleted or replaced it.
            aside, is_known = locked.move_aside(), False
            logger.info("%s no longer holds the run staged here, now in %s.", remote, aside)
        elif conflict:
            raise conflict
        if not is_known and contents.belongs_to_another(set()) and (found := _record(contents)):
            admit(found, f"{mirror.key}: {remote}")
        if Download(contents, folder).catch_up():
            mend_from_checkpoint(folder)
        if contents.index.run_id == read_run_id(folder) or not is_known:
            mend_from_mirror(folder, contents, synced)
        if is_known and contents.index.under("model"):  # Its last checkpoints may be damaged.
            length = read_json(folder / RECORD).get("total_steps", 0)
            if 0 < length < (ended := contents.final_step()):
                raise _setback(mirror.key, remote, ended, folder, length)
    except JaxtrainError:
        raise
    except Exception as error:
        if not saved_steps(folder / "checkpoints"):  # Starting afresh could repeat hours of work.
            raise JaxtrainError(
                f"{mirror.key}: cannot fetch from {remote}, which may hold this run: {error}"
            ) from error
        logger.warning("Cannot read %s (%s). Continuing from the local copy.", remote, error)


def _conflict(folder: Path, contents: Contents, key: str) -> UserError | None:
    """Why the local run cannot go on with this mirror, if it cannot."""
    remote = contents.remote
    if contents.belongs_to_another({read_run_id(folder)}):
        return UserError(
            f"{key}: {remote} holds a different run from {folder}. Name another mirror or another "
            "output, or use --restart to move both aside."
        )
    if saved := saved_steps(folder / "checkpoints"):
        here, there = max(saved), contents.step_without_checkpoints()
        return _setback(key, remote, there, folder, here) if here < there else None
    if key == "output" or not (folder / "model").is_dir():  # A staged copy gives way to Drive.
        return None
    here = final_step(read_json(folder / "summary.json"))
    there = max((checkpoint.step for checkpoint in contents.checkpoints.values()), default=0)
    return _setback(key, folder, here, remote, there) if 0 < there < here else None


def _setback(key: str, ahead: object, later: int, behind: object, earlier: int) -> UserError:
    """One place has a later model but no checkpoint to say so, and the other would replace it."""
    return UserError(
        f"{key}: {ahead} has this run's model after {later} steps, without its checkpoint. "
        f"{behind} ends at step {earlier}, and would replace it. Name another mirror or another "
        "output, or delete the copy that you do not want."
    )


def _record(contents: Contents) -> bytes | None:
    """The mirror's `run.json`, if it has a whole one."""
    checksum = contents.index.files.get(RECORD)
    name = contents.whole_copy(RECORD, checksum) if checksum else None
    return contents.remote.read(name) if name else None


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
