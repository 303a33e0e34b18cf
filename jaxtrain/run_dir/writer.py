"""A run folder, as the one command that holds its lock writes it.

Every host makes the same calls. All write their parts of a checkpoint, and the main one the rest.
"""

import json
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from jaxtrain.atomic import write_bytes, write_text
from jaxtrain.checkpoints.manifest import saved_steps
from jaxtrain.checkpoints.ownership import (
    MISTAKES,
    PREDICTIONS,
    RECORD,
    SAMPLES,
    discard,
    is_our_predictions,
    replacing_predictions,
    replacing_sealed,
    set_aside,
    signed,
)
from jaxtrain.checkpoints.remote import local_path
from jaxtrain.checkpoints.storage import Admit, RunStorage
from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.config.schema import Config, named_files, settings_in_force
from jaxtrain.config.units import parse_size
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hardware.distributed import agree, barrier, from_main, host_count, is_main
from jaxtrain.reporting.advice import advise
from jaxtrain.reporting.metrics_file import history
from jaxtrain.reporting.report import write_report
from jaxtrain.reporting.reporter import Reporter
from jaxtrain.run_dir.as_scored import save_as_scored
from jaxtrain.run_dir.folder import SUMMARY, RunDir
from jaxtrain.run_dir.formats import CARD, ModelCard, RunRecord, Sample, versioned_json
from jaxtrain.run_dir.group import make_way_for_run

logger = logging.getLogger(__name__)

_CAUTIOUS_DISK_BYTES_PER_SECOND = 100e6
_REST_PER_SECOND_OF_WRITING = 30

WriteInto = Callable[[Path], None]
"""Writes some files into the folder that it is given."""


class ModelWriter:
    """Keeps `model/` fresh during training, so that a run whose machine is lost can still predict.

    It runs the newest write that it was offered, on a thread that pauses between writes.
    """

    def __init__(self) -> None:
        self.last_seconds = self._last_ended = 0.0
        self._newest: deque[Callable[[], None]] = deque(maxlen=1)
        self._woken, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="jaxtrain-model", daemon=True)
        self._thread.start()

    def offer(self, write: Callable[[], None]) -> None:
        self._newest.append(write)
        self._woken.set()

    def write_if_rested(self, write: Callable[[], None]) -> None:
        """On the caller's thread, for weights that will be donated to the next step."""
        if time.monotonic() - self._last_ended >= self.last_seconds * _REST_PER_SECOND_OF_WRITING:
            self._attempt(write)

    def close(self, *, write_last: bool = False) -> None:
        """Waits for a write in progress. One that has not begun is dropped, unless `write_last`."""
        self._closed.set()
        self._woken.set()
        self._thread.join()
        if write_last and self._newest:
            self._attempt(self._newest.pop())
        self._newest.clear()  # A write holds a copy of the weights.

    def _work(self) -> None:
        while not self._closed.wait(self.last_seconds * _REST_PER_SECOND_OF_WRITING):
            self._woken.wait()
            self._woken.clear()
            if self._newest and not self._closed.is_set():
                self._attempt(self._newest.pop())

    def _attempt(self, write: Callable[[], None]) -> None:
        started = time.monotonic()
        try:
            write()
        except Exception as error:  # The checkpoints hold the weights, and the end tries again.
            logger.warning("%s", error)
        self._last_ended = time.monotonic()
        self.last_seconds = self._last_ended - started


