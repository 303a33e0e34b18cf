"""`Trainer`: set up; then step, log, evaluate and save; then keep the best model."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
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
from jaxtrain.hardware.sharding import free, to_device, to_host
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
from jaxtrain.training.alarms import Alarms
from jaxtrain.training.evaluation import Scored
from jaxtrain.training.in_flight import InFlight
from jaxtrain.training.job import Job
from jaxtrain.training.journal import Callback, DivergedError, Journal
from jaxtrain.training.planner import Planner
from jaxtrain.training.profiler import Profiler
from jaxtrain.training.progress import Progress
from jaxtrain.training.state import TrainState, as_arrays, from_arrays, restore_kept
from jaxtrain.training.steppers import Sent, Stepper
from jaxtrain.training.summary import plan_lines, summarise, work_between

logger = logging.getLogger(__name__)

_SECONDS_TO_EXIT = 2.0
_TOO_BIG_TO_LOAD = (
    "The device ran out of memory while the weights were loading. Free what else holds its memory, "
    "such as an earlier model in this notebook, or lower hardware.memory_limit."
)


class Float16OverflowError(Exception):
    """The model's values do not fit in float16. Nothing has been written yet."""


@dataclass
class _Fit:
    """What belongs to one call of `fit`."""

    run_dir: RunWriter
    state: TrainState
    progress: Progress
    resumed_from: int | None
    stepper: Stepper
    alarms: Alarms
    reporter: Reporter | None
    journal: Journal
    in_flight: InFlight
    validated: dict[int, Scored] = field(default_factory=dict)
    """By step, for the best and the latest: the kept model's predictions are written."""


