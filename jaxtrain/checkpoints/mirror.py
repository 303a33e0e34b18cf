"""Keeps a mirror up to date from a background thread."""

import logging
import os
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from jaxtrain.checkpoints.claim import Claim, TakenError
from jaxtrain.checkpoints.contents import Contents, holds_run
from jaxtrain.checkpoints.drive import Backlog
from jaxtrain.checkpoints.folder import FolderLostError, LockedFolder, not_a_run, try_lock
from jaxtrain.checkpoints.manifest import saved_steps
from jaxtrain.checkpoints.open_files import OpenFiles
from jaxtrain.checkpoints.ownership import BOOKKEEPING, CLUTTER, INDEX, RECORD, RECORDS
from jaxtrain.checkpoints.receipts import Receipts
from jaxtrain.checkpoints.remote import RemoteFolder
from jaxtrain.checkpoints.upload import Upload
from jaxtrain.config.cache import MARKER
from jaxtrain.errors import JaxtrainError, UserError

logger = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 60.0
_FINAL_PAUSES_SECONDS = (0.0, 0.25, 1.0)
_POLL_SECONDS, _LONG_WAIT_SECONDS, _REMINDER_SECONDS = 1.0, 300.0, 600.0
_SLOW_SECONDS, _WORTH_ANNOUNCING_SECONDS = 2.0, 5.0


def check_is_run(remote: RemoteFolder, key: str, or_group: bool = False) -> None:
    names = remote.top_names() - CLUTTER
    if names and not (or_group and INDEX in names) and not holds_run(remote):
        raise not_a_run(key, remote, names)
    if remote.path and MARKER in names:  # A working folder, which may be some command's output.
        if (lock := try_lock(remote.path)) is None:
            raise UserError(f"{key}: another process is training in {remote}. Name another folder.")
        os.close(lock)


