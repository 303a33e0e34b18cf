import gzip
import signal
import subprocess
import sys
import threading

import jax
import pytest

from jaxtrain.hardware import guard
from jaxtrain.training.profiler import Profiler
from tests import stand_ins


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))


def profile(folder, take_step=int):
    profiler = Profiler([1, 3], folder, int, int)
    for step in range(5):
        profiler.at(step)
        take_step()
    profiler.close()


@pytest.mark.core
def test_the_trace_holds_the_training_threads_calls(tmp_path):
    def a_step_of_mine():
        pass

    profile(tmp_path, a_step_of_mine)
    (trace,) = tmp_path.glob("plugins/profile/*/perfetto_trace.json.gz")
    assert gzip.decompress(trace.read_bytes()).count(b'a_step_of_mine"') == 2


@pytest.mark.parametrize("call", ["start_trace", "stop_trace"])
@pytest.mark.parametrize("cause", ["ZeroDivisionError", "no answer"])
def test_a_profiler_that_fails_or_hangs_costs_one_line(tmp_path, monkeypatch, caplog, call, cause):
    release, hangs = threading.Event(), cause == "no answer"
    for name in ("start_trace", "stop_trace"):
        monkeypatch.setattr(jax.profiler, name, lambda *_, **__: None)
    monkeypatch.setattr(jax.profiler, call, lambda *_, **__: release.wait() if hangs else 1 / 0)
    monkeypatch.setattr(guard, "GUARDED_SECONDS", 0.5 if hangs else 120)
    profile(tmp_path)
    release.set()
    (line,) = caplog.messages
    assert "profiler failed" in line and cause in line


CRASH_WHILE_TRACING = f"""
import pathlib, sys
from jaxtrain.training.profiler import Profiler

Profiler([1, 3], pathlib.Path(sys.argv[1]), int, int).at(1)
{stand_ins.SEGFAULT}
"""


def test_a_run_that_crashed_while_tracing_continues_without(tmp_path, caplog):
    crashed = subprocess.run([sys.executable, "-c", CRASH_WHILE_TRACING, tmp_path])
    assert crashed.returncode == -signal.SIGSEGV
    profile(tmp_path)
    (line,) = caplog.messages
    assert "earlier process" in line
    assert not (tmp_path / "plugins").exists()
