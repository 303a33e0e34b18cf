"""`data.folds`: a run for each fold, and then one score of all their held-out predictions.

A `Series` trains the folds in turn, as it does the runs of a sweep, which may each have folds.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.checkpoints.ownership import DONE, PREDICTIONS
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
from jaxtrain.run_dir.group import OUT_OF_FOLD, GroupWriter, Kind, inside, record_of
from jaxtrain.run_dir.writer import as_yaml, opened_by_main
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

    @contextmanager
    def open_group(
        self, config: Config, kind: Kind, members: Mapping[str, Config], restart: bool
    ) -> Iterator[GroupWriter | None]:
        start_backend(config.hardware)
        with ExitStack() as exits:
            with opened_by_main():
                opened = GroupWriter.open(config, kind, list(members), restart)
                group = exits.enter_context(opened) if is_main() else None
            if not self.groups:  # A sweep has admitted all of its folds.
                self._admit(members.values())
            self.groups.append(group)
            exits.callback(self.groups.pop)
            yield group
        barrier("group")

    def _admit(self, configs: Iterable[Config]) -> None:
        """Refuses a changed command now, so that no run starts with what a later one refuses."""
        for own in (each for config in configs for each in _folds(config).values() or [config]):
            if found := from_main(record_of(own) if is_main() else None):
                count = len(start_backend(own.hardware))
                if record := check_same_run(own, count, self.given, found.encode(), own.output):
                    self.records[own.output] = record

    def train(self, config: Config, restart: bool = False) -> Outcome:
        if folds := _folds(config):
            return _train_folds(self, config, folds, restart)

        def reopen() -> None:
            for group in filter(None, self.groups):
                group.reopen()

        self.programs.next_run()
        shared = self.started, self.programs, self.records
        outcome = start.train(config, self.given, restart, *shared, reopen)
        self.records[config.output] = RunDir(outcome.folder).record()
        self.seconds_to_start = outcome.seconds_to_start or self.seconds_to_start
        return outcome

    def is_out_of_time(self, config: Config) -> bool:
        """Whether another run could not start and be saved. The first one always may."""
        limit, spent = config.hardware.time_limit, time.monotonic() - self.started
        is_late = bool(limit and spent + 2 * self.seconds_to_start >= parse_duration(limit))
        return agree([is_late and self.seconds_to_start > 0])[0]


def train(config: Config, given: UserObjects, restart: bool, started: float) -> Outcome:
    """One run, or its folds."""
    if folds := _folds(config):
        return _train_folds(Series(given, started), config, folds, restart)
    return start.train(config, given, restart, started)


def member(config: Config, name: str, settings: dict[str, Any]) -> Config:
    """The config of the run of that name inside this one's folder and mirror."""
    places = {"output": config.output, "checkpoint.mirror": config.checkpoint.mirror}
    return load_config(config, settings | {k: inside(v, name) for k, v in places.items() if v})


def write_page(group: GroupWriter, summary: dict[str, Any], folders: dict[str, Path]) -> None:
    try:
        group.write("report.html", group_page(summary, folders).encode(errors="replace"))
    except Exception as error:  # A page must not fail runs that have been saved.
        logger.warning("Could not write report.html: %s", error)


def _folds(config: Config) -> dict[str, Config]:
    """By folder. Empty for an ordinary run."""
    count = 0 if config.data.fold else config.data.folds or 0
    names = {number: f"folds/{number}" for number in range(1, count + 1)}
    return {name: member(config, name, {"data.fold": number}) for number, name in names.items()}


def _train_folds(
    series: Series, config: Config, folds: Mapping[str, Config], restart: bool
) -> Outcome:
    start.check(folds["folds/1"], series.given, reading_data=restart)
    runs: list[RunDir] = []
    status, signal = "finished", None

    def write(group: GroupWriter, summary: dict[str, Any]) -> None:
        group.write("config.yaml", as_yaml(config, series.given.optimizer is not None).encode())
        group.write_summary(summary)

    with series.open_group(config, "folds", folds, restart) as group:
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
        if group and runs:
            scores = _score(group, config, series.given, runs) if status == "finished" else {}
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
    group: GroupWriter, config: Config, given: UserObjects, runs: Sequence[RunDir]
) -> dict[str, Any]:
    """Writes the out-of-fold predictions and scores them, and the mean of those for test."""
    predictor = Predictor.saved_in(runs[0].model, given.factory, given.loss, given.metrics)
    task, scores = replace(predictor.task, config=config), {}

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
