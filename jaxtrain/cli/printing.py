"""Results as people read them."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.config.units import format_size

_MOST_CLASSES = 30
_ENDINGS = {
    "finished": "Finished at step {steps:,}. The model is in {output}.",
    "early_stopped": "Stopped early at step {steps:,}. The model is in {output}.",
    "paused": "Paused by the time limit at step {steps:,}. The same command continues {output}.",
    "interrupted": "Interrupted at step {steps:,}, and saved. The same command continues {output}.",
}


def outcome(summary: Mapping[str, Any], output: str) -> None:
    if ending := _ENDINGS.get(summary.get("status", "")):
        print(ending.format(steps=summary["steps"], output=output))
        for split in ("train", "validation", "test"):
            if summary.get(split):
                print(f"{split + ':':<12}{_figures(summary[split])}")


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


def _figures(figures: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4g}"
        for name, value in figures.items()
        if isinstance(value, int | float)
    )
