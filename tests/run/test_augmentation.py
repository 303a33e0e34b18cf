"""What a model and its loss are given under `data.augment`, and what is refused."""

import base64
import io
import json
from dataclasses import replace
from operator import itemgetter
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from jaxtrain.config.schema import Augmentation
from jaxtrain.data.dataset import WEIGHT
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.prepare import prepare
from jaxtrain.errors import UserError
from jaxtrain.tasks import TASKS
from jaxtrain.tasks.task import ModelTraits
from tests.run.runs import assert_same_run, assert_same_weights, settings, train, train_until

ALL = list(get_args(Augmentation))
GEOMETRY = ["flip", "crop", "resized_crop", "rotate"]
ROWS, SIDES = 14, (8, 12)
RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(1, 256, (ROWS, *SIDES, 3), np.uint8)
LABELS = np.arange(ROWS) % 3
MASKS = RANDOM.integers(0, 4, (ROWS, *SIDES))


def task_for(name, kinds, x=PIXELS, y=LABELS, changes=None, loss=None):
    wanted = {"task": name, "data.augment": kinds, "training.batch_size": 10} | (changes or {})
    config = settings("unused", wanted)
    data = prepare(config, TASKS[name], ModelNeeds("anything"), {"train": (x, y)})
    task = TASKS[name].of(config, data.encoder, ModelTraits(), loss)
    task.check_splits(data.splits())
    return task, data.train


def first_step(task, dataset):
    """Its examples, and its one pass."""
    batches = task.batches(dataset, training=True)
    return batches.order.at(0), batches.step(0, 10).passes[0]


def given(task, batch):
    return jax.device_get(jax.jit(lambda b: (task.inputs(b), task.targets(b)))(batch))


def with_weights(dataset, weights):
    return replace(dataset, columns={**dataset.columns, WEIGHT: np.float32(weights)})


@pytest.mark.product
@pytest.mark.parametrize("kinds", [["flip", "crop"], GEOMETRY[:3], [*GEOMETRY, "cutmix"]])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_your_own_loss_gets_targets_that_moved_with_their_image(kinds, dtype):
    """The target is the input, in values that a float would round if they are whole."""
    x = (MASKS + (2**24 + 1) * (dtype == np.int64)).astype(dtype)
    seen = []
    task, dataset = task_for("custom", kinds, x, x, loss=lambda _, b: seen.append(b) or b["mask"])
    examples, batch = first_step(task, dataset)
    task.outputs(None, batch)
    np.testing.assert_array_equal(seen[0]["targets"], seen[0]["inputs"])
    assert (seen[0]["targets"] != x[examples]).mean() > 0.4
    assert np.isin(seen[0]["targets"], x).all() == (
        dtype == np.int64 or "resized_crop" not in kinds
    )


@pytest.mark.parametrize("kinds", [["flip", "crop"], [*GEOMETRY, "mixup", "cutmix"], ["mixup"]])
def test_standardised_targets_move_in_their_own_units(kinds):
    """Every pixel has its own mean and deviation, and the first column never varies."""
    x = (PIXELS * np.linspace(0, 1, SIDES[1])[:, None]).astype(np.uint8)
    task, dataset = task_for("regression", kinds, x, 1e6 + x / 255)
    inputs, targets = given(task, first_step(task, dataset)[1])
    in_units = targets * task.encoder.target_std + task.encoder.target_mean
    np.testing.assert_allclose(in_units.reshape(inputs.shape) - 1e6, inputs, atol=1e-5)


def test_a_larger_target_shows_the_same_part_of_the_scene():
    y = PIXELS.repeat(3, axis=1).repeat(3, axis=2).astype(np.int32)
    task, dataset = task_for("custom", ["flip", "crop", "cutmix"], y=y)
    examples, batch = first_step(task, dataset)
    inputs, targets = given(task, batch)
    np.testing.assert_array_equal(targets, np.round(255 * inputs).repeat(3, 1).repeat(3, 2))
    assert (targets != y[examples]).mean() > 0.5


