"""timm's ResNets against a record of timm, and against timm itself where it is installed."""

import json

import numpy as np
import PIL
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jaxtrain.data.encoders.image_processor import processor_settings
from jaxtrain.data.encoders.images import ImageInput
from jaxtrain.errors import UserError
from jaxtrain.hf.families.timm import ARCHITECTURES
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.saving import save_model
from jaxtrain.inference.push import public_files
from jaxtrain.models.pure_model import PureModel
from jaxtrain.run_dir.folder import RunDir
from tests.hf import tiny
from tests.hf.pictures import pictures, trained
from tests.hf.timm_record import CASES, RECORD, in_timm, noise, sample, write_config, write_model

HEAD = "classification"
RECORDED = json.loads(RECORD.read_text())
# The record is from Pillow 13. Earlier ones round some resized pixels to the next of 255 levels.
ROUNDING = 1 / 255 / 0.224 if int(PIL.__version__.partition(".")[0]) < 13 else 0


def tiny_folder(folder, name):
    return write_model(folder, name, RECORDED[name]["shapes"])


def our_pixels(base):
    encoder = ImageInput(columns=[], **processor_settings(base.image_processor))
    pixels = np.stack([encoder._fit(picture) for picture in pictures()])
    return np.float32((pixels - encoder.mean) / encoder.std)


@pytest.mark.core
@pytest.mark.parametrize("name", CASES)
def test_logits_pixels_and_round_trip_match_the_record(tmp_path, name):
    folder, recorded = tiny_folder(tmp_path / "base", name), RECORDED[name]
    base, ours = Pretrained.open(folder), tiny.load(folder, HEAD)
    np.testing.assert_allclose(tiny.forward(ours, noise()), recorded["logits"], atol=1e-5)
    np.testing.assert_allclose(sample(our_pixels(base)), recorded["pixels"], atol=1e-3 + ROUNDING)
    rates = [block.drop_path.rate for block in ours.backbone.blocks.layers]
    assert rates == pytest.approx(recorded["drop_paths"])

    save_model(base, tmp_path / "saved", tiny.weights_of(ours), HEAD, tiny.LABELS)
    before, after = (load_file(tmp_path / each / "model.safetensors") for each in ("base", "saved"))
    np.testing.assert_equal(after, before)
    assert Pretrained.open(tmp_path / "saved").labels == tiny.LABELS


def test_a_run_saves_its_labels_and_resolution(tmp_path):
    folder = tiny_folder(tmp_path / "base", "resnet14t")
    stale = {"test_input_size": [3, 64, 64], "label_names": ["x", "y", "z"]}
    write_config(folder, "resnet14t", pretrained_cfg=stale)
    _, ours = trained(tmp_path, {"pretrained": str(folder)}, [24, 32])
    config = json.loads((tmp_path / "run/model/config.json").read_text())
    assert config["label_names"] == ["a", "b", "c"]
    assert config["pretrained_cfg"] == {"num_classes": 3, "input_size": [3, 24, 32]}
    public = public_files(RunDir(tmp_path / "run"), tmp_path / "run/model", "me/it")
    assert b"library_name: timm" in public["README.md"]

    pytest.importorskip("timm")
    theirs, pixels = in_timm(tmp_path / "run/model")
    np.testing.assert_allclose(ours, theirs(pixels).softmax(-1).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "efficientnet_b0"}, "timm's efficientnet_b0.* resnet50d"),
        ({"architecture": "convnext_tiny"}, "Use facebook/convnext-tiny-224"),
        ({"global_pool": "max"}, "global_pool to 'max'"),
        ({"model_args": {"output_stride": 8}}, "model_args.output_stride to 8"),
        ({"model_args": {"stem_type": "other"}}, "stem_type to 'other'"),
        ({"model_args": {"layers": [1, 1]}}, "missing or wrong"),
        ({"model_args": [1]}, "missing or wrong"),
        ({"pretrained_cfg": None}, "missing or wrong"),
        ({"pretrained_cfg": {"input_size": [224, 224]}}, "missing or wrong"),
        ({"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode: border"),
        ({"pretrained_cfg": {"crop_pct": 1.15}}, "crop_pct: 1.15"),
        ({"pretrained_cfg": {"interpolation": "random"}}, "interpolation: random"),
        ({"num_classes": "ten"}, "missing or wrong"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        Pretrained.open(write_config(tmp_path, "resnet18", **changes))


def test_model_dropout_overrides_both_rates(tmp_path):
    base = Pretrained.open(write_config(tmp_path, "resnet14t"))
    for dropout, expected in [(None, (0.1, 0.3)), (0.0, (0, 0)), (0.5, (0.5, 0.5))]:
        model = nnx.eval_shape(lambda rate=dropout: base.build(HEAD, 3, rate, nnx.Rngs(0)))
        last = model.backbone.blocks.layers[-1]
        assert (model.head.dropout.rate, last.drop_path.rate) == pytest.approx(expected)


@pytest.mark.parametrize("name", CASES)
def test_gradients_and_pixels_match_timm(tmp_path, name):
    pytest.importorskip("timm")
    folder = tiny_folder(tmp_path / "base", name)
    (theirs, pixels), base = in_timm(folder), Pretrained.open(folder)
    np.testing.assert_allclose(our_pixels(base), pixels.permute(0, 2, 3, 1), atol=1e-5)
    theirs(pixels).square().mean().backward()

    def loss(model):
        return (model(our_pixels(base)) ** 2).mean(), None

    save_model(base, tmp_path / "saved", tiny.gradients(tiny.load(folder, HEAD), loss)[1], HEAD)
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    for tensor, parameter in theirs.named_parameters():
        np.testing.assert_allclose(saved[tensor], parameter.grad, atol=1e-4, err_msg=tensor)


def test_every_architecture_has_the_tensors_that_it_has_in_timm(tmp_path):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    for name in ARCHITECTURES:
        base = Pretrained.open(write_config(tmp_path, name, model_args={}))
        model = PureModel(lambda rngs, base=base: base.build(HEAD, 1000, None, rngs))
        shapes, rows = model.params | model.buffers, base.family.rows(base.settings, HEAD)
        assert shapes.keys() == {row.ours[0] for row in rows}
        ours = {r.theirs: r.codec.save(np.broadcast_to(0, shapes[r.ours[0]].shape)) for r in rows}
        with torch.device("meta"):
            theirs = timm.create_model(name).state_dict()
        expected = {n: tuple(t.shape) for n, t in theirs.items() if "num_batches" not in n}
        assert {n: array.shape for n, array in ours.items()} == expected, name


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_real_weights_match_timm_from_the_pictures_on(name):
    pytest.importorskip("timm")
    base = Pretrained.open(name)
    ours = tiny.forward(tiny.load(name, HEAD, outputs=len(base.labels)), our_pixels(base))
    theirs, pixels = in_timm(base.files.folder)
    difference = np.abs(ours - theirs(pixels).detach().numpy()).max()
    print(f"\n{name}: largest difference {difference:.1e}")
    assert difference < 1e-3
