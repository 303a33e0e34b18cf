"""Tries jaxtrain on the chip that is here, beside transformers' Trainer, and prints a table fit
for a bug report.

    python scripts/accelerator_check.py

It downloads nothing and ends within 8 minutes. The exit status is 1 if a check fails.
"""

import argparse
import json
import os
import platform
import re
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata, util
from pathlib import Path
from typing import Any

import psutil

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "benchmarks"))

import processes  # noqa: E402

Result = dict[str, Any]

PRECISIONS = ("bfloat16", "float16", "float32")
JOBS = ("imdb", "lora")
RACES = [job + side for job in JOBS for side in ("", "-trainer", "-compiled")]
NAMES = (*PRECISIONS, "kernels", "continuation", "fsdp", *RACES)
HEADER = "| Row | Result | Seconds | Tokens/s | Start-up, s | Memory, GB | Utilisation | Detail |"
PACKAGES = (
    *("jaxtrain", "jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax"),
    *("optax", "orbax-checkpoint", "transformers", "torch", "accelerate", "peft"),
)
CLOSING_SECONDS = 8
"""Kept back from the budget, to end the last child and remove its files."""


@dataclass
class Row:
    name: str
    function: str
    """`module:function`. It is called with a folder of its own, its job if any, and `arguments`."""
    arguments: tuple[Any, ...] = ()
    share: float = 0.25
    """The most of the budget that it may take."""
    skipped: str | None = None
    job: str | None = None
    is_peer: bool = False


@dataclass
class Check:
    """Runs each row in a child. This process must not start JAX or CUDA, which hold the chip."""

    folder: Path
    budget: float
    small: bool = False
    peak_flops: float | None = None
    started: float = field(default_factory=time.monotonic)
    results: dict[str, Result] = field(default_factory=dict)
    _made: dict[str, Any] = field(default_factory=dict)

    def run(self, row: Row) -> Result:
        began = time.monotonic()
        own, end = began + row.share * self.budget, self.started + self.budget - CLOSING_SECONDS
        if row.skipped:
            result = {"result": "skipped", "detail": row.skipped}
        elif began >= end:
            result = {"result": "out of time", "detail": "the budget was spent before its turn"}
        else:
            result = self._attempt(row, min(own, end), must_end=own < end and not row.is_peer)
            result["seconds"] = time.monotonic() - began
            shutil.rmtree(self.folder / row.name, ignore_errors=True)
        self.results[row.name] = result
        return result

    def _attempt(self, row: Row, deadline: float, must_end: bool) -> Result:
        failed = "peer failed" if row.is_peer else "FAILED"
        try:
            if row.is_peer:
                self._once("check_trainer:read_libraries", (), deadline)
            job = [self._once(f"check_jobs:{row.job}", (self.small,), deadline)] if row.job else []
            answer = call(row.function, self.folder / row.name, (*job, *row.arguments), deadline)
        except TimeoutError as error:
            detail = f"stopped at its deadline; last output: {last_words(str(error))}"
            result = failed if must_end else "out of time"
            return {"result": result, "detail": detail, "output": str(error)}
        except (processes.ProcessError, OSError, ValueError) as error:
            status, _, output = str(error).partition("\n")
            detail = f"{status} {last_words(output)}"
            return {"result": failed, "detail": detail, "output": output}
        if "skipped" in answer:
            return {"result": "skipped", "detail": answer["skipped"]}
        if job:
            self._compare(row, answer, job[0]["flops_per_token"])
        return {"result": "ok" if answer.pop("passed") else failed} | answer

    def _once(self, function: str, arguments: tuple[Any, ...], deadline: float) -> Any:
        if function not in self._made:
            folder = self.folder / function.replace(":", "-")
            self._made[function] = call(function, folder, arguments, deadline)
        return self._made[function]

    def _compare(self, row: Row, answer: Result, flops_per_token: float) -> None:
        answer["flops_per_second"] = flops = answer["tokens_per_second"] * flops_per_token
        if self.peak_flops:
            answer["utilisation"] = flops / (self.peak_flops * answer["devices"])
        if row.is_peer and (ours := self.results.get(row.job, {}).get("tokens_per_second")):
            answer["detail"] += f"; jaxtrain is {ours / answer['tokens_per_second']:.2f}x as fast"


def call(function: str, folder: Path, arguments: tuple[Any, ...], deadline: float) -> Any:
    """The child's answer. At the deadline it is killed, with all that it started."""
    child: list[psutil.Process] = []

    def watch(process: int) -> None:
        child[:] = child or [psutil.Process(process)]
        if time.monotonic() >= deadline:
            raise TimeoutError((folder / "log.txt").read_text(errors="replace")[-3000:])

    try:
        return processes.call(function, folder, str(folder), *arguments, watch=watch)
    finally:
        if child and child[0].is_running():
            family = [*child, *child[0].children(recursive=True)]
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(family, timeout=3)  # The next row needs the chip.


