"""Batched generation against transformers, and against the model without a cache."""

import jax
import numpy as np
import pytest

from jaxtrain.errors import UserError
from jaxtrain.hardware.planner import peak_bytes
from jaxtrain.inference.forward import CutShortError
from jaxtrain.inference.schedule import NotFiniteError
from jaxtrain.models.built_in import gpt
from jaxtrain.models.generation import Sampler
from tests.hf import tiny

PROMPT = [5, 9, 200, 41, 7]
ENDS = range(0, tiny.VOCABULARY, 15)
"""So many that a random model's answers end at all sorts of lengths."""


def random_prompts(count, longest, seed=0):
    random = np.random.default_rng(seed)
    lengths = [1, longest, *random.integers(1, longest, count - 2)]
    return [random.integers(5, tiny.VOCABULARY, length).tolist() for length in lengths]


@pytest.fixture(scope="module")
def model():
    return tiny.filled(lambda rngs: gpt(tiny.VOCABULARY, 16, 16, 1, 2, 0.5, None, rngs))


@pytest.fixture(scope="module")
def writer(model):
    return tiny.writer(model)


@pytest.mark.product
@pytest.mark.parametrize(
    ("family", "hardware"),
    [("gpt2", {}), ("llama", {"devices": 8, "tensor_parallel": 2}), ("gemma2", {})],
)
def test_batched_greedy_tokens_equal_single_ones_and_transformers(
    tmp_path, monkeypatch, family, hardware
):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("jaxtrain.inference.generator._AMPLE_ROWS_ON_CPU", 2)  # Rows are reused.
    theirs = tiny.tiny_model(family, "causal_lm", tie_word_embeddings=False, eos_token_id=None)
    theirs.save_pretrained(tmp_path)
    prompts = random_prompts(20, 30)
    ids = torch.tensor([[0] * (30 - len(prompt)) + prompt for prompt in prompts])
    options = {"max_new_tokens": 34, "eos_token_id": list(ENDS), "pad_token_id": 0}
    rows = theirs.generate(ids, attention_mask=(ids > 0).long(), do_sample=False, **options)
    expected = [[token for token in row if token not in ENDS] for row in rows[:, 30:].tolist()]
    assert len(set(map(len, expected))) > 4 and max(map(len, expected)) == 34
    generator, weights = tiny.writer(tiny.load(tmp_path, "causal_lm"), ENDS, **hardware)
    assert generator(weights, prompts, 34) == expected
    assert [generator(weights, [prompt], 34)[0] for prompt in prompts[:5]] == expected[:5]


@pytest.mark.core
def test_the_cache_changes_nothing_and_stops_at_the_last_position(model, writer):
    generator, weights = writer
    prompts = random_prompts(100, 15)
    answers = generator(weights, prompts, 100)
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    assert set(map(len, texts)) == {16}
    likeliest = np.asarray(tiny.forward(model, tiny.padded(texts, 16))).argmax(-1).tolist()
    assert [row[len(p) - 1 : -1] for row, p in zip(likeliest, prompts, strict=True)] == answers
    assert generator(weights, [], 5) == [] and generator(weights, [PROMPT], 0) == [[]]


def test_sampling_follows_the_seed_and_not_the_batch_and_compiles_twice(model, caplog):
    generator, weights = tiny.writer(model)

    def sample(prompts, seed):
        return generator(weights, prompts, 8, Sampler(temperature=2.0), seed)

    with jax.log_compiles():
        first, short, again = sample([PROMPT, PROMPT[:2], PROMPT], 1)
        assert sample([PROMPT], 1) == [first] != sample([PROMPT], 2) == [again]
        assert sample([PROMPT[:2]], 1) == [short] and len(set(short)) > 3
    assert [caplog.text.count(f"Compiling jit({name})") for name in ("read", "write")] == [1, 1]


def test_a_few_long_prompts_get_a_shape_of_their_own():
    model = tiny.filled(lambda rngs: gpt(tiny.VOCABULARY, 256, 16, 1, 2, 0.0, None, rngs))
    (generator, weights), prompts = tiny.writer(model), [*random_prompts(300, 12), PROMPT * 40]
    names = [program.name for program in generator.programs(prompts, 4)]
    assert names[1::2] == ["generate, 1x256", "generate, 64x32"]
    assert generator(weights, prompts, 4)[-2:] == generator(weights, prompts[-2:], 4)


def test_the_last_answers_go_on_in_fewer_rows(caplog):
    model = tiny.filled(lambda rngs: gpt(tiny.VOCABULARY, 64, 16, 1, 2, 0.0, None, rngs))
    prompts = random_prompts(70, 60)
    generator, weights = tiny.writer(model)
    with jax.log_compiles():
        answers = generator(weights, prompts, 64)
    assert caplog.text.count("Compiling jit(write)") == 3
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    likeliest = np.asarray(tiny.forward(model, tiny.padded(texts, 64))).argmax(-1).tolist()
    assert [row[len(p) - 1 : -1] for row, p in zip(likeliest, prompts, strict=True)] == answers


def test_fewer_rows_are_taken_where_memory_is_short(model, writer):
    (ample, weights), prompts = writer, random_prompts(100, 15)
    limit = max(peak_bytes(each.compiled) for each in ample.programs(prompts, 100)) - 1
    tight, _ = tiny.writer(model, memory_limit=f"{limit}B")
    assert all(peak_bytes(each.compiled) <= limit for each in tight.programs(prompts, 100))
    assert tight(weights, prompts, 100) == ample(weights, prompts, 100)
    with pytest.raises(UserError, match=r"text of 8 tokens needs more.*max_new_tokens"):
        tiny.writer(model, memory_limit="10kB")[0](weights, [PROMPT], 3)


def test_it_heeds_a_stop_and_writes_nothing_from_outputs_that_are_not_finite(writer):
    generator, weights = writer
    with pytest.raises(CutShortError):
        generator(weights, [PROMPT], 5, must_stop=lambda: True)
    with pytest.raises(NotFiniteError):
        generator(jax.tree.map(lambda array: array * np.nan, weights), [PROMPT], 5)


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
def test_bad_requests_are_refused(writer, prompt, options, message):
    generator, weights = writer
    with pytest.raises(UserError, match=message):
        generator(weights, [PROMPT, prompt], 2, Sampler(**options))
