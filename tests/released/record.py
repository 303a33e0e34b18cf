"""Saves runs with the released code, and what it did with them, into `saved/`.

    python -m tests.released.record [surface] [CASE ...]

Run it to add a case, never to make a failing test pass. It needs the git history, and PyTorch to
make the pretrained models. Each archive holds the data, `case.json`, the run as its first command
left it, and in `expected/` what the release then answered and reached when it continued.
"""

import contextlib
import copy
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.released.cases import CASES, write_case

RELEASE = "4ea83b9"
ROOT = Path(__file__).parents[2]
SAVED = Path(__file__).parent / "saved"


def main(names):
    with tempfile.TemporaryDirectory(prefix="released-") as scratch:
        work = Path(scratch)
        (work / "release").mkdir()
        export = ["git", "-C", ROOT, "archive", RELEASE, "jaxtrain", "docs"]
        exported = subprocess.run(export, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x", "-C", work / "release"], check=True, input=exported)
        cases = [name for name in names if name != "surface"]
        for name in cases:
            (work / name).mkdir()
            with contextlib.chdir(work / name):
                write_case(name)
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(work / "release"), str(ROOT)]),
            "JAXTRAIN_CACHE": str(work / "cache"),
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "8",
            "HF_HUB_OFFLINE": "1",
        }
        child = [sys.executable, "-m", __spec__.name, "--in-release", *names]
        subprocess.run(child, check=True, cwd=work, env=variables)


def in_release(names):
    import jaxtrain
    from tests.released import surface

    release = Path("release").absolute()
    assert Path(jaxtrain.__file__).is_relative_to(release), jaxtrain.__file__
    socket.gethostname = lambda: "host"  # TensorBoard's files are named after it.
    for name in names:
        if name == "surface":
            write_json(SAVED / "surface.json", surface.describe(release))
        else:
            with contextlib.chdir(name):
                save_run()
            pack(Path(name), SAVED / f"{name}.tar.xz")


def save_run():
    from safetensors.numpy import save_file

    from tests.released import replay

    case = replay.read("case.json")
    first_command(case)
    kept = replay.saved_folder(case)
    if kept != "run":
        shutil.rmtree("run")
    shutil.copytree(kept, "stopped")
    Path("expected").mkdir()
    write_json("expected/answers.json", replay.answers(case))
    replay.train(case)
    write_json("expected/outcome.json", replay.outcome())
    save_file(replay.weights(), "expected/weights.safetensors")
    for folder in {"run", kept}:
        shutil.rmtree(folder)
    Path("stopped").rename(kept)


def first_command(case):
    from tests.released import replay

    def press_stop(record):
        if (record["step"], record["split"]) == (case["stop"], "train"):
            signal.raise_signal(signal.SIGINT)

    if "stop" in case:
        with contextlib.suppress(KeyboardInterrupt):
            replay.train(case, callbacks=[press_stop])
        summary = replay.read("run/summary.json")
        assert (summary["status"], summary["steps"]) == ("interrupted", case["stop"]), summary
    else:
        shorter = copy.deepcopy(case)
        shorter["config"]["training"]["epochs"] = case["first_epochs"]
        replay.train(shorter)


def pack(folder, path):
    private = [os.fsencode(place) for place in (ROOT, sys.prefix, f"{Path.home()}/")]
    for file in filter(Path.is_file, folder.rglob("*")):
        assert not any(place in file.read_bytes() for place in private), f"{file} names a path"

    def anonymous(entry):
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        entry.mtime = int(entry.mtime)
        return entry

    with tarfile.open(path, "w:xz") as archive:
        for item in sorted(folder.iterdir()):
            archive.add(item, item.name, filter=anonymous)


def write_json(path, tree):
    Path(path).write_text(json.dumps(tree, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in-release"]:
        in_release(sys.argv[2:])
    else:
        main(sys.argv[1:] or ["surface", *CASES])