def test_colour_and_erasing_leave_targets_alone():
    task, dataset = task_for("custom", ["color", "erase"], y=MASKS)
    examples, batch = first_step(task, dataset)
    inputs, targets = given(task, batch)
    np.testing.assert_array_equal(targets, MASKS[examples])
    colored, _ = given(task, first_step(*task_for("custom", ["color"], y=MASKS))[1])
    assert 0 < (inputs != colored).any(axis=(1, 2, 3)).sum() < 10
    for found, expected, box in zip(inputs, np.array(colored), batch.changes.erased, strict=True):
        top, left, bottom, right = np.round(box * SIDES).astype(int).ravel()
        expected[top:bottom, left:right] = 0
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("kinds", [["mixup"], ["cutmix"], ["mixup", "cutmix"]])
@pytest.mark.parametrize("problem", ["classes", "flags", "numbers"])
def test_mixing_gives_the_gradient_of_both_weighted_losses_in_pytorch(problem, kinds):
    """Each example lights a channel of its own, so the model's input tells what was mixed."""
    torch = pytest.importorskip("torch")
    random, losses = np.random.default_rng(1), torch.nn.functional
    x = np.broadcast_to(np.eye(ROWS, dtype=np.float32)[:, None, None], (ROWS, *SIDES, ROWS))
    counts, by_class = random.uniform(0.1, 3, ROWS) * (np.arange(ROWS) % 4 > 0), [1, 5, 0.3]
    flags, numbers = random.integers(0, 2, (ROWS, 3)), random.normal(5, 3, (ROWS, 3))
    flags[0] = 1
    smooth = {"training.label_smoothing": 0.2}
    name, y, changes = {
        "classes": (
            "classification",
            LABELS,
            smooth | {"training.class_weights": {"1": 5, "2": 0.3}},
        ),
        "flags": ("classification", flags, smooth),
        "numbers": ("regression", numbers, {}),
    }[problem]
    task, dataset = task_for(name, kinds, x, y, changes)
    batches = task.batches(with_weights(dataset, counts), training=True)
    [batch], weight, _ = batches.step(0, 10)
    outputs = random.normal(size=(10, 3)).astype(np.float32)
    found = jax.jit(jax.grad(lambda out: task.loss(lambda _: out, batch)[0] / weight))(outputs)

    shares = given(task, batch)[0].mean(axis=(1, 2))
    assert (shares[np.arange(10), batches.order.at(0)] >= 0.5).all()
    assert ((shares > 0.01).sum(axis=1) == 2).sum() >= 3
    leaf = torch.tensor(outputs, dtype=torch.float64, requires_grad=True)
    out, truth = leaf.repeat_interleave(ROWS, 0), torch.tensor(np.concatenate([y] * 10))
    if problem == "classes":
        each = losses.cross_entropy(out, truth, label_smoothing=0.2, reduction="none")
        counts = counts * np.array(by_class)[LABELS]
    elif problem == "flags":
        aims = truth.double() * 0.8 + 0.1
        each = losses.binary_cross_entropy_with_logits(out, aims, reduction="none").mean(1)
    else:
        aims = (truth - truth.mean(0)) / truth.std(0, correction=0)
        each = losses.mse_loss(out, aims, reduction="none").mean(1)
    weights = torch.tensor(shares * counts).ravel()
    ((each * weights).sum() / weights.sum()).backward()
    np.testing.assert_allclose(found, leaf.grad, atol=1e-6)
    assert batch.weights.sum() == pytest.approx(weight)


