"""The released names, arguments, flags and keys are all still there. Additions are free."""

from pathlib import Path

import pytest

from tests.released import replay, surface

RELEASED = replay.read(replay.SAVED / "surface.json")


def test_python_names_and_arguments():
    assert surface.breaks(RELEASED["names"], surface.names()) == []


@pytest.mark.parametrize("name", RELEASED["dotted"])
def test_functions_that_the_manual_named(name):
    assert surface.breaks(RELEASED["dotted"][name], surface.dotted(name)) == []


def test_commands_and_flags():
    assert surface.breaks(RELEASED["commands"], surface.commands()) == []


def test_config_keys_with_their_values_and_defaults():
    assert surface.breaks(RELEASED["config"], surface.config()) == []


def test_defaults_that_depend_on_the_model():
    now = surface.dependent_defaults(Path(__file__).parents[2])
    assert surface.breaks(RELEASED["dependent defaults"], now) == []


def test_the_files_and_keys_that_a_run_writes():
    assert surface.breaks(RELEASED["outputs"], surface.outputs()) == []


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ({"a": {"required": False, "takes": ["x"], "default": 1}}, True),
        ({"a": {"required": False, "takes": ["y", "x"], "default": 1}}, True),
        ({"a": {"required": False, "takes": ["x"], "default": 1}, "b": {"required": False}}, True),
        ({"a": {"required": False, "takes": ["x"], "default": 1}, "b": {"required": True}}, False),
        ({"b": {"required": False, "takes": ["x"], "default": 1}}, False),
        ({"a": {"required": False, "takes": ["y"], "default": 1}}, False),
        ({"a": {"required": False, "takes": ["x"], "default": 2}}, False),
        ({"a": {"required": True, "takes": ["x"], "default": 1}}, False),
    ],
)
def test_only_additions_keep_a_surface(now, is_kept):
    released = {"a": {"required": False, "takes": ["x"], "default": 1}}
    assert (surface.breaks(released, now) == []) == is_kept
