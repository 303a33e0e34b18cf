import jax
import numpy as np
import pytest
from scipy import stats

from jaxtrain.hardware.sharding import batch_sharding, make_mesh
from jaxtrain.kernels.dropout import dropout, keep_mask

SHAPE = (4, 256, 512)
draw = jax.jit(keep_mask, static_argnums=(1, 2))


def mask(key, rate=0.5):
    return np.asarray(draw(key, SHAPE, rate))


def assert_independent(a, b):
    """Two fair coins agree half the time, to within five standard deviations."""
    assert abs((a == b).mean() - 0.5) < 5 * 0.5 / a.size**0.5


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 0.99])
def test_rate(rate):
    kept = mask(jax.random.key(0), rate)
    assert abs(kept.mean() - (1 - rate)) <= 5 * (rate * (1 - rate) / kept.size) ** 0.5


def test_related_keys_give_independent_masks():
    root = jax.random.key(0)
    keys = [root, jax.random.key(1), jax.random.key(2), *jax.random.split(root, 3)]
    keys += [jax.random.fold_in(root, step) for step in (1000, 1001)]
    masks = [mask(key) for key in keys]
    for i, first in enumerate(masks):
        for second in masks[:i]:
            assert_independent(first, second)


def test_no_shift_along_any_axis_correlates():
    signs = mask(jax.random.key(3)) * 2.0 - 1
    correlation = np.fft.ifftn(abs(np.fft.fftn(signs)) ** 2).real.ravel() / signs.size
    assert abs(correlation[1:]).max() < 6 / signs.size**0.5


def test_patterns_of_eight_neighbours_are_uniform():
    counts = np.bincount(np.packbits(mask(jax.random.key(4))), minlength=256)
    assert 1e-4 < stats.chisquare(counts).pvalue < 1 - 1e-4


@pytest.mark.parametrize("axis", [1, 2])
def test_rows_and_columns_vary_as_binomials_do(axis):
    counts = mask(jax.random.key(5), 0.1).sum(axis)
    assert counts.var() == pytest.approx(SHAPE[axis] * 0.09, rel=5 * (2 / counts.size) ** 0.5)


@pytest.mark.core
def test_dropout_rescales_and_ignores_sharding():
    ones, key = np.ones((8, 64), np.float32), jax.random.key(6)
    drop = jax.jit(lambda x: dropout(x, key, 0.2))
    alone = np.asarray(drop(ones))
    assert set(alone.ravel()) == {0, 1.25}
    split = jax.device_put(ones, batch_sharding(make_mesh(jax.devices())))
    np.testing.assert_array_equal(drop(split), alone)
