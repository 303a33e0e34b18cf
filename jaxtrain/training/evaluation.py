"""A run's passes in inference mode: scoring its splits, and whatever its task needs first."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.compiler import Compiler, Program
from jaxtrain.data.batches import Batches
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.predictions import write_scored
from jaxtrain.data.splits import Subset
from jaxtrain.hardware.distributed import agree
from jaxtrain.inference.forward import Forward, counted
from jaxtrain.models.pure_model import Shapes, Weights
from jaxtrain.tasks.metrics import Scores
from jaxtrain.tasks.task import Outputs, in_order
from jaxtrain.training.answers import Answers
from jaxtrain.training.job import Job

FIRST_PASS = "first_pass.npz"
_MOST_PREDICTED = 2**21
"""Numbers in a file of validation predictions, which is then about 40 MB."""


class Scored(NamedTuple):
    scores: Scores
    collected: Any
    """What the task made of the outputs, to score them."""
    outputs: Any
    """All of them in order, if the split's predictions are kept."""


class Evaluator:
    def __init__(
        self, job: Job, compiler: Compiler, weights: Shapes, idle_bytes: int, on_trial: bool
    ) -> None:
        """`on_trial` means that it is not yet known whether this model overflows float16."""
        self._job, self._on_trial, self._stopwatch = job, on_trial, compiler.stopwatch
        forward = partial(
            Forward, model=job.model, weights=weights, compiler=compiler, idle_bytes=idle_bytes
        )
        first = job.first_pass
        self._score = forward(job.task.outputs)
        self._first = first and (
            self._score
            if first.function == job.task.outputs
            else forward(first.function, name=first.name)
        )
        self._first_outputs: dict[str, np.ndarray] = {}
        self.answers = Answers(job, compiler, weights, idle_bytes)

        self._first_step = job.data.train.select(job.order.at(0))
        splits = job.data.splits()
        peers = [s for fold in job.data.folds for s in (fold if first else [fold.validation])]
        peers += [dataset for name, dataset in splits.items() if first or name != "train"]
        peers += [self._first_step] * (compiler.precision == "float16")
        self._batches = partial(job.task.batches, compiler=compiler, peers=peers, is_foreseen=True)
        """All that is scored shares one shape, and so one program."""

    def passes(self) -> list[tuple[str, Forward, Batches]]:
        """Each that the run makes: what is passed, by what, and how."""
        job, splits = self._job, self._job.data.splits()
        held_out = [name for name in splits if name != "train"]
        scoring = [(name, self._score, self._batches(job.dataset(name))) for name in held_out]
        if self._first:
            return [("first", self._first, self._batches(s)) for s in splits.values()] + scoring
        if self._on_trial and not scoring:
            return [("trial", self._score, self._batches(self._first_step))]
        return scoring

    def start_compiling(self) -> None:
        for _, forward, batches in self.passes():
            forward.program(batches)

    def programs(self) -> list[Program]:
        """Waits to learn how many rows fit."""
        found = (forward.program(each, forward.rows(each)) for _, forward, each in self.passes())
        return list(dict.fromkeys(found))

    def overflows(self, weights: Weights) -> bool:
        """Whether float16 is still untested, and the first step's forward pass is not finite."""
        if not self._on_trial:
            return False
        outputs = (self._first or self._score)(weights, self._batches(self._first_step))
        parts = [
            part[indices >= 0] if part.ndim else part
            for batch, indices in outputs
            for part in jax.tree.leaves(batch)
        ]
        return agree([not all(np.isfinite(part).all() for part in parts)])[0]

    def begin(self, weights: Weights, checkpoint: Path | None) -> None:
        """Before any step: does what needs the starting weights, or reads it from a checkpoint."""
        if not (self._job.first_pass and self._job.first_pass.of_starting_weights):
            return
        if checkpoint:
            with np.load(checkpoint / FIRST_PASS) as saved:
                self._first_outputs = dict(saved)
        for split in self._job.data.splits():
            self.dataset(split, weights)

    def files(self) -> dict[str, bytes]:
        """What each checkpoint must hold for `begin`."""
        if not (self._job.first_pass and self._job.first_pass.of_starting_weights):
            return {}
        np.savez(file := io.BytesIO(), **self._first_outputs)  # type: ignore[arg-type]
        return {FIRST_PASS: file.getvalue()}

    def dataset(
        self, split: str, weights: Weights, must_stop: Callable[[], object] = lambda: False
    ) -> Dataset:
        """What the task is given. Its first pass runs the first time."""
        job = self._job
        if self._first and job.first_pass and split not in self._first_outputs:
            batches = self._batches(job.data.splits()[split])
            outputs = self._first(weights, batches, must_stop)
            title = f"{job.first_pass.title} over {split}"
            self._first_outputs[split] = in_order(counted(outputs, batches, title))
        return job.dataset(split, self._first_outputs.get(split))

    def score(self, split: str, weights: Weights, must_stop: Callable[[], object]) -> Scored:
        task = self._job.task
        with self._stopwatch.phase("evaluate"):
            dataset = self.dataset(split, weights, must_stop)
            batches, whole = self._batches(dataset), None
            outputs: Outputs = self._score(weights, batches, must_stop)
            if self.keeps_predictions(split):
                outputs = list(outputs)
                whole = in_order(outputs)
            collected = task.collect(outputs, dataset)
            written = self.answers.score(split, weights, must_stop)
            return Scored(task.evaluate(collected, dataset) | written, collected, whole)

    def keeps_predictions(self, split: str) -> bool:
        """A fold's always are, since the whole run is scored by them."""
        job = self._job
        if job.config.data.folds:
            return True
        if split != "validation" or not job.task.predicts_from_outputs:
            return False
        outputs = self._batches(job.dataset(split)).outputs()
        return outputs * job.data.encoder.outputs <= _MOST_PREDICTED

    def write_predictions(self, split: str, scored: Scored, path: Path) -> None:
        task, dataset = self._job.task, self._job.data.splits()[split]
        assert dataset.source is not None
        with np.errstate(all="ignore"):
            predictions = task.predict(dataset, lambda _: scored.outputs)
        rows = Subset(dataset.source, np.unique(dataset.source_rows()))
        write_scored(path, rows, task.encoder.target_names, predictions)
