"""How an ensemble weighs its members, and what it says about the data that they read."""

import logging

import numpy as np
import pytest

from jaxtrain.inference.ensemble import Ensemble
from jaxtrain.inference.predictor import Predictor
from tests.run import runs


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    """One that knows three towns, one that knows two, and new rows."""
    folder = tmp_path_factory.mktemp("members")

    def member(name, towns):
        table = {"town": list(towns * 12), "label": [0, 1] * 6 * len(towns)}
        runs.train(folder / name, {"training.steps": 1}, train=table)
        with runs.on_devices(1):
            return Predictor.saved_in(folder / name / "model")

    most, fewer = member("most", "abc"), member("fewer", "ab")
    (folder / "new.csv").write_text("town\na\nc\nd\n")
    return most, fewer, most.open(folder / "new.csv", "data")


def test_a_run_with_folds_weighs_as_much_as_any_other_run(two_runs):
    most, fewer, source = two_runs
    [first], [second] = most.predict(source), fewer.predict(source)
    assert np.abs(first.probabilities - second.probabilities).max() > 1e-3

    folds = Ensemble([("1", most, source), ("2", most, source), ("3", fewer, source)])
    [found] = Ensemble([("folded", folds, source), ("plain", fewer, source)]).predict(source)
    of_folds = (2 * first.probabilities + second.probabilities) / 3
    np.testing.assert_allclose(found.probabilities, (of_folds + second.probabilities) / 2)


def test_a_member_that_counts_the_gaps_in_new_rows_differently_is_named(two_runs, caplog):
    most, fewer, source = two_runs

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
