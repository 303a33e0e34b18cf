import json
import shutil
import subprocess
import sys

import fsspec
import pytest

from jaxtrain.checkpoints.locate import locate_run
from jaxtrain.checkpoints.storage import RunStorage
from jaxtrain.errors import JaxtrainError, UserError
from tests.checkpoints.faults import Remote
from tests.checkpoints.runs import (
    eventually,
    model_step,
    open_run,
    restored_step,
    steps_in,
    train,
    tree,
)

HOLDER = """
import sys
from jaxtrain.checkpoints.storage import RunStorage
storage = RunStorage(sys.argv[1], None, restart=False)
storage.begin()
print("locked", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def drive(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_DRIVE", str(tmp_path / "drive"))
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    (tmp_path / "drive" / "MyDrive").mkdir(parents=True)
    return tmp_path / "drive"


def test_only_a_live_process_holds_the_lock(tmp_path):
    run = tmp_path / "run"
    command = [sys.executable, "-c", HOLDER, run]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        for restart in (False, True):
            with pytest.raises(UserError, match="another process"):
                open_run(run, restart=restart)
        assert RunStorage(str(run), None, restart=True, is_main=False).folder == run
        open_run(shutil.copytree(run, tmp_path / "copy")).close()
        holder.kill()
    open_run(run).close()


def test_a_run_that_wrote_nothing_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        pytest.raises(UserError, match="bad data"),
        open_run("runs/l'été 1", "far/away") as storage,
    ):
        assert storage.folder == tmp_path / "runs" / "l'été 1"
        (storage.folder / "checkpoints").mkdir()
        raise UserError("bad data")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("restart", [False, True])
def test_a_folder_of_other_files_is_left_alone(tmp_path, restart):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.yaml").write_text("precious")
    with pytest.raises(UserError, match=r"output: .* not a run folder"):
        open_run(tmp_path / "mine", restart=restart)
    with pytest.raises(UserError, match=r"checkpoint\.mirror: .* other files"):
        open_run(tmp_path / "run", tmp_path / "mine", restart=restart)
    assert tree(tmp_path) == {"mine/config.yaml": b"precious"}


def test_bad_locations_name_their_key(tmp_path):
    fsspec.register_implementation("absent", "no_such_package.FileSystem", clobber=True)
    for output, mirror, message in [
        ("memory://run", None, "output: .* is a URL"),
        (tmp_path / "run", tmp_path / "run" / "copy", "checkpoint.mirror: .* overlaps"),
        (tmp_path / "run", "nonsense://run", "checkpoint.mirror: .* not a known kind"),
        (tmp_path / "run", "absent://run", "checkpoint.mirror: .* not installed"),
    ]:
        with pytest.raises(UserError, match=message):
            open_run(output, mirror)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("renames", [True, False])
def test_restart_moves_the_run_and_its_mirror_aside(tmp_path, renames):
    remote = Remote(tmp_path / "far")
    mirror = remote.folder / "run" if renames else remote.url()
    with open_run(tmp_path / "run", mirror) as storage:
        train(storage, [7])
    local, mirrored = tree(tmp_path / "run"), tree(remote.folder / "run")
    with open_run(tmp_path / "run", mirror, restart=True) as storage:
        assert not (storage.folder / "checkpoints").exists()
        train(storage, [1], run_id="two")
    assert tree(tmp_path / "run.old-1") == local
    assert tree(remote.folder / "run.old-1") == mirrored
    assert steps_in(remote.folder / "run") == [1]


def test_one_run_never_overwrites_the_mirror_of_another(tmp_path):
    latecomer = open_run(tmp_path / "second", tmp_path / "mirror")
    with open_run(tmp_path / "first", tmp_path / "mirror") as storage:
        train(storage, [1])
    before = tree(tmp_path / "mirror")
    train(latecomer, [2], run_id="two")
    with pytest.raises(JaxtrainError, match="different run"):
        latecomer.close()
    with pytest.raises(UserError, match="different run"):
        open_run(tmp_path / "second", tmp_path / "mirror")
    assert tree(tmp_path / "mirror") == before


def end_without_checkpoints(run, mirror=None):
    """A run that finished at step 5, and whose checkpoints the user then deleted."""
    with open_run(run, mirror) as storage:
        train(storage, [5])
        summary = {"status": "finished", "steps": 5}
        (storage.folder / "summary.json").write_text(json.dumps(summary))
    shutil.rmtree((mirror or run) / "checkpoints")


@pytest.mark.parametrize("ahead", ["run", "mirror"])
def test_a_later_model_without_checkpoints_is_not_replaced(tmp_path, ahead):
    run, mirror, other = tmp_path / "run", tmp_path / "mirror", tmp_path / "other"
    with open_run(*((other, mirror) if ahead == "run" else (run,))) as storage:
        train(storage, [2])
    end_without_checkpoints(*((run,) if ahead == "run" else (other, mirror)))
    before = tree(tmp_path)
    with pytest.raises(UserError) as caught:
        open_run(run, mirror)
    assert str(caught.value).startswith(
        f"checkpoint.mirror: {tmp_path / ahead} has this run's model after 5 steps, without its "
        f"checkpoint. {mirror if ahead == 'run' else run} ends at step 2, and would replace it."
    )
    assert tree(tmp_path) == before


def test_a_staged_run_gives_way_to_a_later_model_on_drive(drive, tmp_path):
    output = drive / "MyDrive" / "run"
    with open_run(output) as storage:
        train(storage, [2])
    end_without_checkpoints(tmp_path / "other", tmp_path / "mirror")
    shutil.rmtree(output)
    shutil.copytree(tmp_path / "mirror", output)
    with open_run(output) as storage:
        assert model_step(storage.folder) == 5
    assert restored_step(storage.folder.with_name(f"{storage.folder.name}.old-1")) == 2
    assert model_step(output) == 5


def test_warns_where_room_is_short(tmp_path, caplog):
    with open_run(tmp_path / "run", tmp_path / "mirror") as storage:
        storage.check_room(1000, 1000, keep=2)
        assert not caplog.records
        storage.check_room(shutil.disk_usage(tmp_path).total, 0, keep=2)
    assert f"{tmp_path / 'run'} has room for" in caplog.text
    assert f"{tmp_path / 'mirror'} has room for" in caplog.text


def test_unmounted_drive_says_how_to_mount_and_creates_nothing(drive, tmp_path):
    shutil.rmtree(drive)
    on_drive = drive / "MyDrive" / "run"
    for attempt in (
        lambda: open_run(on_drive),
        lambda: open_run(tmp_path / "run", on_drive),
        lambda: locate_run(on_drive),
    ):
        with pytest.raises(UserError, match=r"drive\.mount\("):
            attempt()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.core
def test_output_on_drive_is_staged_and_continues_on_a_new_machine(drive, tmp_path):
    output = drive / "MyDrive" / "runs" / "a"
    with open_run(output) as storage:
        assert storage.folder.is_relative_to(tmp_path / "cache")
        train(storage, [1])
    assert locate_run(output) == output and model_step(output) == 1
    shutil.rmtree(tmp_path / "cache")
    with open_run(output) as storage:
        assert restored_step(storage.folder) == 1
    shutil.rmtree(output)
    with open_run(output) as storage:
        assert not (storage.folder / "checkpoints").exists()


@pytest.mark.parametrize("first", [[], [1]])
def test_nothing_is_written_under_a_dropped_mount(drive, tmp_path, caplog, monkeypatch, first):
    monkeypatch.setattr("jaxtrain.checkpoints.drive.DELAY_SECONDS", 0)  # Or the copy waits for it.
    output = drive / "MyDrive" / "run"
    with open_run(output) as storage:
        if first:
            train(storage, first, sync=True)
            eventually((output / "summary.json").exists)
        (drive / "MyDrive").rename(tmp_path / "cloud")
        train(storage, [2], sync=True)
        eventually(lambda: "Cannot copy" in caplog.text)
        assert list(drive.iterdir()) == []
        (tmp_path / "cloud").rename(drive / "MyDrive")
    assert restored_step(output) == 2


def test_locating_what_is_not_a_run(tmp_path):
    for missing in (tmp_path / "nothing", Remote(tmp_path / "far").url()):
        with pytest.raises(UserError, match="There is no run"):
            locate_run(missing)
