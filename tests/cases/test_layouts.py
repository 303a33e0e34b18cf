"""Layouts of well-known data sets, which must not be taken for another task."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import jaxtrain
from jaxtrain.data.encoders.labels import likely_separator
from jaxtrain.data.encoders.turns import find_form
from jaxtrain.data.sources.cells import parse_literal
from jaxtrain.data.sources.word_rows import in_sentences
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError
from tests.cases.test_labels import initialised
from tests.data.encoders.helpers import (
    needs_of,
    prepared,
    rows_of,
    source,
    wordpiece,
    write_csv,
    write_jsonl,
)
from tests.data.sources.reading import contents
from tests.run.runs import train

pd = pytest.importorskip("pandas")

WORDS = [["Ann", "left"], ["the", "NA", "film"], ["Bob"], ["a", "Ann"]] * 3
TAGS = [["B-PER", "O"], ["O", "B-ORG", "O"], ["B-PER"], ["O", "B-PER"]] * 3
BY_WORD = [
    (sentence, place, *pair)
    for sentence, both in enumerate(zip(WORDS, TAGS, strict=True))
    for place, pair in enumerate(zip(*both, strict=True))
]


def tagged(path, **data):
    found = prepared(needs_of(wordpiece()), path, "token_classification", **data)
    return found.encoder.labels, rows_of(found.train), rows_of(found.train, "targets")


def chats(path):
    form = find_form(table := source(path))
    return [chat for rows in read(table, form.columns) for chat in form.read(rows)]


@pytest.mark.parametrize(
    "text",
    [
        "Sentence #,Word,Tag\n"
        + "".join(f"{f'Sentence: {s}' * (not p)},{w},{t}\n" for s, p, w, t in BY_WORD),
        "sent_id,token,tag\n" + "".join(f"{'NA' if p else s},{w},{t}\n" for s, p, w, t in BY_WORD),
        "sentence_id,words,labels\n" + "".join(f"{s},{w},{t}\n" for s, _, w, t in BY_WORD),
        "id\tword\ttag\n"
        + "".join("\n" * bool(s and not p) + f"s{s}\t{w}\t{t}\n" for s, p, w, t in BY_WORD),
        "Sentence,Tag\n"
        + "".join(f'{" ".join(w)},"{t}"\n' for w, t in zip(WORDS, TAGS, strict=True)),
    ],
    ids=["kaggle", "from R", "simpletransformers", "conll", "sentences"],
)
def test_tagged_words_are_the_same_sentences_in_any_layout(cli, text):
    path = Path("words.tsv" if "\t" in text else "words.csv")
    path.write_text(text)
    write_jsonl(
        Path("lists.jsonl"), [{"tokens": w, "tags": t} for w, t in zip(WORDS, TAGS, strict=True)]
    )
    config = initialised(cli, path)
    assert config["task"] == "token_classification"
    assert tagged(path, target=config["data"]["target"]) == tagged("lists.jsonl")


def test_words_with_a_quantity_each_stay_rows(cli):
    sentences, _, words, _ = zip(*BY_WORD, strict=True)
    seconds = np.random.default_rng(0).random(len(words))
    write_csv(Path("gaze.csv"), sentence_id=sentences, word=words, label=seconds)
    assert initialised(cli, "gaze.csv")["task"] == "regression"


def test_a_word_that_is_given_with_its_sentence_is_classified(cli):
    ids, _, words, tags = zip(*BY_WORD, strict=True)
    texts = [f"this is the whole of sentence number {each}, " * 3 for each in ids]
    write_csv(Path("a.csv"), sentence_id=ids, sentence=texts, word=words, label=tags)
    assert initialised(cli, "a.csv")["task"] == "classification"


def test_one_repeated_id_does_not_make_words_into_sentences(cli):
    rows = "".join(f"{max(i, 1)},w{i % 7},{'easy' if i % 3 else 'hard'}\n" for i in range(60))
    Path("a.csv").write_text("sentence_id,word,label\n" + rows)
    assert initialised(cli, "a.csv")["task"] == "classification"


def test_a_few_words_are_grouped_too_but_not_shuffled_ones():
    few = {"sentence_id": [1, 1, 2, 3], "word": ["in", "New York", "Yes", "No"]}
    assert contents(in_sentences(source(few)))["word"] == [["in", "New York"], ["Yes"], ["No"]]
    shuffled = source({"sentence_id": [1, 2, 2, 1, 3, 1], "word": [*"abcdef"]})
    assert in_sentences(shuffled) is shuffled


def test_lists_without_spaces_are_not_words():
    compact = ([json.dumps(c, separators=(",", ":")) for c in each] for each in (WORDS, TAGS))
    columns = dict(zip(("tokens", "tags"), compact, strict=True))
    with_ids = write_csv(Path("a.csv"), sentence_id=[0] * len(WORDS), **columns)
    assert tagged(with_ids) == tagged(write_csv(Path("b.csv"), **columns))


def test_a_model_predicts_from_the_ids_that_it_trained_on():
    Path("pictures").mkdir()
    for index in range(8):
        Image.new("L", (4, 4), 255 * (index % 2)).save(f"pictures/{index}.png")
    write_csv(Path("a.csv"), id=range(8), photo=[1, 3, 0, 2, 5, 7, 4, 6], label=[0, 1] * 4)
    data = {"train": "a.csv", "images": "pictures", "inputs": ["id"]}
    train("run", {"data": data, "training.steps": 20, "optimizer.learning_rate": 0.05})
    assert jaxtrain.load("run").predict("a.csv").tolist() == [0, 1] * 4


@pytest.mark.parametrize("cell", ["parse, render", ["parse", "render"]])
def test_a_column_of_functions_may_hold_no_tools(cell):
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Well"}]
    write_jsonl(Path("a.jsonl"), [{"messages": turns, "functions": cell}])
    assert chats("a.jsonl")[0].tools is None


def test_words_without_their_sentences_get_a_warning(caplog):
    _, _, words, tags = zip(*BY_WORD, strict=True)
    tagged(write_csv(Path("a.csv"), word=words, tag=tags))
    assert "each row is one word" in caplog.text


def test_conll_reads_the_column_that_is_named():
    Path("a.conll").write_text("Ann the B-PER\nleft film O\n")
    Path("b.conll").write_text("the B-PER\nfilm O\n")
    assert tagged("a.conll", inputs=["column_2"]) == tagged("b.conll") != tagged("a.conll")


@pytest.mark.parametrize("spans", [[[0, 3, "PER"]], [{"start": 0, "end": 3, "labels": ["PER"]}]])
@pytest.mark.parametrize("task", ["classification", "token_classification"])
def test_spans_are_not_labels(spans, task):
    write_jsonl(Path("a.jsonl"), [{"text": "Ann left", "label": each} for each in ([], spans)])
    write_csv(Path("a.csv"), text=["Ann left"] * 2, label=["[]", json.dumps(spans)])
    for path in ("a.jsonl", "a.csv"):
        with pytest.raises(UserError, match=r"line [23]: .* Spans are not read"):
            prepared(needs_of(wordpiece()), path, task)


@pytest.mark.parametrize(
    "answers",
    [
        {"answer_text": ["film"], "answer_start": [15]},
        {"text": ["film"], "answer_start": [15]},
        {"answers": [str({"text": ["film"], "answer_start": [15]})]},
        {"answers": [str({"text": np.array(["film"], object), "answer_start": np.int32([15])})]},
    ],
)
def test_answers_in_a_csv_file_are_spans(cli, answers):
    asked = {"question": ["what"], "context": ["the film and a film"]}
    write_csv(Path("a.csv"), **{name: cells * 9 for name, cells in (asked | answers).items()})
    assert initialised(cli, "a.csv")["task"] == "question_answering"
    data = prepared(needs_of(wordpiece()), "a.csv", "question_answering")
    first = np.flatnonzero(np.array(rows_of(data.train, "targets")[0]) >= 0)
    assert rows_of(data.train, "inputs+starts")[0][first.item()] == 15


@pytest.mark.parametrize("seed", range(5))
def test_objects_are_read_back_as_numpy_prints_them(seed):
    random, pieces = np.random.default_rng(seed), ["} {", "array(", ", dtype=a)", "'", '"', "\n"]
    texts = ["".join(random.choice(pieces, 4)) for _ in range(6)]
    turns = [{"role": "user", "content": text, "ids": [1, 2]} for text in texts]
    printed = str(np.array([turn | {"ids": np.int32(turn["ids"])} for turn in turns]))
    assert parse_literal(printed) == turns


def test_a_chat_that_is_cut_short_is_not_an_answers_text():
    write_csv(Path("a.csv"), prompt=["Hi"], response=["[{'role': 'assistant', 'content': 'Hel..."])
    with pytest.raises(UserError, match="line 2: a conversation must be a list of turns"):
        chats("a.csv")


def test_calls_in_turns_of_their_own_are_made_at_once():
    calls, tools = [{"name": name, "arguments": {"n": 1}} for name in "ab"], [{"name": "a"}]
    asked, said = {"role": "user", "content": "Go"}, {"role": "assistant", "content": "Well"}
    apart = [{"role": "tool_call", "content": json.dumps(call)} for call in calls]
    write_jsonl(Path("a.jsonl"), [{"messages": [asked, said, *apart], "functions": tools}])
    together = [asked, said | {"tool_calls": calls}]
    write_jsonl(Path("b.jsonl"), [{"messages": together, "tools": tools}])
    assert chats("a.jsonl") == chats("b.jsonl")


def test_a_question_comes_with_its_passage():
    write_csv(Path("a.csv"), passage=["Ann left."], question=["Who?"], answer=["It was Ann."])
    assert chats("a.csv")[0].turns[0]["content"] == "Who?\n\nAnn left."


def test_translations_are_the_same_columns_in_any_form():
    datasets = pytest.importorskip("datasets")
    rows = [{"id": "a", "translation": {"en": "cat", "fr": "chat"}}]
    write_jsonl(Path("a.jsonl"), rows)
    pd.DataFrame(rows).to_parquet("a.parquet")
    expected = {"id": ["a"], "translation.en": ["cat"], "translation.fr": ["chat"]}
    for form in ("a.jsonl", "a.parquet", pd.DataFrame(rows), datasets.Dataset.from_list(rows)):
        assert contents(source(form)) == expected


@pytest.mark.parametrize(
    "verdicts", [{"relevant": [True, False]}, {"match": ["Yes", "no"]}, {"gold_label": ["a", "b"]}]
)
def test_pairs_with_a_verdict_are_not_all_positives(cli, verdicts):
    write_csv(Path("a.csv"), query=["a", "b"], passage=["the film", "a film"], **verdicts)
    assert "may say how alike" in cli("init a.csv --set task=embedding --out a.yaml", status=2)


def test_a_picture_in_one_cell(cli):
    pixels = np.random.default_rng(0).integers(256, size=(10, 48, 48, 1))
    cells = [" ".join(map(str, each.ravel())) for each in pixels]
    write_csv(Path("a.csv"), label=[0, 1] * 5, pixels=cells, Usage=["Training"] * 10)
    config = initialised(cli, "a.csv")
    assert (config["model"]["name"], config["data"]["shape"]) == ("cnn", [48, 48, 1])
    data = prepared("images", "a.csv", shape=[48, 48, 1], test="a.csv")
    np.testing.assert_array_equal(data.test.column("inputs"), pixels)
    write_csv(Path("a.csv"), label=[0, 1], pixels=[cells[0], "7"])
    with pytest.raises(UserError, match="line 3: 'pixels' is not 2,304 numbers"):
        prepared("images", "a.csv", shape=[48, 48, 1])


def test_tags_that_never_stand_alone_are_told_from_names_of_several_words():
    scenes = [f"{sky}{land}" for sky in ("clear", "haze") for land in ("", " road", " road water")]
    assert likely_separator([*scenes, "clear water", "haze water"])[0] == " "
    cards = [f"{rank} of {suit}" for rank in "23456789" for suit in ("clubs", "hearts", "spades")]
    assert likely_separator([*cards, "red joker", "black joker"]) is None
    keys = [f"{n}{s} {mode}" for n in "CDFGA" for s in ("", " sharp", " flat") for mode in "Mm"]
    assert likely_separator(keys) is None


def test_an_audio_folder_with_transcripts(cli):
    Path("clips").mkdir()
    for index in range(6):
        soundfile.write(f"clips/{index}.wav", np.zeros(800), 8000)
    said = [f"this is clip number {index}" for index in range(6)]
    write_csv(
        Path("clips/metadata.csv"), file_name=[f"{i}.wav" for i in range(6)], transcription=said
    )
    config = initialised(cli, "clips")
    assert (config["task"], config["data"]["target"]) == ("speech_recognition", "transcription")
