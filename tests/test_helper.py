import io
import math
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest

from jaxtrain.helper import Helper, HelperError, load
from tests import stand_ins

pytestmark = pytest.mark.core


@pytest.fixture
def helper():
    with closing(Helper()) as helper:
        yield helper


def test_calls_share_one_child_that_sees_no_accelerator(helper, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    child = helper.call(os.getpid, seconds=120)
    assert helper.call(os.getenv, "JAX_PLATFORMS", seconds=120) == "cpu"
    assert helper.call(os.getenv, "CUDA_VISIBLE_DEVICES", seconds=120) == "-1"
    with pytest.raises(HelperError, match="ValueError") as caught:
        helper.call(int, "x", seconds=120)
    assert "Exception" in caught.value.raised
    assert helper.call(str, "é\n" * 500_000, seconds=120) == "é\n" * 500_000
    assert helper.call(os.getpid, seconds=120) == child != os.getpid()
    helper.close()
    assert not psutil.pid_exists(child)


@pytest.mark.parametrize("module", ["rendering", "utilisation", "weights_and_biases"])
def test_a_module_that_a_child_runs_is_quick_to_import(helper, module):
    """Its library is imported only by the function that the child calls, so never by the parent."""
    helper.call(load, f"jaxtrain.reporting.{module}", seconds=120)
    loaded = helper.call(eval, "list(__import__('sys').modules)", seconds=120)
    heavy = {"jax", "numpy", "pydantic", "jinja2", "matplotlib", "wandb", "libtpu", "pynvml"}
    assert not heavy & set(loaded)


def test_an_error_keeps_the_cause_on_its_later_lines(helper):
    with pytest.raises(HelperError) as caught:
        helper.call(exec, "raise ImportError('Traceback:\\n  libfoo.so is missing')", seconds=120)
    assert str(caught.value) == "ImportError: Traceback: libfoo.so is missing"


def test_output_is_shown_only_on_request(helper, capfd):
    shown = io.StringIO()
    helper.call(print, "dropped", seconds=120)
    helper.call(print, "shown", seconds=120, echo=shown)
    assert (shown.getvalue(), *capfd.readouterr()) == ("shown\n", "", "")


def test_a_child_outlives_the_thread_that_started_it(helper):
    first = []
    thread = threading.Thread(target=lambda: first.append(helper.call(os.getpid, seconds=120)))
    thread.start()
    thread.join()
    assert [helper.call(os.getpid, seconds=120)] == first


def test_ctrl_c_ends_the_child(helper):
    child = helper.call(os.getpid, seconds=120)
    with pytest.raises(KeyboardInterrupt):
        helper.call(os.kill, os.getpid(), signal.SIGINT, seconds=120)
        helper.call(time.sleep, 600, seconds=math.inf)
    helper.close()
    assert not psutil.pid_exists(child)


def test_the_deadline_holds_when_the_child_does_not_even_read(helper):
    os.kill(helper.call(os.getpid, seconds=120), signal.SIGSTOP)
    with pytest.raises(HelperError, match="no answer"):
        helper.call(load, "x" * 5_000_000, seconds=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, only an idle child notices")
def test_a_hung_child_dies_with_a_parent_that_is_killed(tmp_path):
    announce = "import os; print(os.getpid(), flush=True)"
    stand_ins.write(tmp_path, "hangs", f"{announce}\n{stand_ins.HANG}")
    script = (
        "import sys; from jaxtrain.helper import Helper, load; sys.path.append(sys.argv[1]);"
        "Helper().call(load, 'hangs', seconds=600, echo=sys.stdout)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=-1) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    for _ in range(600):
        try:
            if child.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.1)
    child.kill()
    pytest.fail("The child outlived its parent.")
