"""The config defines the result: devices, sharding, passes and padding do not change it."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.data.order import ExampleOrder
from tests.run.runs import (
    assert_same_weights,
    blobs,
    records,
    reviews,
    summary,
    train,
    weights,
)

SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "training.steps": 20}
GPT = {"model": {"name": "gpt", "vocabulary": 280, "embedding": 32, "layers": 2, "heads": 4}}


class Linear(nnx.Module):
    """Starts from zero, so that a reference needs no weights."""

    def __init__(self, spec, rngs):
        self.kernel = nnx.Param(jax.numpy.zeros((*spec.input_shape, spec.outputs)))

    def __call__(self, x):
        return x @ self.kernel[...]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight"), SGD | {"training.batch_size": 12}).folder


@pytest.mark.product
@pytest.mark.core
@pytest.mark.parametrize(
    ("devices", "hardware"),
    [
        (8, {}),
        (1, {"microbatch_size": 5}),
        (8, {"microbatch_size": 8, "sharding": "fsdp", "remat": True}),
    ],
)
def test_devices_and_accumulation_give_the_same_weights(straight, tmp_path, devices, hardware):
    run = train(tmp_path, SGD | {"training.batch_size": 12, "hardware": hardware}, devices=devices)
    assert run.summary["devices"]["count"] == devices
    assert hardware.items() <= run.summary["plan"].items()
    assert_same_weights(straight, tmp_path, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [52, 800])
def test_any_number_of_microbatches_trains_on_eight_devices(tmp_path, batch_size):
    """CPU devices deadlock if too many programs that wait for each other are queued."""
    changes = SGD | {"training.batch_size": batch_size, "training.steps": 6000 // batch_size}
    train(tmp_path / "split", changes | {"hardware.microbatch_size": 16}, devices=8)
    train(tmp_path / "whole", changes)
    assert_same_weights(tmp_path / "whole", tmp_path / "split", 1e-5)


@pytest.fixture(scope="module")
def straight_transformer(tmp_path_factory):
    return transformer(tmp_path_factory.mktemp("transformer"), 1, {}).folder


def transformer(output, devices, hardware):
    changes = SGD | GPT | {"task": "causal_lm", "training.batch_size": 16, "hardware": hardware}
    return train(output, changes, devices=devices, train={"text": reviews(100)[0]})


@pytest.mark.product
@pytest.mark.parametrize(
    ("devices", "hardware"),
    [
        (8, {"sharding": "data"}),
        (8, {"sharding": "fsdp"}),
        pytest.param(8, {"sharding": "fsdp", "tensor_parallel": 2}, marks=pytest.mark.core),
        (1, {"remat": True, "microbatch_size": 3}),
    ],
)
def test_a_transformer_matches_one_device(straight_transformer, tmp_path, devices, hardware):
    run = transformer(tmp_path, devices, hardware)
    assert hardware.items() <= run.summary["plan"].items()
    assert_same_weights(straight_transformer, tmp_path, 1e-5)


def test_fsdp_holds_at_most_a_sixth_of_the_state_on_each_device(tmp_path):
    held, earlier = [], {id(array): array for array in jax.live_arrays()}

    def weigh(record):
        ours = (array for array in jax.live_arrays() if id(array) not in earlier)
        arrays = [a for a in ours if a.shape in ((64, 256), (256, 128), (128, 10))]
        held.append(
            [sum(a.addressable_data(0).nbytes for a in arrays), sum(a.nbytes for a in arrays)]
        )

    changes = {"model.hidden": [256, 128], "hardware.sharding": "fsdp", "training.steps": 1}
    train(tmp_path, changes, devices=8, callbacks=[weigh])
    assert held[0][1] >= 3 * 4 * 50_000  # The weights and both of Adam's moments were seen.
    assert held[0][0] <= held[0][1] / 6


def test_half_the_memory_gives_another_plan_and_the_same_weights(tmp_path):
    changes = SGD | {"training.batch_size": 1024, "training.steps": 4}
    changes |= {"model.name": "cnn", "model.channels": [8], "model.hidden": []}
    whole = train(tmp_path / "whole", changes).summary["plan"]
    limit = whole["peak_bytes"] // 2
    half = train(tmp_path / "half", changes | {"hardware.memory_limit": f"{limit}B"}).summary[
        "plan"
    ]
    assert half["microbatch_size"] < whole["microbatch_size"]
    assert half["peak_bytes"] <= limit
    assert_same_weights(tmp_path / "whole", tmp_path / "half", 1e-5)
    with pytest.raises(jaxtrain.UserError, match="What would help"):
        train(tmp_path / "none", changes | {"hardware.memory_limit": "1kB"})


@pytest.mark.parametrize("devices", [1, 8])
def test_a_short_last_step_is_a_mean_over_its_own_rows(tmp_path, devices):
    torch = pytest.importorskip("torch")
    x, y = blobs(10)
    changes = SGD | {"training.steps": 6, "training.batch_size": 4, "logging.every": 1}
    train(tmp_path, changes, devices=devices, model=Linear, train=(x, y))

    kernel, losses = torch.zeros(4, 2, requires_grad=True), []
    optimizer = torch.optim.SGD([kernel], lr=0.1)
    for rows in map(ExampleOrder(10, 4, 0).at, range(6)):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            torch.tensor(x[rows]) @ kernel, torch.tensor(y[rows])
        )
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert [weight for (weight,) in records(tmp_path, keys=["weight"])] == [4, 4, 2] * 2
    np.testing.assert_allclose([loss for _, loss, _ in records(tmp_path)], losses, atol=1e-6)
    np.testing.assert_allclose(weights(tmp_path)["kernel"], kernel.detach(), atol=1e-6)


@pytest.mark.parametrize("devices", [1, 8])
def test_every_validation_row_counts_once(tmp_path, devices):
    x, y = np.eye(2, dtype=np.float32)[np.arange(10) % 2], np.arange(10) % 2
    last_two_wrong = np.concatenate([y[:8], 1 - y[8:]])
    changes = SGD | {"training.steps": 2, "training.batch_size": 8}
    run = train(
        tmp_path,
        changes,
        devices=devices,
        model=Linear,
        train=(x, y),
        validation=(x, last_two_wrong),
    )
    assert run.summary["validation"]["examples"] == 10
    assert run.summary["validation"]["accuracy"] == 0.8


def test_three_rows_train_with_a_batch_of_32(tmp_path):
    run = train(tmp_path, {"training.epochs": 5}, devices=8, train=blobs(3))
    assert run.summary["steps"] == 5
    assert run.history["loss"][-1] < run.history["loss"][0]


class Normalising(nnx.Module):
    def __init__(self, spec, rngs):
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.head = nnx.Linear(4, spec.outputs, rngs=rngs)

    def __call__(self, x, mask):
        return self.head(self.norm(x, mask=mask[:, None]))


@pytest.mark.core
@pytest.mark.parametrize("devices", [1, 8])
def test_batch_norm_does_not_count_filler(tmp_path, devices):
    x, y = blobs(11)
    changes = {"training.epochs": 1, "training.batch_size": 8}
    train(tmp_path, changes, devices=devices, model=Normalising, train=(x, y))
    first, short = (x[ExampleOrder(11, 8, 0).at(step)] for step in (0, 1))
    expected = 0.25 * first.mean(axis=0) + 0.5 * short.mean(axis=0)
    np.testing.assert_allclose(weights(tmp_path)["norm/mean"], expected, atol=1e-6)


def test_a_batch_norm_cnn_has_equal_statistics_on_one_and_eight_devices(tmp_path):
    model = {"name": "cnn", "channels": [4], "hidden": [], "batch_norm": True}
    changes = SGD | {
        "model": model,
        "data.limit": 27,
        "training.batch_size": 12,
        "training.steps": 3,
    }
    for devices in (1, 8):
        train(tmp_path / str(devices), changes, devices=devices)
    assert_same_weights(tmp_path / "1", tmp_path / "8", 1e-5)


def test_class_weights_and_smoothing_match_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    x, y = blobs(12, classes=3)
    for name, ours, theirs in [
        ("weights", {"class_weights": {"2": 5.0}}, {"weight": torch.tensor([1.0, 1, 5])}),
        ("smooth", {"label_smoothing": 0.2}, {"label_smoothing": 0.2}),
    ]:
        changes = SGD | {"training.steps": 3, "hardware.microbatch_size": 5}
        train(
            tmp_path / name,
            changes | {f"training.{k}": v for k, v in ours.items()},
            model=Linear,
            train=(x, y),
        )
        kernel = torch.zeros(4, 3, requires_grad=True)
        optimizer = torch.optim.SGD([kernel], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                torch.tensor(x) @ kernel, torch.tensor(y), **theirs
            ).backward()
            optimizer.step()
        np.testing.assert_allclose(weights(tmp_path / name)["kernel"], kernel.detach(), atol=1e-6)


@pytest.fixture(scope="module")
def float32_accuracy(tmp_path_factory):
    return digits_accuracy(tmp_path_factory.mktemp("float32"), "float32")


def digits_accuracy(output, precision):
    changes = {"model.hidden": [64], "data.validation": 0.2, "training.epochs": 8}
    changes |= {"optimizer.learning_rate": 5e-3, "hardware.precision": precision}
    run = train(output, changes | {"training.evaluate_every": 360})
    assert run.summary["plan"]["precision"] == precision
    assert {array.dtype for array in weights(output).values()} == {np.dtype(np.float32)}
    return run.summary["validation"]["accuracy"]


@pytest.mark.product
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_is_within_a_point_of_float32(tmp_path, float32_accuracy, precision):
    assert float32_accuracy > 0.93
    assert digits_accuracy(tmp_path, precision) == pytest.approx(float32_accuracy, abs=0.01)


def test_a_model_that_overflows_in_float16_falls_back(tmp_path, monkeypatch, caplog):
    # No GPU is here, so the devices' abilities are a T4's by decree.
    monkeypatch.setattr(
        "jaxtrain.hardware.precision.native_precisions", lambda _: ["float16", "float32"]
    )
    x, y = blobs(8)
    x = x.reshape(8, 2, 2, 1)  # Rows of numbers would be a table, and start in float32.
    assert (
        train(tmp_path / "calm", {"training.steps": 1}, train=(x, y)).summary["plan"]["precision"]
        == "float16"
    )
    train(tmp_path / "huge", {"training.steps": 1}, train=(x * 1e6, y))
    assert summary(tmp_path / "huge")["plan"]["precision"] == "float32"
    assert "overflows in float16" in caplog.text


def test_cached_features_train_the_head_as_the_whole_model_would(tmp_path):
    changes = SGD | {"data.limit": 100, "data.validation": 0.2, "logging.every": 1}
    for name, freeze in [("cached", "backbone"), ("plain", ["backbone/*"])]:
        run = train(tmp_path / name, changes | {"model.freeze": freeze, "model.dropout": 0.5})
        assert run.summary["parameters"]["trainable"] == 16 * 10 + 10
    assert '"caches_features": true' in (tmp_path / "cached" / "run.json").read_text()
    assert_same_weights(tmp_path / "cached", tmp_path / "plain", 1e-6)
    np.testing.assert_allclose(records(tmp_path / "cached"), records(tmp_path / "plain"), atol=1e-5)


def test_many_steps_to_a_dispatch_stop_log_and_save_at_the_right_steps(tmp_path):
    changes = SGD | {"training.steps": 300, "logging.every": 70, "checkpoint.every": 110}
    changes |= {"checkpoint.keep": 9, "training.batch_size": 8}
    many = train(tmp_path / "many", changes)
    single = train(tmp_path / "single", changes | {"hardware.microbatch_size": 4})
    assert (
        many.summary["plan"]["steps_per_upload"] > single.summary["plan"]["steps_per_upload"] == 1
    )
    assert [step for step, _, _ in records(many.folder)] == [70, 140, 210, 225, 280, 300]
    assert sorted(p.name for p in (many.folder / "checkpoints").iterdir()) == ["110", "220", "300"]
    np.testing.assert_allclose(records(many.folder), records(single.folder), atol=1e-5)
    assert_same_weights(many.folder, single.folder, 1e-5)


def test_records_of_one_dispatch_equal_those_taken_one_by_one(tmp_path):
    changes = {"training.steps": 200, "logging.every": 1, "optimizer.schedule": "linear"}
    together = train(tmp_path / "together", changes).folder
    apart = train(tmp_path / "apart", changes, callbacks=[lambda record: None]).folder
    assert records(together) == records(apart)
