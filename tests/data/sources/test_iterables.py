"""Data sets, loaders and iterables give the rows that arrays would."""

import itertools
import logging
import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.iterables import read_once
from jaxtrain.errors import JaxtrainError, UserError
from tests.data.sources.reading import column, contents, opened

X = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)
Y, W = np.arange(10) % 3, np.linspace(0, 1, 10)
PIXELS = np.random.default_rng(0).integers(256, size=(10, 6, 5, 3), dtype=np.uint8)
TEXTS = [f"text number {row}" for row in range(10)]

core = pytest.mark.core


def batches(size, *parts):
    return (tuple(part[at : at + size] for part in parts) for at in range(0, 10, size))


def assert_same(data, expected, key="data.train"):
    source, reference = opened(data, key), opened(expected)
    assert (source.layout, source.weights) == (reference.layout, reference.weights)
    assert contents(source) == contents(reference)


class Indexed:
    """It never raises IndexError."""

    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.item(index % 10)


@core
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: zip(X, Y, strict=True), (X, Y)),
        (lambda: list(zip(X, Y, strict=True)), (X, Y)),
        (lambda: zip(X.tolist(), Y.tolist(), strict=True), (X, Y)),
        (lambda: zip(X, Y, [0, *W[1:]], strict=True), (X, Y, W)),
        (lambda: Indexed(lambda row: (X[row], "abc"[Y[row]])), (X, ["abc"[y] for y in Y])),
        (lambda: iter(X), X),
        (lambda: batches(4, X, Y, W), (X, Y, W)),
        (lambda: batches(5, X, Y), (X, Y)),
        (lambda: batches(10, X, np.eye(3)[Y]), (X, np.eye(3)[Y])),
        (lambda: batches(4, X, X), (X, X)),
        (lambda: batches(1, PIXELS, PIXELS[..., 0]), (PIXELS, PIXELS[..., 0])),
        (lambda: batches(4, X), X),
        (lambda: batches(5, TEXTS, Y), (TEXTS, Y)),
        (lambda: list(zip(TEXTS, Y, strict=True)), (TEXTS, Y)),
        (lambda: iter(TEXTS), TEXTS),
        (lambda: iter([(["a", "b"], ["O", "B"])] * 3), ([["a", "b"]] * 3, [["O", "B"]] * 3)),
        (lambda: zip(X, [[1], [0, 2]] * 5, strict=True), (X, [[1], [0, 2]] * 5)),
        (lambda: ({"a": x, "label": y} for x, y in batches(4, X, Y)), {"a": X, "label": Y}),
        (
            lambda: Indexed(lambda row: ({"a": X[row], "b": TEXTS[row]}, Y[row])),
            ({"a": X, "b": TEXTS}, Y),
        ),
    ],
)
def test_items_become_rows(make, expected, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 50)
    assert_same(make(), expected)


@core
@pytest.mark.parametrize("as_picture", [Image.fromarray, np.array])
def test_pictures_may_differ_in_size(as_picture):
    pixels = [PIXELS[row, : 2 + row % 4] for row in range(10)]
    source = opened((as_picture(each), y) for each, y in zip(pixels, Y, strict=True))
    assert source.columns == {"image": "image", "label": "number"}
    for read, given in zip(column(source, "image", "images"), pixels, strict=True):
        np.testing.assert_array_equal(read, given)


@core
def test_a_batch_may_be_a_list_of_pictures():
    source = opened(batches(5, [*map(Image.fromarray, PIXELS)], Y))
    np.testing.assert_array_equal(column(source, "image", "images"), PIXELS)


@core
def test_lone_ids_and_pictures_are_examples_even_if_the_last_is_short():
    ids = [[1, 2], [3, 4], [5]]
    assert contents(opened(map(np.array, ids))) == {"inputs": ids}
    assert len(opened(iter([PIXELS[0], PIXELS[0], PIXELS[0, :2]]))) == 3


@core
def test_the_models_shape_tells_whether_lone_inputs_are_batches():
    source = opened((x for (x,) in batches(5, X)), "data")
    assert contents(source.of_examples_like((4,))) == contents(opened(X))
    assert len(source.of_examples_like((5, 4))) == 2


@core
@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "no rows of data. A generator can be read only once"),
        ([(X[0], 1, 1, 1)], r"item 0 is \(ndarray, int, int, int\). Yield x, \(x, y\)"),
        ([(X[0], {"a": 1})], "with one target"),
        ([(X[0], 1), X[0]], "item 1: it has x, but the first has x, y"),
        ([({"a": 1}, 1), ({"b": 1}, 1)], r"item 1: it has x\['b'\], y"),
        ([(X[0], 1), (object(), 1)], "item 1: cannot read the object in x"),
        ([({"a": {"b": X[0]}}, 1)], r"in x\['a'\].* one flat dict"),
        ([((X[0], X[1]), 1)], "several arrays or pictures.* in a dict"),
        ([(X[:2], 1), (X[:3], 1)], r"index 0: x has the shape \[2, 4\], but at index 1 .*\[3, 4\]"),
        ([(X[0], 1), (X[0, :2], 1)], "Pad the shorter rows"),
        ([(PIXELS[0], PIXELS[0, ..., 0])] * 3, r"single examples or batches.*x\[None\]"),
        ([(X[0], 1, "a.png")], "one number for each"),
    ],
)
def test_a_wrong_item_is_shown_the_right_form(items, message):
    with pytest.raises(UserError, match=message):
        opened(iter(items))


def forever(item):
    while True:
        yield item()


