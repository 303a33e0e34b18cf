import signal
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from jaxtrain.hardware import attention as module
from jaxtrain.hardware import guard
from jaxtrain.hardware.attention import (
    attention,
    choose_kernel,
    kernel_fault,
    preferred_kernel,
    using_kernel,
)
from jaxtrain.hardware.sharding import make_mesh
from jaxtrain.models.attention import NO_WINDOW
from tests import stand_ins


def batch(rows, length, heads=4, key_heads=2, size=8, dtype=np.float32):
    """Queries, keys, values, and rows of three texts followed by padding."""
    random = np.random.default_rng(length)
    shapes = [(rows, length, count, size) for count in (heads, key_heads, key_heads)]
    ends = np.sort(random.integers(1, length, (rows, 3, 1)), axis=1)
    segments = (1 + (np.arange(length) >= ends).sum(1)) % 4
    return [random.normal(size=shape).astype(dtype) for shape in shapes], segments.astype(np.int32)


def ours(segments, causal, window=None, **options):
    def attend(query, key, value, bias=None, query_segments=segments):
        ids = {"query_segments": query_segments, "key_segments": segments}
        return attention(
            query, key, value, causal=causal, window=window, bias=bias, **ids, **options
        )

    return attend


def by_numpy(segments, causal, window, inputs):
    """What `both_passes` should give, in float64. A fourth input is the bias."""
    query, key, value, *bias = (x.astype(np.float64) for x in inputs)
    group, scale = query.shape[2] // key.shape[2], query.shape[3] ** -0.5
    q, k, v = (x.swapaxes(1, 2) for x in (query, key.repeat(group, 2), value.repeat(group, 2)))
    same_text = segments[:, :, None] == segments[:, None, :]
    positions = np.tril(same_text, -1).sum(-1)
    behind = positions[:, :, None] - positions[:, None, :]
    visible = same_text & (abs(behind) < (window or np.inf)) & ((behind >= 0) | (not causal))
    weights = np.exp(q @ k.mT * scale + sum(bias)) * visible[:, None]
    weights /= weights.sum(-1, keepdims=True)

    d_output = np.random.default_rng(1).normal(size=query.shape).swapaxes(1, 2)
    d_weights = d_output @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    by_head = weights @ v, d_scores @ k * scale, d_scores.mT @ q * scale, weights.mT @ d_output
    results = [x.swapaxes(1, 2) for x in by_head]
    results[2:] = [x.reshape(*key.shape[:3], group, -1).sum(3) for x in results[2:]]
    shared = [tuple(axis for axis in (0, 1) if x.shape[axis] == 1) for x in bias]
    return results + [d_scores.sum(axes, keepdims=True) for axes in shared]


def random_bias(*shape):
    return np.random.default_rng(2).normal(size=shape).astype(np.float32)


def reference(segments, causal, scale=None):
    mask = segments[:, None, :, None] == segments[:, None, None, :]
    return partial(jax.nn.dot_product_attention, mask=mask, is_causal=causal, scale=scale)


def both_passes(function, inputs):
    @jax.jit
    def run(*inputs):
        output, backward = jax.vjp(function, *inputs)
        cotangent = np.random.default_rng(1).normal(size=output.shape).astype(output.dtype)
        return output, *backward(cotangent)

    return [np.asarray(result, np.float32) for result in run(*inputs)]


def assert_same(actual, expected, tolerance=2e-5):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=tolerance, rtol=tolerance, equal_nan=False)


@pytest.mark.parametrize(
    ("length", "causal"),
    [(9, False), pytest.param(300, True, marks=pytest.mark.core), (1030, True), (1030, False)],
)
def test_values_and_gradients_match_jax(length, causal):
    inputs, segments = batch(2 if length < 1000 else 1, length)
    assert_same(
        both_passes(ours(segments, causal, scale=0.3), inputs),
        both_passes(reference(segments, causal, scale=0.3), inputs),
    )


@pytest.mark.product
@pytest.mark.parametrize(
    ("length", "causal", "window", "bias"),
    [
        (9, True, 1, None),
        (9, False, 8, None),
        (9, False, None, (2, 1)),
        (9, True, None, (1, 1)),
        pytest.param(300, False, 7, (1, 4), marks=pytest.mark.core),
        (300, True, 40, (2, 4)),
        (1030, False, 100, (1, 4)),
    ],
)
def test_windows_and_biases_match_numpy(length, causal, window, bias):
    inputs, segments = batch(2, length)
    segments[0] = 1  # One text that crosses every block.
    inputs += [random_bias(*bias, length, length)] if bias else []
    actual = both_passes(ours(segments, causal, window), inputs)
    assert_same(actual, by_numpy(segments, causal, window, inputs))


