"""jaxtrain's rows in accelerator_check.py. Each function is called in a process of its own."""

import json
import os
import signal
import threading
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import processes
from check_jobs import Job
from heat import host_peak_bytes

Answer = dict[str, Any]


def devices(folder: str) -> Answer:
    from jaxtrain.hardware.chips import peak_flops
    from jaxtrain.hardware.devices import describe, unused_gpu
    from jaxtrain.hardware.precision import native_precisions

    found = _start_backend()
    detail, unused = describe(found), None if os.environ.get("JAX_PLATFORMS") else unused_gpu()
    return {
        "passed": not unused,
        "detail": f"{detail} JAX does not see the {unused}." if unused else detail,
        "platform": found[0].platform,
        "count": len(found),
        "precisions": native_precisions(found[0]),
        "peak_flops": peak_flops(found[0].device_kind),
    }


def learns(folder: str, hardware: dict[str, Any]) -> Answer:
    import jaxtrain

    summary = jaxtrain.train(_digits(Path(folder, "run"), hardware)).summary
    accuracy, plan = summary["validation"]["accuracy"], summary["plan"]
    changed = [f", but {key} was {plan[key]}" for key in hardware if plan[key] != hardware[key]]
    detail = f"accuracy {accuracy:.3f} on the digits{''.join(changed)}"
    return {"passed": accuracy >= 0.95 and not changed, "detail": detail}


def kernels_agree(folder: str, precisions: list[str]) -> Answer:
    from jaxtrain.hardware.attention import kernel_fault, preferred_kernel

    found = _start_backend()
    faults = {
        f"{kernel} in {precision}": kernel_fault(kernel, found[0], precision)
        for precision in precisions
        if (kernel := preferred_kernel(found, precision)) != "xla"
    }
    if not faults:
        return {"skipped": "this device has no fused attention kernel"}
    said = [
        f"{name}: {fault or 'values and gradients match XLA'}" for name, fault in faults.items()
    ]
    return {"passed": not any(faults.values()), "detail": "; ".join(said)}


def continues(folder: str) -> Answer:
    """This process leaves the chip to the three commands that it runs."""
    killed, straight = Path(folder, "killed"), Path(folder, "straight")

    def train(run: Path, watch: Any = None) -> None:
        config = _digits(run, {"deterministic": True}) | {"checkpoint": {"every": "epoch"}}
        processes.run(["-m", "jaxtrain", *_command(config)], Path(folder, "commands"), watch)

    def kill_once_saved(process: int) -> None:
        if any(killed.glob("checkpoints/[0-9]*")):
            os.kill(process, signal.SIGKILL)

    try:
        train(killed, kill_once_saved)
    except processes.ProcessError as error:
        if not str(error).startswith(f"Exit status {-signal.SIGKILL}:"):
            raise
    train(killed)
    train(straight)
    step, steps = (_summary(killed)[key] for key in ("resumed_from", "steps"))
    if not step or step == steps:
        return {"passed": False, "detail": "the second command did not continue from a checkpoint"}
    same = len({(run / "model/model.safetensors").read_bytes() for run in (killed, straight)}) == 1
    weights = f"the weights {'equal' if same else 'differ from'} a straight run's"
    return {"passed": same, "detail": f"SIGKILL, then on from step {step} of {steps}: {weights}"}


def speed(folder: str, job: Job) -> Answer:
    """Runs the `train` command, and stops it as a user would once enough has been timed."""
    use_one_gpu()
    from jaxtrain.cli.main import main

    run, first_record, over = Path(folder, "run"), [], threading.Event()

    def watch() -> None:
        while not over.wait(0.1):
            if records := _stretch_ends(run, job):
                first_record.append(processes.clock())
                if records[-1]["seconds"] - records[0]["seconds"] >= job["timed_seconds"]:
                    os.kill(os.getpid(), signal.SIGTERM)
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        main(_command(job["config"] | {"output": str(run)}))
    except SystemExit as ended:
        if ended.code not in (0, 128 + signal.SIGTERM):
            raise
    over.set()

    records, summary = _stretch_ends(run, job), _summary(run)
    seconds, steps = (records[-1][key] - records[0][key] for key in ("seconds", "step"))
    tokens = sum(
        last["tokens_per_second"] * (last["seconds"] - first["seconds"])
        for first, last in pairwise(records)
    )
    plan, compiling = summary["plan"], f"{summary['seconds']['compile']:.0f} s compiling"
    return {
        "passed": all(record["loss"] is not None for record in records),
        "detail": f"{plan['precision']}, {plan['attention']} attention, {compiling}",
        "tokens_per_second": tokens / seconds,
        "tokens_per_step": tokens / steps,
        "start_up": first_record[0] - (records[0]["step"] - 1) * seconds / steps,
        "plan": plan,
    } | _memory()


def use_one_gpu() -> None:
    """Given several, Trainer would multiply its batch size. So both sides get the first."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def _start_backend() -> list[Any]:
    from jaxtrain.config.schema import HardwareConfig
    from jaxtrain.hardware.devices import start_backend

    return start_backend(HardwareConfig())


def _digits(run: Path, hardware: dict[str, Any]) -> dict[str, Any]:
    cnn = {"name": "cnn", "channels": [16], "hidden": [64], "dropout": 0.1, "batch_norm": True}
    return {
        "output": str(run),
        "model": cnn,
        "data": {"train": "sklearn:digits", "validation": 0.2},
        "training": {"epochs": 10, "restore_best": False},
        "hardware": hardware,
    }


def _command(config: dict[str, Any]) -> list[str]:
    file = Path(config["output"]).with_suffix(".yaml")
    file.write_text(json.dumps(config))
    return ["train", "--config", str(file)]


def _summary(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def _stretch_ends(run: Path, job: Job) -> list[dict[str, Any]]:
    lines = []
    with suppress(FileNotFoundError):
        lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]  # The last may be unfinished.
    return [record for record in map(json.loads, lines) if record["step"] % job["stretch"] == 0]


def _memory() -> Answer:
    import jax

    # A TPU counts what it reserves for a program's temporaries apart from its arrays.
    peaks = [
        sum(max(stats.get(key, 0), 0) for key in ("peak_bytes_in_use", "peak_bytes_reserved"))
        for stats in (device.memory_stats() or {} for device in jax.local_devices())
    ]
    on_host = jax.default_backend() == "cpu"
    return {"peak_bytes": host_peak_bytes() if on_host else max(peaks), "devices": len(peaks)}
