"""What an ensemble says about the data that its members read."""

import logging

import numpy as np

from jaxtrain.inference.ensemble import Ensemble
from jaxtrain.inference.predictor import Predictor
from tests.run import runs


def test_a_member_that_counts_the_gaps_in_new_rows_differently_is_named(tmp_path, caplog):
    def member(name, towns):
        table = {"town": list(towns * 12), "label": [0, 1] * 6 * len(towns)}
        runs.train(tmp_path / name, {"training.steps": 1}, train=table)
        with runs.on_devices(1):
            return Predictor.saved_in(tmp_path / name / "model")

    most, fewer = member("most", "abc"), member("fewer", "ab")
    (tmp_path / "new.csv").write_text("town\na\nc\nd\n")
    source = most.open(tmp_path / "new.csv", "data")

    def predicted(*members):
        caplog.clear()
        with caplog.at_level(logging.INFO, "jaxtrain"):
            [found] = Ensemble([(name, each, source) for name, each in members]).predict(source)
        return found.probabilities, [line for line in caplog.messages if "Unseen" in line]

    unseen = f"Unseen categories in {source.name}: town"
    flat, lines = predicted(("1", most), ("2", most), ("3", fewer), ("4", fewer))
    assert lines == [f"{unseen} 1", f"For 3: {unseen} 2"]

    folds = Ensemble([("folds/1", most, source), ("folds/2", fewer, source)])
    nested, lines = predicted(("a", folds), ("b", folds))
    assert lines == [f"{unseen} 1", f"For a: {unseen} 2"]
    np.testing.assert_allclose(nested, flat)
