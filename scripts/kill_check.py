"""Kills real training processes with SIGKILL, and checks that each run still ends bit for bit
where a straight one does.

    python scripts/kill_check.py --kills 100

Each kill has a seeded phase, and a seeded number of glimpses of that phase before it strikes. After
some, the local folder is deleted too, and only the mirror is left. Needs the test extra.
"""

import argparse
import faulthandler
import gc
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

import jaxtrain
from jaxtrain import api
from jaxtrain.checkpoints.checksums import DamagedError
from jaxtrain.checkpoints.manifest import verify
from jaxtrain.config.load import load_config
from jaxtrain.reporting.console import show_messages

# The function that is running in each phase, and how many glimpses of it a run may give.
PHASES = {
    "start-up": ("training/start.py", None, 400),
    "training": ("training/steppers.py", "advance", 20),
    "saving": ("checkpoints/store.py", "_finish", 120),
    "pruning": ("atomic.py", "remove_folder", 4),
    "evaluation": ("training/evaluation.py", "score", 60),
    "mirroring": ("checkpoints/upload.py", None, 150),
    "writing model/": ("run_dir/writer.py", "write_model", 6),
}
KILLS_PER_RUN = 5
TRIES = "--try"


def configs(folder: Path) -> dict[str, dict[str, Any]]:
    from tests.data.sounds import recorded, tone
    from tests.hf.encoder_decoders import folder_of
    from tests.hf.tiny import tiny_folder

    words = random.Random(0)
    rows = [(" ".join(words.choices("abcde", k=words.randint(1, 20))), n % 2) for n in range(100)]
    (folder / "texts.csv").write_text("text,label\n" + "".join(f"{t},{n}\n" for t, n in rows))
    pairs = "".join(f"{text[:9]},{text[-3:]} y,{text[-3:]} z\n" for text, _ in rows)
    (folder / "pairs.csv").write_text("prompt,chosen,rejected\n" + pairs)
    for pitch in range(4):
        recorded(folder / f"{pitch}.wav", tone(300 * 2**pitch))
    said = "".join(f"{n % 4}.wav,{text[:5]}\n" for n, (text, _) in enumerate(rows))
    (folder / "clips.csv").write_text("path,transcript\n" + said)
    for family in ("t5", "whisper"):
        folder_of(folder / family, family)
    llama = str(tiny_folder(folder / "llama", "llama"))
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
        "int4 with LoRA": (
            {"pretrained": llama, "lora": {}, "quantize": "int4"},
            {"train": str(folder / "pairs.csv"), "inputs": ["prompt"], "target": "chosen"}
            | {"validation": 0.2},
            "causal_lm",
        ),
        "preference": (
            {"pretrained": llama},
            {"train": str(folder / "pairs.csv"), "validation": 0.2},
            "preference",
        ),
        "embedding": (
            {"pretrained": str(folder / "bert")},
            {"train": str(folder / "pairs.csv"), "inputs": ["prompt", "chosen", "rejected"]}
            | {"validation": 0.2},
            "embedding",
            {"microbatch_size": 8},
        ),
        "seq2seq": (
            {"pretrained": str(folder / "t5")},
            {"train": str(folder / "pairs.csv"), "inputs": ["prompt"], "target": "chosen"}
            | {"validation": 0.2, "max_target_length": 8},
            "seq2seq",
        ),
        "speech recognition": (
            {"pretrained": str(folder / "whisper"), "dropout": 0.1},
            {"train": str(folder / "clips.csv"), "validation": 0.2, "language": "en"},
            "speech_recognition",
        ),
    }
    texts = {"train": str(folder / "texts.csv")}
    models["folds"] = ({"pretrained": str(folder / "bert")}, texts | {"folds": 3})
    models["sweep"] = ({"pretrained": str(folder / "bert")}, texts | {"validation": 0.2})
    common = {
        "optimizer": {"learning_rate": 0.02, "schedule": "cosine", "warmup": 3},
        "training": {"epochs": 8, "batch_size": 16, "plateau": {"patience": 1}},
        "logging": {"every": 2},
    }
    found = {
        name: common | dict(zip(("model", "data", "task", "hardware"), own, strict=False))
        for name, own in models.items()
    }
    for name in ("folds", "sweep"):
        found[name]["training"] = {"epochs": 3, "batch_size": 16, "ema": 0.9}
    found["sweep"][TRIES] = {"optimizer.learning_rate": [0.02, 0.01, 0.005]}
    return found


