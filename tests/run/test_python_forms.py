"""Each form of data and model from Python trains alike on any mesh, continues, and loads again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import export
from PIL import Image
from sklearn.datasets import load_iris

import jaxtrain
from jaxtrain import UserError
from jaxtrain.training.job import UserObjects, new_job
from tests.run.runs import assert_same_weights, blobs, on_devices, settings, train, weights

X, Y = blobs(40)
PIXELS = np.random.default_rng(0).integers(256, size=(40, 4, 4, 3), dtype=np.uint8)
SERIES = np.float32(np.random.default_rng(0).normal(size=(40, 5, 2)) + Y[:, None, None])
ENTRIES = {"a.b/c+d": PIXELS, "targets": X, "label": Y[::-1].copy(), "audio": X[:, 0] > 0}
SHORT = {"training.batch_size": 16, "optimizer": {"name": "sgd", "learning_rate": 0.05}}
LSTM = {"model": {"name": "lstm", "hidden": [4]}}


class Joined(nnx.Module):
    def __init__(self, spec, rngs):
        width = sum(int(np.prod(shape)) for shape in spec.input_shape.values())
        self.head = nnx.Linear(width, spec.outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.hstack([x[key].reshape(x[key].shape[0], -1) for key in sorted(x)]))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train: bool, mask=None):
        x = nn.Dense(8, use_bias=False)(x)
        x = nn.BatchNorm(not train)(x, mask=None if mask is None else mask[:, None])
        return nn.Dense(2, name="head")(nn.Dropout(0.2, deterministic=not train)(nn.relu(x)))


def loader(parts=(X, Y), shuffle=True):
    torch = pytest.importorskip("torch")

    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + shuffle * torch.rand(4) / 10, y

    return torch.utils.data.DataLoader(Noisy(*map(torch.tensor, parts)), 7, shuffle=shuffle)


def tf_data(shuffle=True):
    rows = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y))
    return (rows.shuffle(40) if shuffle else rows).batch(7)


def pictures():
    return zip(map(Image.fromarray, PIXELS), Y, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "model", "changes", "inputs", "in_order"),
    [
        pytest.param(lambda: (ENTRIES, Y), Joined, {}, ENTRIES, None, id="dict"),
        pytest.param(lambda: (X, Y, 1.0 + Y), None, {}, X, None, id="weights"),
        pytest.param(lambda: (X, Y), lambda spec, rngs: Linen(), {}, X, None, id="linen"),
        pytest.param(lambda: (SERIES, Y), None, LSTM, SERIES, None, id="lstm"),
        pytest.param(pictures, None, {}, PIXELS, pictures, id="generator"),
        pytest.param(loader, None, {}, X, lambda: loader(shuffle=False), id="loader"),
        pytest.param(tf_data, None, {}, X, lambda: tf_data(shuffle=False), id="tf.data"),
    ],
)
def test_a_form_trains_on_any_mesh_continues_and_loads(
    tmp_path, data, model, changes, inputs, in_order
):
    def fit(name, epochs, devices):
        asked = SHORT | changes | {"training.epochs": epochs}
        return train(tmp_path / name, asked, devices=devices, model=model, train=data())

    fit("one", 2, 1)
    fit("eight", 1, 8)
    assert fit("eight", 2, 8).summary["resumed_from"] == 3
    assert_same_weights(tmp_path / "one", tmp_path / "eight", tolerance=1e-5)
    with on_devices(1):
        run = jaxtrain.load(tmp_path / "eight", model=model)
        found = run.predict(in_order() if in_order else inputs, probabilities=True)
        scores = run.evaluate(in_order() if in_order else (inputs, Y))
    scaled = jax.tree.map(lambda x: x / 255 if x.dtype == np.uint8 else x, inputs)
    np.testing.assert_allclose(found, jax.nn.softmax(run.model(scaled)), atol=1e-5)
    assert scores["accuracy"] == np.mean(found.argmax(axis=1) == Y)


def test_data_that_cannot_be_read_the_same_again_says_why(tmp_path):
    def unseeded():
        return zip(np.random.default_rng().normal(size=(40, 4)), Y, strict=True)

    train(tmp_path, SHORT, train=unseeded())
    with pytest.raises(UserError, match=r"(?s)other content.*random numbers that jaxtrain cannot"):
        train(tmp_path, SHORT, train=unseeded())


@pytest.mark.core
def test_each_entry_of_a_dict_is_treated_as_it_would_be_alone(tmp_path):
    texts, specs = ["b a b", "c"] * 20, []
    given = {"": PIXELS, "ids": np.arange(80).reshape(40, 2), " id": Y, "id": X[:, 0], "t": texts}

    class Echo(nnx.Module):
        def __init__(self, spec, rngs):
            specs.append(spec)
            self.bias = nnx.Param(jnp.zeros(()))

        def __call__(self, x):
            assert {key: x[key].dtype.name for key in x} == specs[-1].input_dtype
            return jnp.hstack([x[key].reshape(len(x[key]), -1) for key in given])

    def loss(model, batch):
        return model.bias[...] * batch["inputs"]["id"][:, 0]

    changes = {"task": "custom", "training.steps": 1, "data.max_length": 4}
    run = train(tmp_path, changes, model=Echo, loss=loss, train=(given, Y))
    assert specs[0].input_shape == {"": (4, 4, 3), "ids": (2,), " id": (1,), "id": (1,), "t": (4,)}
    assert [*specs[0].input_dtype.values()] == ["float32", "int32", "int32", "float32", "int32"]
    assert specs[0].vocabulary == 5
    words = [[2, 3, 2, 0], [4, 0, 0, 0]] * 20
    expected = np.column_stack([PIXELS.reshape(40, -1) / 255, given["ids"], Y, X[:, 0], words])
    np.testing.assert_allclose(run.predict(dict(reversed(given.items()))), expected, atol=1e-6)
    for wrong, message in [
        ({key: given[key] for key in given if key != "ids"}, "lacks 'ids'. Give the inputs as"),
        (given | {"more": X}, "also has 'more'"),
        (given | {"ids": given["ids"][:3]}, "differ in length"),
        (given | {"ids": X}, r"'ids' of data: each input has the shape \[4\]"),
        (PIXELS, "lacks"),
    ]:
        with pytest.raises(UserError, match=message):
            run.predict(wrong)
    with pytest.raises(UserError, match=r"x.shape\[0\] in place of len"):
        run.export(tmp_path / "file", "stablehlo")


def test_a_model_of_a_dict_exports_as_one(tmp_path):
    run = train(tmp_path / "run", SHORT, model=Joined, train=({"image": PIXELS, "x": X}, Y))
    run.export(tmp_path / "file", "stablehlo")
    served = export.deserialize(bytearray((tmp_path / "file").read_bytes()))
    given = {"image": PIXELS[:3], "x": X[:3]}
    np.testing.assert_allclose(
        jax.nn.softmax(served.call(given)),
        run.predict(given, probabilities=True),
        atol=1e-6,
    )


@pytest.mark.product
@pytest.mark.parametrize(
    "data", [{"image": X, "label": Y}, ({"x": X}, Y), ({"a": X[:, 0], "b": X[:, 1]}, Y)]
)
def test_a_dict_of_columns_is_still_one_input(tmp_path, data):
    def build(spec, rngs):
        return nnx.Linear(*spec.input_shape, spec.outputs, rngs=rngs)

    train(tmp_path, {"training.steps": 1}, model=build, train=data)
    assert weights(tmp_path)["kernel"].shape == (
        4 if isinstance(data, dict) or "x" in data[0] else 2,
        2,
    )


@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm"])
def test_a_built_in_model_refuses_several_inputs(tmp_path, name):
    given = {"image": [*map(Image.fromarray, PIXELS)], "table": X}
    with pytest.raises(UserError, match=r"several inputs.*your own model=build"):
        train(tmp_path, {"model": {"name": name}}, train=(given, Y))


def test_an_lstm_over_numbers_is_pytorchs(tmp_path, caplog):
    torch = pytest.importorskip("torch")
    x, y = SERIES[..., 0], SERIES[:, -2:, 0].sum(axis=1)
    changes = {"task": "regression", "optimizer.learning_rate": 0.05, "training.epochs": 30}
    model = {"model": LSTM["model"] | {"embedding": 8}}
    run = train(tmp_path / "run", changes | model, train=(x, y))
    assert run.evaluate(x, y)["r2"] > 0.8
    assert caplog.text.count("model.embedding has no effect") == 1

    saved, theirs = weights(tmp_path / "run"), torch.nn.LSTM(1, 4, batch_first=True)
    names = {"weight_ih": "project/kernel", "weight_hh": "recurrent", "bias_ih": "project/bias"}
    state = {f"{k}_l0": saved[f"backbone/blocks/layers/0/{names[k]}"].T for k in names}
    theirs.load_state_dict(jax.tree.map(torch.tensor, state) | {"bias_hh_l0": torch.zeros(16)})
    last = theirs(torch.tensor(x[..., None]))[0][:, -1].detach()
    np.testing.assert_allclose(run.predict(x, features=True), last, atol=1e-5)

    run.export(tmp_path / "file", "stablehlo")
    served = export.deserialize(bytearray((tmp_path / "file").read_bytes()))
    np.testing.assert_allclose(served.call(x[:3, :, None])[:, 0], run.predict(x[:3]), atol=1e-5)


@pytest.mark.parametrize("dtype", [int, float])
def test_whole_numbers_are_still_an_lstms_word_ids(tmp_path, caplog, dtype):
    ids, changes = 6 * np.eye(40, 3, dtype=dtype) + 1, {"training.steps": 1, "data.max_length": 3}
    run = train(tmp_path / "run", LSTM | changes, train=(ids, Y))
    run.export(tmp_path / "file", "stablehlo")
    served = export.deserialize(bytearray((tmp_path / "file").read_bytes()))
    logits = served.call(np.int32(ids), np.ones((40, 3), np.int32))
    np.testing.assert_allclose(
        jax.nn.softmax(logits), run.predict(ids, probabilities=True), atol=1e-6
    )
    assert weights(tmp_path / "run")["backbone/embed/embedding"].shape == (9, 128)
    assert ("read as word ids" in caplog.text) == (dtype is float)


def test_an_lstm_refuses_images(tmp_path):
    with pytest.raises(UserError, match=r"\[time, features\].*\[4, 4, 3\]"):
        train(tmp_path, LSTM, train=(PIXELS, Y))


class Sized(nnx.Module):
    def __init__(self, width, rngs):
        self.head = nnx.Linear(width, 2, rngs=rngs)


class Wide(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x, y):
        return nn.Dense(self.width)(x)


@pytest.mark.core
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Linen(), r"is a module.*`lambda spec, rngs: Linen\(spec.outputs\)`"),
        (Wide, r"but Wide takes \(width, outputs\).*`lambda spec, rngs: Wide\("),
        (nnx.Linear, r"Linear takes \(in_features.*Linear\(spec.input_shape\[-1\], spec.outputs,"),
        (Sized, r"Sized takes \(width, rngs\), and it failed"),
        (lambda: Linen(), r"called with \(spec, rngs\), but <lambda> takes \(\)"),
        (lambda spec, rngs: Linen, "returned the class Linen"),
        (lambda spec, rngs: (Linen(), {}), "returned a tuple.*without its variables"),
        (lambda spec, rngs: Wide(2, 2), "missing a required argument: 'y'.*make x a dict"),
        ("mlp", "model= is a str.*{'name': 'mlp'}"),
    ],
)
def test_a_model_of_the_wrong_form_is_shown_the_right_one(tmp_path, model, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", model=model, train=(X, Y))
    assert not (tmp_path / "run").exists()


def test_a_pytorch_model_is_refused(tmp_path):
    layer = pytest.importorskip("torch").nn.Linear
    for model in (layer, layer(4, 2), lambda spec, rngs: layer(4, 2)):
        with pytest.raises(UserError, match=r"a PyTorch model.*Write it in Flax"):
            train(tmp_path, model=model, train=(X, Y))


def test_rows_of_unknown_ids_get_a_warning(tmp_path, caplog):
    counts = np.float32(np.arange(120).reshape(40, 3) + 1)
    run = train(tmp_path, LSTM | {"training.steps": 1}, train=(counts, Y))
    run.predict(counts)
    assert "unseen in training" not in caplog.text
    run.predict(counts[:2] + 5000)
    assert "unseen in training in 2 of 2 rows" in caplog.text


@pytest.mark.slow
def test_word_ids_of_several_lengths_train_as_x_and_inner_zeros_are_pointed_out(tmp_path, caplog):
    rows = [[0, 1, 2, 3, 0, 0][: 3 + i % 4] for i in range(40)]
    run = train(tmp_path, LSTM | {"training.steps": 1}, train=(rows, Y))
    padded = np.array([[1, 2, 0], [1, 2, 3]])
    expected = run.predict(padded, probabilities=True)
    assert np.allclose(run.predict(rows[:2], probabilities=True), expected)
    assert "a 0 between" not in caplog.text
    run.predict([[1, 0, 2, 0, 3], [1, 0], [0, 2]])
    assert "1 rows of data have a 0 between other ids" in caplog.text
    with pytest.raises(UserError, match="Pad the lists"):
        train(tmp_path / "mlp", train=(rows, Y))


def test_a_loader_that_puts_time_first_is_refused(tmp_path):
    torch = pytest.importorskip("torch")

    def collate(examples):
        x, y = zip(*examples, strict=True)
        return torch.nn.utils.rnn.pad_sequence(x), torch.tensor(y)

    examples = [(torch.ones(5, dtype=int), label) for label in Y]
    with pytest.raises(UserError, match=r"shapes \[5, 8\] and \[8\].*batch_first=True"):
        train(tmp_path, LSTM, train=torch.utils.data.DataLoader(examples, 8, collate_fn=collate))


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        ((PIXELS, Y), None),
        ((PIXELS % 2, Y), "40 of 40 pictures in train (inputs) are almost black"),
        ((X, Y, np.arange(40) % 5), None),
        ((X, Y, np.arange(40)[::-1]), "looks like its index"),
    ],
)
def test_arrays_that_are_likely_misread_get_a_warning(tmp_path, caplog, data, warning):
    new_job(settings(tmp_path), 1, UserObjects(splits={"train": data}))
    said = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    assert [warning in each for each in said] == [True] if warning else not said


@pytest.mark.slow
@pytest.mark.parametrize("model", [{}, LSTM])
def test_arrays_on_another_scale_than_trains_get_a_warning(tmp_path, caplog, model):
    raw = PIXELS.reshape(40, 16, 3).astype(np.float32)
    for name, own, other in ("scaled", raw / 255, raw), ("raw", raw, raw / 255):
        train(tmp_path / name, SHORT | model, train=(own, Y), validation=(other, Y))
        assert "40 of 40 rows of validation (inputs) are far larger or smaller" in caplog.text
        run = jaxtrain.load(tmp_path / name)
        for rows, warns in (other, True), (own, False), (3 * own[:1], False), (0 * own, False):
            caplog.clear()
            run.predict(rows)
            assert ("far larger or smaller" in caplog.text) == warns


def test_no_row_of_train_is_on_another_scale(tmp_path, caplog):
    x = np.linspace(-3, 3, 1000)[:, None]
    x[1] = 500
    run = train(tmp_path, {"training.steps": 1}, train=(x, x[:, 0] > 0))
    for row in (1, 499):
        run.predict(x[row : row + 1])
    assert "far larger or smaller" not in caplog.text


def test_a_whole_scikit_learn_set_is_shown_its_parts(tmp_path):
    with pytest.raises(UserError, match=r"Pass \(it.data, it.target\)"):
        train(tmp_path, train=load_iris())
