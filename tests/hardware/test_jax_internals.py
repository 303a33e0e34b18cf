import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from jax._src import compilation_cache, distributed, hardware_utils, xla_bridge
from jax._src.interpreters import pxla

import jaxtrain
from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware import jax_internals, program_cache
from tests.hardware import children
from tests.run import runs


@pytest.mark.parametrize(
    ("platform", "build", "version"),
    [
        ("tpu", "Built on Jun 12 2025 16:39:57 (1749771597) cl/769337304", 4),
        ("tpu", "Built on Aug 25 2025 08:20:55 (1756135255) cl/799122805", 7),
        ("tpu", "Built on Jan 1 2026 00:00:00 (1767225600)", None),
        ("tpu", "Built on Jan 1 1970 00:00:00 (0)", None),
        ("tpu", "", None),
        ("gpu", "Built on Jun 12 2025 16:39:57 (1749771597)", None),
    ],
)
def test_only_an_old_libtpu_gets_an_old_mosaic_version(platform, build, version):
    client = SimpleNamespace(platform_version=f"PJRT C API\nTFRT TPU v5 lite\n{build}")
    device = SimpleNamespace(platform=platform, client=client)
    assert jax_internals.old_mosaic_version(device) == version


@pytest.mark.core
def test_jax_still_says_that_it_has_started():
    jax.devices()
    assert jax_internals.backends_are_initialized()


@pytest.mark.core
@pytest.mark.parametrize(
    ("plugin", "has_gpu", "is_said"),
    [("xla_cuda12", False, False), ("xla_cuda12", True, True), ("other", False, True)],
)
def test_a_failing_plugin_is_said_unless_it_is_cudas_and_there_is_no_card(
    monkeypatch, caplog, plugin, has_gpu, is_said
):
    name = f"jax_plugins.{plugin}"
    monkeypatch.setitem(sys.modules, name, mock.Mock(**{"initialize.side_effect": RuntimeError}))
    monkeypatch.setattr(xla_bridge, "jax_plugins", None)
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [mock.Mock(value=name)])
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: has_gpu)
    jax_internals.hush_idle_cuda_plugin()
    xla_bridge.discover_pjrt_plugins()
    assert (name in caplog.text) == is_said


def test_a_missing_name_costs_only_its_feature(monkeypatch):
    monkeypatch.delattr(xla_bridge, "backends_are_initialized")
    monkeypatch.delattr(distributed, "global_state")
    assert not jax_internals.backends_are_initialized()
    with pytest.raises(JaxtrainError, match="cannot reach the other hosts"):
        jax_internals.key_value_store()


def test_an_unknown_version_has_no_function_replaced(monkeypatch):
    before = compilation_cache.get_file_cache, pxla.is_default_layout
    monkeypatch.setattr(jax, "__version_info__", (*jax_internals.FIRST_UNKNOWN_VERSION, 0))
    assert not jax_internals.replace_jax_cache(object)
    jax_internals.assume_default_layouts.__wrapped__()
    assert (compilation_cache.get_file_cache, pxla.is_default_layout) == before


def train_without_private_names(folder):
    x, y = runs.blobs(20)
    with mock.patch.object(jax_internals, "import_module", side_effect=ImportError) as asked:
        predictions = runs.train(folder, {"training.steps": 3}, train=(x, y)).predict(x)
    return asked.called, program_cache.is_available(), len(predictions)


@pytest.mark.slow
def test_training_survives_the_loss_of_every_private_name(tmp_path):
    child = children.start(train_without_private_names, str(tmp_path / "run"))
    assert children.results(child) == [[True, False, 20]]


def test_no_other_module_names_what_is_private_to_jax_or_flax():
    private = re.compile(
        r"\b(jax|jaxlib|flax|nnx)(\.\w+)*\._[a-z]|\bjax\.(core|lib|interpreters)\b"
    )
    files = Path(jaxtrain.__file__).parent.rglob("*.py")
    assert [f.name for f in files if private.search(f.read_text())] == ["jax_internals.py"]
