"""A view of the run folder that training cannot change under a slow copy.

An open file stays readable after it is deleted or replaced. So everything is opened at
once, and neither pruning nor a new `model/` disturbs it.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jaxtrain.atomic import REPLACING
from jaxtrain.checkpoints.checksums import Checksum, DamagedError, checksum_of_file, read_chunks
from jaxtrain.checkpoints.history import History
from jaxtrain.checkpoints.manifest import Checkpoint, read_manifest, saved_steps
from jaxtrain.checkpoints.ownership import (
    FILES,
    FOLDERS,
    OUTCOME,
    RECORD,
    SEAL,
    is_hidden,
    is_whole_record,
    parse_seal,
    parsed,
)

_GROUNDWORK = [name for name in (*FILES, *FOLDERS) if name not in OUTCOME]


class OpenFile(NamedTuple):
    file: BinaryIO
    checksum: Checksum

    def chunks(self) -> Iterator[bytes]:
        return read_chunks(self.file, self.checksum.size)

    def read(self) -> bytes:
        return b"".join(self.chunks())


class OpenFiles:
    """Its files stay open until `stack` closes."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        # In this order, the outcome is never ahead of the checkpoints, nor the rest behind them.
        self.outcome = self._open_all(OUTCOME)
        self.checkpoints = self._best_and_newest()
        self.groundwork = self._open_all(_GROUNDWORK)

    @property
    def newest(self) -> Checkpoint | None:
        return self.checkpoints[-1][0] if self.checkpoints else None

    @property
    def run_id(self) -> str | None:
        return self._json(RECORD).get("id")

    @property
    def history(self) -> History:
        steps = (checkpoint.step for checkpoint, _ in self.checkpoints)
        return History.of(self._json(RECORD), self._json("summary.json"), steps)

    def _json(self, name: str) -> dict[str, Any]:
        file = (self.groundwork | self.outcome).get(name)
        return parsed(file.read()) if file else {}

    def _best_and_newest(self) -> list[tuple[Checkpoint, dict[str, OpenFile]]]:
        while True:
            steps = saved_steps(self._folder / "checkpoints")
            found = next(filter(None, map(self._open_checkpoint, steps)), None)
            if found and found[0].best_step in (None, found[0].step):
                return [found]
            if found and (best := self._open_checkpoint(found[0].best_step)):
                return [best, found]
            if steps == saved_steps(self._folder / "checkpoints"):  # Damage, and not pruning.
                return [found] if found else []

    def _open_checkpoint(self, step: int | None) -> tuple[Checkpoint, dict[str, OpenFile]] | None:
        folder = self._folder / "checkpoints" / str(step)
        with suppress(DamagedError, FileNotFoundError):
            checkpoint = read_manifest(folder)
            files = _with_checksums(self._open({name: folder / name for name in checkpoint.files}))
            if all(files[name].checksum == c for name, c in checkpoint.files.items()):
                return checkpoint, files
        return None

    def _open_all(self, names: Iterable[str]) -> dict[str, OpenFile]:
        """An entry that is damaged is left out, so that it cannot replace a whole copy."""
        entries = ((name, self._open_entry(name)) for name in names)
        return {n: f for top, files in entries if _is_whole(top, files) for n, f in files.items()}

    def _open_entry(self, name: str) -> dict[str, OpenFile]:
        """Opens a file, or all of a folder. Starts again if a file is deleted meanwhile."""
        top = self._folder / name
        while True:
            with REPLACING:
                paths = {p.relative_to(self._folder).as_posix(): p for p in [top, *top.rglob("*")]}
                wanted = {n: p for n, p in paths.items() if not is_hidden(n) and p.is_file()}
                try:
                    files = self._open(wanted)
                except FileNotFoundError:
                    continue
            return _with_checksums(files)

    def _open(self, paths: dict[str, Path]) -> dict[str, BinaryIO]:
        return {name: self._stack.enter_context(path.open("rb")) for name, path in paths.items()}


def _is_whole(top: str, files: dict[str, OpenFile]) -> bool:
    if RECORD in files:
        return is_whole_record(files[RECORD].read())
    try:
        listed = parse_seal(files[f"{top}/{SEAL}"].read()) if f"{top}/{SEAL}" in files else {}
    except DamagedError:
        return False
    found = {name: file.checksum for name, file in files.items()}
    return all(found.get(f"{top}/{name}") == checksum for name, checksum in listed.items())


def _with_checksums(files: dict[str, BinaryIO]) -> dict[str, OpenFile]:
    return {name: OpenFile(file, checksum_of_file(file)) for name, file in files.items()}
