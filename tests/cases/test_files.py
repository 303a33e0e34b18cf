"""jaxtrain destroys nothing that it did not write, and never puts damage over a whole copy."""

import json
import random
import shutil
from pathlib import Path

import pytest
import yaml

import jaxtrain
from jaxtrain.checkpoints.ownership import changed_files
from tests.checkpoints.faults import damage
from tests.checkpoints.runs import tree
from tests.hf.tiny import tiny_folder
from tests.run.runs import assert_same_weights, records, summary

TRAIN = "train --config a.yaml"


@pytest.fixture(autouse=True)
def config(inputs):
    settings = {
        "output": "run",
        "model": {"name": "mlp", "hidden": [4]},
        "data": {"train": "tables/category_na.csv", "validation": 0.25},
        "training": {"epochs": 2, "batch_size": 24},
        "checkpoint": {"mirror": "mirror", "every": "epoch"},
        "logging": {"tensorboard": False},
    }
    Path("a.yaml").write_text(yaml.safe_dump(settings))


@pytest.fixture
def quick(monkeypatch):
    """Drawing the charts is most of a tiny run's time."""
    monkeypatch.setattr(
        "jaxtrain.run_dir.writer.write_report", lambda _, out: out.write_text("page")
    )


def contents(*folders):
    return [tree(Path(folder)) for folder in folders]


@pytest.mark.parametrize("key", ["output", "checkpoint.mirror"])
@pytest.mark.parametrize("restart", ["", "--restart"])
def test_someone_elses_run_is_left_alone(cli, key, restart):
    for name in (
        "run.json",
        "model/weights.bin",
        "base/weights.bin",
        "checkpoints/1/manifest.json",
    ):
        Path("theirs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("theirs", name).write_text('{"id": "x", "config": {}}')
    before = contents("theirs")
    assert f"{key}: " in cli(f"{TRAIN} --set {key}=theirs {restart}", status=2)
    assert contents("theirs") == before


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["finished", "killed"])
@pytest.mark.parametrize("side", ["run", "mirror"])
def test_any_one_damaged_file_is_mended_and_no_whole_copy_is_lost(cli, quick, side, ending):
    cli(f"{TRAIN} --set output=first --set checkpoint.mirror=null")
    command = f"{TRAIN} --set 'model={{pretrained: first}}'"
    cli(command)
    if ending == "killed":  # After its last write, but before it could say so.
        Path("run/.jaxtrain").write_text("")
    for folder in ("run", "mirror"):
        shutil.copytree(folder, f"whole/{folder}")
    whole, choose = tree(Path("whole/run")), random.Random(0)
    vital = [name for name in whole if name.startswith(("model/", "base/", "run.json"))]
    for name in sorted(name for name, content in tree(Path(side)).items() if content):
        for folder in ("run", "mirror"):
            shutil.rmtree(folder)
            shutil.copytree(f"whole/{folder}", folder)
        how = choose.choice(["missing", "empty", "altered"])
        damage(Path(side, name), how)
        cli(command)
        for folder in ("run", "mirror"):
            found, place = tree(Path(folder)), f"{folder}, after {side}/{name} was {how}"
            assert [n for n in vital if found.get(n) != whole[n]] == [], place
            assert records(folder) == records("whole/run"), place
            assert summary(folder)["validation"] == summary("whole/run")["validation"], place
            lost = [n for n in whole if n.startswith("checkpoints/4/") and found.get(n) != whole[n]]
            assert lost == [], place
            if ending == "finished":
                kept = (n for n in whole if not n.startswith((".", "checkpoints")))
                assert [n for n in kept if found.get(n) != whole[n]] == [], place


@pytest.mark.product
@pytest.mark.parametrize(
    "name",
    ["run.json", "metrics.jsonl", "model/jaxtrain.json", "model/model.safetensors", "summary.json"],
)
@pytest.mark.parametrize("how", ["missing", "empty", "altered"])
def test_with_no_mirror_a_checkpoint_mends_it(cli, quick, name, how):
    command = f"{TRAIN} --set checkpoint.mirror=null"
    cli(command)
    shutil.copytree("run", "whole")
    damage(Path("run", name), "empty" if (name, how) == ("summary.json", "altered") else how)
    cli(command)
    assert_same_weights("run", "whole")
    assert records("run") == records("whole") and summary("run")["status"] == "finished"
    assert jaxtrain.load("run").evaluate() == jaxtrain.load("whole").evaluate()
    assert json.loads(Path("run/run.json").read_text()) == json.loads(
        Path("whole/run.json").read_text()
    )


@pytest.mark.parametrize("change", ["seed=1", "training.epochs=3"])
def test_a_model_that_has_lost_its_checkpoints_and_summary_is_not_replaced(cli, quick, change):
    cli(f"{TRAIN} --set checkpoint.mirror=null")
    shutil.rmtree("run/checkpoints")
    Path("run/summary.json").unlink()
    before = contents("run")
    assert "--restart" in cli(f"{TRAIN} --set checkpoint.mirror=null --set {change}", status=2)
    assert contents("run") == before


def test_a_users_files_in_a_run_outlive_its_growth(cli, quick):
    cli(TRAIN)
    for name in ("run/model/README.md", "mirror/model/NOTES.md", "run/model/jaxtrain.json"):
        Path(name).write_text("mine")
    cli(f"{TRAIN} --set training.epochs=3")
    for name in (
        "run/model/README.md",
        "mirror/model/NOTES.md",
        "run/replaced/1/model/jaxtrain.json",
    ):
        assert Path(name).read_text() == "mine"
    assert not changed_files(Path("run/model"))


