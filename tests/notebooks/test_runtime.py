"""`jaxtrain.notebook`, in this process, with the stand-ins for Colab and Kaggle."""

import os
import shutil
import stat
import sys
from unittest import mock

import jax
import pytest

import jaxtrain
from jaxtrain import JaxtrainError, UserError
from jaxtrain.checkpoints.drive import flush_advice, unmounted
from jaxtrain.checkpoints.program_folder import ProgramFolder
from jaxtrain.notebook import Runtime
from tests.notebooks.machines import SECRET, STAND_INS, Machine, make_read_only
from tests.run.runs import on_devices, settings, train

pytestmark = [pytest.mark.notebook, pytest.mark.slow]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives a machine and its runtime, as the set-up cell leaves them."""
    monkeypatch.syspath_prepend(STAND_INS)

    def start(service, installed_from=None, **user):
        machine = Machine(tmp_path / "machine", service, **user)
        os.environ.update(machine.variables())
        monkeypatch.chdir(machine.cwd)
        if service == "kaggle":
            return machine, Runtime()
        from google.colab import drive

        drive.mount(str(machine.drive))
        return machine, Runtime(machine.drive, installed_from=installed_from)

    with mock.patch.dict(os.environ), mock.patch.dict(unmounted):
        for name in ("HF_TOKEN", "WANDB_API_KEY", "KAGGLE_KERNEL_RUN_TYPE", "HF_HUB_DISABLE_XET"):
            os.environ.pop(name, None)
        yield start
    for name in [n for n in sys.modules if n.startswith(("google.colab", "kaggle_secrets"))]:
        del sys.modules[name]
    if google := sys.modules.get("google"):
        vars(google).pop("colab", None)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Kaggle's output after one run has reached each of these steps."""
    folder = tmp_path_factory.mktemp("versions")
    config = {
        "output": folder / "working/jaxtrain-runs/first",
        "model": {"name": "mlp", "hidden": [4]},
        "data": {"train": "sklearn:digits", "limit": 40},
        "checkpoint": {"keep": 1},
    }
    for steps in (2, 9, 10):
        with on_devices(1):
            jaxtrain.train(config | {"training": {"steps": steps}})
        shutil.copytree(folder / "working", folder / str(steps))
    return folder


def steps_in(run):
    return jaxtrain.load(run).summary["steps"]


@pytest.mark.parametrize("service", ["colab", "kaggle"])
def test_secrets_come_from_the_service_and_replace_no_variable(start, capsys, service):
    os.environ["WANDB_API_KEY"] = "mine"
    _, runtime = start(service, secrets={"HF_TOKEN": f"{SECRET}\n", "WANDB_API_KEY": "theirs"})
    assert runtime.service == service
    assert (os.environ["HF_TOKEN"], os.environ["WANDB_API_KEY"]) == (SECRET, "mine")
    assert SECRET not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("service", "chosen", "expected"),
    [("kaggle", None, "1"), ("kaggle", "0", "0"), ("colab", None, None)],
)
def test_kaggle_downloads_without_xet_unless_told(start, service, chosen, expected):
    # Kaggle's GPU image has Colab's variables too.
    os.environ |= {"COLAB_RELEASE_TAG": "1"} | ({"HF_HUB_DISABLE_XET": chosen} if chosen else {})
    assert start(service)[1].service == service
    assert os.environ.get("HF_HUB_DISABLE_XET") == expected


def test_a_secret_that_the_notebook_may_not_read_is_named(start, capsys):
    start("colab", withheld=["HF_TOKEN"])
    said = capsys.readouterr().err
    assert "may not read your secret HF_TOKEN" in said and "WANDB" not in said
    assert "HF_TOKEN" not in os.environ


def test_an_installer_is_kept_once_and_replaces_nothing(start, tmp_path):
    for content in ("old", "new", "new"):
        (tmp_path / "main.zip").write_text(content)
        machine, _ = start("colab", tmp_path / "main.zip")
    kept = {path.name: path.read_text() for path in (machine.drive / "MyDrive").iterdir()}
    assert kept == {"jaxtrain.zip": "old", "jaxtrain (1).zip": "new"}


def test_finishing_waits_for_compiled_programs_and_can_be_repeated(start):
    machine, runtime = start("colab")
    programs = ProgramFolder(machine.drive / "MyDrive/jaxtrain-programs", jax.devices()[0])
    programs.keep("key", b"a program")
    runtime.finish()
    assert flush_advice([machine.drive]) is None
    runtime.finish()
    assert machine.asked == ["mount", "flush"]
    uploaded = ProgramFolder(machine.cloud / "jaxtrain-programs", jax.devices()[0])
    assert uploaded.fetch("key") == b"a program"


