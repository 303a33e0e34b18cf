import gzip
import struct

import numpy as np
import pytest

from jaxtrain.data.sources import limits
from jaxtrain.errors import UserError
from tests.data.sources.reading import column, contents, opened, written

pytestmark = pytest.mark.core

X = np.arange(60, dtype=np.uint8).reshape(5, 3, 4)
Y = np.array([3, 1, 2, 1, 3], np.uint8)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 30)


def inputs(source):
    return np.stack(column(source, "inputs", "arrays"))


def test_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    source, digits = opened("sklearn:digits"), load_digits()
    assert inputs(source).dtype == np.float32
    np.testing.assert_array_equal(inputs(source), digits.images[..., None] / 16)
    assert column(source, "label", "numbers") == list(digits.target)


@pytest.mark.parametrize(
    "y", [Y, Y[:, None], Y.tolist(), Y.astype(float), list("31213"), [[c] for c in "31213"]]
)
def test_arrays_and_labels(y):
    source = opened((X.tolist(), y))
    assert source.layout == "arrays"
    np.testing.assert_array_equal(inputs(source), X)
    assert column(source, "label") == list("31213")
    assert [chunk.start for chunk in source.chunks([])] == [0, 1, 2, 3, 4]


def test_python_objects():
    assert opened(X).columns == {"inputs": "array"}
    assert opened((X, np.eye(5))).columns["label"] == "array"
    assert contents(opened(("a", "b"))) == {"text": ["a", "b"]}
    assert contents(opened((["a", "NA"], [0, 1]))) == {"text": ["a", "NA"], "label": [0, 1]}
    assert contents(opened({"a": [1, None], "b": ["x", None]})) == {"a": [1, None], "b": ["x", ""]}
    assert opened(([["a"], ["b", "c"]], [["O"], ["O", "O"]])).columns["tokens"] == "list"
    assert opened((X, Y)).fingerprint == opened((X.copy(), Y)).fingerprint
    assert opened((X, Y)).fingerprint != opened((X, Y + 1)).fingerprint
    assert opened({"a": X}).fingerprint != opened({"a": X + 1}).fingerprint


@pytest.mark.parametrize("x", [X, list("abcde"), {"weight": Y}, {"a": X, "weight": X}])
def test_a_third_part_is_a_column_of_weights(x):
    weights = [0.5, 1, 2, 0, 1]
    source = opened((x, Y, weights))
    assert source.columns[source.weights] == "number"
    assert column(source, source.weights, "numbers") == weights
    assert [*source.columns][:-1] == [*opened((x, Y)).columns]
    assert opened((x, Y)).weights is None
    assert source.fingerprint != opened((x, Y, np.ones(5))).fingerprint


def test_data_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {"n": pandas.array([1, None], "Int64"), "c": pandas.Categorical(["NA", None]), 0: [0.5, 1]},
        index=[7, 3],
    )
    expected = {"n": [1, None], "c": ["NA", ""], "0": [0.5, 1]}
    assert contents(opened(frame)) == expected
    assert contents(opened((frame, frame[["c"]]))) == expected | {"label": ["NA", ""]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:4]), "5 inputs but 4 labels"),
        ([[1.5, 2], [3]], "one shape"),
        ({"a": [1], "b": [1, 2]}, "differ in length"),
        ([], "no rows"),
        ([("a premise", "or a label")], "not a list of pairs"),
        ({1, 2}, "cannot read a set"),
        (lambda: X, "Call it"),
        ((iter(X), Y), r"cannot read .* Pass \(x, y\)"),
        (([X, X], Y), "2 inputs but 5 labels. Several inputs go in a dict"),
        (([X, X[:, 0]], Y), "Several inputs go in a dict"),
        ((X, Y, Y[:4]), r"one number for each of the 5 examples, but it has the shape \[4\]"),
        ((X, X, X), "Several inputs go in a dict"),
        ((X, Y, list("abcde")), "one number for each"),
    ],
)
def test_bad_objects(data, message):
    with pytest.raises(UserError, match=message):
        opened(data)


def test_npz(tmp_path):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, images=np.asfortranarray(X), labels=list("abcab"))
    np.testing.assert_array_equal(inputs(opened(path)), X)
    assert column(opened(path), "label") == list("abcab")
    np.savez(path, x_train=X, y_train=Y, x_test=X[:2].astype(">f4"), y_test=Y[:2])
    assert [len(opened(path)), len(opened(path, "data.test"))] == [5, 2]
    np.testing.assert_array_equal(inputs(opened(f"{path}@test")), X[:2])
    assert opened(path).fingerprint != opened(f"{path}@test").fingerprint
    for arrays, message in [
        ({"x": np.array([{}])}, "never unpickles"),
        ({"a": X, "b": Y}, "holds a, b"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(UserError, match=message):
            opened(path)


def idx(array):
    return struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()


def test_idx(tmp_path):
    images = written(tmp_path, "train-images-idx3-ubyte.gz", gzip.compress(idx(X)))
    written(tmp_path, "train-labels-idx1-ubyte", idx(Y))
    written(tmp_path, "t10k-images-idx3-ubyte", idx(X[:2])[:-1])
    written(tmp_path, "t10k-labels-idx1-ubyte", idx(Y[:2]))
    for source in (opened(images), opened(tmp_path), opened(f"{tmp_path}@train", "data.test")):
        np.testing.assert_array_equal(inputs(source), X[..., None])
        assert column(source, "label", "numbers") == list(Y)
    with pytest.raises(UserError, match=r"t10k.* cut short"):
        inputs(opened(tmp_path, "data.test"))
