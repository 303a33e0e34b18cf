"""Hands the planner a way to compile the real step, and keeps the programs of its choice."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
from flax import nnx
from jax.stages import Compiled

from jaxtrain.data.batches import Batches, DenseBatches
from jaxtrain.data.packed_batches import PackedBatches
from jaxtrain.hardware.planner import Layout, Sharding, choose_layout, peak_bytes
from jaxtrain.hardware.sharding import bytes_per_device
from jaxtrain.run.machine import Machine
from jaxtrain.run.record import Plan
from jaxtrain.run.workload import Workload
from jaxtrain.tasks.task import Task
from jaxtrain.training.compiler import total_bytes
from jaxtrain.training.optimizer import build_optimizer, rate_factor
from jaxtrain.training.prefetch import DEPTH
from jaxtrain.training.programs import Programs
from jaxtrain.training.pure_model import Mode, Weights
from jaxtrain.training.step import TrainStep
from jaxtrain.training.steppers import ManySteps, SingleSteps, Stepper

_SMALL_MODEL_BYTES = 32 * 2**20
_STACK_BYTES = 8 * 2**20
_LONGEST_STACK = 250


@dataclass
class Planner:
    workload: Workload
    machine: Machine
    task: Task
    batches: Batches
    warmup_steps: int
    total_steps: int

    def __post_init__(self) -> None:
        self._programs: dict[tuple[str, bool], Programs] = {}

    def choose(self) -> Plan:
        model, freezing = self.workload.model, self.workload.freezing
        hardware = self.workload.config.hardware
        first = self.programs(
            "fsdp" if hardware.sharding == "fsdp" else "data", hardware.remat is True
        )
        norms = {path for path, kind in model.modules.items() if issubclass(kind, nnx.BatchNorm)}
        plan_for, state_bytes = cache(self._plan_for), total_bytes((first.state, first.frozen))
        layout, _ = choose_layout(
            hardware,
            rows=self.batches.rows_per_step,
            data_devices=self.batches.row_multiple,
            limit=self.machine.memory_limit,
            measure=lambda layout: plan_for(layout).peak_bytes,
            can_remat=model.can_remat,
            has_batch_norm=bool(norms - freezing.frozen_modules),
            state_bytes=state_bytes,
            ample_rows=self._ample_rows() if state_bytes > _SMALL_MODEL_BYTES else None,
        )
        return plan_for(layout)

    def programs(self, sharding: Sharding, remat: bool) -> Programs:
        if (sharding, remat) not in self._programs:
            workload, compiler = self.workload, self.machine.compiler
            freezing, optimizer = workload.freezing, workload.config.optimizer
            step = TrainStep(
                model=workload.model,
                mode=Mode(True, compiler.precision, remat, freezing.frozen_modules),
                loss=self.task.loss,
                metric_names=self.task.train_metrics,
                optimizer=build_optimizer(
                    optimizer, compact=workload.config.model.lora is not None
                ),
                rate_factor=partial(
                    rate_factor,
                    schedule=optimizer.schedule,
                    warmup=self.warmup_steps,
                    total_steps=self.total_steps,
                ),
            )
            weights = freezing.params, freezing.buffers, freezing.frozen_in(compiler.precision)
            self._programs[sharding, remat] = Programs(step, compiler, *weights, sharding == "fsdp")
        return self._programs[sharding, remat]

    def largest_program(self, plan: Plan) -> tuple[Compiled, dict[str, Any]]:
        """The program that needs the most memory, and its abstract batch."""
        programs, compiler = self.programs(plan.sharding, plan.remat), self.machine.compiler
        batch = self.batches.largest(plan.microbatch_size)
        if plan.steps_per_upload > 1:
            stack = plan.steps_per_upload
            stacked = {
                n: jax.ShapeDtypeStruct((stack, *x.shape), x.dtype) for n, x in batch.items()
            }
            like = compiler.as_batch(stacked, axis=1)
            return programs.many(like), like
        like = compiler.as_batch(batch)
        return (programs.accumulate if self.accumulates(plan) else programs.whole)(like), like

    def stepper(self, plan: Plan, batches: Batches, frozen: Weights, first_step: int) -> Stepper:
        programs, steps = (
            self.programs(plan.sharding, plan.remat),
            range(first_step, self.total_steps),
        )
        if plan.steps_per_upload > 1:
            assert isinstance(batches, DenseBatches)
            return ManySteps(programs, frozen, batches.stacked, steps, plan.steps_per_upload)
        microbatches = partial(batches.step, rows=plan.microbatch_size)
        return SingleSteps(programs, frozen, microbatches, steps, self.accumulates(plan))

    def accumulates(self, plan: Plan) -> bool:
        return plan.microbatch_size < self.batches.rows_per_step

    def _ample_rows(self) -> int | None:
        tokens = self.machine.ample_tokens
        is_text = isinstance(self.batches, PackedBatches)
        if tokens is None or not (is_text and self.workload.blueprint.is_transformer):
            return None
        rows = max(round(tokens / self.batches.one_row()["inputs"].size), 1)
        # A step that is only a little larger stays whole, which saves adding up its gradients.
        return rows if self.batches.rows_per_step > 1.5 * rows else None

    def _plan_for(self, layout: Layout) -> Plan:
        plan = Plan(precision=self.machine.compiler.precision, **layout._asdict())
        programs = self.programs(plan.sharding, plan.remat)
        plan.steps_per_upload = self._stack(plan, programs)
        program, batch = self.largest_program(plan)
        passes = -(-self.batches.rows_per_step // plan.microbatch_size)
        uploaded = ((DEPTH + 1) * passes - 1) * bytes_per_device(batch)
        # A program's figure leaves out the arrays that it does not read, which are still there.
        unread = bytes_per_device(programs.state.optimizer) if self.accumulates(plan) else 0
        unread += bytes_per_device(programs.frozen) if self.task.feeder.features_given else 0
        # A packed step that overflows its one pass borrows an accumulator.
        may_overflow = not (self.accumulates(plan) or isinstance(self.batches, DenseBatches))
        borrowed = bytes_per_device(programs.gathered) if may_overflow else 0
        plan.peak_bytes = peak_bytes(program) + uploaded + unread + borrowed
        return plan

    def _stack(self, plan: Plan, programs: Programs) -> int:
        """Steps to upload at once: more than one for a small model that gains by looping."""
        if (
            self.accumulates(plan)
            or not isinstance(self.batches, DenseBatches)
            or jax.process_count() > 1
        ):
            return 1
        features_given = self.task.feeder.features_given
        if (
            total_bytes((programs.state, None if features_given else programs.frozen))
            > _SMALL_MODEL_BYTES
        ):
            return 1
        batch = self.batches.largest(plan.microbatch_size)
        # Inside a loop, XLA's CPU back end runs convolutions ten or more times slower.
        if self.machine.device.platform == "cpu" and self._convolves(batch):
            return 1
        room = min(_STACK_BYTES, self.machine.memory_limit // 50)
        return max(min(room // total_bytes(batch), _LONGEST_STACK), 1)

    def _convolves(self, batch: Any) -> bool:
        model = self.workload.model
        traced = jax.make_jaxpr(lambda w, b: self.task.outputs(model.module(w, Mode()), b))
        return "conv_general_dilated" in str(traced(model.params | model.buffers, batch))
