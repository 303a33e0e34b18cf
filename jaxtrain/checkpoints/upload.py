"""One pass that brings a mirror up to date. It may stop anywhere and leave the mirror usable."""

from dataclasses import replace

from jaxtrain.checkpoints.checksums import checksum_of
from jaxtrain.checkpoints.contents import (
    FILES,
    FOLDERS,
    RECORDS,
    SPARES,
    Contents,
    checkpoint_folders,
    holds_checkpoint,
    spare_name,
)
from jaxtrain.checkpoints.manifest import MANIFEST, Checkpoint, steps_to_keep
from jaxtrain.checkpoints.place import Place
from jaxtrain.checkpoints.snapshot import GROUNDWORK, OUTCOME, OpenFile, Snapshot
from jaxtrain.errors import JaxtrainError

FEWEST_KEPT = 2
"""Drive uploads later, so the newest checkpoint may never arrive though it was written."""


class Upload:
    def __init__(self, snapshot: Snapshot, place: Place, contents: Contents) -> None:
        self._snapshot, self._place, self._contents = snapshot, place, contents

    def size(self) -> int:
        """Roughly the bytes that `run` will write."""
        indexed = self._contents.index.files
        files = self._snapshot.groundwork | self._snapshot.outcome
        changed = {n: f.checksum for n, f in files.items() if indexed.get(n) != f.checksum}
        total = sum(c.size * (2 if name in indexed else 1) for name, c in changed.items())
        for checkpoint, _ in self._snapshot.checkpoints:
            if checkpoint not in self._contents.checkpoints.values():
                total += sum(checksum.size for checksum in checkpoint.files.values())
        return total

    def run(self) -> None:
        newest = self._snapshot.newest
        self._refuse_to_go_back(newest)
        self._publish(GROUNDWORK, self._snapshot.groundwork, self._contents.index.steps)
        for checkpoint, files in self._snapshot.checkpoints:
            self._copy_checkpoint(checkpoint, files)
        steps = self._prune(newest) if newest else []
        self._publish(OUTCOME, self._snapshot.outcome, steps)
        self._remove_leftovers()

    def _refuse_to_go_back(self, newest: Checkpoint | None) -> None:
        """Another machine may have taken the run further while we could not see the mirror."""
        if newest is None and self._contents.had_checkpoint:
            raise JaxtrainError("it has checkpoints, and the local folder has no whole one")
        for folder, checkpoint in self._contents.checkpoints.items():
            usable = checkpoint.step <= (self._contents.index.covers or 0)
            ahead = newest and usable and checkpoint.step > newest.step
            if ahead and holds_checkpoint(self._place, folder, checkpoint):
                raise JaxtrainError(f"it is at step {checkpoint.step}, ahead of the local folder")

    def _publish(self, tops: tuple[str, ...], files: dict[str, OpenFile], steps: list[int]) -> None:
        """Makes `files` the content of the files and folders `tops`: spare, index, overwrite."""
        old, newest = self._contents.index, self._snapshot.newest
        others = {n: c for n, c in old.files.items() if n.partition("/")[0] not in tops}
        stale = {n: f for n, f in files.items() if not self._place.holds(n, f.checksum)}
        for name, file in stale.items():
            replaces = name in RECORDS or old.files.get(name, file.checksum) != file.checksum
            self._put(spare_name(file.checksum) if replaces else name, file)
        new = replace(
            old,
            run_id=self._snapshot.run_id,
            covers=newest.step if newest else None,
            steps=steps,
            files=others | {name: file.checksum for name, file in files.items()},
        )
        if new != old or not old.generation:
            new = replace(new, generation=old.generation + 1)
            new.write(self._place)
            self._contents.indexes = [new, old]
        for name, file in stale.items():
            self._put(name, file)

    def _put(self, name: str, file: OpenFile) -> None:
        if not self._place.holds(name, file.checksum):
            self._place.write(name, file.chunks(), file.checksum)

    def _copy_checkpoint(self, checkpoint: Checkpoint, files: dict[str, OpenFile]) -> None:
        folder = f"checkpoints/{checkpoint.step}"
        targets = [folder]
        if self._contents.checkpoints.get(folder, checkpoint) != checkpoint:
            targets.insert(0, f"{folder}.spare")
        manifest = checkpoint.to_bytes()
        for target in targets:
            if self._contents.checkpoints.get(target, checkpoint) != checkpoint:
                self._place.remove_folder(target, first=MANIFEST)
            for name, file in files.items():
                self._put(f"{target}/{name}", file)
            if not self._place.holds(f"{target}/{MANIFEST}", checksum_of([manifest])):
                self._place.write_bytes(f"{target}/{MANIFEST}", manifest)
        self._contents.checkpoints[folder] = checkpoint

    def _prune(self, newest: Checkpoint) -> list[int]:
        """Returns the steps that remain."""
        complete = {
            checkpoint.step: checkpoint
            for folder, checkpoint in self._contents.checkpoints.items()
            if folder == f"checkpoints/{checkpoint.step}"
            and checkpoint.step <= newest.step
            and all(
                self._place.sizes.get(f"{folder}/{name}") == checksum.size
                for name, checksum in checkpoint.files.items()
            )
        }
        kept = steps_to_keep(complete.values(), max(newest.keep, FEWEST_KEPT)) & complete.keys()
        for folder in set(checkpoint_folders(self._place)) - {f"checkpoints/{s}" for s in kept}:
            self._place.remove_folder(folder, first=MANIFEST)
        return sorted(kept)

    def _remove_leftovers(self) -> None:
        """Removes files that the run once had. Small spares stay, in case an index is lost."""
        indexes = self._contents.indexes
        spares = {spare_name(i.files[name]) for i in indexes for name in RECORDS if name in i.files}
        for name in list(self._place.sizes):
            ours = name.startswith(f"{SPARES}/") or name.partition("/")[0] in (*FILES, *FOLDERS)
            if ours and name not in spares and name not in indexes[0].files:
                self._place.remove(name)
        self._place.remove_empty_folders()
