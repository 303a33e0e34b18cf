"""What `load`, `evaluate` and `predict` give: one version of a run, on the right rows."""

import csv
import errno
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
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file
from sklearn.metrics import log_loss

import jaxtrain
from jaxtrain import atomic
from jaxtrain.checkpoints.remote import RemoteFolder
from jaxtrain.data.predictions import PredictionFile, Predictions, write_scored
from jaxtrain.data.splits import Subset
from jaxtrain.errors import UserError
from jaxtrain.inference import ensemble
from tests.data.encoders.helpers import source, write_csv, write_jsonl
from tests.hf.tiny import tiny_folder
from tests.run.runs import blobs, on_devices, reviews, summary, train, weights
from tests.run.test_answers import by_transformers, chat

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


def test_a_mirror_that_drops_a_checkpoint_while_it_is_listed_still_loads(monkeypatch):
    table("train.csv", 32, 0), table("held.csv", 16, 1)
    run = train("run", TABLE | {"training.epochs": 1, "checkpoint.mirror": "mirror"})
    scan, errors = RemoteFolder.scan, [FileNotFoundError("checkpoints/1")]

    def scan_once_in_vain(remote):
        if errors:
            raise errors.pop()
        return scan(remote)

    monkeypatch.setattr(RemoteFolder, "scan", scan_once_in_vain)
    assert jaxtrain.load("mirror").summary == run.summary
    assert not errors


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


# The run's own rows


def scored_on(**data):
    Path("data").mkdir()
    table("data/train.csv", 32, 0), table("data/test.csv", 16, 1)
    train("runs/a", TABLE | {"data": {"train": "data/train.csv", **data}})


@pytest.mark.parametrize(
    ("data", "split", "file"),
    [
        ({"test": "data/test.csv", "validation": 0.25}, "test", "data/test.csv"),
        ({"validation": "data/te*.csv"}, "validation", "data/test.csv"),
        ({"validation": 0.25}, "validation", "data/train.csv"),
    ],
)
def test_the_runs_own_file_is_told_from_another_of_its_name(cli, monkeypatch, data, split, file):
    scored_on(**data)
    expected, home = summary("runs/a")[split], Path.cwd()
    Path("elsewhere/data").mkdir(parents=True)
    monkeypatch.chdir("elsewhere")
    table("data/train.csv", 32, 2), table("data/test.csv", 16, 3)
    found = json.loads(cli("evaluate ../runs/a --json"))
    assert (found["split"], found["loss"]) == (split, pytest.approx(expected["loss"]))
    assert f"from {home}/data/" in cli("evaluate ../runs/a")

    shutil.copyfile(file, home / file)
    assert f"has changed, so its {split} rows are unknown" in cli("evaluate ../runs/a", 2)
    named = json.loads(cli(f"evaluate ../runs/a {file} --json"))
    assert named["split"] is None
    assert named["loss"] != pytest.approx(expected["loss"])


def test_scores_of_the_training_rows_say_so(shared_run, cli, caplog):
    shared_run(scored_on)
    assert "\ntrain: examples 32  loss" in cli("evaluate runs/a")
    found, run = json.loads(cli("evaluate runs/a --json")), jaxtrain.load("runs/a")
    odds = run.predict("data/train.csv", probabilities=True)
    assert found.pop("split") == "train"
    assert found["loss"] == pytest.approx(log_loss(column("data/train.csv", "label"), odds))
    caplog.clear()
    assert run.evaluate() == found
    assert "scores what it trained on: data/train.csv" in caplog.text


# Files of predictions


