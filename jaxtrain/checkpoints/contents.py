"""What a mirror holds, and how to tell which parts of it are whole.

A mirror looks like any run folder, but its files are overwritten in place, so each may be torn.
A checkpoint answers for itself, with its manifest. For all other files there is an *index* of
checksums, written to two slots in turn so that one always survives. New content goes first to a
*spare* file named after its checksum, then into the index, and only then over the old content.
At every instant, each file in the index is whole under one of its two names.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from jaxtrain.checkpoints.checksums import Checksum, DamagedError, checksum_of, seal, unseal
from jaxtrain.checkpoints.manifest import FORMAT_VERSION, MANIFEST, Checkpoint, check_version
from jaxtrain.checkpoints.place import Place

BOOKKEEPING = ".mirror"
SPARES = f"{BOOKKEEPING}/spare"
RECORDS = ("run.json", "config.yaml", "metrics.jsonl", "summary.json")
"""The files that a run cannot continue without."""
FILES = (*RECORDS, "report.html", "mistakes.json", "system.jsonl")
FOLDERS = ("tensorboard", "base", "model")


@dataclass(frozen=True)
class Index:
    generation: int = 0
    run_id: str | None = None
    covers: int | None = None
    """The step that `metrics.jsonl` is known to reach. A later checkpoint is of no use."""
    steps: list[int] = field(default_factory=list)
    """The checkpoints that were copied to the end. Losing these is damage, not a kill."""
    files: dict[str, Checksum] = field(default_factory=dict)

    def write(self, place: Place) -> None:
        content = {"format_version": FORMAT_VERSION, **vars(self)}
        place.write_bytes(_slot(self.generation), seal(content))

    def under(self, top: str) -> dict[str, Checksum]:
        return {name: c for name, c in self.files.items() if name.partition("/")[0] == top}


@dataclass
class Contents:
    indexes: list[Index]
    """Newest first, and never empty."""
    checkpoints: dict[str, Checkpoint]
    """By folder, newest first: those with a sound manifest. Their data may still be missing."""

    @classmethod
    def read(cls, place: Place) -> "Contents":
        place.scan()
        checkpoints = {}
        for folder in checkpoint_folders(place):
            if f"{folder}/{MANIFEST}" in place.sizes:
                with suppress(DamagedError):
                    checkpoint = Checkpoint.from_bytes(place.read(f"{folder}/{MANIFEST}"))
                    if checkpoint.step == step_of(folder) and _stay_inside(checkpoint.files):
                        checkpoints[folder] = checkpoint
        indexes = _read_indexes(place)
        ours = any(name.startswith(f"{BOOKKEEPING}/") for name in place.sizes)
        if not indexes:
            indexes = [Index() if ours and not checkpoints else _index_as_found(place)]
        return cls(indexes, checkpoints)

    @property
    def index(self) -> Index:
        return self.indexes[0]

    @property
    def had_checkpoint(self) -> bool:
        return bool(self.checkpoints or self.index.steps)

    def belongs_to_another(self, run_ids: set[str | None]) -> bool:
        """A run that saved nothing has no claim to the place."""
        has_work = self.had_checkpoint or bool(self.index.under("model"))
        return has_work and self.index.run_id not in run_ids


def spare_name(checksum: Checksum) -> str:
    return f"{SPARES}/{checksum.crc32:08x}-{checksum.size}"


def checkpoint_folders(place: Place) -> list[str]:
    """Newest first. `N.spare` exists while a step that was saved again replaces its old self."""
    matches = (re.match(r"checkpoints/\d+(\.spare)?(?=/)", name) for name in place.sizes)
    folders = {match[0] for match in matches if match}
    return sorted(folders, key=lambda folder: (step_of(folder), folder), reverse=True)


def step_of(folder: str) -> int:
    return int(PurePosixPath(folder).stem)


def holds_checkpoint(place: Place, folder: str, checkpoint: Checkpoint) -> bool:
    return all(place.holds(f"{folder}/{name}", c) for name, c in checkpoint.files.items())


def parse_run_id(run_json: bytes) -> str | None:
    try:
        return json.loads(run_json)["id"]
    except (ValueError, KeyError, TypeError):
        return None


def _slot(generation: int) -> str:
    return f"{BOOKKEEPING}/index-{generation % 2}.json"


def _read_indexes(place: Place) -> list[Index]:
    indexes = []
    for name in place.sizes.keys() & {_slot(0), _slot(1)}:
        with suppress(DamagedError):
            content = unseal(place.read(name), name)
            check_version(content.pop("format_version"))
            files = {name: Checksum(*pair) for name, pair in content.pop("files").items()}
            if _stay_inside(files):
                indexes.append(Index(files=files, **content))
    return sorted(indexes, key=lambda index: index.generation, reverse=True)


def _index_as_found(place: Place) -> Index:
    """For a run folder that was copied here by other means."""
    names = [name for name in place.sizes if name.partition("/")[0] in (*FILES, *FOLDERS)]
    steps = sorted({step_of(folder) for folder in checkpoint_folders(place)})
    return Index(
        run_id=parse_run_id(place.read("run.json")) if "run.json" in names else None,
        covers=max(steps, default=None),
        steps=steps,
        files={name: checksum_of(place.chunks(name)) for name in names},
    )


def _stay_inside(files: dict[str, Checksum]) -> bool:
    """A mirror may be someone else's, and must not choose where a download lands."""
    return not any(name.startswith("/") or ".." in name.split("/") for name in files)
