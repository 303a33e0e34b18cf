"""`data.folds`: a run for each fold, and then one score of all their held-out predictions.

A `Series` trains the folds in turn, as it does the runs of a sweep, which may each have folds.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.checkpoints.drive import lack_of_protection
from jaxtrain.checkpoints.folder import FolderLostError
from jaxtrain.checkpoints.manifest import newest_whole
from jaxtrain.checkpoints.ownership import DONE, PREDICTIONS, RECORD, has_whole_record
from jaxtrain.checkpoints.rehearsal import Downloads, in_silence
from jaxtrain.checkpoints.remote import local_path
from jaxtrain.compiler import SharedPrograms
from jaxtrain.config.load import load_config
from jaxtrain.config.schema import Config
from jaxtrain.config.units import parse_duration
from jaxtrain.data.predictions import read_scored, write_scored
from jaxtrain.data.splits import Subset
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hardware.devices import start_backend
from jaxtrain.hardware.distributed import agree, barrier, from_main, is_main
from jaxtrain.inference import ensemble
from jaxtrain.inference.predictor import Predictor
from jaxtrain.reporting.report import group_page
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.formats import RunRecord
from jaxtrain.run_dir.group import OUT_OF_FOLD, GroupWriter, Kind, inside, way_for_run
from jaxtrain.run_dir.writer import as_yaml, open_storage, opened_by_main
from jaxtrain.tasks import TASKS
from jaxtrain.tasks.task import Task
from jaxtrain.training import start
from jaxtrain.training.job import UserObjects, check_same_run
from jaxtrain.training.start import Outcome

logger = logging.getLogger(__name__)


@dataclass
class Series:
    """Runs that one command trains in turn. They share its time limit and compiled programs."""

    given: UserObjects
    started: float
    programs: SharedPrograms = field(default_factory=SharedPrograms)
    seconds_to_start: float = 0.0
    """What the last run that trained took to get ready."""
    records: dict[str, RunRecord] = field(default_factory=dict)
    """Of the runs that have begun, by folder."""
    groups: list[GroupWriter | None] = field(default_factory=list)
    """Those that are open, the outermost first. Only the main host has their writers."""
    downloads: Downloads = field(default_factory=Downloads)
    restart: bool = False
    """True until the old runs have been moved aside, which the first write does."""

    @contextmanager
    def open_group(
        self, config: Config, kind: Kind, members: Mapping[str, Config]
    ) -> Iterator[GroupWriter | None]:
        start_backend(config.hardware)
        with ExitStack() as exits:
            group, records = None, {}
            with opened_by_main():
                if is_main():
                    group = GroupWriter(config, kind, list(members), self.restart)
                    exits.callback(group.close)
                if is_main() and not self.groups:  # A sweep has admitted all of its folds.
                    exits.callback(self.downloads.close)
                    records = self._admit(members.values())
            for place, record in from_main(records).items():
                self.records[place] = RunRecord.model_validate_json(record)
            self.groups.append(group)
            exits.callback(self.groups.pop)
            yield group
        barrier("group")

    def _admit(self, configs: Iterable[Config]) -> dict[str, str]:
        """Refuses now what any of the runs would, so that no earlier one writes. Gives the records
        of those that have saved something.

        A job is slow to make, so one stands for all the runs that are made of the same things.
        """
        runs: list[Config] = []
        for config in configs:
            if folds := _folds(config):
                GroupWriter(config, "folds", list(folds), self.restart).close()
            else:
                way_for_run(config, self.restart)
            runs += folds.values() or [config]
        records: dict[str, RunRecord] = {}
        tried: set[str] = set()
        for own in runs:
            count = len(start_backend(own.hardware))
            admit = partial(check_same_run, own, count, self.given)
            with in_silence(), open_storage(own, self.restart, admit, self.downloads) as storage:
                run = RunDir(storage.view)
                checkpoint = newest_whole(run.path / "checkpoints")
                if (checkpoint or run.model.exists()) and has_whole_record(run.path):
                    admit((run.path / RECORD).read_bytes(), own.output)
                    records[own.output] = run.record()
                made_of = _made_of(own, records.get(own.output), checkpoint is not None)
                if own is not runs[0] and not tried >= made_of:  # The first decides next anyway.
                    start.decide(own, count, self.given, run, records, checkpoint)
                tried |= made_of
        return {place: record.model_dump_json() for place, record in records.items()}

    def train(self, config: Config) -> Outcome:
        if folds := _folds(config):
            return _train_folds(self, config, folds)
        self.programs.next_run()
        shared = self.started, self.programs, self.records, self._before_writing, self.downloads
        outcome = start.train(config, self.given, self.restart, *shared)
        self.records[config.output] = RunDir(outcome.folder).record()
        self.seconds_to_start = outcome.seconds_to_start or self.seconds_to_start
        return outcome

    def _before_writing(self, trains: bool) -> None:
        for group in filter(None, self.groups):
            group.begin()
            if trains:
                group.reopen()
        self.restart = False

    def is_out_of_time(self, config: Config) -> bool:
        """Whether another run could not start and be saved. The first one always may."""
        limit, spent = config.hardware.time_limit, time.monotonic() - self.started
        is_late = bool(limit and spent + 2 * self.seconds_to_start >= parse_duration(limit))
        return agree([is_late and self.seconds_to_start > 0])[0]


def train(config: Config, given: UserObjects, restart: bool, started: float) -> Outcome:
    """One run, or its folds."""
    warn_if_unprotected(config)
    if folds := _folds(config):
        return _train_folds(Series(given, started, restart=restart), config, folds)
    return start.train(config, given, restart, started)


def warn_if_unprotected(config: Config) -> None:
    places = filter(None, [config.output, config.checkpoint.mirror])
    if warning := lack_of_protection(list(map(local_path, places))):
        logger.warning("%s", warning)


def member(config: Config, name: str, settings: dict[str, Any]) -> Config:
    """The config of the run of that name inside this one's folder and mirror."""
    places = {"output": config.output, "checkpoint.mirror": config.checkpoint.mirror}
    return load_config(config, settings | {k: inside(v, name) for k, v in places.items() if v})


