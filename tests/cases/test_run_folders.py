"""A refused command writes nothing, and no run is written over another."""

import json
import os
import shutil
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

import jaxtrain
from jaxtrain import JaxtrainError, UserError
from jaxtrain.checkpoints.contents import Contents
from jaxtrain.checkpoints.locate import place_in_cache
from jaxtrain.checkpoints.mirror import Mirror
from jaxtrain.checkpoints.ownership import read_json, read_run_id
from jaxtrain.checkpoints.remote import RemoteFolder
from jaxtrain.checkpoints.storage import RunStorage
from jaxtrain.config.cache import cache_folder
from jaxtrain.config.load import load_config
from jaxtrain.hardware.precision import Float16OverflowError
from jaxtrain.inference.push import public_files
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.writer import RunWriter
from jaxtrain.training.trainer import Trainer
from tests.checkpoints import runs as stand_in
from tests.checkpoints.faults import Remote
from tests.checkpoints.runs import eventually, tree
from tests.hf.tiny import tiny_folder
from tests.run.runs import assert_same_run, on_devices, summary

TRAIN = "train --config a.yaml"
DRIVE = Path("drive/MyDrive")
ON_DRIVE = f"{TRAIN} --set output={DRIVE}/run --set checkpoint.mirror=null"
SETTINGS = {
    "output": "run",
    "model": {"name": "mlp", "hidden": [4]},
    "data": {"train": str(Path(__file__).parent / "inputs/tables/category_na.csv")},
    "optimizer": {"schedule": "linear"},
    "training": {"epochs": 3, "batch_size": 32},
    "checkpoint": {"mirror": "mirror", "every": "epoch"},
    "logging": {"tensorboard": False, "every": 1},
}
"""Two steps an epoch."""


@pytest.fixture(autouse=True)
def config(inputs, monkeypatch):
    Path("a.yaml").write_text(yaml.safe_dump(SETTINGS))
    DRIVE.mkdir(parents=True)
    monkeypatch.setenv("JAXTRAIN_DRIVE", str(DRIVE.parent.absolute()))
    monkeypatch.setattr("jaxtrain.checkpoints.mirror._FINAL_PAUSES_SECONDS", (0,))
    # Drawing the charts is most of a tiny run's time.
    monkeypatch.setattr(
        "jaxtrain.run_dir.writer.write_report", lambda _, out: out.write_text("page")
    )


@pytest.fixture
def trained(shared_run):
    """`run` and `mirror`, after three epochs."""
    shared_run(train)


