"""Several runs' predictions as one: their probabilities, or their values, are averaged."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.encoder import NO_TARGET, rows_with_targets
from jaxtrain.data.predictions import Predictions
from jaxtrain.data.sources.base import Source
from jaxtrain.data.splits import Subset
from jaxtrain.errors import UserError, listing
from jaxtrain.inference.predictor import Predictor, check_system, refuse_weights
from jaxtrain.tasks.metrics import Scores
from jaxtrain.tasks.task import Task

logger = logging.getLogger(__name__)

Numbers = Float[np.ndarray, "rows outputs"]
"""Probabilities, or values in the user's own units."""


class Ensemble:
    """Answers as a `Predictor` does. Only one member's weights are on the devices at a time."""

    def __init__(self, members: Sequence[tuple[str, "Predictor | Ensemble", Source]]) -> None:
        """Each member has a name for messages, and the data as it reads that."""
        (first, leader, _), self._members = members[0], members
        self.task: Task = leader.task
        self.config, self.encoder = self.task.config, self.task.encoder
        for name, member, _ in members:
            if not member.task.averages:
                raise UserError(
                    f"{name} is for {member.config.task}, and only the predictions of "
                    "classification and regression can be averaged."
                )
            if type(member.task) is not type(self.task) or (
                sorted(_outputs(member.task)) != sorted(_outputs(self.task))
            ):
                raise UserError(
                    f"{name} predicts {_described(member.task)}, and {first} "
                    f"{_described(self.task)}. Average runs that have the same target."
                )

    def predict(
        self, source: Source, *, features: bool = False, system: str | None = None
    ) -> Iterator[Predictions]:
        check_system(self.task, system)
        if features:
            raise UserError(
                f"Features cannot be averaged. Name one run, such as {self._members[0][0]}."
            )
        yield as_predictions(self.task, self._averaged(set()))

    def evaluate(self, source: Source) -> Scores:
        target = self.encoder.target
        assert target is not None
        refuse_weights(source)
        rows = rows_with_targets(source, target.find_columns(source), target.lacks_value)
        numbers = self._averaged(set())
        if rows is None:
            return score(self.task, source, numbers)
        scores = score(self.task, Subset(source, rows), numbers[rows])
        return scores | {"dropped_rows": {NO_TARGET: len(source) - len(rows)}}

    def _averaged(self, said: set[str], run: str = "") -> Numbers:
        """`said` holds the lines logged so far. `run` names these folds in a larger ensemble."""
        total: Any = 0.0
        for name, member, source in self._members:
            if isinstance(member, Ensemble):
                found = member._averaged(said, name)
            else:
                log = partial(_log_if_new, said, run or name)
                found = _predicted(member, member.encode(source, targets=False, log=log)[0])
            places = {label: place for place, label in enumerate(_outputs(member.task))}
            total = total + found[:, [places[label] for label in _outputs(self.task)]]
        return total / len(self._members)


def _log_if_new(said: set[str], member: str, level: int, line: str) -> None:
    """Members mostly find the same gaps in the data. One that counts them differently is named."""
    if line not in said:
        differs = any(earlier.startswith(f"{line.partition(': ')[0]}: ") for earlier in said)
        logger.log(level, f"For {member}: {line}" if differs else line)
        said.add(line)


def out_of_fold(folds: Sequence[tuple[Predictor, Any]]) -> Scores:
    """One score of every fold's held-out examples, which are views of one source."""
    rows = np.concatenate([held_out.source_rows() for _, held_out in folds])
    numbers = np.concatenate([_predicted(*fold) for fold in folds])
    every, order = np.unique(rows, return_index=True)
    predictor, held_out = folds[-1]
    return score(predictor.task, Subset(held_out.source, every), numbers[order])


def _predicted(predictor: Predictor, dataset: Dataset) -> Numbers:
    """Its weights then leave the devices, to make room for the next one's."""
    predictions = Predictions.joined(predictor.predict_encoded(dataset), probabilities=True)
    predictor.release()
    found = predictions.values if predictions.probabilities is None else predictions.probabilities
    return np.asarray(found, np.float64).reshape(len(found), -1)


def as_predictions(task: Task, numbers: Numbers) -> Predictions:
    rows = Dataset({}, np.arange(len(numbers)))
    return task.predict(rows, lambda _: task.outputs_for(numbers))


def score(task: Task, source: Source, numbers: Numbers) -> Scores:
    """The task's metrics, for a prediction of each row of `source`."""
    targets = np.concatenate([np.asarray(p["targets"]) for p in task.encoder.targets(source)])
    dataset = Dataset.of({"targets": targets}, source)
    outputs = task.collect([(task.outputs_for(numbers), dataset.examples)], dataset)
    return task.evaluate(outputs, dataset)


def _outputs(task: Task) -> list[str]:
    """What each is called. Runs may order their labels differently."""
    encoder = task.encoder
    names = encoder.target_names if len(encoder.target_names) > 1 else range(encoder.outputs)
    return [str(name) for name in encoder.labels or names]


def _described(task: Task) -> str:
    if task.encoder.labels:
        return f"{'any' if task.encoder.multi_label else 'one'} of {listing(_outputs(task))}"
    return f"the amount of {listing(task.encoder.target_names)}"
