"""Labels and tags in the forms that real files have."""

from pathlib import Path

import numpy as np
import pytest
import yaml

import jaxtrain
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.sources.cells import parse_literal
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import (
    needs_of,
    prepared,
    rows_of,
    wordpiece,
    write_csv,
    write_jsonl,
)
from tests.hf.tiny import tiny_folder
from tests.run.runs import on_devices, records, train, weights

TAGS = ["O", "B-PER", "I-PER", "B-LOC"]


def tagged(path, **data):
    return prepared(needs_of(wordpiece()), path, "token_classification", **data)


def first_tags(data):
    return [data.encoder.labels[tag] for tag in rows_of(data.train, "targets")[0] if tag >= 0]


def initialised(cli, arguments):
    cli(f"init {arguments} --out a.yaml")
    return yaml.safe_load(Path("a.yaml").read_text())


@pytest.mark.slow
def test_numbered_tags_give_no_entity_figures_until_they_are_named(caplog):
    sections = {
        "task": "token_classification",
        "model": {"pretrained": str(tiny_folder(Path("base"), "bert"))},
        "data": {"train": "labels/ner_ints.jsonl", "validation": 0.25},
        "training": {"steps": 1},
    }
    assert "f1" not in train("ids", sections=sections).summary["validation"]
    assert "data.labels" in caplog.text
    named = train("named", {"data.labels": TAGS[:3]}, sections=sections)
    assert named.summary["labels"] == TAGS[:3] and named.summary["validation"]["f1"] < 0.5
    assert set(named.predict("labels/ner_ints.jsonl")[0]) <= set(TAGS)


@pytest.mark.slow
@pytest.mark.parametrize("tags", [(0, 1), ("O", "B-PER")])
def test_a_word_tagged_minus_100_is_read_but_not_scored(tags):
    def write(name, *rows):
        return write_jsonl(Path(name), [{"tokens": ["a", "b", "c"], "ner_tags": r} for r in rows])

    skipped = -100 if tags[0] == 0 else "-100"
    partly, wholly = [tags[0], skipped, tags[1]], [skipped] * 3
    data = tagged(write("a.jsonl", partly, wholly))
    assert sorted(data.encoder.labels) == sorted(tags) and first_tags(data) == [*tags]

    # A step that scores no word must not move the weights, not even by its momentum.
    model = {"pretrained": str(tiny_folder(Path("base"), "bert")), "dropout": 0}
    sections = {"task": "token_classification", "model": model}
    changes = {"training.batch_size": 1, "optimizer.schedule": "constant", "logging.every": 1}
    run = train("both", changes | {"data.train": "a.jsonl"}, sections=sections)
    train("one", changes | {"data.train": write("b.jsonl", partly)}, sections=sections)
    assert sorted(records("both", keys=["weight"])) == [(0,)] * 3 + [(2,)] * 3
    for path, array in weights("one").items():
        np.testing.assert_allclose(weights("both")[path], array, atol=1e-7)

    assert np.sum(run.evaluate("a.jsonl")["confusion_matrix"]) == 2
    assert [len(row) for row in run.predict("a.jsonl")] == [3, 3]
    Path("both/model/jaxtrain.json").unlink()
    with on_devices(1):
        assert np.sum(jaxtrain.load("both/model").evaluate("a.jsonl")["confusion_matrix"]) == 2


def test_parquet_gives_its_class_label_names():
    import datasets

    theirs = datasets.Dataset.from_parquet("labels/ner.parquet", cache_dir="cache")
    names, data = theirs.features["ner_tags"].feature.names, tagged("labels/ner.parquet")
    assert data.encoder.labels == names
    assert first_tags(data) == [names[tag] for tag in theirs[0]["ner_tags"]]


def test_a_class_is_weighed_by_its_name_or_by_the_files_number():
    rows = write_csv(Path("a.csv"), size=range(8), label=[0, 1] * 4)
    changes = {"data.train": rows, "data.labels": ["bad", "good"], "training.steps": 1}
    for name, weighed in ("name", {"good": 3}), ("number", {1: 3}), ("other", {0: 3}):
        train(name, changes | {"training.class_weights": weighed})
    assert records("name") == records("number") != records("other")


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["[0, 10]", "[11, 20]"], ["[0, 10]", "[11, 20]"]),
        (["[0.5, 1.5]", "[1.5, 3]"], ["[0.5, 1.5]", "[1.5, 3]"]),
        (["[0, 2]", "[1, 3]"], [0, 1, 2, 3]),
        (["[0, 1]", "[2]"], [0, 1, 2]),
        (["[0, 1]", "[1, 1]"], [0, 1]),
    ],
)
def test_ranges_are_classes_and_not_lists(cells, labels):
    rows = write_csv(Path("a.csv"), size=range(8), label=cells * 4)
    assert prepared("numbers", rows).encoder.labels == labels


