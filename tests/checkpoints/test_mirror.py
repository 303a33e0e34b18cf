import json
import random
import shutil
import threading
import time

import pytest

from jaxtrain.atomic import write_text
from jaxtrain.checkpoints.checksums import checksum_of, seal, unseal
from jaxtrain.checkpoints.locate import locate_run
from jaxtrain.checkpoints.manifest import newest_whole
from jaxtrain.errors import JaxtrainError
from tests.checkpoints.faults import Remote, damage, largest_file
from tests.checkpoints.runs import (
    eventually,
    model_step,
    open_run,
    restored_step,
    steps_in,
    train,
    tree,
)


@pytest.fixture
def remote(tmp_path):
    return Remote(tmp_path / "far")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    for step in (1, 2, 3):
        with open_run(folder / "run", folder / "mirror") as storage:
            train(storage, [step], best=1)
            write_text(storage.folder / "base" / "model.safetensors", "large")
    return folder


@pytest.fixture
def mirror(original, remote):
    """Steps 1 (the best), 2 and 3, also reached as `remote.url()`."""
    return shutil.copytree(original / "mirror", remote.folder / "run")


@pytest.fixture
def local(original, tmp_path):
    return shutil.copytree(original / "run", tmp_path / "run")


def visible(folder):
    return {name: data for name, data in tree(folder).items() if not name.startswith(".")}


def test_the_mirror_is_a_whole_run_folder(local, mirror):
    assert visible(mirror) == visible(local)
    assert locate_run(mirror) == mirror


@pytest.mark.core
@pytest.mark.parametrize("protocol", ["", "file://", "memory://", "faulty://"])
def test_continues_from_the_mirror_alone(local, remote, tmp_path, protocol):
    url = f"{protocol}{remote.folder}/é [1]"
    open_run(local, url).close()
    with open_run(tmp_path / "new", url) as storage:
        assert restored_step(storage.folder) == 3
        assert steps_in(storage.folder) == [1, 3]
        train(storage, [4], best=1)
    assert model_step(locate_run(url)) == 4
    assert (locate_run(url) / "base" / "model.safetensors").read_text() == "large"
    with open_run(local, url):
        assert restored_step(local) == model_step(local) == 4


@pytest.mark.parametrize("how", ["missing", "empty", "altered"])
def test_a_marker_without_its_data_falls_back(mirror, tmp_path, caplog, how):
    damage(largest_file(mirror / "checkpoints" / "3"), how)
    with open_run(tmp_path / "new", mirror) as storage:
        assert restored_step(storage.folder) == 2
        assert "checkpoints/3 is damaged" in caplog.text
        assert not (storage.folder / "summary.json").exists()
        train(storage, [3], best=1)
    assert restored_step(mirror) == 3


def test_any_one_damaged_file_leaves_a_run_to_continue(mirror, tmp_path):
    names = [name for name in tree(mirror) if not name.startswith("checkpoints")]
    for number, name in enumerate(names):
        copy = shutil.copytree(mirror, tmp_path / f"mirror-{number}")
        damage(copy / name, "altered")
        with open_run(tmp_path / f"new-{number}", copy) as storage:
            assert newest_whole(storage.folder / "checkpoints").step == 3
            assert visible(storage.folder).items() <= visible(mirror).items()
            assert {"run.json", "config.yaml", "metrics.jsonl"} <= visible(storage.folder).keys()


def test_a_manifest_that_lists_a_file_outside_its_folder_is_damaged(mirror, tmp_path):
    manifest = mirror / "checkpoints" / "3" / "manifest.json"
    (mirror / "stray").write_bytes(b"stray")
    content = unseal(manifest.read_bytes(), manifest.name)
    content["files"]["../../stray"] = checksum_of([b"stray"])
    manifest.write_bytes(seal(content))
    with open_run(tmp_path / "new", mirror) as storage:
        assert restored_step(storage.folder) == 2
    assert not (tmp_path / "new" / "stray").exists()


def test_a_damaged_model_is_never_loaded(mirror):
    damage(mirror / "model" / "model.safetensors", "altered")
    with pytest.raises(JaxtrainError, match="model/ fails its checksums"):
        locate_run(mirror)


