"""Every test runs on eight fake CPU devices, with no cloud service and no shared cache."""

import os
import tempfile

import pytest

_CACHE = tempfile.TemporaryDirectory(prefix="jaxtrain-tests-")

os.environ.update(
    JAX_PLATFORMS=os.environ.get("JAXTRAIN_TEST_PLATFORMS", "cpu"),
    JAX_NUM_CPU_DEVICES="8",
    JAXTRAIN_CACHE=_CACHE.name,
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
)
if not os.environ.get("JAXTRAIN_TEST_HUB"):
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not os.environ.get("JAXTRAIN_TEST_HUB"):
        pytest.skip("set JAXTRAIN_TEST_HUB=1 to download real models")
