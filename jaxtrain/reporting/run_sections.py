"""What a report says of one run, or of several side by side. The templates lay it out."""

import heapq
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxtrain.config.schema import TEXT_METRICS
from jaxtrain.config.units import format_size
from jaxtrain.reporting.curves import COLOURS, MOST_POINTS, SPLITS, Chart, Line
from jaxtrain.reporting.metrics_file import Record, is_number, scores
from jaxtrain.reporting.run_files import RunFiles
from jaxtrain.reporting.wording import capitalised, duration, metric_name, number, shortened

MOST_CLASSES = 20
MOST_MISTAKES = 24

Runs = Sequence[RunFiles]
Rows = Sequence[tuple[str, Sequence[Any]]]
Table = list[Sequence[Any]]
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
    "Continued from step": ("resumed_from", number),
    "Training examples": ("train.examples", number),
    "Parameters": ("parameters.total", number),
    "Trainable": ("parameters.trainable", number),
    "Best step": ("best_step", number),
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


def subtitle(run: RunFiles) -> str:
    status = capitalised((run.get("status") or "running").replace("_", " "))
    steps = run.get("steps") or run.last("train").get("step", 0)
    reached = max((record["step"] for record in run.records), default=0)
    is_past_save = run.get("status") == "failed" and 0 < (run.get("steps") or 0) < reached
    place = f"after step {reached:,}, last saved at" if is_past_save else "at"
    model = (run.settings.get(f"model.{key}") for key in ("pretrained", "name", "factory"))
    kind = run.get("devices.kind")
    details = [
        f"{status} {place} step {steps:,}",
        next(filter(None, model), None),
        run.settings.get("data.train"),
        kind and f"{run.get('devices.count') or 1} \N{MULTIPLICATION SIGN} {kind}",
    ]
    return " · ".join(filter(None, details))


def headlines(run: RunFiles) -> list[tuple[str, str]]:
    """The figures that a reader looks for first."""
    tiles = []
    for split in [s for s in ("validation", "test") if run.results(s)] or ["train"]:
        results = scores(run.results(split))
        # The monitored score, unless that is the loss and there is one with a plainer meaning.
        keys = sorted(
            results,
            key=lambda key: (key == "loss", key != run.get("monitor"), key not in TEXT_METRICS),
        )
        tiles += [(f"{split.title()} {metric_name(k)}", number(results[k])) for k in keys[:1]]
        if not tiles[1:] and "loss" in keys[1:]:
            tiles.append((f"{split.title()} loss", number(results["loss"])))
    if run.get("examples_per_second"):
        tiles.append(("Examples per second", number(run.get("examples_per_second"))))
    if run.get("seconds.total"):
        tiles.append(("Total time", duration(run.get("seconds.total"))))
    return tiles


def facts(runs: Runs, wanted: Facts) -> Rows:
    return _known(
        (name, [None if run.get(path) is None else show(run.get(path)) for run in runs])
        for name, (path, show) in wanted.items()
    )


def _known(rows: Iterable[tuple[str, Sequence[Any]]]) -> Rows:
    return [(name, cells) for name, cells in rows if any(cell is not None for cell in cells)]


def outcome(runs: Runs) -> Rows:
    return _known([*facts(runs, OUTCOME), ("Best chosen by", list(map(_criterion, runs)))])


def _criterion(run: RunFiles) -> str | None:
    if run.get("best_step") is None or not run.get("monitor"):
        return None
    # An older summary does not say which way is better.
    direction = {True: "highest ", False: "lowest "}.get(run.get("maximize"), "")
    return direction + metric_name(run.get("monitor"))


def speed(runs: Runs) -> Rows:
    per_epoch = [seconds and duration(seconds) for seconds in map(RunFiles.seconds_per_epoch, runs)]
    return _known([("Time per epoch", per_epoch), *facts(runs, SPEED)])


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


def shared_settings(runs: Runs) -> list[tuple[str, str]]:
    left_out = (*dict(differing_settings(runs)), "output")
    return [(key, value) for key, value in runs[0].settings.items() if key not in left_out]


