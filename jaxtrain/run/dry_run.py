"""`jaxtrain plan`: how a run would fit, on these devices or on ones that are not here."""

import json
import logging
import os
import subprocess
import sys
from typing import Any

import jax

from jaxtrain.config.load import load_config
from jaxtrain.config.schema import Config
from jaxtrain.config.units import parse_size
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hardware.attention import Kernel, preferred_kernel
from jaxtrain.hardware.devices import describe, start_backend
from jaxtrain.hardware.precision import choose_precision
from jaxtrain.hardware.sharding import make_mesh
from jaxtrain.hardware.targets import (
    Target,
    estimated_seconds,
    find_target,
    tpu_devices,
    tpu_environment,
)
from jaxtrain.reporting.console import show_messages
from jaxtrain.run.job import new_job
from jaxtrain.run.machine import Machine
from jaxtrain.run.overview import facts, job_lines, plan_lines
from jaxtrain.run.request import Request
from jaxtrain.run.rig import Rig
from jaxtrain.training.compiler import Compiler
from jaxtrain.training.stopwatch import Stopwatch

logger = logging.getLogger(__name__)


def plan_here(config: Config) -> dict[str, Any]:
    """The summary's facts, and under `lines` the same for people."""
    devices = start_backend(config.hardware)
    job = new_job(Request(config), len(devices))
    precision = choose_precision(config.hardware.precision, devices)
    attends = job.workload.blueprint.is_transformer
    rig = Rig(job, Machine.of(devices, config.hardware, precision, attends, Stopwatch()))
    return _describe(rig, describe(devices)) | {"estimated": False}


def plan_for(config: Config, name: str) -> dict[str, Any]:
    """Plans in a child process: the TPU compiler needs its own variables, and old ones crash."""
    target = find_target(name)
    if target.topology:
        compiled = _in_child(config, name, "tpu", tpu_environment())
        if compiled.returncode in (0, 2):
            return _result(compiled)
        reason = (
            "".join(compiled.stderr.strip().splitlines()[-1:])
            or f"exit status {compiled.returncode}"
        )
        logger.warning("The TPU compiler failed, so this plan is an estimate. %s", reason)
    cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(target.count)}
    return _result(_in_child(config, name, "cpu", cpus))


def target_rig(
    config: Config, target: Target, devices: list[Any], kernel: Kernel | None = None
) -> Rig:
    hardware = config.hardware
    precision = target.precision if hardware.precision == "auto" else hardware.precision
    job = new_job(Request(config), target.count)
    attends = job.workload.blueprint.is_transformer
    kernel = kernel or (preferred_kernel(devices, precision) if attends else "xla")
    compiler = Compiler(
        make_mesh(devices, hardware.tensor_parallel), precision, kernel, Stopwatch()
    )
    asked = target.memory if hardware.memory_limit == "auto" else parse_size(hardware.memory_limit)
    return Rig(job, Machine(compiler, min(asked, target.memory)))


def _plan_for_target(config: Config, name: str, compiler: str) -> dict[str, Any]:
    target = find_target(name)
    rig = target_rig(
        config, target, tpu_devices(target) if compiler == "tpu" else jax.devices("cpu")
    )
    source = (
        "Compiled by the TPU compiler" if compiler == "tpu" else "An estimate from the CPU compiler"
    )
    result = _describe(
        rig, f"{source}, for {name} ({target.count} x {target.kind}). Nothing was run."
    )
    result["devices"] |= {"platform": target.platform, "kind": target.kind}
    result["estimated"] = compiler != "tpu"
    if compiler == "tpu" and (
        seconds := estimated_seconds(rig.planner.largest_program(rig.plan)[0], target)
    ):
        seconds *= -(-rig.planner.batches.rows_per_step // rig.plan.microbatch_size)
        result["estimated_seconds_per_step"] = seconds
        total = seconds * rig.job.calendar.total
        result["lines"].append(
            f"The compiler's estimate, at best: {1000 * seconds:.3g} ms for the largest step, "
            f"{total:,.0f} s in all."
        )
    return result


def _describe(rig: Rig, heading: str) -> dict[str, Any]:
    job = rig.job
    length = {"steps": job.calendar.total, "batch_size": job.order.batch_size}
    return facts(rig) | length | {"lines": [heading, *job_lines(job), *plan_lines(rig)]}


def _in_child(
    config: Config, name: str, compiler: str, variables: dict[str, str]
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", __name__, name, compiler],
        input=config.model_dump_json(exclude_unset=True),
        env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )


def _result(child: subprocess.CompletedProcess[str]) -> dict[str, Any]:
    if child.returncode not in (0, 2):
        raise JaxtrainError(f"Planning failed:\n{child.stderr.strip()[-2000:]}")
    result = json.loads(child.stdout.splitlines()[-1])
    if "error" in result:
        raise UserError(result["error"])
    sys.stderr.writelines(
        line for line in child.stderr.splitlines(True) if line.startswith("Warning")
    )
    return result


if __name__ == "__main__":
    show_messages()
    try:
        print(json.dumps(_plan_for_target(load_config(json.load(sys.stdin)), *sys.argv[1:])))
    except UserError as error:
        print(json.dumps({"error": str(error)}))
        sys.exit(2)
