"""A run, or several, as one HTML page that needs no network and runs no script."""

import functools
import io
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.reporting import class_sections
from jaxtrain.reporting import run_sections as parts
from jaxtrain.reporting.advice import advise
from jaxtrain.reporting.charts import swatch
from jaxtrain.reporting.curves import Curves
from jaxtrain.reporting.markup import Html, table, tag
from jaxtrain.reporting.metrics_file import Record, replace_file, scores
from jaxtrain.reporting.run_files import RunFiles
from jaxtrain.reporting.wording import capitalised, duration, metric_name, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Even markup that slipped through escaping could then run and fetch nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(folders: Sequence[Path], out: Path) -> None:
    """Writes one run's page, or one that overlays several."""
    out = Path(out)
    if not folders:
        raise UserError("A report needs a run. Give one or more run folders.")
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file for the report, such as report.html.")
    runs = _open(folders)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{', '.join(run.name for run in runs)} · jaxtrain"),
        _style("parts.css", "page.css"),
    )
    sections = _one_run(runs[0]) if len(runs) == 1 else _comparison(runs)
    page = tag("html", head, tag("body", tag("main", *sections, class_="jaxtrain")), lang="en")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, f"<!doctype html>\n{page}\n".encode(errors="replace"))
    except OSError as error:
        raise JaxtrainError(f"Cannot write {out}: {error.strerror or error}.") from error


def run_html(folder: str | Path) -> str:
    """A run's scores and curves, for a notebook cell."""
    [run] = _open([Path(folder)])
    title = tag("p", tag("b", run.name), " · ", _subtitle(run))
    curves = parts.curves([run], run.curves.score_names()[:2])
    content = (_style("parts.css"), title, parts.score_table(run), curves)
    return str(tag("div", *content, class_="jaxtrain"))


def plot(records: Sequence[Record]) -> "Figure":
    """Train and validation curves of each score, and the learning rate."""
    from matplotlib.figure import Figure  # Not pyplot, which would keep every figure alive.

    curves = Curves(records)
    keys = [key for key in (*curves.score_names(), "learning_rate") if curves.lines(key)]
    if not keys:
        raise UserError("This run has no records to plot yet. Train it for longer.")
    columns = 2 if len(keys) == 4 else min(3, len(keys))
    rows = -(-len(keys) // columns)
    figure = Figure(figsize=(4.4 * columns, 3.2 * rows), layout="constrained")
    for index, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows, columns, index, xlabel="epoch")
        axes.set_title(capitalised(metric_name(key)), parse_math=False)
        for line in curves.lines(key):
            marker = "." if line.marked or len(line.points) == 1 else None
            xs, ys = zip(*line.points, strict=True)
            axes.plot(xs, ys, label=line.name, color=line.colour, marker=marker)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    # A notebook knows how to show a figure only once pyplot has been used.
    vars(figure)["_repr_png_"] = functools.partial(_png, figure)
    return figure


def _png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def _open(folders: Sequence[Path]) -> list[RunFiles]:
    """Names each run by as much of its path as tells it from the others."""
    paths = [Path(os.path.normpath(Path(folder).absolute())) for folder in folders]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    return [RunFiles(path, name) for path, name in zip(paths, names, strict=True)]


def _one_run(run: RunFiles) -> list[Html | None]:
    runs = [run]
    split = "validation" if run.results("validation") else "test"
    results = run.results(split)
    classes = (
        class_sections.confusion(results, run.get("labels")),
        class_sections.per_class(results),
    )
    advice = [tag("li", line) for line in advise(run.summary, run.records)]
    keys = [*run.curves.score_names(), "learning_rate"]
    return [
        tag("header", tag("h1", run.name), tag("p", _subtitle(run))),
        _headlines(run),
        _section("Advice", tag("ul", *advice, class_="advice") if advice else None),
        _section("Curves", parts.curves(runs, keys)),
        _section("Scores", parts.score_table(run)),
        _section(f"Classes, on {split}", _grid(*classes)),
        _section("Most confident mistakes", class_sections.mistakes(run.mistakes)),
        _section("Where the time went", parts.time_bars(runs)),
        _grid(
            _section("Run", parts.side_by_side(runs, parts.facts(runs, parts.OUTCOME))),
            _section("Speed", parts.side_by_side(runs, parts.speed(runs))),
            _section("Hardware", parts.side_by_side(runs, parts.facts(runs, parts.HARDWARE))),
            _section("Memory", parts.side_by_side(runs, parts.facts(runs, parts.MEMORY))),
        ),
        _section("Accelerator", parts.system_curves(runs)),
        _section("Config", _settings(run.settings)),
    ]


