import itertools
import signal
import subprocess
import sys

import pytest

from jaxtrain.atomic import clean_up, replacing_folder, write_text
from jaxtrain.errors import JaxtrainError
from tests.checkpoints.faults import full_disk
from tests.checkpoints.runs import tree

KILLED_WRITER = """
import os, sys
from pathlib import Path
from jaxtrain.atomic import replacing_folder, write_text

folder, left = Path(sys.argv[1]), int(sys.argv[2])

def die_in_time(event, arguments):
    global left
    if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)

sys.addaudithook(die_in_time)
with replacing_folder(folder / "model") as model:
    (model / "a").write_text("new")
    (model / "c").write_text("new")
write_text(folder / "summary.json", "new")
"""
OLD, NEW = {"a": b"old", "b": b"old"}, {"a": b"new", "c": b"new"}


def write_old(folder):
    with replacing_folder(folder / "model") as model:
        for name, data in OLD.items():
            (model / name).write_bytes(data)
    write_text(folder / "summary.json", "old")


@pytest.mark.slow
def test_a_kill_before_any_system_call_leaves_old_or_new(tmp_path):
    seen = set()
    for calls in itertools.count():
        write_old(tmp_path)
        code = subprocess.call([sys.executable, "-c", KILLED_WRITER, tmp_path, str(calls)])
        clean_up(tmp_path)
        assert tree(tmp_path / "model") in (OLD, NEW)
        assert {path.name for path in tmp_path.iterdir()} == {"model", "summary.json"}
        seen.add((tree(tmp_path / "model") == NEW, (tmp_path / "summary.json").read_text()))
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert seen == {(False, "old"), (True, "old"), (True, "new")}


def test_a_failed_write_changes_nothing(tmp_path):
    write_old(tmp_path)
    before = tree(tmp_path)
    with full_disk(100):
        with pytest.raises(JaxtrainError, match=r"summary\.json: .* Free some room"):
            write_text(tmp_path / "summary.json", "x" * 1000)
        with (
            pytest.raises(JaxtrainError, match="model: "),
            replacing_folder(tmp_path / "model") as model,
        ):
            (model / "a").write_text("x" * 1000)
    assert tree(tmp_path) == before


def test_a_folder_caught_between_two_renames_comes_back(tmp_path):
    write_old(tmp_path)
    (tmp_path / "model").rename(tmp_path / ".model.previous")
    clean_up(tmp_path)
    assert tree(tmp_path / "model") == OLD
