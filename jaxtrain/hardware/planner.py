"""Picks the fastest way to run a step that fits in memory, by asking the compiler."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import jax

from jaxtrain.config.schema import HardwareConfig
from jaxtrain.config.units import format_size
from jaxtrain.errors import UserError

logger = logging.getLogger(__name__)

Sharding = Literal["data", "fsdp"]


class Strategy(NamedTuple):
    sharding: Sharding
    microbatch_size: int
    """Rows per pass, over all devices."""
    remat: bool


def choose_strategy(
    hardware: HardwareConfig,
    *,
    rows: int,
    data_devices: int,
    limit: int,
    measure: Callable[[Strategy], int],
    can_remat: bool,
    has_batch_norm: bool,
    state_bytes: int,
    ample_rows: int | None = None,
) -> tuple[Strategy, int]:
    """The fastest strategy for a step of `rows`, and its peak bytes per device.

    `measure` compiles the step and returns that peak. `state_bytes` is the whole state, unsplit.
    A pass of more than `ample_rows` would take more memory and be no faster.
    """

    @cache
    def peak(sharding: Sharding, remat: bool, size: int) -> int:
        return measure_or_read_error(lambda: measure(Strategy(sharding, size, remat)), limit)

    copied = state_bytes // hardware.tensor_parallel
    resident = {"data": copied, "fsdp": copied // data_devices}
    allowed = _allowed_shardings(hardware, data_devices)
    shardings = [sharding for sharding in allowed if resident[sharding] <= limit]
    remats = _allowed_remats(hardware, can_remat)
    sizes = microbatch_sizes(rows, data_devices)
    whole = sizes[0]
    if hardware.microbatch_size != "auto":
        sizes = [min(whole, math.ceil(hardware.microbatch_size / data_devices) * data_devices)]
    elif ample_rows:
        sizes = microbatch_sizes(min(rows, ample_rows), data_devices)
    if not shardings:
        need = f"The model and its optimiser alone need {format_size(resident[allowed[-1]])}"
        raise _does_not_fit(need, limit, hardware)

    if len(shardings) == 2:
        # Every extra pass sums the gradients across devices again, which costs about what FSDP's
        # gathering does. So FSDP goes first where it would save passes.
        first = peak("data", remats[0], sizes[0])
        saving = resident["data"] - resident["fsdp"]
        if first > limit and (first - saving <= limit or saving > limit / 2):
            shardings.reverse()

    # Recomputing adds a third to the arithmetic, so it comes after smaller passes. But those
    # change BatchNorm's statistics, so there they come last, and are kept as large as can be.
    unsplit = sizes[:1] if has_batch_norm else sizes
    attempts = [(sharding, remat, unsplit) for remat in remats for sharding in shardings]
    if has_batch_norm:
        attempts.append((allowed[-1], remats[-1], sizes))
    for sharding, remat, choices in attempts:
        peak_at = partial(peak, sharding, remat)
        if size := _largest_that_fits(choices, peak_at, resident[sharding], limit):
            if has_batch_norm and size < whole:
                _warn_of_split_batch(size, rows)
            return Strategy(sharding, size, remat), peak_at(size)

    peak_at = partial(peak, allowed[-1], remats[-1])
    size = min(sizes[0], sizes[-1], key=peak_at)
    leanest = Strategy(allowed[-1], size, remats[-1])
    need = f"A step needs {format_size(peak_at(size))} even with {describe_strategy(leanest)}"
    raise _does_not_fit(need, limit, hardware)


def choose_evaluation_rows(
    *,
    rows: int,
    data_devices: int,
    limit: int,
    measure: Callable[[int], int],
    state_bytes: int = 0,
    refusal: str | None = None,
) -> tuple[int, int]:
    """The most rows per pass that fit, up to `rows` rounded to the mesh, and their peak bytes.

    `state_bytes` is what each device holds whatever the rows. It only guides the search.
    `refusal` is the error's message if no row fits, for a pass that is not an evaluation.
    """
    peak = cache(lambda size: measure_or_read_error(lambda: measure(size), limit))
    sizes = microbatch_sizes(rows, data_devices)
    size = _largest_that_fits(sizes, peak, state_bytes, limit)
    if size is None:
        raise UserError(
            refusal
            or f"Evaluating one row per device needs {format_size(peak(sizes[-1]))}, and each "
            f"device has {format_size(limit)}. Shorten data.max_length, shrink data.shape, raise "
            "hardware.memory_limit if it is set, or use a device with more memory."
        )
    return size, peak(size)


def microbatch_sizes(rows: int, data_devices: int) -> list[int]:
    """The rows per pass worth trying, largest first. All are multiples of `data_devices`."""
    each = math.ceil(rows / data_devices)
    shares = sorted({math.ceil(each / passes) for passes in range(1, each + 1)}, reverse=True)
    even = [share for share in shares if each % share == 0]
    # An uneven share wastes work on filler, so it is kept only if no even one is near.
    return [
        share * data_devices
        for share in shares
        if share in even or not any(share / 2 < other < share for other in even)
    ]


def _largest_that_fits(
    sizes: Sequence[int], peak: Callable[[int], int], resident: int, limit: int
) -> int | None:
    """Tries the largest size, then the largest that a line through two figures says will fit."""
    over = max(sizes)
    if peak(over) <= limit:
        return over
    fits, anchor, at_anchor = 0, 0, resident
    while between := [size for size in sizes if fits < size < over]:
        per_row = (peak(over) - at_anchor) / (over - anchor)
        likely = [size for size in between if at_anchor + per_row * (size - anchor) <= limit]
        if fits and not likely:
            break
        size = max(likely, default=min(between))
        if peak(size) <= limit:
            fits = anchor = size
        else:
            anchor, over = fits or over, size
        at_anchor = peak(anchor)
    return fits or None


def _allowed_shardings(hardware: HardwareConfig, data_devices: int) -> list[Sharding]:
    if hardware.sharding != "auto":
        return [hardware.sharding]
    return ["data", "fsdp"] if data_devices > 1 else ["data"]


def _allowed_remats(hardware: HardwareConfig, can_remat: bool) -> list[bool]:
    if not can_remat:
        if hardware.remat is True:
            logger.warning("hardware.remat has no effect: this model has no blocks to recompute.")
        return [False]
    return [False, True] if hardware.remat == "auto" else [hardware.remat]


def describe_strategy(strategy: Strategy) -> str:
    remat = "rematerialisation" if strategy.remat else "no rematerialisation"
    return f"{strategy.sharding} sharding, microbatches of {strategy.microbatch_size} and {remat}"


def _warn_of_split_batch(size: int, rows: int) -> None:
    logger.warning(
        "BatchNorm will see %d rows at a time, not the batch's %d, which changes the result. "
        "To avoid that, leave hardware.microbatch_size on auto and give the run more memory.",
        size,
        rows,
    )


def _does_not_fit(need: str, limit: int, hardware: HardwareConfig) -> UserError:
    fixed = [
        f"hardware.{key}"
        for key in ("sharding", "microbatch_size", "remat", "memory_limit")
        if getattr(hardware, key) not in ("auto", "fsdp") and getattr(hardware, key) is not True
    ]
    helps = [f"set {' and '.join(fixed)} to auto"] if fixed else []
    helps += [
        "train fewer weights, with model.lora or model.freeze",
        "hold a transformer's frozen weights in fewer bits, with model.quantize: int8 or int4, "
        "which changes the result",
        "use optimizer.name: adafactor, which keeps less state",
        "shorten data.max_length, or shrink data.shape",
        "use a smaller model, or more or larger devices",
    ]
    advice = "".join(f"\n  - {line}" for line in helps)
    return UserError(f"{need}, and each device has {format_size(limit)}. What would help:{advice}")


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """One device's memory while the program runs, without buffers that it is not passed."""
    memory: Any = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    program = memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    # The compiler's own peak leaves out temporaries on the CPU, but on a TPU it can be the larger.
    return max(memory.argument_size_in_bytes + outputs + program, memory.peak_memory_in_bytes)


