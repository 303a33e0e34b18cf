"""A run knows its base and the user's code by content, and not by a path or a text."""

import json
import os
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxtrain
from jaxtrain import UserError
from jaxtrain.loading import probe
from jaxtrain.loading.factory import import_factory
from jaxtrain.loading.identity import code_changes
from jaxtrain.run_dir.formats import Fingerprint
from tests.cases import own_code
from tests.cases.own_code import CASES, RECORDED, SHIFT, X, Y, adamw, code_of, net, weighted
from tests.hf.tiny import tiny_folder
from tests.run.runs import on_devices, reviews, train, weights

TEXTS, LABELS = reviews(8)
STEPS = {"training.steps": 2, "training.batch_size": 8}
MORE = STEPS | {"training.steps": 3}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(message, changes, **arguments):
    before = contents("run")
    with pytest.raises(UserError, match=rf"(?s){message}.*restart"):
        train("run", changes, **arguments)
    assert contents("run") == before


# The base


def tune(output="run", start="bert", changes=None):
    model = {"model": {"pretrained": start, "lora": {"rank": 2}}, "optimizer.learning_rate": 0.01}
    return train(output, model | STEPS | (changes or {}), train=(TEXTS, LABELS))


def answers(folder):
    with on_devices(1):
        return jaxtrain.load(folder).predict(TEXTS, probabilities=True)


def two_bases_and_a_run():
    tiny_folder(Path("bert"), "bert")
    file = Path(shutil.copytree("bert", "other"), "model.safetensors")
    save_file({name: 1.01 * array for name, array in load_file(file).items()}, file)
    tune()
    np.save("answers.npy", answers("run"))