@pytest.mark.parametrize("causal", [False, True])
def test_a_few_queries_have_their_own_windows_and_biases(causal):
    (query, key, value), segments = batch(2, 12)
    segments[0], bias = 1, random_bias(2, 4, 12, 12)
    index, row = np.array([[0, 7, 3], [11, 2, 2]]), np.arange(2)[:, None]
    few = jax.jit(ours(segments, causal, 3, query_index=index))
    own_bias = np.take_along_axis(bias, index[:, None, :, None], axis=2)
    actual = few(query[row, index], key, value, own_bias, segments[row, index])
    whole, *_ = by_numpy(segments, causal, 3, [query, key, value, bias])
    assert_same([actual], [whole[row, index]])


def test_a_window_skips_the_keys_out_of_reach():
    inputs, segments = batch(1, 2048, size=64)
    flops = [
        jax.jit(ours(segments, False, window)).lower(*inputs).cost_analysis()["flops"]
        for window in (65, None)
    ]
    assert flops[0] / flops[1] == pytest.approx((4 * 512 + 6 * 64) / (4 * 2048), abs=0.01)


@pytest.mark.parametrize("causal", [False, True])
def test_a_few_queries_give_those_rows_of_the_whole(causal):
    (query, key, value), segments = batch(2, 12)
    index, row = np.array([[0, 7, 3], [11, 2, 2]]), np.arange(2)[:, None]
    few = ours(segments, causal, query_index=index)
    few = partial(few, query_segments=segments[row, index])
    whole = jax.jit(reference(segments, causal))(query, key, value)
    assert_same([jax.jit(few)(query[row, index], key, value)], [np.asarray(whole)[row, index]])


def test_a_query_that_sees_no_key_gives_zeros():
    inputs, _ = batch(1, 6)
    blind = partial(ours(np.ones((1, 6), int), True), query_segments=np.zeros((1, 6), int))
    assert not any(result.any() for result in both_passes(blind, inputs))


def test_scores_beyond_float16_do_not_overflow():
    inputs, segments = batch(1, 16, dtype=np.float16)
    inputs[0] *= 300
    inputs[1] *= 300
    exact = jax.jit(reference(segments, False))(*[x.astype(np.float32) for x in inputs])
    output = jax.jit(ours(segments, False))(*inputs)
    assert output.dtype == jnp.float16
    assert_same([output], [exact], 2e-3)


@pytest.mark.parametrize("length", [32, 1030])
def test_dropout_drops_weights_and_the_backward_pass_drops_the_same(length):
    (query, key, value), _ = batch(1, length, heads=1, key_heads=1, size=length)
    segments = np.ones((1, length), np.int32)
    dropping = ours(segments, False, dropout_rate=0.25, dropout_key=jax.random.key(0))
    # With the identity for values, the output is the weights themselves.
    weights = np.asarray(jax.jit(dropping)(query, key, np.eye(length)[None, :, None]))[0, :, 0]
    kept = weights > 0
    assert kept.mean() == pytest.approx(0.75, abs=2 / length)
    assert len(np.unique(kept, axis=0)) == length

    def plain(query, key, value, bias):
        scores = query[0, :, 0] @ key[0, :, 0].T / length**0.5 + bias[0, 0]
        return (jax.nn.softmax(scores) * kept / 0.75 @ value[0, :, 0])[None, :, None]

    inputs = query, key, value, random_bias(1, 1, length, length)
    assert_same(both_passes(dropping, inputs), both_passes(plain, inputs))


def test_long_rows_store_no_scores_and_skip_masked_blocks():
    inputs, segments = batch(1, 2048, size=64)
    stored = jax.eval_shape(lambda *x: jax.vjp(ours(segments, True), *x)[1], *inputs)
    assert sum(leaf.size for leaf in jax.tree.leaves(stored)) < 4 * 2048**2 / 4
    flops = [
        jax.jit(ours(segments, causal)).lower(*inputs).cost_analysis()["flops"]
        for causal in (True, False)
    ]
    assert flops[0] / flops[1] == pytest.approx(10 / 16, abs=0.01)


