"""Finds the rows that a saved run was scored on. Paths say where to look, and content decides."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jaxtrain.config.reading import PLACES, ReadOptions
from jaxtrain.config.schema import Config
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.prepare import prepare
from jaxtrain.data.sources.base import Source
from jaxtrain.errors import UserError
from jaxtrain.inference.predictor import Predictor
from jaxtrain.loading.identity import data_changes
from jaxtrain.run_dir.formats import RunRecord

logger = logging.getLogger(__name__)


class _Found(Exception):
    """Stops `prepare` once it has identified a source, which is then encoded only for scoring."""


def default_split(config: Config) -> tuple[str, str]:
    """Its name, and the source that holds it."""
    data = config.data
    split = "test" if data.test else "validation" if data.validation or data.folds else "train"
    named = getattr(data, split)
    return split, named if isinstance(named, str) else data.train


def find_split(predictor: Predictor, record: RunRecord, run: Path) -> Source | Dataset:
    """The default one. A relative path is tried from here, and then from around the `run`."""
    errors = []
    for start in _starts(record.config, run):
        try:
            return _opened_from(start, predictor, record)
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _starts(config: Config, run: Path) -> Iterator[Path | None]:
    """None is the working folder."""
    yield None
    location, output = Path(default_split(config)[1]), Path(config.output)
    for folder in () if location.is_absolute() else run.parents:
        # A glob or a folder might match a whole disk, so it is tried only where training ran.
        if folder != Path.cwd() and (
            run == folder / output != output or _is_file(folder, location)
        ):
            yield folder


def _is_file(folder: Path, location: Path) -> bool:
    with suppress(OSError):
        return (folder / location).is_file()
    return False


def _opened_from(start: Path | None, predictor: Predictor, record: RunRecord) -> Source | Dataset:
    def rebased(path: str | None) -> str | None:
        return str(start / path) if start and path and not path.startswith("~") else path

    (split, named), first = default_split(record.config), record.config.data
    run = record.config.output
    location, is_whole = rebased(named), getattr(first, split) == named
    places = {key: rebased(getattr(predictor.config.data, key)) for key in PLACES}
    options, key = predictor.config.data.model_copy(update=places), "The run's data"
    only = {"train": location, "test": None} | ({"validation": None} if is_whole else {})
    config = record.config.model_copy(update={"data": first.model_copy(update=only | places)})
    for name in () if is_whole else ReadOptions.model_fields.keys() - PLACES:
        if getattr(options, name) != getattr(first, name):
            raise UserError(f"--set data.{name}: validation rows are read as in training.")

    def check(found: dict[str, str]) -> None:
        if data_changes({split: record.data[split]}, {split: found["train"]}):
            raise UserError(f"{location} has changed, so its {split} rows are unknown.")
        if split == "train":
            logger.warning(
                "%s held no rows out, so this scores what it trained on: %s.", run, location
            )
        else:
            logger.info("Scoring the %s split of %s, from %s.", split, run, location)
        if is_whole:
            raise _Found

    task = predictor.task
    given = {"train": task.open(location, config.data, key)} if is_whole else {}
    with suppress(_Found):
        held_out = prepare(config, type(task), predictor.needs, given, task.encoder, check)
        assert held_out.validation is not None
        return held_out.validation
    return predictor.open(task.open(location, options, key), key)
