"""Describes a run: its data, model and plan before it trains, and its summary after."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from clu.parameter_overview import count_parameters

from jaxtrain.config.units import format_size
from jaxtrain.hardware.chips import peak_flops
from jaxtrain.hardware.planner import describe_strategy
from jaxtrain.hardware.sharding import describe_placement
from jaxtrain.reporting.console import parameter_table
from jaxtrain.run_dir.formats import Status
from jaxtrain.training.compile import CompiledStep, strategy_of
from jaxtrain.training.costs import gradient_seconds, update_seconds
from jaxtrain.training.job import Job
from jaxtrain.training.progress import Progress

_WORTH_ADVICE = 10.0
"""Seconds of the whole run."""


def job_lines(job: Job, layers: bool = True) -> list[str]:
    shapes = {path: like.shape for path, like in job.model.params.items()}
    return [
        *job.data.report.lines(),
        *([parameter_table(shapes, job.model.trainable)] if layers else []),
        f"Steps: {job.calendar.total:,}, at {job.calendar.epoch:,} an epoch. "
        f"Batch size: {job.order.batch_size:,}.",
    ]


def plan_lines(job: Job, step: CompiledStep) -> list[str]:
    plan, compiler = step.plan, step.compiler
    strategy = describe_strategy(strategy_of(plan))
    memory = f"{format_size(plan.peak_bytes)} of {format_size(compiler.memory_limit)}"
    packing = f"Microbatches count packed rows: a step fills about {step.batches.rows_per_step}."
    return [
        f"Plan: {plan.precision}, {strategy}; {memory} on each device.",
        *[packing] * step.batches.one_row().is_packed,
        *[f"Attention uses the {compiler.kernel} kernel."] * (compiler.kernel != "xla"),
        *describe_placement((step.state, step.frozen), compiler.mesh),
        *["The blocks run as a loop, so one is compiled for all."] * plan.scan,
        *_kernel_advice(step),
        *_batch_size_advice(job, step),
    ]


def _kernel_advice(step: CompiledStep) -> Iterator[str]:
    obstacles, kernel = step.largest()[0].obstacles, step.compiler.kernel
    if lacked := " or ".join(sorted(obstacles - {"dropout"})):
        yield f"The {kernel} kernel cannot take {lacked}, so XLA stands in for it."
    if "dropout" in obstacles:
        yield (
            f"Only attention dropout keeps the faster {kernel} kernel out of training. "
            "A new run with model.attention_dropout: 0 would use it."
        )


def _batch_size_advice(job: Job, step: CompiledStep) -> Iterator[str]:
    """A larger one would alter the result, so the user must choose it."""
    compiler, examples = step.compiler, job.order.batch_size
    if compiler.chip is None or 4 * examples > len(job.data.train):
        return
    devices = compiler.mesh.size
    sharers = devices if step.plan.sharding == "fsdp" else job.config.hardware.tensor_parallel
    update = update_seconds(job, compiler.chip, sharers)
    rest = partial(gradient_seconds, job.model, compiler.chip, compiler.precision)
    # Counting the arithmetic may trace the model, so that is asked last.
    if job.calendar.total * update > _WORTH_ADVICE and update > rest(0) and job.flops_per_example:
        share = update / (update + rest(job.flops_per_example * examples / devices))
        if share > 0.5:
            yield (
                f"The optimiser will take about {round(share, 1):.0%} of each step, whatever the "
                f"batch holds. A new run with training.batch_size: {4 * examples} would get "
                "through the data much sooner; it may want a higher learning rate."
            )


def facts(job: Job, step: CompiledStep) -> dict[str, Any]:
    """The parts of the summary that training does not change."""
    model, compiler = job.model, step.compiler
    return {
        "parameters": {
            "total": int(count_parameters(model.params)),
            "trainable": int(count_parameters(model.trainable)),
        },
        "labels": job.data.encoder.labels,
        "devices": {
            "platform": compiler.device.platform,
            "kind": compiler.device.device_kind,
            "count": compiler.mesh.size,
            "memory_limit": compiler.memory_limit,
        },
        "plan": step.plan.model_dump()
        | {"tensor_parallel": job.config.hardware.tensor_parallel, "attention": compiler.kernel},
        "data": job.data.report.as_dict(),
    }


def work_between(job: Job, step: CompiledStep, first: int, stop: int) -> dict[str, float]:
    """The work done in some steps, keyed by the name of its rate."""
    examples, compiler = job.order.seen_before(stop) - job.order.seen_before(first), step.compiler
    work: dict[str, float] = {"examples_per_second": examples}
    if (tokens := step.batches.tokens(first, stop)) is not None:
        work["tokens_per_second"] = tokens
    if (peak := peak_flops(compiler.device.device_kind)) and job.flops_per_example:
        work["flops_utilisation"] = examples * job.flops_per_example / (peak * compiler.mesh.size)
    return work


def summarise(
    job: Job, step: CompiledStep, progress: Progress, status: Status, resumed_from: int | None
) -> dict[str, Any]:
    """`summary.json`, but for the results."""
    stopwatch = step.compiler.stopwatch
    seconds = stopwatch.training_seconds()
    best = progress.leader
    work = work_between(job, step, 0, progress.step) if progress.step and seconds else {}
    return {
        "status": status,
        "steps": progress.step,
        "skipped_steps": progress.skipped_steps,
        "resumed_from": resumed_from,
        "monitor": job.config.training.monitor,
        "maximize": job.maximize,
        "best_step": best.step if best else None,
        "train": {"examples": len(job.data.train), "loss": None},
        "validation": None,
        "test": None,
        **facts(job, step),
        "examples_per_second": 0.0,
        **{name: amount / seconds for name, amount in work.items()},
        "seconds": stopwatch.seconds(),
    }
