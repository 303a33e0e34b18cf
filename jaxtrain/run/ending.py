"""After the loop: choose the model to keep, write it, and score it."""

import logging
from typing import Any

from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.run.outputs import Outputs
from jaxtrain.run.rig import Rig, free
from jaxtrain.run.summary import Status
from jaxtrain.tasks.task import Metrics
from jaxtrain.training.alarms import Alarms
from jaxtrain.training.forward import CutShortError
from jaxtrain.training.progress import Evaluation, Progress
from jaxtrain.training.pure_model import Weights
from jaxtrain.training.state import TrainState

logger = logging.getLogger(__name__)


class Ending:
    def __init__(
        self, rig: Rig, store: CheckpointStore, outputs: Outputs, progress: Progress, alarms: Alarms
    ) -> None:
        self._rig, self._store, self._outputs = rig, store, outputs
        self._progress, self._alarms = progress, alarms
        self._training = rig.job.config.training
        self._validation_outputs: dict[int, Any] = {}
        """By step, for the best and the latest: the report shows the kept model's mistakes."""

    def validate(self, state: TrainState) -> Metrics:
        progress = self._progress
        metrics, outputs = self._rig.score(
            "validation", self._rig.weights(state), self._alarms.poll
        )
        best = progress.best.step if progress.best else None
        kept = {step: old for step, old in self._validation_outputs.items() if step == best}
        self._validation_outputs = kept | {progress.step: outputs}
        return metrics

    def conclude(self, state: TrainState) -> dict[str, Any]:
        """Writes `model/`, and returns the summary."""
        progress, stopwatch = self._progress, self._rig.machine.compiler.stopwatch
        last = self._last_evaluation(state)
        with stopwatch.phase("checkpoint"):
            self._store.wait()
            kept = self._choose(last)
            step = kept.step if kept else progress.step
            weights = self._weights_at(step, state)
            self._outputs.model_write(weights, step)()
        try:
            test = None if self._alarms.stop else self._score_kept_model(weights, step)
        except CutShortError:
            test = None
        finally:
            free(weights)
        status: Status = self._alarms.stop or (
            "early_stopped" if progress.stopped_early else "finished"
        )
        best = kept if kept and self._training.restore_best else progress.best
        return self._outputs.summary(
            status,
            validation=kept and kept.metrics,
            test=test,
            best_step=best and best.step,
            model_step=step,
        )

    def _last_evaluation(self, state: TrainState) -> Evaluation | None:
        """The last weights' metrics. An evaluation off the schedule leaves no trace in the
        records or the counters, so a run that is later made longer matches a straight one."""
        progress = self._progress
        if progress.latest and progress.latest.step == progress.step:
            return progress.latest
        if self._rig.job.data.validation is None or self._alarms.stop:
            return None
        try:
            return Evaluation(step=progress.step, metrics=self.validate(state))
        except CutShortError:
            return None

    def _choose(self, last: Evaluation | None) -> Evaluation | None:
        progress, best = self._progress, self._progress.best
        if not self._training.restore_best or best is None or best.step == progress.step:
            return last
        if last and progress.beaten_by(last.metrics, self._training.monitor):
            return last
        if not self._store.is_whole(best.step):
            logger.warning(
                "The best weights, of step %d, are lost, so model/ holds the last.", best.step
            )
            return last
        return best

    def _weights_at(self, step: int, state: TrainState) -> Weights:
        if step == self._progress.step:
            return self._rig.weights(state)
        free(state)  # Restoring must need no more memory than training did.
        like = self._rig.programs.state
        restored = self._store.restore(step, {"params": like.params, "buffers": like.buffers})
        return self._rig.frozen | restored["buffers"] | restored["params"]

    def _score_kept_model(self, weights: Weights, step: int) -> Metrics | None:
        data, test = self._rig.job.data, None
        if data.test is not None:
            test, outputs = self._rig.score("test", weights, self._alarms.poll)
        if data.validation is not None and self._outputs.shows_mistakes:
            if step not in self._validation_outputs:  # It was evaluated by an earlier command.
                _, self._validation_outputs[step] = self._rig.score(
                    "validation", weights, self._alarms.poll
                )
            self._outputs.write_mistakes("validation", self._validation_outputs[step])
        elif test and self._outputs.shows_mistakes:
            self._outputs.write_mistakes("test", outputs)
        return test