@pytest.mark.parametrize(("rows", "hosts"), [(1, 1), (4, 1), (8, 2), (16, 4)])
def test_a_row_is_the_same_in_any_pass_stack_or_host(rows, hosts):
    task, dataset = task_for("classification", ALL)
    batches = task.batches(with_weights(dataset, 1 + np.arange(ROWS)), training=True)
    stacked, each = batches.stacked(0, 3), rows // hosts
    parts = [
        replace(batches, local_rows=lambda _, at=at: slice(at, at + each))
        for at in range(0, rows, each)
    ]
    for step in range(3):  # The second is short.
        whole, steps = jax.tree.map(itemgetter(step), stacked), [p.step(step, rows) for p in parts]
        passes = [own for same in zip(*(s.passes for s in steps), strict=True) for own in same]
        joined, count = jax.tree.map(lambda *x: np.concatenate(x), *passes), (10, 4, 10)[step]
        real = [jax.tree.map(itemgetter(slice(count)), batch) for batch in (joined, whole)]
        jax.tree.map(np.testing.assert_array_equal, *real)
        assert [s.weight for s in steps] == pytest.approx([joined.weights.sum()] * hosts)


def with_streams(kinds, **streams):
    return task_for("classification", kinds, x=streams)


def test_of_several_streams_the_images_move_together_and_the_rest_only_blend():
    series = RANDOM.normal(size=(ROWS, 5, 4)).astype(np.float32)
    streams = {"a": series, "photo": PIXELS, "depth": np.float32(PIXELS[..., 0] / 255)}
    task, dataset = with_streams([*GEOMETRY, "mixup", "cutmix"], **streams)
    examples, batch = first_step(task, dataset)
    inputs, _ = given(task, batch)
    np.testing.assert_allclose(inputs["depth"], inputs["photo"][..., 0], atol=1e-5)
    assert np.abs(inputs["depth"] - streams["depth"][examples]).mean() > 0.1
    own = series[examples]
    other = task.encoder.inputs.from_streams(batch.changes.partner.streams)["a"]
    expected = own + batch.changes.share[:, None, None] * (other - own)
    np.testing.assert_allclose(inputs["a"], expected, atol=1e-6)
    inputs, _ = given(task, first_step(*with_streams([*GEOMETRY, "color", "erase"], **streams))[1])
    np.testing.assert_array_equal(inputs["a"], own)
    with pytest.raises(UserError, match="cutmix blends two examples, and 'shop' holds whole"):
        first_step(*with_streams(["cutmix"], photo=PIXELS, shop=np.int32(LABELS[:, None])))


@pytest.mark.parametrize(
    ("name", "kind", "data", "message"),
    [
        ("custom", "mixup", {}, "mixup blends two examples' targets"),
        ("custom", "cutmix", {}, "cutmix blends two examples' targets"),
        ("custom", "mixup", {"y": MASKS}, "mixup blends two examples' targets"),
        ("custom", "flip", {"y": np.ones((ROWS, 17, 2))}, r"images with flip, .* \[17, 2\]"),
        ("custom", "flip", {"y": MASKS[:, None]}, r"\[1, 8, 12\] move. Give masks"),
        ("regression", "rotate", {"y": MASKS[:, ::2, ::2]}, r"images with rotate, .* \[4, 6\]"),
        ("classification", "color", {"x": PIXELS / 255}, "color cannot tell .* uint8"),
        ("classification", "color", {"x": PIXELS[..., :2]}, "have 2 channels"),
        ("classification", "mixup", {"x": MASKS}, "'inputs' holds whole numbers"),
        ("classification", "erase", {"x": PIXELS[:, :2]}, "at least 4 by 4.* 2 by 12"),
        ("classification", "rotate", {"x": PIXELS.transpose(0, 3, 1, 2)}, "channels last"),
        ("classification", "mixup", {"x": np.ones((ROWS, 5))}, "is for images"),
    ],
)
def test_what_cannot_be_right_is_refused(name, kind, data, message):
    with pytest.raises(UserError, match=message):
        task_for(name, [kind], **data)


def test_cutmix_refuses_weighted_masks():
    task, dataset = task_for("custom", ["cutmix"], y=MASKS)
    with pytest.raises(UserError, match="only one weight"):
        task.check_splits({"train": with_weights(dataset, np.ones(ROWS))})


