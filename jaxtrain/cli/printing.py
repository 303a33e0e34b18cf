"""Formats results for the terminal."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.config.units import format_size

_MOST_CLASSES = 30
_ENDINGS = {
    "finished": "Finished {reached}. The model is in {output}.",
    "early_stopped": "Stopped early {reached}. The model is in {output}.",
    "paused": "Paused by the time limit {reached}. The same command continues {output}.",
    "interrupted": "Interrupted {reached}. The same command continues {output}.",
}


def outcome(summary: Mapping[str, Any], output: str) -> None:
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


def sweep(summary: Mapping[str, Any]) -> str:
    monitor, runs = summary["monitor"], summary["runs"]
    lines = [[*runs[0]["settings"], monitor, "status"]]
    for run in runs:
        score = (run["validation"] or {}).get(monitor)
        shown = "-" if score is None else f"{score:.4g}"
        lines.append([*map(str, run["settings"].values()), shown, run["status"]])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if summary["status"] != "finished":
        so_far = f" The best so far is {summary['best']}" if summary["best"] else ""
        return "\n".join(
            [*table, f"The sweep is {summary['status']}. The same command continues it.{so_far}"]
        )
    none = f"No run has a validation {monitor}. Try lower learning rates."
    return "\n".join([*table, f"Best: {summary['best']}" if summary["best"] else none])


def metrics(results: Mapping[str, Any]) -> str:
    lines = [_figures(results)]
    classes = results.get("per_class", {})
    if len(classes) <= _MOST_CLASSES:
        width = max(map(len, classes), default=0)
        lines += [f"  {label:<{width}}  {_figures(figures)}" for label, figures in classes.items()]
    return "\n".join(lines)


def devices(report: Mapping[str, Any]) -> str:
    lines = [
        f"Platform: {report['platform']}, {report['count']} x {report['kind']}",
        f"Native precisions: {', '.join(report['precisions'])}",
    ]
    for device in [*report["devices"], {"name": "host", **report["host_memory"]}]:
        readings = []
        if "bytes_in_use" in device:
            limit = f" of {format_size(device['bytes_limit'])}" if "bytes_limit" in device else ""
            readings.append(f"{format_size(device['bytes_in_use'])}{limit} in use")
        if "utilisation" in device:
            readings.append(f"{device['utilisation']:.0%} busy")
        lines.append(f"  {device['name']}  {', '.join(readings)}".rstrip())
    if gpu := report.get("unused_gpu"):
        lines.append(f'JAX cannot use this machine\'s {gpu}. Run: pip install "jax[cuda12]"')
    return "\n".join(lines)


def cache(report: Mapping[str, Any], cleared: bool) -> str:
    lines = [report["folder"]] + [
        f"  {name:<12}{format_size(kind['bytes']):>10}  {kind['holds']} ({kind['entries']:,})"
        for name, kind in report["caches"].items()
    ]
    if not cleared:
        return "\n".join([*lines, "`jaxtrain cache --clear` removes what can be made again."])
    lines.append(f"Freed {format_size(report['freed_bytes'])}.")
    if any(kind["entries"] for kind in report["caches"].values()):
        lines.append("What is left is in use, or is a run of which Drive may have no whole copy.")
    return "\n".join(lines)


def _figures(figures: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4g}"
        for name, value in figures.items()
        if isinstance(value, int | float)
    )
