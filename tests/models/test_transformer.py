"""Layers with specs of their own, and a bias on the scores, against a NumPy transformer."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.hardware.stacks import Stack, layer_paths, like_layers, stacked
from jaxtrain.models.attention import AttentionContext
from jaxtrain.models.cache import Tick
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.parts import Tokens
from jaxtrain.models.pure_model import Mode, PureModel
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer
from tests.hf.tiny import through_the_cache

SPEC = TransformerSpec(
    width=8,
    layers=4,
    heads=2,
    key_heads=1,
    head_width=4,
    mlp_width=8,
    activation="relu",
    epsilon=1e-5,
    norm="rms",
)
WINDOWS = 3, 3, None, 2
TEXTS = [[1, 5, 2, 7, 3, 3, 9], [4, 8, 6, 1, 2]]
PACKED = Tokens(
    ids=np.array([[*TEXTS[0], *TEXTS[1]]]),
    segments=np.array([[1] * 7 + [2] * 5]),
    positions=np.array([[*range(7), *range(5)]]),
)


def tiny(causal, last_activation="relu"):
    def build(rngs):
        spec = replace(SPEC, causal=causal)
        stem = TextStem(spec, rngs, vocabulary=10, positions=8)
        own = [replace(spec, window=window) for window in WINDOWS]
        own[-1] = replace(own[-1], activation=last_activation)
        return TextTransformer(spec, stem, rngs, layer_specs=own)

    model, random = PureModel(build), np.random.default_rng(0)
    return model, {p: random.normal(0, 0.5, s.shape).astype("f4") for p, s in model.params.items()}


def by_numpy(weights, text, causal, bias=0.0):
    def norm(x, path):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[f"{path}/scale"]

    def linear(x, path):
        return x @ weights[f"{path}/kernel"] + weights[f"{path}/bias"]

    places = np.arange(len(text))
    behind = places[:, None] - places
    x = weights["stem/tokens/embedding"][text] + weights["stem/positions/embedding"][places]
    for layer, window in enumerate(WINDOWS):
        block = f"blocks/layers/{layer}"
        y = norm(x, f"{block}/attention_norm")
        q, k, v = (linear(y, f"{block}/attention/{name}") for name in ("query", "key", "value"))
        shares = np.exp(q.reshape(-1, 2, 4).swapaxes(0, 1) @ k.T / 2 + bias)
        shares *= (abs(behind) < (window or np.inf)) & ((behind >= 0) | (not causal))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, 8)
        x = x + linear(mixed, f"{block}/attention/output")
        y = linear(norm(x, f"{block}/mlp_norm"), f"{block}/mlp/up")
        x = x + linear(np.maximum(y, 0), f"{block}/mlp/down")
    return norm(x, "norm")


def held(model, weights, stacks):
    shapes = stacked(model.params, stacks)
    return {
        path: np.stack([weights[layer] for layer in layer_paths(path)]).reshape(like.shape)
        for path, like in shapes.items()
    }


@pytest.mark.parametrize("causal", [False, pytest.param(True, marks=pytest.mark.core)])
def test_each_layer_has_its_own_window_in_one_loop(causal):
    model, weights = tiny(causal)
    stacks = like_layers("blocks/layers", range(4), lambda prefix: model.layer_specs[prefix[:-1]])
    assert stacks == [Stack("blocks/layers", range(4))]
    actual = jax.jit(lambda w: model.module(w, Mode())(PACKED))(held(model, weights, stacks))
    expected = np.concatenate([by_numpy(weights, text, causal) for text in TEXTS])
    np.testing.assert_allclose(actual[0], expected, atol=1e-5)


def test_a_loop_over_unlike_layers_is_refused():
    model, weights = tiny(causal=True, last_activation="silu")
    with pytest.raises(ValueError, match="specs differ"):
        model.module(held(model, weights, [Stack("blocks/layers", range(2, 4))]), Mode())


def test_reads_get_their_own_windows_and_rows_of_the_bias():
    model, weights = tiny(causal=False)
    bias, reads = np.random.default_rng(1).normal(size=(1, 2, 12, 12)), np.array([[9, 0, 4]])

    @jax.jit
    def features(weights, bias):
        module = model.module(weights, Mode())
        context = AttentionContext(PACKED.segments, PACKED.positions, reads, bias=bias)
        return module.transform(module.stem(PACKED), context)

    own = bias[0, :, :7, :7], bias[0, :, 7:, 7:]
    whole = [by_numpy(weights, text, False, part) for text, part in zip(TEXTS, own, strict=True)]
    np.testing.assert_allclose(features(weights, bias), np.concatenate(whole)[reads], atol=1e-5)


@pytest.mark.product
@pytest.mark.parametrize("loop", [range(0), range(2), range(4)])
def test_the_cache_keeps_the_window_and_the_bias(loop):
    model, weights = tiny(causal=True)
    text, bias = TEXTS[0], np.random.default_rng(1).normal(size=(1, 2, 7, 7))

    def features(module, tokens, caches):
        own = jnp.asarray(bias)[:, :, tokens.positions[0]]
        own = own if isinstance(caches[0].event, Tick) else own[..., : tokens.ids.shape[1]]
        context = AttentionContext(*tokens[1:3], bias=own)
        return module.transform(module.stem(tokens), context, caches)

    stacks = [Stack("blocks/layers", loop)] if loop else []
    found = through_the_cache(model, held(model, weights, stacks), text, 4, features)
    np.testing.assert_allclose(found, by_numpy(weights, text, True, bias[0]), atol=1e-5)
