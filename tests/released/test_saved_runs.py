"""Runs that the release saved load, give the same answers, and continue to the same weights."""

import logging
import os
import shutil
from pathlib import Path

import pytest

from tests.released import replay
from tests.released.cases import CASES
from tests.released.compare import (
    assert_ended_as_the_release_did,
    assert_holds,
    assert_same_weights,
)

CORE = ("table", "llama_lora", "custom")
every_case = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] * (name in CORE)) for name in CASES]
)


@pytest.fixture
def case(name, tmp_path, monkeypatch):
    # Data that other code encoded would hide a change of encoding, so only programs are shared.
    programs = Path(os.environ["JAXTRAIN_CACHE"], "compilation").absolute()
    programs.mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "compilation").symlink_to(programs)
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    replay.unpack(name, tmp_path)
    return replay.read("case.json")


@every_case
def test_it_loads_and_gives_the_same_answers(case):
    assert_holds(replay.answers(case), replay.read("expected/answers.json"))


@pytest.mark.product
@every_case
def test_it_continues_to_the_same_weights(case, caplog):
    replay.train(case)
    assert_ended_as_the_release_did(".")
    ours = [record for record in caplog.records if record.name.startswith("jaxtrain")]
    assert ours, "The log was not caught."
    assert [record.getMessage() for record in ours if record.levelno >= logging.WARNING] == []
    assert_same_weights(replay.weights(replay.saved_folder(case)), replay.weights())


@pytest.mark.parametrize("name", ["table"])
def test_the_command_continues_it_from_its_own_config_on_other_devices(case):
    assert replay.command(["train", "--config", "run/config.yaml"]) == 0
    assert replay.read("run/summary.json")["devices"]["count"] == 8
    assert_ended_as_the_release_did(".")


@pytest.mark.product
@pytest.mark.parametrize("name", ["table", "llama_lora", "completions", "listed_labels", "bert"])
def test_it_keeps_its_encoding_without_the_model_that_recorded_it(case):
    shutil.rmtree("run/model")
    replay.train(case)
    assert_ended_as_the_release_did(".")
