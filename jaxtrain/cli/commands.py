"""A function for each command. Each imports what it needs, so mistakes are reported at once."""

import json
import logging
import time
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtrain.cli import printing
from jaxtrain.config.load import load_config, parse_overrides
from jaxtrain.config.reading import ReadOptions
from jaxtrain.errors import UserError, did_you_mean
from jaxtrain.reporting.console import show_messages
from jaxtrain.run.request import Request

if TYPE_CHECKING:
    from jaxtrain.data.source import Source
    from jaxtrain.run.saved import Run

logger = logging.getLogger(__name__)


def dispatch(options: Namespace) -> int:
    show_messages()
    commands = (train, evaluate, predict, generate, export, plan, init, devices, report)
    return {command.__name__: command for command in commands}[options.command](options) or 0


def train(options: Namespace) -> int:
    started = time.monotonic()
    config = load_config(options.config, parse_overrides(options.set))
    from jaxtrain.run.command import train_request
    from jaxtrain.run.summary import read_summary

    folder, signal = train_request(Request(config, restart=options.restart, started=started))
    printing.outcome(read_summary(folder), config.output)
    return 128 + signal if signal else 0


def evaluate(options: Namespace) -> None:
    run = _load(options)
    metrics = run.evaluate(options.data and _open(options.data, "--data", run.folder, options.set))
    print(json.dumps(metrics, indent=2) if options.json else printing.metrics(metrics))


def predict(options: Namespace) -> None:
    from jaxtrain.checkpoints.locate import locate_run
    from jaxtrain.data.predictions import check_request, write_predictions
    from jaxtrain.run.saved import model_folder
    from jaxtrain.run.saved_model import SavedModel

    folder = locate_run(options.run)
    saved = SavedModel(model_folder(folder), _factory(options), None)
    source, encoder = _open(options.source, "SOURCE", folder, options.set), saved.encoder
    names = {"labels": encoder.labels, "target_names": encoder.target_names}
    check_request(options.out, source, options.keep, options.like, **names)  # type: ignore[arg-type]
    predictions = saved.predict(source, features=options.features)
    write_predictions(options.out, source, predictions, keep=options.keep, like=options.like)
    logger.info("Wrote %s predictions to %s.", f"{len(source):,}", options.out)


def generate(options: Namespace) -> None:
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
    print(
        _load(options).generate(options.prompt, **{name: getattr(options, name) for name in names})
    )


def export(options: Namespace) -> None:
    _load(options).export(options.out, options.format)
    logger.info("Wrote %s.", options.out)


def plan(options: Namespace) -> None:
    config = load_config(options.config, parse_overrides(options.set))
    from jaxtrain.run.dry_run import plan_for, plan_here

    result = plan_for(config, options.target) if options.target else plan_here(config)
    lines = result.pop("lines")
    print(json.dumps(result, indent=2) if options.json else "\n".join(lines))


def init(options: Namespace) -> None:
    from jaxtrain.checkpoints.atomic import write_text
    from jaxtrain.data.suggest import suggest_config

    if options.out.exists():
        raise UserError(
            f"--out: {options.out} already exists. Name a new file, or delete that one."
        )
    write_text(
        options.out, suggest_config(options.data, options.target, f"runs/{options.out.stem}")
    )
    logger.info("Wrote %s. Train it with: jaxtrain train --config %s", options.out, options.out)


def devices(options: Namespace) -> None:
    from jaxtrain.hardware.devices import device_report

    found = device_report()
    print(json.dumps(found, indent=2) if options.json else printing.devices(found))


def report(options: Namespace) -> None:
    from jaxtrain.checkpoints.locate import locate_run
    from jaxtrain.reporting.report import write_report

    write_report([locate_run(run) for run in options.runs], Path(options.out))
    logger.info("Wrote %s.", options.out)


def _open(location: str, key: str, run: Path, settings: list[str]) -> "Source":
    """A source, read as the run's own were unless `settings` say otherwise."""
    from jaxtrain.data.sources import open_source
    from jaxtrain.run.model_folder import ModelCard
    from jaxtrain.run.saved import model_folder

    overrides, allowed = (
        parse_overrides(settings),
        [f"data.{name}" for name in ReadOptions.model_fields],
    )
    for name in overrides.keys() - allowed:
        raise UserError(
            f"--set {name}: only how a file is read can change. {did_you_mean(name, allowed)}"
        )
    config = load_config(ModelCard.read(model_folder(run)).config(), overrides)
    return open_source(location, config.data, key=key)


def _factory(options: Namespace) -> Any:
    from jaxtrain.run.origins import import_factory

    return import_factory(options.factory) if options.factory else None


def _load(options: Namespace) -> "Run":
    from jaxtrain.run.api import load

    return load(options.run, model=_factory(options))
