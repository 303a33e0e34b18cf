"""One pass that brings a mirror up to date. It may stop anywhere and leave the mirror usable."""

import itertools
import logging
from collections.abc import Callable, Collection
from dataclasses import replace

from jaxtrain.checkpoints.checksums import checksum_of, read_chunks
from jaxtrain.checkpoints.contents import SPARES, Contents, Index, spare_name
from jaxtrain.checkpoints.manifest import CHECKPOINT_FILE, MANIFEST, Checkpoint, steps_to_keep
from jaxtrain.checkpoints.open_files import OpenFile, OpenFiles
from jaxtrain.checkpoints.ownership import RECORDS, REPLACED, SEALED, is_hidden
from jaxtrain.errors import JaxtrainError

logger = logging.getLogger(__name__)

FEWEST_KEPT = 2
"""Drive uploads later, so the newest checkpoint may never arrive though it was written."""


class Upload:
    def __init__(
        self, local: OpenFiles, contents: Contents, pending: Collection[int] | None
    ) -> None:
        """For a place that uploads later, `pending` lists the steps that may not have arrived."""
        self._local, self._remote, self._contents = local, contents.remote, contents
        self._once_ours = {
            name
            for index in contents.indexes
            for name in index.files
            # In a run that was copied here by hand, nothing says who added a file to model/.
            if not is_hidden(name) and (index.generation or name.partition("/")[0] not in SEALED)
        }
        self._pending = pending
        self._checkpoints = [pair for pair in local.checkpoints if not self._must_stay(pair[0])]
        self.new_checkpoints = [c for c, _ in self._checkpoints if not self._is_there(c)]

    def size(self) -> int:
        """Roughly the bytes that `run` will write."""
        indexed = self._contents.index.files
        files = self._local.groundwork | self._local.outcome
        changed = {n: f.checksum for n, f in files.items() if indexed.get(n) != f.checksum}
        total = sum(c.size * (2 if name in indexed else 1) for name, c in changed.items())
        return total + sum(c.size for each in self.new_checkpoints for c in each.files.values())

    def run(self, on_index: Callable[[Index], None]) -> None:
        """`on_index` is told of each index as soon as it is written."""
        newest = self._local.newest
        self._refuse_to_go_back(newest)
        self._publish(self._local.groundwork, self._contents.index.steps, on_index)
        for checkpoint, files in self._checkpoints:
            self._copy_checkpoint(checkpoint, files)
        steps = self._prune(newest) if newest else []
        self._publish(self._local.outcome, steps, on_index)
        self._remove_leftovers()

    def _is_there(self, checkpoint: Checkpoint) -> bool:
        folder = f"checkpoints/{checkpoint.step}"
        return self._contents.checkpoints.get(folder) == checkpoint and all(
            self._remote.sizes.get(f"{folder}/{name}") == checksum.size
            for name, checksum in checkpoint.files.items()
        )

    def _must_stay(self, checkpoint: Checkpoint) -> bool:
        """Keeps the intact old copy of a re-saved step, as its removal could upload first."""
        folder = f"checkpoints/{checkpoint.step}"
        old = self._contents.checkpoints.get(folder, checkpoint)
        is_at_risk = self._pending is not None and old != checkpoint
        return is_at_risk and self._contents.holds_checkpoint(folder)

    def _refuse_to_go_back(self, newest: Checkpoint | None) -> None:
        """Another machine may have taken the run further while we could not see the mirror."""
        if newest is None and self._contents.had_checkpoint:
            raise JaxtrainError("it has checkpoints, and the local folder has no whole one")
        ended = self._contents.step_without_checkpoints()
        if newest and ended > newest.step:
            raise JaxtrainError(f"it is at step {ended}, ahead of the local folder")
        for folder, checkpoint in self._contents.checkpoints.items():
            usable = checkpoint.step <= (self._contents.index.covers or 0)
            ahead = newest and usable and checkpoint.step > newest.step
            if ahead and self._contents.holds_checkpoint(folder):
                raise JaxtrainError(f"it is at step {checkpoint.step}, ahead of the local folder")

    def _publish(
        self, files: dict[str, OpenFile], steps: list[int], on_index: Callable[[Index], None]
    ) -> None:
        """Spare, index, overwrite. A file or folder that the run has lost stays as it is."""
        tops = {name.partition("/")[0] for name in files}
        old, newest = self._contents.index, self._local.newest
        others = {n: c for n, c in old.files.items() if n.partition("/")[0] not in tops}
        stale = {n: f for n, f in files.items() if not self._remote.holds(n, f.checksum)}
        for name, file in stale.items():
            self._keep_if_not_ours(name, file)
            replaces = name in RECORDS or old.files.get(name, file.checksum) != file.checksum
            self._put(spare_name(file.checksum) if replaces else name, file)
        new = replace(
            old,
            run_id=self._local.run_id or old.run_id,
            covers=newest.step if newest else None,
            steps=steps,
            files=others | {name: file.checksum for name, file in files.items()},
        )
        if new != old or not old.generation:
            new = replace(new, generation=old.generation + 1)
            new.write(self._remote)
            on_index(new)
            self._contents.indexes = [new, old]
        for name, file in stale.items():
            self._put(name, file)

    def _keep_if_not_ours(self, name: str, new: OpenFile) -> None:
        """A file that is neither an earlier copy nor a torn one may be the user's edit."""
        place, indexes = self._remote, [i for i in self._contents.indexes if i.generation]
        known = [index.files[name] for index in indexes if name in index.files]
        if not place.sizes.get(name) or any(place.holds(name, checksum) for checksum in known):
            return
        if known and name not in RECORDS and spare_name(known[0]) in place.sizes:
            return  # It was being replaced.
        found = checksum_of(place.chunks(name))
        if found == checksum_of(read_chunks(new.file, found.size)):
            return
        names = (f"{REPLACED}/{number}/{name}" for number in itertools.count(1))
        aside = next(n for n in names if n not in place.sizes or place.holds(n, found))
        place.write(aside, place.chunks(name), found)
        logger.warning("%s/%s was not as jaxtrain wrote it, and is kept as %s.", place, name, aside)

    def _put(self, name: str, file: OpenFile) -> None:
        if not self._remote.holds(name, file.checksum):
            self._remote.write(name, file.chunks(), file.checksum)

    def _copy_checkpoint(self, checkpoint: Checkpoint, files: dict[str, OpenFile]) -> None:
        folder = f"checkpoints/{checkpoint.step}"
        targets = [folder]
        if self._contents.checkpoints.get(folder, checkpoint) != checkpoint:
            targets.insert(0, f"{folder}.spare")
        manifest = checkpoint.to_bytes()
        for target in targets:
            if self._contents.checkpoints.get(target, checkpoint) != checkpoint:
                self._remove_checkpoint(target)
            for name, file in files.items():
                self._put(f"{target}/{name}", file)
            if not self._remote.holds(f"{target}/{MANIFEST}", checksum_of([manifest])):
                self._remote.write_bytes(f"{target}/{MANIFEST}", manifest)
        self._contents.checkpoints[folder] = checkpoint

    def _prune(self, newest: Checkpoint) -> list[int]:
        """Returns the steps that remain."""
        complete = {
            checkpoint.step: checkpoint
            for checkpoint in self._contents.checkpoints.values()
            if checkpoint.step <= newest.step and self._is_there(checkpoint)
        }
        keep = max(newest.keep, FEWEST_KEPT)
        if self._pending is not None:  # All stay, back to the newest that has had time to arrive.
            arrived = complete.keys() - self._pending - {c.step for c in self.new_checkpoints}
            keep = max(keep, sum(step >= max(arrived, default=0) for step in complete))
        kept = steps_to_keep(complete.values(), keep) & complete.keys()
        for folder in {*self._contents.checkpoint_folders()} - {f"checkpoints/{s}" for s in kept}:
            self._remove_checkpoint(folder)
        return sorted(kept)

    def _remove_checkpoint(self, folder: str) -> None:
        """The manifest goes first, since it marks the rest as complete."""
        listed = checkpoint.files if (checkpoint := self._contents.checkpoints.get(folder)) else {}
        inside = [
            name.removeprefix(f"{folder}/")
            for name in self._remote.sizes
            if name.startswith(f"{folder}/")
        ]
        for name in sorted(inside, key=lambda name: name != MANIFEST):
            if name in listed or CHECKPOINT_FILE.fullmatch(name):
                self._remote.remove(f"{folder}/{name}")
        self._remote.remove_empty_folders()

    def _remove_leftovers(self) -> None:
        """Removes files that the run once had. Small spares stay, in case an index is lost."""
        indexes = self._contents.indexes
        spares = {spare_name(i.files[name]) for i in indexes for name in RECORDS if name in i.files}
        for name in list(self._remote.sizes):
            ours = name.startswith(f"{SPARES}/") or name in self._once_ours
            if ours and name not in spares and name not in indexes[0].files:
                self._remote.remove(name)
        self._remote.remove_empty_folders()
