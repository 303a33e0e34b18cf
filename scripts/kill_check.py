"""Kills real training processes with SIGKILL, and checks that each run still ends bit for bit
where a straight one does.

    python scripts/kill_check.py --kills 100

Each kill has a seeded phase, and a seeded number of glimpses of that phase before it strikes. After
some, the local folder is deleted too, and only the mirror is left. Needs the test extra.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from jaxtrain.checkpoints.checksums import DamagedError
from jaxtrain.checkpoints.manifest import verify

# The function that is running in each phase, and how many glimpses of it a run may give.
PHASES = {
    "start-up": ("run/start.py", None, 400),
    "training": ("training/steppers.py", "advance", 20),
    "saving": ("checkpoints/store.py", "_finish", 120),
    "pruning": ("checkpoints/atomic.py", "remove_folder", 4),
    "evaluation": ("run/rig.py", "score", 60),
    "mirroring": ("checkpoints/upload.py", None, 150),
    "writing model/": ("run/model_folder.py", "write_model", 6),
}
KILLS_PER_RUN = 5


def configs(folder: Path) -> dict[str, dict[str, Any]]:
    from tests.hf.tiny import tiny_folder

    words = random.Random(0)
    rows = [(" ".join(words.choices("abcde", k=words.randint(1, 20))), n % 2) for n in range(100)]
    (folder / "texts.csv").write_text("text,label\n" + "".join(f"{t},{n}\n" for t, n in rows))
    digits = {"train": "sklearn:digits", "limit": 100, "validation": 0.2}
    models = {
        "MLP with dropout": ({"name": "mlp", "hidden": [64], "dropout": 0.3}, digits),
        "BatchNorm CNN": (
            {"name": "cnn", "channels": [8], "hidden": [], "batch_norm": True},
            digits | {"augment": ["flip", "crop"]},
        ),
        "transformer with LoRA": (
            {"pretrained": str(tiny_folder(folder / "bert", "bert")), "lora": {"dropout": 0.1}},
            {"train": str(folder / "texts.csv"), "validation": 0.2},
        ),
    }
    common = {
        "optimizer": {"learning_rate": 0.02, "schedule": "cosine", "warmup": 3},
        "training": {"epochs": 8, "batch_size": 16, "plateau": {"patience": 1}},
        "logging": {"every": 2},
    }
    return {name: common | {"model": model, "data": data} for name, (model, data) in models.items()}


def kill_in(phase: str, glimpses: int) -> None:
    file, function, _ = PHASES[phase]
    while glimpses:
        time.sleep(0.0005)
        stacks = (traceback.walk_stack(frame) for frame in sys._current_frames().values())
        glimpses -= any(
            frame.f_code.co_filename.endswith(file) and function in (None, frame.f_code.co_name)
            for stack in stacks
            for frame, _ in stack
        )
    os.kill(os.getpid(), signal.SIGKILL)


def train(config: dict[str, Any], log: Path, moment: tuple[str, int] | None) -> None:
    import jaxtrain

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if moment:
        threading.Thread(target=kill_in, args=moment, daemon=True).start()
    jaxtrain.train(config)


def attempt(config: dict[str, Any], folder: Path, moment: tuple[str, int] | None) -> bool:
    """Runs the command once, checks where it continued from, and says whether it was killed."""
    expected, log = newest_whole(folder), folder / "log.txt"
    folder.mkdir(exist_ok=True)
    places = {
        "output": str(folder / "local"),
        "checkpoint": {"every": 3, "keep": 1, "mirror": str(folder / "mirror")},
    }
    process = multiprocessing.Process(target=train, args=(config | places, log, moment))
    process.start()
    process.join()
    said = log.read_text()
    require(process.exitcode in (0, -signal.SIGKILL), f"exit status {process.exitcode}:\n{said}")
    if "Plan:" in said:
        resumed = int(step[1]) if (step := re.search(r"Continuing from step (\d+)", said)) else 0
        require(resumed == expected, f"continued from step {resumed}, not {expected}:\n{said}")
    return process.exitcode != 0


def newest_whole(folder: Path) -> int:
    steps = [0]
    for checkpoint in folder.glob("*/checkpoints/[0-9]*"):
        with suppress(DamagedError):
            steps.append(verify(checkpoint).step)
    return max(steps)


def outcome(run: Path) -> dict[str, Any]:
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    last = json.loads((run / "summary.json").read_text())
    return {
        "weights": [file.read_bytes() for file in (run / "model").glob("*.safetensors")],
        "records": [(r["split"], r["step"], r["loss"], r["learning_rate"]) for r in records],
        "summary": [last[key] for key in ("status", "steps", "best_step", "validation")],
    }


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {failure}")


def check(kills: int, seed: int, folder: Path) -> None:
    models, chance = configs(folder), random.Random(seed)
    straight = {}
    for index, (name, config) in enumerate(models.items()):
        attempt(config, folder / f"straight-{index}", None)
        straight[name] = outcome(folder / f"straight-{index}" / "local")

    struck: Counter[tuple[str, str]] = Counter()
    phases, lost = itertools.cycle(PHASES), 0
    per_run = min(KILLS_PER_RUN, -(-kills // len(models)))
    for runs, name in enumerate(itertools.cycle(models), start=1):
        run = folder / f"run-{runs}"
        for phase in itertools.islice(phases, min(per_run, kills - struck.total())):
            if not attempt(models[name], run, (phase, chance.randint(1, PHASES[phase][2]))):
                break  # It finished first, which is no kill.
            struck[name, phase] += 1
            if chance.random() < 0.25 and (run / "local").exists():
                shutil.rmtree(run / "local")
                lost += 1
        attempt(models[name], run, None)
        for place in ("local", "mirror"):
            for part, value in outcome(run / place).items():
                require(value == straight[name][part], f"{run / place}: {part} differ ({name})")
        if struck.total() >= kills:
            break

    print(f"{'':<16}", *(f"{name:>22}" for name in models))
    for phase in PHASES:
        print(f"{phase:<16}", *(f"{struck[name, phase]:>22}" for name in models))
    print(f"{struck.total()} kills in {runs} runs, {lost} with the local folder lost too.")
    print("Every run ended bit-identical to its straight run, with each step logged once.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # Importing starts no back end, so each process can fork from one that has done the imports.
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["jaxtrain.run.command", "jaxtrain.run.saved"])
    scratch = Path(tempfile.mkdtemp(prefix="jaxtrain-kills-"))
    check(options.kills, options.seed, scratch)
    shutil.rmtree(scratch)  # After a failure, the runs are left to be looked at.
