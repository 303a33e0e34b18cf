"""A run, or several, as one HTML page that needs no network and runs no script."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtrain import atomic
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.reporting import run_sections
from jaxtrain.reporting.advice import advise
from jaxtrain.reporting.curves import Chart, Curves
from jaxtrain.reporting.metrics_file import Record
from jaxtrain.reporting.rendering import render
from jaxtrain.reporting.run_files import RunFiles
from jaxtrain.reporting.wording import capitalised, metric_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_report(folders: Sequence[Path], out: Path) -> None:
    """Writes one run's page, or one that overlays several."""
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file for the report, such as report.html.")
    runs = _open(folders)
    if len(runs) == 1:
        advice = advise(runs[0].summary, runs[0].records)
        page = render("run.html", runs=runs, about=run_sections, advice=advice)
    else:
        page = render("comparison.html", runs=runs, about=run_sections)
    try:
        atomic.write_bytes(out, page.encode(errors="replace"))
    except OSError as error:
        raise JaxtrainError(f"Cannot write {out}: {error.strerror or error}.") from error


def run_html(folder: str | Path) -> str:
    """A run's scores, curves and sample answers, for a notebook cell."""
    [run] = _open([Path(folder)])
    return render("cell.html", run=run, about=run_sections)


def plot(records: Sequence[Record]) -> "Figure":
    """Train and validation curves of each score, and the learning rate."""
    from jaxtrain.reporting.charts import side_by_side

    curves = Curves(records)
    charts = [
        Chart(capitalised(metric_name(key)), lines)
        for key in (*curves.score_names(), "learning_rate")
        if (lines := curves.lines(key))
    ]
    if not charts:
        raise UserError("This run has no records to plot yet. Train it for longer.")
    return side_by_side(charts)


def _open(folders: Sequence[Path]) -> list[RunFiles]:
    """Names each run by as much of its path as tells it from the others."""
    paths = [Path(os.path.normpath(Path(folder).absolute())) for folder in folders]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    runs = [RunFiles(path, name) for path, name in zip(paths, names, strict=True)]
    own = Path(str(runs[0].settings.get("output"))).name
    if len(runs) == 1 and re.fullmatch(rf"{re.escape(own)}-[0-9a-f]{{12}}", runs[0].name):
        runs[0].name = own  # The folder is the local copy of a run on Drive.
    return runs
