"""Where a run lives: a locked local folder, and the mirrors that outlast the machine.

Opening it only looks. Nothing is made, mended, moved or copied until `begin`, so a command that is
refused before then leaves every byte as it was.
"""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from jaxtrain import atomic
from jaxtrain.checkpoints.claim import TakenError
from jaxtrain.checkpoints.contents import Contents
from jaxtrain.checkpoints.drive import check_mounted, drive_of
from jaxtrain.checkpoints.folder import LockedFolder, check_writable, not_a_run
from jaxtrain.checkpoints.locate import cached_copy, place_in_cache
from jaxtrain.checkpoints.manifest import saved_steps
from jaxtrain.checkpoints.mirror import Mirror, check_is_run
from jaxtrain.checkpoints.ownership import (
    BOOKKEEPING,
    CLUTTER,
    INDEX,
    OWN_NAMES,
    RECORD,
    has_whole_record,
    is_run_folder,
    read_run_id,
)
from jaxtrain.checkpoints.parts import check_folder
from jaxtrain.checkpoints.receipts import Receipts
from jaxtrain.checkpoints.reconcile import Admit, doing_without, reconcile
from jaxtrain.checkpoints.recovery import adopt_copied_mirror, mend_from_checkpoint
from jaxtrain.checkpoints.rehearsal import Downloads, Rehearsal, in_silence
from jaxtrain.checkpoints.remote import RemoteFolder, local_path
from jaxtrain.checkpoints.upload import FEWEST_KEPT
from jaxtrain.config.cache import MARKER
from jaxtrain.config.units import format_size
from jaxtrain.errors import JaxtrainError, UserError

logger = logging.getLogger(__name__)


def admit_any(record: bytes, place: str) -> None:
    return None