def test_lists_in_cells_are_lists():
    data = tagged("labels/ner_lists.csv")
    assert sorted(data.encoder.labels) == sorted(TAGS)
    assert first_tags(data) == ["B-PER", "I-PER", "O", "B-LOC", "O"]


@pytest.mark.parametrize("seed", range(5))
def test_a_list_is_read_back_however_it_was_printed(seed):
    import json

    random = np.random.default_rng(seed)
    words = [
        str(word) for word in random.choice(["a", "it's", ",", '"', "b c", "é", "\\", "]"], 30)
    ]
    for text in (str(words), json.dumps(words), str(np.array(words))):
        assert parse_literal(text) == words
    assert parse_literal("[0 1 2]") == parse_literal("[0, 1, 2,]")[:3] == ["0", "1", "2"]
    assert parse_literal("[__import__('os').getcwd()]") is None


@pytest.mark.parametrize(("name", "separator"), [("list", None), ("bar", "|"), ("space", "space")])
def test_several_labels_in_a_cell(cli, caplog, name, separator):
    path = f"labels/multi_{name}.csv"
    data = prepared("words", path, label_separator=separator)
    assert data.encoder.labels == ["mildew", "rust", "scab"]
    assert data.train.column("targets")[:3].tolist() == [[0, 0, 1], [0, 1, 0], [0, 1, 1]]
    assert not caplog.records
    if separator:
        assert len(prepared("words", path).encoder.labels) == 6
        assert "data.label_separator" in caplog.text
        assert "label_separator" in initialised(cli, path)["data"]


def test_an_image_folder_is_labelled_by_its_metadata():
    data = prepared("images", "labels/photos")
    assert data.encoder.labels == ["cat", "dog"]
    assert data.train.column("targets")[:3].tolist() == [0, 1, 0]
    Path("labels/photos/batch0/1.png").unlink()
    with pytest.raises(UserError, match=r"metadata\.csv, line 3: there is no image"):
        prepared("images", "labels/photos")


def test_only_spellings_of_true_and_false_are_merged(caplog):
    assert prepared("numbers", "labels/labels_differ_in_case.csv").encoder.labels == [False, True]
    assert not caplog.records
    assert (
        len(
            prepared(
                "numbers", write_csv(Path("a.csv"), x=range(6), label="aAb" * 2)
            ).encoder.labels
        )
        == 3
    )
    assert "'A' and 'a' differ only in case" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("labels", [["neutral", "entailment", "contradiction"], [1, 0, 2]])
def test_a_trained_head_is_kept_for_its_own_labels(caplog, labels):
    from safetensors.numpy import load_file

    names = dict(enumerate(["ENTAILMENT", "NEUTRAL", "CONTRADICTION"]))
    tiny_folder(Path("base"), "bert", "classification", id2label=names)
    path = write_csv(Path("a.csv"), text=["a b", "c", "d"] * 2, label=labels * 2)
    sections = {"model": {"pretrained": "base"}, "data": {"train": path}, "training": {"steps": 1}}
    run = train("run", {"optimizer.learning_rate": 1e-9}, sections=sections)
    assert run.summary["labels"] == [labels[1], labels[0], labels[2]]
    assert f"{labels[1]} = ENTAILMENT, {labels[0]} = NEUTRAL" in caplog.text
    stored = load_file("base/model.safetensors")["classifier.weight"]
    np.testing.assert_allclose(weights("run")["classifier.weight"], stored, atol=1e-6)


@pytest.mark.slow
def test_a_submission_has_the_class_that_is_last_in_data_labels_whatever_the_models_order():
    tiny_folder(Path("base"), "bert", "classification", id2label={0: "bad", 1: "good"})
    path = write_csv(Path("a.csv"), id=[1, 2], text=["a b", "c"], label=["good", "bad"])
    data = {"train": path, "labels": ["good", "bad"]}
    sections = {"model": {"pretrained": "base"}, "data": data, "training": {"steps": 1}}
    run = train("run", sections=sections)
    assert run.summary["labels"] == ["bad", "good"]
    run.predict_to_file(path, "out.csv", like=write_csv(Path("like.csv"), id=[1, 2], y=[0.5] * 2))
    written = np.loadtxt("out.csv", delimiter=",", skiprows=1)[:, 1]
    np.testing.assert_allclose(written, run.predict(path, probabilities=True)[:, 0], atol=1e-6)


