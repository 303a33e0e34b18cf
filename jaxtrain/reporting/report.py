"""A run, or several, as one HTML page that needs no network and runs no script."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtrain import atomic
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.reporting import run_sections
from jaxtrain.reporting.advice import advise
from jaxtrain.reporting.curves import Chart, Curves
from jaxtrain.reporting.metrics_file import Record, scores
from jaxtrain.reporting.rendering import render
from jaxtrain.reporting.run_files import RunFiles
from jaxtrain.reporting.wording import capitalised, metric_name, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_COMPARED = 10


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


def group_page(summary: Mapping[str, Any], folders: Mapping[str, Path]) -> str:
    """Of folds or a sweep: a table of the whole, then its runs, whose `folders` are by name."""
    ranks = {Path(row["run"]).name: rank for rank, row in enumerate(_ranked(summary))}
    names = sorted(folders, key=lambda name: ranks.get(name, 0))
    begun = [name for name in names if (folders[name] / "summary.json").is_file()]
    if not begun:
        raise UserError("None of these runs has begun, so there is nothing to report.")
    runs = [RunFiles(folders[name], name) for name in begun[:_MOST_COMPARED]]
    return render("group.html", runs=runs, about=run_sections, **_overview(summary))


def group_cell(summary: Mapping[str, Any]) -> str:
    """That table alone, for a notebook."""
    return render("group_cell.html", **_overview(summary))


def _overview(summary: Mapping[str, Any]) -> dict[str, Any]:
    """A title, a note and a table, whose first row is its header."""
    status = capitalised(summary.get("status", "running"))
    if "runs" in summary:
        results = [
            ([Path(row["run"]).name, row["status"].replace("_", " ")], row["validation"])
            for row in _ranked(summary)
        ]
        note = f"{status}. By validation {metric_name(summary['monitor'])}, the best comes first."
        return {"title": "Sweep", "note": note, "rows": _table(["Run", "Status"], results)}
    wholes = (["Out of fold"], summary.get("validation")), (["Test, averaged"], summary.get("test"))
    results = [whole for whole in wholes if whole[1]]
    for fold in summary.get("folds", ()):
        results.append(([f"Fold {fold['fold']}"], {k: fold[k] for k in fold if k != "fold"}))
    note = (
        f"{status}. Out of fold, each row is predicted by the one model that did not train on it."
    )
    return {"title": "Folds", "note": note, "rows": _table([""], results)}


def _ranked(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    def rank(row: dict[str, Any]) -> tuple[bool, float]:
        score = (row["validation"] or {}).get(summary["monitor"])
        return score is None, (score or 0) * (-1 if summary["maximize"] else 1)

    return sorted(summary.get("runs", ()), key=rank)


def _table(header: list[str], results: Sequence[tuple[list[str], Any]]) -> list[list[str]]:
    found = [scores(figures or {}) for _, figures in results]
    keys = dict.fromkeys(key for figures in found for key in figures)
    rows = [
        cells + [number(figures[key]) if key in figures else "" for key in keys]
        for (cells, _), figures in zip(results, found, strict=True)
    ]
    return [header + [capitalised(metric_name(key)) for key in keys], *rows]
