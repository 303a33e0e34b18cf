"""A run folder, as the one command that holds its lock writes it.

Every host makes the same calls. All write their parts of a checkpoint, and the main one the rest.
Until `begin` or `settle`, it is only read, and shows the run as its furthest whole copy has it.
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

from jaxtrain.atomic import replacing_file, write_bytes, write_text
from jaxtrain.checkpoints.folder import FolderLostError
from jaxtrain.checkpoints.history import Growth, before
from jaxtrain.checkpoints.manifest import saved_steps
from jaxtrain.checkpoints.ownership import (
    MISTAKES,
    PREDICTIONS,
    RECORD,
    SAMPLES,
    discard,
    is_our_predictions,
    read_json,
    replacing_predictions,
    replacing_sealed,
    set_aside,
    signed,
)
from jaxtrain.checkpoints.reconcile import Admit
from jaxtrain.checkpoints.rehearsal import Downloads
from jaxtrain.checkpoints.storage import RunStorage, admit_any
from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.config.schema import Config, named_files, settings_in_force
from jaxtrain.config.units import parse_size
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hardware.distributed import agree, barrier, from_main, host_count, is_main
from jaxtrain.hf.files import ADAPTER_CONFIG, write_json
from jaxtrain.reporting.advice import advise
from jaxtrain.reporting.metrics_file import Record, history
from jaxtrain.reporting.report import write_report
from jaxtrain.reporting.reporter import Reporter
from jaxtrain.run_dir.as_scored import save_as_scored
from jaxtrain.run_dir.folder import SUMMARY, RunDir
from jaxtrain.run_dir.formats import CARD, ModelCard, RunRecord, Sample, versioned_json
from jaxtrain.run_dir.group import way_for_run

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
        except FolderLostError:
            pass  # Training stops with it, at its next write.
        except Exception as error:  # The checkpoints hold the weights, and the end tries again.
            logger.warning("%s", error)
        self._last_ended = time.monotonic()
        self.last_seconds = self._last_ended - started


class _CheckedReporter(Reporter):
    def __init__(self, check: Callable[[], None], *arguments: Any, **position: Any) -> None:
        super().__init__(*arguments, **position)
        self._check = check

    def record(self, record: Record) -> None:
        self._check()
        super().record(record)


BeforeWriting = Callable[[bool], None]
"""Told whether the command will train, or only bring the run's copies up to date."""