def _comparison(runs: list[RunFiles]) -> list[Html | None]:
    legend = [swatch(parts.colour(index), run.name) for index, run in enumerate(runs)]
    keys = dict.fromkeys(key for run in runs for key in run.curves.score_names())
    curves = parts.curves(runs, [*keys, "learning_rate"])
    note = tag("p", "Marked lines are validation; the others are training.", class_="note")
    differing = parts.differing_settings(runs)
    shared = {k: v for k, v in runs[0].settings.items() if k not in (*dict(differing), "output")}
    results = [*parts.held_out_scores(runs), *parts.facts(runs, parts.OUTCOME)]
    costs = [*parts.speed(runs), *parts.facts(runs, {**parts.MEMORY, **parts.HARDWARE})]
    return [
        tag("header", tag("h1", f"{len(runs)} runs compared"), tag("p", *legend, class_="legend")),
        _section("Settings that differ", parts.side_by_side(runs, differing) or tag("p", "None.")),
        _section("Curves", curves, curves and note),
        _section("Results", parts.side_by_side(runs, results)),
        _section("Speed, memory and hardware", parts.side_by_side(runs, costs)),
        _section("Where the time went", parts.time_bars(runs)),
        _section("Accelerator", parts.system_curves(runs)),
        _section("Shared settings", _settings(shared)),
    ]


def _subtitle(run: RunFiles) -> str:
    status = capitalised((run.get("status") or "running").replace("_", " "))
    steps = run.get("steps") or run.last("train").get("step", 0)
    model = (run.settings.get(f"model.{key}") for key in ("pretrained", "name", "factory"))
    kind = run.get("devices.kind")
    details = [
        f"{status} at step {steps:,}",
        next(filter(None, model), None),
        run.settings.get("data.train"),
        kind and f"{run.get('devices.count') or 1} \N{MULTIPLICATION SIGN} {kind}",
    ]
    return " · ".join(filter(None, details))


def _headlines(run: RunFiles) -> Html | None:
    """The figures that a reader looks for first."""
    tiles = []
    for split in [s for s in ("validation", "test") if run.results(s)] or ["train"]:
        results = scores(run.results(split))
        # The monitored score, unless that is the loss and there is one with a plainer meaning.
        keys = sorted(results, key=lambda key: (key == "loss", key != run.get("monitor")))
        tiles += [(f"{split.title()} {metric_name(k)}", number(results[k])) for k in keys[:1]]
        if not tiles[1:] and "loss" in keys[1:]:
            tiles.append((f"{split.title()} loss", number(results["loss"])))
    if run.get("examples_per_second"):
        tiles.append(("Examples per second", number(run.get("examples_per_second"))))
    if run.get("seconds.total"):
        tiles.append(("Total time", duration(run.get("seconds.total"))))
    cards = [tag("div", tag("span", name), tag("b", value)) for name, value in tiles]
    return tag("div", *cards, class_="tiles") if cards else None


def _settings(settings: dict[str, str]) -> Html | None:
    rows = list(settings.items())
    half = (len(rows) + 1) // 2
    return _grid(*(table(None, part, "settings") for part in (rows[:half], rows[half:]) if part))


def _section(title: str, *content: Html | None) -> Html | None:
    return tag("section", tag("h2", title), *content) if any(content) else None


def _grid(*cells: Html | None) -> Html | None:
    return tag("div", *cells, class_="grid") if any(cells) else None


def _style(*names: str) -> Html:
    folder = resources.files("jaxtrain.reporting")
    return tag("style", Html("".join((folder / name).read_text("utf-8") for name in names)))
