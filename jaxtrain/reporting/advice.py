"""A few lines of advice, each given only when the run's own figures support it."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from jaxtrain.config.units import format_size
from jaxtrain.reporting.metrics_file import Record, history, is_number

# A shorter run has too few samples to judge, and nothing to gain from tuning.
SECONDS_WORTH_TUNING = 30


def advise(summary: Mapping[str, Any], records: Sequence[Record]) -> list[str]:
    lines = [
        _unused_gpu(summary),
        # Report one cause only: a device that waits for data also looks idle.
        _starved(summary) or _idle(summary) or _empty(summary),
        _overfitting(records),
        _truncated(summary),
    ]
    return [line for line in lines if line]


def adapter_advice(run: str) -> str:
    return (
        "This model is a LoRA adapter, for which transformers and peft take labels and decoding "
        "from the base. For a folder that gives the run's answers: "
        f"jaxtrain export {shlex.quote(run)} --format hf --out FOLDER"
    )


def lookup(summary: Mapping[str, Any], path: str) -> Any:
    """The value at a dotted path, or None if any part of it is absent or null."""
    value: Any = summary
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _unused_gpu(summary: Mapping[str, Any]) -> str | None:
    gpu = lookup(summary, "system.unused_gpu")
    if not gpu or lookup(summary, "devices.platform") != "cpu":
        return None
    return (
        f"This run trained on the CPU beside an unused GPU ({gpu}). Install JAX with CUDA "
        "(pip install 'jax[cuda12]') and leave hardware.platform at auto."
    )


def _starved(summary: Mapping[str, Any]) -> str | None:
    waiting = lookup(summary, "seconds.data_wait") or 0
    busy = waiting + (lookup(summary, "seconds.train") or 0)
    if busy < SECONDS_WORTH_TUNING or waiting < 0.2 * busy:
        return None
    return (
        f"{waiting / busy:.0%} of training time went on waiting for data. Keep JAXTRAIN_CACHE on "
        "local disk, drop data.augment, or use a machine with more CPU cores."
    )


def _long_accelerator_run(summary: Mapping[str, Any]) -> bool:
    seconds = lookup(summary, "seconds.train") or 0
    return lookup(summary, "devices.platform") in ("gpu", "tpu") and seconds >= SECONDS_WORTH_TUNING


def _idle(summary: Mapping[str, Any]) -> str | None:
    busy = lookup(summary, "system.accelerator_utilisation")
    if not _long_accelerator_run(summary) or busy is None or busy >= 0.4:
        return None
    return (
        f"The accelerator was busy only {busy:.0%} of the time. A larger training.batch_size "
        "gives it more work per step."
    )


def _empty(summary: Mapping[str, Any]) -> str | None:
    used = max(lookup(summary, key) or 0 for key in ("plan.peak_bytes", "system.accelerator_bytes"))
    limit = lookup(summary, "devices.memory_limit") or 0
    # Spare memory does not matter where the arithmetic units are already well used.
    efficient = (summary.get("flops_utilisation") or 0) >= 0.3
    if not _long_accelerator_run(summary) or efficient or not 0 < used < 0.15 * limit:
        return None
    return (
        f"Training used {format_size(used)} of the device's {format_size(limit)}. A larger "
        "training.batch_size would fit, and may be faster."
    )


def _overfitting(records: Sequence[Record]) -> str | None:
    table = history(records)
    columns = (table.get(key, []) for key in ("val_loss", "loss", "step"))
    rows = [row for row in zip(*columns, strict=False) if all(map(is_number, row))]
    if len(rows) < 3:
        return None
    best, train_then, step = min(rows)
    last, train_now, _ = rows[-1]
    # Two evaluations in a row, so that one noisy figure is not called a trend.
    worse = rows[-2][0] > best and last - best > max(0.1 * abs(best), 0.01)
    if not worse or rows[-2][2] < step or train_now >= train_then:
        return None
    return (
        f"The model is overfitting: after step {step:,}, validation loss rose from {best:.3g} to "
        f"{last:.3g} while training loss fell. Try more data, model.dropout, "
        "optimizer.weight_decay or fewer epochs."
    )


def _truncated(summary: Mapping[str, Any]) -> str | None:
    share = lookup(summary, "data.truncated_share") or 0
    if share < 0.2:
        return None
    return (
        f"{share:.0%} of the training texts were cut short. If the model allows it, raise "
        "data.max_length so that it reads their ends."
    )
