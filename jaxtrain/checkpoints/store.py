"""Checkpoints on the local disk. This is the only module that knows Orbax.

Orbax writes the arrays under a hidden name. A manifest of checksums is added, and one rename
commits the step. So a folder named after a step was once whole, and anything else is rubbish.
"""

import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxtrain.checkpoints import atomic
from jaxtrain.checkpoints.checksums import DamagedError, checksum_of_path
from jaxtrain.checkpoints.manifest import (
    MANIFEST,
    Checkpoint,
    read_manifest,
    saved_steps,
    steps_to_keep,
    verify,
)
from jaxtrain.errors import JaxtrainError

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 3600

# Orbax narrates every save, and logs a traceback for failures that it also raises.
logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)


class CheckpointStore:
    """A folder per step. With several hosts, all make the same calls on one shared folder."""

    def __init__(
        self, folder: Path, keep: int, on_saved: Callable[[], None] = lambda: None
    ) -> None:
        self.folder = folder.absolute()
        self.last_save_seconds = 0.0
        """From the start of the last finished save to its commit."""
        self._keep = keep
        self._on_saved = on_saved
        self._is_main = jax.process_index() == 0
        self._resources = ExitStack()
        self._orbax_folder = _without_wildcards(self.folder, self._resources)
        self._checkpointer = self._resources.enter_context(_checkpointer())
        self._committer = self._resources.enter_context(ThreadPoolExecutor(1, "checkpoint"))
        self._pending: Future[None] | None = None
        self._saves = 0
        self._whole: dict[int, Checkpoint] = {}
        self._damaged: set[int] = set()
        if self._is_main:
            atomic.clean_up(self.folder)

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
        wanted = _by_name(like)
        stored = {name: leaf for name, leaf in wanted.items() if leaf.size}
        try:
            arrays = self._read(step, stored) if stored else {}
        except (ValueError, KeyError) as error:
            raise JaxtrainError(
                f"The checkpoint {self.folder / str(step)} does not fit this model: {_brief(error)}"
            ) from error
        leaves = [arrays[name] if leaf.size else _empty(leaf) for name, leaf in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def save(
        self, step: int, arrays: dict[str, Any], progress: dict[str, Any], protect: int | None
    ) -> None:
        """Returns once the arrays may be donated. The disk is written in the background."""
        self.wait()
        started = time.monotonic()
        progress = json.loads(json.dumps(progress))  # The caller goes on changing its own.
        self._saves += 1
        unfinished = atomic.unfinished_name(self.folder / str(step), tag=str(self._saves))
        stored = {name: leaf for name, leaf in _by_name(arrays).items() if leaf.size}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            request = ocp.args.PyTreeSave(stored)
            self._checkpointer.save(self._orbax_folder / unfinished.name, args=request)
        except OSError as error:
            raise self._failure(step, error) from error
        self._pending = self._committer.submit(
            self._finish, unfinished, step, progress, protect, started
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

    def _read(self, step: int, like: dict[str, Any]) -> dict[str, jax.Array]:
        placement = ocp.checkpoint_utils.construct_restore_args(like)
        request = ocp.args.PyTreeRestore(like, restore_args=placement, partial_restore=True)
        arrays = self._checkpointer.restore(self._orbax_folder / str(step), args=request)
        for name in like:
            if not isinstance(arrays.get(name), jax.Array):
                raise ValueError(f"it has no array {name}")
        return arrays

    def _finish(
        self, unfinished: Path, step: int, progress: dict, best_step: int | None, started: float
    ) -> None:
        try:
            self._checkpointer.wait_until_finished()
            self._whole.pop(step, None)
            self._damaged.discard(step)
            if self._is_main:
                self._commit(unfinished, step, progress, best_step)
                self._prune(step)
            if jax.process_count() > 1:  # No host may look for the step before it has its name.
                barrier = ocp.multihost.get_barrier_sync_fn()
                barrier(key=f"{unfinished.name}-committed", timeout_ms=_TIMEOUT_SECONDS * 1000)
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            raise self._failure(step, error) from error
        self.last_save_seconds = time.monotonic() - started
        self._on_saved()

    def _commit(self, unfinished: Path, step: int, progress: dict, best_step: int | None) -> None:
        files = {
            path.relative_to(unfinished).as_posix(): checksum
            for path in sorted(unfinished.rglob("*"))
            if (checksum := checksum_of_path(path))
        }
        if "manifest.ocdbt" not in files:
            raise DamagedError("Orbax wrote no list of arrays")
        checkpoint = Checkpoint(step, progress, best_step, self._keep, files)
        (unfinished / MANIFEST).write_bytes(checkpoint.to_bytes())
        atomic.commit_folder(unfinished, self.folder / str(step))

    def _prune(self, newest: int) -> None:
        steps = saved_steps(self.folder)
        usable = []
        for step in set(steps) - self._damaged:
            with suppress(DamagedError):
                usable.append(read_manifest(self.folder / str(step)))
        for step in set(steps) - steps_to_keep(usable, self._keep) - {newest}:
            atomic.remove_folder(self.folder / str(step))
            self._whole.pop(step, None)

    def _failure(self, step: int, error: Exception) -> JaxtrainError:
        if self._is_main:
            atomic.clean_up(self.folder)
        return JaxtrainError(
            f"Could not save step {step} in {self.folder}: {_brief(error)}\n"
            "Earlier checkpoints are untouched. If the disk is full, free some room or lower "
            "checkpoint.keep, then run the same command to continue."
        )


def _checkpointer() -> ocp.AsyncCheckpointer:
    # One replica writes each array whole: sharing that out would compile a slice per array.
    # Shardings are not stored, because the machine that restores chooses its own.
    arrays = ocp.type_handlers.ArrayHandler(
        use_replica_parallel=False, enable_write_sharding_file=False
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=True,  # A few large files, not a folder per array.
        use_compression=False,  # Weights hardly compress.
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, arrays)),
    )
    options = ocp.options.AsyncOptions(_TIMEOUT_SECONDS, create_directories_asynchronously=False)
    # The non-blocking metadata store would raise its first failure at every later save.
    metadata = ocp.metadata.metadata_store(enable_write=True, blocking_write=True)
    return ocp.AsyncCheckpointer(handler, async_options=options, checkpoint_metadata_store=metadata)


def _without_wildcards(folder: Path, stack: ExitStack) -> Path:
    """The folder, or a link to it that lasts until `stack` closes.

    Orbax reads its own path as a glob pattern. Under `run [1]` it would fail to find what it had
    just written, and commit a checkpoint with no arrays.
    """
    if not set(str(folder)) & set("*?[\\"):
        return folder
    link = Path(stack.enter_context(TemporaryDirectory(prefix="jaxtrain-"))) / "checkpoints"
    link.symlink_to(folder)
    return link


def _by_name(tree: Any) -> dict[str, Any]:
    """The leaves, under names with no "/", which TensorStore would read as a folder."""

    def name(path: tuple[Any, ...]) -> str:
        parts = (jax.tree_util.keystr((key,), simple=True) for key in path)
        return ":".join(quote(part, safe="/").replace("/", "+") for part in parts)

    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _empty(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Orbax refuses arrays with no elements, so they are made afresh."""
    return jax.device_put(np.empty(like.shape, like.dtype), like.sharding)


def _brief(error: Exception) -> str:
    """TensorStore appends its whole specification, in brackets, to an error."""
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0][:500]
