import numpy as np
import pytest

from jaxtrain.data.dataset import IGNORE
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.words import split_words
from jaxtrain.errors import UserError
from jaxtrain.training.suggest_task import main_text
from tests.data.encoders.helpers import (
    byte_level,
    needs_of,
    prepared,
    rows_of,
    source,
    wordpiece,
    write_csv,
    write_jsonl,
)

TEXTS = ["the fox", "", "the quick brown fox jumps over the lazy dog", "NA"]
LABELS = [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Great!<br /><br />Don't miss it...", ["great", "dont", "miss", "it"]),
        ("«Très» bien—ПРИВЕТ", ["très", "bien", "привет"]),
        ("नमस्ते दुनिया।", ["नमस्ते", "दुनिया"]),
        ("很好看。ok", ["很", "好", "看", "ok"]),
    ],
)
def test_words_in_any_script(text, words):
    assert split_words(text) == words


def test_the_vocabulary_is_the_most_frequent_words_of_train(tmp_path):
    path = write_csv(tmp_path / "a.csv", id=range(4), text=TEXTS, label=LABELS)
    needs = ModelNeeds("words", vocabulary=5)
    data = prepared(needs, path, max_length=4, validation=(["zebra zebra The"], [0]))
    assert rows_of(data.train) == [[2, 3], [1], [2, 1, 4, 3], [1]]
    assert rows_of(data.validation) == [[1, 1, 2]]
    assert (data.encoder.vocabulary_size, data.report.truncated_share) == (5, 0.25)
    data.encoder.save(tmp_path)
    assert rows_of(Encoder.load(tmp_path).encode(source(TEXTS), targets=False)[0]) == rows_of(
        data.train
    )


def test_several_text_columns_need_a_choice(tmp_path):
    texts = [f"one of several sentences {n}" for n in range(4)]
    path = write_csv(tmp_path / "a.csv", a=texts, b=texts, c=texts, label=LABELS)
    with pytest.raises(UserError, match=r"several text columns: a, b, c.*data\.inputs"):
        prepared("words", path)


@pytest.mark.core
def test_texts_match_transformers():
    data = prepared(needs_of(wordpiece()), (TEXTS, LABELS), max_length=12)
    assert rows_of(data.train) == wordpiece()(TEXTS, truncation=True, max_length=12)["input_ids"]
    assert data.report.truncated_share == 0.25


@pytest.mark.core
def test_pairs_match_transformers(tmp_path):
    seconds = TEXTS[2:] + TEXTS[:1] * 2
    path = write_csv(tmp_path / "a.csv", premise=TEXTS, hypothesis=seconds, label=LABELS)
    data = prepared(needs_of(wordpiece(), token_types=True), path, max_length=12)
    expected = wordpiece()(
        TEXTS, seconds, truncation=True, max_length=12, return_token_type_ids=True
    )
    assert rows_of(data.train) == expected["input_ids"]
    assert rows_of(data.train, "inputs+types") == expected["token_type_ids"]
    assert data.report.truncated_share == 0.5


@pytest.mark.parametrize("name", ["passage", "Document"])
@pytest.mark.parametrize(
    "queries", [["fox", "dog"] * 2, [f"{t} the lazy dog jumps" for t in TEXTS]]
)
def test_a_passage_follows_its_query(tmp_path, name, queries):
    passages = [f"the quick brown fox jumps over the lazy dog {text}" for text in TEXTS]
    path = write_csv(tmp_path / "a.csv", **{name: passages}, query=queries, label=LABELS)
    data = prepared(needs_of(wordpiece()), path)
    assert rows_of(data.train) == wordpiece()(queries, passages)["input_ids"]
    assert main_text(source(path), [name, "query"], []) == ["query", name]


def test_the_search_that_found_a_tweet_is_no_part_of_it(tmp_path):
    path = write_csv(tmp_path / "a.csv", query=["fox", "dog"] * 2, text=TEXTS, label=LABELS)
    assert prepared(needs_of(wordpiece()), path).encoder.input_names == ["text"]


def test_an_empty_text_gives_one_token():
    data = prepared(needs_of(byte_level()), (TEXTS, LABELS))
    assert rows_of(data.train)[1] == [byte_level().eos_token_id]


def test_max_length_follows_the_models_positions():
    for positions, length in ((64, 64), (8192, 1024)):
        needs = needs_of(wordpiece(), max_positions=positions)
        assert prepared(needs, (TEXTS, LABELS)).encoder.input_shape == (length,)
    with pytest.raises(UserError, match="only 8192 positions"):
        prepared(needs, (TEXTS, LABELS), max_length=9000)
    with pytest.raises(UserError, match="no room"):
        prepared(needs, (TEXTS, LABELS), max_length=2)


