"""Every metric agrees with scikit-learn or SciPy."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from jaxtrain.data.dataset import IGNORE, ROW, Dataset, Ragged
from jaxtrain.data.encoders.arrays import ArrayInput
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.encoders.labels import ClassTarget
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.tasks.classification import Classification, MultiLabelClassification
from jaxtrain.tasks.regression import Regression
from jaxtrain.tasks.task import ModelTraits
from jaxtrain.tasks.token_classification import TokenClassification, entities
from tests.run.runs import settings


def task_of(kind, labels, std=None):
    """Given a `std`, `labels` are a regression's means."""
    if std is None:
        target = ClassTarget(columns=["label"], labels=list(labels))
    else:
        target = ScaledTarget(columns=["label"], mean=labels.tolist(), std=std.tolist())
    encoder = Encoder(inputs=ArrayInput(columns=["x"], shape=(1,)), target=target)

    class Scored(kind):
        def scores(self, outputs, dataset):
            """In batches that come out of order, each with a filler."""
            parts = np.array_split(np.arange(len(outputs))[::-1], 3)
            batches = [(outputs[np.append(part, 0)], np.append(part, -1)) for part in parts]
            return self.evaluate(self.collect(batches, dataset), dataset)

    return Scored(settings("run"), encoder, ModelTraits())


def labelled(targets):
    return Dataset.of({"inputs": targets, "targets": targets})


@pytest.mark.parametrize("seed", range(12))
def test_classification(seed):
    random, classes = np.random.default_rng(seed), 2 + seed % 3 * 4
    truth = np.concatenate([[0, 1], random.integers(0, classes, 13)])
    logits = random.normal(size=(15, classes)).round(1).astype(np.float64)  # Rounding makes ties.
    task, guesses, every = (
        task_of(Classification, range(classes)),
        logits.argmax(1),
        list(range(classes)),
    )
    ours = task.scores(logits, labelled(truth))
    assert ours.keys() >= task.list_metrics(None).keys()
    assert ours["loss"] == pytest.approx(
        metrics.log_loss(truth, special.softmax(logits, 1), labels=every)
    )
    assert ours["accuracy"] == metrics.accuracy_score(truth, guesses)
    assert ours["macro_f1"] == pytest.approx(metrics.f1_score(truth, guesses, average="macro"))
    assert (
        ours["confusion_matrix"] == metrics.confusion_matrix(truth, guesses, labels=every).tolist()
    )
    expected = metrics.precision_recall_fscore_support(
        truth, guesses, labels=every, zero_division=0
    )
    np.testing.assert_allclose(
        [list(row.values()) for row in ours["per_class"].values()], np.transpose(expected)
    )
    if classes == 2:
        assert ours["roc_auc"] == pytest.approx(
            metrics.roc_auc_score(truth, logits[:, 1] - logits[:, 0])
        )


@pytest.mark.parametrize("seed", range(4))
def test_multi_label(seed):
    random = np.random.default_rng(seed)
    truth, logits = random.integers(0, 2, (40, 3)), random.normal(size=(40, 3)).round(1)
    ours = task_of(MultiLabelClassification, "abc").scores(logits, labelled(truth))
    assert ours["loss"] == pytest.approx(
        metrics.log_loss(truth.ravel(), special.expit(logits).ravel())
    )
    assert ours["accuracy"] == metrics.accuracy_score(truth, logits > 0)
    assert ours["macro_f1"] == pytest.approx(metrics.f1_score(truth, logits > 0, average="macro"))
    assert ours["roc_auc"] == pytest.approx(metrics.roc_auc_score(truth, logits))


@pytest.mark.parametrize("outputs", [1, 3])
def test_regression(outputs):
    scaled_truth, scaled = np.random.default_rng(0).normal(size=(2, 30, outputs)).round(1)
    ours = task_of(Regression, np.full(outputs, 7.0), np.full(outputs, 3.0)).scores(
        scaled, labelled(scaled_truth)
    )
    truth, guesses = 7 + 3 * scaled_truth, 7 + 3 * scaled
    assert ours["rmse"] == pytest.approx(metrics.mean_squared_error(truth, guesses) ** 0.5)
    assert ours["mae"] == pytest.approx(metrics.mean_absolute_error(truth, guesses))
    assert ours["r2"] == pytest.approx(metrics.r2_score(truth, guesses))
    assert ours["spearman"] == pytest.approx(
        np.mean([stats.spearmanr(a, b)[0] for a, b in zip(truth.T, guesses.T, strict=True)])
    )


