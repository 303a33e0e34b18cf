"""Seeded properties of the example order, packing and augmentation."""

from collections import Counter

import numpy as np
import pytest

from jaxtrain.data.augment import TokenMasking, augment_images
from jaxtrain.data.batches import DenseBatches
from jaxtrain.data.dataset import IGNORE, Dataset, Ragged
from jaxtrain.data.order import ExampleOrder, seeded
from jaxtrain.data.packed_batches import PackedBatches


@pytest.mark.parametrize("seed", range(10))
def test_each_epoch_is_a_new_shuffle_of_every_example(seed):
    examples, batch = np.random.default_rng(seed).integers(1, 90, 2).tolist()
    order = ExampleOrder(examples + 10, batch, seed)
    steps = [order.at(step) for step in range(3 * order.steps_per_epoch)]
    epochs = np.concatenate(steps).reshape(3, -1)
    assert (np.sort(epochs) == np.arange(examples + 10)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert order.seen_before(len(steps) - 1) == sum(map(len, steps[:-1]))
    for step in reversed(range(len(steps))):  # No step depends on those asked for before it.
        np.testing.assert_array_equal(order.at(step), steps[step])


@pytest.mark.core
def test_the_order_never_changes_as_saved_runs_depend_on_it():
    assert ExampleOrder(20, 4, 0).at(7).tolist() == [13, 7, 9, 2]


def real_rows(step, name):
    return np.concatenate([batch[name][batch["weights"] > 0] for batch in step.passes])


@pytest.mark.parametrize(("devices", "rows"), [(1, 5), (8, 8), (8, 16)])
def test_augmented_examples_do_not_depend_on_devices_or_microbatches(devices, rows):
    images = np.random.default_rng(0).integers(0, 255, (30, 8, 8, 3), np.uint8)
    common = {
        "dataset": Dataset.of({"inputs": images}),
        "order": ExampleOrder(30, 12, 0),
        "augment": ["flip", "crop"],
    }
    plain, split = DenseBatches(**common), DenseBatches(**common, row_multiple=devices)
    stacked = split.stacked(0, 4)
    for step in range(4):
        expected = real_rows(plain.step(step, 12), "inputs")
        assert not np.array_equal(expected, images[common["order"].at(step)])
        np.testing.assert_array_equal(real_rows(split.step(step, rows), "inputs"), expected)
        np.testing.assert_array_equal(stacked["inputs"][step, : len(expected)], expected)


def test_flips_and_crops_move_pixels_as_they_say():
    image = np.arange(64).reshape(1, 8, 8, 1)
    np.testing.assert_array_equal(
        augment_images(image, ["flip"], np.array([[0.1, 0, 0]])), image[:, :, ::-1]
    )
    shifted = augment_images(image, ["crop"], np.array([[0.1, 0.99, 0.5]]))
    np.testing.assert_array_equal(shifted[:, :7], image[:, 1:])


def texts_in(batch):
    for ids, segments, positions in zip(
        batch["inputs"], batch["segments"], batch["positions"], strict=True
    ):
        for segment in range(1, segments.max() + 1):
            assert positions[segments == segment].tolist() == list(
                range((segments == segment).sum())
            )
            yield tuple(ids[segments == segment])


@pytest.mark.parametrize("seed", range(12))
def test_packing_keeps_each_steps_own_texts_in_at_most_four_shapes(seed):
    random = np.random.default_rng(seed)
    texts = [
        random.integers(1, 99, 1 + int(n)) for n in random.exponential(random.integers(2, 60), 600)
    ]
    dataset = Dataset.of({"inputs": Ragged.of(texts), "targets": np.array([t[-1] for t in texts])})
    devices, order = (1, 2, 8)[seed % 3], ExampleOrder(600, int(random.integers(1, 24)), seed)
    batches = PackedBatches(dataset=dataset, order=order, row_multiple=devices, reading="last")
    rows, shapes = batches.rows_per_step if seed % 2 else devices * 2, set()
    for step in range(0, 2000, 13):
        passes, weight = batches.step(step, rows)
        assert Counter(text for batch in passes for text in texts_in(batch)) == Counter(
            tuple(texts[i]) for i in order.at(step)
        )
        assert weight == len(order.at(step))
        for batch in passes:
            read = np.take_along_axis(batch["inputs"], batch["reads"], axis=1)
            assert (read == batch["targets"])[batch["weights"] > 0].all()
            shapes.add(batch["inputs"].shape)
    assert len(shapes) <= 4
    assert all(count % devices == 0 for count, _ in shapes)

    scored = list(batches.scoring(batches.scoring_rows()))
    places = np.concatenate([places[places >= 0] for _, places in scored])
    targets = np.concatenate([batch["targets"][places >= 0] for batch, places in scored])
    assert sorted(places) == list(range(600))
    np.testing.assert_array_equal(targets, dataset.column("targets")[places])


def test_packing_wastes_little_on_texts_like_reviews():
    lengths = np.minimum(np.random.default_rng(0).lognormal(5.5, 0.6, 4000).astype(int), 512)
    dataset = Dataset.of({"inputs": Ragged.of([np.ones(n) for n in lengths])})
    batches = PackedBatches(dataset=dataset, order=ExampleOrder(4000, 16, 0), reading="first")
    computed = sum(
        b["inputs"].size
        for step in range(250)
        for b in batches.step(step, batches.rows_per_step).passes
    )
    assert batches.tokens(0, 250) == lengths.sum()
    assert computed < 1.25 * lengths.sum() < 0.7 * 4000 * 512


def test_microbatches_shorten_to_fit_their_emptier_rows():
    lengths = np.random.default_rng(0).integers(100, 330, 2000)
    lengths[0] = 512
    dataset = Dataset.of({"inputs": Ragged.of([np.ones(n) for n in lengths])})
    batches = PackedBatches(dataset=dataset, order=ExampleOrder(2000, 8, 0), reading="first")
    passes = [batch for step in range(250) for batch in batches.step(step, 1).passes]
    assert sum((batch["segments"] > 0).sum() for batch in passes) == lengths.sum()
    assert sum(batch["inputs"].size for batch in passes) < 1.1 * lengths.sum() < 512 * len(passes)


def test_a_causal_target_is_the_next_token_of_the_same_text():
    inputs, targets = Ragged.of([[5, 6, 7], [8, 9]]), Ragged.of([[IGNORE, IGNORE, 7], [8, 9]])
    batches = PackedBatches(
        dataset=Dataset.of({"inputs": inputs, "targets": targets}),
        order=ExampleOrder(2, 2, 0),
        reading="next",
    )
    [batch], weight = batches.step(0, batches.rows_per_step)
    scored = batch["weights"] > 0
    assert weight == 2
    assert sorted(zip(batch["inputs"][scored], batch["targets"][scored], strict=True)) == [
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