def last_words(output: str) -> str:
    """The last error in a child's output, or else its last line."""
    errors = re.findall(r"(?m)^[\w.]*(?:Error|Exception): .*", output)
    return (errors or output.strip().splitlines() or ["none"])[-1][:200]


def rows(machine: Result) -> list[Row]:
    """The most important first, since a slow host does not get through all of them."""
    native = machine["precisions"]

    def learns(name: str, hardware: dict[str, Any], skipped: str | None) -> Row:
        return Row(name, "check_jaxtrain:learns", (hardware,), skipped=skipped)

    def precision(name: str) -> Row:
        return learns(name, {"precision": name}, None if name in native else "not native here")

    def ours(job: str) -> Row:
        return Row(job, "check_jaxtrain:speed", share=0.5, job=job)

    def peer(job: str, compiled: bool) -> Row:
        needs = ["torch", "accelerate", *(["peft"] if job == "lora" else [])]
        missing = ", ".join(name for name in needs if not util.find_spec(name))
        skipped = f"not installed: {missing}" if missing else None
        if machine["platform"] == "tpu":
            skipped = "Trainer is compared on GPUs and the CPU only"
        name = f"{job}-{'compiled' if compiled else 'trainer'}"
        arguments, share = (machine["platform"], native[0], compiled), 0.75 if compiled else 0.3
        return Row(name, "check_trainer:speed", arguments, share, skipped, job, is_peer=True)

    one_device = "there is one device" if machine["count"] == 1 else None
    return [
        precision(native[0]),
        Row("kernels", "check_jaxtrain:kernels_agree", (native,)),
        ours("imdb"),
        peer("imdb", compiled=False),
        Row("continuation", "check_jaxtrain:continues", share=0.35),
        *(precision(name) for name in PRECISIONS if name != native[0]),
        learns("fsdp", {"sharding": "fsdp", "remat": True}, one_device),
        ours("lora"),
        peer("lora", compiled=False),
        *(peer(job, compiled=True) for job in JOBS),
    ]


def line(name: str, result: Result) -> str:
    def figure(key: str, form: str, unit: float = 1) -> str:
        return form.format(result[key] / unit) if result.get(key) else ""

    cells = [
        name,
        result["result"],
        figure("seconds", "{:.0f}"),
        figure("tokens_per_second", "{:,.0f}"),
        figure("start_up", "{:.1f}"),
        figure("peak_bytes", "{:.2f}", 1e9),
        figure("utilisation", "{:.1%}") or figure("flops_per_second", "{:,.1f} GFLOP/s", 1e9),
        " ".join(result["detail"].replace("|", r"\|").split()),
    ]
    return f"| {' | '.join(cells)} |"


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--minutes", type=float, default=8, help="the budget; each row's deadline grows with it")
    add("--rows", nargs="+", choices=NAMES, default=NAMES, metavar="ROW", help=", ".join(NAMES))
    add("--small", action=argparse.BooleanOptionalAction, help="tiny models; the default on a CPU")
    add("--json", type=Path, metavar="FILE", help="rewritten after each row")
    options = parser.parse_args()
    if not options.minutes * 60 > CLOSING_SECONDS:
        parser.error(f"--minutes must leave more than {CLOSING_SECONDS} seconds")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json: {options.json} must be a file in a folder that exists")
    return options


def main(options: argparse.Namespace, folder: Path) -> int:
    paths = filter(None, [str(HERE), os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), HF_HUB_OFFLINE="1")
    check = Check(folder, options.minutes * 60)
    host = f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB of memory"
    found = versions()
    print(f"{', '.join(map(' '.join, found.items()))}. Host: {host}.\n")
    print(HEADER, re.sub(r"[^|]+", "---", HEADER), sep="\n", flush=True)

    def show(row: Row) -> Result:
        result = check.run(row)
        print(line(row.name, result), flush=True)
        if options.json:
            report = {"versions": found, "host": host, "small": check.small, "rows": check.results}
            options.json.write_text(json.dumps(report, indent=2) + "\n")
        return result

    machine = show(Row("devices", "check_jaxtrain:devices"))
    if "platform" not in machine:
        print("\nJAX did not start, so no other row was run.")
        return 1
    check.small = machine["platform"] == "cpu" if options.small is None else options.small
    check.peak_flops = machine["peak_flops"]
    for row in rows(machine):
        if row.name in options.rows:
            show(row)

    shapes = "Tiny models: the speeds say nothing of real ones." if check.small else "Real shapes."
    print(f"\n{shapes} It took {time.monotonic() - check.started:.0f} s.")
    if late := [name for name, r in check.results.items() if r["result"] == "out of time"]:
        print(f"For the rest, add: --minutes {3 * options.minutes:g} --rows {' '.join(late)}")
    return int(any(result["result"] == "FAILED" for result in check.results.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="jaxtrain-check-", ignore_cleanup_errors=True) as path:
        sys.exit(main(parse_options(), Path(path)))
