"""What a mirror holds, and how to tell which parts of it are whole.

A mirror looks like any run folder, but its files are overwritten in place, so each may be torn.
A checkpoint is verified by its own manifest. For all other files there is an *index* of
checksums, written to two slots in turn so that one always survives. New content goes first to a
*spare* file named after its checksum, then into the index, and only then over the old content.
At every instant, each file in the index is whole under one of its two names.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from jaxtrain.checkpoints.checksums import Checksum, DamagedError, checksum_of
from jaxtrain.checkpoints.history import History
from jaxtrain.checkpoints.manifest import CHECKPOINT_FILE, MANIFEST, Checkpoint, Listing
from jaxtrain.checkpoints.ownership import (
    BOOKKEEPING,
    CLAIM,
    DONE,
    FILES,
    FOLDERS,
    RECORD,
    is_hidden,
    is_run,
    parsed,
)
from jaxtrain.checkpoints.parts import check_parts
from jaxtrain.checkpoints.remote import RemoteFolder

SPARES = f"{BOOKKEEPING}/spare"
_IN_CHECKPOINT = re.compile(r"(checkpoints/\d+(?:\.spare)?)/(.+)")
_Kind = TypeVar("_Kind", bound=Listing)


@dataclass(frozen=True)
class Index(Listing):
    generation: int = 0
    run_id: str | None = None
    covers: int | None = None
    """The step that `metrics.jsonl` is known to reach. A later checkpoint is of no use."""
    steps: list[int] = field(default_factory=list)
    """The checkpoints that were copied to the end. Losing these is damage, not a kill."""
    files: dict[str, Checksum] = field(default_factory=dict)

    def write(self, remote: RemoteFolder) -> None:
        remote.write_bytes(_slot(self.generation), self.to_bytes())

    def under(self, top: str) -> dict[str, Checksum]:
        return {name: c for name, c in self.files.items() if name.partition("/")[0] == top}


class Contents:
    """Lists a mirror, and reads its manifests and indexes. Refuses one that mixes runs."""

    def __init__(self, remote: RemoteFolder) -> None:
        remote.scan()
        self.remote = remote
        self.download: Callable[[str, Checksum, Path], None] = remote.download
        """A rehearsal of recovery puts its own here."""
        self.checkpoints = self._read_manifests()
        """By folder, newest first: those with a valid manifest. Their data may still be missing."""
        self.indexes = self._read_indexes() or [self._index_as_found()]
        """Newest first, and never empty."""
        # On Drive, a new run's checkpoint may outrun the index of one that saved nothing.
        has_saved = self.index.steps or self.index.under("model")
        owner = {BOOKKEEPING if self.index.generation else RECORD: self.index.run_id}
        check_parts(remote, remote.read, self.checkpoints, owner if has_saved else {})
        if self.index.steps and not self.checkpoint_folders() and self.final_step():
            # The user may delete the checkpoints of a run that has ended, so that is no damage.
            self.indexes = [replace(index, steps=[]) for index in self.indexes]

    @property
    def index(self) -> Index:
        return self.indexes[0]

    @property
    def had_checkpoint(self) -> bool:
        return bool(self.checkpoints or self.index.steps)

    @property
    def has_work(self) -> bool:
        return self.had_checkpoint or bool(self.index.under("model"))

    def belongs_to_another(self, run_ids: set[str | None]) -> bool:
        """False if the run that is there saved nothing."""
        return self.has_work and self.index.run_id not in run_ids

    def checkpoint_folders(self) -> list[str]:
        """Newest first. `N.spare` exists while a step that was saved again replaces the old one."""
        matches = map(_IN_CHECKPOINT.fullmatch, self.remote.sizes)
        folders = {match[1] for match in matches if match and CHECKPOINT_FILE.fullmatch(match[2])}
        return sorted(folders, key=lambda folder: (step_of(folder), folder), reverse=True)

    def was_copied(self, folder: str) -> bool:
        """Whether that checkpoint was once copied to the end, and not cut off by a kill."""
        return folder in self.checkpoints or step_of(folder) in self.index.steps

    def holds_checkpoint(self, folder: str) -> bool:
        """Whether all the files in that folder's manifest are whole."""
        files = self.checkpoints[folder].files
        return all(self.remote.holds(f"{folder}/{name}", c) for name, c in files.items())

    def whole_copy(self, name: str, checksum: Checksum) -> str | None:
        """Whichever of a file's two names has this content."""
        names = (name, spare_name(checksum))
        return next((each for each in names if self.remote.holds(each, checksum)), None)

    def fetch(self, name: str, checksum: Checksum, target: Path) -> None:
        """Downloads a file from whichever of its two names is whole, checking it as it comes."""
        for source in (name, spare_name(checksum)):
            if self.remote.sizes.get(source) == checksum.size:
                with suppress(DamagedError):
                    return self.download(source, checksum, target)
        raise DamagedError(f"{name} is missing or fails its checksum")

    def record(self) -> bytes:
        """Its `run.json`, or nothing if that is not whole."""
        for folder, checkpoint in self.checkpoints.items():  # On Drive, one may outrun the index.
            copy, name = checkpoint.files.get(RECORD), f"{folder}/{RECORD}"
            if (
                copy
                and checkpoint.step > (self.index.covers or 0)
                and self.remote.holds(name, copy)
            ):
                return self.remote.read(name)
        return self._indexed(RECORD)

    def history(self) -> History:
        steps = [*self.index.steps, *map(step_of, self.checkpoints)]
        return History.of(parsed(self.record()), self.summary(), steps)

    def summary(self) -> dict[str, Any]:
        return parsed(self._indexed("summary.json"))

    def final_step(self) -> int:
        """Where the run ended. 0 if it has not, or if its summary is not whole."""
        summary = self.index.files.get("summary.json")
        is_whole = summary is not None and self.remote.holds("summary.json", summary)
        return final_step(parsed(self.remote.read("summary.json"))) if is_whole else 0

    def step_without_checkpoints(self) -> int:
        """The final step of a run whose checkpoints were deleted once it was done. Otherwise 0."""
        has_only_model = self.index.under("model") and not self.checkpoint_folders()
        return self.final_step() if has_only_model else 0

    def _indexed(self, name: str) -> bytes:
        checksum = self.index.files.get(name)
        whole = self.whole_copy(name, checksum) if checksum else None
        return self.remote.read(whole) if whole else b""

    def _read_manifests(self) -> dict[str, Checkpoint]:
        found = {f: self._read(Checkpoint, f"{f}/{MANIFEST}") for f in self.checkpoint_folders()}
        return {folder: c for folder, c in found.items() if c and c.step == step_of(folder)}

    def _read_indexes(self) -> list[Index]:
        found = (self._read(Index, _slot(generation)) for generation in (0, 1))
        return sorted(filter(None, found), key=lambda index: index.generation, reverse=True)

    def _read(self, kind: type[_Kind], name: str) -> _Kind | None:
        """None if it is missing or damaged."""
        if name in self.remote.sizes:
            with suppress(DamagedError):
                return kind.from_bytes(self.remote.read(name), f"{self.remote}/{name}")
        return None

    def _index_as_found(self) -> Index:
        """For a run folder that was copied here by other means, or whose index never arrived."""
        remote, folders = self.remote, self.checkpoint_folders()
        has_begun = any(n.startswith(f"{BOOKKEEPING}/") for n in remote.sizes.keys() - {CLAIM})
        if has_begun and not self.checkpoints:
            return Index()  # Our own first copy was cut off, so any file may be torn.
        names = [name for name in remote.sizes if name.partition("/")[0] in (*FILES, *FOLDERS)]
        steps = sorted(set(map(step_of, folders)))
        records = [RECORD, *(f"{folder}/{RECORD}" for folder in folders)]
        ids = (parsed(remote.read(name)).get("id") for name in records if name in remote.sizes)
        return Index(
            run_id=next(filter(None, ids), None),
            covers=max(steps, default=None),
            steps=steps,
            files={name: checksum_of(remote.chunks(name)) for name in names if not is_hidden(name)},
        )


def spare_name(checksum: Checksum) -> str:
    return f"{SPARES}/{checksum.crc32:08x}-{checksum.size}"


def step_of(folder: str) -> int:
    return int(PurePosixPath(folder).stem)


def final_step(summary: dict[str, Any]) -> int:
    """Where the run ended, or 0 if it has not."""
    return summary.get("steps", 1) if summary.get("status") in DONE else 0


def holds_run(remote: RemoteFolder) -> bool:
    """Reads little, since a folder named by mistake may be the whole of Drive."""
    return is_run(remote.top_names(), remote.read, lambda: remote.names_in("checkpoints"))


def _slot(generation: int) -> str:
    return f"{BOOKKEEPING}/index-{generation % 2}.json"
