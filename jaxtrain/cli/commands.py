"""A function named for each command: it calls `api`, and prints the result."""

import json
import logging
import time
from argparse import Namespace
from pathlib import Path

from jaxtrain import api
from jaxtrain.cli import printing
from jaxtrain.config.load import load_config, parse_overrides
from jaxtrain.errors import UserError

logger = logging.getLogger(__name__)


def train(options: Namespace) -> int:
    started = time.monotonic()
    config = load_config(options.config, parse_overrides(options.set))
    try:
        run, signal = api.train_command(config, options.restart, started)
        printing.outcome(run.summary, config.output)
    finally:
        if advice := api.drive_advice(config):
            print(advice)
    return 128 + signal if signal else 0


def sweep(options: Namespace) -> int:
    started, settings = time.monotonic(), parse_overrides(options.set)
    tries = parse_overrides(options.tries, "--try")
    keys = [*settings, *(each.partition("=")[0].strip() for each in options.tries)]
    if key := next((key for key in tries if keys.count(key) > 1), None):
        raise UserError(f"--try {key}: that key is given twice. List all its values in one --try.")
    config = load_config(options.config, settings)
    try:
        summary, signal = api.sweep(config, tries, options.restart, started)
        print(json.dumps(summary, indent=2) if options.json else printing.sweep(summary))
    finally:
        if advice := api.drive_advice(config):
            logger.info("%s", advice)
    return 128 + signal if signal else int(summary["status"] == "finished" and not summary["best"])


def evaluate(options: Namespace) -> None:
    if options.source and options.data:
        raise UserError("The data is named twice. Give SOURCE or --data, not both.")
    run, key = _load(options), "SOURCE" if options.source else "--data"
    data = options.source or options.data
    metrics = run.evaluate(data and api.open_data(run, data, key))
    print(json.dumps(metrics, indent=2) if options.json else printing.metrics(metrics))


def predict(options: Namespace) -> None:
    runs = [_load(options, name) for name in (options.run, *options.others)]
    rows = api.predict_to_file(
        runs, options.source, Path(options.out), options.keep, options.like, options.features
    )
    logger.info("Wrote %s predictions to %s.", f"{rows:,}", options.out)


def generate(options: Namespace) -> None:
    if "generation.max_new_tokens" in parse_overrides(options.set):
        raise UserError("--set generation.max_new_tokens is for files. Use --max-new-tokens.")
    names = ("system", "max_new_tokens", "temperature", "top_k", "top_p", "seed")
    sampling = {name: getattr(options, name) for name in names}
    print(_load(options).generate(options.prompt, **sampling))


def export(options: Namespace) -> None:
    _load(options).export(options.out, options.format, type=options.type)
    logger.info("Wrote %s.", options.out)


def push(options: Namespace) -> None:
    print(api.load(options.run).push(options.repository, public=options.public))


def plan(options: Namespace) -> None:
    result = api.plan(load_config(options.config, parse_overrides(options.set)), options.target)
    lines = result.pop("lines")
    print(json.dumps(result, indent=2) if options.json else "\n".join(lines))


def init(options: Namespace) -> None:
    api.write_config(options.data, options.target, options.out, parse_overrides(options.set))
    logger.info("Wrote %s. Train it with: jaxtrain train --config %s", options.out, options.out)


def devices(options: Namespace) -> None:
    found = api.describe_devices()
    print(json.dumps(found, indent=2) if options.json else printing.devices(found))


def cache(options: Namespace) -> None:
    found = api.describe_cache(options.clear)
    print(json.dumps(found, indent=2) if options.json else printing.cache(found, options.clear))


def report(options: Namespace) -> None:
    api.write_report(options.runs, options.out)
    logger.info("Wrote %s.", options.out)


def _load(options: Namespace, name: str | None = None) -> api.Run:
    factory = api.find_factory(options.factory) if options.factory else None
    task, settings = getattr(options, "task", None), parse_overrides(getattr(options, "set", []))
    return api.load(name or options.run, model=factory, task=task, settings=settings)
