"""`jaxtrain plan`: how a run would fit, on these devices or on ones that are not here."""

import json
import logging
import os
import re
import subprocess
import sys
from functools import cache
from typing import Any

import jax

from jaxtrain.checkpoints.program_folder import choose_folder
from jaxtrain.compiler import Compiler, Program, abstract, first_precision
from jaxtrain.config.load import load_config
from jaxtrain.config.schema import Config, Precision
from jaxtrain.errors import JaxtrainError, UserError, first_line
from jaxtrain.hardware.attention import kernel_trial, preferred_kernel
from jaxtrain.hardware.devices import describe, start_backend
from jaxtrain.hardware.sharding import make_mesh, replicated
from jaxtrain.hardware.targets import (
    Target,
    find_target,
    gpu_devices,
    gpu_environment,
    has_gpu_compiler,
    has_tpu_compiler,
    tpu_devices,
    tpu_environment,
)
from jaxtrain.kernels.fused import Kernel
from jaxtrain.reporting.console import show_messages
from jaxtrain.training.forecast import forecast
from jaxtrain.training.job import Job, new_job
from jaxtrain.training.planner import Planner
from jaxtrain.training.summary import facts, job_lines, plan_lines

logger = logging.getLogger("jaxtrain.training.dry_run")  # In the child, __name__ is __main__.


def plan(config: Config, target: str | None) -> dict[str, Any]:
    # Only to refuse what training would.
    choose_folder(config.hardware.program_cache, config.output, config.checkpoint.mirror, "cpu")
    return plan_for(config, target) if target else plan_here(config)


def plan_here(config: Config) -> dict[str, Any]:
    """The summary's facts, and under `lines` the same for people."""
    devices = start_backend(config.hardware)
    job = new_job(config, len(devices))
    precision = first_precision(config.hardware, devices, job.model.reads_a_table)
    compiler = Compiler.for_devices(devices, config.hardware, precision, job.attends, timed=True)
    return _describe(job, compiler, describe(devices)) | {"estimated": False}


def plan_for(config: Config, name: str) -> dict[str, Any]:
    """Plans in a child process: each compiler needs its own variables, and may crash."""
    target = find_target(name)
    if target.platform == "gpu" and not has_gpu_compiler():
        logger.warning(
            "The GPU compiler is not installed, so this plan is an estimate. On Linux, run "
            '`pip install "jax[cuda12-local]==%s" nvidia-cuda-nvcc-cu12` (the gpu-plan extra).',
            jax.__version__,
        )
    elif target.platform == "tpu" and not has_tpu_compiler():
        logger.warning(
            "The TPU compiler is not installed, so this plan is an estimate, and gives no time. "
            "On Linux, run `pip install libtpu` (the tpu-plan extra)."
        )
    else:
        variables = tpu_environment() if target.platform == "tpu" else gpu_environment()
        compiled = _in_child(config, name, target.platform, variables)
        if compiled.returncode == 0:
            return _result(compiled)
        logger.warning(
            "The %s compiler failed, so this plan is an estimate. %s",
            target.platform.upper(),
            _last_error(compiled),
        )
    cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(target.count)}
    return _result(_in_child(config, name, "cpu", cpus))


def target_compiler(job: Job, target: Target, devices: list[Any]) -> Compiler:
    hardware = job.config.hardware
    precision = first_precision(hardware, devices, job.model.reads_a_table, target)
    fused = job.attends and hardware.attention == "auto"
    kernel = _kernel_that_compiles(devices, precision) if fused else "xla"
    return Compiler.for_target(target, devices, hardware, precision, kernel)


def _kernel_that_compiles(devices: list[Any], precision: Precision) -> Kernel:
    """Like `choose_kernel`, for devices that can be compiled for but not run on."""
    kernel = preferred_kernel(devices, precision)
    if kernel == "cudnn":
        logger.warning(
            "This plan compiles XLA attention, since cuDNN's needs the GPU itself. A run there "
            "tries cuDNN's, so its memory may differ."
        )
        return "xla"
    if kernel == "splash":
        try:
            _ = _kernel_check(kernel, devices[0], precision).compiled
        except Exception as error:  # An old libtpu can raise nearly anything.
            reason = first_line(error)
            logger.warning(
                "Attention uses XLA: the %s kernel did not compile (%s).", kernel, reason
            )
            return "xla"
    return kernel


