"""`hardware.program_cache`: a folder of compiled programs that outlasts the machine.

Only daemon threads touch it, and every wait for one is bounded, since any call on Drive may hang.
A large program has a file of its own, read when it is needed. Small programs and autotuning results
share one bundle for each chip and JAX version, as Drive is slow to open a file.
"""

import atexit
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from jaxtrain.checkpoints.drive import Backlog, check_mounted, drive_of
from jaxtrain.checkpoints.ownership import BOOKKEEPING
from jaxtrain.checkpoints.remote import local_path
from jaxtrain.config.cache import MARKER
from jaxtrain.errors import UserError
from jaxtrain.hardware import program_cache
from jaxtrain.hardware import program_files as files
from jaxtrain.hardware.distributed import host_count, is_main
from jaxtrain.hardware.guard import in_background

logger = logging.getLogger(__name__)

IN_DRIVE = "MyDrive/jaxtrain-programs"
LASTING_BYTES, LASTING_FILES = 10**9, 200
ANSWER_SECONDS, FETCH_SECONDS, FINISH_SECONDS = 5.0, 30.0, 10.0
GATHER_SECONDS, RETRY_SECONDS = 2.0, 60.0
_SLOWEST_BYTES_PER_SECOND = 2e6
THREAD = "jaxtrain-programs"


