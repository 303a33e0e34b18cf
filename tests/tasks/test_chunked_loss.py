import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxtrain.tasks.chunked_loss import Vocabulary, chunked_cross_entropy

pytestmark = pytest.mark.core


def plain(hidden, vocabulary, targets, weights):
    logits = hidden @ vocabulary.matrix.T + (0 if vocabulary.bias is None else vocabulary.bias)
    return (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()


@pytest.mark.parametrize(
    ("groups", "share", "bias", "wanted"),
    [(1, 0.6, True, (0, 1)), (2, 1.0, False, (0,)), (2, 0.0, False, (0, 1))],
)
def test_loss_and_gradients_equal_the_plain_ones(groups, share, bias, wanted):
    random = np.random.default_rng(0)
    hidden, matrix = (
        random.normal(size=shape).astype(np.float32) for shape in ((4, 300, 8), (50, 8))
    )
    vocabulary = Vocabulary(matrix, random.normal(size=50).astype(np.float32) if bias else None)
    rest = random.integers(0, 50, (4, 300)), (random.random((4, 300)) < share).astype(np.float32)

    def chunked(hidden, vocabulary):
        return chunked_cross_entropy(hidden, vocabulary, *rest, groups) / 1200

    ours = jax.jit(jax.value_and_grad(chunked, wanted))(hidden, vocabulary)
    theirs = jax.jit(jax.value_and_grad(lambda h, v: plain(h, v, *rest) / 1200, wanted))(
        hidden, vocabulary
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)
    np.testing.assert_allclose(jax.jit(chunked)(hidden, vocabulary), theirs[0], atol=1e-5)


def test_the_full_logits_never_exist():
    tokens, words = 16384, 8192
    arguments = (
        jax.ShapeDtypeStruct((4, tokens // 4, 8), jnp.float32),
        Vocabulary(jax.ShapeDtypeStruct((words, 8), jnp.float32), None),
        jax.ShapeDtypeStruct((4, tokens // 4), jnp.int32),
        jax.ShapeDtypeStruct((4, tokens // 4), jnp.float32),
    )
    compiled = jax.jit(jax.grad(chunked_cross_entropy, (0, 1))).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * words * 4 / 4
