"""Chooses how a job runs on some devices, by compiling its real step. Nothing is run."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxtrain.compiler import Compiler, total_bytes
from jaxtrain.config.schema import HardwareConfig
from jaxtrain.config.units import format_size
from jaxtrain.data.batches import DenseBatches
from jaxtrain.data.packed_batches import PackedBatches
from jaxtrain.data.streams import Batch
from jaxtrain.hardware.planner import Strategy, choose_strategy, measure_or_read_error, peak_bytes
from jaxtrain.hardware.sharding import bytes_per_device
from jaxtrain.hardware.transfers import PREFETCHED
from jaxtrain.kernels.convolution import is_slow_in_a_loop
from jaxtrain.models.pure_model import Mode, Shapes
from jaxtrain.run_dir.formats import Plan
from jaxtrain.training.compile import CompiledStep, strategy_of
from jaxtrain.training.costs import pass_costs, scan_saves_time, small_tiles_save_time
from jaxtrain.training.evaluation import Evaluator
from jaxtrain.training.job import Job
from jaxtrain.training.triggers import Calendar

logger = logging.getLogger(__name__)

_SMALL_MODEL_BYTES = 32 * 2**20
_STACK_BYTES = 8 * 2**20
_LONGEST_STACK = 250
_AMPLE_TOKENS_PER_CORE = 512
"""Beyond this, a pass on the CPU takes more memory and is no faster."""


class Programs(NamedTuple):
    """All that is compiled for one plan."""

    step: CompiledStep
    evaluator: Evaluator


class Planner:
    def __init__(self, job: Job, compiler: Compiler, saved: Plan | None = None) -> None:
        """A `saved` plan, of an earlier command on the same machine, is followed if it fits."""
        if saved and saved.peak_bytes > compiler.memory_limit:  # Even its weights may not fit.
            _say_outgrown(saved.peak_bytes, compiler.memory_limit)
            saved = None
        self._job, self._compiler, self._saved = job, compiler, saved
        self._scan = saved.scan if saved else scan_saves_time(job, compiler)
        self._batches = job.task.batches(
            job.dataset("train"),
            compiler,
            training=True,
            sized_for=saved.sized_for if saved else self._longest_run,
            costs=pass_costs(job.model, compiler, self._scan),
            shaped_by=[fold.train for fold in job.data.folds],
        )
        self._by_strategy: dict[Strategy, Programs] = {}
        self._evaluators: dict[object, Evaluator] = {}

    def likeliest(self) -> Programs:
        """The first choice, which usually fits. It starts compiling, and is not waited for."""
        quiet = self._job.config.hardware  # It must give none of the warnings that `choose` will.
        if not self._job.model.can_remat:
            quiet = quiet.model_copy(update={"remat": "auto"})
        programs = self._programs(self._strategy(quiet, lambda _: 0, has_batch_norm=False))
        programs.step.largest()
        programs.evaluator.start_compiling()
        return programs

    def choose(self) -> Programs:
        """The fastest that fits."""
        if saved := self._saved:
            strategy, limit = strategy_of(saved), self._compiler.memory_limit
            # Another version of JAX may need more for the same program.
            if (peak := measure_or_read_error(lambda: self._measure(strategy), limit)) > limit:
                _say_outgrown(peak, limit)
                return Planner(self._job, self._compiler).choose()
        model, hardware = self._job.model, self._job.config.hardware
        norms = {path for path, kind in model.modules.items() if issubclass(kind, nnx.BatchNorm)}
        return self._programs(
            self._strategy(hardware, self._measure, bool(norms - model.frozen_modules))
        )

    def _strategy(
        self, hardware: HardwareConfig, measure: Callable[[Strategy], int], has_batch_norm: bool
    ) -> Strategy:
        if saved := self._saved:
            return strategy_of(saved)
        state_bytes = sum(self._state_bytes)
        return choose_strategy(
            hardware,
            rows=self._batches.rows_per_step,
            data_devices=self._batches.row_multiple,
            limit=self._compiler.memory_limit,
            measure=measure,
            can_remat=self._job.model.can_remat,
            has_batch_norm=has_batch_norm,
            state_bytes=state_bytes,
            ample_rows=self._ample_rows() if state_bytes > _SMALL_MODEL_BYTES else None,
        )[0]

    def _programs(self, strategy: Strategy) -> Programs:
        if strategy not in self._by_strategy:
            job, compiler, plan = self._job, self._compiler, self._saved or self._plan(strategy)
            pure = job.train_step(plan.precision, plan.remat)
            step = CompiledStep(pure, self._held(plan.scan), self._batches, plan, compiler)
            if (key := (plan.sharding, plan.scan)) not in self._evaluators:
                self._evaluators[key] = Evaluator(job, compiler, step.weights, step.idle_bytes)
            self._by_strategy[strategy] = Programs(step, self._evaluators[key])
        return self._by_strategy[strategy]

    @property
    def _longest_run(self) -> int:
        """In steps. Folds may differ a little, and must all choose the same shapes."""
        job = self._job
        orders = [replace(job.order, examples=len(fold.train)) for fold in job.data.folds]
        totals = [Calendar.of(job.config, order.steps_per_epoch).total for order in orders]
        return max(totals, default=job.calendar.total)

    def _plan(self, strategy: Strategy) -> Plan:
        # Unless a loop fixes the order, the compiler may recompute every block at once.
        scan = self._scan or (strategy.remat and self._job.model.layers > 1)
        return Plan(
            precision=self._compiler.precision,
            wide_range=self._compiler.wide_range,
            scan=scan,
            small_tiles=small_tiles_save_time(self._job, self._compiler, scan),
            sized_for=self._longest_run,
            steps_per_upload=self._steps_per_upload(strategy.microbatch_size),
            **strategy._asdict(),
        )

    def _measure(self, strategy: Strategy) -> int:
        """Each device's peak, which is noted in the plan."""
        step, batches, rows = self._programs(strategy).step, self._batches, strategy.microbatch_size
        program, batch = step.largest()
        passes = -(-batches.rows_per_step // rows) if step.holds_accumulator else 1
        uploaded = ((PREFETCHED + 1) * passes - 1) * bytes_per_device(batch)
        # A program's figure leaves out the arrays that it does not read, which are still there.
        idle = step.state.optimizer, step.state.average
        unread = bytes_per_device(idle) if step.holds_accumulator else 0
        unread += bytes_per_device(step.frozen) if self._job.record.caches_features else 0
        # A packed step that overflows its one pass borrows an accumulator.
        borrows = isinstance(batches, PackedBatches) and batches.largest(rows).alone
        borrowed = bytes_per_device(step.accumulator) if borrows else 0
        step.plan.peak_bytes = peak_bytes(program.compiled) + uploaded + unread + borrowed
        return step.plan.peak_bytes

    def _held(self, scan: bool) -> tuple[Shapes, Shapes, Shapes]:
        compiler = self._compiler
        return self._job.model.held(compiler.precision, scan=scan, stack_small=bool(compiler.chip))

    @cached_property
    def _state_bytes(self) -> tuple[int, int]:
        """Of all that training changes, and of the frozen weights."""
        params, buffers, frozen = self._held(self._scan)
        optimizer = jax.eval_shape(self._job.optimizer.init, params)
        average = (params, buffers) if self._job.config.training.ema else None
        return total_bytes((params, buffers, optimizer, average)), total_bytes(frozen)

    def _ample_rows(self) -> int | None:
        job, batches, cores = self._job, self._batches, os.cpu_count() or 1
        if self._compiler.chip or not job.model.layers or job.record.caches_features:
            return None
        if job.comparison:  # Its passes would run forward twice.
            return None
        tokens, step = cores * _AMPLE_TOKENS_PER_CORE, batches.rows_per_step
        if isinstance(batches, PackedBatches):
            rows = max(round(tokens / math.prod(batches.one_row().first.shape)), 1)
        else:  # Pictures or clips. Passes that divide the step need no filler.
            least = max(tokens / job.model.tokens_each(job.data.train), cores)
            rows = next((n for n in range(math.ceil(least), step) if step % n == 0), step)
        # A step that is only a little larger stays whole, which saves adding up its gradients.
        return rows if step > 1.5 * rows else None

    def _steps_per_upload(self, rows: int) -> int:
        """More than one for a small model that gains by looping."""
        batches, (changing, frozen) = self._batches, self._state_bytes
        is_small = changing + frozen * (not self._job.record.caches_features) <= _SMALL_MODEL_BYTES
        is_whole = isinstance(batches, DenseBatches) and rows >= batches.rows_per_step
        if not (is_small and is_whole) or jax.process_count() > 1:
            return 1
        batch = batches.example(batches.largest(rows).shape)
        model, task = self._job.model, self._job.task

        def forward(weights: Any, batch: Batch) -> Any:
            return task.outputs(model.module(weights, Mode()), batch)

        if is_slow_in_a_loop(self._compiler.platform, forward, model.params | model.buffers, batch):
            return 1
        room = min(_STACK_BYTES, self._compiler.memory_limit // 50)
        return max(min(room // total_bytes(batch), _LONGEST_STACK), 1)


def _say_outgrown(needed: int, limit: int) -> None:
    logger.info(
        "The run's plan needs %s on each device, and JAX now has %s. Planning again.",
        *map(format_size, (needed, limit)),
    )
