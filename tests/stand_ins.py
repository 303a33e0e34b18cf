"""Stand-ins for libraries, as files that helpers import too, and real ways for one to fail."""

import sys

import psutil
import pytest

SEGFAULT = "import ctypes; ctypes.string_at(0)"
ABORT = "import os; os.write(2, b'needs AVX\\n'); os.abort()"
# In native code and holding the interpreter's lock, so no thread or handler in Python can run.
HANG = "import ctypes; ctypes.PyDLL(None).sleep(600)"
RAISE = "raise ImportError('libfoo.so is missing')"

FAULTS = pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param(SEGFAULT, "crashed (Segmentation fault", id="segfault"),
        pytest.param(ABORT, "needs AVX", id="abort"),
        pytest.param(HANG, "no answer within", id="hang"),
        pytest.param(RAISE, "libfoo.so is missing", id="raise"),
    ],
)

NVML = """
from types import SimpleNamespace

NVMLError = OSError
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 2
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetName(handle): return ["Tesla T4", "NVIDIA L4"][handle]
def nvmlDeviceGetUtilizationRates(handle): return SimpleNamespace(gpu=[87, 0][handle])
"""


def write(folder, module, source):
    path = folder
    for name in module.split("."):
        path /= name
        path.mkdir(parents=True, exist_ok=True)
        (path / "__init__.py").touch()
    (path / "__init__.py").write_text(source)


def install(monkeypatch, folder, module, source):
    write(folder / "stand-ins", module, source)
    monkeypatch.syspath_prepend(folder / "stand-ins")
    for name in [name for name in sys.modules if name.split(".")[0] == module.split(".")[0]]:
        monkeypatch.delitem(sys.modules, name)


def deadline(fault):
    """Short only for what never answers, so that a busy machine fails no test."""
    return 0.5 if fault == HANG else 120


def children():
    return set(psutil.Process().children())
