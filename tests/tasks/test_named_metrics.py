"""Named metrics agree with scikit-learn, and the user's own get what `predict` gives."""

import json
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import jaxtrain
from jaxtrain import UserError
from jaxtrain.cli.main import run as command
from jaxtrain.data.encoders.labels import list_labels
from jaxtrain.tasks.classification import Classification, MultiLabelClassification
from jaxtrain.tasks.regression import Regression
from jaxtrain.tasks.token_classification import TokenClassification
from tests.run.runs import blobs, on_devices, records, settings, train
from tests.tasks.test_metrics import labelled, task_of

FOR_CLASSES = ["f1", "qwk", "mcc", "balanced_accuracy", "average_precision"]


def naming(names, kind, labels, std=None, changes=None):
    config = settings("run", {"training.metrics": names} | (changes or {}))
    return replace(task_of(kind, labels, std), config=config)


@pytest.mark.core
@pytest.mark.parametrize("labels", [[0, 1], [1, 0], list(range(1, 11)), [1, 10, *range(2, 10)]])
def test_classes_in_any_stored_order(labels):
    random, classes = np.random.default_rng(0), len(labels)
    ids = random.integers(0, classes, 200)
    logits = random.normal(size=(200, classes)) + np.eye(classes)[ids]
    task = naming(FOR_CLASSES, Classification, labels)
    truth, guesses = np.array(labels)[ids], np.array(labels)[logits.argmax(1)]
    odds = special.softmax(logits, 1)[:, np.argsort(labels)]
    expected = {
        "f1": metrics.f1_score(truth, guesses, average="binary" if classes == 2 else "macro"),
        "qwk": metrics.cohen_kappa_score(truth, guesses, weights="quadratic"),
        "mcc": metrics.matthews_corrcoef(truth, guesses),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, guesses),
        "average_precision": metrics.average_precision_score(
            truth, odds[:, 1] if classes == 2 else odds
        ),
    }
    # As averaged predictions are scored.
    for outputs in (logits, task.outputs_for(special.softmax(logits, 1))):
        ours = task.scores(outputs, labelled(ids))
        assert {name: ours[name] for name in expected} == pytest.approx(expected)
    assert all(task.list_metrics(None)[name].maximize for name in expected)


@pytest.mark.parametrize(
    ("labels", "positive"),
    [(["ham", "spam"], "spam"), (["Yes", "no"], "Yes"), (["positive", "zero"], "positive")],
)
def test_metrics_and_submissions_have_one_positive_class(labels, positive):
    random = np.random.default_rng(0)
    ids, logits = (random.random(200) < 0.3).astype(int), random.normal(size=(200, 2))
    task, column = naming(FOR_CLASSES, Classification, labels), labels.index(positive)
    truth, guesses = np.array(labels)[ids], np.array(labels)[logits.argmax(1)]
    ours, odds = task.scores(logits, labelled(ids)), special.softmax(logits, 1)[:, column]
    assert ours["f1"] == pytest.approx(metrics.f1_score(truth, guesses, pos_label=positive))
    expected = metrics.average_precision_score(truth, odds, pos_label=positive)
    assert ours["average_precision"] == pytest.approx(expected)
    assert task.predict(labelled(ids), lambda _: logits).positive == column


def test_words_need_an_order_for_qwk():
    words, ids, guesses = ["high", "low", "middle"], np.arange(9) % 3, np.arange(9) // 3
    splits, guesses[0] = {"train": labelled(ids)}, 1
    with pytest.raises(UserError, match=r"only the alphabet's\. List them in data\.labels"):
        naming(["qwk"], Classification, words).check_splits(splits)
    task = naming(["qwk"], Classification, words, changes={"data.labels": [*words[1:], "high"]})
    task.check_splits(splits)
    expected = metrics.cohen_kappa_score(ids, guesses, labels=[1, 2, 0], weights="quadratic")
    assert task.scores(np.eye(3)[guesses], labelled(ids))["qwk"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("labels", "rise"),
    [
        (["grade-1", "grade-2", "grade-10"], True),
        (["(0, 5]", "(5, 10]", "(10, inf]"], True),
        (["(0, 5]", "(5, 10]", "(-10, 0]"], False),
        (["(0, 5]", "(5, 10]", "(-inf, 0]"], False),
        (["0.5-0.75", "0.25-0.5", "0.75-1"], False),
        (["18-25", "26-64", "<18"], False),
    ],
)
def test_sorted_labels_suit_qwk_only_if_their_numbers_rise(labels, rise):
    task = naming(["qwk"], Classification, list_labels(labels))
    with nullcontext() if rise else pytest.raises(UserError, match="needs the labels' order"):
        task.check_splits({"train": labelled(np.arange(9) % 3)})


