"""Every test runs on eight fake CPU devices, with no cloud service and a cache of its own."""

import contextlib
import gc
import os
import shutil
import signal
import sys
import tempfile
import types
from importlib.metadata import version

import pytest

if "JAXTRAIN_TEST_CACHE" not in os.environ:  # Workers and child processes share the first one's.
    _CACHE = tempfile.TemporaryDirectory(prefix="jaxtrain-tests-")
    os.environ["JAXTRAIN_TEST_CACHE"] = _CACHE.name

os.environ.update(
    JAX_PLATFORMS=os.environ.get("JAXTRAIN_TEST_PLATFORMS", "cpu"),
    JAX_NUM_CPU_DEVICES="8",
    JAXTRAIN_CACHE=os.environ["JAXTRAIN_TEST_CACHE"],
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
)
if os.environ["JAX_PLATFORMS"] == "cpu":  # Tiny programs take longer to optimise than to run.
    _flags = "--xla_backend_optimization_level=0"
    if version("jaxlib").startswith("0.10."):  # Other versions abort at a flag that they lack.
        _flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", _flags)
if not os.environ.get("JAXTRAIN_TEST_HUB"):
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")

# A shell's background job inherits an ignored Ctrl-C, and would pass that on to its children.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With this marker, TensorBoard's reader does not spend ten seconds importing TensorFlow.
sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("notf"))

gc.set_threshold(20_000)  # At the default, collecting is a twelfth of the time that tracing takes.


@pytest.fixture(scope="session")
def shared_run(tmp_path_factory):
    """Trains once for each function and arguments, and gives the working folder its own copy."""
    folders = {}

    def copy(train, /, *arguments, **keywords):
        key = train, repr((arguments, keywords))
        if key not in folders:
            with contextlib.chdir(folder := tmp_path_factory.mktemp("shared")):
                train(*arguments, **keywords)
            folders[key] = folder
        shutil.copytree(folders[key], ".", dirs_exist_ok=True)

    return copy


def pytest_itemcollected(item):
    if item.get_closest_marker("product") and any(item.callspec.indices.values()):
        item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all that PyTorch, TensorFlow and JAX imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not os.environ.get("JAXTRAIN_TEST_HUB"):
        pytest.skip("set JAXTRAIN_TEST_HUB=1 to download real models")
