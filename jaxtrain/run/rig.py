"""A job on its devices: the plan, the weights, and the ways to train and score them."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.data.batches import Batches
from jaxtrain.data.dataset import Column, Dataset
from jaxtrain.data.encoders.progress import with_progress
from jaxtrain.errors import UserError, did_you_mean
from jaxtrain.hardware.distributed import agree
from jaxtrain.hardware.sharding import bytes_per_device, place, place_rows, to_host
from jaxtrain.run.job import Job
from jaxtrain.run.machine import Machine
from jaxtrain.run.planning import Planner
from jaxtrain.run.record import Plan
from jaxtrain.run.scoring import Scorer, metrics_of
from jaxtrain.tasks.task import Feeder, Metrics, in_order
from jaxtrain.training.forward import Forward
from jaxtrain.training.pure_model import Weights
from jaxtrain.training.state import TrainState, as_arrays, from_arrays
from jaxtrain.training.steppers import Stepper


class Rig:
    def __init__(self, job: Job, machine: Machine, plan: Plan | None = None) -> None:
        """Makes a plan unless it is given one. It reads no weights and runs nothing."""
        self.job, self.machine = job, machine
        workload, compiler = job.workload, machine.compiler
        self._plain = workload.feeder()
        self._batches: dict[str, Batches] = {}
        train = workload.batches(job.data.train, compiler.mesh, training=True)
        feeder, example = self._plain, train.one_row()
        if job.record.caches_features:
            feeder = Feeder(features_given=True)
            width = workload.trace(self._plain.features, example).shape[-1]
            hollow = np.broadcast_to(np.float32(0), (len(job.data.train), width))
            train = workload.batches(
                _with_inputs(job.data.train, hollow), compiler.mesh, training=True
            )
        self.task = workload.with_metric_names(workload.task(compiler, feeder), example)
        if (monitor := job.config.training.monitor) not in self.task.monitors:
            hint = did_you_mean(monitor.removeprefix("val_"), self.task.monitors)
            raise UserError(f"training.monitor: this task has no metric {monitor!r}. {hint}")
        self.planner = Planner(
            workload, machine, self.task, train, job.record.warmup_steps, job.calendar.total
        )
        self.plan = plan or self.planner.choose()
        self.programs = self.planner.programs(self.plan.sharding, self.plan.remat)
        self.frozen: Weights = {}
        if not job.record.caches_features:
            self._batches["train"] = train

    def first_state(self) -> TrainState:
        like, config = self.programs.state, self.job.config
        weights = self._load(like.params | like.buffers)
        params, buffers = (
            {path: weights[path] for path in part} for part in (like.params, like.buffers)
        )
        seed = place(np.array(config.seed, np.uint32), like.seed.sharding)
        rate = place(np.array(config.optimizer.learning_rate, np.float32), like.peak_rate.sharding)
        return self.programs.first_state(params, buffers, seed, rate)

    def restored_state(self, store: CheckpointStore, step: int) -> TrainState:
        if self.programs.frozen:
            self._load({})
        return from_arrays(store.restore(step, as_arrays(self.programs.state)), self.programs.state)

    def overflows(self, state: TrainState) -> bool:
        """Whether the forward pass on the first batch is not finite."""
        workload, compiler = self.job.workload, self.machine.compiler
        batches = workload.batches(self.job.data.train, compiler.mesh)
        first = batches.step(0, min(self.plan.microbatch_size, batches.rows_per_step)).passes[0]
        batch, weights = place_rows(first, compiler.mesh), self.weights(state)
        loss = workload.task(compiler, self._plain).loss
        total, _ = Forward(workload.model, compiler, loss).program(weights, batch)(weights, batch)
        return agree([not np.isfinite(to_host(total))])[0]

    def weights(self, state: TrainState) -> Weights:
        return self.frozen | state.buffers | state.params

    def stepper(self, state: TrainState, first_step: int) -> Stepper:
        batches = self.batches("train", self.weights(state))
        return self.planner.stepper(self.plan, batches, self.frozen, first_step)

    def score(
        self, split: str, weights: Weights, must_stop: Callable[[], object]
    ) -> tuple[Metrics, Any]:
        """A split's metrics, and the outputs that they come from."""
        with self.machine.compiler.stopwatch.phase("evaluate"):
            batches = self.batches(split, weights, must_stop)
            outputs = self.task.collect(self._scorer(weights, batches, must_stop))
            return metrics_of(self.task, outputs, batches), outputs

    def batches(
        self, split: str, weights: Weights, must_stop: Callable[[], object] = lambda: False
    ) -> Batches:
        if split not in self._batches:
            workload, mesh = self.job.workload, self.machine.compiler.mesh
            dataset: Dataset = getattr(self.job.data, split)
            if self.job.record.caches_features:
                passes = self._backbone(weights, workload.batches(dataset, mesh), must_stop)
                counted = ((int((result[1] >= 0).sum()), result) for result in passes)
                title = f"Running the frozen backbone once over {split}"
                features = in_order(with_progress(counted, title, len(dataset)))
                dataset = _with_inputs(dataset, features)
            self._batches[split] = workload.batches(dataset, mesh, training=split == "train")
        return self._batches[split]

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.job.workload.model, self.machine, self.task.outputs, self._idle_bytes)

    @cached_property
    def _backbone(self) -> Scorer:
        return Scorer(self.job.workload.model, self.machine, self._plain.features, self._idle_bytes)

    @property
    def _idle_bytes(self) -> int:
        accumulator = self.programs.gathered if self.planner.accumulates(self.plan) else None
        return bytes_per_device((self.programs.state.optimizer, accumulator))

    def _load(self, also: Mapping[str, Any]) -> Weights:
        weights = self.job.workload.load_weights(self.programs.frozen | dict(also))
        self.frozen = {path: weights[path] for path in self.programs.frozen}
        return weights


def _with_inputs(dataset: Dataset, inputs: Column) -> Dataset:
    return Dataset.of({"inputs": inputs, "targets": dataset.column("targets")})


def free(tree: Any) -> None:
    """Gives device memory back now. A notebook's tracebacks and outputs keep references alive."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not leaf.is_deleted():
            leaf.delete()
