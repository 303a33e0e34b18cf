import os
import signal
import subprocess
import sys
import threading

import pytest

from jaxtrain.hardware import guard
from jaxtrain.hardware.guard import Guard, GuardError
from tests import stand_ins


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def work(function, version=1):
    with Guard("work", version) as guarded:
        return guarded.call(function)


def test_after_a_crash_the_work_is_left_out_until_the_note_goes(cache):
    script = (
        f"from jaxtrain.hardware.guard import Guard\nwith Guard('work', 1): {stand_ins.SEGFAULT}"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGSEGV
    for _ in range(2):
        with pytest.raises(GuardError, match="earlier process") as caught:
            work(int)
    assert work(int, version=2) == 0
    os.unlink(str(caught.value).rpartition("delete ")[2])  # noqa: PTH108
    assert work(int) == 0


def test_a_hang_is_left_behind_and_not_waited_for_again(monkeypatch):
    monkeypatch.setattr(guard, "GUARDED_SECONDS", 0.05)
    release = threading.Event()
    with pytest.raises(GuardError, match="no answer"):
        work(release.wait)
    release.set()
    with pytest.raises(GuardError, match="earlier process"):
        work(int)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_is_no_crash(error):
    def fail():
        raise error

    with pytest.raises(error):
        work(fail)
    assert work(int) == 0


def test_work_that_is_under_way_is_no_crash():
    assert work(lambda: work(int)) == 0


def test_a_cache_that_cannot_be_written_costs_nothing(cache):
    cache.touch()
    assert work(int) == 0