class Mirror:
    def __init__(
        self, folder: LockedFolder, remote: RemoteFolder, key: str, receipts: Receipts
    ) -> None:
        self.remote, self.claim, self._receipts = remote, Claim(remote), receipts
        self.key = key
        """The config key that named this place."""
        self._locked, self._folder = folder, folder.path
        self._checkpoints = Path(remote.location, "checkpoints")
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="mirror", daemon=True)
        self._warned_of_lag = False
        self._warned_of_failure_at: float | None = None
        self._pass_ends_at_byte = self._model_bytes = 0
        self._fixed_seconds = 1.0
        self.backlog = Backlog.of(remote.path)
        """Only Drive has one."""

    def look(self) -> Contents:
        check_is_run(self.remote, self.key)
        self.claim.look()
        return Contents(self.remote)

    def steps(self) -> set[str]:
        """The names of its checkpoints, which is quicker to learn than `look`."""
        try:
            return set(self.remote.names_in("checkpoints"))
        except FileNotFoundError:
            return set()

    def accept(self, contents: Contents, step: int) -> bool:
        """Notes what it holds. False for a backup, which the local run at `step` would replace."""
        if self._receipts.is_replaced(contents) and contents.history().step < step:
            return False
        self._receipts.note(self.remote, contents.index)
        return True

    def start(self) -> None:
        self._thread.start()
        self.sync()  # The last process may have been killed before it caught up.

    def sync(self) -> None:
        """Asks for a pass. Requests made during one are all served by the next."""
        self._wanted.set()

    def seconds_to_finish(self, pending_bytes: int) -> float:
        """Until the pass in progress has arrived, and one more that carries `pending_bytes`."""
        copying = self._seconds_to_copy(pending_bytes)
        return copying + (self.backlog.seconds_for(pending_bytes) if self.backlog else 0)

    def _seconds_to_copy(self, pending_bytes: int) -> float:
        unwritten = max(0, self._pass_ends_at_byte - self.remote.bytes_written)
        total = unwritten + pending_bytes + self._model_bytes  # A new model/ is written twice.
        return total / self.remote.bytes_per_second + 2 * self._fixed_seconds

    def close(self) -> None:
        """Makes the last pass."""
        self._closing.set()
        self._wanted.set()
        if self._seconds_to_copy(0) > _WORTH_ANNOUNCING_SECONDS:
            logger.info("Finishing the copy to %s.", self.remote)
        try:
            self._thread.join()
        except KeyboardInterrupt:
            self.remote.abandoned = True  # In a notebook the thread would outlive the lock.
            raise
        self.remote.distrust(RECORDS)  # A command that lost the mirror may have ended a write.
        for pause in _FINAL_PAUSES_SECONDS:
            time.sleep(pause)
            if (failure := self._try_pass()) is None:
                return
            self._locked.check()
        fix = "name another mirror" if isinstance(failure, TakenError) else "mend the mirror"
        raise JaxtrainError(
            f"Could not copy the run to {self.remote}, so it is not protected: {failure}\nThe "
            f"local copy is in {self._folder}. Save it before this machine goes, or {fix} and run "
            "the same command again."
        ) from failure

    def _serve(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while self._wanted.wait():
            self._wait_for_drive()
            self._wanted.clear()
            if self._closing.is_set():
                return
            if self._try_pass() is None:
                pause = _FIRST_RETRY_SECONDS
            else:
                self._closing.wait(pause)
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
                self._wanted.set()

    def _wait_for_drive(self) -> None:
        """Waits for the last checkpoint to upload. If sent faster than that, none might arrive."""
        while (seconds := max(self._pending().values(), default=0)) and not self._closing.is_set():
            if seconds > _LONG_WAIT_SECONDS and not self._warned_of_lag:
                self._warned_of_lag = True
                logger.info(
                    "Drive gets its next checkpoint in %.0f min at the soonest, to let it upload "
                    "the last. If yours is quicker, raise checkpoint.drive_speed.",
                    seconds / 60,
                )
            self._closing.wait(min(seconds, _POLL_SECONDS))

    def _pending(self) -> dict[int, float]:
        """The seconds that each step may still need to arrive."""
        folders = self.backlog.pending(self._checkpoints) if self.backlog else {}
        return {int(name): seconds for name, seconds in folders.items()}

    def _try_pass(self) -> Exception | None:
        try:
            self._pass()
        except FolderLostError as failure:  # Training stops with it, at its next write.
            return failure
        except Exception as failure:  # Each fsspec package has errors of its own.
            last = self._warned_of_failure_at
            if last is None or time.monotonic() - last > _REMINDER_SECONDS:
                self._warned_of_failure_at = time.monotonic()
                logger.warning(
                    "Cannot copy to %s, so the run is not protected. Will keep trying: %s",
                    *(self.remote, failure),
                )
            return failure
        if self._warned_of_failure_at is not None:
            logger.info("%s has caught up.", self.remote)
        self._warned_of_failure_at = None
        return None

    def _pass(self) -> None:
        started, first_byte = time.monotonic(), self.remote.bytes_written
        with ExitStack() as exits:
            local = OpenFiles(self._folder, exits)
            self._locked.check()  # Afterwards, since the files that are open cannot change.
            if not (local.groundwork or local.checkpoints or local.outcome):
                return
            contents = self.look()
            if contents.belongs_to_another({local.run_id, *self._locked.run_ids}):
                raise JaxtrainError("it holds a different run")
            is_copy = contents.index.run_id == local.run_id
            if is_copy and local.history.has_forked_from(contents.history()):
                raise JaxtrainError("it holds a copy of this run that has trained differently")
            if not self.accept(contents, local.newest.step if local.newest else 0):
                contents = self._move_backup_aside()
            pending = self._pending() if self.backlog else None
            upload = Upload(local, contents, pending)
            self._pass_ends_at_byte = first_byte + upload.size()
            self._model_bytes = sum(file.checksum.size for file in local.outcome.values())
            if upload.size():
                self._queue(upload.size(), upload)  # First, in case the process is killed.
            upload.run(partial(self._receipts.note, self.remote))
        self.claim.confirm()
        self._pass_ends_at_byte = self.remote.bytes_written
        if written := self.remote.bytes_written - first_byte:
            self._queue(0, upload)
            seconds = time.monotonic() - started
            self._fixed_seconds = max(0.0, seconds - written / self.remote.bytes_per_second)
            if local.newest and seconds > _SLOW_SECONDS and not self._warned_of_lag:
                self._warn_if_behind(local.newest.step, seconds)

    def _move_backup_aside(self) -> Contents:
        self.claim.check()
        if self.remote.is_bucket:
            raise JaxtrainError("it has been put back to an earlier step")
        aside = self.remote.move_aside(last=(BOOKKEEPING, RECORD))
        logger.warning("%s had been put back to an earlier step, now in %s.", self.remote, aside)
        self._receipts.note(self.remote, (contents := self.look()).index)
        return contents

    def _queue(self, size: int, upload: Upload) -> None:
        if self.backlog:
            steps = (str(checkpoint.step) for checkpoint in upload.new_checkpoints)
            self.backlog.add(size, (self._checkpoints / step for step in steps))

    def _warn_if_behind(self, copied: int, seconds: float) -> None:
        if any(step > copied for step in saved_steps(self._folder / "checkpoints")):
            self._warned_of_lag = True
            logger.warning(
                "%s is slow: a copy took %.0f s. It will skip to the newest checkpoint.",
                self.remote,
                seconds,
            )