def kill_in(phase: str, glimpses: int) -> None:
    file, function, _ = PHASES[phase]
    while glimpses:
        time.sleep(0.0005)
        gc.disable()  # Python 3.11 can crash if it collects while reading another thread's stack.
        stacks = (traceback.walk_stack(frame) for frame in sys._current_frames().values())
        glimpses -= any(
            frame.f_code.co_filename.endswith(file) and function in (None, frame.f_code.co_name)
            for stack in stacks
            for frame, _ in stack
        )
        gc.enable()
    os.kill(os.getpid(), signal.SIGKILL)


def train(config: dict[str, Any], log: Path, moment: tuple[str, int] | None) -> None:
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    faulthandler.enable()
    if moment:
        threading.Thread(target=kill_in, args=moment, daemon=True).start()
    if tries := config.pop(TRIES, None):
        show_messages()
        api.sweep(load_config(config), tries, False, time.monotonic())
    else:
        jaxtrain.train(config)


def attempt(config: dict[str, Any], folder: Path, moment: tuple[str, int] | None) -> bool:
    """Runs the command once, checks where it continued from, and says whether it was killed."""
    names = [f"folds/{number}" for number in (1, 2, 3)] if "folds" in config["data"] else ["."]
    if TRIES in config:
        names = [f"learning_rate={rate}" for rate in config[TRIES]["optimizer.learning_rate"]]
    steps, log = dict(enumerate(newest_whole(folder, name) for name in names)), folder / "log.txt"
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
    # Of folds or a sweep, those that are done say so, and the first that is not must continue.
    if "Plan:" in said:
        member = said.partition("Plan:")[0].count("so there is nothing to do")
        said, expected = said.partition("Plan:")[0], steps.get(member, 0)
        resumed = int(step[1]) if (step := re.search(r"Continuing from step (\d+)", said)) else 0
        require(resumed == expected, f"continued from step {resumed}, not {expected}:\n{said}")
    return process.exitcode != 0


def newest_whole(folder: Path, member: str) -> int:
    steps = [0]
    for checkpoint in folder.glob(str(Path("*", member, "checkpoints/[0-9]*"))):
        with suppress(DamagedError):
            steps.append(verify(checkpoint).step)
    return max(steps)


def outcome(run: Path) -> dict[str, Any]:
    if (index := run / "jaxtrain_runs.json").exists():
        members = {name: outcome(run / name) for name in json.loads(index.read_text())["members"]}
        table = next(run.glob("*.csv")).read_text()
        return members | {"table": re.sub(r"(?m)^/.*/", "", table)}  # Less the folder's path.
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    last = json.loads((run / "summary.json").read_text())
    return {
        "weights": [file.read_bytes() for file in (run / "model").glob("*.safetensors")],
        "predictions": [file.read_bytes() for file in run.glob("*.csv")],
        "records": [(r["split"], r["step"], r["loss"], r["learning_rate"]) for r in records],
        "summary": [last[key] for key in ("status", "steps", "best_step", "validation")],
    }


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {failure}")


def check(kills: int, seed: int, folder: Path, only: list[str]) -> None:
    for file, function, _ in PHASES.values():
        code = (Path(jaxtrain.__file__).parent / file).read_text()
        require(function is None or f"def {function}(" in code, f"{file} has no {function}")
    models, chance = configs(folder), random.Random(seed)
    models = {name: models[name] for name in only or models}
    straight = {}
    struck: Counter[tuple[str, str]] = Counter()
    phases, lost = itertools.cycle(PHASES), 0
    per_run = min(KILLS_PER_RUN, -(-kills // len(models)))
    for runs, name in enumerate(itertools.cycle(models), start=1):
        run = folder / f"run-{runs}"
        if name not in straight:
            attempt(models[name], folder / f"straight-{runs}", None)
            straight[name] = outcome(folder / f"straight-{runs}" / "local")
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
    parser.add_argument("--only", nargs="+", default=[], metavar="KIND", help="such as folds sweep")
    options = parser.parse_args()
    # Importing starts no back end, so each process can fork from one that has done the imports.
    multiprocessing.set_start_method("forkserver")
    late = [
        "sklearn.metrics",
        "jinja2",
        "jaxtrain.reporting.charts",
        "jaxtrain.inference.predictor",
    ]
    multiprocessing.set_forkserver_preload(["jaxtrain.api", "jaxtrain.training.sweep", *late])
    scratch = Path(tempfile.mkdtemp(prefix="jaxtrain-kills-"))
    check(options.kills, options.seed, scratch, options.only)
    shutil.rmtree(scratch)  # After a failure, the runs are left to be looked at.
