"""The page of a run with folds, or of a sweep: one table of the whole, then the runs compared."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.errors import UserError
from jaxtrain.reporting import run_sections
from jaxtrain.reporting.metrics_file import scores
from jaxtrain.reporting.rendering import render
from jaxtrain.reporting.run_files import RunFiles
from jaxtrain.reporting.wording import capitalised, metric_name, number

_MOST_COMPARED = 10


class Overview(NamedTuple):
    title: str
    note: str
    rows: list[list[str]]
    """The first is the header."""


def group_page(summary: Mapping[str, Any], folders: Mapping[str, Path]) -> str:
    """`folders` are those of the runs that have begun, by name."""
    ranks = {Path(row["run"]).name: rank for rank, row in enumerate(_ranked(summary))}
    names = sorted(folders, key=lambda name: ranks.get(name, 0))
    begun = [name for name in names if (folders[name] / "summary.json").is_file()]
    if not begun:
        raise UserError("None of these runs has begun, so there is nothing to report.")
    runs = [RunFiles(folders[name], name) for name in begun[:_MOST_COMPARED]]
    return render("group.html", runs=runs, about=run_sections, overview=_overview(summary))


def group_cell(summary: Mapping[str, Any]) -> str:
    """The table alone, for a notebook."""
    return render("group_cell.html", overview=_overview(summary))


def _overview(summary: Mapping[str, Any]) -> Overview:
    status = capitalised(summary.get("status", "running"))
    if "runs" in summary:
        results = [
            ([Path(row["run"]).name, row["status"].replace("_", " ")], row["validation"])
            for row in _ranked(summary)
        ]
        note = f"{status}. By validation {metric_name(summary['monitor'])}, the best comes first."
        return Overview("Sweep", note, _table(["Run", "Status"], results))
    wholes = (["Out of fold"], summary.get("validation")), (["Test, averaged"], summary.get("test"))
    results = [whole for whole in wholes if whole[1]]
    for fold in summary.get("folds", ()):
        results.append(([f"Fold {fold['fold']}"], {k: fold[k] for k in fold if k != "fold"}))
    note = (
        f"{status}. Out of fold, each row is predicted by the one model that did not train on it."
    )
    return Overview("Folds", note, _table([""], results))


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
