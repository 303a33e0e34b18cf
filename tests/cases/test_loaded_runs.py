"""What `load`, `evaluate` and `predict` give: one version of a run, on the right rows."""

import gc
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxtrain
from jaxtrain import atomic
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import write_csv
from tests.hf.tiny import tiny_folder
from tests.run.runs import blobs, on_devices, reviews, summary, train, weights

TABLE = {
    "data": {"train": "train.csv", "validation": "held.csv"},
    "model.hidden": [],
    "optimizer.learning_rate": 0.2,
}
LORA = {
    "model": {"pretrained": "bert", "lora": {"rank": 2}},
    "data": {"train": "reviews.csv"},
    "training.steps": 1,
}


@pytest.fixture(autouse=True)
def one_device():
    with on_devices(1):
        yield


def table(name, rows, seed):
    x, y = blobs(rows, 2, seed=seed)
    return write_csv(Path(name), a=x[:, 0], b=x[:, 1], label=np.array(["no", "yes"])[y])


def two_versions():
    table("train.csv", 32, 0), table("held.csv", 16, 1)
    train("run", TABLE | {"training.epochs": 1})
    shutil.copytree("run", "short")
    train("run", TABLE | {"training.epochs": 4})
    Path("run").rename("long")
    shutil.copytree("short", "run")


def adapter():
    tiny_folder(Path("bert"), "bert")
    texts, labels = reviews(8)
    write_csv(Path("reviews.csv"), text=texts, label=labels)
    train("run", LORA)


def save_model_of(version):
    with atomic.replacing_folder(Path("run/model")) as new:
        shutil.copytree(f"{version}/model", new, dirs_exist_ok=True)


def save(version):
    save_model_of(version)
    atomic.write_bytes(Path("run/summary.json"), Path(version, "summary.json").read_bytes())


def version_of(run):
    loaded = [np.asarray(array) for array in jax.tree.leaves(nnx.state(run.model, nnx.Param))]
    stored = {name: next(iter(weights(name).values())) for name in ("short", "long")}
    [name] = [n for n in stored if any(np.array_equal(stored[n], array) for array in loaded)]
    return name


# One whole version


def test_a_run_gives_its_own_answers_after_the_folder_has_trained_on(shared_run):
    shared_run(two_versions)
    first = train("run", TABLE | {"training.epochs": 1})
    second = train("run", TABLE | {"training.epochs": 4})
    for run, name in ((first, "short"), (second, "long")):
        expected = summary(name)["validation"]["loss"]
        assert run.evaluate()["loss"] == pytest.approx(expected)
        assert run.summary["validation"]["loss"] == run.history["val_loss"][-1]
        assert f"{expected:.3f}"[:-1] in run._repr_html_()
    assert first.summary["validation"]["loss"] > second.summary["validation"]["loss"] + 0.1


@pytest.mark.parametrize("place", ["run", "run/model"])
def test_a_save_that_lands_while_a_run_is_opened_mixes_nothing(shared_run, monkeypatch, place):
    shared_run(two_versions)
    opened, landings = os.open, ["long"]

    def open_after_a_save(path, *arguments, **options):
        if str(path).endswith(".safetensors") and landings:
            save(landings.pop())
        return opened(path, *arguments, **options)

    monkeypatch.setattr(os, "open", open_after_a_save)
    run = jaxtrain.load(place)
    save("short")
    assert (version_of(run), run.summary["model_step"]) == ("long", summary("long")["model_step"])


def test_a_summary_that_lags_behind_the_model_gives_no_scores(shared_run):
    shared_run(two_versions)
    save_model_of("long")
    run = jaxtrain.load("run")
    assert (version_of(run), run.summary["validation"]) == ("long", None)


def test_commands_work_beside_a_stream_of_saves(shared_run, cli):
    shared_run(two_versions)
    losses = [pytest.approx(summary(name)["validation"]["loss"]) for name in ("short", "long")]

    def keep_saving():
        for version in ("long", "short") * 8:
            save(version)
            time.sleep(0.03)

    with ThreadPoolExecutor() as pool:
        saving = pool.submit(keep_saving)
        while True:
            assert json.loads(cli("evaluate run --json"))["loss"] in losses
            cli("predict run held.csv --with run --out out.csv")
            if saving.done():
                break
    saving.result()


def test_weights_that_are_written_over_in_place_are_refused(shared_run):
    shared_run(two_versions)
    run = jaxtrain.load("run")
    shutil.copytree("long", "run", dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"run/model/model\.safetensors has changed since"):
        run.predict("held.csv")


def test_messages_name_the_runs_own_files_and_nothing_is_left_open(shared_run):
    shared_run(two_versions)
    Path("run/model/preprocessing.json").write_text("{")
    run = jaxtrain.load("run")
    with pytest.raises(UserError, match=f"^{Path.cwd()}/run/model/preprocessing.json is missing"):
        run.predict("held.csv")
    held = run._snapshot.model / "model.safetensors"
    descriptor, file = held.readlink(), held.resolve()
    del run
    gc.collect()
    assert not held.parent.exists()
    assert descriptor.resolve() != file


@pytest.mark.slow
def test_an_export_is_of_the_version_that_was_opened(shared_run):
    shared_run(adapter)
    first, saved = jaxtrain.load("run"), weights("run")
    train("run", LORA | {"training.steps": 3})
    first.export("out", "peft")
    assert not any(path.is_symlink() for path in Path("out").iterdir())
    assert f'"{Path.cwd()}/run/base"' in Path("out/adapter_config.json").read_text()
    np.testing.assert_equal(load_file("out/adapter_model.safetensors"), saved)
    assert any((weights("run")[name] != saved[name]).any() for name in saved)

    shutil.rmtree("run/base")
    shutil.copytree(tiny_folder(Path("other"), "bert"), "run/base")
    with pytest.raises(UserError, match=r"run/base/\S+ has changed since the run was opened"):
        first.predict("reviews.csv")


@pytest.mark.slow
def test_folds_are_those_that_were_scored(monkeypatch):
    table("train.csv", 32, 0)
    changes = TABLE | {"data": {"train": "train.csv", "folds": 2}}
    first = train("run", changes | {"training.epochs": 1})
    with monkeypatch.context() as patch:  # On Drive they are opened only when they are needed.
        patch.setattr("jaxtrain.checkpoints.drive.drive_of", lambda path: path)
        late = jaxtrain.runs.open_run("run")
    train("run", changes | {"training.epochs": 3})
    assert first.evaluate()["loss"] == pytest.approx(first.summary["validation"]["loss"])
    with pytest.raises(UserError, match="folds/1 is not the fold that"):
        late.evaluate()


@pytest.mark.slow
def test_a_model_without_its_run_knows_its_labels(shared_run):
    shared_run(adapter)
    jaxtrain.load("run").export("merged", "hf")
    jaxtrain.load("run").export("alone", "peft")
    for place in ("run/model", "merged", "alone"):
        assert jaxtrain.load(place).summary["labels"] == ["bad", "good"]
