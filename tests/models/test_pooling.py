import numpy as np
import pytest

from jaxtrain.data.streams import Tokens
from jaxtrain.models.parts import pooled

_REFERENCES = {"first": lambda x: x[0], "mean": lambda x: x.mean(axis=0), "last": lambda x: x[-1]}


@pytest.mark.parametrize("pooling", _REFERENCES)
def test_each_text_of_a_packed_row_is_pooled_alone(pooling):
    segments = np.array([[1, 1, 1, 2, 3, 3], [1, 1, 0, 0, 0, 0]])
    positions = np.array([[0, 1, 2, 0, 0, 1], [0, 1, 0, 0, 0, 0]])
    hidden = np.random.default_rng(0).normal(size=(2, 6, 5)).astype(np.float32)
    hidden[segments == 0] = np.nan
    tokens = Tokens(segments, segments, positions, reads=np.zeros((2, 3), int))

    expected = np.zeros((2, 3, 5))
    for row, slot in [(0, 0), (0, 1), (0, 2), (1, 0)]:
        expected[row, slot] = _REFERENCES[pooling](hidden[row, segments[row] == slot + 1])
    np.testing.assert_allclose(pooled(hidden, tokens, pooling), expected, atol=1e-6)
