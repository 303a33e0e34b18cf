import numpy as np
import pytest

from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import prepared, source, write_csv, write_jsonl

X = np.arange(12, dtype=np.float32).reshape(6, 2)


def table(path, labels):
    return write_csv(path, x=range(len(labels)), label=labels)


@pytest.mark.parametrize(
    ("typed", "labels", "ids"),
    [
        (["3", "1", "2", "10"], [1, 2, 3, 10], [2, 0, 1, 3]),
        (["1", "-1", "1.0"], [-1, 1], [1, 0, 1]),
        (["yes", "no", " no"], ["no", "yes"], [1, 0, 0]),
        (["é", "e\u0301", "a"], ["a", "é"], [1, 1, 0]),
        (["007", "7", "10"], ["007", "7", "10"], [0, 1, 2]),
        (["NA", "null", "None"], ["NA", "None", "null"], [0, 2, 1]),
        (["c10", "c2", "c1"], ["c1", "c2", "c10"], [2, 1, 0]),
        (["0.5", "1.5", "0.5", "1"], [0.5, 1, 1.5], [0, 2, 0, 1]),
        (["1.1", "1.10", "2"], ["1.1", "1.10", "2"], [0, 1, 2]),
    ],
)
def test_labels_are_the_users_own_after_saving(tmp_path, typed, labels, ids):
    data = prepared("numbers", table(tmp_path / "a.csv", typed))
    data.encoder.save(tmp_path)
    assert repr(Encoder.load(tmp_path).labels) == repr(labels)
    assert data.train.column("targets").tolist() == ids


def test_booleans_stay_booleans():
    data = prepared("numbers", (X, X[:, 0] > 5))
    assert repr(data.encoder.labels) == "[False, True]"
    again = data.encoder.encode(source((X, (X[:, 0] > 5).astype(int))), targets=True)[0]
    assert again.column("targets").tolist() == [0, 0, 0, 1, 1, 1]


def test_ids_match_across_splits_and_formats(tmp_path):
    validation = write_jsonl(tmp_path / "v.jsonl", [{"x": 1, "label": 3.0}, {"x": 2, "label": "1"}])
    data = prepared("numbers", table(tmp_path / "a.csv", [1, 2, 3]), validation=validation)
    assert data.validation.column("targets").tolist() == [2, 0]