def write_page(group: GroupWriter, summary: dict[str, Any], folders: dict[str, Path]) -> None:
    try:
        group.write("report.html", group_page(summary, folders).encode(errors="replace"))
    except FolderLostError:
        raise
    except Exception as error:  # A page must not fail runs that have been saved.
        logger.warning("Could not write report.html: %s", error)


def _folds(config: Config) -> dict[str, Config]:
    """By folder. Empty for an ordinary run."""
    count = 0 if config.data.fold else config.data.folds or 0
    names = {number: f"folds/{number}" for number in range(1, count + 1)}
    return {name: member(config, name, {"data.fold": number}) for number, name in names.items()}


def _made_of(config: Config, record: RunRecord | None, has_checkpoint: bool) -> set[str]:
    """All that making this run's job puts to the test."""
    asked = config.model_dump_json(include={"data", "model"}, exclude={"data": {"fold"}})
    if record is None:
        return {asked}
    saved = repr([asked, record.data, record.base, record.code, has_checkpoint or config.output])
    reads_own_base = record.base and not record.revision  # And not the files that a new run would.
    return {saved} if reads_own_base else {saved, asked}


def _train_folds(series: Series, config: Config, folds: Mapping[str, Config]) -> Outcome:
    TASKS[config.task].check(folds["folds/1"], series.given.loss)
    runs: list[RunDir] = []
    status, signal = "finished", None

    def write(group: GroupWriter, summary: dict[str, Any]) -> None:
        group.write("config.yaml", as_yaml(config, series.given.optimizer is not None).encode())
        group.write_summary(summary)

    with series.open_group(config, "folds", folds) as group:
        for number, own in enumerate(folds.values(), 1):
            if series.is_out_of_time(own):
                status = "paused"
                break
            logger.info("\nFold %d of %d", number, len(folds))
            folder, signal, _ = series.train(own)
            runs.append(RunDir(folder))
            if (ended := runs[-1].summary().get("status", "failed")) not in DONE or signal:
                status = "interrupted" if signal else ended
                break
            if group and number < len(folds) and not group.summary().get("validation"):
                write(group, _summary(runs, "running"))
        given, task = series.given, None
        if status == "finished":  # Every host takes part in opening a model.
            factory = given.factory_for(config)
            task = Predictor.saved_in(runs[0].model, factory, given.loss, given.metrics).task
        if group and runs:
            scores = _score(group, replace(task, config=config), given, runs) if task else {}
            write(group, summary := _summary(runs, status) | scores)
            write_page(group, summary, {n: run.path for n, run in zip(folds, runs, strict=False)})
    return Outcome(local_path(config.output) or Path(), signal)


def _summary(runs: Sequence[RunDir], status: str) -> dict[str, Any]:
    each = [run.summary() for run in runs]
    done = [(n, s) for n, s in enumerate(each, 1) if s.get("status") in DONE]
    return {
        "status": status,
        "steps": sum(summary.get("steps", 0) for summary in each),
        **{key: each[0].get(key) for key in ("monitor", "maximize", "labels")},
        "validation": None,
        "test": None,
        "folds": [{"fold": number} | summary["validation"] for number, summary in done],
    }


def _score(
    group: GroupWriter, task: Task, given: UserObjects, runs: Sequence[RunDir]
) -> dict[str, Any]:
    """Writes the out-of-fold predictions and scores them, and the mean of those for test."""
    config, scores = task.config, {}

    def predicted(split: str, named: str) -> tuple[Any, list[np.ndarray], list[np.ndarray]]:
        data = given.splits.get(named, getattr(config.data, named))
        opened = task.encoder.as_inherited(task.open(data, config.data, f"data.{named}"))
        if isinstance(data, str) and opened.fingerprint != runs[0].record().data[named]:
            raise UserError(
                f"data.{named}: {data} changed while the folds trained. They are saved. Put it "
                "back as it was, and run the same command to score them together."
            )
        files = (read_scored(run.path / PREDICTIONS[split], task.encoder.outputs) for run in runs)
        rows, numbers = map(list, zip(*files, strict=True))
        return task.encoder.reading(opened), rows, numbers

    source, rows, numbers = predicted("validation", "train")
    expected = [run.summary()["validation"]["examples"] for run in runs]
    every, order = np.unique(np.concatenate(rows), return_index=True)
    if [*map(len, rows)] != expected or len(every) != sum(expected) or every[-1] >= len(source):
        raise JaxtrainError(
            f"The folds of {config.output} do not hold each row once. If you have edited a "
            f"{PREDICTIONS['validation']}, delete it and run the same command."
        )
    held_out, joined = Subset(source, every), np.concatenate(numbers)[order]
    folds = np.repeat(np.arange(len(runs)) + 1, expected)[order]
    predictions, targets = ensemble.as_predictions(task, joined), task.encoder.target_names
    group.write_table(OUT_OF_FOLD, lambda p: write_scored(p, held_out, targets, predictions, folds))
    scores["validation"] = ensemble.score(task, held_out, joined)
    if config.data.test:
        source, rows, numbers = predicted("test", "test")
        scores["test"] = ensemble.score(task, Subset(source, rows[0]), np.mean(numbers, axis=0))
    return scores
