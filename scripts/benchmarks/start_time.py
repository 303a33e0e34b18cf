"""The time from launch to the end of a first step, as a ratio to that of another commit.

    python scripts/benchmarks/start_time.py --against COMMIT

The two take turns of a fifth of a second. A first start has empty caches, and a continued one has
those of the first.
"""

import argparse
import shutil
import subprocess
import sys
from compileall import compile_dir
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from inputs import ENCODER, fetch
from processes import ROOT, call_in_turns, clock
from tables import markdown

JOBS = ("table, with a mirror", "hub model", "local base, with LoRA", "small", "large")


def start(checkout: str, job: str, output: str, steps: int, base: str) -> float:
    sys.path.insert(0, checkout)
    import jaxtrain

    config: dict[str, Any] = {"output": output, "logging": {"every": 1}}
    config["training"] = {"steps": steps, "batch_size": 8}
    texts = ["a fine film", "a dull one"] * 8, [1, 0] * 8
    if job == JOBS[0]:
        config |= {"model": {"name": "mlp"}, "checkpoint": {"mirror": f"{output}-mirror"}}
        given: dict[str, Any] = {"train": "sklearn:digits"}
    elif job in JOBS[1:3]:
        model = {"pretrained": ENCODER} if job == JOBS[1] else {"pretrained": base, "lora": {}}
        config, given = config | {"model": model}, {"train": texts}
    else:
        from own_model import ROWS, transformer

        given = {"model": transformer(job), "train": ROWS}
    times: list[float] = []
    jaxtrain.train(config, callbacks=[lambda record: times.append(clock())], **given)
    return times[0]


def compare(job: str, other: Path, base: Path, repeats: int) -> list[str]:
    seconds: dict[int, list[dict[str, float]]] = {1: [], 2: []}
    for repeat in range(repeats):
        checkouts = [("ours", ROOT), ("theirs", other)][:: 1 if repeat % 2 else -1]
        with TemporaryDirectory() as folder:
            for steps, found in seconds.items():
                calls = {
                    name: ("start_time:start", str(path), job, f"{folder}/{name}", steps, str(base))
                    for name, path in checkouts
                }
                found.append(call_in_turns(calls, Path(folder), 0.2))
    return [
        f"{median(each['ours'] for each in found):.2f} s, "
        f"{median(each['ours'] / each['theirs'] for each in found):.3f}"
        for found in seconds.values()
    ]


def main() -> None:
    from jaxtrain.hf.pretrained import Pretrained

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", required=True, metavar="COMMIT")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        other, base = Path(scratch), Path(scratch, "base")
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", options.against])
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        for checkout in (ROOT, other):
            compile_dir(checkout / "jaxtrain", quiet=1)
        fetch(ENCODER)
        shutil.copytree(Pretrained.open(ENCODER).files.folder, base)
        rows = [[job, *compare(job, other, base, options.repeats)] for job in options.jobs]
    print(markdown([["Job", "First start", "Continued start"], *rows]))


if __name__ == "__main__":
    main()