def column(path, name):
    with Path(path).open(newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def written(predictions, like=None):
    rows = source(write_csv(Path("new.csv"), id=["+a b", "@c"], x=[1, 2]))
    PredictionFile(Path("out.csv"), rows, like=like and Path(like)).write(
        Path("out.csv"), [predictions]
    )
    return Path("out.csv").read_text().splitlines()


def test_signs_reach_a_submission_as_they_are(cli):
    os.chdir("tables/signs")
    changes = {"data": {"train": "train.csv", "inputs": [*"abc"]}, "training.epochs": 10}
    train("run", TABLE | changes)
    truth = dict(zip(column("train.csv", "id"), column("train.csv", "label"), strict=True))
    cli("predict run test.csv --like sample.csv --out submission.csv")
    ids = column("sample.csv", "id")
    assert column("submission.csv", "id") == ids
    assert column("submission.csv", "label") == [truth[each] for each in ids]
    cli("predict run test.csv --out plain.csv")
    assert column("plain.csv", "prediction") == [truth[each] for each in column("test.csv", "id")]


def test_a_sample_of_plus_one_gets_labels_that_are_spelled_so():
    sample = write_csv(Path("sample.csv"), id=["+a b", "@c"], y=["+1", "+1"])
    predictions = Predictions([1, -1], np.array([[0.2, 0.8], [0.9, 0.1]]), labels=[-1, 1])
    assert written(predictions, sample) == ["id,y", "+a b,+1", "@c,-1"]


@pytest.mark.parametrize("label", ["-ve", "+/-", "=<", "@home", "-1 (low)"])
def test_only_a_submission_goes_without_the_guard(label):
    sample = write_csv(Path("sample.csv"), **{"id": ["@c", "+a b"], "-y": [0, 0]})
    predictions = Predictions([label, "="], labels=[label, "="])
    assert written(predictions, sample) == ["id,-y", "@c,=", f"+a b,{label}"]
    assert written(predictions) == ["prediction", f"'{label}", "="]


@pytest.mark.parametrize("text", ["=SUM(A1)", " @now ()", "-2+log10(5)", "+a|b!c", "=1+1"])
def test_a_submission_holds_nothing_that_a_spreadsheet_would_run(text):
    sample = write_csv(Path("sample.csv"), id=["+a b", "@c"], y=[0, 0])
    with pytest.raises(UserError, match=r"a spreadsheet would run .* as a function"):
        written(Predictions([text, "b"], labels=[text, "b"]), sample)
    assert written(Predictions([text, "- b"]), sample) == ["id,y", f"+a b,'{text}", "@c,- b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict run bad.csv --out new/deep/out.csv", "line 2"),
        (
            "predict run held.csv --system Hi --out new/out.csv",
            "--system is for a model that chats",
        ),
        ("predict run held.csv --with run --system Hi --out new/out.csv", "not classification"),
        ("predict run held.csv --with run --features --out new/out.csv", "cannot be averaged"),
        ("predict run held.csv --out mine.csv", "already exists"),
        ("predict run held.csv --like sample.csv --out mine.csv", "already exists"),
        ("predict run bad.csv --out train.csv", "would overwrite an input"),
        ("evaluate run bad.csv", "line 2"),
        ("report run data --out new/page.html", "no run folder"),
        ("report run --out mine.csv", "already exists"),
        ("init held.csv --target absent --out new/a.yaml", "absent"),
        ("init held.csv --out mine.csv", "already exists"),
        ("export run --format hf --out new/model", "is for Hugging Face models"),
        ("export run --format stablehlo --out mine.csv", "already exists"),
    ],
)
def test_a_refused_command_leaves_every_file_as_it_was(shared_run, cli, line, message):
    shared_run(two_versions)
    write_csv(Path("bad.csv"), a=["much"], b=[1], label=["no"])
    for name, label in (("sample.csv", "no"), ("mine.csv", "yes")):
        Path(name).write_text("id,label\n" + "".join(f"{row},{label}\n" for row in range(16)))
    before = files()
    assert message in cli(line, 2)
    assert files() == before


def test_an_export_that_fails_leaves_no_folder(shared_run, cli, monkeypatch):
    shared_run(two_versions)
    before = files()

    def fill_the_disk(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_the_disk)
        assert "Free some room" in cli("export run --format stablehlo --out new/a.stablehlo", 1)
        assert "Free some room" in cli("init held.csv --out new/a.yaml", 1)
    assert files() == before


@pytest.mark.parametrize(
    "line",
    [
        "predict run held.csv --out out.csv",
        "predict short held.csv --with run --out out.jsonl",
        "evaluate run",
    ],
)
def test_an_output_that_is_not_a_number_is_no_class(shared_run, cli, line):
    shared_run(two_versions)
    save_file({k: v * np.nan for k, v in weights("run").items()}, "run/model/model.safetensors")
    before = files()
    assert "held.csv, line 2: the model's output is not a finite number" in cli(line, 2)
    assert files() == before


def test_a_held_out_row_that_is_not_a_number_has_no_class_and_no_score(shared_run):
    shared_run(two_versions)
    task, rows = jaxtrain.load("run")._predictor.task, Subset(source("held.csv"), np.arange(2))
    odds = np.array([[np.nan, np.nan], [0.2, 0.8]])
    write_scored(Path("out.csv"), rows, ["label"], ensemble.as_predictions(task, odds))
    assert column("out.csv", "prediction") == ["", "yes"]
    assert ensemble.score(task, rows, odds)["accuracy"] is None


# Prompts


@pytest.mark.slow
def test_predict_puts_a_system_turn_before_each_prompt(cli):
    base = tiny_folder(Path("base"), "qwen2", hidden_size=32, initializer_range=0.5)
    asked = ["a b", "cd"]
    write_csv(Path("asked.csv"), prompt=asked)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    chats = [chat(text, system="be brief") for text in asked]
    expected = by_transformers(model, base, chats, 5)
    assert expected != by_transformers(model, base, map(chat, asked), 5)

    cli(
        "predict base asked.csv --system 'be brief' --out a.jsonl --set generation.max_new_tokens=5"
    )
    lines = Path("a.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == expected
    run = jaxtrain.load("base", settings={"generation.max_new_tokens": 5})
    assert run.predict(asked, system="be brief") == expected
    run.predict_to_file("asked.csv", "b.jsonl", system="be brief")
    assert Path("b.jsonl").read_text().splitlines() == lines

    write_jsonl(Path("chats.jsonl"), [{"messages": turns} for turns in (chat("a"), chats[0])])
    said = cli("predict base chats.jsonl --system Hi --out c.csv", 2)
    assert "chats.jsonl, line 2: the chat has a system turn already" in said


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "t5"])
def test_predict_refuses_an_empty_prompt(cli, family):
    tiny_folder(Path("base"), family)
    write_csv(Path("asked.csv"), id=[1, 2, 3], prompt=["a b", " ", "c d"])
    line = "predict base asked.csv --out new/a.csv --set data.inputs=[prompt]"
    assert "asked.csv, line 3: the prompt is empty" in cli(line, 2)
    assert not Path("new").exists()
    if family == "t5":
        assert "--system is for a model that chats, not seq2seq" in cli(f"{line} --system Hi", 2)
