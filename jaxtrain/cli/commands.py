"""A function named for each command: it calls `api`, and prints the result."""

import json
import logging
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxtrain import api
from jaxtrain.config.load import load_config, parse_overrides
from jaxtrain.config.units import format_size
from jaxtrain.errors import UserError
from jaxtrain.reporting.advice import adapter_advice

logger = logging.getLogger(__name__)

_MOST_CLASSES = 30
_ENDINGS = {
    "finished": "Finished {reached}. The model is in {output}.",
    "early_stopped": "Stopped early {reached}. The model is in {output}.",
    "paused": "Paused by the time limit {reached}. The same command continues {output}.",
    "interrupted": "Interrupted {reached}. The same command continues {output}.",
}


def train(options: Namespace) -> int:
    started = time.monotonic()
    config = load_config(options.config, parse_overrides(options.set))
    try:
        run, signal = api.train_command(config, options.restart, started)
        _print_outcome(run.summary, config.output)
        if config.model.lora and not config.data.folds and (run.folder / "model").is_dir():
            print(adapter_advice(config.output))
    finally:
        if advice := api.drive_advice(config):
            print(advice)
    return 128 + signal if signal else 0


def _print_outcome(summary: Mapping[str, Any], output: str) -> None:
    if ending := _ENDINGS.get(summary.get("status", "")):
        reached = f"at step {summary['steps']:,}"
        if "folds" in summary:  # Its steps are all the folds' together.
            reached = f"with {len(summary['folds'])} folds done"
        print(ending.format(reached=reached, output=output))
        for fold in summary.get("folds", ()):
            title, figures = f"fold {fold['fold']}:", {k: fold[k] for k in fold if k != "fold"}
            print(f"{title:<12}{_figures(figures)}")
        for split in ("train", "validation", "test"):
            if summary.get(split):
                print(f"{split + ':':<12}{_figures(summary[split])}")


def sweep(options: Namespace) -> int:
    started, settings = time.monotonic(), parse_overrides(options.set)
    tries = parse_overrides(options.tries, "--try")
    keys = [*settings, *(each.partition("=")[0].strip() for each in options.tries)]
    if key := next((key for key in tries if keys.count(key) > 1), None):
        raise UserError(f"--try {key}: that key is given twice. List all its values in one --try.")
    config = load_config(options.config, settings)
    try:
        summary, signal = api.sweep(config, tries, options.restart, started)
        _print(options, summary, _sweep_lines(summary))
    finally:
        if advice := api.drive_advice(config):
            logger.info("%s", advice)
    return 128 + signal if signal else int(summary["status"] == "finished" and not summary["best"])


def _sweep_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    monitor, runs, best = summary["monitor"], summary["runs"], summary["best"]
    table = [[*runs[0]["settings"], monitor, "status"]]
    for run in runs:
        score = (run["validation"] or {}).get(monitor)
        shown = "-" if score is None else f"{score:.4g}"
        table.append([*map(str, run["settings"].values()), shown, run["status"]])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    if summary["status"] != "finished":
        so_far = f" The best so far is {best}" if best else ""
        yield f"The sweep is {summary['status']}. The same command continues it.{so_far}"
    elif best:
        yield f"Best: {best}"
    else:
        yield f"No run has a validation {monitor}. Try lower learning rates."


def evaluate(options: Namespace) -> None:
    if options.source and options.data:
        raise UserError("The data is named twice. Give SOURCE or --data, not both.")
    run, key = _load(options), "SOURCE" if options.source else "--data"
    split, metrics = api.evaluate(run, options.source or options.data, key)
    lines = [f"{split}: {_figures(metrics)}" if split else _figures(metrics)]
    classes = metrics.get("per_class", {})
    if len(classes) <= _MOST_CLASSES:
        width = max(map(len, classes), default=0)
        lines += [f"  {label:<{width}}  {_figures(figures)}" for label, figures in classes.items()]
    _print(options, {"split": split} | metrics, lines)


def predict(options: Namespace) -> None:
    runs = [_load(options, name) for name in (options.run, *options.others)]
    how = {name: getattr(options, name) for name in ("keep", "like", "features", "system")}
    rows = api.predict_to_file(runs, options.source, Path(options.out), **how)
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
    _print(options, result, result.pop("lines"))


def init(options: Namespace) -> None:
    api.write_config(options.data, options.target, options.out, parse_overrides(options.set))
    logger.info("Wrote %s. Train it with: jaxtrain train --config %s", options.out, options.out)


def devices(options: Namespace) -> None:
    found = api.describe_devices()
    lines = [
        f"Platform: {found['platform']}, {found['count']} x {found['kind']}",
        f"Native precisions: {', '.join(found['precisions'])}",
    ]
    for device in [*found["devices"], {"name": "host", **found["host_memory"]}]:
        readings = []
        if "bytes_in_use" in device:
            limit = f" of {format_size(device['bytes_limit'])}" if "bytes_limit" in device else ""
            readings.append(f"{format_size(device['bytes_in_use'])}{limit} in use")
        if "utilisation" in device:
            readings.append(f"{device['utilisation']:.0%} busy")
        lines.append(f"  {device['name']}  {', '.join(readings)}".rstrip())
    if gpu := found.get("unused_gpu"):
        lines.append(f'JAX cannot use this machine\'s {gpu}. Run: pip install "jax[cuda12]"')
    _print(options, found, lines)


def cache(options: Namespace) -> None:
    found = api.describe_cache(options.clear)
    lines = [found["folder"]] + [
        f"  {name:<12}{format_size(kind['bytes']):>10}  {kind['holds']} ({kind['entries']:,})"
        for name, kind in found["caches"].items()
    ]
    if options.clear:
        lines.append(f"Freed {format_size(found['freed_bytes'])}.")
    else:
        lines.append("`jaxtrain cache --clear` removes what can be made again.")
    if options.clear and any(kind["entries"] for kind in found["caches"].values()):
        lines.append("What is left is in use, or is a run of which Drive may have no whole copy.")
    _print(options, found, lines)


def report(options: Namespace) -> None:
    api.write_report(options.runs, options.out)
    logger.info("Wrote %s.", options.out)


def _load(options: Namespace, name: str | None = None) -> api.Run:
    factory = api.find_factory(options.factory) if options.factory else None
    task, settings = getattr(options, "task", None), parse_overrides(getattr(options, "set", []))
    return api.load(name or options.run, model=factory, task=task, settings=settings)


def _print(options: Namespace, result: Mapping[str, Any], lines: Iterable[str]) -> None:
    print(json.dumps(result, indent=2) if options.json else "\n".join(lines))


def _figures(figures: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4g}"
        for name, value in figures.items()
        if isinstance(value, int | float)
    )