@cache
def _kernel_check(kernel: Kernel, device: jax.Device, precision: Precision) -> Program:
    compiler = Compiler(
        make_mesh([device]), precision, kernel, device.platform, None, 0, timed=True
    )
    trial, arrays = kernel_trial(kernel, device, precision)
    where = replicated(compiler.mesh)
    return compiler.compile(trial, *abstract(arrays, [where] * len(arrays)), outputs=where)


def _plan_for_target(config: Config, name: str, compiler: str) -> dict[str, Any]:
    target = find_target(name)
    if compiler == "cpu":
        devices, source = jax.devices("cpu"), "An estimate from the CPU compiler"
    else:
        devices = tpu_devices(target) if compiler == "tpu" else gpu_devices(target)
        source = f"Compiled by the {compiler.upper()} compiler"
    job = new_job(config, target.count)
    heading = f"{source}, for {name} ({target.count} x {target.kind}). Nothing was run."
    heading += " CPUs stand in for the chips below." * (compiler == "cpu")
    result = _describe(job, target_compiler(job, target, devices), heading)
    result["devices"] |= {"platform": target.platform, "kind": target.kind}
    result["estimated"] = compiler == "cpu"
    return result


def _describe(job: Job, compiler: Compiler, heading: str) -> dict[str, Any]:
    step, evaluator = Planner(job, compiler).choose()
    programs = step.programs(range(job.calendar.total)) + evaluator.programs()
    programs += evaluator.answers.programs()
    # A pretrained model needs none, and asking would download its weights.
    model = job.model
    if model.source.fresh_weight is None:
        programs += filter(None, [model.initialiser(step.weights, compiler)])
    if compiler.kernel != "xla":
        device = compiler.mesh.local_devices[0] if jax.process_count() > 1 else compiler.device
        programs.append(_kernel_check(compiler.kernel, device, compiler.precision))
    programs = [program for program in programs if program.compiled]  # Any may have failed.
    compiling = sum(program.seconds for program in programs)
    lines = [heading, *job_lines(job), *plan_lines(job, step)]
    if compiler.platform == compiler.device.platform:
        width = max(len(program.name) for program in programs)
        lines.append(f"Compiling took {compiling:,.0f} s of this machine's CPU time:")
        lines += [f"  {program.name:{width}} {program.seconds:7.1f} s" for program in programs]
    else:  # The CPU compiler's times say nothing of an accelerator's.
        lines += ["Programs:", *(f"  {program.name}" for program in programs)]
    figures, chip = facts(job, step), compiler.chip
    if chip and chip.clock and (times := forecast(job, step, evaluator, chip)):
        figures |= times
        lines.append(
            f"By the compiler's estimate, a step takes "
            f"{1000 * times['estimated_seconds_per_step']:.3g} ms, at "
            f"{times['estimated_utilisation']:.0%} of the chip's peak, and training and scoring "
            f"take {times['estimated_seconds']:,.0f} s."
        )
    return figures | {
        "steps": job.calendar.total,
        "examples": job.data.report.examples,
        "batch_size": job.order.batch_size,
        "programs": [{"name": each.name, "compile_seconds": each.seconds} for each in programs],
        "compile_seconds": compiling,
        "lines": lines,
    }


def _in_child(
    config: Config, name: str, compiler: str, variables: dict[str, str]
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", __name__, name, compiler],
        input=json.dumps(config.model_dump(exclude_unset=True)),  # With any password.
        env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )


def _last_error(child: subprocess.CompletedProcess[str]) -> str:
    """A compiler logs after its error too, so the last line may not be the cause."""
    causes = re.findall(r"^(?:[\w.]+Error: |F\d{4} ).*", child.stderr, re.MULTILINE)
    return causes[-1][:300] if causes else f"Exit status {child.returncode}."


def _result(child: subprocess.CompletedProcess[str]) -> dict[str, Any]:
    if child.returncode:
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
        reply = _plan_for_target(load_config(json.load(sys.stdin)), *sys.argv[1:])
    except UserError as error:
        reply = {"error": str(error)}
    print(json.dumps(reply))