def is_out_of_memory(error: BaseException) -> bool:
    pattern = r"RESOURCE_EXHAUSTED|out of memory|OUT_OF_MEMORY"
    # JAX raises a failed allocation as either of these, depending on where it happens.
    is_from_jax = isinstance(error, RuntimeError | ValueError)
    return isinstance(error, MemoryError) or (
        is_from_jax and re.search(pattern, str(error), re.IGNORECASE) is not None
    )


def out_of_memory_advice(strategy: Strategy) -> str:
    """For a step that was planned to fit and did not."""
    helps = ["a lower hardware.memory_limit"]
    if strategy.microbatch_size > 1:
        helps.append(f"hardware.microbatch_size: {strategy.microbatch_size // 2}")
    if not strategy.remat:
        helps.append("hardware.remat: true")
    if strategy.sharding == "data":
        helps.append("hardware.sharding: fsdp if there are several devices")
    return (
        f"The device ran out of memory with {describe_strategy(strategy)}. If something else holds "
        "its memory, such as an earlier run in this notebook, free that. Otherwise run the same "
        f"command with {', or '.join(helps)}. It continues from the last checkpoint."
    )


def measure_or_read_error(measure: Callable[[], int], limit: int) -> int:
    """The TPU compiler refuses a program that is too big, but says how big it is."""
    try:
        return measure()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        figure = re.search(r"(?:Used |temporaries \(|\(size=)([\d.]+)([KMGT]?)", str(error))
        if figure is None:
            return 2 * limit
        return max(limit + 1, int(float(figure[1]) * 1024 ** " KMGT".index(figure[2] or " ")))