class RunStorage:
    def __init__(
        self,
        output: str,
        mirror: str | None,
        *,
        restart: bool,
        is_main: bool = True,
        inputs: Sequence[str] = (),
        admit: Admit = admit_any,
        drive_speed: int | None = None,
        downloads: Downloads | None = None,
    ) -> None:
        """Locks the run, and finds which of its copies is furthest on.

        Other hosts than the main one only learn the folder. A restart leaves the user's `inputs`
        where they are, even inside the old run.
        """
        folder, self._remotes = resolve_places(output, mirror)
        self.folder = folder
        """The absolute local folder to work in."""
        self.on_drive = self._remotes["output"].path if "output" in self._remotes else None
        """The `output` that `folder` stands for, if it does."""
        self.view = folder
        """To be read until `begin`: what `folder` will then hold."""
        self._output, self._inputs, self._drive_speed = output, inputs, drive_speed
        self._restart, self._has_begun = restart, False
        self._mirrors: list[Mirror] = []
        self._seen: dict[Mirror, tuple[Contents, set[str]]] = {}
        self._exits = ExitStack()
        if not is_main:
            return
        with ExitStack() as exits:
            self._locked = LockedFolder(folder, output)
            exits.callback(self._locked.unlock)
            self._check_folder()
            self._receipts = Receipts(self._locked, restart)
            self._rehearsal = exits.enter_context(Rehearsal(folder))
            self._downloads = downloads or exits.enter_context(closing(Downloads()))
            if restart:
                check_restart(self._locked, self._remotes)
                self.view = self._rehearsal.folder
            else:
                self._look(admit)
            self._exits = exits.pop_all()

    def _check_folder(self) -> None:
        if self.on_drive:
            check_writable(self.on_drive, self._output)
        names = {path.name for path in self.folder.glob("*")} - CLUTTER
        if names and not (self._restart and INDEX in names) and not is_run_folder(self.folder):
            raise not_a_run("output", self._output, names)
        if "checkpoints" in names:
            check_writable(self.folder / "checkpoints", self._output)
        for key, remote in self._remotes.items() if self._restart else ():
            with _moving(remote):
                check_is_run(remote, key, or_group=True)

    def _open_mirrors(self) -> None:
        for key, remote in self._remotes.items():
            fresh = RemoteFolder(remote.location)  # After a restart, that would have vanished.
            self._mirrors.append(Mirror(self._locked, fresh, key, self._receipts))

    def _look(self, admit: Admit) -> None:
        check_folder(self.folder, self.folder if self.on_drive else self._output)
        self._open_mirrors()
        self._found = _standing(self.folder)
        rehearsal, receipts = self._rehearsal, self._receipts
        rehearsal.link_files()
        with in_silence():
            _mend(rehearsal.folder)
        for mirror in self._mirrors:
            own = _record(rehearsal.folder)
            with doing_without(rehearsal.folder, mirror.remote, mirror.key):
                contents, steps = mirror.look(), mirror.steps()
                contents.download = partial(self._downloads.link, mirror.remote)
                with in_silence():
                    reconcile(
                        rehearsal.folder, contents, mirror.key, receipts, rehearsal.empty, admit
                    )
                self._seen[mirror] = contents, steps
            if own and mirror.key != "output" and own != (grown := _record(rehearsal.folder)):
                # A refusal names the mirror only for what the output itself would allow.
                admit(own, self._output)
                admit(grown, f"{mirror.key}: {mirror.remote}")
        if rehearsal.has_changed():
            check_folder(rehearsal.folder, self._output)
            self.view = rehearsal.folder

    def begin(self, run_id: str | None = None) -> None:
        """Makes the folder what `view` showed. A command that will train gives its run's id."""
        if not self._has_begun:
            self._exits.callback(self._locked.remove_if_empty)
            if self._restart:
                self._move_aside()
            else:
                self._check_nothing_came()
            if run_id:
                self._claim_mirrors()
            self._recover()
            self._has_begun = True
            for mirror in self._mirrors:
                if mirror.backlog and self._drive_speed:
                    mirror.backlog.assume_speed(self._drive_speed)
                mirror.start()
        if run_id:
            self.check()
            self._locked.run_ids.add(run_id)

    def will_move(self, location: str) -> bool:
        """Whether that lies in an old run which `begin` has yet to move aside."""
        path = local_path(location) if self._restart and not self._has_begun else None
        places = [self.folder, *(remote.path for remote in self._remotes.values())]
        return path is not None and any(place in (path, *path.parents) for place in places)

    def scratch(self) -> Path:
        """A name for something large, which lasts until the command ends."""
        return self._downloads.place("scratch")

    def check(self) -> None:
        """Raises unless the folder still holds this command's run. Any thread may call it."""
        if self._has_begun:
            self._locked.check()

    def check_in_place(self) -> None:
        if self._has_begun:
            self._locked.check_in_place()

    def _move_aside(self) -> None:
        self._locked.create()
        _restart(self._locked, self._remotes, self._inputs)
        self._open_mirrors()

    def _check_nothing_came(self) -> None:
        """Preparing the data and compiling may have taken minutes."""
        for mirror, (_, steps) in self._seen.items():
            with _unless_taken(mirror):
                mirror.claim.check()
                if mirror.steps() != steps:  # The command that has it is alive.
                    raise TakenError
        self._locked.create()
        if not self._locked.is_in_place() or _standing(self.folder) != self._found:
            raise _has_changed("output", self._output)
        check_folder(self.folder, self._output)

    def _claim_mirrors(self) -> None:
        for mirror in self._mirrors if self._restart else self._seen:
            with _unless_taken(mirror):
                mirror.claim.look()
                mirror.claim.take()

    def _recover(self) -> None:
        """Does what was rehearsed."""
        folder, expected = self.folder, _standing(self.view)
        if self.on_drive:
            cached_copy("staged", str(self.on_drive))
        (folder / MARKER).touch()
        _mend(folder)
        for mirror, (contents, _) in self._seen.items():
            contents.download = partial(self._downloads.move, mirror.remote)
            with doing_without(folder, mirror.remote, mirror.key):
                reconcile(folder, contents, mirror.key, self._receipts, self._displace, admit_any)
        self._receipts.write()  # No mirror is up to date any longer.
        if _standing(folder) != expected:
            raise JaxtrainError(f"Could not bring {self._output} back. Run the command again.")
        for mirror, (contents, _) in self._seen.items():
            with _unless_taken(mirror):
                mirror.accept(contents, max(expected[1], default=0))
        self._rehearsal.give_way()
        self._locked.run_ids.update(filter(None, [read_run_id(folder)]))

    def _displace(self) -> Path:
        aside = self._locked.move_aside()
        (self.folder / MARKER).touch()
        return aside

    def sync(self) -> None:
        """Asks the mirror to catch up. Never blocks, and may be called from any thread."""
        for mirror in self._mirrors:
            mirror.sync()

    def check_room(self, checkpoint_bytes: int, model_bytes: int, keep: int) -> None:
        """Warns if the run, at its largest, will not fit in the folder or the mirror."""
        if not self._has_begun:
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
        self.__exit__(None, None, None)

    def __enter__(self) -> "RunStorage":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: Any) -> None:
        try:
            if self._has_begun:
                self._has_begun = False
                with ExitStack() as mirrors:
                    for mirror in self._mirrors:
                        mirrors.callback(self._finish, mirror)
                self._locked.check()
        except JaxtrainError as failure:
            if error is None:
                raise
            if str(failure) != str(error):
                logger.warning("%s", failure)  # The earlier error is the one to raise.
        finally:
            self._exits.__exit__(kind, error, traceback)

    def _finish(self, mirror: Mirror) -> None:
        mirror.close()
        self._receipts.note_synced(mirror.key)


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
    return place_in_cache("staged", str(path)) if "output" in remotes else path, remotes