def test_flips_of_a_regression_on_other_grids_go_on_with_a_warning(caplog):
    task, dataset = task_for("regression", ["flip"], y=MASKS[:, :3, :2])
    examples, batch = first_step(task, dataset)
    assert caplog.text.count("not their targets of [3, 2]") == 1
    targets = given(task, batch)[1][:, :6]  # Their scale follows them.
    np.testing.assert_array_equal(targets, dataset.column("targets")[examples])


def test_flips_with_the_channels_first_go_on_with_a_warning(caplog):
    task_for("classification", ["flip"], x=PIXELS.transpose(0, 3, 1, 2))
    assert "these are [3, 8, 12], so it may move the wrong axes" in caplog.text


def pictures(example):
    return [
        [
            np.array(Image.open(io.BytesIO(base64.b64decode(pair[key]))))
            for key in ("before", "after")
        ]
        for pair in example["images"]
    ]


@pytest.mark.core
def test_the_report_gets_what_the_model_got_and_uses_no_device():
    task, dataset = task_for("classification", ALL)
    with jax.transfer_guard("disallow_explicit"):
        shown = task.augmented_examples(dataset)
    assert len(shown) == 8
    examples, batch = first_step(task, dataset)
    for example, row, inputs in zip(shown, examples, given(task, batch)[0], strict=False):
        [(before, after)] = pictures(example)
        np.testing.assert_array_equal(before, PIXELS[row])
        np.testing.assert_allclose(after, 255 * inputs, atol=0.51)
        assert example["caption"].startswith(f"{LABELS[row]}, with ")


class Segmenter(nnx.Module):
    def __init__(self, spec, rngs):
        self.head = nnx.Linear(3, 4, rngs=rngs)

    def __call__(self, images):
        return self.head(images)


def by_pixel(model, batch):
    scores = jax.nn.log_softmax(model(batch["inputs"]))
    return -jnp.take_along_axis(scores, batch["targets"][..., None], -1).mean(axis=(1, 2, 3))


SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "optimizer.schedule": "constant"}
SHORT = SGD | {"training.batch_size": 10, "training.epochs": 3}


@pytest.mark.slow
def test_masks_train_alike_on_eight_devices_and_are_in_the_report(tmp_path):
    changes = SHORT | {"data.augment": [kind for kind in ALL if kind != "mixup"]}
    data = {"train": (PIXELS, MASKS), "model": Segmenter, "loss": by_pixel}
    for devices in (1, 8):
        train(tmp_path / str(devices), changes, devices=devices, **data)
    assert_same_weights(tmp_path / "1", tmp_path / "8", 1e-6)
    shown = json.loads((tmp_path / "8/augmented.json").read_text())
    page = (tmp_path / "8/report.html").read_text()
    assert [pair["name"] for pair in shown[0]["images"]] == ["inputs", "target"]
    assert page.count("data:image/png") == 8 * 4 and shown[0]["images"][1]["after"] in page
    assert set(np.unique(pictures(shown[0])[1][1])) == {0, 85, 170, 255}


@pytest.mark.slow
def test_every_kind_trains_alike_on_any_devices_and_continues_bit_for_bit(tmp_path, monkeypatch):
    changes = SHORT | {"data.augment": ALL, "training.class_weights": {"1": 4}}
    data = {"train": (PIXELS, LABELS)}
    train(tmp_path / "straight", changes, **data)
    train_until(4, tmp_path / "stopped", changes, **data)
    train(tmp_path / "stopped", changes, **data)
    assert_same_run(tmp_path / "straight", tmp_path / "stopped")
    train(tmp_path / "eight", changes | {"hardware.microbatch_size": 8}, devices=8, **data)
    monkeypatch.setenv("JAXTRAIN_REHEARSE", "t4")  # The passes then loop on the device.
    in_passes = {"hardware.microbatch_size": 4, "hardware.precision": "float32"}
    train(tmp_path / "looped", changes | in_passes, devices=2, **data)
    for other in ("eight", "looped"):
        assert_same_weights(tmp_path / "straight", tmp_path / other, 1e-5)