class RunWriter(RunDir):
    def __init__(
        self,
        storage: RunStorage,
        store: CheckpointStore,
        models: ModelWriter,
        before_writing: BeforeWriting,
    ) -> None:
        super().__init__(storage.view)
        self.folder = storage.folder
        """Where the run is written. Until then, `path` may be a stand-in."""
        self.checkpoints, self._storage, self._models = store, storage, models
        self.check_room, self.stop_offering = storage.check_room, models.close
        self.check, self._before_writing = storage.check, before_writing
        self.once_settled: list[Callable[[], None]] = []
        self.results: list[str] = []
        """The files of predictions and mistakes that this run writes when it finishes."""

    @staticmethod
    @contextmanager
    def open(
        config: Config,
        restart: bool = False,
        admit: Admit = admit_any,
        before_writing: BeforeWriting = lambda trains: None,
        downloads: Downloads | None = None,
    ) -> Iterator["RunWriter"]:
        """Locks the run, and looks at its mirror. Leaving waits for every copy."""
        with ExitStack() as exits:
            with opened_by_main():
                make_way = way_for_run(config, restart) if is_main() else None
                storage = exits.enter_context(open_storage(config, restart, admit, downloads))
            if host_count() > 1:
                _require_shared(storage.folder)
                if restart:
                    storage.view = Path(from_main(str(storage.view)))  # It holds nothing.

            def prepare(trains: bool) -> None:
                nonlocal make_way
                before_writing(trains)
                if make_way:
                    make_way()
                make_way = None

            keep = config.checkpoint.keep
            store = CheckpointStore(storage.view / "checkpoints", keep, storage.sync, storage.check)
            with closing(store), closing(ModelWriter()) as models:
                yield RunWriter(storage, store, models, prepare)
        barrier("done")  # No host may open the run before the main one has written it.

    def settle(self, run_id: str | None = None) -> None:
        """The first write of a command: recovers the run, or moves it aside for a restart."""
        with opened_by_main():
            self._before_writing(run_id is not None)
            if is_main():
                self._storage.begin(run_id)
        RunDir.__init__(self, self.folder)
        self.checkpoints.move_to(self.folder / "checkpoints")
        while self.once_settled:
            self.once_settled.pop()()

    def begin(self, record: RunRecord, keep_base: WriteInto, *, is_new: bool) -> None:
        """Writes what identifies the run. Until now, a mistake has left everything untouched."""
        if (start := record.config.model.pretrained) and self._moves(start):
            keep_base(self._storage.scratch())
        self.settle(record.id)
        checkpoint = self.checkpoints.newest()
        if self._may_write():
            if self.base.is_dir() and (self._has_other_base(record) if is_new else self.lost_base):
                discard(self.base)
            self.lost_base = False  # A run that widens its precision begins again.
            if checkpoint:
                record = record.model_copy(update={"grown": self._grown(record, checkpoint.step)})
            write_text(self.path / RECORD, signed(record.model_dump(mode="json")))
            if not self.base.is_dir():
                keep_base(self.base)
            self._write_text("config.yaml", as_yaml(record.config, record.has_own_optimizer))
        barrier("folder")

    def mend_base(self, keep_base: WriteInto, is_needed: bool) -> None:
        """For a run that has nothing else to do. An adapter is of no use without its base."""
        if self._may_write() and (self.lost_base or (is_needed and not self.base.is_dir())):
            if self.base.is_dir():
                discard(self.base)
            keep_base(self.base)
            logger.info("Mended base/ from model.pretrained.")

    def _may_write(self) -> bool:
        """Only the main host does. Raises if another run has taken the folder's place."""
        self.check()
        return is_main()

    def _write_text(self, name: str, text: str) -> None:
        self.check()  # Again, as the text may have taken long to make.
        write_text(self.path / name, text)

    def _moves(self, start: str) -> bool:
        """Whether a restart is about to move the starting weights."""
        moves = self._storage.will_move(start)
        if host_count() > 1 and from_main(moves):
            raise UserError(
                f"model.pretrained: --restart would move {start} while other hosts read it. Copy "
                "it elsewhere and name that copy."
            )
        return moves and is_main()

    def _grown(self, record: RunRecord, step: int) -> Growth:
        last = self.record()
        if record.total_steps == last.total_steps:
            return last.grown
        return [*before(step, last.grown), (step, record.total_steps)]

    def _has_other_base(self, record: RunRecord) -> bool:
        """A command that saved nothing may have left its own starting weights."""
        with suppress(UserError):
            return self.record().base != record.base or self.lost_base
        return True

    def open_reporter(self, config: Config, **position: Any) -> Reporter | None:
        """Opens metrics.jsonl, the progress display and the loggers; on the main host only."""
        if not self._may_write():
            return None
        return _CheckedReporter(self._storage.check_in_place, self.path, config, **position)

    def write_summary(self, summary: dict[str, Any]) -> None:
        if self._may_write():
            write_bytes(self.path / SUMMARY, versioned_json({"run_id": self.id} | summary))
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
        if self._may_write():
            self._write_text(name, json.dumps(find()))

    def write_predictions(self, split: str, write: Callable[[Path], None]) -> None:
        if self._may_write():
            with replacing_predictions(self.path / PREDICTIONS[split]) as unfinished:
                write(unfinished)
                self.check()

    def write_samples(self, samples: list[Sample]) -> None:
        if self._may_write():
            if not self.samples():
                set_aside(self.path, SAMPLES)
            content = [sample.model_dump() for sample in samples]
            self._write_text(SAMPLES, json.dumps(content, indent=2, ensure_ascii=False))

    def finish(self, summary: dict[str, Any], running_metrics: Iterable[str]) -> None:
        """Completes the summary from the records, and writes it, the report and any advice."""
        if not self._may_write():
            return
        records = self.read_metrics()
        latest = {name: values[-1] for name, values in history(records).items()}
        summary["train"] |= {name: latest.get(name) for name in running_metrics}
        self.write_summary(summary)
        try:
            with replacing_file(self.path / "report.html") as page:
                write_report([self.path], page)
                self.check()
        except Exception as error:  # A page must not fail a run that has been saved.
            self.check()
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
        if not self._may_write():
            return
        try:
            self._clear_results_unless_of(card.step)
            with replacing_sealed(self.model, self.check, self.id) as unfinished:
                files(unfinished)
                (unfinished / CARD).write_text(card.model_dump_json(indent=2), encoding="utf-8")
                save_as_scored(unfinished)
                self._name_lasting_base(unfinished / ADAPTER_CONFIG)
        except OSError as error:
            self.check()
            raise JaxtrainError(
                f"Could not write {self.model}: {error.strerror or error}. The checkpoints are "
                "untouched. Free some room, then run the same command."
            ) from error
        self._storage.sync()

    def _name_lasting_base(self, file: Path) -> None:
        """A run on Drive reads its base from the cache, which goes with the machine."""
        settings, key = read_json(file), "base_model_name_or_path"
        if (drive := self._storage.on_drive) and settings.get(key) == str(self.base.resolve()):
            write_json(file, settings | {key: str(RunDir(drive).base)})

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


def open_storage(
    config: Config, restart: bool, admit: Admit, downloads: Downloads | None
) -> RunStorage:
    return RunStorage(
        config.output,
        config.checkpoint.mirror,
        restart=restart,
        is_main=is_main(),
        inputs=named_files(config),
        admit=admit,
        drive_speed=parse_size(config.checkpoint.drive_speed),
        downloads=downloads,
    )


@contextmanager
def opened_by_main() -> Iterator[None]:
    """If the main host cannot open a folder, the others fail too, and do not wait for ever."""
    try:
        yield
    except JaxtrainError as error:
        from_main([str(error), isinstance(error, UserError)])
        raise
    if failure := from_main(None):
        kind = UserError if failure[1] else JaxtrainError
        raise kind(f"The main host could not open the run: {failure[0]}")


def as_yaml(config: Config, own_optimizer: bool) -> str:
    settings = settings_in_force(config, own_optimizer)
    for section in ("model", "data"):  # Most of their keys are for other models and files.
        settings[section] = {k: v for k, v in settings[section].items() if v is not None}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _require_shared(folder: Path) -> None:
    token = folder / f".shared-{from_main(secrets.token_hex(8))}"
    made = [level for level in (token, *token.parents) if is_main() and not level.exists()]
    if is_main():
        token.mkdir(parents=True)
    barrier("token")
    [unseen] = agree([not token.exists()])
    for level in made:
        level.rmdir()
    if unseen:
        raise UserError(
            f"output: not every host sees the same {folder}. Put it on a file system that "
            "they share, such as NFS."
        )
