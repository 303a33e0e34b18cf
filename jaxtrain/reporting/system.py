"""Samples the accelerator, CPU and RAM in the background.

Utilisations are shares from 0 to 1. Memory is that of the fullest device, as JAX counts it: the
driver sees only the pool that JAX reserves at the start. An unavailable reading is left out.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import psutil

from jaxtrain.hardware.devices import unused_gpu
from jaxtrain.reporting.metrics_file import Record
from jaxtrain.reporting.utilisation import Utilisation

log = logging.getLogger(__name__)

SAMPLE_EVERY_SECONDS = 1.0
PUBLISH_EVERY_SAMPLES = 10


class SystemMonitor:
    """Sampling starts once `step` is set, so that compiling does not count as idling."""

    def __init__(self, devices: Sequence[jax.Device], publish: Callable[[Record], None]) -> None:
        self.step: int | None = None
        self._published_step: int | None = None
        self._publish = publish
        self._devices = [d for d in devices if d.process_index == jax.process_index()]
        indices = [device.local_hardware_id or 0 for device in self._devices]
        self._utilisation = Utilisation(devices[0].platform, indices)
        self._process = psutil.Process()
        self._cpu_clock = (time.monotonic(), time.process_time())
        self._earlier_peak = _attempt(lambda: self._memory("peak_bytes_in_use")) or 0
        self._totals: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self._peaks: dict[str, float] = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def summary(self) -> dict[str, Any]:
        """Mean utilisations, peak bytes, and the name of a GPU that JAX is not using."""
        self._count(self._memory_readings())  # A short run may have had no sample.
        with self._lock:
            means = {key: total / self._counts[key] for key, total in self._totals.items()}
            summary: dict[str, Any] = means | self._peaks
        # JAX's own peak misses nothing between samples, but may be an earlier run's.
        peak = _attempt(lambda: self._memory("peak_bytes_in_use")) or 0
        if peak > self._earlier_peak:
            summary["accelerator_bytes"] = peak
        if gpu := _attempt(unused_gpu):
            summary["unused_gpu"] = gpu
        return summary

    def close(self) -> None:
        self._closing.set()
        self._utilisation.close()
        self._thread.join(SAMPLE_EVERY_SECONDS)  # A call to the device may hang.

    def _run(self) -> None:
        samples, closing = 0, False
        while not closing:
            closing = self._closing.wait(SAMPLE_EVERY_SECONDS)
            cpu = self._cpu_utilisation()
            if (step := self.step) is None:
                continue
            readings = self._memory_readings()
            if not closing:  # By then the devices have stopped working.
                busy = self._utilisation.read()
                readings |= _known(cpu_utilisation=cpu, accelerator_utilisation=busy)
            self._count(readings)
            due = closing or samples % PUBLISH_EVERY_SAMPLES == 0
            if due and step != self._published_step:
                self._published_step = step
                self._publish({"step": step, "split": "system", **readings})
            samples += 1

    def _count(self, readings: dict[str, float]) -> None:
        with self._lock:
            for key, value in readings.items():
                if key.endswith("_bytes"):
                    self._peaks[key] = max(value, self._peaks.get(key, 0))
                else:
                    self._totals[key] = self._totals.get(key, 0) + value
                    self._counts[key] += 1

    def _memory_readings(self) -> dict[str, float]:
        return _known(
            ram_bytes=_attempt(lambda: self._process.memory_info().rss),
            accelerator_bytes=_attempt(lambda: self._memory("bytes_in_use")),
        )

    def _memory(self, key: str) -> int | None:
        values = [(device.memory_stats() or {}).get(key, -1) for device in self._devices]
        return max((value for value in values if value >= 0), default=None)

    def _cpu_utilisation(self) -> float:
        """This process's share of its cores, since the last call."""
        wall, cpu = self._cpu_clock
        self._cpu_clock = now, cpu_now = time.monotonic(), time.process_time()
        cores = _attempt(lambda: len(self._process.cpu_affinity())) or psutil.cpu_count() or 1
        return min(1.0, (cpu_now - cpu) / max(now - wall, 1e-9) / cores)


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception as error:  # Each driver has errors of its own.
        log.debug("A system reading is unavailable: %s", error)
        return None


def _known(**readings: float | None) -> dict[str, float]:
    return {key: value for key, value in readings.items() if value is not None}
