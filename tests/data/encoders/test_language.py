from itertools import groupby

import pytest

from jaxtrain.data.dataset import IGNORE
from jaxtrain.data.encoders import language
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import (
    CHATML,
    byte_level,
    needs_of,
    prepared,
    prompt_ids,
    rows_of,
    wordpiece,
    write_jsonl,
)

PROSE = "".join(f"the quick brown fox {n}\n\n  jumps över the lazy dog. " for n in range(30))
# As Qwen3's does, this adds an empty thought to the last answer, and to no earlier one.
REWRITING = CHATML.replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'assistant' %}<think/>{% endif %}{{ m.content }}",
)


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def scored(tokenizer, targets):
    runs = groupby(targets, key=lambda token: token != IGNORE)
    return [tokenizer.decode(list(run)) for is_scored, run in runs if is_scored]


@pytest.fixture
def prose(tmp_path):
    (path := tmp_path / "a.txt").write_text(PROSE, encoding="utf-8")
    return str(path)


@pytest.mark.core
def test_blocks_join_to_the_whole_text(prose, monkeypatch):
    monkeypatch.setattr(language, "_PASSAGE", 50)
    data = prepared(needs_of(byte_level()), prose, task="causal_lm", max_length=32)
    blocks = rows_of(data.train)
    assert [token for block in blocks for token in block] == byte_level()(PROSE)["input_ids"]
    assert {len(block) for block in blocks[:-1]} == {32}
    assert rows_of(data.train, "targets") == [[IGNORE, *block[1:]] for block in blocks]


def test_plain_text_is_split_by_blocks(prose):
    needs, options = needs_of(byte_level()), {"task": "causal_lm", "max_length": 16}
    whole, data = (
        prepared(needs, prose, **options),
        prepared(needs, prose, validation=0.2, **options),
    )
    assert len(data.validation) == round(0.2 * len(whole.train))
    assert sorted(rows_of(data.train) + rows_of(data.validation)) == sorted(rows_of(whole.train))
    assert len(prepared(needs, prose, limit=5, **options).train) == 5


def test_each_split_of_a_plain_text_counts_only_its_own_truncated_rows(tmp_path):
    (path := tmp_path / "long.txt").write_text("the quick brown fox\n" * 15_000)
    data = prepared("anything", str(path), task="custom", validation=0.2, max_length=2)
    assert [split.truncated_share for split in data.report.splits.values()] == [1, 1]


def test_masked_blocks_have_special_tokens_and_no_targets(prose):
    data = prepared(needs_of(wordpiece()), prose, task="masked_lm", max_length=16)
    assert {(row[0], row[-1]) for row in rows_of(data.train)} == {(2, 3)}
    assert (list(data.train.columns), data.train.lengths().max()) == (["inputs"], 16)
    tokens = data.encoder.inputs.tokens
    assert (tokens.mask_id, tokens.special_ids) == (4, [0, 1, 2, 3, 4])
    with pytest.raises(UserError, match="mask token"):
        prepared(needs_of(byte_level()), prose, task="masked_lm")


@pytest.mark.core
def test_a_learned_tokenizer_is_saved_and_loses_nothing(prose, tmp_path):
    data = prepared(ModelNeeds("subwords", vocabulary=280), prose, task="causal_lm", max_length=50)
    data.encoder.save(tmp_path)
    encoder = Encoder.load(tmp_path)
    assert encoder.vocabulary_size == encoder.outputs == 280
    assert encoder.inputs.tokens.backend.decode(data.train.column("inputs").values) == PROSE
    assert (
        encoder.inputs.tokens.backend.decode(prompt_ids(encoder, "unseen 字") + encoder.end_ids)
        == "unseen 字"
    )


def test_a_document_ends_with_a_learned_end_of_text_unless_it_is_cut():
    tokenizer = byte_level()
    assert tokenizer.pad_token is None
    data = prepared(
        needs_of(tokenizer), ["the fox", "the dog " * 9], task="causal_lm", max_length=8
    )
    short, long = rows_of(data.train, "targets")
    assert scored(tokenizer, short) == [" fox<|eos|>"]
    assert len(long) == 8 and tokenizer.eos_token_id not in long


def test_only_the_completion_is_scored(tmp_path):
    rows = [{"prompt": "the quick", "completion": " fox"}, {"prompt": "a", "completion": "b" * 40}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    data = prepared(needs_of(byte_level()), path, task="causal_lm", max_length=16)
    assert rows_of(data.train) == [byte_level()("the quick fox<|eos|>")["input_ids"]]
    assert scored(byte_level(), rows_of(data.train, "targets")[0]) == [" fox<|eos|>"]
    assert data.report.splits["train"].dropped_rows == {language.CUT_OFF: 1}


@pytest.mark.core
@pytest.mark.parametrize(("template", "last"), [(CHATML, "dog"), (REWRITING, "<think/>dog")])
def test_only_the_assistant_is_scored(tmp_path, template, last):
    tokenizer, turns = byte_level(template), chat("fox", "fox é", "dog", "dog")
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}])
    data = prepared(needs_of(tokenizer), path, task="causal_lm")
    assert rows_of(data.train) == [tokenizer.apply_chat_template(turns)["input_ids"]]
    (targets,) = rows_of(data.train, "targets")
    assert scored(tokenizer, targets) == ["fox é<|end|>", f"{last}<|end|>"]

    data.encoder.save(tmp_path)
    encoder = Encoder.load(tmp_path, lambda: tokenizer)
    asked = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
    assert prompt_ids(encoder, "fox") == asked
    assert tokenizer.convert_ids_to_tokens(encoder.end_ids) == ["<|eos|>", "<|end|>"]


def test_a_chat_whose_answer_is_cut_off_is_dropped_and_counted(tmp_path):
    rows = [{"messages": t} for t in (chat("fox", "dog"), chat("fox", "dog " * 30), chat("fox"))]
    path, needs = write_jsonl(tmp_path / "a.jsonl", rows), needs_of(byte_level(CHATML))
    data = prepared(needs, path, task="causal_lm", max_length=24)
    assert len(data.train) == 1
    assert f"Dropped rows in train: 1 ({language.CUT_OFF})" in data.report.lines()
    with pytest.raises(UserError, match=r"no examples.*max_length"):
        prepared(needs, path, task="causal_lm", max_length=4)


def test_a_bad_chat_is_explained(tmp_path):
    rows = [{"messages": chat("fox", "dog")}, {"messages": [{"role": "user"}]}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(UserError, match=r"line 2.*role and content"):
        prepared(needs_of(byte_level(CHATML)), path, task="causal_lm")
