"""Our defaults for each family's image processor, against transformers' own."""

import json

import numpy as np
import pytest
from PIL import Image

from jaxtrain.data.encoders.image_processor import processor_settings, resized
from jaxtrain.data.encoders.images import ImageInput
from jaxtrain.hf.families import FAMILIES
from tests.hf import tiny

pytestmark = pytest.mark.core


@pytest.mark.parametrize("name", [n for n, f in FAMILIES.items() if f.modality == "image"])
@pytest.mark.parametrize(
    "stored", [{"do_resize": True}, {"size": 32, "image_processor_type": None}]
)
def test_settings_that_are_left_out_are_those_of_transformers(tmp_path, name, stored):
    base = tiny.configured(tmp_path, name)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stored))
    theirs = tiny.pillow_processor(base.family.processor).from_dict(dict(stored))
    written_out = json.loads(theirs.to_json_string())
    assert {"size", "resample", "rescale_factor", "image_mean", "image_std"} <= written_out.keys()
    assert processor_settings(base.image_processor) == processor_settings(written_out)


@pytest.mark.parametrize(
    ("name", "stored", "size", "resize"),
    [
        ("ViT", {"size": 16}, (24, 40), (24, 40)),
        ("ViT", {"size": 16, "do_center_crop": True, "crop_size": 12}, (24, 30), (32, 40)),
        ("Bit", {"size": 256}, (28, 28), 32),
        ("Bit", {"size": 256}, (28, 56), (32, 64)),
        ("Bit", {"do_resize": False}, (8, 9), None),
        ("ConvNext", {"size": 224, "crop_pct": 0.8}, (32, 32), 40),
        ("ConvNext", {"size": 224, "crop_pct": 0.8, "image_mean": [0.1] * 3}, (32, 48), (40, 60)),
        ("ConvNext", {"size": 384}, (32, 48), (32, 48)),
    ],
)
def test_another_size_keeps_the_share_that_is_cropped(name, stored, size, resize):
    old = {"image_processor_type": f"{name}ImageProcessor", **stored}
    new = resized(old, size)
    settings = processor_settings(new)
    assert settings == processor_settings(old) | {"shape": (*size, 3), "resize": resize}

    theirs = tiny.pillow_processor(new["image_processor_type"]).from_dict(dict(new))
    if stored.get("do_center_crop") and not type(theirs).__name__.endswith("Pil"):
        pytest.skip("ViT's processor does not crop in transformers 5.0")
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 61, 3), np.uint8))
    pixels = (ImageInput(columns=[], **settings)._fit(picture) - settings["mean"]) / settings["std"]
    expected = theirs(picture)["pixel_values"][0].transpose(1, 2, 0)
    np.testing.assert_allclose(pixels, expected, atol=1e-5)
