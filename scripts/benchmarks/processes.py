"""Calls a function in a fresh process, so that no measurement inherits another's state."""

import importlib
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple, NoReturn

ROOT = Path(__file__).resolve().parents[2]
KIB = 1024


class ProcessError(Exception):
    """Holds the end of a failed process's output."""


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


class _Process:
    """Has its caches in `folder`."""

    def __init__(self, command: Sequence[Any], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._log, self._origin_file = folder / "log.txt", folder / "origin"
        self._origin = self._paused_at = monotonic()
        self._origin_file.write_text(str(self._origin))
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        environment = os.environ | {
            "BENCHMARK_ORIGIN": str(self._origin_file),
            "JAXTRAIN_CACHE": str(folder / "cache"),
            "KERAS_BACKEND": "jax",
            "KERAS_HOME": str(folder / "keras"),
            "PYTHONPATH": os.pathsep.join(paths),
        }
        for name in ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"):
            environment.pop(name, None)
        with self._log.open("w") as output:
            arguments = [sys.executable, *map(str, command)]
            self.child = subprocess.Popen(arguments, env=environment, stdout=output, stderr=output)

    def wait(self, seconds: float) -> Usage | None:
        """None if it is still running after this long."""
        deadline = monotonic() + seconds
        while not (ended := os.wait4(self.child.pid, os.WNOHANG))[0]:
            if monotonic() >= deadline:
                return None
            sleep(0.02)
        self.child.returncode = status = os.waitstatus_to_exitcode(ended[1])
        if status:
            raise ProcessError(f"Exit status {status}:\n{self._log.read_text()[-3000:]}")
        return Usage(monotonic() - self._origin, ended[2].ru_maxrss * KIB)

    def pause(self) -> None:
        os.kill(self.child.pid, signal.SIGSTOP)
        self._paused_at = monotonic()

    def resume(self) -> None:
        """Moves its `clock` back by the length of the pause."""
        self._origin += monotonic() - self._paused_at
        self._origin_file.write_text(str(self._origin))
        os.kill(self.child.pid, signal.SIGCONT)


def run(command: Sequence[Any], folder: Path, watch: Callable[[int], None] | None = None) -> Usage:
    """Runs with its caches in `folder`. `watch` is given the process id many times a second."""
    process = _Process(command, folder)
    while not (usage := process.wait(0.01 if watch else math.inf)):
        watch(process.child.pid)
    return usage


def call_in_turns(calls: Mapping[str, Sequence[Any]], folder: Path, turn: float) -> dict[str, Any]:
    """The result of each `(function, *arguments)`. If one fails, the others are ended.

    One runs for `turn` seconds while the rest are stopped, and then the next does. So each has the
    whole machine, and a machine that speeds up or slows down does so for all.
    """
    folders = {name: folder / str(number) for number, name in enumerate(calls)}
    processes, results = {}, {}
    with ExitStack() as stopped:
        while waiting := [name for name in calls if name not in results]:
            for name in waiting:
                if name in processes:
                    processes[name].resume()
                else:
                    processes[name] = _Process(command(folders[name], *calls[name]), folders[name])
                    stopped.callback(processes[name].child.kill)
                try:
                    if processes[name].wait(turn if len(waiting) > 1 else math.inf):
                        results[name] = answer(folders[name])
                    else:
                        processes[name].pause()
                except ProcessError as error:
                    raise ProcessError(f"{name}: {error}") from None
    return {name: results[name] for name in calls}


def command(folder: Path, function: str, *arguments: Any) -> list[Any]:
    """What calls `module:function`. Its arguments and its result travel as JSON."""
    return [__file__, function, json.dumps(arguments), folder / "answer.json"]


def answer(folder: Path) -> Any:
    return json.loads((folder / "answer.json").read_text())


def call(
    function: str, folder: Path, *arguments: Any, watch: Callable[[int], None] | None = None
) -> Any:
    run(command(folder, function, *arguments), folder, watch)
    return answer(folder)


def import_all(modules: list[str]) -> None:
    """pip writes bytecode and uv does not. Whoever lacked it would start many seconds late."""
    for module in modules:
        with suppress(ImportError):
            importlib.import_module(module)


def clock() -> float:
    """The seconds for which this process has run since its launch, less others' turns."""
    file = Path(os.environ["BENCHMARK_ORIGIN"])
    while True:
        before, now, after = file.read_text(), monotonic(), file.read_text()
        if before == after:  # Else it was paused in between.
            return now - float(after)


def finish(result: Any) -> NoReturn:
    """Gives the caller this result, from any thread, and drops the work that is left."""
    Path(sys.argv[3]).write_text(json.dumps(result))
    os._exit(0)


if __name__ == "__main__":
    module, name = sys.argv[1].split(":")
    result = getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(result))