@pytest.mark.product
@pytest.mark.parametrize(
    ("causal", "length", "count"),
    [pytest.param(True, 384, 4, marks=pytest.mark.core), (False, 128, 1)],
)
def test_splash_matches_jax_in_interpret_mode(causal, length, count):
    inputs, segments = batch(2, length, size=64)
    with using_kernel("splash", make_mesh(jax.devices()[:count], min(count, 2))):
        assert "pallas_call" in str(jax.make_jaxpr(ours(segments, causal))(*inputs))
        actual = both_passes(ours(segments, causal), inputs)
    assert_same(actual, both_passes(reference(segments, causal), inputs))


@pytest.mark.parametrize("causal", [pytest.param(True, marks=pytest.mark.core), False])
def test_splash_honours_a_window(causal):
    inputs, segments = batch(2, 640, heads=2, key_heads=1, size=64)  # Five blocks of 128.
    segments[0] = 1
    with using_kernel("splash", make_mesh(jax.devices()[:1])):
        traced = str(jax.make_jaxpr(ours(segments, causal, 100))(*inputs))
        actual = both_passes(ours(segments, causal, 100), inputs)
    assert "pallas_call" in traced
    assert_same(actual, by_numpy(segments, causal, 100, inputs))


@pytest.mark.product
@pytest.mark.parametrize(("kernel", "length"), [("xla", 1030), ("splash", 256)])
def test_a_soft_cap_and_a_window_that_is_traced(kernel, length):
    inputs, segments = batch(1, length, heads=2, key_heads=1, size=64)
    ids, behind = {"query_segments": segments, "key_segments": segments}, np.arange(length)
    behind = behind[:, None] - behind

    def capped(window, *inputs):
        mask = {"causal": True, "window": window, "windows": (20, NO_WINDOW)}
        return attention(*inputs, **mask, soft_cap=1.5, scale=0.2, **ids)

    def plain(window, query, key, value):
        scores = 1.5 * jnp.tanh(jnp.einsum("rqhd,rkd->rhqk", query, key[:, :, 0]) * 0.2 / 1.5)
        visible = (segments == segments.T) & (behind >= 0) & (behind < window)
        return jnp.einsum("rhqk,rkd->rqhd", jax.nn.softmax(scores, where=visible), value[:, :, 0])

    def each_window(function):
        windows = jnp.int32([20, NO_WINDOW])
        return lambda *inputs: jax.lax.map(lambda window: function(window, *inputs), windows)

    with using_kernel(kernel, make_mesh(jax.devices()[:1])):
        traced = str(jax.make_jaxpr(each_window(capped))(*inputs))
        actual = both_passes(each_window(capped), inputs)
    assert traced.count("pallas_call") == (2 if kernel == "splash" else 0)
    assert_same(actual, both_passes(each_window(plain), inputs))


@pytest.mark.parametrize(
    ("size", "options", "lack"),
    [(8, {"soft_cap": 50.0}, "a soft cap on the scores"), (256, {}, "heads of width 256")],
)
def test_what_cudnn_lacks_stays_with_xla_and_is_named(size, options, lack):
    inputs, segments = batch(1, 16, size=size, dtype=jnp.bfloat16)
    plain = str(jax.make_jaxpr(ours(segments, True, **options))(*inputs))
    with using_kernel("cudnn", make_mesh(jax.devices()[:1])) as obstacles:
        assert str(jax.make_jaxpr(ours(segments, True, **options))(*inputs)) == plain
    assert obstacles == {lack}


@pytest.mark.parametrize("kernel", ["splash", "cudnn"])
def test_a_bias_stays_with_xla(kernel):
    inputs, segments = batch(2, 128, dtype=jnp.bfloat16)
    inputs.append(random_bias(1, 4, 128, 128))
    plain = str(jax.make_jaxpr(ours(segments, True))(*inputs))
    with using_kernel(kernel, make_mesh(jax.devices()[:2])):
        assert str(jax.make_jaxpr(ours(segments, True))(*inputs)) == plain


@pytest.mark.parametrize("kernel", ["splash", "cudnn"])
@pytest.mark.parametrize(
    ("rows", "length", "options"),
    [
        (2, 128, {"dropout_rate": 0.1, "dropout_key": np.uint32([0, 1])}),
        (2, 128, {"query_index": np.zeros((2, 128), np.int32)}),
        (2, 127, {}),
        (3, 128, {}),
    ],
)
def test_calls_that_a_kernel_cannot_honour_stay_with_xla(kernel, rows, length, options):
    inputs, segments = batch(rows, length, dtype=jnp.bfloat16)
    plain = str(jax.make_jaxpr(ours(segments, True, **options))(*inputs))
    with using_kernel(kernel, make_mesh(jax.devices()[:2])):
        assert str(jax.make_jaxpr(ours(segments, True, **options))(*inputs)) == plain


