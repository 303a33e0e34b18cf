"""Races jaxtrain against Trainer, Keras and PyTorch. Needs Linux and the `benchmark` extra.

Contestants run one after another, each in a fresh process with cold caches. jaxtrain goes first
and starts from the raw files. In the training jobs, the peers are handed the examples that it
trained on, already encoded and shuffled, so their times leave that work out.

Start-up is from launch to the end of the first step, plus any later compilation. Memory is the
device's peak on an accelerator, and the peak resident size on a CPU and for `command`.
"""

import argparse
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import processes
import yaml
from heat import Heat
from inputs import DATA_HELP, DECODER, ENCODER
from jobs import JOBS, Job, Peer
from processes import ProcessError, call, run
from tables import job_table

from jaxtrain.config.defaults import resolve
from jaxtrain.config.load import load_config

_IMPORTS = [
    "jaxtrain.cli.commands",
    "jaxtrain.run.command",
    "matplotlib.figure",
    "with_keras",
    "torch._dynamo",
]
_TRANSFORMER_IMPORTS = [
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
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--json", type=Path, metavar="FILE", help="rewritten after each job")
    add("--scale", type=float, default=1.0, help="multiplies the work; try 30 on an accelerator")
    add("--encoder", default=ENCODER, metavar="MODEL", help="stands in for DistilBERT")
    add("--decoder", default=DECODER, metavar="MODEL", help="stands in for SmolLM2")
    options = parser.parse_args()
    if options.scale <= 0:
        parser.error("--scale must be above 0")
    if not options.data.is_dir():
        parser.error(f"--data: {options.data} is not a folder")
    if {"mlp", "cnn"} & set(options.jobs) and not options.fashion_mnist.is_dir():
        parser.error(f"--fashion-mnist: {options.fashion_mnist} is not a folder")
    return options


def survey(options: argparse.Namespace) -> dict[str, Any]:
    models = {options.decoder} if "lora" in options.jobs else set()
    if set(options.jobs) - {"lora", "mlp", "lstm", "cnn"}:
        models.add(options.encoder)
    with TemporaryDirectory() as scratch:
        modules = [*_IMPORTS, *(_TRANSFORMER_IMPORTS if models else ())]
        with suppress(ProcessError):  # The contestant that needs a broken library will say so.
            call("processes:import_all", Path(scratch), modules)
        machine = call("machine:survey", Path(scratch), sorted(models))
    print(
        f"{machine['devices']} x {machine['kind']}, {os.cpu_count()} cores, {machine['precision']}."
        f" A matrix product peaks at {machine['peak_flops'] / 1e9:,.0f} GFLOP/s."
    )
    if machine["devices"] > 1:
        print("jaxtrain uses every device, and the peers use one.")
    if set(models) - {ENCODER, DECODER}:
        print(f"The models are not those in the titles: {', '.join(models)}.")
    return machine | {"models": sorted(models), "scale": options.scale}


def race(job: Job, machine: dict[str, Any], folder: Path) -> dict[str, Any]:
    config = job.config | {"output": str(folder / "run")}
    heat = Heat(
        config=resolve(load_config(config), machine["devices"]).model_dump(mode="json"),
        warm_up=job.warm_up,
        stretch=job.stretch,
        sample=str(folder / "sample.npz"),
        platform=machine["platform"],
        precision=machine["precision"],
    )
    results = _run_ours(job, heat, folder)
    for number, peer in enumerate(job.peers):
        try:
            results[peer.name] = _run_peer(job, peer, heat, folder / f"peer-{number}")
        except ProcessError as error:
            print(f"{peer.name} failed. {error}", file=sys.stderr, flush=True)
            results[peer.name] = {"skipped": "it failed", "failed": True}
    return results


def _run_ours(job: Job, heat: Heat, folder: Path) -> dict[str, Any]:
    if job.ours == "command":
        config = folder / "config.yaml"
        config.write_text(yaml.safe_dump(job.config | {"output": heat["config"]["output"]}))
        usage = run([processes.ROOT / "scripts/train.py", "--config", config], folder / "ours")
        return {"jaxtrain": {"rate": 1 / usage.seconds, "peak_bytes": usage.peak_bytes}}
    needs = {}
    if job.ours == "predict":
        needs = call("with_jaxtrain:make_model", folder / "set-up", heat)
    results = call(f"with_jaxtrain:{job.ours}", folder / "ours", heat)
    results["jaxtrain"] |= needs
    return results


def _run_peer(job: Job, peer: Peer, heat: Heat, folder: Path) -> dict[str, Any]:
    if job.ours != "command":
        return call(peer.function, folder, heat, *peer.arguments)
    answer = folder / "answer.json"
    usage = run([processes.__file__, peer.function, json.dumps([heat]), answer], folder)
    timed = {"rate": 1 / usage.seconds, "peak_bytes": usage.peak_bytes}
    return json.loads(answer.read_text()) or timed


def main() -> None:
    options = parse_options()
    # Given several GPUs, Trainer would multiply its batch size.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    machine = survey(options)
    os.environ["HF_HUB_OFFLINE"] = "1"  # The models are here now, and no clock waits for the hub.
    report, failed = {"machine": machine, "jobs": {}}, False
    for name in options.jobs:
        began = time.monotonic()
        with TemporaryDirectory(prefix="jaxtrain-benchmark-") as scratch:
            job = JOBS[name](options, Path(scratch))
            print(f"\n### {job.title}\n", flush=True)
            try:
                results = race(job, machine, Path(scratch))
            except ProcessError as error:
                print(f"jaxtrain failed. {error}", file=sys.stderr, flush=True)
                failed = True
                continue
        failed |= any("failed" in result for result in results.values())
        seconds = time.monotonic() - began
        report["jobs"][name] = {"title": job.title, "seconds": seconds, "results": results}
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")
        print(job_table(job, results, machine["peak_flops"]))
        print(f"\nThis job took {seconds:.0f} s.", flush=True)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
