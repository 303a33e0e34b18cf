"""Checkpoints on the local disk.

Orbax writes the arrays under a hidden name. A manifest of checksums is added, and one rename
commits the step. So a folder named after a step was once whole, and anything else is a leftover.
"""

import json
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jaxtrain import atomic
from jaxtrain.checkpoints.arrays import ArrayFiles
from jaxtrain.checkpoints.checksums import DamagedError, checksums_in
from jaxtrain.checkpoints.manifest import (
    MANIFEST,
    Checkpoint,
    read_manifest,
    saved_steps,
    steps_to_keep,
    verify,
)
from jaxtrain.checkpoints.ownership import COPIED, discard_checkpoint
from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware.distributed import from_main

logger = logging.getLogger(__name__)


class CheckpointStore:
    """A folder per step. With several hosts, all make the same calls on one shared folder."""

    def __init__(
        self,
        folder: Path,
        keep: int,
        on_saved: Callable[[], None] = lambda: None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Writes nothing. `check` raises if the folder is no longer this run's."""
        self.folder = folder.absolute()
        self.last_save_seconds = 0.0
        """From the start of the last finished save to its commit."""
        self._keep = keep
        self._on_saved, self._check = on_saved, check
        self._is_main = jax.process_index() == 0
        self._resources = ExitStack()
        self._arrays = ArrayFiles(self.folder, self._resources)
        self._committer = self._resources.enter_context(ThreadPoolExecutor(1, "checkpoint"))
        self._pending: Future[None] | None = None
        self._saves, self._tag = 0, from_main(secrets.token_hex(4))
        self._whole: dict[int, Checkpoint] = {}
        self._damaged: set[int] = set()

    def move_to(self, folder: Path) -> None:
        """For a folder that holds the same checkpoints."""
        self.folder = folder
        self._arrays.use(folder)

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if none was ever committed."""
        self.wait()
        steps = saved_steps(self.folder)
        for step in steps:
            if self.is_whole(step):
                return self._whole[step]
        if steps:
            raise JaxtrainError(
                f"Every checkpoint in {self.folder} is damaged, so the run cannot continue. "
                "Nothing was changed. Put back a good copy, or start again with --restart."
            )
        return None

    def holds(self, step: int) -> bool:
        """As `is_whole`, for a step that may just have been pruned, which is no damage."""
        return (self.folder / str(step)).is_dir() and self.is_whole(step)

    def is_whole(self, step: int) -> bool:
        """Verifies a step's checksums, once, and warns if they fail."""
        self.wait()
        if step not in self._whole and step not in self._damaged:
            try:
                self._whole[step] = verify(self.folder / str(step))
            except DamagedError as damage:
                logger.warning("The checkpoint of step %d is damaged: %s.", step, damage)
                self._damaged.add(step)
        return step in self._whole

    def restore(self, step: int, like: Any) -> Any:
        """Reads the arrays that `like` describes straight onto its shardings."""
        if not self.is_whole(step):
            raise JaxtrainError(f"The checkpoint {self.folder / str(step)} is missing or damaged.")
        try:
            return self._arrays.read(str(step), like)
        except (ValueError, KeyError) as error:
            raise JaxtrainError(
                f"The checkpoint {self.folder / str(step)} does not fit this model: {_brief(error)}"
            ) from error

    def save(
        self,
        step: int,
        arrays: dict[str, Any],
        progress: dict[str, Any],
        protect: int | None,
        files: Mapping[str, bytes] = {},
    ) -> None:
        """Returns once the arrays may be donated. A small state is written in the background.

        The checkpoint also holds `files`, and copies of the run's records.
        """
        self.wait()
        self._check()
        started = time.monotonic()
        progress = json.loads(json.dumps(progress))  # The caller keeps changing the original.
        self._saves += 1
        unfinished = atomic.unfinished_name(self.folder / str(step), f"{self._tag}{self._saves}")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._arrays.start_writing(unfinished.name, arrays)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as the second.
            raise self._failure(step, error) from error
        records = [self.folder.parent / name for name in COPIED if self._is_main]
        copies = {path.name: path.read_bytes() for path in records if path.is_file()} | dict(files)
        checkpoint = Checkpoint(step, progress, protect, self._keep, {})
        self._pending = self._committer.submit(
            self._finish, unfinished, checkpoint, copies, started
        )

    def wait(self) -> None:
        """Blocks until the last save is committed, and raises if it failed."""
        if (pending := self._pending) is not None:
            pending.exception()  # An interrupt here leaves the save to be waited for again.
            self._pending = None
            pending.result()

    def close(self) -> None:
        with self._resources:
            self.wait()

    def _finish(
        self, unfinished: Path, checkpoint: Checkpoint, copies: dict[str, bytes], started: float
    ) -> None:
        step = checkpoint.step
        try:
            self._arrays.wait()
            self._whole.pop(step, None)
            self._damaged.discard(step)
            if self._is_main:
                self._commit(unfinished, checkpoint, copies)
                self._prune(step)
            if jax.process_count() > 1:  # No host may look for the step before it has its name.
                self._arrays.barrier(f"{unfinished.name}-committed")
        except Exception as error:
            raise self._failure(step, error) from error
        self.last_save_seconds = time.monotonic() - started
        self._on_saved()

    def _commit(self, unfinished: Path, checkpoint: Checkpoint, copies: dict[str, bytes]) -> None:
        for name, content in copies.items():
            (unfinished / name).write_bytes(content)
        files = checksums_in(unfinished)
        if "manifest.ocdbt" not in files:
            raise DamagedError("Orbax wrote no list of arrays")
        (unfinished / MANIFEST).write_bytes(replace(checkpoint, files=files).to_bytes())
        self._check()
        atomic.commit_folder(unfinished, self.folder / str(checkpoint.step))

    def _prune(self, newest: int) -> None:
        steps = saved_steps(self.folder)
        usable = []
        for step in set(steps) - self._damaged:
            with suppress(DamagedError):
                usable.append(read_manifest(self.folder / str(step)))
        for step in set(steps) - steps_to_keep(usable, self._keep) - {newest}:
            self._check()
            discard_checkpoint(self.folder / str(step))
            self._whole.pop(step, None)

    def _failure(self, step: int, error: Exception) -> JaxtrainError:
        # Only our own, as another run may have taken the folder's place. Orbax makes any folder
        # that has gone, and that must not stand in the next run's way.
        for leftover in self.folder.glob(f".*-{self._tag}*") if self._is_main else ():
            shutil.rmtree(leftover, ignore_errors=True)
        with suppress(OSError):
            self.folder.rmdir()
        self._check()
        return JaxtrainError(
            f"Could not save step {step} in {self.folder}: {_brief(error)}\n"
            "Earlier checkpoints are untouched. If the disk is full, free some room or lower "
            "checkpoint.keep, then run the same command to continue."
        )


def _brief(error: Exception) -> str:
    """TensorStore appends its whole specification, in brackets, to an error."""
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0][:500]
