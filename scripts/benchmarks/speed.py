"""Races jaxtrain against Trainer, Keras and PyTorch. Needs Linux and the `benchmark` extra.

Each contestant is a fresh process with cold caches. In the steady jobs, the peers are handed
jaxtrain's examples, already encoded, and on a CPU all take turns of a second. Whole commands start
from the raw files, and alternate, since a stopped process's writes to disk would go on unseen.

Start-up is from launch to the end of the first step. Memory is the device's peak on an accelerator,
and the peak resident size on a CPU and for a whole command.
"""

import argparse
import json
import math
import os
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import processes
from heat import Heat
from inputs import DATA_HELP, DECODER, ENCODER
from jobs import JOBS, Job
from processes import ProcessError, call, call_in_turns, run
from tables import markdown

from jaxtrain.config.load import load_config, resolve

Results = dict[str, dict[str, Any]]
"""By contestant."""

_SECONDS_PER_TURN = 1.0
_IMPORTS = [
    "jaxtrain.cli.commands",
    "jaxtrain.training.start",
    "matplotlib.figure",
    "with_keras",
    "torch._dynamo",
    "transformers.trainer",
    "transformers.models.distilbert.modeling_distilbert",
    "transformers.models.llama.modeling_llama",
    "peft",
]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="FOLDER", help=DATA_HELP)
    add(
        "--fashion-mnist",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        metavar="FOLDER",
        help="the idx files; default: where Debian's dataset-fashion-mnist puts them",
    )
    add(
        "--jobs",
        nargs="+",
        choices=JOBS,
        help="default: all that this machine has the precision for",
    )
    add("--json", type=Path, metavar="FILE", help="rewritten after each job")
    add("--scale", type=float, default=1.0, help="multiplies the work; try 30 on an accelerator")
    add("--encoder", default=ENCODER, metavar="MODEL", help="stands in for DistilBERT")
    add("--decoder", default=DECODER, metavar="MODEL", help="stands in for SmolLM2")
    options = parser.parse_args()
    if options.scale <= 0:
        parser.error("--scale must be above 0")
    if not options.data.is_dir():
        parser.error(f"--data: {options.data} is not a folder")
    if {"mlp", "overheads", "cnn"} & set(
        options.jobs or JOBS
    ) and not options.fashion_mnist.is_dir():
        parser.error(f"--fashion-mnist: {options.fashion_mnist} is not a folder")
    return options


def survey() -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        with suppress(ProcessError):  # The contestant that needs a broken library will say so.
            call("processes:import_all", Path(scratch), _IMPORTS)
        machine = call("machine:survey", Path(scratch))
    print(
        f"{machine['devices']} x {machine['kind']}, {os.cpu_count()} cores, {machine['precision']}."
        f" A matrix product peaks at {machine['peak_flops'] / 1e9:,.0f} GFLOP/s."
    )
    if machine["devices"] > 1:
        print("jaxtrain uses every device, and the peers use one.")
    return machine


def race(job: Job, machine: dict[str, Any], folder: Path) -> Results:
    config = resolve(load_config(job.config | {"output": str(folder / "run")}), machine["devices"])
    precision = config.hardware.precision
    heat = Heat(
        config=config.model_dump(mode="json"),
        warm_up=job.warm_up,
        stretch=job.stretch,
        sample=str(folder / "sample.npz"),
        tokens_per_example=None,
        platform=machine["platform"],
        precision=machine["precision"] if precision == "auto" else precision,
    )
    set_up, needs = folder / "set-up", {}
    os.environ.pop("HF_HUB_OFFLINE", None)
    if model := config.model.pretrained:
        call("inputs:fetch", set_up, model)
    if config.task == "embedding":  # The peer may want other files.
        call("with_trainer:fetch_embedder", set_up, model)
    os.environ["HF_HUB_OFFLINE"] = "1"  # No clock waits for the hub.
    if job.kind == "command":
        return _whole_commands(job, heat, folder)
    if job.kind == "train":
        needs = call("with_jaxtrain:leave_sample", set_up, heat)
        heat["tokens_per_example"] = needs["tokens"]
    elif job.kind == "predict" and config.task != "embedding":
        call("with_jaxtrain:command", set_up, heat)
    contestants = {"jaxtrain": (f"with_jaxtrain:{job.kind}",), **job.peers}
    calls = {name: (function, heat, *rest) for name, (function, *rest) in contestants.items()}
    # An accelerator serves one process at a time.
    turn = _SECONDS_PER_TURN if machine["platform"] == "cpu" else math.inf
    results = call_in_turns(calls, folder, turn)
    if needs.get("flops"):
        useful = needs["flops"] * results["jaxtrain"]["rate"]
        results["jaxtrain"]["utilisation"] = useful / machine["peak_flops"]
    return results


