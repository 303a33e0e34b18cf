"""The parts of a report that describe runs. Each takes one run, or several to set side by side."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxtrain.config.units import format_size
from jaxtrain.reporting.charts import figure, swatch
from jaxtrain.reporting.curves import COLOURS, MOST_POINTS, SPLITS, Line
from jaxtrain.reporting.markup import Html, table, tag
from jaxtrain.reporting.metrics_file import scores
from jaxtrain.reporting.run_files import RunFiles
from jaxtrain.reporting.wording import capitalised, duration, metric_name, number

Runs = Sequence[RunFiles]
Rows = Sequence[tuple[str, Sequence[Any]]]
Facts = Mapping[str, tuple[str, Callable[[Any], str]]]

_percent = "{:.0%}".format
_PHASES = {
    "train": ("Training", COLOURS[0]),
    "data_wait": ("Waiting for data", COLOURS[1]),
    "evaluate": ("Evaluating", COLOURS[2]),
    "compile": ("Compiling", COLOURS[4]),
    "checkpoint": ("Saving", COLOURS[3]),
    "other": ("Start-up and other", "#aab2c0"),
}
OUTCOME: Facts = {
    "Status": ("status", lambda status: status.replace("_", " ")),
    "Steps": ("steps", number),
    "Best step": ("best_step", number),
    "Continued from step": ("resumed_from", number),
    "Training examples": ("train.examples", number),
    "Parameters": ("parameters.total", number),
    "Trainable": ("parameters.trainable", number),
}
SPEED: Facts = {
    "Total time": ("seconds.total", duration),
    "Examples per second": ("examples_per_second", number),
    "Tokens per second": ("tokens_per_second", number),
    "FLOP utilisation": ("flops_utilisation", "{:.1%}".format),
    "Accelerator busy": ("system.accelerator_utilisation", _percent),
    "CPU busy": ("system.cpu_utilisation", _percent),
}
MEMORY: Facts = {
    "Planned per device": ("plan.peak_bytes", format_size),
    "Peak per device": ("system.accelerator_bytes", format_size),
    "Limit per device": ("devices.memory_limit", format_size),
    "Peak host RAM": ("system.ram_bytes", format_size),
}
HARDWARE: Facts = {
    "Device": ("devices.kind", str),
    "Device count": ("devices.count", number),
    "Precision": ("plan.precision", str),
    "Sharding": ("plan.sharding", str),
    "Microbatch": ("plan.microbatch_size", number),
    "Rematerialisation": ("plan.remat", lambda remat: "on" if remat else "off"),
}


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def facts(runs: Runs, wanted: Facts) -> Rows:
    return [
        (name, [None if run.get(path) is None else show(run.get(path)) for run in runs])
        for name, (path, show) in wanted.items()
    ]


def speed(runs: Runs) -> Rows:
    per_epoch = [seconds and duration(seconds) for seconds in map(RunFiles.seconds_per_epoch, runs)]
    return [("Time per epoch", per_epoch), *facts(runs, SPEED)]


def held_out_scores(runs: Runs) -> Rows:
    """Validation and test scores, or the training ones of runs that have neither."""
    rows: list[tuple[str, Sequence[Any]]] = []
    for split in ("validation", "test", "train"):
        results = [scores(run.results(split)) for run in runs]
        for key in dict.fromkeys(key for result in results for key in result):
            cells = [number(result[key]) if key in result else None for result in results]
            rows.append((f"{split.title()} {metric_name(key)}", cells))
        if split == "test" and all(run.results("validation") or run.get("test") for run in runs):
            break
    return rows


def differing_settings(runs: Runs) -> Rows:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output")
    rows = [(key, [run.settings.get(key, "unset") for run in runs]) for key in keys]
    return [(key, values) for key, values in rows if len(set(values)) > 1]


def side_by_side(runs: Runs, rows: Rows) -> Html | None:
    """A column per run. A row that no run has is left out."""
    body = [[name, *cells] for name, cells in rows if any(cell is not None for cell in cells)]
    names = ["", *(swatch(colour(index), run.name) for index, run in enumerate(runs))]
    return table(names if len(runs) > 1 else None, body, "figures even") if body else None


def score_table(run: RunFiles) -> Html | None:
    """A row per split and a column per score."""
    results = {split: run.results(split) for split in ("train", "validation", "test")}
    keys = dict.fromkeys(key for result in results.values() for key in scores(result))
    rows = [
        [split.title(), *(number(result[k]) if k in result else None for k in (*keys, "examples"))]
        for split, result in results.items()
        if result
    ]
    header = ["", *(capitalised(metric_name(key)) for key in keys), "Examples"]
    return table(header, rows, "figures") if keys else None


def curves(runs: Runs, keys: Sequence[str]) -> Html | None:
    figures = []
    for key in keys:
        lines = runs[0].curves.lines(key) if len(runs) == 1 else _overlaid(runs, key)
        if lines:
            legend = len(runs) == 1 and key != "learning_rate"
            figures.append(figure(lines, capitalised(metric_name(key)), legend=legend))
    return tag("div", *figures, class_="grid") if figures else None


def _overlaid(runs: Runs, key: str) -> list[Line]:
    """A colour per run, with its training curve faint behind its validation curve."""
    lines = []
    for index, run in enumerate(runs):
        own = run.curves.lines(key)
        for line in own:
            faint = len(own) == len(SPLITS) and not line.marked
            lines.append(line._replace(name=run.name, colour=colour(index), faint=faint))
    return sorted(lines, key=lambda line: not line.faint)


def system_curves(runs: Runs) -> Html | None:
    figures = []
    for key, title, unit in (
        ("accelerator_utilisation", "Accelerator busy (%)", 0.01),
        ("accelerator_bytes", "Memory per device (GB)", 1e9),
    ):
        lines = []
        for index, run in enumerate(runs):
            points = [(s["step"], s[key] / unit) for s in run.samples if s.get(key) is not None]
            if len(points) > 1:
                stride = math.ceil(len(points) / MOST_POINTS)
                lines.append(Line(run.name, points[::stride], colour(index)))
        if lines:
            figures.append(figure(lines, title, "step", legend=False))
    return tag("div", *figures, class_="grid") if figures else None


def time_bars(runs: Runs) -> Html | None:
    """Where the time went, with every run on the same scale."""
    spent = [_phases(run) for run in runs]
    longest = max(sum(phases.values()) for phases in spent)
    if not longest:
        return None
    bars = []
    for run, phases in zip(runs, spent, strict=True):
        parts = [
            tag(
                "i",
                title=f"{_PHASES[key][0]}: {duration(seconds)}",
                style=f"width:{seconds / longest:.2%};background:{_PHASES[key][1]}",
            )
            for key, seconds in phases.items()
        ]
        bars += [tag("div", run.name) if len(runs) > 1 else None, tag("div", *parts, class_="bar")]
    legend = [
        swatch(paint, f"{name} {duration(spent[0][key])}" if len(runs) == 1 else name)
        for key, (name, paint) in _PHASES.items()
        if any(key in phases for phases in spent)
    ]
    return tag("div", *bars, tag("div", *legend, class_="legend"))


def _phases(run: RunFiles) -> dict[str, float]:
    seconds = {key: run.get(f"seconds.{key}") or 0 for key in _PHASES}
    seconds["other"] = (run.get("seconds.total") or 0) - sum(seconds.values())
    return {key: value for key, value in seconds.items() if value > 0}
