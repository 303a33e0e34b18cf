"""Users get XLA's normal optimisation level, which the other tests turn off to compile sooner."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released import replay
from tests.released.compare import (
    assert_ended_as_the_release_did,
    assert_holds,
    assert_same_weights,
)

pytestmark = pytest.mark.slow

AFRESH = ["cnn", "llama_lora"]
CONTINUED = ["cnn"]


def train_in(folder):
    with contextlib.chdir(folder):
        replay.train(replay.read("case.json"))


def unpack_without_the_run(name, folder):
    replay.unpack(name, folder)
    shutil.rmtree(folder / "run")


@pytest.fixture(scope="module")
def optimised(tmp_path_factory):
    """One child trains them all, since starting it costs as much as a run."""
    root = tmp_path_factory.mktemp("optimised")
    for name in AFRESH:
        unpack_without_the_run(name, root / f"afresh-{name}")
    for name in CONTINUED:
        replay.unpack(name, root / f"continued-{name}")
    variables = replay.without({"XLA_FLAGS"}, os.environ) | {
        "JAX_NUM_CPU_DEVICES": "1",
        "JAXTRAIN_CACHE": str(root / "cache"),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, __file__, *sorted(root.iterdir())]
    child = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert child.returncode == 0, child.stderr
    return root


@pytest.mark.parametrize("name", CONTINUED)
def test_a_released_run_continues_to_the_same_weights(optimised, name):
    assert_ended_as_the_release_did(optimised / f"continued-{name}")


@pytest.mark.parametrize("name", AFRESH)
def test_a_whole_run_ends_as_it_does_without_optimisation(optimised, name, tmp_path):
    unpack_without_the_run(name, tmp_path)
    train_in(tmp_path)
    found, expected = optimised / f"afresh-{name}" / "run", tmp_path / "run"
    assert replay.outcome(found)["summary"]["status"] == "finished"
    assert_holds(replay.outcome(found), replay.outcome(expected))
    assert_same_weights(replay.weights(found), replay.weights(expected))


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        train_in(folder)
