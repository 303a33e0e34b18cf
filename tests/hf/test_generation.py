"""Cached generation against transformers, and against the model without a cache."""

import jax
import numpy as np
import pytest

from jaxtrain.errors import UserError
from jaxtrain.models.generation import Sampler, generate
from jaxtrain.models.gpt import gpt
from tests.hf import tiny

PROMPT = [5, 9, 200, 41, 7]


@pytest.fixture(scope="module")
def model():
    return tiny.filled(lambda rngs: gpt(tiny.VOCABULARY, 16, 16, 1, 2, 0.5, None, rngs))


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_greedy_tokens_equal_those_of_transformers(tmp_path, family):
    torch = pytest.importorskip("torch")
    theirs = tiny.tiny_model(family, "causal_lm", tie_word_embeddings=False, eos_token_id=None)
    theirs.save_pretrained(tmp_path)
    expected = theirs.generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False)
    expected = expected[0, len(PROMPT) :].tolist()
    assert len(set(expected)) > 3
    ours = tiny.load(tmp_path, "causal_lm")
    assert generate(ours, PROMPT, max_new_tokens=20, end_ids=[]) == expected
    stopped = generate(ours, PROMPT, max_new_tokens=20, end_ids=[expected[6]])
    assert stopped == expected[: expected.index(expected[6])]


@pytest.mark.core
def test_the_cache_changes_nothing_and_stops_at_the_last_position(model, caplog):
    model.train()
    tokens = generate(model, PROMPT, max_new_tokens=100, end_ids=[])
    assert not model.backbone.stem.dropout.deterministic
    assert len(tokens) == 11
    assert "room for 11 new tokens" in caplog.text
    model.eval()
    logits = np.asarray(tiny.forward(model, tiny.padded([PROMPT + tokens], 16)))
    assert logits[0, len(PROMPT) - 1 : -1].argmax(-1).tolist() == tokens


def test_sampling_follows_the_seed_and_compiles_twice(model, caplog):
    def sample(prompt, seed):
        return generate(model, prompt, max_new_tokens=8, end_ids=[], temperature=2.0, seed=seed)

    with jax.log_compiles():
        assert sample(PROMPT, 1) == sample(PROMPT, 1) != sample(PROMPT, 2)
        assert len(set(sample(PROMPT[:2], 1))) > 3
    assert caplog.text.count("Compiling jit(advance)") == 2


@pytest.mark.parametrize(("top_k", "top_p"), [(5, None), (None, 0.6), (9, 0.8), (999, 1e-6)])
def test_narrowing_equals_that_of_transformers(top_k, top_p):
    torch = pytest.importorskip("torch")
    import transformers

    logits = np.random.default_rng(0).normal(size=(20, 50)).astype(np.float32)
    expected = torch.tensor(logits) / 0.7
    if top_k:
        expected = transformers.TopKLogitsWarper(top_k)(None, expected)
    if top_p:
        expected = transformers.TopPLogitsWarper(top_p)(None, expected)
    actual = tiny.quick_jit(jax.vmap(Sampler(0.7, top_k, top_p).narrow))(logits)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "1 to 15 tokens"),
        ([1] * 16, {}, "1 to 15 tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 0}, "top_p"),
    ],
)
def test_bad_requests_are_refused(model, prompt, options, message):
    with pytest.raises(UserError, match=message):
        generate(model, prompt, max_new_tokens=2, end_ids=[], **options)