def score_table(run: RunFiles) -> Table:
    """A header, then a row per split with a column per score."""
    results = {split: run.results(split) for split in ("train", "validation", "test")}
    keys = dict.fromkeys(key for result in results.values() for key in scores(result))
    names = {split: split.title() for split in results}
    if run.get("status") == "failed" or run.get("model_step") not in (None, run.get("steps")):
        names["train"] = "Train, at the end"  # The other rows are of the model that was kept.
    rows = [
        [names[split], *(number(result[k]) if k in result else None for k in (*keys, "examples"))]
        for split, result in results.items()
        if result
    ]
    header = ["", *(capitalised(metric_name(key)) for key in keys), "Examples"]
    return [header, *rows] if keys else []


def curves(runs: Runs, keys: Sequence[str] | None = None) -> list[Chart]:
    """Of every score and the learning rate, unless `keys` are given."""
    if keys is None:
        keys = [*(key for run in runs for key in run.curves.score_names()), "learning_rate"]
    charts = []
    for key in dict.fromkeys(keys):
        if lines := runs[0].curves.lines(key) if len(runs) == 1 else _overlaid(runs, key):
            legend = len(runs) == 1 and key != "learning_rate"
            charts.append(Chart(capitalised(metric_name(key)), lines, legend=legend))
    return charts


def _overlaid(runs: Runs, key: str) -> list[Line]:
    """A colour per run, with its training curve faint behind its validation curve."""
    lines = []
    for index, run in enumerate(runs):
        own = run.curves.lines(key)
        for line in own:
            faint = len(own) == len(SPLITS) and not line.marked
            lines.append(line._replace(name=run.name, colour=colour(index), faint=faint))
    return sorted(lines, key=lambda line: not line.faint)


def system_curves(runs: Runs) -> list[Chart]:
    charts = []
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
            charts.append(Chart(title, lines, "step"))
    return charts


class Phase(NamedTuple):
    name: str
    colour: str
    seconds: list[float]
    widths: list[float]
    """For each run, as a share of the longest."""


def phases(runs: Runs) -> list[Phase]:
    """Where the time went."""
    spent = [{key: run.get(f"seconds.{key}") or 0 for key in _PHASES} for run in runs]
    for run, own in zip(runs, spent, strict=True):
        own["other"] = max(0, (run.get("seconds.total") or 0) - sum(own.values()))
    longest = max(sum(own.values()) for own in spent)
    return [
        Phase(name, paint, seconds, [value / longest for value in seconds])
        for key, (name, paint) in _PHASES.items()
        if any(seconds := [own[key] for own in spent])
    ]


def class_names(results: Record, labels: Sequence[Any] | None) -> list[str]:
    """Of the confusion matrix's rows."""
    size = len(results["confusion_matrix"])
    choices = (labels or [], list(results.get("per_class") or {}), range(size))
    return [str(name) for name in next(choice for choice in choices if len(choice) == size)]


def worst_pairs(matrix: Sequence[Sequence[int]], names: Sequence[str]) -> Table:
    """A header and the largest errors, for a matrix that is too big to read."""
    errors = (
        (count, true, predicted)
        for true, row in enumerate(matrix)
        for predicted, count in enumerate(row)
        if count and true != predicted
    )
    worst = heapq.nlargest(MOST_CLASSES, errors, key=lambda error: error[0])
    rows = [(shortened(names[t], 30), shortened(names[p], 30), number(n)) for n, t, p in worst]
    return [("True", "Predicted", "Examples"), *rows]


def per_class(figures_by_class: Mapping[str, Record]) -> Table:
    """A header and a row per class, or for the weakest where there are many."""
    classes = list(figures_by_class.items())
    if len(classes) > MOST_CLASSES:
        present = [item for item in classes if item[1].get("examples") != 0]
        classes = sorted(present, key=lambda item: item[1].get("f1") or 0)[:MOST_CLASSES]
    rows = [
        [
            shortened(name, 30),
            *(_share(figures.get(key)) for key in ("precision", "recall", "f1")),
            number(figures.get("examples")),
        ]
        for name, figures in classes
    ]
    return [("Class", "Precision", "Recall", "F1", "Examples"), *rows]


def _share(value: Any) -> str:
    return f"{value:.3f}" if is_number(value) else "n/a"


def is_base64(image: Any) -> bool:
    return isinstance(image, str) and bool(re.fullmatch(r"[A-Za-z0-9+/=\s]+", image))


def path_ending(place: Any) -> str:
    """A path's last folder and its file, which are what tell one example from the next."""
    return "/".join(str(place).split("/")[-2:])
