import json
import os
from types import SimpleNamespace

import jax
import psutil
import pytest

from jaxtrain.config.schema import HardwareConfig
from jaxtrain.errors import UserError
from jaxtrain.hardware import devices, nvml
from jaxtrain.hardware.chips import peak_flops
from jaxtrain.hardware.precision import choose_precision, matmul_precision
from tests import stand_ins
from tests.hardware import children


def gpu(capability="7.5", kind="Tesla T4", **stats):
    return SimpleNamespace(
        platform="gpu",
        device_kind=kind,
        compute_capability=capability,
        process_index=0,
        local_hardware_id=0,
        memory_stats=lambda: stats or None,
    )


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """NVIDIA's driver, with a busy T4 and an idle L4."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    stand_ins.install(monkeypatch, tmp_path, "pynvml", stand_ins.NVML)
    devices._first_gpu.cache_clear()
    yield
    devices._first_gpu.cache_clear()


def start_twice_and_compile():
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    for _ in range(2):
        found = devices.start_backend(HardwareConfig(deterministic=True))
    jax.jit(lambda x: x + 1)(1)
    return {
        "line": devices.describe(found),
        "flags": os.environ["XLA_FLAGS"],
        "cache": jax.config.jax_compilation_cache_dir,
        "hits": events.count("/jax/compilation_cache/cache_hits"),
        "misses": events.count("/jax/compilation_cache/cache_misses"),
    }


@pytest.mark.slow
@pytest.mark.core
def test_a_warm_start_compiles_nothing(tmp_path):
    settings = {"JAXTRAIN_CACHE": str(tmp_path), "XLA_FLAGS": ""}
    (cold,) = children.results(children.start(start_twice_and_compile, **settings))
    (warm,) = children.results(children.start(start_twice_and_compile, **settings))
    assert cold == {
        "line": "Using 8 CPU devices.",
        "flags": "--xla_gpu_deterministic_ops=true",
        "cache": str(tmp_path / "compilation"),
        "hits": 0,
        "misses": 1,
    }
    assert warm == cold | {"hits": 1, "misses": 0}


def test_the_users_own_cache_is_left_alone(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        devices.start_backend(HardwareConfig())
        assert jax.config.jax_compilation_cache_dir == str(tmp_path)
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


def test_an_unusable_cache_folder_is_only_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "file"))
    assert len(devices.start_backend(HardwareConfig(platform="cpu"))) == 8
    assert "JAXTRAIN_CACHE" in caplog.text


@pytest.mark.core
def test_an_absent_platform_is_an_error_with_the_fix(monkeypatch, driver):
    jax.devices()  # Started as conftest.py says, before the variable goes.
    with pytest.raises(UserError, match=r"platform is tpu.*8 CPU devices.*JAX_PLATFORMS=cpu"):
        devices.start_backend(HardwareConfig(platform="tpu"))
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(UserError, match="Change runtime type"):
        devices.start_backend(HardwareConfig(platform="tpu"))
    with pytest.raises(UserError, match=r"has a Tesla T4.*jax\[cuda12\]"):
        devices.start_backend(HardwareConfig(platform="gpu"))


def test_deterministic_after_jax_has_started_says_so(monkeypatch, caplog):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr(jax, "devices", lambda platform=None: [gpu()])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    devices.start_backend(HardwareConfig(deterministic=True))
    assert "too late" in caplog.text


@pytest.mark.parametrize(("visible", "name"), [("1", "NVIDIA L4"), ("", None), ("-1", None)])
def test_a_hidden_gpu_is_not_called_unused(monkeypatch, driver, visible, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.unused_gpu() == name


@stand_ins.FAULTS
def test_a_broken_driver_is_asked_once(monkeypatch, tmp_path, caplog, driver, fault, cause):
    stand_ins.install(
        monkeypatch, tmp_path, "pynvml", f"def nvmlInit(): {fault}\nNVMLError = OSError"
    )
    monkeypatch.setattr(nvml, "DRIVER_SECONDS", stand_ins.deadline(fault))
    assert devices.unused_gpu() is None
    assert "unused_gpu" not in devices.device_report()
    (line,) = caplog.messages
    assert "NVML" in line and cause in line


@pytest.mark.core
def test_the_report_leaves_out_what_it_cannot_read():
    report = json.loads(json.dumps(devices.device_report()))
    assert (report["platform"], report["count"], report["precisions"][0]) == ("cpu", 8, "float32")
    assert report["devices"] == [{"name": name} for name in report["names"]]


def test_the_report_of_a_gpu(driver):
    device = gpu(bytes_in_use=5, bytes_limit=-1)
    (reading,) = devices.device_report([device])["devices"]
    assert reading == {"name": str(device), "bytes_in_use": 5, "utilisation": 87}


def test_memory_limit():
    assert devices.memory_limit(jax.devices(), "2GiB") == 2**31
    assert 0 < devices.memory_limit(jax.devices(), "auto") < psutil.virtual_memory().total / 8
    assert devices.memory_limit([gpu(bytes_limit=1000)], "auto") == 950
    assert devices.memory_limit([gpu(bytes_limit=1000)], "2GB") == 1000
    assert devices.memory_limit([gpu(bytes_limit=1000, bytes_in_use=400)], "auto") == 570
    assert devices.memory_limit([gpu(bytes_limit=-1)], "auto") == pytest.approx(12.825e9)


@pytest.mark.parametrize(
    ("kind", "flops"),
    [
        ("TPU v5 lite", 197e12),
        ("TPU v5", 459e12),
        ("Tesla V100-SXM2-16GB", 125e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA L40S", None),
        ("cpu", None),
    ],
)
def test_peak_flops(kind, flops):
    assert peak_flops(kind) == flops


@pytest.mark.parametrize(
    ("found", "precision"),
    [
        ([SimpleNamespace(platform="tpu")], "bfloat16"),
        ([SimpleNamespace(platform="cpu")], "float32"),
        ([gpu("6.1")], "float32"),
        ([gpu("7.5")], "float16"),
        ([gpu("8.0")], "bfloat16"),
        ([gpu("12.0")], "bfloat16"),
        ([gpu("8.9"), gpu("7.5")], "float16"),
    ],
)
def test_auto_precision(found, precision):
    assert choose_precision("auto", found) == precision


def test_a_precision_that_is_not_native_is_honoured_with_a_warning(caplog):
    assert choose_precision("bfloat16", [gpu("7.5")]) == "bfloat16"
    assert "would use float16" in caplog.text


@pytest.mark.parametrize(
    ("flags", "is_native"),
    [("avx2 avx512_bf16", True), ("amx_bf16", True), ("asimd bf16", True), ("avx2 f16c", False)],
)
def test_bfloat16_is_native_on_a_cpu_that_has_it(flags, is_native, tmp_path, monkeypatch, caplog):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flags}\n")
    monkeypatch.setattr("jaxtrain.hardware.precision._CPU_INFO", tmp_path / "cpuinfo")
    assert choose_precision("auto", jax.devices("cpu")) == "float32"
    assert choose_precision("bfloat16", jax.devices("cpu")) == "bfloat16"
    assert ("will be slow" in caplog.text) != is_native


@pytest.mark.core
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_float32_asks_for_the_highest_precision(precision):
    with matmul_precision(precision):
        text = jax.jit(lambda x: x @ x).lower(jax.ShapeDtypeStruct((2, 2), precision)).as_text()
    assert ("HIGHEST" in text) == (precision == "float32")
