"""Other resolutions and stochastic depth, against transformers."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.models.parts import DropPath
from jaxtrain.models.pure_model import Mode, PureModel
from tests.hf import tiny
from tests.hf.pictures import pictures, trained

HEAD = "classification"


def saved_processor(folder):
    name = json.loads((folder / "preprocessor_config.json").read_text())["image_processor_type"]
    return tiny.pillow_processor(name).from_pretrained(folder)


def probabilities(model, folder, **options):
    pixels = saved_processor(folder)(pictures(), return_tensors="pt")["pixel_values"]
    return model(pixel_values=pixels, **options).logits.softmax(-1).detach().numpy(), pixels.shape


@pytest.mark.parametrize(
    ("family", "size"), [("vit", (12, 8)), ("vit", (28, 42)), ("dinov2", (42, 9))]
)
def test_positions_are_interpolated_as_in_transformers(tmp_path, family, size):
    torch = pytest.importorskip("torch")
    base = Pretrained.open(tiny.tiny_folder(tmp_path, family, patch_size=4)).with_resolution(size)
    ours = tiny.filled(
        lambda rngs: base.build(HEAD, 3, None, rngs), lambda shapes: base.weights(HEAD, shapes)
    )
    images = np.random.default_rng(0).normal(size=(2, *size, 3)).astype(np.float32)
    theirs = tiny.auto_class(family, HEAD).from_pretrained(tmp_path)
    options = {"interpolate_pos_encoding": True} if family == "vit" else {}
    expected = theirs(torch.tensor(images.transpose(0, 3, 1, 2)), **options).logits
    np.testing.assert_allclose(tiny.forward(ours, images), expected.detach(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "shape"), [("vit", [24, 40]), ("convnext", [24, 32, 3])])
def test_transformers_predicts_as_a_run_at_another_resolution_does(tmp_path, family, shape):
    base = tiny.tiny_folder(tmp_path / "base", family)
    processor = {"image_processor_type": Pretrained.open(base).family.processor, "size": 16}
    (base / "preprocessor_config.json").write_text(json.dumps(processor))
    _, ours = trained(tmp_path, {"pretrained": str(base), "dropout": 0.2}, shape)
    folder = tmp_path / "run" / "model"
    theirs, read = probabilities(tiny.auto_class(family, HEAD).from_pretrained(folder), folder)
    assert list(read[2:]) == shape[:2]
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [("vit", {}, {"interpolate_pos_encoding": True}), ("dinov2", {"use_swiglu_ffn": True}, {})],
)
def test_an_adapter_keeps_its_resolution_in_peft_and_when_merged(
    tmp_path, family, settings, options
):
    peft = pytest.importorskip("peft")
    from transformers import AutoConfig

    base = tiny.tiny_folder(tmp_path / "base", family, **settings)
    run, ours = trained(tmp_path, {"pretrained": str(base), "lora": {"rank": 2}}, [32, 32])
    folder, auto = tmp_path / "run" / "model", tiny.auto_class(family, HEAD)
    config = AutoConfig.from_pretrained(folder / "model_config.json")
    adapted = peft.PeftModel.from_pretrained(auto.from_pretrained(base, config=config), folder)
    np.testing.assert_allclose(ours, probabilities(adapted, folder, **options)[0], atol=1e-4)

    run.export(tmp_path / "merged", format="hf")
    theirs, read = probabilities(auto.from_pretrained(tmp_path / "merged"), tmp_path / "merged")
    assert read[2:] == (32, 32)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("family", ["dinov2", "convnext"])
def test_each_block_has_the_stochastic_depth_that_it_has_in_transformers(tmp_path, family):
    settings = {"drop_path_rate": 0.4, "depths": [2, 3]}
    theirs = tiny.tiny_model(family, HEAD, **settings)
    base = tiny.configured(tmp_path, family, **settings)
    model = nnx.eval_shape(lambda: base.build(HEAD, 3, None, nnx.Rngs(0)))
    blocks = (module for module in theirs.modules() if hasattr(module, "drop_path"))
    expected = [getattr(block.drop_path, "drop_prob", 0) for block in blocks]
    assert [b.drop_path.rate for b in model.backbone.blocks.layers] == pytest.approx(expected)


@pytest.mark.core
def test_stochastic_depth_drops_whole_examples_and_only_in_training():
    model, ones = PureModel(lambda rngs: DropPath(0.25, rngs)), np.ones((4000, 2, 3), np.float32)
    dropped = np.asarray(model.module({}, Mode(training=True), jax.random.key(0))(ones))
    assert (dropped == dropped[:, :1, :1]).all()
    np.testing.assert_allclose(np.unique(dropped), [0, 4 / 3], rtol=1e-6)
    assert dropped.mean() == pytest.approx(1, abs=0.03)
    assert np.array_equal(model.module({}, Mode())(ones), ones)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("facebook/dinov2-small", (224, 224)),
        ("facebook/dinov2-small", (126, 280)),
        ("google/vit-base-patch16-224", (160, 288)),
    ],
)
def test_real_weights_give_the_features_that_transformers_does(name, size):
    torch = pytest.importorskip("torch")
    base = Pretrained.open(name).with_resolution(size)
    ours = tiny.filled(
        lambda rngs: base.build(HEAD, 3, None, rngs), lambda shapes: base.weights(HEAD, shapes)
    )
    theirs = tiny.auto_class(base.config["model_type"], HEAD).from_pretrained(base.files.folder)
    theirs.classifier = torch.nn.Identity()
    images = np.random.default_rng(0).uniform(-1, 1, (1, *size, 3)).astype(np.float32)
    options = {"interpolate_pos_encoding": True} if base.family.patch_grid(base.settings) else {}
    expected = theirs(torch.tensor(images.transpose(0, 3, 1, 2)), **options).logits
    difference = np.abs(tiny.forward(ours.backbone, images) - expected.detach().numpy()).max()
    print(f"\n{name} at {size}: largest difference {difference:.1e}")
    assert difference < 1e-3
