import os

import numpy as np
import pytest
from PIL import Image

from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.encoders.image_processor import processor_settings
from jaxtrain.data.sources.base import Chunk
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import prepared, source
from tests.hf.tiny import pillow_processor

SIZES = [(37, 61, 3), (50, 23, 3), (9, 9, 3), (33, 40)]
VIT = {"image_processor_type": "ViTImageProcessor"}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def write_folder(folder, shapes):
    rng, images = np.random.default_rng(0), []
    for index, shape in enumerate(shapes):
        (place := folder / "ab"[2 * index // len(shapes)]).mkdir(exist_ok=True)
        images.append(Image.fromarray(rng.integers(0, 256, shape, np.uint8)))
        images[-1].save(place / f"{index}.png")
    return images


@pytest.mark.core
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("ViT", {"size": 16}),
        ("ViT", {"size": {"height": 12, "width": 20}, "resample": 3, "do_normalize": False}),
        ("ViT", {"size": 16, "do_center_crop": True, "crop_size": 11, "do_rescale": False}),
        ("ViT", {"do_resize": False, "do_center_crop": True, "crop_size": 12}),
        ("ConvNext", {"size": 21, "crop_pct": 0.875, **IMAGENET}),
        ("ConvNext", {"size": {"shortest_edge": 20}}),
        ("ConvNext", {"size": 384, "image_processor_type": "ConvNextFeatureExtractor"}),
        ("Bit", {"size": {"shortest_edge": 20}, "crop_size": {"height": 15, "width": 17}}),
    ],
)
def test_pixels_match_transformers(tmp_path, family, config):
    images = write_folder(tmp_path, SIZES)
    config = {"image_processor_type": f"{family}ImageProcessor"} | config
    processor = pillow_processor(f"{family}ImageProcessor").from_dict(dict(config))
    if config.get("do_center_crop") and not type(processor).__name__.endswith("Pil"):
        pytest.skip("ViT's processor does not crop in transformers 5.0")
    expected = np.stack(processor([image.convert("RGB") for image in images])["pixel_values"])
    data = prepared(ModelNeeds("images", image_processor=config), str(tmp_path))
    pixels = (data.train.column("inputs") - data.encoder.inputs.mean) / data.encoder.inputs.std
    np.testing.assert_allclose(pixels.transpose(0, 3, 1, 2), expected, atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize(
    "config",
    [
        {"do_pad": True},
        {"do_resize": False},
        {"size": {"shortest_edge": 8, "longest_edge": 9}},
        {"image_processor_type": "CLIPImageProcessor"},
    ],
)
def test_a_setting_that_is_not_implemented_is_named(config):
    with pytest.raises(UserError, match=next(iter(config))):
        processor_settings(VIT | config)


@pytest.mark.parametrize("seed", range(4))
def test_the_report_names_the_first_examples_file_wherever_it_now_is(tmp_path, seed):
    (folder := tmp_path / "photos").mkdir()
    write_folder(folder, [(8, 8, 3)] * 12)
    for name in ("here", "moved"):
        folder = folder.rename(tmp_path / name)
        data = prepared("images", str(folder), seed=seed, validation=0.5, limit=4)
        with Image.open(data.report.example.partition("\nIt is ")[2]) as named:
            assert np.array_equal(named, data.train.column("inputs")[0])


def test_arrays_and_files_of_the_same_pictures_agree(tmp_path):
    arrays = np.stack(write_folder(tmp_path, [(10, 14)] * 4))
    needs = ModelNeeds("images", image_processor=VIT | {"size": 16})
    files, given = prepared(needs, str(tmp_path)), prepared(needs, (arrays, [0, 0, 1, 1]))
    assert np.array_equal(files.train.column("inputs"), given.train.column("inputs"))
    crossed = given.encoder.encode(source(str(tmp_path)), targets=False)[0]
    assert np.array_equal(crossed.column("inputs"), given.train.column("inputs"))


@pytest.mark.parametrize(
    ("shapes", "setting", "expected"),
    [
        ([(10, 14)] * 4, None, (10, 14, 1)),
        (SIZES, None, (28, 28, 3)),
        ([(300, 400, 3)] * 2, None, (128, 128, 3)),
        (SIZES, [8, 6], (8, 6, 3)),
        (SIZES, [8, 6, 1], (8, 6, 1)),
    ],
)
def test_the_size_comes_from_the_config_or_the_data(tmp_path, shapes, setting, expected):
    write_folder(tmp_path, shapes)
    assert (
        prepared("images", str(tmp_path), shape=setting).train.column("inputs").shape[1:]
        == expected
    )


def test_the_number_of_threads_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("A fork is unsafe once JAX has started."))
    write_folder(tmp_path, SIZES * 2)
    data = prepared("images", str(tmp_path))
    for workers in (1, 5):
        monkeypatch.setattr(os, "cpu_count", lambda workers=workers: workers)
        again = data.encoder.encode(source(str(tmp_path)), targets=False)[0]
        assert np.array_equal(again.column("inputs"), data.train.column("inputs"))


def test_limit_decodes_only_its_sample(tmp_path, monkeypatch):
    write_folder(tmp_path, [(6, 6, 3)] * 10)
    decoded, decode = [], Chunk.image
    monkeypatch.setattr(Chunk, "image", lambda *args: decoded.append(args[2]) or decode(*args))
    assert len(prepared("images", str(tmp_path), shape=[4, 4, 3], limit=4).train) == 4
    assert len(decoded) == 4


def test_a_truncated_picture_is_named_before_training(tmp_path):
    write_folder(tmp_path, SIZES)
    damaged = tmp_path / "a" / "1.png"
    damaged.write_bytes(damaged.read_bytes()[:200])
    with pytest.raises(UserError, match=r"1\.png"):
        prepared("images", str(tmp_path), shape=[4, 4, 3])


def test_ids_without_their_pictures_point_to_the_folder(tmp_path):
    write_folder(tmp_path, SIZES * 2)
    with pytest.raises(UserError, match=r"'id' in .* Give the folder of images"):
        prepared("images", str(tmp_path)).encoder.encode(source({"id": ["a"]}), targets=False)
