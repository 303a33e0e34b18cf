import pytest

from jaxtrain.config.schema import TrainingConfig
from jaxtrain.hardware.stopwatch import Stopwatch
from jaxtrain.tasks.metrics import WeightedAverage
from jaxtrain.training.progress import Journal, Moment, Progress


def test_records_that_are_read_together_share_their_dispatchs_time():
    def work(first, stop):
        return {"examples_per_second": 32 * (stop - first)}

    written, progress = [], Progress(training=TrainingConfig(), maximize=False)
    journal = Journal(progress, Stopwatch(), 1000, work, written.append)
    for step, reached in [(50, Moment(125, 5.0)), (100, Moment(125, 5.0)), (150, Moment(150, 8.0))]:
        journal.train_record(step, {"loss": WeightedAverage(3.0, 2.0)}, 0.1, reached)
    assert [record["seconds"] for record in written] == pytest.approx([2, 4, 8])
    assert [record["examples_per_second"] for record in written] == pytest.approx([800, 800, 400])