class ProgramFolder:
    def __init__(self, path: Path, device: jax.Device) -> None:
        self.path = path
        self.is_held = False
        """Programs then wait for `release`."""
        self._versions = program_cache.chip_and_versions(device)
        self._bundle_file = path / files.file_name(self._versions)
        self._bundle: dict[str, bytes] = {}
        self._sizes: dict[str, int] = {}
        self._seen: set[str] = set()
        self._pending: dict[str, tuple[bytes, bool]] = {}
        self._writer: Future[None] | None = None
        self._lock, self._hurry = threading.Lock(), threading.Event()
        self._is_slow = self._has_warned = False
        self._opened = in_background(self._open, THREAD)

    def fetch(self, key: str) -> bytes | None:
        self._wait(self._opened, ANSWER_SECONDS)
        name = files.file_name(self._versions, key)
        if name not in self._sizes or self._is_slow:
            return self._bundle.get(key)
        seconds = ANSWER_SECONDS + self._sizes[name] / _SLOWEST_BYTES_PER_SECOND
        reading = in_background(lambda: files.read(self.path / name), THREAD)
        return (self._wait(reading, min(seconds, FETCH_SECONDS)) or {}).get(key)

    def bundled(self) -> Mapping[str, bytes]:
        return self._bundle

    def keep(self, key: str, value: bytes, *, is_new: bool = False) -> None:
        """Never blocks. A new value replaces the stored one, which must have been unusable."""
        with self._lock:
            if not is_main() or (key in self._seen and not is_new):
                return
            self._seen.add(key)
            self._pending[key] = value, is_new
            self._start_writing()

    def release(self) -> None:
        with self._lock:
            self.is_held = False
            self._start_writing()

    def _start_writing(self) -> None:
        if self._pending and self._writer is None and not self.is_held:
            self._writer = in_background(self._write_all, THREAD)
            atexit.register(self.finish)

    def finish(self) -> None:
        """Gives the copies that are under way a last few seconds."""
        atexit.unregister(self.finish)
        if writer := self._writer:
            self._hurry.set()
            self._wait(writer, FINISH_SECONDS)

    def _wait(self, task: Future[Any], seconds: float) -> Any:
        """The task's result, or None. After one timeout, later calls do not wait."""
        if not wait([task], 0 if self._is_slow else seconds).done:
            self._is_slow = True
            self._warn("it is too slow")
        elif error := task.exception():
            self._warn(error)
        else:
            return task.result()
        return None

    def _open(self) -> None:
        check_mounted(self.path)
        self._sizes = {name: stat.st_size for name, stat in files.listing(self.path).items()}
        self._bundle = files.read(self._bundle_file)

    def _write_all(self) -> None:
        pause = GATHER_SECONDS  # Small programs come in bursts, and each write is a whole bundle.
        while True:
            is_last_try = self._hurry.wait(pause)
            with self._lock:
                batch = dict(self._pending)
            try:
                self._write(batch)
                pause = GATHER_SECONDS
            except (OSError, UserError) as error:
                self._warn(error)
                pause = RETRY_SECONDS
                if not is_last_try:
                    continue
            with self._lock:
                self._pending = {k: v for k, v in self._pending.items() if v is not batch.get(k)}
                if not self._pending:
                    self._writer = None
                    self._hurry.clear()
                    atexit.unregister(self.finish)
                    return

    def _write(self, batch: Mapping[str, tuple[bytes, bool]]) -> None:
        check_mounted(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        stored, small = files.listing(self.path), {}
        for key, (value, is_new) in batch.items():
            name = files.file_name(self._versions, key)
            if len(value) <= files.SMALL_BYTES:
                small[key] = value
            elif len(value) < LASTING_BYTES - files.BUNDLE_BYTES:
                content = files.pack({key: value})
                if is_new or name not in stored or stored[name].st_size != len(content):
                    self._store(self.path / name, content)
                else:
                    files.touch(self.path / name)
        bundle = files.read(self._bundle_file) if small else {}  # Another run may have added to it.
        if any(key not in bundle or batch[key][1] for key in small):
            # What this run has used counts as recent, and so is the last to go.
            used = {key: value for key, value in bundle.items() if key in self._seen}
            self._store(self._bundle_file, files.pack(files.merged(bundle, used | small)))

    def _store(self, path: Path, content: bytes) -> None:
        # In place: a rename would put the old file in Drive's trash, and a torn one is noticed.
        check_mounted(self.path)
        path.write_bytes(content)
        if backlog := Backlog.of(path):
            backlog.add(len(content))
        files.prune(self.path, LASTING_BYTES, LASTING_FILES)

    def _warn(self, reason: object) -> None:
        with self._lock:
            has_warned, self._has_warned = self._has_warned, True
        if not has_warned:
            _warn(self.path, reason)


_of_runs: dict[Path, Path | None] = {}
"""The lasting folder of each run that this process has trained, by its working folder."""


def choose_folder(setting: str, output: str, mirror: str | None, platform: str) -> Path | None:
    """The lasting folder for a run, if it has one."""
    homes = [path for place in (output, mirror) if place and (path := local_path(place))]
    # GPU hosts autotune together, so one that found a program would leave the others waiting.
    is_safe = platform != "gpu" or host_count() == 1
    if setting == "auto":
        drive = next(filter(None, map(drive_of, homes)), None)
        if drive is None or not is_safe:
            return None
        try:
            return _outside_runs(str(drive / IN_DRIVE), homes)
        except UserError as error:
            logger.warning("%s", error)
            return None
    if "://" in setting.removeprefix("file://"):
        raise UserError(
            "hardware.program_cache is a URL. Name a folder, such as one in Drive or on a "
            "mounted bucket."
        )
    if not is_safe:
        raise UserError(
            "hardware.program_cache cannot serve GPUs on several hosts. Set it to auto."
        )
    return _outside_runs(setting, homes)


def _outside_runs(location: str, homes: list[Path]) -> Path | None:
    def resolve() -> Path | None:
        path = local_path(location)
        for folder in (path, *path.parents) if path else ():
            if folder in homes or (folder / MARKER).is_file() or (folder / BOOKKEEPING).is_dir():
                raise UserError(
                    f"hardware.program_cache: {location} is inside the run folder {folder}, and "
                    "compiled programs are never kept in one. Name a folder outside it."
                )
        return path

    try:
        return in_background(resolve, THREAD).result(ANSWER_SECONDS)
    except OSError as error:  # A timeout is one too.
        _warn(location, str(error) or "it is too slow")
        return None


@contextmanager
def keeping_programs(
    path: Path | None,
    run: Path,
    device: jax.Device,
    once_decided: list[Callable[[], None]] | None = None,
) -> Iterator[None]:
    """Uses the lasting folder `path` while the run that works in `run` trains.

    A refused command must not write to Drive, so the first write waits for `once_decided`.
    """
    _of_runs[run] = path
    folder = _open(path, device)
    if folder and once_decided is not None:
        folder.is_held = True
        once_decided.append(folder.release)
    with program_cache.backed_by(folder):
        yield
    if folder:
        folder.finish()


def folder_of_saved(model: Path, device: jax.Device) -> ProgramFolder | None:
    """The lasting folder for a saved `model/`. Chosen by its location, never by its files."""
    if model.parent in _of_runs:
        return _open(_of_runs[model.parent], device)
    return _open(choose_folder("auto", str(model), None, device.platform), device)


def _open(path: Path | None, device: jax.Device) -> ProgramFolder | None:
    if path is None or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return None
    if not program_cache.is_available():
        _warn(path, f"jaxtrain does not know the cache of JAX {jax.__version__}")
        return None
    return ProgramFolder(path, device)


def _warn(folder: object, reason: object) -> None:
    logger.warning(
        "Cannot use %s for compiled programs (%s). The next machine may have to compile them "
        "again; hardware.program_cache can name another folder.",
        folder,
        reason,
    )