def test_a_mirror_of_damaged_checkpoints_is_an_error(mirror, tmp_path):
    for step in "123":
        damage(largest_file(mirror / "checkpoints" / step), "altered")
    before = tree(mirror)
    with pytest.raises(JaxtrainError, match=r"Every checkpoint .* is damaged"):
        open_run(tmp_path / "new", mirror)
    assert tree(mirror) == before and not (tmp_path / "new").exists()


def test_each_copy_mends_the_other(local, mirror):
    expected = visible(local)
    for damaged, step in [(local, "3"), (local, "1"), (mirror, "3"), (mirror, "1")]:
        damage(largest_file(damaged / "checkpoints" / step), "altered")
        open_run(local, mirror).close()
        assert visible(local) == visible(mirror) == expected


def test_a_run_copied_by_hand_serves_as_a_mirror(local, tmp_path):
    with open_run(tmp_path / "new", local) as storage:
        assert restored_step(storage.folder) == 3
        train(storage, [4], best=1)
    assert steps_in(local) == [1, 3, 4] and model_step(locate_run(local)) == 4


def moments_of_a_copy(remote, tmp_path, work):
    """The mirror as a kill would leave it, after each change that `work` makes to it."""
    moments = []

    def remember(event, path):
        moments.append(shutil.copytree(remote.folder / "run", tmp_path / f"at-{len(moments)}"))

    with remote.watch(remember):
        work()
    return moments


@pytest.mark.slow
@pytest.mark.parametrize("step", [4, 3], ids=["next step", "same step again"])
def test_a_kill_at_any_moment_of_a_copy_loses_nothing(local, mirror, remote, tmp_path, step):
    with open_run(local) as storage:
        train(storage, [step], best=1)
    moments = moments_of_a_copy(remote, tmp_path, lambda: open_run(local, remote.url()).close())
    assert len(moments) > 40
    reached = []
    for number, moment in enumerate(moments):
        model = model_step(locate_run(moment))
        # Mostly as the mirror of a new machine, and sometimes as its output.
        remotes = (moment,) if number % 3 == 0 else (tmp_path / f"new-{number}", moment)
        with open_run(*remotes) as storage:
            folder = storage.folder
            reached.append(newest_whole(folder / "checkpoints").step)
            assert str(reached[-1]) in (folder / "metrics.jsonl").read_text().split()
            summary = json.loads((folder / "summary.json").read_text())
            assert summary["steps"] == model_step(folder) == model <= reached[-1]
            assert steps_in(folder)[0] == 1
    assert reached == sorted(reached) and (reached[0], reached[-1]) == (3, step)


@pytest.mark.slow
def test_a_kill_during_the_first_copy_is_not_damage(remote, tmp_path):
    with open_run(tmp_path / "run") as storage:
        train(storage, [1])
    copy = lambda: open_run(tmp_path / "run", remote.url()).close()  # noqa: E731
    found = []
    for number, moment in enumerate(moments_of_a_copy(remote, tmp_path, copy)):
        with open_run(tmp_path / f"new-{number}", moment) as storage:
            found.append(newest_whole(storage.folder / "checkpoints") is not None)
    assert found == sorted(found) and set(found) == {False, True}


def test_a_seeded_history_of_mishaps_never_loses_a_whole_checkpoint(local, mirror):
    choose, step = random.Random(0), 3
    for _ in range(12):
        mishap = choose.choice(["new machine", "local damage", "mirror damage", "mirror emptied"])
        if mishap.endswith("damage"):
            newest = (local if mishap == "local damage" else mirror) / "checkpoints" / str(step)
            name = choose.choice(sorted(tree(newest)))
            damage(newest / name, choose.choice(["missing", "empty", "altered"]))
        else:
            shutil.rmtree(local if mishap == "new machine" else mirror)
        with open_run(local, mirror) as storage:
            assert restored_step(local) == model_step(local) == step
            steps = range(step + 1, step + choose.randint(2, 3))
            train(storage, steps, best=1, keep=1, sync=True)
        step = steps[-1]
        assert visible(local).items() <= visible(mirror).items()