def test_changing_the_kernel_traces_again():
    inputs, segments = batch(1, 128)
    function = jax.jit(ours(segments, True))
    assert "pallas_call" not in str(function.trace(*inputs).jaxpr)
    with using_kernel("splash", make_mesh(jax.devices()[:1])):
        assert "pallas_call" in str(function.trace(*inputs).jaxpr)


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 3), (False, 3)])
def test_cudnn_is_handed_every_mask(monkeypatch, causal, window):
    """There is no cuDNN here, so JAX's XLA implementation takes the same arguments."""
    inputs, segments = batch(2, 16, dtype=jnp.bfloat16)
    expected = both_passes(ours(segments, causal, window, scale=0.2), inputs)
    real, asked = jax.nn.dot_product_attention, []

    def stand_in(*arrays, implementation, **options):
        asked.append(implementation)
        return real(*[x.astype(np.float32) for x in arrays], **options).astype(jnp.bfloat16)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    with using_kernel("cudnn", make_mesh(jax.devices()[:4], 2)):
        assert_same(both_passes(ours(segments, causal, window, scale=0.2), inputs), expected, 0.03)
    assert asked == ["cudnn"]


@pytest.mark.core
def test_the_xla_path_lowers_for_cuda_with_16_bit_products():
    inputs, segments = batch(1, 16, dtype=np.float16)
    gradient = jax.grad(lambda *x: ours(segments, True)(*x).sum(), (0, 1, 2))
    text = export.export(jax.jit(gradient), platforms=["cuda"])(*inputs).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) == 6
    assert all(line.split("->")[0].count("xf16>") == 2 for line in products)


@pytest.mark.parametrize(
    ("platform", "capability", "precision", "kernel"),
    [
        ("tpu", None, "bfloat16", "splash"),
        ("tpu", None, "float32", "xla"),
        ("gpu", "8.0", "bfloat16", "cudnn"),
        ("gpu", "8.0", "float32", "xla"),
        ("gpu", "7.5", "float16", "xla"),
        ("cpu", None, "bfloat16", "xla"),
    ],
)
def test_preferred_kernel(platform, capability, precision, kernel):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert preferred_kernel([device], precision) == kernel


def test_the_check_passes_splash_and_catches_a_kernel_that_ignores_segments(monkeypatch):
    device = jax.devices()[0]
    assert kernel_fault("splash", device, "bfloat16") is None

    def without_segments(kernel, mesh, inputs, *_):
        with using_kernel("xla", mesh):
            return ours(jnp.ones_like(inputs.key_segments), True)(*inputs[:3])

    monkeypatch.setattr(module, "fused_attention", without_segments)
    assert "differ" in kernel_fault("splash", device, "bfloat16")


def test_a_kernel_that_fails_falls_back_with_one_line(monkeypatch, caplog):
    monkeypatch.setattr(module, "preferred_kernel", lambda *_: "cudnn")
    assert choose_kernel(jax.devices("cpu"), "bfloat16") == "xla"
    (line,) = caplog.messages
    assert "cudnn kernel failed" in line and "\n" not in line


def test_a_kernel_that_hangs_falls_back(tmp_path, monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path))
    monkeypatch.setattr(guard, "GUARDED_SECONDS", 0.1)
    monkeypatch.setattr(module, "preferred_kernel", lambda *_: "splash")
    monkeypatch.setattr(module, "kernel_trial", lambda *_: (release.wait, []))
    assert choose_kernel(jax.devices("cpu"), "bfloat16") == "xla"
    release.set()
    (line,) = caplog.messages
    assert "no answer" in line


CRASHING_KERNEL = f"""
import jax
from jaxtrain.hardware import attention

def crash(*_): {stand_ins.SEGFAULT}

attention.preferred_kernel, attention.fused_attention = lambda *_: "splash", crash
attention.choose_kernel(jax.devices("cpu"), "bfloat16")
"""


def test_a_kernel_that_crashed_is_not_tried_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", CRASHING_KERNEL]).returncode == -signal.SIGSEGV
    monkeypatch.setattr(module, "preferred_kernel", lambda *_: "splash")
    assert choose_kernel(jax.devices("cpu"), "bfloat16") == "xla"
    (line,) = caplog.messages
    assert f"delete {tmp_path}" in line
