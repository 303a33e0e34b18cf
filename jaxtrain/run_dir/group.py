"""A folder of runs: the folds of one, or a sweep.

Each member is an ordinary run, with its own checkpoints and its own part of the mirror. The few
files beside them are made from the members, so the same command can always make them again.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from jaxtrain import atomic
from jaxtrain.checkpoints.contents import holds_run
from jaxtrain.checkpoints.drive import Backlog, drive_of
from jaxtrain.checkpoints.folder import LockedFolder, check_writable, not_a_run
from jaxtrain.checkpoints.locate import cached_copy, place_in_cache
from jaxtrain.checkpoints.ownership import CLUTTER, INDEX, parsed, read_json
from jaxtrain.checkpoints.remote import RemoteFolder, local_path
from jaxtrain.checkpoints.storage import RunStorage, check_restart, resolve_places
from jaxtrain.config.schema import Config, named_files
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.run_dir.folder import SUMMARY
from jaxtrain.run_dir.formats import versioned_json
from jaxtrain.versions import check_version

logger = logging.getLogger(__name__)

Kind = Literal["folds", "sweep"]
OUT_OF_FOLD, SWEEP_TABLE = "out_of_fold.csv", "sweep.csv"
FILES = (INDEX, SUMMARY, "config.yaml", "report.html", OUT_OF_FOLD, SWEEP_TABLE)
_CALLED = {"run": "a run without folds", "folds": "a run with folds", "sweep": "a sweep"}


def inside(location: str, name: str) -> str:
    return f"{location.rstrip('/')}/{name}"


@dataclass(frozen=True)
class RunGroup:
    """Read-only access to a group."""

    folder: Path
    """Holds its own files. For a URL it is a copy, without the members."""
    kind: Kind
    members: list[str]
    """Where each is."""

    @staticmethod
    def at(path_or_url: str | os.PathLike[str]) -> "RunGroup | None":
        """None for anything else."""
        location = os.fspath(path_or_url)
        folder = local_path(location) or _fetched(location)
        if folder is None or not os.path.exists(folder / INDEX):  # noqa: PTH110 (it never raises)
            return None
        index = parsed((folder / INDEX).read_bytes())
        check_version(index.get("format_version", 0), inside(location, INDEX))
        if not (names := _members(index)):
            raise UserError(f"{location}: {INDEX} is damaged. Run the training command again.")
        return RunGroup(folder, index["kind"], [inside(location, name) for name in names])

    def summary(self) -> dict[str, Any]:
        return read_json(self.folder / SUMMARY)


class GroupWriter:
    """As the main host of a training command writes it. Like a run, it only looks until `begin`."""

    def __init__(self, config: Config, kind: Kind, members: Sequence[str], restart: bool) -> None:
        """Locks it, if the folder and the mirror hold nothing else or `restart` will move that."""
        self._index = versioned_json({"kind": kind, "members": list(members)})
        self._config, self._members, self._places = config, members, _places(config)
        self._restart, self._has_begun = restart, False
        self.folder = self._places["output"].path or Path()
        found = _found(self._places, members)
        for key, held in () if restart else found.items():
            if held not in (None, "members", kind):
                raise _holds_another(key, self._places[key], held, kind)
        check_writable(self.folder, config.output)
        self._locked: LockedFolder | None = None
        if restart:
            _check_restart(config)
        else:
            self._lock()

    def begin(self) -> None:
        """Before anything is written here, or in a member."""
        if self._has_begun:
            if self._locked:
                self._locked.check()
            return
        if self._restart:
            _move_aside(self._config, self._members)
            self._places = _places(self._config)  # The first would think they had vanished.
            self._lock()
        if self._locked:
            self._locked.create()
            self._locked.check()
            atomic.clean_up(self.folder)
        self._has_begun = True
        self.write(INDEX, self._index)

    def close(self) -> None:
        if self._locked:
            self._locked.unlock()

    def _lock(self) -> None:
        if not drive_of(self.folder):  # Drive has no locks. Each member locks its local copy.
            self._locked = LockedFolder(self.folder, self._config.output)

    def summary(self) -> dict[str, Any]:
        """The last command's, from the mirror if the folder has none."""
        for place in self._places.values() if self._has_begun or not self._restart else ():
            with suppress(Exception):  # Each fsspec package has errors of its own.
                if summary := parsed(place.read(SUMMARY)):
                    return summary
        return {}

    def reopen(self) -> None:
        """Before a member trains. If it is killed, the group must not pass for finished."""
        if (summary := self.summary()).get("status", "running") != "running":
            outcome = dict.fromkeys(summary.keys() & {"validation", "test"})
            self.write(SUMMARY, versioned_json(summary | outcome | {"status": "running"}))

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.write(SUMMARY, versioned_json(summary))
        self.write(INDEX, self._index)  # The mirror may have been away at first.

    def write_table(self, name: str, write: Callable[[Path], object]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, name))
            self.write(name, path.read_bytes())

    def write(self, name: str, content: bytes) -> None:
        """Here and in the mirror. A file that would not change is left alone."""
        self.begin()
        for key, place in self._places.items():
            with suppress(Exception):
                if place.read(name) == content:
                    continue
            if key == "output":
                atomic.write_bytes(self.folder / name, content)
            else:
                try:
                    place.write_bytes(name, content)
                except Exception as error:
                    logger.warning("Could not copy %s to %s: %s", name, place, error)
            if backlog := Backlog.of(place.path):
                backlog.add(len(content))


