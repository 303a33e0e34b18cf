"""A run's whole time on a v5e-1, compiling included, beside that of release 4ea83b9.

    python scripts/benchmarks/whole_time.py --data FOLDER --out FOLDER

It needs libtpu and a git checkout, and no TPU. Compiling is this machine's CPU time, and the chip's
time is the compiler's estimate. The whole takes over an hour on two cores, so each result is kept
in --out, and one that is there is not measured again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml
from inputs import GSM8K, IMDB, SST2, SST2_DEV

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.insert(0, str(ROOT))

from jaxtrain.hardware.chips import CHIPS  # noqa: E402
from jaxtrain.hardware.estimate import seconds_by_operation  # noqa: E402
from jaxtrain.hardware.targets import tpu_environment  # noqa: E402

RELEASE, CHIP = "4ea83b9", CHIPS["TPU v5e"]
USUAL = {
    "sst2": ("sst2_distilbert", SST2, SST2_DEV),
    "imdb": ("imdb_distilbert", IMDB, 0.1),
    "lora": ("smollm2_lora", GSM8K, "gsm8k/test_chat.jsonl"),
}
# Long enough to repay more shapes, and for LoRA to repay unrolled blocks.
LONG = {
    "sst2": {"epochs": 300, "batch_size": 128},
    "imdb": {"epochs": 100},
    "lora": {"epochs": 300},
}
FLOWERS = "flowers/images"


def configured(checkout: Path, job: str, data: Path, long: bool = False) -> dict[str, Any]:
    """A checkout's own shipped config, on local data."""
    name, train, validation = USUAL.get(job, ("flowers_vit", FLOWERS, None))
    config = yaml.safe_load((checkout / "configs" / f"{name}.yaml").read_text())
    validation = str(data / validation) if isinstance(validation, str) else validation
    config["data"] |= {"train": str(data / train), "validation": validation, "test": None}
    config["training"] |= LONG[job] if long else {"epochs": 3}
    if long:
        config["data"]["validation"] = None
    if job == "vit":
        config["data"]["augment"] = ["flip", "crop"]
    return config


def run(checkout: Path, *command: Any, given: Any = None) -> str:
    variables = os.environ | tpu_environment() | {"PYTHONPATH": str(checkout)}
    arguments = [sys.executable, *map(str, command)]
    options = {"env": variables, "cwd": checkout, "stdout": subprocess.PIPE, "check": True}
    return subprocess.run(arguments, input=json.dumps(given), text=True, **options).stdout


def planned(config: dict[str, Any], result: Path, target: str = "v5e-1") -> dict[str, Any]:
    if not result.exists():
        file = result.with_suffix(".yaml")
        file.write_text(yaml.safe_dump(config))
        plan = ("-m", "jaxtrain", "plan", "--config", file, "--for", target, "--json")
        result.write_text(run(ROOT, *plan))
    return json.loads(result.read_text())


def released(job: str, data: Path, out: Path) -> dict[str, Any]:
    """The release's programs, timed by today's estimate, under the keys that `plan` gives."""
    if not (out / "programs.json").exists():
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE])
            subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
            config = configured(Path(scratch), job, data)
            run(Path(scratch), HERE / "released_programs.py", out, given=config)
    found = json.loads((out / "programs.json").read_text())
    seconds = {True: 0.0, False: 0.0}
    for number, program in enumerate(found["programs"]):
        text, chunks = (out / f"{number}.txt").read_text(), program["loss_chunks"]
        each = seconds_by_operation(text, CHIP, lambda _, chunks=chunks: chunks)
        seconds[program["trains"]] += program["calls"] * sum(each.values())
    return {
        "programs": found["programs"],
        "compile_seconds": sum(program["compile_seconds"] for program in found["programs"]),
        "estimated_seconds": sum(seconds.values()),
        "estimated_seconds_per_step": seconds[True] / found["steps"],
        "estimated_utilisation": found["flops"] / seconds[True] / CHIP.peak_flops,
    }


def table(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def step_cells(plan: dict[str, Any]) -> list[str]:
    milliseconds = 1000 * plan["estimated_seconds_per_step"]
    return [f"{milliseconds:.1f}", f"{plan['estimated_utilisation']:.1%}"]


def usual(jobs: list[str], data: Path, out: Path) -> None:
    table("Job", "Code", "Programs", "Compiling, s", "Chip, s", "Sum, s", "Step, ms", "Utilisation")
    for job in (job for job in jobs if job in USUAL):
        old = released(job, data, out / "released" / job)
        new = planned(configured(ROOT, job, data), out / f"usual-{job}.json")
        figures = []
        for code, plan in ((RELEASE, old), ("now", new)):
            parts = plan["compile_seconds"], plan["estimated_seconds"]
            figures.append([*parts, sum(parts)])
            seconds = (f"{figure:.0f}" for figure in figures[-1])
            row(job, code, len(plan["programs"]), *seconds, *step_cells(plan))
        row("", "ratio", "", *(f"{b / a:.2f}" for a, b in zip(*figures, strict=True)), "", "")


def long(jobs: list[str], data: Path, out: Path) -> None:
    table("Job", "Training programs", "Compiling, s", "Step, ms", "Utilisation")
    for job in (job for job in jobs if job in LONG):
        plan = planned(configured(ROOT, job, data, long=True), out / f"long-{job}.json")
        count = sum(program["name"].startswith("train") for program in plan["programs"])
        row(job, count, f"{plan['compile_seconds']:.0f}", *step_cells(plan))


def host(jobs: list[str], data: Path, out: Path) -> None:
    table("Job", "Run", "Arrays to a dispatch", "Host, ms", "Chip, ms", "Ratio")
    for job in jobs:
        for length in ("usual", "long") if job in LONG else ("usual",):
            config = configured(ROOT, job, data, length == "long")
            chip = planned(config, out / f"{length}-{job}.json")["estimated_seconds_per_step"]
            arrays, seconds = json.loads(run(ROOT, HERE / "host_time.py", given=config))
            times = (f"{1000 * figure:.1f}" for figure in (seconds, chip))
            row(job, length, arrays, *times, f"{seconds / chip:.2f}")


def continued(jobs: list[str], data: Path, out: Path) -> None:
    table(
        "Job", "New programs", "Choosing shapes and lowering, s", "Of the first start's compiling"
    )
    for job in (job for job in jobs if job in USUAL):
        config = configured(ROOT, job, data)
        first = planned(config, out / f"usual-{job}.json")
        found = run(ROOT, HERE / "continued_programs.py", given=[config, first["plan"]])
        new, seconds = json.loads(found)
        row(job, new, f"{seconds:.1f}", f"{seconds / first['compile_seconds']:.2f}")


def gpu(jobs: list[str], data: Path, out: Path) -> None:
    table("Job", "Target", "Memory, GB", "Compiling, s")
    for job in (job for job in jobs if job in USUAL):
        for target in ("t4", "a100"):
            plan = planned(configured(ROOT, job, data), out / f"{target}-{job}.json", target)
            if plan["estimated"]:
                sys.exit("The GPU compiler did not run. Install the gpu-plan extra.")
            memory = plan["plan"]["peak_bytes"] / 1e9
            row(job, target, f"{memory:.1f}", f"{plan['compile_seconds']:.0f}")


if __name__ == "__main__":
    parts, every_job = {f.__name__: f for f in (usual, long, host, continued, gpu)}, [*USUAL, "vit"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="holds sst2/, imdb/, gsm8k/, flowers/"
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--jobs", nargs="+", choices=every_job, default=every_job)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        parts[part](options.jobs, options.data.resolve(), options.out.resolve())
