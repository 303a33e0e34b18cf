import numpy as np
import pytest

from tests.data.sources.reading import opened

pytestmark = pytest.mark.core


def test_digits_are_scikit_learns_and_keep_their_fingerprint():
    from sklearn.datasets import load_digits

    source, (x, y) = opened("sklearn:digits"), load_digits(return_X_y=True)
    chunks = list(source.chunks(["inputs", "label"]))
    assert np.array_equal(
        np.concatenate([c.arrays("inputs") for c in chunks]).reshape(x.shape), x / 16
    )
    assert np.array_equal(np.concatenate([c.numbers("label") for c in chunks]), y)
    saved_in_runs = "570c80ca7e949913f6cb344ee96a40f058d320509d62345b1de3a5929576400c"
    assert source.fingerprint == saved_in_runs
