"""What a mirror holds, and how to tell which parts of it are whole.

A mirror looks like any run folder, but its files are overwritten in place, so each may be torn.
A checkpoint is verified by its own manifest. For all other files there is an *index* of
checksums, written to two slots in turn so that one always survives. New content goes first to a
*spare* file named after its checksum, then into the index, and only then over the old content.
At every instant, each file in the index is whole under one of its two names.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from jaxtrain.checkpoints.checksums import Checksum, DamagedError, checksum_of, seal
from jaxtrain.checkpoints.manifest import (
    CHECKPOINT_FILE,
    FORMAT_VERSION,
    MANIFEST,
    Checkpoint,
    parse_listing,
)
from jaxtrain.checkpoints.ownership import (
    BOOKKEEPING,
    DONE,
    FILES,
    FOLDERS,
    is_run,
    parse_run_id,
    parsed,
)
from jaxtrain.checkpoints.remote import RemoteFolder

SPARES = f"{BOOKKEEPING}/spare"


@dataclass(frozen=True)
class Index:
    generation: int = 0
    run_id: str | None = None
    covers: int | None = None
    """The step that `metrics.jsonl` is known to reach. A later checkpoint is of no use."""
    steps: list[int] = field(default_factory=list)
    """The checkpoints that were copied to the end. Losing these is damage, not a kill."""
    files: dict[str, Checksum] = field(default_factory=dict)

    def write(self, remote: RemoteFolder) -> None:
        content = {"format_version": FORMAT_VERSION, **vars(self)}
        remote.write_bytes(_slot(self.generation), seal(content))

    def under(self, top: str) -> dict[str, Checksum]:
        return {name: c for name, c in self.files.items() if name.partition("/")[0] == top}


@dataclass
class Contents:
    indexes: list[Index]
    """Newest first, and never empty."""
    checkpoints: dict[str, Checkpoint]
    """By folder, newest first: those with a valid manifest. Their data may still be missing."""

    @classmethod
    def read(cls, remote: RemoteFolder) -> "Contents":
        remote.scan()
        checkpoints = {}
        for folder in checkpoint_folders(remote):
            if (name := f"{folder}/{MANIFEST}") in remote.sizes:
                with suppress(DamagedError):
                    checkpoint = Checkpoint.from_bytes(remote.read(name), f"{remote}/{name}")
                    if checkpoint.step == step_of(folder) and _stay_inside(checkpoint.files):
                        checkpoints[folder] = checkpoint
        indexes = _read_indexes(remote)
        ours = any(name.startswith(f"{BOOKKEEPING}/") for name in remote.sizes)
        if not indexes:
            indexes = [Index() if ours and not checkpoints else _index_as_found(remote)]
        if indexes[0].steps and not checkpoint_folders(remote) and is_done(remote, indexes[0]):
            # The user may delete the checkpoints of such a run, so that is no damage.
            indexes = [replace(index, steps=[]) for index in indexes]
        return cls(indexes, checkpoints)

    @property
    def index(self) -> Index:
        return self.indexes[0]

    @property
    def had_checkpoint(self) -> bool:
        return bool(self.checkpoints or self.index.steps)

    def belongs_to_another(self, run_ids: set[str | None]) -> bool:
        """False if the run that is there saved nothing."""
        has_work = self.had_checkpoint or bool(self.index.under("model"))
        return has_work and self.index.run_id not in run_ids


def spare_name(checksum: Checksum) -> str:
    return f"{SPARES}/{checksum.crc32:08x}-{checksum.size}"


def checkpoint_folders(remote: RemoteFolder) -> list[str]:
    """Newest first. `N.spare` exists while a step that was saved again replaces its old self."""
    matches = (re.fullmatch(r"(checkpoints/\d+(?:\.spare)?)/(.+)", name) for name in remote.sizes)
    folders = {match[1] for match in matches if match and CHECKPOINT_FILE.fullmatch(match[2])}
    return sorted(folders, key=lambda folder: (step_of(folder), folder), reverse=True)


def step_of(folder: str) -> int:
    return int(PurePosixPath(folder).stem)


def holds_checkpoint(remote: RemoteFolder, folder: str, checkpoint: Checkpoint) -> bool:
    return all(remote.holds(f"{folder}/{name}", c) for name, c in checkpoint.files.items())


def fetch(remote: RemoteFolder, name: str, checksum: Checksum, target: Path) -> None:
    """Downloads a file of the index, from whichever of its two names is whole."""
    for source in (name, spare_name(checksum)):
        if remote.sizes.get(source) == checksum.size:
            with suppress(DamagedError):
                return remote.download(source, checksum, target)
    raise DamagedError(f"{name} is missing or fails its checksum")


def is_done(remote: RemoteFolder, index: Index) -> bool:
    return last_step_in(remote, index) > 0


def last_step(summary: bytes) -> int:
    """Where the run ended, or 0 if it has not."""
    found = parsed(summary)
    return found.get("steps", 1) if found.get("status") in DONE else 0


def step_without_checkpoints(remote: RemoteFolder, index: Index) -> int:
    """The last step of a run whose checkpoints were deleted once it was done. Otherwise 0."""
    has_only_model = index.under("model") and not checkpoint_folders(remote)
    return last_step_in(remote, index) if has_only_model else 0


def last_step_in(remote: RemoteFolder, index: Index) -> int:
    summary = index.files.get("summary.json")
    is_whole = summary is not None and remote.holds("summary.json", summary)
    return last_step(remote.read("summary.json")) if is_whole else 0


def holds_run(remote: RemoteFolder) -> bool:
    """Reads little, since a folder named by mistake may be the whole of Drive."""
    return is_run(remote.top_names(), remote.read, lambda: remote.names_in("checkpoints"))


def _slot(generation: int) -> str:
    return f"{BOOKKEEPING}/index-{generation % 2}.json"


def _read_indexes(remote: RemoteFolder) -> list[Index]:
    indexes = []
    for name in remote.sizes.keys() & {_slot(0), _slot(1)}:
        with suppress(DamagedError):
            index = Index(**parse_listing(remote.read(name), f"{remote}/{name}"))
            if _stay_inside(index.files):
                indexes.append(index)
    return sorted(indexes, key=lambda index: index.generation, reverse=True)


def _index_as_found(remote: RemoteFolder) -> Index:
    """For a run folder that was copied here by other means, or whose index never arrived."""
    names = [name for name in remote.sizes if name.partition("/")[0] in (*FILES, *FOLDERS)]
    steps = sorted({step_of(folder) for folder in checkpoint_folders(remote)})
    records = ["run.json", *(f"{folder}/run.json" for folder in checkpoint_folders(remote))]
    ids = (parse_run_id(remote.read(name)) for name in records if name in remote.sizes)
    return Index(
        run_id=next(filter(None, ids), None),
        covers=max(steps, default=None),
        steps=steps,
        files={name: checksum_of(remote.chunks(name)) for name in names},
    )


def _stay_inside(files: dict[str, Checksum]) -> bool:
    """A mirror may be someone else's, and must not choose where a download lands."""
    return not any(name.startswith("/") or ".." in name.split("/") for name in files)