def test_the_checkpoints_order_is_kept_only_for_the_same_labels():
    y = ["neg", "pos"] * 3
    assert prepared(ModelNeeds("numbers", labels=["pos", "neg"]), (X, y)).encoder.labels[0] == "pos"
    other = ModelNeeds("numbers", labels=["pos", "neg", "other"])
    assert prepared(other, (X, y)).encoder.labels == ["neg", "pos"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "d"], r"t\.csv, line 3: the label 'd' is not in"),
        (["-1", "-1"], "unlabelled split.*predict"),
        (["", ""], "unlabelled split.*predict"),
    ],
)
def test_bad_labels_in_another_split(tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        prepared(
            "numbers", table(tmp_path / "a.csv", "abc"), test=table(tmp_path / "t.csv", labels)
        )


def test_a_split_with_no_target_column_points_to_predict(tmp_path):
    test = write_csv(tmp_path / "t.csv", x=[1, 2], z=[3, 4])
    with pytest.raises(UserError, match=r"unlabelled split.*predict"):
        prepared("numbers", table(tmp_path / "a.csv", "abc"), test=test)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("aaa", "only one class"),
        (["", "", ""], "holds no labels"),
        (np.linspace(0, 1, 30), "task: regression"),
        (np.arange(30) * 1000, "task: regression"),
    ],
)
def test_bad_labels_in_train(tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        prepared("numbers", table(tmp_path / "a.csv", labels))


def test_a_missing_column_is_named_with_its_nearest_match(tmp_path):
    path = write_csv(tmp_path / "a.csv", x=[1, 2], sentiment="ab")
    with pytest.raises(UserError, match=r"data\.target.*Did you mean 'sentiment'"):
        prepared("numbers", path, target="sentimnet")


def test_one_hot_rows_are_classes_and_other_flags_are_multi_label():
    y = np.array([2, 0, 1, 2, 0, 1])
    data = prepared("numbers", (X, np.eye(3)[y]), validation=(X, y))
    assert not data.encoder.multi_label
    assert (
        data.train.column("targets").tolist() == data.validation.column("targets").tolist() == [*y]
    )
    flags = np.maximum(np.eye(3)[y], [1, 0, 0])
    data = prepared("numbers", (X, flags))
    assert data.encoder.multi_label
    assert np.array_equal(data.train.column("targets"), flags)


def test_multi_label_from_columns_and_from_lists(tmp_path):
    path = write_csv(tmp_path / "a.csv", x=[1, 2, 3], a=[1, 0, 1], b=["True", "False", "False"])
    data = prepared("numbers", path, target=["a", "b"])
    rows = [{"x": x, "label": tags} for x, tags in enumerate([["b", "a"], [], ["a"]])]
    listed = prepared("numbers", write_jsonl(tmp_path / "a.jsonl", rows))
    for each in (data, listed):
        assert each.encoder.labels == ["a", "b"]
        assert each.train.column("targets").tolist() == [[1, 1], [0, 0], [1, 0]]
    with pytest.raises(UserError, match=r"line 3.*0 or 1"):
        prepared("numbers", path, target=["a", "x"])


def test_regression_targets_are_scaled_by_train_alone():
    y = np.random.default_rng(0).normal(1e9, [1, 50], (40, 2))
    data = prepared("numbers", (np.arange(40.0), y), task="regression", validation=0.5)
    train_rows = data.train.column("inputs")[:, 0].astype(int)
    np.testing.assert_allclose(data.encoder.target_std, y[train_rows].std(axis=0), rtol=1e-6)
    restored = data.train.column("targets") * data.encoder.target_std + data.encoder.target_mean
    np.testing.assert_allclose(restored, y[train_rows], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("task", "cells"),
    [
        ("regression", [1.5, "", 2, "NA"]),
        ("classification", ["a", "", "b", " "]),
        ("classification", [0, "NaN", 1, ""]),
    ],
)
def test_rows_with_no_target_are_dropped_and_counted(tmp_path, task, cells):
    path = table(tmp_path / "a.csv", cells)
    data = prepared("numbers", path, task=task, test=path)
    for name, dataset in data.splits().items():
        assert [dataset.source.locate(row)[-1] for row in dataset.source_rows()] == ["2", "4"]
        assert data.report.splits[name].dropped_rows == {"there is no target": 2}


def test_a_missing_target_in_an_array_names_its_row():
    with pytest.raises(UserError, match="index 1: the target has a missing"):
        prepared("numbers", (X[:3], np.array([1.5, np.nan, 2])), task="regression")


@pytest.mark.parametrize(
    ("y", "dtype", "outputs"),
    [(np.arange(6), np.int32, 6), (np.arange(6.0), np.float32, 1), (X * 3, np.float32, 2)],
)
def test_a_custom_target_is_passed_as_it_is(y, dtype, outputs):
    data = prepared("anything", (X, y), task="custom")
    assert data.train.column("targets").dtype == dtype
    assert np.array_equal(data.train.column("targets"), y)
    assert data.encoder.outputs == outputs


def test_a_custom_target_too_large_for_int32_is_float_wherever_it_comes():
    y = np.zeros((10_000, 2), np.int64)
    y[0, 0] = 2**32
    data = prepared("anything", (np.ones((len(y), 2)), y), task="custom")
    assert data.train.column("targets").dtype == np.float32
    assert np.array_equal(data.train.column("targets"), y)


def test_a_custom_target_is_optional():
    data = prepared("anything", X, task="custom", validation=0.5)
    assert (list(data.validation.columns), data.encoder.outputs) == (["inputs"], 0)