class Trainer:
    """Holds a job's compiled programs and frozen weights, and can fit with them more than once."""

    def __init__(
        self, job: Job, compiler: Compiler, plan: Plan | None = None, continues: bool = False
    ) -> None:
        """Makes a plan unless given one. If it `continues` a run, it loads only frozen weights."""
        self.job, self.config, self.model = job, job.config, job.model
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
        callbacks: Sequence[Callback] = (),
        started: float | None = None,
        machine: dict[str, Any] | None = None,
    ) -> int | None:
        """Trains from the folder's newest checkpoint. Returns the signal that stopped it, if any.

        The time limit counts from `started`. A later command on the same `machine` keeps the plan.
        """
        checkpoint = run_dir.checkpoints.newest()
        progress = Progress.model_validate(checkpoint.progress if checkpoint else {})
        resumed_from, started = progress.step or None, started or time.monotonic()
        advice = out_of_memory_advice(self.compiled.strategy)
        with _advising(advice), ExitStack() as exits:
            state = self.start(run_dir.checkpoints, progress.step)
            exits.callback(free, state)
            if self.evaluator.overflows(self._weights(state)):
                raise Float16OverflowError
            logger.info("%s", "\n".join(plan_lines(self.job, self.compiled)))
            exits.callback(self.stopwatch.restart)
            if checkpoint:
                self.stopwatch.add(progress.seconds)
            self._recall_best(progress, run_dir)
            self._open_folder(run_dir, machine, progress)
            summary = partial(
                summarise, self.job, self.compiled, progress, resumed_from=resumed_from
            )
            run_dir.write_summary(summary("running"))
            try:
                fit = self._begin(run_dir, state, progress, callbacks, started, exits)
                with fit.alarms:
                    if not progress.step:
                        self._sample(fit, self._weights(state), 0)
                    system = self._train(fit)
                    run_dir.finish(self._conclude(fit) | system, self.job.running_metrics)
            except BaseException as error:
                is_signal = isinstance(error, KeyboardInterrupt | SystemExit)
                with suppress(OSError, JaxtrainError):  # The first error is the one to report.
                    run_dir.stop_offering(write_last=not is_signal)
                    failed = summary("interrupted" if is_signal else "failed")
                    failed["steps"] = run_dir.last_saved_step()
                    failed["validation"] = progress.scores_at(run_dir.model_step(strictly=False))
                    run_dir.finish(failed, self.job.running_metrics)
                raise
        return fit.alarms.signal

    def close(self) -> None:
        free((self.frozen, self._starting_weights))

    # Setting up

    def start(self, checkpoints: CheckpointStore | None = None, first_step: int = 0) -> TrainState:
        """Makes or restores the state, while every program that is still needed compiles."""
        programs = self.compiled.programs(range(first_step, self.job.calendar.total))
        like, lengths = self.compiled.state, (self.job.record.warmup_steps, self.job.calendar.total)
        schedule = self._everywhere(lengths, np.int32)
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
            seed = self._everywhere(self.config.seed, np.uint32)
            rate = self._everywhere(self.config.optimizer.learning_rate, np.float32)
            state = self.compiled.first_state(params, buffers, seed, rate, schedule)
        # On a GPU, compiling times kernels, and steps would disturb that.
        with _freeing_on_error(state):
            programs += self.evaluator.answers.programs(with_samples=not first_step)
            for program in programs + self.evaluator.programs():
                _ = program.compiled
        if self.compiler.chip:
            return_freed_memory()
        return state

    def _recall_best(self, progress: Progress, run_dir: RunWriter) -> None:
        """A run that grows must not lose a model that was better than any on the schedule."""
        training, maximize, ended = self.config.training, self.job.maximize, run_dir.summary()
        endings = [each for each in [self.job.record.ending] if each]
        grows = 0 < progress.step < self.job.calendar.total
        if grows and ended.get("model_step") == progress.step and ended.get("validation"):
            endings.append(Evaluation(step=progress.step, metrics=ended["validation"]))
        has_weights = cache(run_dir.has_weights)  # It may read the whole of model/.
        endings = [each for each in endings if has_weights(each.step)]
        if not self.job.runs_own_code:
            for each in endings:
                progress.note_ending(each, training, maximize)
            return
        # The user's code may now score on another scale, if only because a global has changed.
        is_gone = progress.best and not has_weights(progress.best.step)
        scheduled = progress.latest if is_gone else progress.best
        earlier = {each.step: each for each in (*endings, scheduled) if each}
        saved = [each for each in earlier.values() if has_weights(each.step)]
        rescored = [(each, self._score_again(each, run_dir)) for each in saved]
        progress.recall(rescored, endings, training, maximize)

    def _score_again(self, earlier: Evaluation, run_dir: RunWriter) -> Evaluation:
        weights = self._saved_weights(run_dir, earlier.step)
        try:
            scores = self.evaluator.score("validation", self.frozen | weights, lambda: False).scores
        finally:
            free(weights)
        has_failed = self.config.training.monitor in scores.get(FAILED, ())
        return earlier if has_failed else Evaluation(step=earlier.step, metrics=scores)

    def _open_folder(self, run_dir: RunWriter, machine: Any, progress: Progress) -> None:
        source, is_new = self.model.source, not progress.step
        changes = {"machine": machine, "plan": self.plan, "ending": progress.ending}
        if is_new and is_main():
            changes["base"] = source.base_identity()
        run_dir.begin(self.job.record.model_copy(update=changes), source.keep_base, is_new=is_new)
        held_out = self.job.data.splits().keys() & PREDICTIONS.keys()
        run_dir.results = [PREDICTIONS[s] for s in held_out if self.evaluator.keeps_predictions(s)]
        run_dir.results += [MISTAKES] * bool(held_out and self.job.task.shows_mistakes)
        run_dir.check_room(*self._bytes_to_write(), self.config.checkpoint.keep)

    def _begin(
        self,
        run_dir: RunWriter,
        state: TrainState,
        progress: Progress,
        callbacks: Sequence[Callback],
        started: float,
        exits: ExitStack,
    ) -> _Fit:
        job, calendar, batches = self.job, self.job.calendar, self.compiled.batches
        began, saved = time.monotonic(), run_dir.checkpoints.folder / str(progress.step)
        with self.stopwatch.phase("train"):
            self.evaluator.begin(self._weights(state), saved if progress.step else None)
            if job.first_pass:
                dataset = self.evaluator.dataset("train", self._weights(state))
                batches = replace(batches, dataset=dataset)
            steps = range(progress.step, calendar.total)
            stepper = Stepper.of(self.compiled, self.frozen, batches, steps)
        size, in_flight = sum(self._bytes_to_write()), stepper.in_flight

        def seconds_to_wind_up() -> float:
            one_more_step = in_flight.seconds + in_flight.seconds_per_step
            return one_more_step + run_dir.seconds_to_write(size) + _SECONDS_TO_EXIT

        if self.config.hardware.time_limit and (margin := run_dir.seconds_to_write(size)) > 120:
            logger.info("To be saved in time, the run will pause about %s early.", duration(margin))
        alarms = Alarms(self.config, started, seconds_to_wind_up, unsaved_since=began)
        reporter = run_dir.open_reporter(
            self.config,
            run_id=job.record.id,
            total_steps=calendar.total,
            steps_per_epoch=calendar.epoch,
            start_step=progress.step,
            kept_records=progress.records,
            devices=self.compiler.mesh.local_devices,
            own_optimizer=job.record.has_own_optimizer,
        )
        if reporter:
            exits.callback(reporter.close)
        work = partial(work_between, job, self.compiled)
        write = reporter.record if reporter else None
        journal = Journal(progress, self.stopwatch, calendar.epoch, work, write, callbacks)
        resumed_from = progress.step or None
        fit = _Fit(
            run_dir, state, progress, resumed_from, stepper, alarms, reporter, journal, in_flight
        )
        exits.callback(lambda: free(fit.state))
        return fit

    # The loop

    def _train(self, fit: _Fit) -> dict[str, Any]:
        """Until the last step, early stopping, a signal or the time limit."""
        progress, alarms, stepper = fit.progress, fit.alarms, fit.stepper
        calendar = self.job.calendar
        profiler = Profiler(calendar.profile, fit.run_dir.tensorboard, stepper.in_flight)

        def announce() -> None:
            profiler.at(progress.step)
            if fit.reporter:
                fit.reporter.advance(progress.step)

        with (
            closing(stepper),
            fit.reporter or nullcontext(),
            closing(profiler),
            self.stopwatch.phase("train"),
        ):
            announce()
            if progress.evaluation_due and self._evaluate(fit):  # The last command stopped in it.
                self._save(fit)
            while not (progress.is_over(calendar.total) or alarms.stop):
                # A callback may ask to stop at any record, so no dispatch may then run past one.
                stop = calendar.next_stop(progress.step, at_records=bool(fit.journal.callbacks))
                sent = stepper.advance(fit.state, progress.step, stop, calendar.logs)
                fit.state, progress.step = sent.state, sent.step
                announce()
                if sent.records:
                    self._log(fit, sent)
                if calendar.evaluates(progress.step):
                    self._evaluate(fit)
                alarms.worked()
                alarms.poll()
                is_best = progress.best is not None and progress.best.step == progress.step
                is_due = calendar.saves(progress.step) or alarms.save_due
                if is_best or is_due or progress.is_over(calendar.total) or alarms.stop:
                    self._save(fit)
            return {"system": fit.reporter and fit.reporter.system_summary()}

    def _log(self, fit: _Fit, sent: Sent) -> None:
        """Writes a dispatch's records once the devices have caught up, when reading is free."""
        in_flight, (_, last, records, logs) = fit.in_flight, sent

        def read() -> None:
            on_host, reached = to_host(logs), fit.journal.now(last)
            for step, row in records.items():
                metrics, rate, hopeless = jax.tree.map(itemgetter(row), on_host)
                if hopeless or not np.isfinite(metrics["loss"].total):
                    raise DivergedError(step, self.plan.precision)
                fit.journal.train_record(step, metrics, rate, reached)

        in_flight.then(read)
        if fit.journal.callbacks:
            in_flight.drain()
            self._heed_callbacks(fit)

    def _evaluate(self, fit: _Fit) -> bool:
        """False if a stop cut it short. It is then still due when the run continues."""
        progress, training = fit.progress, self.config.training
        progress.evaluation_due = True
        fit.in_flight.drain()
        if (scores := self._validate(fit)) is None:
            return False
        fit.alarms.worked()
        fit.journal.validation_record(scores)
        reductions = progress.rate_reductions
        progress.note(scores, training, self.job.maximize)
        if training.plateau and progress.rate_reductions > reductions:
            first = self.config.optimizer.learning_rate or 0.0
            rate = first * training.plateau.factor**progress.rate_reductions
            fit.state = fit.state._replace(peak_rate=self._everywhere(rate, np.float32))
            logger.info("%s has stalled, so the learning rate drops to %g.", training.monitor, rate)
        if fit.journal.callbacks:
            self._heed_callbacks(fit)
        return True

    def _validate(self, fit: _Fit) -> Scores | None:
        progress, weights = fit.progress, self._weights(fit.state)
        try:
            scored = self.evaluator.score("validation", weights, fit.alarms.poll)
        except CutShortError:
            return None
        best = self._leader(fit)
        kept = {step: old for step, old in fit.validated.items() if best and step == best.step}
        fit.validated = kept | {progress.step: scored}
        return scored.scores

    def _heed_callbacks(self, fit: _Fit) -> None:
        fit.progress.stopped_early |= agree([fit.journal.stop_requested])[0]

    def _save(self, fit: _Fit) -> None:
        """Writes a checkpoint. Keeps `model/` fresh too, in case the machine is lost."""
        progress, run_dir, best = fit.progress, fit.run_dir, self._leader(fit)
        fit.in_flight.drain()
        with self.stopwatch.phase("checkpoint"):
            if not to_host(self.compiled.is_healthy(fit.state)):
                raise DivergedError(progress.step, self.plan.precision)
            progress.seconds = self.stopwatch.seconds()
            if fit.reporter:
                fit.reporter.flush()
            arrays, protected = as_arrays(fit.state), best.step if best else None
            files = self.job.data.encoder.files() | self.evaluator.files()
            run_dir.checkpoints.save(progress.step, arrays, progress.model_dump(), protected, files)

            is_last = progress.is_over(self.job.calendar.total) or fit.alarms.stop
            kept = best if self.config.training.restore_best else None
            if not is_last and (kept is None or kept.step == progress.step):
                write = self.model.files(self._weights(fit.state))
                summary = self._summary(fit, "running") | {"validation": kept and kept.metrics}
                run_dir.offer_model(self._card(progress.step), write, summary, self.model.streams)
        fit.alarms.saved()

    # Concluding

    def _conclude(self, fit: _Fit) -> dict[str, Any]:
        """Chooses the model to keep, writes it and scores it. Returns the summary."""
        progress, run_dir, alarms = fit.progress, fit.run_dir, fit.alarms
        run_dir.stop_offering()
        last = self._last_evaluation(fit)
        with self.stopwatch.phase("checkpoint"):
            run_dir.checkpoints.wait()
            kept = self._best_kept(fit, last)
            step = kept.step if kept else progress.step
            weights = self._changing_weights_at(fit, step)
            run_dir.write_model(self._card(step), self.model.files(self.frozen | weights))
        test = None
        try:
            test = None if alarms.stop else self._test(fit, self.frozen | weights, step)
            self._sample(fit, self.frozen | weights, step)
        except CutShortError:
            pass
        finally:
            free(weights)
        if self.config.data.augment and not alarms.stop:
            run_dir.write_augmented(partial(self.job.task.augmented_examples, self.job.data.train))
        status = alarms.stop or ("early_stopped" if progress.stopped_early else "finished")
        best = kept if kept and self.config.training.restore_best else progress.best
        return self._summary(fit, status) | {
            "validation": kept and kept.metrics,
            "test": test,
            "best_step": best and best.step,
            "model_step": step,
        }

    def _last_evaluation(self, fit: _Fit) -> Evaluation | None:
        """The last weights' metrics. An evaluation off the schedule is not in the records."""
        progress, step = fit.progress, fit.progress.step
        if progress.latest and progress.latest.step == step:
            return progress.latest
        is_skipped = self.job.data.validation is None or fit.alarms.stop
        if is_skipped or (scores := self._validate(fit)) is None:
            return None
        ending = Evaluation(step=step, metrics=scores)
        progress.note_ending(ending, self.config.training, self.job.maximize)
        return ending

    def _leader(self, fit: _Fit) -> Evaluation | None:
        return fit.progress.leader(self.config.training.monitor, self.job.maximize)

    def _best_kept(self, fit: _Fit, last: Evaluation | None) -> Evaluation | None:
        best = self._leader(fit)
        if not self.config.training.restore_best or best is None:
            return last
        if best.step == fit.progress.step:
            return best
        if not fit.run_dir.has_weights(best.step):
            logger.warning(
                "The best weights, of step %d, are lost, so model/ holds the last.", best.step
            )
            return last
        return best

    def _changing_weights_at(self, fit: _Fit, step: int) -> Weights:
        if step == fit.progress.step:
            return fit.state.kept
        free(fit.state)  # Restoring must need no more memory than training did.
        return self._saved_weights(fit.run_dir, step)

    def _saved_weights(self, run_dir: RunWriter, step: int) -> Weights:
        if run_dir.checkpoints.holds(step):
            return restore_kept(partial(run_dir.checkpoints.restore, step), self.compiled.state)
        source = saved_source(run_dir.model, self.job.given.factory)
        like: Any = self.compiled.state.kept
        return Model(source, self.job.data.encoder, self.config.seed).load(like, self.compiler)

    def _test(self, fit: _Fit, weights: Weights, step: int) -> Scores | None:
        """Scores test. Writes predictions, and the mistakes on validation, or else on test."""
        data, task, evaluator = self.job.data, self.job.task, self.evaluator
        score = partial(evaluator.score, weights=weights, must_stop=fit.alarms.poll)
        found = {} if data.test is None else {"test": score("test")}
        if data.validation and (task.shows_mistakes or evaluator.keeps_predictions("validation")):
            # An earlier command may have evaluated this step.
            found["validation"] = fit.validated.get(step) or score("validation")
        for split, scored in found.items():
            if evaluator.keeps_predictions(split):
                write = partial(evaluator.write_predictions, split, scored)
                fit.run_dir.write_predictions(split, write)
        if task.shows_mistakes and found:
            split, scored = [*found.items()][-1]
            fit.run_dir.write_mistakes(
                partial(task.mistakes, scored.collected, data.splits()[split])
            )
        return found["test"].scores if data.test else None

    def _sample(self, fit: _Fit, weights: Weights, step: int) -> None:
        """Answers a few prompts for the report, unless the run has to stop."""
        with suppress(CutShortError):
            if not fit.alarms.stop:
                self.evaluator.answers.sample(fit.run_dir, weights, step, fit.alarms.poll)

    def _weights(self, state: TrainState) -> Weights:
        return self.frozen | state.kept

    def _everywhere(self, value: Any, dtype: type) -> jax.Array:
        return to_device(np.array(value, dtype), self.compiled.everywhere)

    def _summary(self, fit: _Fit, status: Status) -> dict[str, Any]:
        return summarise(self.job, self.compiled, fit.progress, status, fit.resumed_from)

    def _card(self, step: int) -> ModelCard:
        settings, own = self.model.source.settings, self.job.given.metrics
        return ModelCard.of(self.config, settings, step, self.plan, own)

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
