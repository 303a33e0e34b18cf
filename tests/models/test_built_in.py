import jax
import numpy as np
import pytest
from flax import nnx

from jaxtrain.models.built_in import VGG16_STAGES, LstmLayer, cnn, halve, lstm
from jaxtrain.models.parts import Tokens
from tests.hf.tiny import filled, forward, gradients, padded, weights_of

TEXTS = [[3, 4, 5], [6], [7, 8, 9, 2]]


def one_a_row(length):
    return padded(TEXTS, length)._replace(reads=np.array([[len(text) - 1] for text in TEXTS]))


@pytest.fixture(scope="module")
def model():
    return filled(lambda rngs: lstm(10, 2, 6, [5, 4], 0.0, rngs))


def test_the_lstm_matches_pytorch_at_any_padding(model):
    torch = pytest.importorskip("torch")
    ours = {path: torch.tensor(array) for path, array in weights_of(model).items()}
    expected = []
    for text in TEXTS:
        x = ours["backbone/embed/embedding"][text]
        for index in range(2):
            kernel, bias, recurrent = (
                ours[f"backbone/blocks/layers/{index}/{name}"]
                for name in ("project/kernel", "project/bias", "recurrent")
            )
            layer = torch.nn.LSTM(len(kernel), len(recurrent))
            layer.load_state_dict(
                {
                    "weight_ih_l0": kernel.T,
                    "weight_hh_l0": recurrent.T,
                    "bias_ih_l0": bias,
                    "bias_hh_l0": 0 * bias,
                }
            )
            x, _ = layer(x)
        expected.append((x[-1] @ ours["head/kernel"] + ours["head/bias"]).detach())
    for length in (4, 16):
        np.testing.assert_allclose(
            forward(model, one_a_row(length))[:, 0], np.stack(expected), atol=1e-6
        )


def test_a_packed_lstm_has_the_padded_ones_gradients(model):
    packed = Tokens(
        np.array([[3, 4, 5, 6, 7, 8, 9, 2, 0]]),
        np.array([[1, 1, 1, 2, 3, 3, 3, 3, 0]]),
        np.array([[0, 1, 2, 0, 0, 1, 2, 3, 0]]),
        reads=np.array([[2, 3, 7]]),
    )
    results = [
        gradients(model, lambda m, t=tokens: ((m(t) ** 2).sum(), m(t).ravel()))
        for tokens in (packed, one_a_row(4))
    ]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), *results)


def test_a_16_bit_lstm_sums_its_gradient_over_a_long_text_without_loss():
    layer = filled(lambda rngs: LstmLayer(4, 4, rngs))
    # Every token adds about the same to the gradient, so a bfloat16 sum would stall at 256.
    x, starts = np.ones((1, 2048, 4), np.float32), np.arange(2048)[None] == 0
    found = []
    for dtype in (None, jax.numpy.bfloat16):
        layer.project.dtype = dtype
        found.append(gradients(layer, lambda m: (m(x, starts).sum(), None))[1]["recurrent"])
    plain, narrow = found
    assert 0 < np.linalg.norm(narrow - plain) < 0.03 * np.linalg.norm(plain)


@pytest.mark.parametrize("sides", [(8, 8), (7, 5)])
def test_pooling_matches_pytorch_even_where_values_tie(sides):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).integers(0, 3, (2, *sides, 3)).astype(np.float32)
    theirs = torch.tensor(x, requires_grad=True)
    pooled = torch.nn.functional.max_pool2d(theirs.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    (pooled**2).sum().backward()
    np.testing.assert_array_equal(halve(x), pooled.detach())
    ours = jax.grad(lambda x: (halve(x) ** 2).sum())(x)
    np.testing.assert_array_equal(ours, theirs.grad)


def test_vgg16_has_the_published_number_of_parameters_and_takes_small_images():
    imagenet = nnx.eval_shape(
        lambda: cnn((224, 224, 3), 1000, VGG16_STAGES, [4096] * 2, 0.5, False, nnx.Rngs(0))
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(imagenet, nnx.Param))) == 138_357_544
    small = jax.eval_shape(
        lambda x: cnn((28, 28, 1), 10, VGG16_STAGES, [8], 0, True, nnx.Rngs(0))(x),
        np.zeros((2, 28, 28, 1), np.float32),
    )
    assert small.shape == (2, 10)