class RunWriter(RunDir):
    def __init__(self, storage: RunStorage, store: CheckpointStore, models: ModelWriter) -> None:
        super().__init__(storage.folder)
        self.checkpoints, self._storage, self._models = store, storage, models
        self.check_room, self.stop_offering = storage.check_room, models.close
        self.results: list[str] = []
        """The files of predictions and mistakes that this run writes when it finishes."""

    @staticmethod
    @contextmanager
    def open(
        config: Config, restart: bool = False, admit: Admit = lambda record, place: None
    ) -> Iterator["RunWriter"]:
        """Locks the run, and brings it back from its mirror. Leaving waits for every copy."""
        output, mirror, keep = config.output, config.checkpoint.mirror, config.checkpoint.keep
        with ExitStack() as exits:
            with opened_by_main():
                if is_main():
                    make_way_for_run(config, restart)
                storage = RunStorage(
                    output,
                    mirror,
                    restart=restart,
                    is_main=is_main(),
                    inputs=named_files(config),
                    admit=admit,
                    drive_speed=parse_size(config.checkpoint.drive_speed),
                )
                exits.enter_context(storage)
            if host_count() > 1:
                _require_shared(storage)
                storage.moved = from_main(storage.moved)
            store = CheckpointStore(storage.folder / "checkpoints", keep, storage.sync)
            with closing(store), closing(ModelWriter()) as models:
                yield RunWriter(storage, store, models)
        barrier("done")  # No host may open the run before the main one has written it.

    def begin(self, record: RunRecord, keep_base: WriteInto, *, is_new: bool) -> None:
        """Writes what identifies the run. Until now, a mistake has left the folder untouched."""
        if is_main():
            if self.base.is_dir() and (self._has_other_base(record) if is_new else self.lost_base):
                discard(self.base)
            write_text(self.path / RECORD, signed(record.model_dump(mode="json")))
            if not self.base.is_dir():
                keep_base(self.base)
            write_text(self.path / "config.yaml", as_yaml(record.config, record.has_own_optimizer))
        barrier("folder")

    def mend_base(self, keep_base: WriteInto, is_needed: bool) -> None:
        """For a run that has nothing else to do. An adapter is of no use without its base."""
        if is_main() and (self.lost_base or (is_needed and not self.base.is_dir())):
            if self.base.is_dir():
                discard(self.base)
            keep_base(self.base)
            logger.info("Mended base/ from model.pretrained.")

    def moved_to(self, location: str) -> str | None:
        """Where a restart has put this part of the old run. None if it is still in place."""
        path = local_path(location)
        place = str(path or location.rstrip("/"))
        for old, new in self._storage.moved.items():
            is_gone = path is None or str(path) == old or not path.exists()
            if f"{place}/".startswith(f"{old}/") and is_gone:
                return new + place.removeprefix(old)
        return None

    def _has_other_base(self, record: RunRecord) -> bool:
        """A command that saved nothing may have left its own starting weights."""
        with suppress(UserError):
            return self.record().base != record.base or self.lost_base
        return True

    def open_reporter(self, config: Config, **position: Any) -> Reporter | None:
        """Opens metrics.jsonl, the progress display and the loggers; on the main host only."""
        return Reporter(self.path, config, **position) if is_main() else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        if is_main():
            write_bytes(self.path / SUMMARY, versioned_json(summary))
            self._storage.sync()

    def offer_model(
        self, card: ModelCard, files: WriteInto, summary: dict[str, Any], now: bool
    ) -> None:
        """Writes both in the background, unless a newer model is offered first; or `now`, unless
        the last was written too recently."""

        def write() -> None:
            self.write_model(card, files)
            self.write_summary(summary)

        (self._models.write_if_rested if now else self._models.offer)(write)

    def write_examples(self, name: str, find: Callable[[], list[dict[str, Any]]]) -> None:
        """Some that the report shows."""
        if is_main():
            write_text(self.path / name, json.dumps(find()))

    def write_predictions(self, split: str, write: Callable[[Path], None]) -> None:
        if is_main():
            with replacing_predictions(self.path / PREDICTIONS[split]) as unfinished:
                write(unfinished)

    def write_samples(self, samples: list[Sample]) -> None:
        if is_main():
            if not self.samples():
                set_aside(self.path, SAMPLES)
            content = [sample.model_dump() for sample in samples]
            write_text(self.path / SAMPLES, json.dumps(content, indent=2, ensure_ascii=False))

    def finish(self, summary: dict[str, Any], running_metrics: Iterable[str]) -> None:
        """Completes the summary from the records, and writes it, the report and any advice."""
        if not is_main():
            return
        records = self.read_metrics()
        latest = {name: values[-1] for name, values in history(records).items()}
        summary["train"] |= {name: latest.get(name) for name in running_metrics}
        self.write_summary(summary)
        try:
            write_report([self.path], self.path / "report.html")
        except Exception as error:  # A page must not fail a run that has been saved.
            logger.warning("Could not write report.html: %s", error)
        for line in advise(summary, records):
            logger.info("%s", line)
        self._storage.sync()

    def has_weights(self, step: int) -> bool:
        """In a checkpoint or, if that is lost, in `model/`."""
        return self.checkpoints.holds(step) or self.model_step() == step

    def last_saved_step(self) -> int:
        """Once a save that is under way has ended."""
        try:
            self.checkpoints.wait()
        except JaxtrainError as error:
            logger.warning("%s", error)
        return max(saved_steps(self.checkpoints.folder), default=0)

    def seconds_to_write(self, size: int) -> float:
        """A cautious guess for a last checkpoint and model of this many bytes, mirror included."""
        measured = self.checkpoints.last_save_seconds + self._models.last_seconds
        disk = max(2 * measured, size / _CAUTIOUS_DISK_BYTES_PER_SECOND)
        return disk + self._storage.seconds_to_finish(size)

    def write_model(self, card: ModelCard, files: WriteInto) -> None:
        if not is_main():
            return
        try:
            self._clear_results_unless_of(card.step)
            with replacing_sealed(self.model) as unfinished:
                files(unfinished)
                (unfinished / CARD).write_text(card.model_dump_json(indent=2), encoding="utf-8")
                save_as_scored(unfinished)
        except OSError as error:
            raise JaxtrainError(
                f"Could not write {self.model}: {error.strerror or error}. The checkpoints are "
                "untouched. Free some room, then run the same command."
            ) from error
        self._storage.sync()

    def _clear_results_unless_of(self, step: int) -> None:
        """They are those of `model/`, and only a command that finishes writes them again.

        They are emptied, since a mirror would put back a file that was deleted.
        """
        found = {name: "" for name in self.results if is_our_predictions(self.path / name)}
        if MISTAKES in self.results and (self.path / MISTAKES).is_file():
            found[MISTAKES] = "[]"
        if found and self.model_step(strictly=False) != step:
            for name, nothing in found.items():
                write_text(self.path / name, nothing)


@contextmanager
def opened_by_main() -> Iterator[None]:
    """If the main host cannot open a folder, the others fail too, and do not wait for ever."""
    try:
        yield
    except JaxtrainError as error:
        from_main(str(error))
        raise
    if failure := from_main(None):
        raise JaxtrainError(f"The main host could not open the run: {failure}")


def as_yaml(config: Config, own_optimizer: bool) -> str:
    settings = settings_in_force(config, own_optimizer)
    for section in ("model", "data"):  # Most of their keys are for other models and files.
        settings[section] = {k: v for k, v in settings[section].items() if v is not None}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _require_shared(storage: RunStorage) -> None:
    token = storage.folder / f".shared-{from_main(secrets.token_hex(8))}"
    if is_main():
        token.touch()
    barrier("token")
    [unseen] = agree([not token.exists()])
    if is_main():
        token.unlink()
    if unseen:
        raise UserError(
            f"output: not every host sees the same {storage.folder}. Put it on a file system that "
            "they share, such as NFS."
        )