@pytest.mark.parametrize("keys", [np.arange(2), np.arange(2.0), [False, True], ["0", "1"]])
@pytest.mark.parametrize("labels", [[0, 1], [False, True]])
def test_class_weights_take_labels_of_any_type(keys, labels):
    changes = {"training.class_weights": dict(zip(keys, np.array([0.5, 2]), strict=True))}
    task = naming([], Classification, labels, changes=changes)
    assert task.class_weights(labelled(np.arange(4) % 2)).tolist() == [0.5, 2]


def test_several_labels():
    random, seen = np.random.default_rng(0), []
    truth, logits = random.random((30, 3)) < 0.4, random.normal(size=(30, 3))
    task = naming(["f1", "average_precision"], MultiLabelClassification, "abc").with_metrics(
        {"mine": lambda t, p, probabilities: seen.append((t, p, probabilities)) or 1}
    )
    ours = task.scores(logits, labelled(truth.astype(np.float32)))
    assert ours["f1"] == pytest.approx(metrics.f1_score(truth, logits > 0, average="macro"))
    assert ours["average_precision"] == pytest.approx(
        metrics.average_precision_score(truth, logits)
    )
    predicted, [(targets, guesses, odds)] = task.predict(None, lambda _: logits), seen
    assert targets == [np.array(list("abc"))[row].tolist() for row in truth]
    assert guesses == predicted.values and (odds == predicted.probabilities).all()


@pytest.mark.core
def test_quantities():
    random, mean, std = np.random.default_rng(0), np.array([4.3]), np.array([2.9])
    truth = random.integers(0, 11, (200, 1))
    guesses = truth + 2 * random.normal(size=truth.shape)
    task = naming(["qwk", "rmsle"], Regression, mean, std)
    dataset = labelled(((truth - mean) / std).astype(np.float32))
    ours = task.scores(task.outputs_for(guesses), dataset)
    rounded = guesses.round().clip(0, 10).astype(int)
    assert ours["qwk"] == pytest.approx(
        metrics.cohen_kappa_score(truth, rounded, weights="quadratic")
    )
    assert ours["rmsle"] == pytest.approx(
        metrics.root_mean_squared_log_error(truth, guesses.clip(0))
    )
    assert [task.list_metrics(None)[name].maximize for name in ("qwk", "rmsle")] == [True, False]
    assert task.scores(guesses * np.nan, dataset)["qwk"] is None

    unsuited = labelled(np.array([[-5.0], [0.1]], np.float32))
    assert [task.scores(guesses[:2], unsuited)[name] for name in ("qwk", "rmsle")] == [None] * 2
    for name, message in (("qwk", "needs grades"), ("rmsle", "above -1, and data.train has -10.2")):
        with pytest.raises(UserError, match=message):
            naming([name], Regression, mean, std).check_splits({"train": unsuited})


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("rmsle", Classification, "It is for regression. Choose from: loss, .*mcc"),
        ("mcc", MultiLabelClassification, "with one label a row"),
        ("f1", Regression, "It is for classification"),
        ("qwak", Classification, "Did you mean 'qwk'"),
    ],
)
def test_a_metric_with_no_meaning_here_is_refused(name, kind, message):
    task = naming([name], kind, np.arange(2), np.ones(2) if kind is Regression else None)
    with pytest.raises(UserError, match=f"training.metrics: .*{message}"):
        task.list_metrics(None)