def test_undefined_metrics_are_none():
    assert (
        task_of(Classification, "ab").scores(np.ones((3, 2)), labelled(np.zeros(3, int)))["roc_auc"]
        is None
    )
    constant = task_of(Regression, np.zeros(1), np.ones(1)).scores(
        np.ones((3, 1)), labelled(np.ones((3, 1)))
    )
    assert (constant["r2"], constant["spearman"]) == (None, None)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-P I-P O B-L", [("P", 0, 2), ("L", 3, 4)]),
        ("B-P B-P I-L", [("P", 0, 1), ("P", 1, 2), ("L", 2, 3)]),
        ("O I-creative-work I-creative-work", [("creative-work", 1, 3)]),
        ("B-P E-P S-P I-P", [("P", 0, 2), ("P", 2, 3), ("P", 3, 4)]),
        ("NOUN NOUN", [("NOUN", 0, 1), ("NOUN", 1, 2)]),
    ],
)
def test_entities(tags, expected):
    assert list(entities(tags.split())) == expected


def test_entity_f1_needs_whole_entities_and_stops_at_a_sentences_end():
    targets = Ragged.of([[IGNORE, 1, IGNORE, 2], [2, 0, 1, 2]])
    guesses = np.eye(3)[[0, 1, 0, 2, 2, 0, 1, 0]]
    ours = task_of(TokenClassification, ["O", "B-P", "I-P"]).scores(guesses, labelled(targets))
    assert (ours["precision"], ours["recall"], ours["accuracy"]) == pytest.approx(
        (2 / 3, 2 / 3, 5 / 6)
    )


@pytest.mark.parametrize("seed", range(5))
def test_entity_scores_do_not_depend_on_where_long_sentences_are_cut(seed):
    random, task = np.random.default_rng(seed), task_of(TokenClassification, ["O", "B-P", "I-P"])
    tags = random.choice([IGNORE, 0, 1, 2, 2, 2], (8, 12))
    guesses = np.where(random.random(tags.shape) < 0.8, np.maximum(tags, 0), 0)
    logits, windows = np.eye(3)[guesses.ravel()], Ragged.of(tags.reshape(24, 4))
    cut = Dataset.of({"inputs": windows, "targets": windows, ROW: np.repeat(np.arange(8), 3)})
    assert task.scores(logits, cut) == task.scores(logits, labelled(Ragged.of(tags))) | {
        "examples": 24
    }


@pytest.mark.parametrize(
    "task",
    [
        task_of(Classification, "ab"),
        task_of(MultiLabelClassification, "ab"),
        task_of(Regression, np.zeros(2), np.ones(2)),
    ],
)
def test_each_metric_moves_in_its_stated_direction_and_survives_nans(task):
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 200)
    truth, signal = (
        labels if type(task).__base__ is Classification else np.eye(2)[labels],
        np.eye(2)[labels],
    )
    signal = signal if isinstance(task, Regression) else 4 * signal - 2
    noise = random.normal(size=signal.shape)
    good, bad, diverged = (
        task.scores(signal + n * noise, labelled(truth)) for n in (0.1, 5, np.nan)
    )
    for name, metric in task.list_metrics(None).items():
        assert (good[name] > bad[name]) == metric.maximize, name
    assert diverged["loss"] is None


def test_multi_label_auc_from_histograms_is_close_to_the_exact_one(monkeypatch):
    monkeypatch.setattr("jaxtrain.tasks.classification._MOST_LOGITS_KEPT", 0)
    random = np.random.default_rng(0)
    truth = (random.random((500, 3)) < 0.2).astype(np.float32)
    logits = 2 * truth + 2 * random.normal(size=truth.shape) - 4
    ours = task_of(MultiLabelClassification, "abc").scores(logits, labelled(truth))
    assert ours["roc_auc"] == pytest.approx(metrics.roc_auc_score(truth, logits), abs=2e-3)