def check_restart(locked: LockedFolder, remotes: Mapping[str, RemoteFolder]) -> None:
    """Refuses what could not be moved aside. The lock is let go, for whatever moves the folder."""
    locked.unlock()
    if locked.path.is_dir() and locked.has_run():
        check_writable(locked.path.parent, locked.path)
    for remote in remotes.values():
        with _moving(remote):
            if remote.top_names():
                remote.check_movable()


def _restart(
    locked: LockedFolder, remotes: Mapping[str, RemoteFolder], inputs: Sequence[str]
) -> None:
    # Mirrors go first: one left behind would bring the old run back.
    for remote in (RemoteFolder(each.location) for each in remotes.values()):
        with _moving(remote):
            if remote.top_names():
                aside = remote.move_aside(last=(BOOKKEEPING, RECORD))
                logger.info("Moved the old run to %s.", aside)
                if remote.path and aside.path:
                    _return_inputs(remote.path, aside.path, inputs, BOOKKEEPING)
    if locked.has_run():
        with _moving(locked.path):
            logger.info("Moved the old run to %s.", old := locked.move_aside())
            _return_inputs(locked.path, old, inputs, MARKER)


@contextmanager
def _moving(place: object) -> Iterator[None]:
    try:
        yield
    except JaxtrainError:
        raise
    except Exception as error:  # Each fsspec package has errors of its own.
        raise JaxtrainError(f"Cannot move {place} aside: {error}") from error


def _return_inputs(folder: Path, aside: Path, inputs: Sequence[str], mark: str) -> None:
    """If any input was in the run, all the user's files go back: a table may name the others."""
    paths = [path for path in map(local_path, inputs) if path and folder in path.parents]
    if any(path.relative_to(folder).parts[0] not in OWN_NAMES for path in paths):
        folder.mkdir(exist_ok=True)
        (Path.mkdir if mark == BOOKKEEPING else Path.touch)(folder / mark)
        for entry in [entry for entry in aside.iterdir() if entry.name not in OWN_NAMES]:
            entry.rename(folder / entry.name)


def _mend(folder: Path) -> None:
    """All of recovery that needs no mirror."""
    for each in (folder, folder / "checkpoints"):
        atomic.clean_up(each)
    adopt_copied_mirror(folder)
    mend_from_checkpoint(folder)


def _record(folder: Path) -> bytes:
    return (folder / RECORD).read_bytes() if has_whole_record(folder) else b""


def _standing(folder: Path) -> tuple[str | None, list[int]]:
    return read_run_id(folder), saved_steps(folder / "checkpoints")[:1]


@contextmanager
def _unless_taken(mirror: Mirror) -> Iterator[None]:
    """Any other failure is for the mirror's own thread to report, and to try again."""
    try:
        yield
    except TakenError:
        raise _has_changed(mirror.key, mirror.remote) from None
    except Exception as error:
        logger.debug("Cannot claim %s: %s", mirror.remote, error)


def _has_changed(key: str, place: object) -> UserError:
    return UserError(
        f"{key}: another command wrote to {place} while this one was starting. Wait for it, "
        "or name another folder."
    )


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
