"""A pretrained backbone's vectors alone. No config names this task, as it has nothing to train."""

from collections.abc import Callable
from typing import Any

from jaxtrain.data.dataset import Dataset
from jaxtrain.data.predictions import Predictions
from jaxtrain.tasks.classification import Classification
from jaxtrain.tasks.task import OnBatch


class Features(Classification):
    """Each row's vector is the one that a classifier's head would be given."""

    predicts_features = True

    @classmethod
    def target_as_is(cls, *arguments: Any, **options: Any) -> None:
        return None

    def predict(self, dataset: Dataset, run: Callable[[OnBatch], Any]) -> Predictions:
        vectors = run(self.features)
        return Predictions(vectors, features=vectors)
