"""What a training command writes as it goes and when it ends: `model/`, the summary, the report."""

import json
import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.checkpoints.atomic import write_text
from jaxtrain.hardware.chips import peak_flops
from jaxtrain.hardware.distributed import is_main
from jaxtrain.hardware.sharding import to_host
from jaxtrain.reporting.advice import advise
from jaxtrain.reporting.metrics_file import history, read_records
from jaxtrain.reporting.report import write_report
from jaxtrain.run.flops import flops_per_example
from jaxtrain.run.mistakes import worst_mistakes
from jaxtrain.run.model_folder import write_model
from jaxtrain.run.overview import facts
from jaxtrain.run.rig import Rig
from jaxtrain.run.summary import Status, write_summary
from jaxtrain.tasks.classification import Classification
from jaxtrain.training.progress import Progress
from jaxtrain.training.pure_model import Weights

logger = logging.getLogger(__name__)


class Outputs:
    def __init__(
        self, rig: Rig, folder: Path, progress: Progress, on_change: Callable[[], None]
    ) -> None:
        self._rig, self._folder, self._progress, self._on_change = rig, folder, progress, on_change
        self._resumed_from = progress.step or None

    def work_between(self, first: int, stop: int) -> dict[str, float]:
        """What some steps got through, by the name that it has once divided by their time."""
        order = self._rig.job.order
        examples = order.seen_before(stop) - order.seen_before(first)
        work: dict[str, float] = {"examples_per_second": examples}
        if (tokens := self._rig.planner.batches.tokens(first, stop)) is not None:
            work["tokens_per_second"] = tokens
        if self._peak_seconds_per_example:
            work["flops_utilisation"] = examples * self._peak_seconds_per_example
        return work

    def model_write(self, weights: Weights, step: int) -> Callable[[], None]:
        """Copies the weights now, as the next step will take them, and returns their writer."""
        job, freezing = self._rig.job, self._rig.job.workload.freezing
        unchanged = freezing.frozen.keys() & job.workload.stored.keys() if freezing.frozen else ()
        like = job.workload.model.params | job.workload.model.buffers
        gathered = ((p, to_host(w)) for p, w in weights.items() if p not in unchanged)
        copies = {path: np.array(array, like[path].dtype) for path, array in gathered if is_main()}

        def write() -> None:
            if is_main():
                parts = job.config, job.workload.blueprint, job.data.encoder
                write_model(self._folder / "model", *parts, copies, step, self._rig.plan.precision)
                self._on_change()

        return write

    def summary(self, status: Status, **results: Any) -> dict[str, Any]:
        rig, progress = self._rig, self._progress
        stopwatch = rig.machine.compiler.stopwatch
        seconds = stopwatch.training_seconds()
        work = self.work_between(0, progress.step) if progress.step and seconds else {}
        return {
            "status": status,
            "steps": progress.step,
            "resumed_from": self._resumed_from,
            "monitor": rig.job.config.training.monitor,
            "best_step": progress.best.step if progress.best else None,
            "train": {"examples": len(rig.job.data.train), "loss": None},
            "validation": None,
            "test": None,
            **facts(rig),
            "examples_per_second": 0.0,
            **{name: amount / seconds for name, amount in work.items()},
            "seconds": stopwatch.seconds(),
        } | results

    def write_summary(self, summary: dict[str, Any]) -> None:
        if is_main():
            write_summary(self._folder, summary)
            self._on_change()

    @property
    def shows_mistakes(self) -> bool:
        return type(self._rig.task) is Classification

    def write_mistakes(self, split: str, outputs: Any) -> None:
        task, data = self._rig.task, self._rig.job.data
        if is_main() and isinstance(task, Classification):
            found = worst_mistakes(
                task, outputs, getattr(data, split), data.sources[split], data.encoder
            )
            write_text(self._folder / "mistakes.json", json.dumps(found))

    def close(self, summary: dict[str, Any]) -> None:
        """Completes the summary from the records, and writes it, the report and any advice."""
        if not is_main():
            return
        records = read_records(self._folder)
        latest = {name: values[-1] for name, values in history(records).items()}
        summary["train"] |= {name: latest.get(name) for name in self._rig.task.train_metrics}
        write_summary(self._folder, summary)
        try:
            write_report([self._folder], self._folder / "report.html")
        except Exception as error:  # A page must not fail a run that has been saved.
            logger.warning("Could not write report.html: %s", error)
        for line in advise(summary, records):
            logger.info("%s", line)
        self._on_change()

    @cached_property
    def _peak_seconds_per_example(self) -> float | None:
        rig = self._rig
        if (peak := peak_flops(rig.machine.device.device_kind)) is None:
            return None
        batches = rig.planner.batches
        flops = flops_per_example(rig.job.workload, rig.task, batches.dataset, batches.one_row())
        return flops / (peak * rig.machine.compiler.mesh.size)