def test_a_failed_flush_and_a_declined_second_mount_are_errors(start):
    machine, runtime = start("colab", drive_is_full=True)
    with pytest.raises(JaxtrainError, match="may not be safe"):
        runtime.finish()
    machine.user |= {"drive_is_full": False, "declines_drive": True}
    os.environ.update(machine.variables())
    runtime.finish()
    with pytest.raises(UserError, match="Run this cell again, and allow access"):
        runtime.output("first")


@pytest.mark.parametrize("folds", [None, 2])
def test_a_call_that_needs_drive_after_the_last_cell_mounts_it_again(start, folds):
    machine, runtime = start("colab")
    mine, output = machine.drive / "MyDrive", runtime.output("first")
    for place in (mine, machine.cwd):
        (place / "t.csv").write_text("x,label\n" + "0,a\n1,b\n" * 6)
    changes = {"data.train": str(mine / "t.csv"), "data.folds": folds, "training.steps": 1}
    run = train(output, changes)
    loaded = jaxtrain.load(output)
    (mine / "c.yaml").write_text(settings(output, changes).model_dump_json(exclude_unset=True))
    calls = [
        lambda: run.evaluate(),
        lambda: jaxtrain.train(mine / "c.yaml"),
        lambda: jaxtrain.suggest("t.csv", settings={"data.validation": mine / "t.csv"}),
        lambda: run.predict_to_file("t.csv", mine / "guesses.csv"),
        lambda: run.predict(mine / "t.csv"),
        lambda: loaded.predict("t.csv"),
        lambda: loaded.evaluate(),
        lambda: jaxtrain.load(output),
        lambda: jaxtrain.suggest(mine / "t.csv"),
        lambda: train(output, changes),
    ]
    for call in calls:
        runtime.finish()
        call()
    assert machine.asked == ["mount", *["flush", "mount"] * len(calls)]
    assert len((machine.cloud / "guesses.csv").read_text().splitlines()) == 13


def test_nothing_is_written_where_an_unmounted_drive_belongs(start):
    machine, runtime = start("colab")
    run = train("local", {"data.limit": 20, "training.steps": 1})
    runtime.finish()
    run.evaluate()
    assert machine.asked == ["mount", "flush"]
    unmounted.clear()  # As in a command, which cannot ask Colab.
    with pytest.raises(UserError, match="Drive, which is not mounted"):
        run.predict_to_file("sklearn:digits", machine.drive / "MyDrive/guesses.csv")
    assert not (machine.drive / "MyDrive").exists()


@pytest.mark.parametrize("name", ["", "..", "a/b"])
def test_a_name_is_one_folder(start, name):
    with pytest.raises(UserError, match="cannot name a run"):
        start("kaggle")[1].output(name)


@pytest.mark.parametrize("place", ["v", "notebooks/me/v", "datasets/me/v"])
def test_the_furthest_earlier_run_is_copied_and_can_be_written(start, versions, place):
    machine, runtime = start("kaggle")
    for steps, name in ((2, "a"), (10, place), (9, "z")):
        shutil.copytree(versions / str(steps), machine.inputs / name)
    (machine.inputs / "pictures/second").mkdir(parents=True)
    (machine.inputs / "pictures/second/run.json").write_text("{}")
    make_read_only(machine.inputs)
    assert not runtime.output("second").exists()
    run = runtime.output("first")
    assert run == machine.cwd / "jaxtrain-runs/first" and steps_in(run) == 10
    assert all(path.stat().st_mode & stat.S_IWUSR for path in [run, *run.rglob("*")])


def test_a_zipped_output_is_read_and_a_damaged_run_passed_over(start, versions):
    machine, runtime = start("kaggle")
    shutil.make_archive(machine.inputs / "notebooks/me/v/_output_", "zip", versions / "9")
    damaged = shutil.copytree(versions / "10", machine.inputs / "damaged")
    for path in [*damaged.rglob("manifest.ocdbt"), *damaged.rglob("*.safetensors")]:
        path.write_bytes(b"")
    assert steps_in(runtime.output("first")) == 9


def test_a_run_in_the_working_folder_is_never_replaced(start, versions, capsys):
    machine, runtime = start("kaggle")
    shutil.copytree(versions / "2", machine.cwd, dirs_exist_ok=True)
    shutil.copytree(versions / "10", machine.inputs / "later")
    assert steps_in(runtime.output("first")) == 2
    assert "later/jaxtrain-runs/first is further on" in capsys.readouterr().err