@pytest.mark.core
def test_they_reach_records_early_stopping_the_report_and_evaluate(tmp_path, capsys):
    (x, ids), run, seen = blobs(60, classes=3), tmp_path / "run", []
    y, file = np.array(["cat", "dog", "eel"])[ids], tmp_path / "pets.npz"

    def wrong(targets, predictions, probabilities):
        seen.append((targets, predictions, probabilities))
        return np.mean(targets != predictions)

    own = {"wrong": wrong, "sure": lambda targets, probabilities: probabilities.max(1).mean()}
    training = {"metrics": ["mcc"], "monitor": "wrong", "maximize": False, "epochs": 99}
    changes = {"training": training | {"early_stopping": {"patience": 2}}}
    changes |= {"optimizer.learning_rate": 0.03, "data.validation": 0.5}
    trained = train(run, changes, train=(x, y), validation=(x[:21], y[:21]), metrics=own)
    history, best = trained.history, trained.summary["validation"]
    assert (trained.summary["status"], trained.summary["maximize"]) == ("early_stopped", False)
    assert np.argmin(history["val_wrong"]) == len(history["step"]) - 3
    assert history["val_wrong"] == pytest.approx(1 - np.array(history["val_accuracy"]))
    assert records(run, "validation", ["mcc", "sure"])[-3] == (best["mcc"], best["sure"])
    report = (run / "report.html").read_text().lower()
    assert "lowest wrong" in report and "mcc" in report

    scores = jaxtrain.load(run, metrics=own).evaluate(x, y)
    targets, predictions, probabilities = seen[-1]
    assert (targets == y).all() and (predictions == trained.predict(x)).all()
    np.testing.assert_allclose(probabilities, trained.predict(x, probabilities=True))
    assert scores["mcc"] == pytest.approx(metrics.matthews_corrcoef(y, predictions))
    assert scores["sure"] == pytest.approx(probabilities.max(1).mean())

    np.savez(file, x=x, y=y)
    capsys.readouterr()
    with on_devices(1):
        more = ["--set", "training.metrics=[balanced_accuracy]", "--json"]
        assert command(["evaluate", str(run), "--data", str(file), *more]) == 0
    found = json.loads(capsys.readouterr().out)["balanced_accuracy"]
    assert found == pytest.approx(metrics.balanced_accuracy_score(y, predictions))


def test_a_metric_that_fails_late_loses_no_training(tmp_path, capsys):
    x, seen = blobs(40)[0], []
    y = np.arange(40) % 7 * 1000 + 0.25

    def fragile(targets, predictions):
        seen.append(targets)
        return 1 / (len(seen) < 3)

    training = {"monitor": "fragile", "maximize": True, "early_stopping": {"patience": 1}}
    changes = {"task": "regression", "training": training | {"epochs": 4}, "data.validation": 0.5}
    run = train(tmp_path, changes, train=(x, y), validation=(x, y), metrics={"fragile": fragile})
    assert (run.summary["status"], run.history["val_fragile"]) == (
        "finished",
        [1, None, None, None],
    )
    assert capsys.readouterr().err.count("'fragile' raised ZeroDivisionError") == 1
    assert all(targets.tolist() == y.tolist() for targets in seen)


@pytest.mark.parametrize(
    ("own", "changes", "message"),
    [
        ([len], {}, "metrics= is a list. Give functions by name"),
        ({"mine": 3}, {}, "'mine' is not a function"),
        ({"accuracy": max}, {}, "'accuracy' is taken"),
        ({"step": max}, {}, "'step' is taken"),
        ({"auc": metrics.roc_auc_score}, {}, "takes scores, and would be given labels"),
        ({"ll": metrics.log_loss}, {}, "takes scores"),
        ({"mine": lambda y_true, y_prob: 1}, {}, "takes scores"),
        ({"mine": lambda t: 1}, {}, "raised TypeError.*trial before training"),
        ({"mine": lambda t, p: p[:, 1]}, {}, "raised IndexError.*name an argument `probabilities`"),
        ({"mine": lambda t, p: t == p}, {}, r"an array of shape \(8,\), not one number"),
        ({"mine": lambda t, p: None}, {}, "returned None"),
        ({"mine": lambda t, p: "0.5"}, {}, "returned '0.5'"),
        ({"mine": lambda t, p: 1}, {"training.monitor": "mine"}, "Set training.maximize"),
        ({"mine": lambda t, probabilities: 1}, {"task": "regression"}, "only classification"),
    ],
)
def test_a_faulty_metric_is_refused_before_training(tmp_path, own, changes, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, changes, train=blobs(8), validation=blobs(8), metrics=own)


def test_a_metrics_error_is_quoted_whole(caplog):
    explanation = f"{'The shapes differ. ' * 20}\nUse average='macro'"

    def wordy(targets, predictions):
        raise ValueError(explanation)

    task = task_of(Classification, "ab").with_metrics({"wordy": wordy})
    assert task.scores(np.eye(2)[[0, 1, 0]], labelled(np.array([0, 1, 1])))["wordy"] is None
    assert f"raised ValueError: {explanation}." in caplog.text


def test_tags_take_none_of_the_users():
    with pytest.raises(UserError, match="metrics= is for classification and regression"):
        task_of(TokenClassification, "OX").with_metrics({"mine": max})
