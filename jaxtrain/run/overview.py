"""What is said of a job before it trains: its data, its model and its plan."""

from typing import Any

from jaxtrain.config.units import format_size
from jaxtrain.hardware.planner import describe_layout
from jaxtrain.hardware.sharding import describe_placement
from jaxtrain.reporting.console import parameter_table
from jaxtrain.run.job import Job
from jaxtrain.run.rig import Rig


def job_lines(job: Job) -> list[str]:
    shapes = {path: like.shape for path, like in job.workload.model.params.items()}
    return [
        *job.data.report.lines(),
        parameter_table(shapes, job.workload.freezing.params),
        f"Steps: {job.calendar.total:,}, at {job.calendar.epoch:,} an epoch. "
        f"Batch size: {job.order.batch_size:,}.",
    ]


def plan_lines(rig: Rig) -> list[str]:
    plan, machine = rig.plan, rig.machine
    memory = f"{format_size(plan.peak_bytes)} of {format_size(machine.memory_limit)} on each device"
    placement = describe_placement((rig.programs.state, rig.programs.frozen), machine.compiler.mesh)
    return [f"Plan: {plan.precision}, {describe_layout(plan.layout)}; {memory}.", *placement]


def facts(rig: Rig) -> dict[str, Any]:
    """The parts of the summary that training does not change."""
    workload, machine = rig.job.workload, rig.machine
    return {
        "parameters": {
            "total": sum(like.size for like in workload.model.params.values()),
            "trainable": sum(like.size for like in workload.freezing.params.values()),
        },
        "labels": workload.encoder.labels,
        "devices": {
            "platform": machine.device.platform,
            "kind": machine.device.device_kind,
            "count": machine.compiler.mesh.size,
            "memory_limit": machine.memory_limit,
        },
        "plan": rig.plan.model_dump()
        | {
            "tensor_parallel": rig.job.config.hardware.tensor_parallel,
            "attention": machine.compiler.kernel,
        },
        "data": rig.job.data.report.as_dict(),
    }