def test_out_replaces_only_an_earlier_output(cli):
    cli(TRAIN)
    Path("notes.csv").write_text("a,b\n1,2\n")
    commands = ["predict run new.csv", "export run --format stablehlo", "report run"]
    shutil.copy("tables/category_na.csv", "new.csv")
    before = contents("run", "mirror", "tables")
    places = [
        "tables/category_na.csv",
        "notes.csv",
        "run/metrics.jsonl",
        "mirror/metrics.jsonl",
        "run/model/a.csv",
    ]
    for command in commands:
        for place in places:
            assert "--out" in cli(f"{command} --out {place}", status=2)
    assert contents("run", "mirror", "tables") == before
    for command, place in zip(
        commands, ["run/out.csv", "model.bin", "run/report.html"], strict=True
    ):
        for _ in range(2):
            cli(f"{command} --out {place}")


@pytest.mark.slow
def test_restart_checks_first_and_still_finds_its_inputs(cli, quick):
    cli(TRAIN)
    shutil.copy("tables/category_na.csv", "run/data.csv")
    before = contents("run", "mirror")
    cli(f"{TRAIN} --restart --set data.target=absent", status=2)
    assert contents("run", "mirror") == before and not Path("run.old-1").exists()
    again = f"{TRAIN} --set data.train=run/data.csv --set 'model={{pretrained: run}}'"
    cli(f"{again} --restart")
    assert Path("run/data.csv").exists()
    assert Path("run/base/model.safetensors").read_bytes() == before[0]["model/model.safetensors"]
    assert "Continuing" in cli(f"{again} --set training.epochs=3")


@pytest.mark.slow
def test_restart_from_a_transformers_folder_inside_the_run(cli, quick):
    command = f"{TRAIN} --set data.train=labels/fasttext.txt --set 'model={{pretrained: %s}}'"
    cli(command % tiny_folder(Path("base"), "bert"))
    shutil.move("base", "run/mine")
    for start in ("run/mine", "run/model"):
        assert "Finished" in cli(f"{command % start} --restart")
    assert Path("run.old-2/mine/config.json").exists()


@pytest.mark.parametrize("change", ["seed=1", "data.train=tables/units.csv"])
def test_an_old_runs_mirror_is_refused_before_any_download(cli, quick, monkeypatch, change):
    cli(TRAIN)
    before = contents("mirror")
    with monkeypatch.context() as patch:
        patch.setattr("jaxtrain.checkpoints.remote.RemoteFolder.download", None)
        said = cli(f"{TRAIN} --set output=new --set {change}", status=2)
    assert f"checkpoint.mirror: {Path('mirror').absolute()} holds a run" in said
    assert contents("mirror") == before and not Path("new").exists()
    assert "nothing to do" in cli(f"{TRAIN} --set output=new")


def test_training_data_is_known_from_any_folder_and_by_any_header(cli, quick, monkeypatch):
    Path("data.csv").write_bytes(b"x,prediction\r\n" + b"1,a\r\n2,b\r\n" * 4)
    Path("theirs.csv").write_text("id,prediction\n1,a\n")
    cli(f"{TRAIN} --set data.train=data.csv --set data.target=prediction")
    shutil.copy("data.csv", "labels/new.csv")
    monkeypatch.chdir("labels")
    for name in ("data", "theirs"):
        assert "--out" in cli(f"predict ../run new.csv --out ../{name}.csv", status=2)


def test_edits_in_the_mirror_and_notes_among_checkpoints_are_kept(cli, quick):
    cli(TRAIN)
    edited = ["mirror/config.yaml", "mirror/model/preprocessing.json"]
    added = [
        f"{side}/checkpoints/{step}/notes.txt" for side in ("run", "mirror") for step in (2, 99)
    ]
    for name in (*edited, *added):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"mine: {name}")
    cli(f"{TRAIN} --set training.epochs=6")
    kept = {content for each in contents("run", "mirror") for content in each.values()}
    assert {f"mine: {name}".encode() for name in (*edited, *added)} <= kept
    assert summary("mirror")["steps"] == 12


def test_damage_is_known_after_a_command_without_the_mirror(cli, quick):
    cli(TRAIN)
    whole = Path("run/mistakes.json").read_bytes()
    cli(f"{TRAIN} --set checkpoint.mirror=null")
    damage(Path("run/mistakes.json"), "altered")
    cli(TRAIN)
    assert (
        Path("run/mistakes.json").read_bytes() == Path("mirror/mistakes.json").read_bytes() == whole
    )


@pytest.mark.parametrize("lost", ["run", "run/checkpoints"])
def test_a_finished_runs_checkpoints_may_be_deleted_on_both_sides(cli, quick, lost):
    cli(TRAIN)
    damage(Path("run/model/model.safetensors"), "altered")
    for folder in ("mirror/checkpoints", lost):
        shutil.rmtree(folder)
    assert "nothing to do" in cli(TRAIN)
    assert contents("run/model") == contents("mirror/model")
    assert "--restart" in cli(f"{TRAIN} --set training.epochs=3", status=2)


@pytest.mark.slow
def test_an_adapters_base_is_mended_from_the_pretrained_folder(cli, quick):
    tiny_folder(Path("base"), "bert")
    model = "'model={pretrained: base, lora: true}'"
    command = f"{TRAIN} --set data.train=labels/fasttext.txt --set {model}"
    cli(command)
    expected = contents("run/base")
    shutil.rmtree("run")
    damage(Path("mirror/base/model.safetensors"), "altered")
    cli(command)
    assert contents("run/base") == contents("mirror/base") == expected


def test_other_data_is_named_as_such_and_not_by_its_first_odd_row(cli, quick):
    cli(TRAIN)
    Path("tables/category_na.csv").write_text("pool,label\n" + "Gd,new\nEx,other\n" * 4)
    assert "data.train: has other content" in cli(TRAIN, status=2)