def way_for_run(config: Config, restart: bool) -> Callable[[], None] | None:
    """For an ordinary run. Refuses a group in its place, or returns what moves that aside."""
    if restart and {"folds", "sweep"} & {*_found(_places(config), ()).values()}:
        _check_restart(config)
        return partial(_move_aside, config, ())
    if not restart and local_path(config.output) and (group := RunGroup.at(config.output)):
        raise _holds_another("output", config.output, group.kind, "run")
    return None


def _found(places: dict[str, RemoteFolder], members: Sequence[str]) -> dict[str, str | None]:
    return {key: _holds(key, place, members) for key, place in places.items()}


def _places(config: Config) -> dict[str, RemoteFolder]:
    remotes = resolve_places(config.output, config.checkpoint.mirror)[1]
    return {"output": RemoteFolder(config.output)} | remotes


def _holds(key: str, place: RemoteFolder, members: Sequence[str]) -> str | None:
    """A `run`, `folds` or a `sweep`; `members`, if Drive has lost the index; or nothing."""
    try:
        names = {name for name in place.top_names() - CLUTTER if ".unfinished" not in name}
        if not names:
            return None
        if INDEX in names:
            index = parsed(place.read(INDEX))
            return index["kind"] if _members(index) else "members"
        if holds_run(place):
            return "run"
        if any(holds_run(RemoteFolder(inside(place.location, name))) for name in members):
            return "members"
    except JaxtrainError:
        raise
    except Exception:  # A run that opens there decides whether it can do without the place.
        return None
    raise not_a_run(key, place, names)


def _members(index: dict[str, Any]) -> list[str]:
    """Empty if the index is damaged, or points outside its folder."""
    names = index.get("members") if index.get("kind") in ("folds", "sweep") else None
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return names if names and is_list and ".." not in "/".join(names).split("/") else []


def _check_restart(config: Config) -> None:
    places = _places(config)
    for name, path in ((name, local_path(name)) for name in named_files(config)):
        if path and any(each.path in (path, *path.parents) for each in places.values()):
            raise UserError(f"--restart would move {name} with the old run. Choose another output.")
    folder, remotes = resolve_places(config.output, config.checkpoint.mirror)
    check_restart(LockedFolder(folder, config.output), remotes)
    for member, staged in _staged(places["output"].path):
        LockedFolder(staged, member).unlock()


def _move_aside(config: Config, members: Sequence[str]) -> None:
    places = _places(config)
    found, folder = _found(places, members), places["output"].path
    with ExitStack() as exits:
        if folder and not drive_of(folder) and found["output"] not in (None, "run"):
            exits.callback(LockedFolder(folder, config.output).unlock)
        for member, staged in _staged(folder):
            exits.callback((locked := LockedFolder(staged, member)).unlock)
            locked.move_aside()
            staged.rmdir()
        # The mirror goes first: one left behind would bring the old run back.
        for key in [key for key in reversed(found) if found[key] not in (None, "run")]:
            try:
                aside = places[key].move_aside(last=(INDEX,))
            except OSError as error:
                raise JaxtrainError(f"Cannot move {places[key]} aside: {error}") from error
            logger.info("Moved the old runs to %s.", aside)
    if "run" in found.values():
        with closing(RunStorage(config.output, config.checkpoint.mirror, restart=True)) as storage:
            storage.begin()


def _staged(folder: Path | None) -> Iterator[tuple[Path, Path]]:
    """Each run on Drive with its local copy, which would come back if it were left behind."""
    if folder and drive_of(folder):
        for member in (folder / name for name in _members(read_json(folder / INDEX))):
            yield from _staged(member)
            if (staged := place_in_cache("staged", str(member))).exists():
                yield member, staged


def _holds_another(key: str, place: object, held: str, wanted: str) -> UserError:
    return UserError(
        f"{key}: {place} holds {_CALLED[held]}, so it cannot continue as {_CALLED[wanted]}. "
        "Choose another folder, or use --restart to move that aside."
    )


def _fetched(url: str) -> Path | None:
    with suppress(Exception):  # Opening it as a run will say what is wrong.
        if INDEX in (names := (remote := RemoteFolder(url)).top_names()):
            folder = cached_copy("fetched", remote.location)
            for name in names & set(FILES):
                atomic.write_bytes(folder / name, remote.read(name))
            return folder
    return None
