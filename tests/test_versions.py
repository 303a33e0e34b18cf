"""An install picks a JAX and a Flax that CI tests, and a pair that fails says how to mend it."""

import os
import shlex
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from jaxtrain.versions import TESTED
from tests import stand_ins
from tests.run.runs import ROOT, train

PAIR = ("jax", "flax")
NEWEST = ("0.12.1", "0.12.12") if sys.version_info >= (3, 12) else ("0.10.2", "0.12.8")
BROKEN = "raise ImportError(\"cannot import name '_registry'\")"


def pair_in(file):
    pins = dict(line.split("==") for line in file.read_text().splitlines() if line[0] != "#")
    return pins["jax"], pins["flax"]


def bounds(python):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return {
        each.name: each.specifier
        for each in map(Requirement, listed)
        if each.name in PAIR and each.marker.evaluate({"python_version": python})
    }


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_the_newest_pair_that_an_install_may_pick_is_the_one_that_ci_runs(python):
    locked = pair_in(ROOT / f".ci/locks/python-{python}.txt")
    for name, version in zip(PAIR, locked, strict=True):
        assert f"<={version}" in map(str, bounds(python)[name])
    assert locked in TESTED.items()


def test_every_runtimes_pair_is_within_the_bounds_and_each_pair_called_tested_is_run():
    runtimes = {pair_in(file) for file in ROOT.glob(".ci/images/*.txt")}
    for jax, flax in runtimes:
        assert jax in bounds("3.12")["jax"] and flax in bounds("3.12")["flax"]
    assert runtimes | set(TESTED.items()) == {pair_in(f) for f in ROOT.glob(".ci/locks/*.txt")}


def python_with(folder, packages, *arguments):
    """Runs Python with stand-ins first on its path, each given as a version and its source."""
    for name, (version, source) in packages.items():
        stand_ins.write(folder, "flax.nnx" if name == "flax" else name, source)
        with (folder / name / "__init__.py").open("a") as module:
            module.write(f"\n__version__ = {version!r}")
        (about := folder / f"{name}-{version}.dist-info").mkdir(exist_ok=True)
        (about / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (about / "top_level.txt").write_text(name)
    variables = os.environ | {"PYTHONPATH": f"{folder}:{ROOT}"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return train(tmp_path_factory.mktemp("versions") / "run", {"training.steps": 1}).folder


@pytest.mark.product
@pytest.mark.parametrize("broken", PAIR)
@pytest.mark.parametrize(
    "words",
    [
        "train --config {config}",
        "sweep --config {config} --try seed=[1,2]",
        "plan --config {config} --for t4",
        "init sklearn:digits --out new.yaml",
        "devices",
        "evaluate {run}",
        "predict {run} sklearn:digits --out new.csv",
        "predict {run} sklearn:digits --out new.csv --factory mine:build",
        "generate {run} --prompt Hello",
        "export {run} --format stablehlo --out new",
    ],
)
def test_each_command_names_both_versions_and_the_cure(tmp_path, saved, words, broken):
    packages = {"jax": ("0.12.2", ""), "flax": ("0.12.12", "")}
    packages[broken] = packages[broken][0], BROKEN
    words = words.format(config=ROOT / "configs/digits.yaml", run=saved)
    done = python_with(tmp_path, packages, "-m", "jaxtrain", *shlex.split(words))
    cause, cure, _ = done.stderr.splitlines()
    assert done.returncode == 1
    assert cause == (
        "Error: jax 0.12.2 and flax 0.12.12 do not import together "
        "(ImportError: cannot import name '_registry'). Run:"
    )
    *pip, jax, flax = shlex.split(cure)
    assert pip == [sys.executable, "-m", "pip", "install"]
    assert (jax.partition("==")[2], flax.partition("==")[2]) == NEWEST
    assert not [*tmp_path.glob("new*"), *tmp_path.glob("runs")]


@pytest.mark.product
@pytest.mark.parametrize(
    "call",
    [
        "jaxtrain.train({config!r})",
        "jaxtrain.train({config!r}, model=lambda spec, rngs: None)",
        "jaxtrain.suggest('sklearn:digits')",
        "jaxtrain.load({run!r}).predict('sklearn:digits')",
        "from jaxtrain.notebook import Runtime; Runtime()",
    ],
)
def test_so_does_each_call(tmp_path, saved, call):
    call = call.format(config=str(ROOT / "configs/digits.yaml"), run=str(saved))
    packages = {"jax": ("0.12.2", BROKEN), "flax": ("0.12.12", "")}
    done = python_with(tmp_path, packages, "-c", f"import jaxtrain; {call}")
    assert "JaxtrainError: jax 0.12.2 and flax 0.12.12 do not import together" in done.stderr


@pytest.mark.product
@pytest.mark.parametrize(
    ("packages", "phrases"),
    [
        (
            {"jax": ("0.7.2", ""), "flax": ("0.12.12", BROKEN), "libtpu": ("0.0.21.1", "")},
            ["pip install jax==0.7.2 flax==0.11.2\n"],
        ),
        (
            {"jax": ("0.12.2", ""), "flax": ("0.12.12", BROKEN), "libtpu": ("0.0.56", "")},
            [f"pip install 'jax[tpu]=={NEWEST[0]}' flax=={NEWEST[1]}\n"],
        ),
        (
            {"jax": ("0.7.2", ""), "flax": ("0.11.2", "import optax"), "optax": ("9.0", BROKEN)},
            ["pip install jax==0.7.2 flax==0.11.2 'optax!=9.0'\n"],
        ),
        (
            {"jax": ("0.5.2", ""), "flax": ("0.10.6", "")},
            ["jax 0.5.2 and flax 0.10.6 are too old: jaxtrain needs jax 0.7.2", NEWEST[0]],
        ),
        (
            {"jax": ("0.7.2", ""), "flax": ("0.10.6", "")},
            ["needs flax 0.11.2", "pip install jax==0.7.2 flax==0.11.2\n"],
        ),
    ],
)
def test_the_cure_changes_only_what_it_must(tmp_path, packages, phrases):
    said = python_with(tmp_path, packages, "-m", "jaxtrain", "devices").stderr
    assert [phrase for phrase in phrases if phrase not in said] == []
