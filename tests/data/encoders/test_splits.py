import numpy as np
import pytest

from jaxtrain.data.sources import limits
from jaxtrain.data.splits import Subset, choose_rows, read
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import prepared, source, write_csv


@pytest.mark.parametrize("seed", range(20))
def test_a_share_is_a_stratified_partition(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(20, 200, rng.integers(2, 7))
    strata, share = np.repeat(np.arange(len(counts)), counts), rng.uniform(0.1, 0.5)
    train, validation = choose_rows(strata, None, share, seed)
    assert sorted([*train, *validation]) == list(range(len(strata)))
    assert len(validation) == round(share * len(strata))
    assert np.abs(np.bincount(strata[validation]) - share * counts).max() < 1.5
    assert np.array_equal(validation, choose_rows(strata, None, share, seed)[1])
    assert not np.array_equal(validation, choose_rows(strata, None, share, seed + 1)[1])


def test_rare_classes_reach_both_sides_and_a_single_row_stays_in_train():
    strata = np.repeat([0, 1, 2], [1000, 2, 1])
    train, validation = choose_rows(strata, 50, 0.2, 0)
    assert np.bincount(strata[train]).tolist() == [38, 1, 1]
    assert np.bincount(strata[validation]).tolist() == [9, 1]


def test_one_row_cannot_be_split():
    with pytest.raises(UserError, match="too few"):
        choose_rows(np.zeros(1), None, 0.2, 0)


def test_a_sorted_file_has_every_class_on_both_sides(tmp_path):
    labels = sorted("abc" * 100)
    path = write_csv(tmp_path / "a.csv", x=range(300), label=labels)
    data = prepared("numbers", path, limit=100, validation=0.2)
    assert (len(data.train), len(data.validation)) == (80, 20)
    for dataset in (data.train, data.validation):
        targets = dataset.column("targets")
        assert set(targets) == {0, 1, 2}
        typed = [t for rows in read(dataset.source, ["label"]) for t in rows.texts("label")]
        assert [typed[row] for row in dataset.source_rows()] == [
            data.encoder.labels[t] for t in targets
        ]


def test_a_subset_spans_chunks_and_knows_its_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_ROWS", 7)
    picked = np.array([0, 1, 2, 6, 7, 30, 49])
    subset = Subset(source({"x": np.arange(50)}), picked)
    parts = list(read(subset, ["x"], at_once=2))
    assert np.concatenate([rows.numbers("x") for rows in parts]).tolist() == picked.tolist()
    assert parts[-1].locate(0).endswith("index 49")


def test_a_subset_of_a_subset_takes_the_right_rows(monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_ROWS", 7)
    odd = Subset(source({"x": np.arange(50)}), np.arange(1, 50, 2))
    parts = list(read(Subset(odd, np.array([0, 1, 2, 9, 24])), ["x"], at_once=2))
    assert [(rows.start, rows.texts("x")) for rows in parts] == [
        (0, ["1", "3"]),
        (2, ["5"]),
        (3, ["19"]),
        (4, ["49"]),
    ]


def test_a_sample_hides_no_bad_cell(tmp_path):
    path = write_csv(tmp_path / "a.csv", x=[1, 2, "about 3", 4], label="abab")
    with pytest.raises(UserError, match=r"line 4.*'about 3'"):
        next(read(Subset(source(path), np.array([0])), ["x"])).numbers("x")
