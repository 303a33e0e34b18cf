"""The accelerators' drivers are stand-ins: these tests check what is done with their readings."""

import queue
import sys
from types import SimpleNamespace

import jax
import psutil
import pynvml
import pytest

from jaxtrain.reporting import system


def sample(devices, monkeypatch):
    monkeypatch.setattr(system, "SAMPLE_EVERY_SECONDS", 0.02)
    published = queue.Queue()
    monitor = system.SystemMonitor(devices, published.put)
    monitor.step = 7
    first = published.get(timeout=30)
    monitor.close()
    assert published.empty()
    return first, monitor.summary()


def device(platform, index=0, **stats):
    return SimpleNamespace(
        platform=platform, process_index=0, local_hardware_id=index, memory_stats=lambda: stats
    )


@pytest.mark.core
def test_a_cpu_has_no_accelerator_readings(monkeypatch):
    first, summary = sample(jax.devices("cpu"), monkeypatch)
    assert set(first) == {"step", "split", "ram_bytes", "cpu_utilisation"}
    assert set(summary) - {"unused_gpu"} == {"ram_bytes", "cpu_utilisation"}
    assert summary["ram_bytes"] == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
    assert 0 <= summary["cpu_utilisation"] <= 1


def test_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda handle: "Tesla T4",
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=[40, 80][handle]),
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    # The peak was reached before this run began, so it is another run's.
    devices = [device("gpu", n, bytes_in_use=100 + n, peak_bytes_in_use=900) for n in range(2)]
    first, summary = sample(devices, monkeypatch)
    for readings in (first, summary):
        assert readings["accelerator_utilisation"] == pytest.approx(0.6)
        assert readings["accelerator_bytes"] == 101
    assert summary["unused_gpu"] == "Tesla T4"


@pytest.mark.parametrize("offered", [True, False])
def test_tpu_duty_cycle(monkeypatch, offered):
    metrics = {"duty_cycle_pct": SimpleNamespace(data=lambda: ["90.00", "70.00"])}
    sdk = SimpleNamespace(tpumonitoring=SimpleNamespace(get_metric=metrics.get))
    monkeypatch.setitem(sys.modules, "libtpu", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "libtpu.sdk", sdk if offered else None)
    first, _ = sample([device("tpu")], monkeypatch)
    assert first.get("accelerator_utilisation", "absent") == (0.8 if offered else "absent")
    assert "accelerator_bytes" not in first
