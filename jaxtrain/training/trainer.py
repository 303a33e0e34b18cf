"""`Trainer`: plan and compile; make the state; step, log, evaluate and save; keep the best model.

The `Compiler` holds the mesh. `Planner` has it compile the pure step of `step.py`, `start` makes
the `TrainState` on the mesh, and `_train` is the loop that sends one through the other.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxtrain.checkpoints.ownership import MISTAKES, PREDICTIONS
from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.compiler import Compiler, shardings_of, total_bytes
from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware.distributed import agree, is_main
from jaxtrain.hardware.planner import is_out_of_memory, out_of_memory_advice
from jaxtrain.hardware.precision import Float16OverflowError
from jaxtrain.hardware.sharding import free, to_host
from jaxtrain.hardware.transfers import return_freed_memory
from jaxtrain.inference.forward import CutShortError
from jaxtrain.loading.find import saved_source
from jaxtrain.loading.model import Model
from jaxtrain.models.pure_model import Weights
from jaxtrain.reporting.reporter import Reporter
from jaxtrain.reporting.wording import duration
from jaxtrain.run_dir.formats import Evaluation, ModelCard, Plan, Status
from jaxtrain.run_dir.writer import RunWriter
from jaxtrain.tasks.metrics import FAILED, Scores
from jaxtrain.training.compile import strategy_of
from jaxtrain.training.evaluation import Scored
from jaxtrain.training.job import Job
from jaxtrain.training.overflows import OverflowWatch
from jaxtrain.training.planner import Planner
from jaxtrain.training.profiler import Profiler
from jaxtrain.training.progress import Journal, Progress
from jaxtrain.training.state import TrainState, as_arrays, from_arrays, restore_kept
from jaxtrain.training.steppers import Sent, Stepper
from jaxtrain.training.summary import plan_lines, summarise, work_between
from jaxtrain.training.triggers import Alarms

logger = logging.getLogger(__name__)

_SECONDS_TO_EXIT = 2.0
_TOO_BIG_TO_LOAD = (
    "The device ran out of memory while the weights were loading. Free what else holds its memory, "
    "such as an earlier model in this notebook, or lower hardware.memory_limit."
)


class DivergedError(JaxtrainError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged: the loss or the weights were not finite by step {step}. Earlier "
            "checkpoints are untouched. Try a lower optimizer.learning_rate, optimizer.clip_norm: "
            "1.0 or optimizer.warmup: 0.1, with --restart; and look for extreme values in the data."
        )


class Trainer:
    """Holds a job's compiled programs and frozen weights, and can fit with them more than once."""

    # Each call of `fit` sets these anew.
    run_dir: RunWriter
    state: TrainState
    progress: Progress
    resumed_from: int | None
    validated: dict[int, Scored]
    """By step, for the best and the latest: the kept model's predictions are written."""
    stepper: Stepper
    alarms: Alarms
    reporter: Reporter | None
    journal: Journal
    watch: OverflowWatch

    def __init__(
        self, job: Job, compiler: Compiler, plan: Plan | None = None, continues: bool = False
    ) -> None:
        """Makes a plan unless given one. If it `continues` a run, it loads only frozen weights."""
        self.job, self.config, self.model, self.record = job, job.config, job.model, job.record
        self.compiler, self.stopwatch = compiler, compiler.stopwatch
        planner = Planner(job, compiler, plan)
        with _advising(_TOO_BIG_TO_LOAD):
            # The weights load while the likeliest plan compiles, and again only if it is dropped.
            guess = planner.likeliest().step
            weights = self.model.load(guess.frozen if continues else guess.weights, compiler)
            with _freeing_on_error(weights):
                self.compiled, self.evaluator = planner.choose()
            if shardings_of(self.compiled.weights) != shardings_of(guess.weights):
                free(weights)
                weights = self.model.load(self.compiled.frozen, compiler)
        self.plan = self.compiled.plan
        self.frozen: Weights = {path: weights.pop(path) for path in self.compiled.frozen}
        self._starting_weights = weights
        """The first state takes these over."""

    def fit(
        self,
        run_dir: RunWriter,
        started: float | None = None,
        machine: dict[str, Any] | None = None,
        began_at: int | None = None,
    ) -> int | None:
        """Trains from the folder's newest checkpoint. Returns the signal that stopped it, if any.

        The time limit counts from `started`. A later command on the same `machine` keeps the plan.
        If it takes over from a trainer that overflowed, the command `began_at` an earlier step.
        """
        checkpoint, started = run_dir.checkpoints.newest(), started or time.monotonic()
        goal = {"training": self.config.training, "maximize": self.job.maximize}
        progress = Progress.model_validate((checkpoint.progress if checkpoint else {}) | goal)
        self.run_dir, self.progress, self.watch = run_dir, progress, OverflowWatch(progress)
        self.resumed_from = (progress.step if began_at is None else began_at) or None
        self.validated = {}
        with _advising(out_of_memory_advice(strategy_of(self.plan))), ExitStack() as exits:
            self.state = self.start(run_dir.checkpoints, progress.step)
            exits.callback(lambda: free(self.state))
            logger.info("%s", "\n".join(plan_lines(self.job, self.compiled)))
            if checkpoint and began_at is None:
                self.stopwatch.add(progress.seconds)
            self._recall_best()
            self._open_folder(machine)
            try:
                self._prepare_loop(started, exits)
                with self.alarms:
                    if not progress.step:
                        self._sample(self.weights, 0)
                    self.job.code.start_trials()
                    system = self._train()
                    run_dir.finish(self._conclude() | system, self.job.running_metrics)
            except Float16OverflowError:
                raise  # The run goes on.
            except BaseException as error:
                is_signal = isinstance(error, KeyboardInterrupt | SystemExit)
                with suppress(OSError, JaxtrainError):  # The first error is the one to report.
                    run_dir.stop_offering(write_last=not is_signal)
                    failed = self._summary("interrupted" if is_signal else "failed")
                    failed["steps"] = run_dir.last_saved_step()
                    failed["validation"] = progress.scores_at(run_dir.model_step(strictly=False))
                    run_dir.finish(failed, self.job.running_metrics)
                raise
        self.stopwatch.restart()
        return self.alarms.signal

    @property
    def weights(self) -> Weights:
        """The whole model, as it is evaluated."""
        return self.frozen | self.state.kept

    def close(self) -> None:
        free((self.frozen, self._starting_weights))

    # Setting up

    def start(self, checkpoints: CheckpointStore | None = None, first_step: int = 0) -> TrainState:
        """Makes or restores the state, while every program that is still needed compiles."""
        programs = self.compiled.programs(range(first_step, self.job.calendar.total))
        like, lengths = self.compiled.state, (self.job.record.warmup_steps, self.job.calendar.total)
        schedule = self.compiled.replicate(lengths, np.int32)
        self.evaluator.start_compiling()
        if checkpoints and first_step:
            arrays = checkpoints.restore(first_step, as_arrays(like))
            state = from_arrays(arrays, like, schedule)
        else:
            changing: Any = like.params | like.buffers
            weights = self._starting_weights or self.model.load(changing, self.compiler)
            params, buffers = (
                {p: weights.pop(p) for p in part} for part in (like.params, like.buffers)
            )
            seed = self.compiled.replicate(self.config.seed, np.uint32)
            rate = self.compiled.replicate(self.config.optimizer.learning_rate, np.float32)
            state = self.compiled.first_state(params, buffers, seed, rate, schedule)
        # On a GPU, compiling times kernels, and steps would disturb that.
        with _freeing_on_error(state):
            programs += self.evaluator.answers.programs(with_samples=not first_step)
            for program in programs + self.evaluator.programs():
                _ = program.compiled
        if self.compiler.chip:
            return_freed_memory()
        return state

    def _recall_best(self) -> None:
        """A run that grows must not lose a model that was better than any on the schedule."""
        progress, ended = self.progress, self.run_dir.summary()
        endings = [each for each in [self.job.record.ending] if each]
        grows = 0 < progress.step < self.job.calendar.total
        if grows and ended.get("model_step") == progress.step and ended.get("validation"):
            endings.append(Evaluation(step=progress.step, metrics=ended["validation"]))
        has_weights = cache(self.run_dir.has_weights)  # It may read the whole of model/.
        endings = [each for each in endings if has_weights(each.step)]
        if not self.job.runs_own_code:
            for each in endings:
                progress.note_ending(each)
            return
        # The user's metrics may now score on another scale, as may any code of a format 1 run.
        is_gone = progress.best and not has_weights(progress.best.step)
        scheduled = progress.latest if is_gone else progress.best
        earlier = {each.step: each for each in (*endings, scheduled) if each}
        saved = [each for each in earlier.values() if has_weights(each.step)]
        progress.recall([(each, self._score_again(each)) for each in saved], endings)

    def _score_again(self, earlier: Evaluation) -> Evaluation:
        weights = self._saved_weights(earlier.step)
        try:
            scores = self.evaluator.score("validation", self.frozen | weights, lambda: False).scores
        finally:
            free(weights)
        has_failed = self.config.training.monitor in scores.get(FAILED, ())
        return earlier if has_failed else Evaluation(step=earlier.step, metrics=scores)

    def _open_folder(self, machine: Any) -> None:
        run_dir, source, is_new = self.run_dir, self.model.source, not self.progress.step
        changes = {"machine": machine, "plan": self.plan, "ending": self.progress.ending}
        changes["base_sample"] = self.job.base_sample
        if is_new and is_main():
            changes["base"] = source.base_identity()
        self.record = self.job.record.model_copy(update=changes)
        run_dir.begin(self.record, source.keep_base, is_new=is_new)
        held_out = self.job.data.splits().keys() & PREDICTIONS.keys()
        run_dir.results = [PREDICTIONS[s] for s in held_out if self.evaluator.keeps_predictions(s)]
        run_dir.results += [MISTAKES] * bool(held_out and self.job.task.shows_mistakes)
        run_dir.check_room(*self._bytes_to_write(), self.config.checkpoint.keep)
        run_dir.write_summary(self._summary("running"))

    def _prepare_loop(self, started: float, exits: ExitStack) -> None:
        """Makes the stepper, the alarms, the reporter and the journal."""
        job, run_dir, step = self.job, self.run_dir, self.progress.step
        began, calendar, batches = time.monotonic(), job.calendar, self.compiled.batches
        with self.stopwatch.phase("train"):
            saved = run_dir.checkpoints.folder / str(step) if step else None
            self.evaluator.begin(self.weights, saved)
            if job.first_pass:
                batches = replace(batches, dataset=self.evaluator.dataset("train", self.weights))
            steps = range(step, calendar.total)
            self.stepper = Stepper.of(self.compiled, self.frozen, batches, steps)
        size, in_flight = sum(self._bytes_to_write()), self.stepper.in_flight

        def seconds_to_wind_up() -> float:
            one_more_step = in_flight.seconds + in_flight.seconds_per_step
            return one_more_step + run_dir.seconds_to_write(size) + _SECONDS_TO_EXIT

        if self.config.hardware.time_limit and (margin := run_dir.seconds_to_write(size)) > 120:
            logger.info("To be saved in time, the run will pause about %s early.", duration(margin))
        self.alarms = Alarms(self.config, started, seconds_to_wind_up, unsaved_since=began)
        self.reporter = run_dir.open_reporter(
            self.config,
            run_id=job.record.id,
            total_steps=calendar.total,
            steps_per_epoch=calendar.epoch,
            start_step=step,
            kept_records=self.progress.records,
            devices=self.compiler.mesh.local_devices,
            own_optimizer=job.record.has_own_optimizer,
        )
        if self.reporter:
            exits.callback(self.reporter.close)
        work = partial(work_between, job, self.compiled)
        write = self.reporter.record if self.reporter else None
        self.journal = Journal(
            self.progress, self.stopwatch, calendar.epoch, work, write, job.given.callbacks
        )

    # The loop

    def _train(self) -> dict[str, Any]:
        """Until the last step, early stopping, a signal or the time limit."""
        progress, alarms, stepper = self.progress, self.alarms, self.stepper
        calendar, reporter, first = self.job.calendar, self.reporter, progress.step
        folder, drain = self.run_dir.tensorboard, stepper.in_flight.drain
        profiler = Profiler(calendar.profile, folder, drain, self.run_dir.check)

        def announce() -> None:
            profiler.at(progress.step)
            if reporter:
                reporter.advance(progress.step)

        with (
            closing(stepper),
            reporter or nullcontext(),
            closing(profiler),
            self.stopwatch.phase("train"),
            self._saving_if_it_overflows(),
        ):
            announce()
            if progress.evaluation_due and self._evaluate():  # The last command stopped in it.
                self._save()
            while not (progress.is_over(calendar.total) or alarms.stop):
                # A callback may ask to stop at any record, so no dispatch may then run past one.
                stop = calendar.next_stop(progress.step, at_records=bool(self.journal.callbacks))
                sent = stepper.advance(self.state, progress.step, stop, calendar.logs)
                self.state, progress.step = sent.state, sent.step
                announce()
                if sent.records:
                    self._log(sent)
                if progress.step == first + 1:  # Most models that overflow do so at once.
                    self._catch_up()
                if calendar.evaluates(progress.step):
                    self._evaluate()
                alarms.worked()
                alarms.poll()
                is_best = progress.best is not None and progress.best.step == progress.step
                is_due = calendar.saves(progress.step) or alarms.save_due
                if is_best or is_due or progress.is_over(calendar.total) or alarms.stop:
                    self._save()
        return {"system": reporter and reporter.system_summary()}

    @contextmanager
    def _saving_if_it_overflows(self) -> Iterator[None]:
        """At the step that did, for a wider trainer. If it is time to stop, the next command's."""
        first = self.progress.step
        try:
            yield
        except Float16OverflowError:
            self.state = self.watch.rewound(self.state)
            if self.progress.step:
                self._save()
            stop = self.alarms.poll()
            # Each command must get further, whatever its time limit.
            if not stop or (stop == "paused" and self.progress.step == first):
                raise

    def _catch_up(self) -> None:
        self.stepper.in_flight.drain()
        self.watch.check(self.state)

    def _log(self, sent: Sent) -> None:
        """Writes a dispatch's records once the devices have caught up, when reading is free."""
        _, last, records, logs = sent

        def read() -> None:
            on_host, reached = to_host(logs), self.journal.now(last)
            for step, row in records.items():
                log = jax.tree.map(itemgetter(row), on_host)
                if self.watch.is_halted(log):
                    return self.alarms.save_soon()  # Hosts read at their own pace, and must agree.
                if not np.isfinite(log.metrics["loss"].total):
                    raise DivergedError(step)
                self.journal.train_record(step, log.metrics, log.rate, reached)

        self.stepper.in_flight.then(read)
        self._heed_callbacks()

    def _evaluate(self) -> bool:
        """False if a stop cut it short. It is then still due when the run continues."""
        progress, training = self.progress, self.config.training
        self._catch_up()
        progress.evaluation_due = True
        if (scores := self._validate()) is None:
            return False
        self.alarms.worked()
        self.journal.validation_record(scores)
        reductions = progress.rate_reductions
        progress.note(scores)
        if training.plateau and progress.rate_reductions > reductions:
            first = self.config.optimizer.learning_rate or 0.0
            rate = first * training.plateau.factor**progress.rate_reductions
            self.state = self.state._replace(peak_rate=self.compiled.replicate(rate, np.float32))
            logger.info("%s has stalled, so the learning rate drops to %g.", training.monitor, rate)
        self._heed_callbacks()
        return True

    def _validate(self) -> Scores | None:
        try:
            scored = self.evaluator.score("validation", self.weights, self.alarms.poll)
        except CutShortError:
            return None
        best = self.progress.leader
        kept = {step: old for step, old in self.validated.items() if best and step == best.step}
        self.validated = kept | {self.progress.step: scored}
        return scored.scores

    def _heed_callbacks(self) -> None:
        if self.journal.callbacks:
            self.stepper.in_flight.drain()
            self.progress.stopped_early |= agree([self.journal.stop_requested])[0]

    def _save(self) -> None:
        """Writes a checkpoint. Keeps `model/` fresh too, in case the machine is lost."""
        progress, run_dir, best = self.progress, self.run_dir, self.progress.leader
        self._catch_up()
        with self.stopwatch.phase("checkpoint"):
            if not to_host(self.compiled.is_healthy(self.state)):
                raise DivergedError(progress.step)
            progress.seconds = self.stopwatch.seconds()
            if self.reporter:
                self.reporter.flush()
            arrays, protected = as_arrays(self.state), best.step if best else None
            files = self.job.data.encoder.files() | self.evaluator.files()
            run_dir.checkpoints.save(progress.step, arrays, progress.model_dump(), protected, files)

            is_last = progress.is_over(self.job.calendar.total) or self.alarms.stop
            kept = best if self.config.training.restore_best else None
            if not is_last and (kept is None or kept.step == progress.step):
                write = self.model.files(self.weights)
                summary = self._summary("running") | {"validation": kept and kept.metrics}
                run_dir.offer_model(self._card(progress.step), write, summary, self.model.streams)
        self.alarms.saved()

    # Concluding

    def _conclude(self) -> dict[str, Any]:
        """Chooses the model to keep, writes it and scores it. Returns the summary."""
        progress, run_dir, alarms = self.progress, self.run_dir, self.alarms
        run_dir.stop_offering()
        last = self._last_evaluation()
        with self.stopwatch.phase("checkpoint"):
            run_dir.checkpoints.wait()
            kept = self._best_kept(last)
            step = kept.step if kept else progress.step
            if step == progress.step:
                weights = self.state.kept
            else:
                free(self.state)  # Restoring must need no more memory than training did.
                weights = self._saved_weights(step)
            run_dir.write_model(self._card(step), self.model.files(self.frozen | weights))
        test = None
        try:
            test = None if alarms.stop else self._test(self.frozen | weights, step)
            self._sample(self.frozen | weights, step)
        except CutShortError:
            pass
        finally:
            free(weights)
        if self.config.data.augment and not alarms.stop:
            augmented = partial(self.job.task.augmented_examples, self.job.data.train)
            run_dir.write_examples("augmented.json", augmented)
        self.watch.warn_if_many()
        status = alarms.stop or ("early_stopped" if progress.stopped_early else "finished")
        best = kept if kept and self.config.training.restore_best else progress.best
        return self._summary(status) | {
            "validation": kept and kept.metrics,
            "test": test,
            "best_step": best and best.step,
            "model_step": step,
        }

    def _last_evaluation(self) -> Evaluation | None:
        """The last weights' metrics. An evaluation off the schedule is not in the records."""
        progress, step = self.progress, self.progress.step
        if progress.latest and progress.latest.step == step:
            return progress.latest
        is_skipped = self.job.data.validation is None or self.alarms.stop
        if is_skipped or (scores := self._validate()) is None:
            return None
        ending = Evaluation(step=step, metrics=scores)
        progress.note_ending(ending)
        return ending

    def _best_kept(self, last: Evaluation | None) -> Evaluation | None:
        best = self.progress.leader
        if not self.config.training.restore_best or best is None:
            return last
        if best.step == self.progress.step or self.run_dir.has_weights(best.step):
            return best
        logger.warning(
            "The best weights, of step %d, are lost, so model/ holds the last.", best.step
        )
        return last

    def _saved_weights(self, step: int) -> Weights:
        checkpoints = self.run_dir.checkpoints
        if checkpoints.holds(step):
            return restore_kept(partial(checkpoints.restore, step), self.compiled.state)
        source = saved_source(self.run_dir.model, self.job.given.factory)
        like: Any = self.compiled.state.kept
        return Model(source, self.job.data.encoder, self.config.seed).load(like, self.compiler)

    def _test(self, weights: Weights, step: int) -> Scores | None:
        """Scores test. Writes predictions, and the mistakes on validation, or else on test."""
        data, task, evaluator = self.job.data, self.job.task, self.evaluator
        score = partial(evaluator.score, weights=weights, must_stop=self.alarms.poll)
        found = {} if data.test is None else {"test": score("test")}
        if data.validation and (task.shows_mistakes or evaluator.keeps_predictions("validation")):
            # An earlier command may have evaluated this step.
            found["validation"] = self.validated.get(step) or score("validation")
        for split, scored in found.items():
            if evaluator.keeps_predictions(split):
                write = partial(evaluator.write_predictions, split, scored)
                self.run_dir.write_predictions(split, write)
        finite = [pair for pair in found.items() if pair[1].scores["loss"] is not None]
        if task.shows_mistakes and finite:
            split, scored = finite[-1]
            mistakes = partial(task.mistakes, scored.collected, data.splits()[split])
            self.run_dir.write_examples(MISTAKES, mistakes)
        return found["test"].scores if data.test else None

    def _sample(self, weights: Weights, step: int) -> None:
        """Answers a few prompts for the report, unless the run has to stop."""
        with suppress(CutShortError):
            if not self.alarms.stop:
                self.evaluator.answers.sample(self.run_dir, weights, step, self.alarms.poll)

    def _summary(self, status: Status) -> dict[str, Any]:
        return summarise(self.job, self.compiled, self.progress, status, self.resumed_from)

    def _card(self, step: int) -> ModelCard:
        settings, own = self.model.source.settings, self.job.given.metrics
        made_of = {"base_sample": self.job.base_sample, "code": self.job.code.with_numbers()}
        return ModelCard.of(self.config, settings, step, self.plan, own).model_copy(update=made_of)

    def _bytes_to_write(self) -> tuple[int, int]:
        """Of a checkpoint, and of `model/`."""
        state = self.compiled.state
        frozen = None if self.config.model.lora else self.compiled.frozen
        return total_bytes(state), total_bytes((state.params, frozen))


@contextmanager
def _advising(advice: str) -> Iterator[None]:
    """Turns running out of device memory into this advice."""
    try:
        yield
    except Exception as error:
        if isinstance(error, JaxtrainError) or not is_out_of_memory(error):
            raise
        raise JaxtrainError(advice) from error


@contextmanager
def _freeing_on_error(arrays: Any) -> Iterator[None]:
    """A notebook keeps the traceback, and the next attempt would hold the model twice."""
    try:
        yield
    except BaseException:
        free(arrays)
        raise
