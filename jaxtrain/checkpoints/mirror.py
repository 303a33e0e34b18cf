"""Keeps a mirror up to date from a background thread."""

import logging
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from jaxtrain.checkpoints.contents import Contents, holds_run
from jaxtrain.checkpoints.drive import Backlog
from jaxtrain.checkpoints.folder import not_a_run
from jaxtrain.checkpoints.manifest import saved_steps
from jaxtrain.checkpoints.ownership import CLUTTER, read_run_id
from jaxtrain.checkpoints.remote import RemoteFolder
from jaxtrain.checkpoints.snapshot import Snapshot
from jaxtrain.checkpoints.upload import Upload
from jaxtrain.errors import JaxtrainError

logger = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 60.0
_FINAL_PAUSES_SECONDS = (0.0, 0.25, 1.0)
_POLL_SECONDS, _LONG_WAIT_SECONDS = 1.0, 300.0
_SLOW_SECONDS, _WORTH_ANNOUNCING_SECONDS = 2.0, 5.0


class Mirror:
    def __init__(self, folder: Path, remote: RemoteFolder, key: str) -> None:
        self.remote = remote
        self.key = key
        """The config key that named this place."""
        self._folder = folder
        self._checkpoints = Path(remote.location, "checkpoints")
        self._run_ids: set[str | None] = set()
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="mirror", daemon=True)
        self._failing = self._warned_of_lag = False
        self._pass_ends_at_byte = self._model_bytes = 0
        self._fixed_seconds = 1.0
        self.backlog = Backlog.of(remote.path)
        """Only Drive has one."""

    def check_is_run(self) -> None:
        names = self.remote.top_names() - CLUTTER
        if names and not holds_run(self.remote):
            raise not_a_run(self.key, self.remote, names)

    def start(self) -> None:
        self._run_ids = {read_run_id(self._folder)}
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
        for pause in _FINAL_PAUSES_SECONDS:
            time.sleep(pause)
            if (failure := self._try_pass()) is None:
                return
        raise JaxtrainError(
            f"Could not copy the run to {self.remote}: {failure}\nThe local copy is in "
            f"{self._folder}. Save it before this machine goes, or mend the mirror and run the "
            "same command again."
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
        except Exception as failure:  # Each fsspec package has errors of its own.
            if not self._failing:
                logger.warning("Cannot copy to %s, and will keep trying: %s", self.remote, failure)
            self._failing = True
            return failure
        if self._failing:
            logger.info("%s has caught up.", self.remote)
        self._failing = False
        return None

    def _pass(self) -> None:
        started, first_byte = time.monotonic(), self.remote.bytes_written
        with ExitStack() as open_files:
            snapshot = Snapshot(self._folder, open_files)
            if not (snapshot.groundwork or snapshot.checkpoints or snapshot.outcome):
                return
            self.check_is_run()
            contents = Contents(self.remote)
            self._run_ids.add(snapshot.run_id)
            if contents.belongs_to_another(self._run_ids):
                raise JaxtrainError("it holds a different run")
            pending = self._pending() if self.backlog else None
            upload = Upload(snapshot, contents, pending)
            self._pass_ends_at_byte = first_byte + upload.size()
            self._model_bytes = sum(file.checksum.size for file in snapshot.outcome.values())
            if upload.size():
                self._queue(upload.size(), upload)  # First, in case the process is killed.
            upload.run()
        self._pass_ends_at_byte = self.remote.bytes_written
        if written := self.remote.bytes_written - first_byte:
            self._queue(0, upload)
            seconds = time.monotonic() - started
            self._fixed_seconds = max(0.0, seconds - written / self.remote.bytes_per_second)
            if snapshot.newest and seconds > _SLOW_SECONDS and not self._warned_of_lag:
                self._warn_if_behind(snapshot.newest.step, seconds)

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