@pytest.fixture
def expected(shared_run):
    """The answers of an adapter whose base is `run/base`, and was `bert`."""
    shared_run(two_bases_and_a_run)
    config = json.loads((file := Path("run/model/adapter_config.json")).read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": f"{Path.cwd()}/run/base"}))
    return np.load("answers.npy")


@pytest.mark.slow
@pytest.mark.parametrize("is_recorded", [True, False])
def test_an_adapter_beside_an_unrelated_base_finds_its_own(expected, is_recorded):
    shutil.copytree("run/model", "models/tuned")
    shutil.copytree("other", "models/base")
    if not is_recorded:  # As the release saved it.
        card = json.loads((file := Path("models/tuned/jaxtrain.json")).read_text())
        file.write_text(json.dumps(card | {"base_sample": None}))
    np.testing.assert_array_equal(answers("models/tuned"), expected)


@pytest.mark.slow
def test_an_adapter_without_its_run_takes_only_the_weights_that_it_was_trained_on(expected):
    shutil.copytree("run/model", "models/tuned")
    shutil.copytree("other", "models/base")
    shutil.rmtree("run")
    with pytest.raises(UserError, match=r"trained on other weights than .*models/base"):
        answers("models/tuned")
    shutil.copytree("bert", "models/base", dirs_exist_ok=True)
    np.testing.assert_array_equal(answers("models/tuned"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("replaced", ["weights", "folder", "settings"])
def test_a_replaced_base_is_refused_wherever_it_is_used(expected, replaced):
    if replaced == "weights":  # The seal stays, and lists the old ones.
        shutil.copy("other/model.safetensors", "run/base")
    elif replaced == "folder":
        shutil.rmtree("run/base")
        shutil.copytree("other", "run/base")
    else:
        config = json.loads((file := Path("run/base/config.json")).read_text())
        file.write_text(json.dumps(config | {"hidden_act": "relu"}))
    for use in (
        lambda: answers("run"),
        lambda: jaxtrain.load("run").export("out", "hf"),
        lambda: jaxtrain.load("run").export("out", "peft"),
        lambda: tune("later", "run"),
    ):
        with pytest.raises(UserError, match="trained on other weights"):
            use()
    assert not Path("out").exists()
    if replaced == "folder":
        with pytest.raises(UserError, match="base holds other weights than the run started from"):
            tune(changes=MORE)
        shutil.rmtree("run/base")
    tune()
    np.testing.assert_array_equal(answers("run"), expected)


@pytest.mark.slow
def test_an_export_notices_one_changed_weight_that_a_sample_would_miss(expected, monkeypatch):
    stored = load_file("bert/model.safetensors")
    max(stored.values(), key=np.size).flat[-1] += 1
    save_file(stored, "run/base/model.safetensors")
    card = json.loads(Path("run/model/jaxtrain.json").read_text())
    monkeypatch.setattr("jaxtrain.loading.identity.sample_weights", lambda *_: card["base_sample"])
    with pytest.raises(UserError, match="trained on other weights"):
        jaxtrain.load("run").export("out", "hf")


# The factory

MODEL = """
from flax import nnx

def build(spec, rngs):
    from sizes import WIDTH

    first = nnx.Linear(spec.input_shape[0], {} * WIDTH, rngs=rngs)
    return nnx.Sequential(first, nnx.Linear(first.out_features, spec.outputs, rngs=rngs))
"""


@pytest.fixture
def write(monkeypatch):
    """Writes a module, which keeps its size and its time, so that its old bytecode looks fresh."""
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write(name, text):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        os.utime(name, (1e9, 1e9))

    yield write
    for name in ("model", "sizes", "parts", "parts.sizes"):
        sys.modules.pop(name, None)


@pytest.mark.slow
def test_each_call_trains_the_code_that_its_file_now_holds(write):
    def width(output, folder):
        train(output, STEPS | {"model": {"factory": f"{folder}/model.py:build"}}, train=(X, Y))
        return weights(output)["layers/0/bias"].size

    for folder, factor, size in ("small", 1, 2), ("wide", 2, 3):
        write(f"{folder}/model.py", MODEL.format(factor))
        write(f"{folder}/sizes.py", f"WIDTH = {size}")
    assert (width("a", "small"), width("b", "wide")) == (2, 6)
    write("wide/model.py", MODEL.format(1))
    assert width("c", "wide") == 3
    write("wide/sizes.py", "WIDTH = 2")
    assert width("d", "wide") == 2


@pytest.mark.parametrize("name", ["model:build", "model.py:build"])
def test_a_module_is_read_again_only_once_it_or_one_beside_it_is_edited(write, name):
    write("model.py", "from parts.sizes import WIDTH\nbuild = lambda: WIDTH")
    write("parts/sizes.py", "WIDTH = 1")
    sys.path.insert(0, str(Path.cwd()))
    assert __import__("model").build() == 1
    for width in (2, 3):
        write("parts/sizes.py", f"WIDTH = {width}")
        assert import_factory(name)() == width
    sys.modules["model"].WIDTH = 4
    assert import_factory(name)() == 4


def test_a_factory_is_never_taken_from_another_module_of_its_name(write):
    write("small/model.py", "build = lambda: 1")
    write("small/json.py", "loads = lambda: 1")
    assert import_factory("small/model.py:build")() == 1
    for name in ("wide/model.py:build", "model:build"):
        with pytest.raises(UserError, match="Cannot find the factory"):
            import_factory(name)
    with pytest.raises(UserError, match="has the name of another module"):
        import_factory("small/json.py:loads")


@pytest.mark.slow
def test_an_edit_during_training_reaches_neither_a_later_fold_nor_the_result(write):
    write("model.py", MODEL.format(1))
    write("sizes.py", "WIDTH = 2")
    changes = STEPS | {"model": {"factory": "model:build"}, "data.folds": 2}
    edit = [lambda record: write("model.py", MODEL.format(2))]
    assert len(train("run", changes, train=(X, Y), callbacks=edit).predict(X)) == len(X)
    assert weights("run/folds/2")["layers/0/bias"].size == 2


# The user's model, loss and optimiser


def own_run():
    train("run", STEPS, model=net(), train=(X, Y))


def custom_run():
    train("run", STEPS | {"task": "custom"}, train=(X, Y), **CASES["net"])


@pytest.mark.slow
@pytest.mark.parametrize("through", ["source", "global"])
def test_a_model_that_changes_from_relu_to_sigmoid_is_refused(shared_run, monkeypatch, through):
    shared_run(own_run)
    if through == "global":
        monkeypatch.setattr(own_code, "ACTIVATION", nnx.sigmoid)
    model = net(nnx.sigmoid if through == "source" else None)
    for changes in (STEPS, MORE):
        assert_refused("your model computes something else", changes, model=model, train=(X, Y))
    for folder in ("run", "run/model"):
        with pytest.raises(UserError, match=r"your model computes something else.*restart"):
            jaxtrain.load(folder, model=model)


@pytest.mark.slow
def test_a_model_that_now_fails_is_refused_with_its_error(shared_run):
    shared_run(own_run)
    model = net(lambda x: x.missing)
    assert_refused("your model fails.*missing", MORE, model=model, train=(X, Y))


@pytest.mark.slow
def test_changed_code_can_start_from_the_old_weights(shared_run):
    shared_run(own_run)
    changes = STEPS | {"model": {"pretrained": "run"}, "optimizer.learning_rate": 1e-9}
    train("later", changes, model=net(nnx.sigmoid), train=(X, Y))
    np.testing.assert_allclose(*(weights(run)["head/kernel"] for run in ("run", "later")), 1e-5)


@pytest.mark.slow
def test_a_changed_loss_or_optimiser_is_refused(shared_run):
    shared_run(custom_run)
    changes, given = STEPS | {"task": "custom"}, CASES["net"] | {"train": (X, Y)}
    assert_refused("your loss computes", changes, **given | {"loss": weighted(penalty=0.02)})
    assert_refused("your optimiser computes", changes, **given | {"optimizer": adamw(decay=0.1)})
    assert_refused("your optimiser has arrays", changes, **given | {"optimizer": optax.sgd})
    assert_refused("none is given", changes, **given | {"optimizer": None})
    with pytest.raises(UserError, match=r"your loss computes something else.*restart"):
        jaxtrain.load("run", model=net(), loss=weighted(penalty=0.02))


@pytest.mark.slow
def test_it_goes_on_when_written_otherwise_on_other_devices_in_another_precision(shared_run):
    shared_run(own_run)
    before = jaxtrain.load("run", model=net()).predict(X, probabilities=True)
    model = net(lambda x: jnp.where(x > 0, x, 0))
    after = jaxtrain.load("run", model=model).predict(X, probabilities=True)
    np.testing.assert_allclose(after, before, atol=1e-6)
    changes = MORE | {"hardware.precision": "bfloat16"}
    assert train("run", changes, devices=2, model=model, train=(X, Y)).summary["resumed_from"] == 2
    jaxtrain.load("run", model=net(rate=0.5))  # Dropout has no part in its answers.


@pytest.mark.slow
def test_the_same_code_is_not_tried_again(shared_run, monkeypatch):
    shared_run(own_run)
    tried = []
    monkeypatch.setattr(probe.Probe, "_trials", tried.append)
    train("run", MORE, model=net(), train=(X, Y))
    jaxtrain.load("run", model=net())
    code = json.loads(Path("run/model/jaxtrain.json").read_text())["code"]
    assert not tried and code["model"]["numbers"] and code["training"]["numbers"]


@pytest.mark.slow
def test_a_frozen_table_that_each_start_makes_again_must_stay_as_it_was():
    def with_table(table):
        def build(spec, rngs):
            first = nnx.Linear(4, 4, kernel_init=lambda *_: jnp.asarray(table), rngs=rngs)
            return nnx.Sequential(first, nnx.Linear(4, spec.outputs, rngs=rngs))

        return {"model": build, "train": (X, Y)}

    frozen, table = {"model": {"factory": "a:b", "freeze": ["layers/0"]}}, np.eye(4, dtype="f4")
    train("run", STEPS | frozen, **with_table(table))
    assert_refused("frozen weights", MORE | frozen, **with_table(table[::-1]))
    assert train("run", MORE | frozen, **with_table(table)).summary["resumed_from"] == 2


def test_names_comments_and_files_are_not_in_a_trace(write):
    write("model.py", MODEL.format(1))
    write("sizes.py", "WIDTH = 2")
    write("moved/sizes.py", "WIDTH = 1")
    write("moved/model.py", "# Notes\n" + MODEL.format(2).replace("first", "hidden"))
    first, moved = (code_of(import_factory(f"{f}/model.py:build")) for f in (".", "moved"))
    assert first.fingerprints() == moved.fingerprints() != {}


def recorded(name):
    """As JAX 0.7.2 and Flax 0.11.2 took them. Without its hashes, only the numbers can tell."""
    parts = json.loads(RECORDED.read_text())[name]
    return {part: Fingerprint(**parts[part] | {"trace": "", "setup": "old"}) for part in parts}


@pytest.mark.core
@pytest.mark.product
@pytest.mark.parametrize("name", CASES)
def test_another_jax_is_not_taken_for_a_change(name):
    code = code_of(**CASES[name])
    verdicts = {part: code.probes[part].matches(was) for part, was in recorded(name).items()}
    assert verdicts == dict.fromkeys(code.probes, True)


EDITS = {
    "activation": ("model", {"model": net(nnx.sigmoid)}),
    "clipped activation": ("model", {"model": net(nnx.relu6)}),
    "distant clip": ("model", {"model": net(lambda x: nnx.relu(x.clip(max=5000)))}),
    "constant": ("model", {"model": net(scale=2.01)}),
    "captured array": ("model", {"model": net(shift=SHIFT[::-1])}),
    "dropout": ("training", {"model": net(rate=0.11)}),
    "training branch": ("training", {"model": net(noise=0.0)}),
    "loss weight": ("loss", {"loss": weighted(penalty=0.011)}),
    "class weight": ("loss", {"loss": weighted(classes=(1.0, 2.0, 3.1))}),
    "weight decay": ("optimizer", {"optimizer": adamw(decay=0.02)}),
    "beta": ("optimizer", {"optimizer": adamw(b2=0.99)}),
    "clipped gradient": (
        "optimizer",
        {"optimizer": lambda rate: optax.chain(optax.clip(1000), adamw()(rate))},
    ),
}


@pytest.mark.core
@pytest.mark.product
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed_under_another_jax_too(edit):
    part, changed = EDITS[edit]
    assert code_of(**CASES["net"] | changed).probes[part].matches(recorded("net")[part]) is False


@pytest.fixture(scope="module")
def taken_here():
    return code_of(**CASES["net"]).with_numbers()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changed", "is_change"),
    [
        ({"model": net(epsilon=1.1e-5)}, True),
        ({"loss": weighted(through=jax.lax.stop_gradient)}, True),
        ({"model": net(shift=np.nextafter(SHIFT, 0))}, False),
        ({"model": net(dtype=jnp.bfloat16)}, False),
        ({"model": net(jax.checkpoint(nnx.relu))}, False),
        ({"loss": weighted(metrics=lambda logits: {"sure": logits.max(axis=-1) > 2})}, False),
    ],
    ids=["epsilon", "gradient", "rounded table", "dtype", "remat", "metric"],
)
def test_slight_edits_are_told_from_other_spellings(taken_here, changed, is_change):
    assert bool(code_changes(taken_here, code_of(**CASES["net"] | changed))) == is_change


def test_code_with_no_numbers_is_judged_by_its_trace_where_that_can_be(monkeypatch, caplog):
    monkeypatch.setattr(probe, "_MOST_WEIGHTS", 0)
    before = code_of(net()).with_numbers()
    assert code_changes(before, code_of(net())) == []
    assert code_changes(before, code_of(net(nnx.sigmoid))) == ["your model computes something else"]
    assert "Cannot tell" not in caplog.text
    assert code_changes(recorded("net"), code_of(net(), loss=weighted())) == []
    assert "Cannot tell whether your model" in caplog.text