def test_copies_only_what_changed_and_empties_what_it_deletes(local, mirror, remote):
    events = []
    with remote.watch(lambda event, path: events.append((event, path, path.stat().st_size))):
        open_run(local, remote.url()).close()
        assert events == []
        with open_run(local, remote.url()) as storage:
            train(storage, [4], best=1)
    assert steps_in(mirror) == [1, 3, 4]
    touched = {str(path.relative_to(mirror)) for _, path, _ in events}
    assert not any(name.startswith(("base", "config", "checkpoints/1")) for name in touched)
    assert {size for event, _, size in events if event == "remove"} == {0}
    assert "checkpoints/2/manifest.json" in touched


def test_files_that_the_run_dropped_leave_the_mirror(local, mirror):
    for name in ("events.1", "events.2"):
        with open_run(local, mirror):
            shutil.rmtree(local / "tensorboard", ignore_errors=True)
            write_text(local / "tensorboard" / name, name)
    assert list(tree(mirror / "tensorboard")) == ["events.2"]


def test_a_slow_mirror_finishes_a_pruned_checkpoint_then_skips_ahead(remote, tmp_path, caplog):
    copying, resume, copied = threading.Event(), threading.Event(), []

    def stall(event, path):
        copying.set()
        assert resume.wait(60)
        if event == "open" and path.name == "manifest.json" and path.parent.name not in copied:
            copied.append(path.parent.name)

    with open_run(tmp_path / "run") as storage:
        train(storage, [1], keep=1)
    with remote.watch(stall), open_run(tmp_path / "run", remote.url()) as storage:
        assert copying.wait(60)
        train(storage, [2, 3, 4, 5], best=3, keep=1, sync=True)
        assert steps_in(storage.folder) == [3, 5]
        time.sleep(2)
        resume.set()
    assert copied == ["1", "3", "5"]
    assert len(caplog.records) == 1 and "is slow" in caplog.text
    assert restored_step(remote.folder / "run") == 5


@pytest.mark.parametrize("kind", ["url", "folder"])
def test_a_mirror_that_vanishes_and_returns_catches_up(local, mirror, remote, caplog, kind):
    with open_run(local, remote.url() if kind == "url" else mirror) as storage:
        remote.set(down=True)
        away = mirror.rename(remote.folder / "away")
        train(storage, [4, 5], best=1, sync=True)
        eventually(lambda: "Cannot copy" in caplog.text)
        assert not mirror.exists()
        away.rename(mirror)
        remote.set()
        eventually(lambda: (mirror / "summary.json").read_text() == '{"steps": 5}')
    assert caplog.text.count("Cannot copy") == 1
    assert restored_step(mirror) == 5


def test_a_mirror_still_failing_at_the_end_says_where_the_run_is(local, mirror, remote, tmp_path):
    remote.set(down=True)
    with pytest.raises(JaxtrainError, match="may hold this run"):
        open_run(tmp_path / "new", remote.url())
    failure = pytest.raises(JaxtrainError, match=f"The local copy is in {local}")
    with failure, open_run(local, remote.url()) as storage:
        train(storage, [4], best=1, sync=True)
    remote.set()
    open_run(local, remote.url()).close()
    assert restored_step(mirror) == 4


def test_a_mirror_that_returns_ahead_is_not_set_back(mirror, remote, tmp_path):
    with open_run(tmp_path / "behind") as storage:
        train(storage, [1])
    before = tree(mirror)
    remote.set(down=True)
    storage = open_run(tmp_path / "behind", remote.url())
    remote.set()
    with pytest.raises(JaxtrainError, match="ahead of the local folder"):
        storage.close()
    assert tree(mirror) == before


def test_the_estimate_follows_the_measured_rate(local, remote):
    write_text(local / "base" / "model.safetensors", "x" * 300_000)
    remote.set(bytes_per_second=1e6)
    with open_run(local, remote.url()) as storage:
        pass
    assert storage.seconds_to_finish(10**9) >= 1000
    with open_run(local) as storage:
        assert storage.seconds_to_finish(10**9) == 0
