"""Calls a function in a fresh process, so that no measurement inherits another's state."""

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
KIB = 1024


class ProcessError(Exception):
    """Holds the end of a failed process's output."""


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


def run(command: Sequence[Any], folder: Path, watch: Callable[[int], None] | None = None) -> Usage:
    """Runs with its caches in `folder`. `watch` is given the process id many times a second."""
    folder.mkdir(parents=True, exist_ok=True)
    started, log = time.monotonic(), folder / "log.txt"
    environment = os.environ | {
        "BENCHMARK_STARTED": str(started),
        "JAXTRAIN_CACHE": str(folder / "cache"),
        "KERAS_BACKEND": "jax",
        "KERAS_HOME": str(folder / "keras"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    for name in ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"):
        environment.pop(name, None)
    with log.open("w") as output:
        arguments = [sys.executable, *map(str, command)]
        process = subprocess.Popen(arguments, env=environment, stdout=output, stderr=output)
    while not (ended := os.wait4(process.pid, os.WNOHANG if watch else 0))[0]:
        watch(process.pid)
        time.sleep(0.02)
    process.returncode = os.waitstatus_to_exitcode(ended[1])
    if process.returncode:
        raise ProcessError(f"Exit status {process.returncode}:\n{log.read_text()[-3000:]}")
    return Usage(time.monotonic() - started, ended[2].ru_maxrss * KIB)


def call(
    function: str, folder: Path, *arguments: Any, watch: Callable[[int], None] | None = None
) -> Any:
    """The result of `module:function`. It and the arguments travel as JSON."""
    answer = folder / "answer.json"
    run([__file__, function, json.dumps(arguments), answer], folder, watch)
    return json.loads(answer.read_text())


def import_all(modules: list[str]) -> None:
    """pip writes bytecode and uv does not. Whoever lacked it would start many seconds late."""
    for module in modules:
        with suppress(ImportError):
            importlib.import_module(module)


def since_start(moment: float) -> float:
    """Seconds from this process's launch to a reading of `time.monotonic`."""
    return moment - float(os.environ["BENCHMARK_STARTED"])


if __name__ == "__main__":
    module, name = sys.argv[1].split(":")
    result = getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(result))