@pytest.fixture(scope="module", autouse=True)
def unshared_cache(tmp_path_factory):
    """Another worker's downloads would look like ones that a command left behind."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def train(changes=None, **arguments):
    with on_devices(1):
        return jaxtrain.train(load_config(SETTINGS, changes), **arguments)


def at_step(step, action):
    def callback(record):
        if record["step"] == step:
            action()

    return [callback]


def staged():
    return place_in_cache("staged", str((DRIVE / "run").absolute()))


def everything():
    """Each folder and byte that the test has, with any local copy of its run on Drive."""
    copies = staged().parent.glob(f"{staged().name}*")
    paths = (path for top in (Path(), *copies) for path in (top, *top.rglob("*")))
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.fixture
def refused(cli):
    def command(line):
        before, pending = everything(), {*cache_folder("fetched").glob("pending-*")}
        said = cli(line, status=2)
        assert everything() == before
        assert {*cache_folder("fetched").glob("pending-*")} <= pending
        return said

    return command


def test_a_backup_that_is_put_back_on_drive_is_the_run(cli, refused, trained):
    shutil.copytree("mirror", DRIVE / "run")
    cli(f"{ON_DRIVE} --set training.epochs=8")
    longer = tree(DRIVE / "run/model")
    shutil.rmtree(DRIVE / "run")
    shutil.copytree("mirror", DRIVE / "run")

    assert "seed: 0 -> 1" in refused(f"{ON_DRIVE} --set seed=1")
    assert "finished at step 6, so there is nothing to do" in cli(ON_DRIVE)
    assert tree(DRIVE / "run") == tree(Path("mirror"))
    assert tree(Path(f"{staged()}.old-1/model")) == longer


@contextmanager
def uploads_fail_from(name):
    """Leaves both copies as a kill does that comes when a file of this name is to be uploaded."""
    write, has_failed = RemoteFolder.write, []

    def failing(self, file, *rest):
        has_failed.extend([True] * file.startswith(name))
        if has_failed:
            raise OSError("no room")
        write(self, file, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RemoteFolder, "write", failing)
        yield


def put_back(backup, place):
    shutil.rmtree(place)
    shutil.copytree(backup, place)


def test_a_backup_that_is_put_back_after_a_kill_is_the_run_too(cli, refused, trained):
    shutil.copytree("mirror", DRIVE / "run")
    with uploads_fail_from("checkpoints/"):
        cli(f"{ON_DRIVE} --set training.epochs=4", status=1)
    longer = tree(staged() / "model")
    put_back("mirror", DRIVE / "run")

    assert "seed: 0 -> 1" in refused(f"{ON_DRIVE} --set seed=1")
    assert "finished at step 6, so there is nothing to do" in cli(ON_DRIVE)
    assert tree(DRIVE / "run") == tree(Path("mirror"))
    assert tree(Path(f"{staged()}.old-1/model")) == longer


@pytest.fixture
def upload(monkeypatch):
    """Saves a step and uploads it at once, so that no copy is ever under way."""
    monkeypatch.setattr(Mirror, "sync", lambda mirror: None)

    def upload(storage, step):
        stand_in.train(storage, [step])
        storage._mirrors[0]._pass()

    return upload


def killed_at_step_3(upload, output, mirror, place):
    """It has uploaded step 2, and was backed up at step 1."""
    with (
        uploads_fail_from("checkpoints/3"),
        pytest.raises(JaxtrainError, match="not protected"),
        stand_in.open_run(output, mirror) as storage,
    ):
        upload(storage, 1)
        shutil.copytree(place, "backup")
        upload(storage, 2)
        stand_in.train(storage, [3])


@pytest.mark.parametrize("fate", ["left", "put back", "deleted"])
def test_an_unfinished_upload_is_told_from_a_backup_of_the_same_command(upload, fate):
    killed_at_step_3(upload, DRIVE / "run", None, DRIVE / "run")
    if fate == "put back":
        put_back("backup", DRIVE / "run")
    elif fate == "deleted":  # Nothing is there to lose, and the error said to run it again.
        shutil.rmtree(DRIVE / "run")
    stand_in.open_run(DRIVE / "run").close()
    assert stand_in.model_step(DRIVE / "run") == (1 if fate == "put back" else 3)
    assert Path(f"{staged()}.old-1").exists() == (fate == "put back")
    assert not (DRIVE / "run.old-1").exists()


@pytest.mark.parametrize("kind", ["folder", "url"])
def test_a_backup_in_the_mirrors_place_is_moved_aside(upload, kind):
    remote = Remote("far")
    place = remote.folder / "run"
    mirror = remote.url() if kind == "url" else place
    killed_at_step_3(upload, "run", mirror, place)
    stand_in.open_run("run", mirror).close()
    assert not place.with_name("run.old-1").exists()  # It was merely behind.

    put_back("backup", place)
    stand_in.open_run("run", mirror).close()
    assert tree(place.with_name("run.old-1")) == tree(Path("backup"))
    assert stand_in.model_step(place) == stand_in.restored_step(place) == 3


def test_a_backup_on_drive_outlives_a_mirror_that_is_further_on():
    for step in (1, 2):
        with stand_in.open_run(DRIVE / "run", "mirror") as storage:
            stand_in.train(storage, [step])
        shutil.copytree(DRIVE / "run", f"backup{step}")
    put_back("backup1", DRIVE / "run")
    stand_in.open_run(DRIVE / "run", "mirror").close()
    assert tree(DRIVE / "run.old-1") == tree(Path("backup1"))


def test_a_backup_that_is_put_back_during_training_is_moved_aside(upload):
    with stand_in.open_run("run", "mirror") as storage:
        for step in (1, 2):
            upload(storage, step)
            shutil.copytree("mirror", f"backup{step}")
        put_back("backup1", "mirror")
    assert tree(Path("mirror.old-1")) == tree(Path("backup1"))
    assert stand_in.model_step(Path("mirror")) == 2


@pytest.mark.parametrize("moment", ["after", "during"])
def test_a_mirror_that_training_overwrites_gives_one_whole_version(trained, monkeypatch, moment):
    """The next upload comes after the run is opened, or in the middle of that."""
    fetch = Contents.fetch

    def train_on(*arguments):
        monkeypatch.setattr(Contents, "fetch", fetch)
        train({"training.epochs": 5})
        fetch(*arguments)

    with stand_in.open_run("run", "mirror"):
        Path("run/summary.json").write_text(json.dumps(summary("run") | {"status": "running"}))
    versions = {"after": jaxtrain.load("run").evaluate()}
    if moment == "during":
        monkeypatch.setattr(Contents, "fetch", train_on)
    loaded = jaxtrain.load("mirror")
    versions["during"] = train({"training.epochs": 5}).evaluate()
    assert loaded.evaluate() == versions[moment] and versions["after"] != versions["during"]


def test_a_profile_is_not_written_to_a_folder_that_has_been_replaced():
    def replace():
        shutil.copytree(Path("run").rename("moved"), "run")

    changes = {"logging.profile": [1, 5], "checkpoint.mirror": None, "checkpoint.every": 100}
    with pytest.raises(JaxtrainError, match="was moved"):
        train(changes, callbacks=at_step(1, replace))
    assert not Path("run/tensorboard").exists()


ADAPTER = TRAIN + " --set data.train=labels/fasttext.txt"
ADAPTER += " --set 'model={pretrained: base, lora: true}'"


def base_named_in(folder):
    return Path(read_json(Path(folder, "adapter_config.json"))["base_model_name_or_path"])


@pytest.mark.slow
@pytest.mark.parametrize("output", ["run", f"{DRIVE}/run"])
def test_an_adapter_names_a_base_that_lasts(cli, output):
    tiny_folder(Path("base"), "bert")
    command, base = f"{ADAPTER} --set output={output} --set training.steps=1", Path(output, "base")
    for flags in ("", "--restart"):
        cli(f"{command} {flags}")
        assert base_named_in(f"{output}/model") == base.absolute()
    for number, place in enumerate([output, "mirror"]):
        cli(f"export {place} --format peft --out out{number}")
        assert base_named_in(f"out{number}") == Path(place, "base").absolute()
    if output != "run":  # As the Run that `train` returns.
        jaxtrain.load(staged()).export("out", "peft")
        assert base_named_in("out") == base.absolute()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["restart", "lost base", "folds"])
def test_a_run_that_widens_keeps_its_base_and_its_mirror(cli, monkeypatch, case):
    tiny_folder(Path("base"), "bert")
    command = f"{ADAPTER} --set training.steps="
    if case != "folds":
        cli(f"{command}1")
    if case == "lost base":
        shutil.rmtree("mirror")
        Path("run/base/config.json").write_text("{")
    fit = Trainer._train

    def overflowing(trainer):
        if trainer.compiler.precision == "float16":
            raise Float16OverflowError
        return fit(trainer)

    monkeypatch.setattr(Trainer, "_train", overflowing)
    flags = {"restart": "--restart --set model.pretrained=run", "folds": "--set data.folds=2"}
    cli(f"{command}2 --set hardware.precision=float16 {flags.get(case, '')}")
    inside = "folds/2" * (case == "folds")
    run, mirror = Path("run", inside), Path("mirror", inside)
    assert (summary(run)["status"], summary(run)["plan"]["precision"]) == ("finished", "float32")
    assert base_named_in(run / "model") == (run / "base").absolute()
    assert tree(run / "base") == tree(mirror / "base") != {}
    assert_same_run(run, mirror)
    assert not Path("run.old-2").exists() and not Path("mirror.old-2").exists()


def test_the_original_outlives_a_copy_that_took_their_mirror_further(cli, refused, trained):
    shutil.copytree("run", "copy")
    cli(f"{TRAIN} --set output=copy --set training.epochs=8")
    assert "16 steps -> 6" in refused(TRAIN)
    assert "nothing to do" in cli(f"{TRAIN} --set training.epochs=8")
    assert_same_run("run", "copy")


@pytest.mark.slow
def test_copies_that_grew_apart_are_two_runs(cli, refused, trained):
    shutil.copytree("run", "copy")
    cli(f"{TRAIN} --set output=copy --set training.epochs=5")
    for epochs in (4, 5, 6):  # Behind the mirror, level with it, and ahead.
        cli(f"{TRAIN} --set checkpoint.mirror=null --set training.epochs={epochs}")
        assert "trained differently" in refused(f"{TRAIN} --set training.epochs=6")

    shutil.copytree("run", staged())
    shutil.copytree("mirror", DRIVE / "run")
    assert "finished at step 10" in cli(f"{ON_DRIVE} --set training.epochs=5")
    assert_same_run(staged(), "copy")
    assert_same_run(f"{staged()}.old-1", "run")

    remote = Remote("far")  # One that cannot be seen at the start is compared when it returns.
    before = tree(shutil.copytree("mirror", remote.folder / "run"))
    remote.set(down=True)
    with pytest.raises(JaxtrainError, match="trained differently"):
        changes = {"checkpoint.mirror": remote.url(), "training.epochs": 7}
        train(changes, callbacks=at_step(13, remote.set))
    assert tree(remote.folder / "run") == before


def lose_the_machine():
    shutil.rmtree("run")


def lose_the_mirror():
    shutil.rmtree("mirror")


def use_the_mirror_as_output():
    shutil.rmtree("run")
    Path("mirror").rename("run")


def kill_in_a_write():
    Path("run/model").rename("run/.model.previous")
    Path("run/checkpoints/.8.unfinished-1").mkdir()
    Path("run/run.json").write_text("{")


@pytest.mark.parametrize(
    "mishap", [lose_the_machine, lose_the_mirror, use_the_mirror_as_output, kill_in_a_write]
)
def test_nothing_is_recovered_for_a_command_that_is_refused(cli, refused, trained, mishap):
    shutil.copytree("run", "whole")
    mishap()
    assert "seed: 0 -> 1" in refused(f"{TRAIN} --set seed=1")
    assert "6 steps -> 2" in refused(f"{TRAIN} --set training.epochs=1")
    assert "nothing to do" in cli(TRAIN)
    assert_same_run("run", "whole")
    assert_same_run("mirror", "whole")


def test_data_changed_in_place_is_refused_before_the_mirror_is_brought_back(cli, refused):
    command = f"{TRAIN} --set data.train=tables/category_na.csv"
    cli(command)
    shutil.rmtree("run")
    with Path("tables/category_na.csv").open("a") as file:
        file.write("Gd,pool\n")
    assert "data.train: has other content" in refused(command)


@pytest.mark.product
@pytest.mark.parametrize(
    "flags", [f"--set output={DRIVE}/run", "--restart", "--restart --set data.folds=2"]
)
def test_a_refusal_that_needs_the_devices_writes_nothing(refused, trained, flags, monkeypatch):
    monkeypatch.setattr("jaxtrain.checkpoints.program_folder.GATHER_SECONDS", 0)
    more = "--set training.epochs=4 --set hardware.memory_limit=100B"
    assert "each device has" in refused(f"{TRAIN} {flags} {more}")


def test_a_restart_checks_every_place_before_it_moves_one(refused, trained):
    shutil.copytree("mirror", DRIVE / "run")
    command = f"{TRAIN} --restart --set output={DRIVE}/run --set checkpoint.mirror=tables"
    assert "holds other files" in refused(command)


@pytest.mark.slow
def test_a_later_fold_refuses_before_an_earlier_one_writes(cli, refused):
    command = f"{TRAIN} --set data.folds=2"
    cli(command)
    for side in ("run", "mirror"):
        shutil.rmtree(f"{side}/folds/2/checkpoints")
    assert "checkpoints are gone" in refused(f"{command} --set training.epochs=4")
    shutil.rmtree("run")
    assert "checkpoints are gone" in refused(f"{command} --set training.epochs=4")
    assert "nothing to do" in cli(command)


@pytest.mark.parametrize("flags", ["--restart", "--set output=new --set checkpoint.mirror=far"])
def test_a_later_run_of_a_sweep_refuses_before_an_earlier_one_writes(refused, trained, flags):
    command = f"sweep --config a.yaml --set data.validation=0.25 {flags}"
    assert "nothing" in refused(f"{command} --try data.inputs=[[pool],[nothing]]")


@pytest.mark.slow
def test_an_adapter_that_continues_on_a_new_machine_names_the_runs_base(cli):
    tiny_folder(Path("base"), "bert")
    command = f"{ADAPTER} --set training.steps="
    cli(f"{command}1")
    for folder in ("run", "base"):
        shutil.rmtree(folder)
    assert "Continuing from step 1" in cli(f"{command}2")
    assert base_named_in("run/model") == Path("run/base").absolute()
    assert not any(path.is_symlink() for path in Path("run").rglob("*"))


def test_of_two_commands_that_found_a_mirror_empty_the_second_is_refused():
    with (
        RunStorage("first", "mirror", restart=False) as first,
        RunStorage("second", "mirror", restart=False) as second,
    ):
        first.begin("one")
        with pytest.raises(UserError, match="another command wrote to"):
            second.begin("two")
        stand_in.train(first, [1])
    assert read_run_id(Path("mirror")) == "one" and not Path("second").exists()


def test_a_mirror_that_got_a_checkpoint_while_a_command_started_is_not_taken():
    with RunStorage("first", "mirror", restart=False) as first:
        first.begin("one")
        with RunStorage("second", "mirror", restart=False) as second:
            stand_in.train(first, [1], sync=True)
            eventually(Path("mirror/summary.json").exists)
            with pytest.raises(UserError, match="another command wrote to"):
                second.begin("two")
    assert stand_in.restored_step(Path("mirror")) == 1


@pytest.mark.parametrize("kind", ["folder", "url"])
def test_the_run_that_exits_0_is_the_one_in_the_mirror(kind):
    """The second starts when the first has sent its run.json, and no checkpoint yet."""
    remote = Remote("far")
    place = remote.folder / "run"
    changes = {"checkpoint.mirror": remote.url() if kind == "url" else str(place)}

    def second():
        eventually((place / "config.yaml").exists)
        train(changes | {"output": "second", "seed": 1})

    with pytest.raises(JaxtrainError, match=r"(?s)not protected.*The local copy is in"):
        train(changes, callbacks=at_step(1, second))
    assert read_run_id(place) == read_run_id(Path("second")) != read_run_id(Path("run"))
    assert_same_run(place, "second")
    assert summary("run")["status"] == "finished"


def test_a_copy_under_way_stops_at_the_next_file_once_the_mirror_is_taken():
    remote, written = Remote("far"), []

    def take_over(event, path):
        if event == "open":
            written.append(path.name)
        if path.name == "manifest.ocdbt":
            (remote.folder / "run/.mirror/claim").write_text("another command")

    with stand_in.open_run("run") as storage:
        stand_in.train(storage, [1])
    with remote.watch(take_over), pytest.raises(JaxtrainError, match="has taken it over"):
        stand_in.open_run("run", remote.url()).close()
    assert written[0] == "claim" and written[-1] == "manifest.ocdbt"


@pytest.mark.product
@pytest.mark.parametrize(
    "fate", ["renamed", "deleted", "replaced by itself", "copied over", "in a save"]
)
def test_a_live_run_stops_when_another_is_in_its_place(trained, fate):
    """The other is `run` as it was trained before."""
    Path("run").rename("other")
    found = {}

    def replace():
        eventually(lambda: summary("run")["steps"] == 2)
        eventually(lambda: fate == "in a save" or Path("run/checkpoints/2").exists())
        if fate in ("renamed", "replaced by itself", "in a save"):
            Path("run").rename("moved")
        elif fate == "deleted":  # The save may still be adding files.
            eventually(lambda: shutil.rmtree("run", ignore_errors=True) or not Path("run").exists())
        source = "moved" if fate == "replaced by itself" else "other"
        shutil.copytree(source, "run", dirs_exist_ok=True)
        found.update(tree(Path("run" if fate == "copied over" else source)))

    changes = {"seed": 1, "checkpoint.mirror": "far", "checkpoint.keep": 1}
    with pytest.raises(JaxtrainError, match="run was moved, deleted or replaced"):
        train(changes, callbacks=at_step(3, replace))
    logs = {"metrics.jsonl", "system.jsonl"} if fate == "copied over" else set()  # They are open.
    assert {name for name, _ in tree(Path("run")).items() ^ found.items()} <= logs
    assert read_run_id(Path("far")) != read_run_id(Path("other"))
    if fate == "renamed":
        assert train(changes | {"output": "moved"}).summary["resumed_from"] == 2


def test_a_receipt_misses_a_folder_that_arrives_just_after_the_check(trained, monkeypatch):
    with RunWriter.open(load_config(SETTINGS)) as run_dir:
        run_dir.begin(run_dir.record(), print, is_new=False)
        shutil.copytree(Path("run").rename("moved"), "run")
        before = tree(Path("run"))
        monkeypatch.setattr("jaxtrain.checkpoints.folder.LockedFolder.is_in_place", lambda _: True)
        run_dir._storage._receipts.note_synced("late")
        assert tree(Path("run")) == before
        assert "late" in Path("moved/.jaxtrain").read_text()


def test_no_kind_of_write_reaches_a_folder_that_has_been_replaced(trained):
    config = load_config(SETTINGS)
    with pytest.raises(JaxtrainError, match="was moved"), RunWriter.open(config) as run_dir:
        record = run_dir.record()
        run_dir.begin(record, print, is_new=False)
        shutil.copytree(Path("run").rename("moved"), "run")
        before = everything()
        for write in (
            lambda: run_dir.begin(record, print, is_new=True),
            lambda: run_dir.checkpoints.save(7, {}, {}, None),
            lambda: run_dir.write_model(None, print),
            lambda: run_dir.write_summary({}),
            lambda: run_dir.write_predictions("validation", Path.touch),
            lambda: run_dir.write_examples("mistakes.json", list),
            lambda: run_dir.write_samples([]),
            lambda: run_dir.open_reporter(config),
            lambda: run_dir.mend_base(print, is_needed=True),
            lambda: run_dir.finish({"train": {}}, []),
        ):
            with pytest.raises(JaxtrainError, match="was moved"):
                write()
    assert everything() == before


@pytest.mark.parametrize("side", ["run", "mirror", "mirror as output", "run as mirror"])
def test_a_readme_and_a_git_folder_in_the_model_outlive_growth(cli, trained, side):
    folder = Path(side.split()[0])
    mine = {"README.md": b"mine", ".gitattributes": b"lfs", ".git/objects/a/b": b"blob"}
    for name, content in mine.items():
        (folder / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "model" / name).write_bytes(content)
    (folder / "model/.git/link").symlink_to("nowhere")
    flags = ""
    if " as " in side:
        shutil.rmtree(other := "run" if folder.name == "mirror" else "mirror")
        output, mirror = (folder, other) if side.endswith("output") else (other, folder)
        flags = f"--set output={output} --set checkpoint.mirror={mirror}"
    cli(f"{TRAIN} {flags} --set training.epochs=4")
    assert summary(folder)["model_step"] == 8
    assert mine.items() <= tree(folder / "model").items()
    assert (folder / "model/.git/link").readlink() == Path("nowhere")
    assert [*Path().glob("*/model/.git")] == [folder / "model/.git"]  # It may hold a token.


@pytest.mark.parametrize(
    ("flags", "service", "is_protected"),
    [
        ("", "colab", False),
        ("--set checkpoint.mirror=null", "colab", False),
        (f"--set checkpoint.mirror={DRIVE}/run", "colab", True),
        ("--set checkpoint.mirror=memory://protected/run", "colab", True),
        ("", "kaggle", True),
    ],
)
def test_a_run_on_colabs_own_disk_says_so_first_and_last(
    cli, trained, monkeypatch, flags, service, is_protected
):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    if service == "kaggle":
        monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    said = cli(f"{TRAIN} {flags}")
    if is_protected:
        assert "not protected" not in said
    else:
        first, *_, last = said.splitlines()
        assert "is not protected" in first and "is not protected" in last


def test_a_mirror_that_keeps_failing_says_so_first_and_last(cli, trained):
    remote = Remote("far")
    remote.set(down=True)
    said = cli(f"{TRAIN} --set checkpoint.mirror={remote.url()} --set training.epochs=4", status=1)
    start, _, end = said.partition("Error: ")
    assert "not protected" in start.partition("Epoch")[0]
    assert "not protected" in end and f"local copy is in {Path('run').absolute()}" in end


@pytest.mark.parametrize(
    ("read_only", "flags"),
    [
        ("run", ""),
        ("run/checkpoints", ""),
        ("tables", "--set output=tables/new/run"),
        ("tables", "--set output=tables/run --set data.folds=2 --set checkpoint.mirror=null"),
        (DRIVE, f"--set output={DRIVE}/run"),
        (".", "--restart"),
    ],
)
def test_a_read_only_output_is_named_with_the_fix(refused, trained, monkeypatch, read_only, flags):
    if os.geteuid() == 0:  # Root may write anywhere, so ask as the owner would.
        access = os.access
        may_write = lambda path: Path(path).stat().st_mode & stat.S_IWUSR  # noqa: E731
        monkeypatch.setattr(
            "os.access", lambda p, m, **k: access(p, m, **k) and (not m & os.W_OK or may_write(p))
        )
    Path(read_only).chmod(0o555)
    said = refused(f"{TRAIN} {flags}")
    Path(read_only).chmod(0o755)
    assert f"({Path(read_only).absolute()} is read-only). Name a folder that can be" in said
    assert "output: cannot write to" in said


def two_runs():
    train()
    for output, epochs in (("short", 1), ("alike", 3)):
        train({"output": output, "checkpoint.mirror": None, "seed": 1, "training.epochs": epochs})


@pytest.mark.parametrize("place", ["run", "mirror", f"{DRIVE}/run"])
@pytest.mark.parametrize(
    "source", ["short", "short/model", "alike/model", "alike/checkpoints", "alike/summary.json"]
)
def test_a_folder_with_parts_of_two_runs_is_refused(refused, shared_run, source, place):
    shared_run(two_runs)
    command = TRAIN if place in ("run", "mirror") else ON_DRIVE
    if command == ON_DRIVE:
        shutil.copytree("mirror", place)
    part = source.partition("/")[2]
    if part == "summary.json":
        shutil.copy(source, place)
    else:
        shutil.copytree(source, Path(place, part), dirs_exist_ok=True)

    said = refused(f"{command} --set training.epochs=4")
    assert f"{place} holds parts of different runs" in said
    assert f"run 2: {part}" in said
    with pytest.raises(UserError, match="holds parts of different runs"):
        jaxtrain.load(place)


@pytest.mark.parametrize("fix", ["move", "restart"])
def test_the_advice_for_a_folder_of_two_runs_works(cli, shared_run, fix):
    shared_run(two_runs)
    own = Path("run/model/model.safetensors").read_bytes()
    shutil.copytree("alike/model", "run/model", dirs_exist_ok=True)
    mixed = tree(Path("run"))
    assert jaxtrain.load("run/model").summary["model_step"]  # Alone, it is no run's part.
    if fix == "move":
        Path("run/model").rename("theirs")
        cli(TRAIN)
    else:
        cli(f"{TRAIN} --restart")
        assert tree(Path("run.old-1")) == mixed
    assert Path("run/model/model.safetensors").read_bytes() == own


@pytest.mark.parametrize("part", ["model", "checkpoints"])
def test_a_live_run_stops_when_it_is_given_a_part_of_another(shared_run, part):
    shared_run(two_runs)
    changes = {"training.epochs": 6, "checkpoint.every": 100, "training.evaluate_every": 100}
    changes["output"], changes["checkpoint.mirror"] = "live", None
    mix = at_step(2, lambda: shutil.copytree(f"short/{part}", f"live/{part}", dirs_exist_ok=True))
    with pytest.raises(JaxtrainError, match="stopped, since live holds parts of different runs"):
        train(changes, callbacks=mix)
    assert tree(Path("live", part)) == tree(Path("short", part))


def test_a_model_that_is_published_does_not_name_its_run(trained):
    published = public_files(RunDir(Path("run")), Path("run/model"), "ada/model").values()
    contents = [each.read_bytes() if isinstance(each, Path) else each for each in published]
    assert contents and read_run_id(Path("run")).encode() not in b"".join(contents)


def test_a_run_that_is_longer_only_in_its_mirror_is_refused_by_that_name(cli, refused, trained):
    shutil.copytree("run", "backup")
    cli(f"{TRAIN} --set training.epochs=6")
    shutil.rmtree("run")
    shutil.copytree("backup", "run")
    said = refused(TRAIN)
    assert f"checkpoint.mirror: {Path('mirror').absolute()} holds a run" in said
    assert "12 steps -> 6" in said
    assert "run holds a run" in refused(f"{TRAIN} --set seed=1")


def test_a_drive_that_is_not_mounted_is_not_to_be_flushed(cli):
    assert "flush_and_unmount" in cli(ON_DRIVE)
    DRIVE.rename("unmounted")
    said = cli(ON_DRIVE, status=2)
    assert "not mounted" in said and "flush_and_unmount" not in said