@core
def test_an_endless_iterable_is_refused(monkeypatch):
    with pytest.raises(UserError, match="it never ends"):
        opened(itertools.cycle([(X[0], 1)]))
    monkeypatch.setattr(limits, "REPEATS_ITEMS", 40)
    monkeypatch.setattr(limits, "UNSIZED_ITEMS", 200)
    with pytest.raises(UserError, match="first 160 examples are the same 10 over again"):
        opened(forever(lambda: (X[rows := np.random.permutation(10)[:4]], Y[rows])))
    with pytest.raises(UserError, match=r"not ended after 201 items.*give it a __len__"):
        opened(forever(lambda: (np.random.rand(3), 1)))
    assert len(opened([(X[0], 1)] * 300)) == 300


@core
def test_reading_stops_before_the_disk_is_full(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=300))
    with pytest.raises(JaxtrainError, match="over half of the 300 B"):
        opened(Indexed(lambda row: (X[row], 1)))


@core
def test_the_rows_are_not_held_in_memory():
    tracemalloc.start()
    try:
        source = opened(({"a": np.full(2**17, row, float)}, row) for row in range(100))
        assert source.fingerprint and len(source) == 100
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * 2**20


@core
def test_global_generators_are_seeded_for_each_split_and_put_back(caplog):
    def noisy():
        return ((x + np.random.rand() + random.random(), y) for x, y in zip(X, Y, strict=True))

    caplog.set_level(logging.INFO, "jaxtrain")
    first = opened(noisy()).fingerprint
    assert caplog.text.count("random transforms in it are now fixed") == 1
    np.random.seed(1), random.seed(1)
    assert opened(noisy()).fingerprint == first != opened(noisy(), "data.test").fingerprint
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert random.random() == random.Random(1).random()


@core
def test_a_generator_can_be_opened_again_by_the_caller_that_holds_it():
    held = read_once(zip(X, Y, strict=True))
    assert opened(held).fingerprint == opened(held).fingerprint == opened((X, Y)).fingerprint


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def test_a_loader_gives_its_rows_once_and_in_order(torch):
    data = torch.utils.data
    rows = data.TensorDataset(torch.tensor(X, requires_grad=True), torch.tensor(Y))

    class Stream(data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    def stack(examples):
        return tuple(map(torch.stack, zip(*examples, strict=True)))

    for given in (
        rows,
        rows.tensors,
        Stream(),
        data.DataLoader(Stream(), 4, num_workers=1),
        data.DataLoader(rows, 4, shuffle=True, drop_last=True, num_workers=1),
        data.DataLoader(rows, 4, shuffle=True, drop_last=True, collate_fn=stack),
        data.DataLoader(rows, None, shuffle=True),
        data.DataLoader(list(batches(4, X, Y)), None),
        iter(data.DataLoader(rows, 4)),
        list(data.DataLoader(rows, 4)),
    ):
        assert_same(given, (X, Y))
    some = data.DataLoader(rows, 2, sampler=data.SubsetRandomSampler([7, 1, 4]))
    assert_same(some, (X[[7, 1, 4]], Y[[7, 1, 4]]))
    assert_same(data.TensorDataset(rows.tensors[0], rows.tensors[0]), (X, X))
    assert_same(data.TensorDataset(torch.ones(2, 3, dtype=torch.bfloat16)), np.ones((2, 3)))


def test_batches_of_ids_may_be_padded_to_their_own_lengths(torch):
    def pad(examples):
        ids, labels = zip(*examples, strict=True)
        return torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), labels

    rows = [(torch.arange(1, length), "a") for length in (2, 3, 4)]
    source = opened(torch.utils.data.DataLoader(rows, 2, collate_fn=pad))
    assert contents(source) == {"inputs": [[1, 0], [1, 2], [1, 2, 3]], "label": ["a"] * 3}


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_sampler_and_random_transforms_draw_the_same_each_time(torch, caplog, own_generator):
    data, generator = torch.utils.data, torch.Generator() if own_generator else None
    noisy = Indexed(lambda row: (torch.rand(4), Y[row]))
    sampler = data.WeightedRandomSampler(Y == 1, 30, generator=generator)
    loader = data.DataLoader(noisy, 4, sampler=sampler)
    first, state = opened(loader), torch.manual_seed(5).get_state()
    assert column(first, "label", "numbers") == [1] * 30
    assert opened(loader).fingerprint == first.fingerprint
    assert torch.equal(torch.get_rng_state(), state)
    assert "sampler of its own" in caplog.text


@pytest.mark.slow
def test_tf_data(caplog):
    tf = pytest.importorskip("tensorflow")
    sliced = tf.data.Dataset.from_tensor_slices
    rows, masks = sliced((X, Y)), (PIXELS, PIXELS[..., 0])
    for given in (rows, rows.batch(4).prefetch(1), rows.batch(4).as_numpy_iterator()):
        assert_same(given, (X, Y))
    for given in (sliced(masks), sliced(masks).batch(5), sliced(masks).batch(5).unbatch()):
        assert_same(given, masks)
    assert_same(sliced(({"a": X, "b": TEXTS}, Y, W)).batch(4), ({"a": X, "b": TEXTS}, Y, W))
    assert_same(sliced((TEXTS, TEXTS)), (TEXTS, TEXTS))
    assert_same(rows.repeat().take(10), (X, Y))
    with pytest.raises(UserError, match="it never ends"):
        opened(rows.repeat().batch(4))

    shuffled = rows.shuffle(10).batch(4).map(lambda x, y: (x, y))
    first = opened(shuffled)
    assert first.fingerprint == opened(shuffled).fingerprint
    assert sorted(zip(*contents(first).values(), strict=True)) == sorted(
        zip(X.tolist(), Y, strict=True)
    )
    as_given = [x.numpy().tolist() for x, _ in rows.shuffle(10, seed=1)]
    assert contents(opened(rows.shuffle(10, seed=1), "data"))["inputs"] == as_given
    assert "This set shuffles" in caplog.text