def test_tags_sit_on_each_words_first_token(tmp_path):
    (path := tmp_path / "a.conll").write_text("the\tO\ncat\tB-x\nfox\tI-x\n\ndog\tO\n")
    data = prepared(needs_of(wordpiece()), str(path), task="token_classification")
    assert data.encoder.labels == ["B-x", "I-x", "O"]
    assert rows_of(data.train)[0] == wordpiece()("the cat fox")["input_ids"]
    assert rows_of(data.train, "targets")[0] == [IGNORE, 2, 0, IGNORE, IGNORE, 1, IGNORE]
    assert rows_of(data.train, "inputs+word_starts") == [[0, 1, 1, 0, 0, 1, 0], [0, 1, 0]]


@pytest.mark.core
def test_a_byte_level_tokenizer_sees_a_space_before_each_word(tmp_path):
    rows = [{"tokens": ["the", "lazy", "dog"], "ner_tags": [0, 1, 2]}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    data = prepared(needs_of(byte_level()), path, task="token_classification")
    assert rows_of(data.train) == [byte_level()(" the lazy dog")["input_ids"]]


@pytest.mark.parametrize("seed", range(3))
def test_every_word_of_a_long_or_odd_sentence_is_kept(tmp_path, seed):
    rng, choices = np.random.default_rng(seed), ["the", "cat", "\u200b", "a" * 30, "", "a-b"]
    sentences = [rng.choice(choices, size).tolist() for size in (3, 40, 0, 1, 9)]
    rows = [{"tokens": s, "tags": rng.integers(3, size=len(s)).tolist()} for s in sentences]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    data = prepared(needs_of(wordpiece()), path, task="token_classification", max_length=8)
    tags = data.train.column("targets").values
    assert tags[tags != IGNORE].tolist() == [tag for row in rows for tag in row["tags"]]
    assert data.train.lengths().max() <= 8
    dataset = data.encoder.encode(source(path), targets=False)[0]
    starts = dataset.ragged("inputs+word_starts")
    assert np.array_equal(starts.values, tags != IGNORE)
    words = np.bincount(np.repeat(dataset.source_rows(), starts.lengths()), starts.values)
    assert words.tolist() == list(map(len, sentences))


def test_words_and_tags_must_be_as_many(tmp_path):
    rows = [{"tokens": ["a", "b"], "tags": ["x", "y"]}, {"tokens": ["a"], "tags": ["x", "y"]}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(UserError, match="line 2: there are 1 words but 2 tags"):
        prepared(needs_of(wordpiece()), path, task="token_classification")


@pytest.mark.parametrize(
    ("task", "columns"),
    [
        ("classification", ["text"]),
        ("classification", ["premise", "hypothesis"]),
        ("token_classification", ["tokens"]),
        ("masked_lm", ["text"]),
    ],
)
@pytest.mark.parametrize("foreign", [2, 300])
def test_rows_of_mostly_unknown_tokens_are_counted(tmp_path, caplog, task, columns, foreign):
    """They come after the first piece that is encoded, and a long sentence is several examples."""
    texts = ["the fox ไก่", "", "the dog"] * 200 + ["ไก่ ไข่ fox ไก่ ไข่ ไก่ ไก่"] * foreign
    labels = [" ".join("AB"[n % 2] for _ in text.split()) for n, text in enumerate(texts)]
    table = dict.fromkeys(columns, texts)
    if task == "token_classification":
        rows = [
            {"tokens": t.split(), "tags": tags.split()}
            for t, tags in zip(texts, labels, strict=True)
        ]
        train = write_jsonl(tmp_path / "all.jsonl", [row for row in rows if row["tokens"]])
    else:
        target = {} if task == "masked_lm" else {"label": "ab" * (len(texts) // 2)}
        train = write_csv(tmp_path / "all.csv", **table, **target, n=range(len(texts)))
    length, windows = (6, 2) if task == "token_classification" else (32, 1)
    data = prepared(needs_of(wordpiece()), train, task, max_length=length, validation=None)
    assert data.report.splits["train"].unreadable == {", ".join(columns): foreign * windows}
    assert ("not in the model's vocabulary" in caplog.text) == (foreign == 300)


def test_rows_of_mostly_unknown_words_are_counted(tmp_path, caplog):
    train = write_csv(tmp_path / "train.csv", text=["a good film", "a bad film"] * 2, label="abab")
    texts = ["ein guter Film", "ein schlechter Film", "a fine film", ""]
    test = write_csv(tmp_path / "test.csv", text=texts, label="abab")
    data = prepared(ModelNeeds("words", vocabulary=100), train, test=test, validation=None)
    assert {name: split.unreadable for name, split in data.report.splits.items()} == {
        "train": {},
        "test": {"text": 2},
    }
    assert "In 2 of 4 examples of test, most of the text (text) is not in" in caplog.text
