"""Equality within rounding, where today's code may say more than the release did."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.released import replay

ROUNDING = 2e-5


def assert_holds(found, expected, place=""):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{place}/{key} is gone"
            assert_holds(found[key], value, f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, value in enumerate(expected):
            assert_holds(found[index], value, f"{place}/{index}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=ROUNDING, abs=ROUNDING), place
    else:
        assert found == expected, place


def assert_same_weights(found, expected):
    assert found.keys() == expected.keys()
    for path in expected:
        assert found[path].dtype == expected[path].dtype, path
        # Softmax ignores a key's bias, so its gradient is only rounding, which Adam magnifies.
        is_noise = path.endswith(("key.bias", "k_lin.bias"))
        tolerance = 5e-3 if is_noise else ROUNDING
        np.testing.assert_allclose(found[path], expected[path], ROUNDING, tolerance, err_msg=path)


def assert_ended_as_the_release_did(folder):
    expected, run = Path(folder, "expected"), Path(folder, "run")
    assert_holds(replay.outcome(run), replay.read(expected / "outcome.json"))
    assert_same_weights(replay.weights(run), load_file(expected / "weights.safetensors"))
