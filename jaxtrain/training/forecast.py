"""How long a run would take on a TPU, from the compiler's figures and the run's own batches."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from jaxtrain.compiler import Program
from jaxtrain.data.batches import Use
from jaxtrain.data.packing import Shape
from jaxtrain.data.streams import Batch
from jaxtrain.hardware.chips import Chip
from jaxtrain.hardware.estimate import seconds_by_operation
from jaxtrain.tasks.chunked_loss import CHUNKS, chunk_size
from jaxtrain.training.compile import CompiledStep
from jaxtrain.training.evaluation import Evaluator
from jaxtrain.training.job import Job
from jaxtrain.training.step import PASSES, PREVIEWS

_SAMPLED_STEPS, _SAMPLED_SCORING_BATCHES = 500, 4


@dataclass
class _Work:
    """What one program does over a run."""

    calls: float = 0
    loops: Counter[str] = field(default_factory=Counter)

    def add(self, passes: list[Batch], times: float, devices: int) -> None:
        self.calls += times
        for batch in passes:
            groups = batch.weights.reshape(devices, -1)
            chunks = -(-(groups != 0).sum(axis=1).max() // chunk_size(groups.shape[1]))
            self.loops.update({PASSES: times, CHUNKS: times * int(chunks)})

    def seconds(self, program: Program, chip: Chip) -> float:
        passes = self.loops[PASSES]
        lengths = {PASSES: passes / self.calls, CHUNKS: self.loops[CHUNKS] / passes}
        lengths[PREVIEWS] = lengths[PASSES] - 1

        def trips(loop: str) -> float:
            # The innermost name counts. A loop over many steps has none, and is one step here.
            named = (name for name in (CHUNKS, PASSES, PREVIEWS) if name in loop)
            return next((lengths[name] for name in named), 1)

        by_operation = seconds_by_operation(program.compiled.as_text() or "", chip, trips)
        return self.calls * sum(by_operation.values())


def forecast(job: Job, step: CompiledStep, evaluator: Evaluator, chip: Chip) -> dict[str, float]:
    """Empty if the compiler gives no figures."""
    total, batches = job.calendar.total, step.batches
    work: dict[Program, _Work] = defaultdict(_Work)
    is_text = batches.one_row().is_packed
    sampled = np.unique(np.linspace(0, total - 1, _SAMPLED_STEPS if is_text else 1).astype(int))
    programs: dict[Use, Program] = {}
    for number in sampled.tolist():
        passes, _, room = batches.step(number, step.plan.microbatch_size)
        rows, *rest = passes[0].first.shape
        use = Use(Shape(rows, rest[0] if is_text else 0), room, room == 1)
        if use not in programs:
            programs[use] = step.program(use)[0]
        work[programs[use]].add(passes, total / len(sampled), batches.row_multiple)
    training = sum(done.seconds(program, chip) for program, done in work.items())
    if not training:
        return {}
    needed = job.flops_per_example * job.order.seen_before(total)
    peak = chip.peak_flops * step.compiler.mesh.size
    return {
        "estimated_seconds": training + _scoring_seconds(job, evaluator, chip),
        "estimated_seconds_per_step": training / total,
        "estimated_utilisation": float(needed / (training * peak)),
    }


def _scoring_seconds(job: Job, evaluator: Evaluator, chip: Chip) -> float:
    calendar = job.calendar
    evaluations = -(-calendar.total // (calendar.evaluate_every or calendar.total))
    work: dict[Program, _Work] = defaultdict(_Work)
    for split, forward, batches in evaluator.passes():
        rows = forward.rows(batches)
        sample = list(islice(batches.scoring(rows), _SAMPLED_SCORING_BATCHES))
        times = len(batches.dataset) / sum(_examples(*scored) for scored in sample)
        times *= evaluations if split == "validation" else 1
        for batch, _ in sample:
            work[forward.program(batches, rows)].add([batch], times, batches.row_multiple)
    return sum(done.seconds(program, chip) for program, done in work.items())


def _examples(batch: Batch, indices: np.ndarray) -> int:
    return int(batch.first.segments.max(axis=1).sum() if batch.is_packed else (indices >= 0).sum())
