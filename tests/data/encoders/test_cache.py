import dataclasses
import logging
import shutil
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxtrain.config.cache import entries
from jaxtrain.data import cache, progress
from jaxtrain.data.dataset import Ragged
from jaxtrain.data.sources.base import Source
from jaxtrain.errors import JaxtrainError
from tests.data.encoders.helpers import needs_of, prepared, rows_of, wordpiece, write_csv


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data"


@pytest.fixture
def reviews(tmp_path):
    return write_csv(
        tmp_path / "a.csv", text=[f"the {'fox ' * n}" for n in range(10)], label="ab" * 5
    )


def never(*_):
    raise AssertionError("the cache should have answered")


def test_the_second_start_parses_nothing_even_after_a_move(reviews, tmp_path, monkeypatch):
    needs = needs_of(wordpiece())
    first = prepared(needs, reviews, validation=0.2)
    moved = str(shutil.move(reviews, tmp_path / "moved.csv"))
    for method in ("chunks", "survey", "__len__"):
        monkeypatch.setattr(Source, method, never)
    second = prepared(dataclasses.replace(needs, tokenizer=never), moved, validation=0.2)
    assert rows_of(second.validation) == rows_of(first.validation)
    assert (second.fingerprints, second.report) == (first.fingerprints, first.report)
    assert second.encoder.vocabulary_size == len(wordpiece())


@pytest.mark.parametrize("task", ["classification", "regression", "masked_lm"])
def test_seeds_share_one_encoding_and_get_their_own_rows(tmp_path, folder, task):
    texts, labels = [f"the {'fox ' * n}" for n in range(20)], [n % 2 for n in range(20)]
    path = write_csv(
        tmp_path / "a.csv", text=texts, label=range(20) if task == "regression" else labels
    )
    runs = [
        prepared(needs_of(wordpiece()), path, task, s, validation=0.3, max_length=12)
        for s in range(3)
    ]
    assert len(list(folder.glob("*/examples.inputs"))) == 1
    assert len({tuple(data.validation.source_rows()) for data in runs}) == 3
    for data in runs:
        train, held_out = data.train.source_rows(), data.validation.source_rows()
        assert sorted([*train, *held_out]) == list(range(20))
        assert data.validation.lengths().tolist() == np.minimum(held_out + 3, 12).tolist()
        assert data.report.splits["validation"].truncated_share == np.mean(held_out > 9)
        if task == "regression":
            expected = (held_out - train.mean()) / train.std()
            np.testing.assert_allclose(data.validation.column("targets")[:, 0], expected, rtol=1e-6)


def test_other_content_or_settings_are_encoded_afresh(reviews, tmp_path):
    assert prepared("words", reviews).train.lengths().max() == 10
    assert prepared("words", reviews, max_length=3).train.lengths().max() == 3
    samples = [rows_of(prepared("words", reviews, limit=4, seed=seed).train) for seed in (0, 1)]
    assert samples[0] != samples[1]
    write_csv(tmp_path / "a.csv", text=["one", "two"], label="ab")
    assert len(prepared("words", reviews).train) == 2


@pytest.mark.parametrize("name", ["manifest.json", "examples.inputs", "examples.inputs.offsets"])
@pytest.mark.parametrize("keep", [None, 0, 16])
def test_a_damaged_entry_is_rebuilt(reviews, folder, name, keep):
    expected = rows_of(prepared("words", reviews).train)
    paths = list(folder.glob(f"*/{name}"))
    assert paths
    for path in paths:
        content = path.read_bytes()
        path.unlink()
        if keep is not None:
            path.write_bytes(content[:keep])
    assert rows_of(prepared("words", reviews).train) == expected


@pytest.mark.parametrize(
    ("old", "new"), [(b"<i4", b"<f4"), (b"(3, 2)", b"(2, 3)"), (b"), }", b"    "), (b"\5", b"\6")]
)
def test_a_changed_header_or_value_is_noticed(folder, old, new):
    values = np.arange(6, dtype=np.int32).reshape(3, 2)
    cache.cached("key", lambda store: store.append("a", values))
    [path] = folder.glob("*/a")
    path.write_bytes(path.read_bytes().replace(old, new))
    assert cache.cached("key", lambda store: "built again") == ("built again", {})


@pytest.mark.core
@pytest.mark.parametrize("shape", [(0,), (0, 3), (4, 0), (100_000, 2)])
def test_an_entry_is_read_back_as_it_was_written(shape):
    values = np.random.default_rng(0).random(shape)

    def build(store):
        for part in np.array_split(values, 3):
            store.append("a", part)
            store.arrays()

    for _, arrays in (cache.cached("key", build), cache.cached("key", never)):
        np.testing.assert_array_equal(arrays["a"], values, strict=True)
        assert type(arrays["a"]) is np.ndarray


def test_what_a_killed_build_would_leave_can_be_pruned():
    assert cache.cached("key", lambda store: len(entries("data")))[0] == 1


def test_a_failed_build_leaves_nothing_to_trust():
    def fill_the_disk(store):
        store.append("a", np.arange(3))
        raise OSError("No space left on device")

    with pytest.raises(JaxtrainError, match=r"No space.*JAXTRAIN_CACHE"):
        cache.cached("key", fill_the_disk)
    assert cache.cached("key", lambda store: "fresh") == ("fresh", {})


def test_two_builders_at_once_share_one_entry():
    builds = []

    def build(store):
        builds.append(store.append("a", np.arange(3)))
        time.sleep(0.1)

    with ThreadPoolExecutor(2) as pool:
        entries = list(pool.map(lambda _: cache.cached("key", build), range(2)))
    assert [arrays["a"].tolist() for _, arrays in entries] == [[0, 1, 2]] * 2
    assert len(builds) == 1


@pytest.mark.core
@pytest.mark.parametrize("spill", [10, 10**6])
def test_pieces_are_joined_in_memory_and_on_disk(monkeypatch, spill):
    monkeypatch.setattr(cache, "_SPILL_BYTES", spill)
    pieces = [[[1, 2], [3]], [], [[4, 5, 6]]]
    with cache.Store() as store:
        ids = store.write("train", ({"inputs": Ragged.of(rows)} for rows in pieces))["inputs"]
    assert (ids.values.tolist(), ids.offsets.tolist()) == ([1, 2, 3, 4, 5, 6], [0, 2, 3, 6])


def test_columns_are_never_whole_in_memory():
    pieces = ({"inputs": np.full((16, 2**16), n, np.uint8)} for n in range(20))
    cache.cached("warm up", lambda store: None)
    tracemalloc.start()
    _, arrays = cache.cached("large", lambda store: len(store.write("train", pieces)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert arrays["train.inputs"][-1, -1] == 19
    assert peak < 4 * 2**20


def test_small_arrays_are_not_written_to_disk(folder):
    assert len(prepared("numbers", (np.eye(4), [0, 1, 0, 1])).train) == 4
    assert not folder.exists()


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(monkeypatch, caplog, capsys, terminal):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(logging.getLogger("jaxtrain"), "handlers", [])  # Left by an earlier run.
    with caplog.at_level(logging.INFO, "jaxtrain"):
        assert list(progress.with_progress([(1, "a"), (3, "b")], "[b].csv", 4)) == ["a", "b"]
    assert caplog.messages == ([] if terminal else ["[b].csv: 25%"])
    assert ("[b].csv" in capsys.readouterr().err) == terminal
