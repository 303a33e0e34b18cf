"""The accelerators' drivers are stand-ins: these tests check what is done with their readings."""

import queue
from types import SimpleNamespace

import jax
import psutil
import pytest

from jaxtrain.hardware import nvml
from jaxtrain.reporting import system, utilisation
from tests import stand_ins


def sample(devices, monkeypatch, unused=None):
    monkeypatch.setattr(system, "unused_gpu", lambda: unused)
    monkeypatch.setattr(system, "SAMPLE_EVERY_SECONDS", 0.02)
    published = queue.Queue()
    monitor = system.SystemMonitor(devices, published.put)
    monitor.step = 7
    first = published.get(timeout=120)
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
    assert set(summary) == {"ram_bytes", "cpu_utilisation"}
    assert summary["ram_bytes"] == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
    assert 0 <= summary["cpu_utilisation"] <= 1


def test_gpus(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    stand_ins.install(monkeypatch, tmp_path, "pynvml", stand_ins.NVML)
    # The peak was reached before this run began, so it is another run's.
    devices = [device("gpu", n, bytes_in_use=100 + n, peak_bytes_in_use=900) for n in range(2)]
    first, summary = sample(devices, monkeypatch, unused="Tesla T4")
    for readings in (first, summary):
        assert readings["accelerator_utilisation"] == pytest.approx(0.435)
        assert readings["accelerator_bytes"] == 101
    assert summary["unused_gpu"] == "Tesla T4"


LIBTPU = """
class tpumonitoring:
    answers = iter({answers})

    def get_metric(name):
        assert name == "duty_cycle_pct"
        return tpumonitoring()

    def data(self):
        return next(self.answers)
"""


def test_tpu_duty_cycle(monkeypatch, tmp_path):
    answers = 'lambda: ["90.00", "70.00"], None'
    stand_ins.install(monkeypatch, tmp_path, "libtpu.sdk", LIBTPU.format(answers=answers))
    before = stand_ins.children()
    first, _ = sample([device("tpu")], monkeypatch)
    assert first["accelerator_utilisation"] == 0.8
    assert "accelerator_bytes" not in first
    assert stand_ins.children() <= before


def test_a_reading_may_come_late_but_is_not_asked_for_for_ever(monkeypatch, tmp_path, caplog):
    answers = '[None] * 9 + [["50"]] + [None] * 10 + [["50"]]'
    stand_ins.install(monkeypatch, tmp_path, "libtpu.sdk", LIBTPU.format(answers=answers))
    busy = utilisation.Utilisation("tpu", [0])
    assert [busy.read() for _ in range(21)] == [None] * 9 + [0.5] + [None] * 11
    assert len(caplog.messages) == 1


@stand_ins.FAULTS
@pytest.mark.parametrize(("platform", "module"), [("tpu", "libtpu.sdk"), ("gpu", "pynvml")])
def test_a_broken_driver_costs_one_reading(
    monkeypatch, tmp_path, caplog, platform, module, fault, cause
):
    stand_ins.install(monkeypatch, tmp_path, module, fault)
    monkeypatch.setattr(nvml, "DRIVER_SECONDS", stand_ins.deadline(fault))
    before = stand_ins.children()
    first, _ = sample([device(platform, bytes_in_use=5)], monkeypatch)
    assert set(first) == {"step", "split", "ram_bytes", "cpu_utilisation", "accelerator_bytes"}
    (line,) = caplog.messages
    assert "the run is not affected" in line and cause in line
    assert stand_ins.children() <= before
