"""Seeded properties of the example order, packing and augmentation."""

from collections import Counter
from operator import itemgetter

import jax
import numpy as np
import pytest

from jaxtrain.data.augment import Augmenter, TokenMasking
from jaxtrain.data.batches import DenseBatches
from jaxtrain.data.dataset import IGNORE, Dataset, Ragged
from jaxtrain.data.order import ExampleOrder, seeded
from jaxtrain.data.packed_batches import PackedBatches
from jaxtrain.data.packing import Packer, PassCosts
from jaxtrain.kernels.images import moved


@pytest.mark.parametrize("seed", range(10))
def test_each_epoch_is_a_new_shuffle_of_every_example(seed):
    examples, batch = np.random.default_rng(seed).integers(1, 90, 2).tolist()
    order = ExampleOrder(examples + 10, batch, seed)
    steps = [order.at(step) for step in range(3 * order.steps_per_epoch)]
    epochs = np.concatenate(steps).reshape(3, -1)
    assert (np.sort(epochs) == np.arange(examples + 10)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert order.seen_before(len(steps) - 1) == sum(map(len, steps[:-1]))
    sizes = np.arange(order.examples) ** 2
    for first in (0, 1, order.steps_per_epoch):
        for stop in (first, len(steps) - 1, len(steps)):
            assert order.total(sizes, first, stop) == sum(sizes[s].sum() for s in steps[first:stop])
    for step in reversed(range(len(steps))):  # No step depends on those asked for before it.
        np.testing.assert_array_equal(order.at(step), steps[step])


@pytest.mark.core
def test_the_order_never_changes_as_saved_runs_depend_on_it():
    assert ExampleOrder(20, 4, 0).at(7).tolist() == [13, 7, 9, 2]


def augmented_on_the_host(images, kinds, step):
    """What saved runs were trained on, in plain NumPy."""
    draws, (height, width) = (
        seeded(0, "augment", step).random_sample((len(images), 3)),
        images.shape[1:3],
    )
    tall, wide = max(height // 8, 1), max(width // 8, 1)
    for image, (flip, down, right) in zip(images, draws, strict=True):
        image = image[:, ::-1] if "flip" in kinds and flip < 0.5 else image
        if "crop" in kinds:
            margins = [(tall, tall), (wide, wide)] + [(0, 0)] * (image.ndim - 2)
            y, x = int(down * (2 * tall + 1)), int(right * (2 * wide + 1))
            image = np.pad(image, margins, mode="reflect")[y : y + height, x : x + width]
        yield image


@pytest.mark.parametrize(
    ("devices", "rows", "shape", "kinds"),
    [
        (1, 5, (8, 8, 3), ["flip", "crop"]),
        (8, 8, (17, 33, 1), ["flip", "crop"]),
        (8, 16, (2, 9), ["crop"]),
        (1, 12, (1, 5, 3), ["flip", "crop"]),
        (1, 12, (9, 9, 3), ["flip"]),
    ],
)
def test_the_devices_augment_as_numpy_does_in_any_microbatches(devices, rows, shape, kinds):
    images = np.random.default_rng(0).integers(0, 255, (30, *shape), np.uint8)
    order, augmenter = ExampleOrder(30, 12, 0), Augmenter(frozenset(kinds), shape[:2])
    pixels = jax.jit(lambda batch: jax.vmap(moved)(batch.first, batch.changes.moves))
    batches = DenseBatches(
        dataset=Dataset.of({"inputs": images}),
        order=order,
        augmenter=augmenter,
        row_multiple=devices,
    )
    stacked = batches.stacked(0, 4)
    for step in range(4):
        expected = list(augmented_on_the_host(images[order.at(step)], kinds, step))
        assert not np.array_equal(expected, images[order.at(step)])
        whole = jax.tree.map(itemgetter(step), stacked)
        for passes in (batches.step(step, rows).passes, [whole]):
            real = [np.asarray(pixels(batch))[batch.weights > 0] for batch in passes]
            np.testing.assert_array_equal(np.concatenate(real), expected)


V5E = PassCosts(
    fixed=1e-3, per_token=3e-6, per_pair=1e-9, per_position=0, looping=6e-4, compiling=50
)


def packed(dataset, order, **options):
    return PackedBatches(dataset=dataset, order=order, **{"max_length": 512} | options)


def of_lengths(lengths):
    return Dataset.of({"inputs": Ragged.of([np.ones(n) for n in lengths])})


def texts_in(batch):
    for ids, segments, positions in zip(
        batch.first.ids, batch.first.segments, batch.first.positions, strict=True
    ):
        for segment in range(1, segments.max() + 1):
            assert positions[segments == segment].tolist() == list(
                range((segments == segment).sum())
            )
            yield tuple(ids[segments == segment])


@pytest.mark.product
@pytest.mark.parametrize("seed", range(24))
def test_packing_keeps_each_steps_own_texts_in_at_most_four_shapes(seed):
    random = np.random.default_rng(seed)
    texts = [
        random.integers(1, 99, 1 + int(n)) for n in random.exponential(random.integers(2, 60), 600)
    ]
    dataset = Dataset.of({"inputs": Ragged.of(texts), "targets": np.array([t[-1] for t in texts])})
    devices, order = (1, 2, 8)[seed % 3], ExampleOrder(600, int(random.integers(1, 24)), seed)
    # Half are an accelerator's, where short runs and long ones choose differently.
    chip = (
        {"costs": V5E, "accelerated": True, "sized_for": 10 ** (seed % 7)}
        if seed >= 12
        else {"sized_for": 1000 * (seed % 2)}
    )
    batches = packed(dataset, order, row_multiple=devices, outputs_at="last", **chip)
    rows, shapes = batches.rows_per_step if seed % 2 else devices * 2, set()
    for step in range(0, 2000, 13):
        passes, weight, room = batches.step(step, rows)
        assert len(passes) <= room or not batches.accelerated
        assert Counter(text for batch in passes for text in texts_in(batch)) == Counter(
            tuple(texts[i]) for i in order.at(step)
        )
        assert weight == len(order.at(step))
        for batch in passes:
            read = np.take_along_axis(batch.first.ids, batch.first.reads, axis=1)
            assert (read == batch.targets)[batch.weights > 0].all()
            shapes.add(batch.first.ids.shape)
    assert len(shapes) <= 4
    assert all(count % devices == 0 for count, _ in shapes)

    scored = list(batches.scoring(batches.scoring_rows()))
    indices = np.concatenate([indices[indices >= 0] for _, indices in scored])
    targets = np.concatenate([batch.targets[indices >= 0] for batch, indices in scored])
    assert sorted(indices) == list(range(600))
    np.testing.assert_array_equal(targets, dataset.column("targets")[indices])


@pytest.mark.parametrize("seed", range(4))
def test_an_example_is_in_the_same_row_and_segment_of_every_stream(seed):
    random = np.random.default_rng(seed)
    source, target = (
        Ragged.of([[i + 1] * random.integers(1, 30) for i in range(50)]) for _ in "st"
    )
    dataset = Dataset.of({"source": source, "target": target, "targets": target})
    order = ExampleOrder(50, 7, seed)
    batches = packed(dataset, order, outputs_at="each")
    for step in range(8):
        passes, weight, _ = batches.step(step, 2)
        assert weight == target.lengths()[order.at(step)].sum()
        found = {"source": {}, "target": {}}
        for number, batch in enumerate(passes):
            np.testing.assert_array_equal(batch.targets, batch.streams["target"].ids)
            for name, tokens in batch.streams.items():
                for row, at in zip(*np.nonzero(tokens.segments), strict=True):
                    where = number, row, tokens.segments[row, at]
                    found[name].setdefault(tokens.ids[row, at] - 1, []).append(where)
        for example in order.at(step):
            counts = [len(found[name][example]) for name in found]
            assert counts == [source.lengths()[example], target.lengths()[example]]
            assert len({*found["source"][example], *found["target"][example]}) == 1


def test_dense_streams_keep_their_names():
    columns = {"image": np.arange(40).reshape(10, 2, 2), "table": -np.arange(10.0)[:, None]}
    order = ExampleOrder(10, 4, 0)
    [batch], _, _ = DenseBatches(dataset=Dataset.of(columns), order=order).step(1, 4)
    np.testing.assert_equal(batch.streams, {name: x[order.at(1)] for name, x in columns.items()})


def test_packing_wastes_little_on_texts_like_reviews():
    lengths = np.minimum(np.random.default_rng(0).lognormal(5.5, 0.6, 4000).astype(int), 512)
    dataset = of_lengths(lengths)
    batches = packed(dataset, ExampleOrder(4000, 16, 0), outputs_at="first")
    computed = sum(
        b.first.ids.size
        for step in range(250)
        for b in batches.step(step, batches.rows_per_step).passes
    )
    assert batches.tokens(0, 250) == lengths.sum()
    assert computed < 1.25 * lengths.sum() < 0.7 * 4000 * 512


def test_microbatches_shorten_to_fit_their_emptier_rows():
    lengths = np.random.default_rng(0).integers(100, 330, 2000)
    lengths[0] = 512
    dataset = of_lengths(lengths)
    batches = packed(dataset, ExampleOrder(2000, 8, 0), outputs_at="first")
    passes = [batch for step in range(250) for batch in batches.step(step, 1).passes]
    assert sum((batch.first.segments > 0).sum() for batch in passes) == lengths.sum()
    assert sum(batch.first.ids.size for batch in passes) < 1.1 * lengths.sum() < 512 * len(passes)


def test_an_accelerator_gets_another_shape_only_when_it_repays_its_compilation():
    lengths = np.minimum(np.random.default_rng(0).lognormal(5.5, 0.6, 4000).astype(int), 512)
    order, seconds = ExampleOrder(4000, 16, 0), {}
    for steps in (750, 1_000_000):
        chip = {"costs": V5E, "accelerated": True, "length_multiple": 128, "sized_for": steps}
        batches = packed(of_lengths(lengths), order, outputs_at="first", **chip)
        rows, taken = batches.rows_per_step, []
        for passes, _, room in (batches.step(step, rows) for step in range(250)):
            taken += [V5E.of(*b.first.ids.shape) for b in passes] + [V5E.looping * (room > 1)]
        seconds[len(batches.uses(rows, range(steps)))] = sum(taken) / 250
    one, several = sorted(seconds)
    assert one == 1
    assert (seconds[one] - seconds[several]) * 1_000_000 > (several - 1) * V5E.compiling
    assert (seconds[one] - seconds[several]) * 750 < V5E.compiling


@pytest.mark.parametrize("seed", range(20))
def test_no_shuffle_needs_more_rows_than_the_loop_has_room_for(seed):
    random = np.random.default_rng(seed)
    lengths = 1 + random.exponential(random.integers(1, 60), 300).astype(int)
    packer, size = Packer(lengths.max(), lengths.mean(), 1, 8), int(random.integers(1, 200))
    most = packer.most_rows(np.sort(lengths)[-size:], packer.full_length)
    extremes = [np.sort(lengths)[:size], np.sort(lengths)[-size:]]
    for step in extremes + [random.permutation(lengths)[:size] for _ in range(20)]:
        assert packer.pack(step, packer.full_length).rows <= most


def test_on_the_cpu_a_late_long_step_is_still_one_pass_of_a_known_shape():
    lengths, order = np.full(4000, 10), ExampleOrder(4000, 8, 0)
    lengths[order.at(400)] = 60
    batches = packed(of_lengths(lengths), order, outputs_at="first", sized_for=500)
    assert len(batches.step(400, batches.rows_per_step).passes) == 1
    assert all(use.alone for use in batches.uses(batches.rows_per_step, range(500)))


@pytest.mark.parametrize("accelerated", [False, True])
def test_any_inputs_are_scored_in_a_few_shapes(accelerated):
    random, shapes = np.random.default_rng(0), {True: set(), False: set()}
    for _ in range(60):
        lengths = random.integers(1, 2 ** random.uniform(1, 10), int(2 ** random.uniform(0, 9)))
        options = {"outputs_at": "first", "max_length": 32768, "accelerated": accelerated}
        batches = packed(of_lengths(lengths), ExampleOrder(len(lengths), 1, 0), **options)
        batch = next(batches.scoring(batches.scoring_rows())).batch
        shapes[lengths.sum() <= 2048].add((batch.first.ids.shape, batch.first.reads.shape))
    assert {inputs[1] for inputs, _ in shapes[True]} == {128, 1024}
    assert len(shapes[True]) == 2
    assert len(shapes[True] | shapes[False]) <= (3 if accelerated else 5)


@pytest.mark.parametrize("seed", range(8))
def test_on_the_cpu_a_runs_own_splits_share_a_shape_with_under_a_row_of_filler_a_pass(seed):
    random = np.random.default_rng(seed)
    splits = [of_lengths(random.integers(1, 60, size)) for size in (random.integers(200, 900), 40)]
    options = {"outputs_at": "first", "peers": splits, "is_foreseen": True}
    large, small = (
        list(each.scoring(each.scoring_rows()))
        for each in (packed(s, ExampleOrder(len(s), 1, 0), **options) for s in splits)
    )
    shapes = {(batch.first.ids.shape, batch.first.reads.shape) for batch, _ in large + small}
    assert len(shapes) == 1
    assert sum((indices < 0).all(axis=1).sum() for _, indices in large) < len(large)
    assert sum((indices >= 0).sum() for _, indices in small) == 40


def test_a_causal_target_is_the_next_token_of_the_same_text():
    inputs, targets = Ragged.of([[5, 6, 7], [8, 9]]), Ragged.of([[IGNORE, IGNORE, 7], [8, 9]])
    batches = packed(
        Dataset.of({"inputs": inputs, "targets": targets}),
        ExampleOrder(2, 2, 0),
        outputs_at="next",
    )
    [batch], weight, _ = batches.step(0, batches.rows_per_step)
    scored = batch.weights > 0
    assert weight == 2
    assert sorted(zip(batch.first.ids[scored], batch.targets[scored], strict=True)) == [
        (6, 7),
        (8, 9),
    ]


def test_masking_follows_berts_recipe_and_spares_special_tokens():
    texts = Ragged.of([[1, *[50] * 998, 2]] * 100)
    changed, targets = TokenMasking(0.15, 3, 10_000, [1, 2, 3])(texts, seeded(0, "mask", 0))
    chosen = targets.values != IGNORE
    assert set(targets.values[chosen]) == {50}
    np.testing.assert_array_equal(changed.values[~chosen], texts.values[~chosen])
    shares = [
        chosen.mean(),
        np.mean(changed.values[chosen] == 3),
        np.mean(changed.values[chosen] == 50),
    ]
    assert shares == pytest.approx([0.15, 0.8, 0.1], abs=0.01)