def test_named_numbers_follow_their_names_into_the_checkpoints_order():
    path = write_csv(Path("a.csv"), x=range(4), label=[1, 2, 2, 1])
    data = prepared(ModelNeeds("numbers", labels=["POS", "NEG"]), path, labels=["neg", "pos"])
    assert data.encoder.labels == ["pos", "neg"]
    assert data.train.column("targets").tolist() == [1, 0, 0, 1]
    with pytest.raises(UserError, match=r"label 7.* data\.labels"):
        prepared("numbers", write_csv(Path("b.csv"), x=range(2), label=[0, 7]), labels=["a", "b"])


def test_any_conllu_comment_is_skipped():
    assert first_tags(tagged("labels/comments.conllu")) == ["NOUN", "VERB"]


def test_fasttext_lines_are_texts_with_labels(cli):
    assert initialised(cli, "labels/fasttext.txt")["task"] == "classification"
    data = prepared("words", "labels/fasttext.txt")
    assert data.encoder.labels == ["bad", "good"]
    assert data.report.examples[0]["text"] == "the 0th try went well"
    Path("cooking.train").write_text("__label__a __label__b stew\n__label__b soup\n")
    assert prepared("words", "cooking.train").train.column("targets").tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("a.txt", "Ann B-PER NNP\nleft O VBD\n\n"),
        ("eng.testa", "Ann NNP B-NP B-PER\nleft VBD B-VP O\n\n"),
    ],
)
def test_conll_by_any_name_and_with_its_tags_anywhere(cli, name, sentence):
    Path(name).write_text(sentence * 8)
    assert initialised(cli, name)["task"] == "token_classification"
    assert first_tags(tagged(name)) == ["B-PER", "O"]
    assert first_tags(tagged(name, target="column_2" if name == "eng.testa" else "column_3")) == [
        "NNP",
        "VBD",
    ]


@pytest.mark.parametrize(
    "name", ["ner.parquet", "ner_ints.jsonl", "ner_lists.csv", "comments.conllu"]
)
def test_init_knows_tags(cli, name):
    assert initialised(cli, f"labels/{name}")["task"] == "token_classification"


def test_init_never_makes_a_class_of_each_row(cli):
    write_csv(Path("a.csv"), x=np.arange(30) % 7, label=[f"name{n}" for n in range(30)])
    assert "different in nearly every row" in cli("init a.csv --out a.yaml", status=2)
    with pytest.raises(UserError, match="task: causal_lm"):
        prepared("words", "chats/question_answer.jsonl", target="answer")


def test_sentences_without_spaces_are_not_classes_either():
    rows = {"text": ["你好"] * 30, "reply": [f"他昨天买了{n}本新书。" for n in range(30)]}
    with pytest.raises(UserError, match="task: causal_lm"):
        prepared("words", rows, target="reply")


@pytest.mark.slow
def test_a_frozen_backbones_head_trains_until_it_stops_improving(cli):
    config = initialised(cli, "labels/photos")
    tiny_folder(Path("base"), "vit")
    assert config["model"]["freeze"] == "backbone"
    said = cli(
        "train --config a.yaml --set model.pretrained=base --set optimizer.learning_rate=0.1"
    )
    assert "Stopped early" in said


def test_conll_comments_may_hold_tabs():
    sentence = "#\tsource\t[2009]\n1\tAnn\tB-PER\tO\n2\t#\tO\tO\n\n"
    Path("a.tsv").write_text(sentence * 8)
    assert first_tags(tagged("a.tsv")) == ["B-PER", "O"]


def test_genres_that_never_stand_alone_are_still_several_labels(cli):
    from itertools import combinations

    genres = ["|".join(each) for each in combinations("ABCDEF", 3)]
    write_csv(Path("a.csv"), title=[f"the film with number {n}" for n in range(20)], genres=genres)
    assert initialised(cli, "a.csv --target genres")["data"]["label_separator"] == "|"


def test_counts_that_repeat_are_still_a_quantity(cli, caplog):
    path = write_csv(Path("a.csv"), x=range(90), ozone=np.arange(90) % 30 + 12)
    assert initialised(cli, "a.csv --target ozone")["task"] == "regression"
    prepared("numbers", path, target="ozone")
    assert "look like a quantity" in caplog.text
