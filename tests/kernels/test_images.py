"""Changes to one image, against Pillow and scipy."""

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage

from jaxtrain.data.augment import Augmenter
from jaxtrain.data.order import ExampleOrder
from jaxtrain.kernels.images import moved, recolored, resampled

SHAPES = [(12, 12, 3), (9, 22, 1), (17, 6), (4, 4, 5)]


def drawn(kinds, sides, count=6, **options):
    augmenter = Augmenter(frozenset(kinds), sides[:2], **options)
    return augmenter.draw(ExampleOrder(count, count, 3), 0)


def noise(shape, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 256, shape).astype(dtype)


def planes(image):
    return np.moveaxis(np.reshape(image, (*image.shape[:2], -1)), 2, 0)


def on_device_and_host(function):
    return jax.jit(function), function


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("dtype", "method"), [(np.float32, "BILINEAR"), (np.int32, "NEAREST")], ids=["image", "mask"]
)
def test_a_resized_crop_is_pillows(shape, dtype, method):
    image, size = noise(shape, dtype), shape[1::-1]
    for function in on_device_and_host(resampled):
        for window in drawn(["resized_crop"], shape)["window"]:
            centre, extent = (window * shape[:2])[:, ::-1]
            box = (*(centre - extent / 2), *(centre + extent / 2))
            resample = Image.Resampling[method]
            expected = [Image.fromarray(p).resize(size, resample, box) for p in planes(image)]
            found = function(image, window)
            assert found.dtype == dtype
            np.testing.assert_allclose(planes(found), np.array(expected), atol=2e-3)


@pytest.mark.parametrize("shape", [pytest.param(SHAPES[0], marks=pytest.mark.core), *SHAPES[1:]])
@pytest.mark.parametrize(("dtype", "order"), [(np.float32, 1), (np.int32, 0)])
def test_a_rotation_is_scipys(shape, dtype, order):
    image, changes = noise(shape, dtype), drawn(["rotate"], shape)
    for function in on_device_and_host(resampled):
        for window, turn in zip(changes["window"], changes["turn"], strict=True):
            degrees = np.degrees(np.arcsin(turn[0, 1] * shape[0] / shape[1]))
            assert 0 < abs(degrees) <= 15
            expected = ndimage.rotate(image, degrees, reshape=False, order=order, mode="reflect")
            np.testing.assert_allclose(function(image, window, turn), expected, atol=2e-3)


@pytest.mark.parametrize("shape", [(32, 32), (24, 48)])
def test_all_of_the_geometry_at_once_is_each_part_in_turn(shape):
    """Interpolating a ramp is exact, so away from the edges three resamplings equal one."""
    ramp = np.moveaxis(np.indices(shape, np.float32), 0, -1)
    together = drawn(["flip", "crop", "resized_crop", "rotate"], shape, 12)
    moves = drawn(["flip", "crop"], shape, 12)["moves"]
    crops, turns = drawn(["resized_crop"], shape, 12), drawn(["rotate"], shape, 12)
    middle = tuple(slice(side // 3, -side // 3) for side in shape)
    for row in range(12):
        in_turn = resampled(moved(ramp, moves[row]), crops["window"][row])
        in_turn = resampled(in_turn, turns["window"][row], turns["turn"][row])
        at_once = resampled(ramp, together["window"][row], together["turn"][row])
        np.testing.assert_allclose(at_once[middle], in_turn[middle], atol=1e-3)


@pytest.mark.parametrize("shape", [(7, 9, 3), (7, 9), (7, 9, 4)])
def test_colours_change_as_in_pillow(shape):
    image, steps = noise(shape, np.uint8), ("Brightness", "Contrast", "Color")
    for function in on_device_and_host(recolored):
        for factors in drawn(["color"], shape)["colors"]:
            expected = Image.fromarray(image)
            for step, factor in zip(steps, factors.tolist(), strict=True):
                expected = getattr(ImageEnhance, step)(expected).enhance(factor)
            # Pillow rounds down to a byte after each of the three.
            np.testing.assert_allclose(function(image, factors), np.array(expected), atol=4)
            assert np.abs(function(image, factors) - image).max() > 8


@pytest.mark.parametrize("sides", [(4, 4), (32, 32), (40, 100)])
def test_the_draws_keep_to_their_ranges(sides):
    changes = drawn(["resized_crop", "erase", "mixup", "cutmix"], sides, 4000)
    centre, size = np.moveaxis(changes["window"], 1, 0)
    assert (np.abs(centre - 0.5) + size / 2).max() <= 0.5 + 1e-6
    assert 0.35 <= size.prod(axis=1).min() < 0.36 and size.prod(axis=1).max() > 0.99
    assert np.abs(np.log(size[:, 0] / size[:, 1])).max() == pytest.approx(np.log(4 / 3), abs=0.01)
    for boxes in changes["erased"], changes["pasted"]:
        assert (boxes.min(), boxes.max()) == (0, 1)
        np.testing.assert_allclose(boxes * sides, np.round(boxes * sides), atol=1e-4)
    erased, cut = (np.ptp(changes[name], axis=1).prod(axis=1) for name in ("erased", "pasted"))
    assert (erased > 0).mean() == pytest.approx(0.5, abs=0.03)
    assert (changes["blend"] > 0).mean() == pytest.approx(0.5, abs=0.03)
    assert not (cut * changes["blend"]).any() and 0.49 < changes["share"].max() <= 0.5
    assert (changes["partner"] != ExampleOrder(4000, 4000, 3).at(0)).all()