def _whole_commands(job: Job, heat: Heat, folder: Path) -> Results:
    contestants = {"jaxtrain": ("with_jaxtrain:command",), **job.peers}
    results: Results = {name: defaultdict(list) for name in contestants}
    for round_ in range(job.rounds):
        for number, (name, (function,)) in enumerate(contestants.items()):
            own = folder / f"{round_}-{number}"
            usage = run(processes.command(own, function, heat), own)
            readings = processes.answer(own) | usage._asdict()
            if name == "jaxtrain":  # Again, with the caches that it has left.
                readings["warm"] = call("with_jaxtrain:start", own, heat)["start_up"]
            for key, value in readings.items():
                results[name][key].append(value)
    return results


def table(job: Job, results: Results) -> str:
    ours = results["jaxtrain"]
    if job.kind == "overheads":
        return (
            f"Logging and system sampling take CPU time equal to {ours['logging']:.2%} of training"
            f" time, and waiting for data takes {ours['wait']:.2%}."
        )
    is_whole = job.kind == "command"
    figures = ["Seconds", "Start-up, s", "Warm, s"] if is_whole else ["Examples/s"]
    rows, notes = [["Contestant", *figures, "Peak memory, GB", "Our speed"]], []
    for name, result in results.items():
        if "skipped" in result:
            notes.append(f"{name} was skipped: {result['skipped']}.")
            continue
        if is_whole:
            readings = [result.get(key) for key in ("seconds", "start_up", "warm")]
            cells = [_with_range(median(each), each) if each else "" for each in readings]
            ratio = median(result["seconds"]) / median(ours["seconds"])
            memory = max(result["peak_bytes"])
        else:
            cells = [_with_range(result["rate"], result["rates"])]
            ratio, memory = ours["rate"] / result["rate"], result["peak_bytes"]
        label = f"{name} ({result['note']})" if "note" in result else name
        rows.append(
            [label, *cells, f"{memory / 1e9:.1f}", "" if result is ours else f"{ratio:.2f}x"]
        )
    if "utilisation" in ours:
        notes.append(f"jaxtrain's useful arithmetic is {ours['utilisation']:.0%} of the peak.")
    return "\n\n".join([markdown(rows), *notes])


def _with_range(value: float, values: list[float]) -> str:
    shown = [f"{x:,.0f}" if x >= 100 else f"{x:#.3g}" for x in (value, min(values), max(values))]
    return "{} ({} to {})".format(*shown)


def main() -> None:
    options = parse_options()
    # Given several GPUs, Trainer would multiply its batch size.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    machine = survey()
    options.platform = machine["platform"]
    if stand_ins := {options.encoder, options.decoder} - {ENCODER, DECODER}:
        print(f"The models are not those in the titles: {', '.join(stand_ins)}.")
    suited = [name for name in JOBS if name != "bfloat16" or name in machine["precisions"][1:]]
    report, failed = {"machine": machine, "scale": options.scale, "jobs": {}}, False
    for name in options.jobs or suited:
        began = time.monotonic()
        with TemporaryDirectory(prefix="jaxtrain-benchmark-") as scratch:
            job = JOBS[name](options, Path(scratch))
            print(f"\n### {job.title}\n", flush=True)
            try:
                results = race(job, machine, Path(scratch))
            except ProcessError as error:
                print(f"This job failed. {error}", file=sys.stderr, flush=True)
                failed = True
                continue
        seconds = time.monotonic() - began
        report["jobs"][name] = {"title": job.title, "seconds": seconds, "results": results}
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")
        print(f"{table(job, results)}\n\nThis job took {seconds:.0f} s.", flush=True)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
