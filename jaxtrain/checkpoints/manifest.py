"""What makes a folder a checkpoint, and which checkpoints to keep."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jaxtrain.checkpoints.checksums import Checksum, DamagedError, checksum_of_path, seal, unseal
from jaxtrain.versions import FORMAT_VERSION, check_version

MANIFEST = "manifest.json"
CHECKPOINT_FILE = re.compile(
    r"(manifest|run|preprocessing)\.json|metrics\.jsonl|_[A-Za-z_]+|commit_success\.txt"
    r"|first_pass\.npz"
    r"|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]+)|array_metadatas/process_\d+"
)
"""What we and Orbax write. It tells our files where no manifest can be read."""


class Listing:
    """A dataclass with the checksums of its `files`: a manifest, or a mirror's index."""

    def to_bytes(self) -> bytes:
        return seal({"format_version": FORMAT_VERSION, **vars(self)})

    @classmethod
    def from_bytes(cls, data: bytes, file: str | Path) -> Self:
        content = unseal(data, Path(file).name)
        check_version(content.pop("format_version"), file)
        files = {name: Checksum(*pair) for name, pair in content.pop("files").items()}
        # A mirror may be someone else's, and must not choose where a download lands.
        if any(name.startswith("/") or ".." in name.split("/") for name in files):
            raise DamagedError(f"{Path(file).name} lists a file outside its folder")
        return cls(**content | {"files": files})


@dataclass(frozen=True)
class Checkpoint(Listing):
    """The contents of a checkpoint's manifest."""

    step: int
    progress: dict[str, Any]
    """All that the run needs besides arrays."""
    best_step: int | None
    keep: int
    files: dict[str, Checksum]


def saved_steps(checkpoints: Path) -> list[int]:
    """The steps that have a folder, whole or not, newest first."""
    folders = [path for path in checkpoints.glob("*") if path.is_dir()]
    names = [folder.name for folder in folders if not _is_someone_elses(folder)]
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def _is_someone_elses(folder: Path) -> bool:
    with suppress(FileNotFoundError):  # It may be pruned meanwhile.
        names = {path.name for path in folder.iterdir()}
        return bool(names) and not any(map(CHECKPOINT_FILE.fullmatch, names))
    return False


def read_manifest(folder: Path) -> Checkpoint:
    try:
        return Checkpoint.from_bytes((folder / MANIFEST).read_bytes(), folder / MANIFEST)
    except FileNotFoundError:
        raise DamagedError(f"{MANIFEST} is missing") from None


def verify(folder: Path) -> Checkpoint:
    """Checks every file of a local checkpoint against the manifest."""
    checkpoint = read_manifest(folder)
    if str(checkpoint.step) != folder.name:
        raise DamagedError(f"it holds step {checkpoint.step}")
    for name, expected in checkpoint.files.items():
        found = checksum_of_path(folder / name)
        if found != expected:
            raise DamagedError(f"{name} {'fails its checksum' if found else 'is missing'}")
    return checkpoint


def if_whole(folder: Path) -> Checkpoint | None:
    try:
        return verify(folder)
    except DamagedError:
        return None


def newest_whole(checkpoints: Path) -> Checkpoint | None:
    found = (if_whole(checkpoints / str(step)) for step in saved_steps(checkpoints))
    return next(filter(None, found), None)


def steps_to_keep(checkpoints: Collection[Checkpoint], keep: int) -> set[int]:
    """The newest `keep`, and the best step of each, since a run may fall back on any of them."""
    recent = sorted(checkpoints, key=lambda checkpoint: checkpoint.step)[-keep:]
    return {c.step for c in recent} | {c.best_step for c in recent if c.best_step is not None}
