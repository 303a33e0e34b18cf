"""A run that starts from another inherits its inputs, its scale and what it has seen."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxtrain
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.errors import UserError
from jaxtrain.tasks import TASKS
from tests.data.encoders.helpers import byte_level, needs_of, prepared, source, write_csv
from tests.hf.tiny import tiny_folder
from tests.run.runs import train, weights

RANDOM = np.random.default_rng(0)
SIZE = RANDOM.normal(size=60).round(2)
TABLE = {"size": SIZE, "year": 2000 + np.arange(60) % 3, "price": (500 + 100 * SIZE).round()}
DATA = {"train": "all.csv", "target": "price", "validation": 0.2}
UNCHANGED = {"model": {"pretrained": "first"}, "optimizer.learning_rate": 1e-9}


def regression(output, changes=None):
    sections = {"task": "regression", "data": DATA, "training": {"steps": 4}}
    return train(output, changes, sections=sections)


def train_first():
    write_csv(Path("all.csv"), **TABLE)
    regression("first")


@pytest.fixture
def first(shared_run, caplog):
    shared_run(train_first)
    caplog.clear()
    return jaxtrain.load("first")


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_an_inherited_input_cannot_be_the_target(first, task):
    with pytest.raises(UserError, match="'year' is an input of the run in model"):
        regression("second", UNCHANGED | {"data.target": "year", "task": task})


def test_a_kept_head_starts_with_the_same_predictions(first, caplog):
    write_csv(Path("dear.csv"), **{name: cells[SIZE > 0] for name, cells in TABLE.items()})
    second = regression("second", UNCHANGED | {"data.train": "dear.csv"})
    np.testing.assert_allclose(second.predict("all.csv"), first.predict("all.csv"), atol=0.01)
    assert "rescaled" not in caplog.text


@pytest.mark.parametrize(("times", "plus"), [(1000, 0), (0.001, 500), (1, 5000), (100, -49_500)])
def test_a_target_in_other_units_is_scaled_anew(first, caplog, times, plus):
    write_csv(Path("other.csv"), **TABLE | {"price": TABLE["price"] * times + plus})
    second = regression("second", UNCHANGED | {"data.train": "other.csv"})
    expected = first.predict("all.csv") * times + plus
    np.testing.assert_allclose(second.predict("all.csv"), expected, atol=0.01 * times)
    assert "predictions are rescaled" in caplog.text


def test_an_inherited_number_cannot_become_a_category(first, caplog):
    regression("second", UNCHANGED | {"data.categorical": ["Year"]})
    assert "data.categorical has no effect on 'Year'" in caplog.text


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, None),
        ({"data.train": "some.csv", "data.validation": "new.csv"}, None),
        ({"seed": 1, "data.target": ["Price"]}, "rows that are now in validation"),
        ({"model": {"pretrained": "first/model"}, "data.validation": 0.5}, "now in validation"),
        ({"data.test": "all.csv"}, "rows that are now in test"),
        ({"data.train": "some.csv"}, "If data.train has rows"),
    ],
)
def test_held_out_rows_that_it_trained_on_are_pointed_out(first, caplog, changes, warning):
    write_csv(Path("some.csv"), **{name: cells[:50] for name, cells in TABLE.items()})
    write_csv(Path("new.csv"), **{name: cells[:9] + 1 for name, cells in TABLE.items()})
    regression("second", UNCHANGED | changes)
    said = [message for message in caplog.messages if "never saw" in message]
    assert [warning in message for message in said] == [True] * bool(warning)


def test_a_run_with_folds_is_named_by_a_fold():
    write_csv(Path("all.csv"), **TABLE)
    regression("first", {"data.validation": None, "data.folds": 2})
    with pytest.raises(UserError, match=r"several runs\. Name one, such as first/folds/1"):
        regression("second", UNCHANGED)


def test_data_that_has_moved_can_be_named(cli):
    train_first()  # A shared run would still find the original.
    Path("all.csv").rename("moved.csv")
    said = cli("evaluate first", status=2)
    assert "nothing is at all.csv" in said and "--data SOURCE" in said


def test_a_folder_is_not_taken_for_a_files_name(first, cli):
    for command in ("report first", "export first --format stablehlo", "init all.csv"):
        assert "names a folder" in cli(f"{command} --out new/", status=2)
    assert not Path("new").exists()


def test_inputs_of_format_1_are_read_as_they_were():
    pd = pytest.importorskip("pandas")
    months = pd.period_range("2015-01", periods=60, freq="M")
    pd.DataFrame({"month": months, "label": SIZE > 0}).to_parquet("a.parquet")
    old = prepared(ModelNeeds("numbers", format_version=1), "a.parquet")
    new = prepared(ModelNeeds("numbers", earlier=old.encoder), "a.parquet")
    predicted, _ = new.encoder.encode(new.encoder.reading(source("a.parquet")), targets=False)
    expected = (months.asi8 - months.asi8.mean()) / months.asi8.std()
    for dataset in (new.train, predicted):
        np.testing.assert_allclose(np.ravel(dataset.column("inputs")), expected, atol=1e-6)


def test_a_run_of_format_1_finds_the_long_ids_that_it_rounded():
    given = np.ones((4, 2)), np.array([987654321987654321, 1234567890123456789] * 2)
    encoder = prepared(ModelNeeds("numbers", format_version=1), given).encoder
    assert encoder.target.labels == ["987654321987654300", "1234567890123456800"]
    rows = encoder.reading(source(given))
    assert rows.fingerprint == source(given).fingerprint
    assert [*encoder.encode(rows, targets=True)[0].column("targets")] == [0, 1, 0, 1]


GPT = {"name": "gpt", "embedding": 8, "layers": 1, "heads": 2, "vocabulary": 280}
ASKED, ANSWERS = [f"{n} plus one?" for n in range(8)], [f"It is {n + 1}." for n in range(8)]
WIDE = {"vocab_size": 400, "n_positions": 128}
HEADED = "### User:\n0 plus one?\n\n### Assistant:\n"


def chained(output, model, task, table, **data):
    """One step that changes nothing. A text for `model` is `model.pretrained`."""
    sections = {
        "task": task,
        "model": {"pretrained": model} if isinstance(model, str) else model,
        "data": {"train": write_csv(Path(f"{output}.csv"), **table), **data},
        "training": {"steps": 1},
        "optimizer": {"learning_rate": 1e-9},
        "generation": {"samples": 0} if TASKS[task].generates else {},
    }
    return train(output, sections=sections)


@pytest.fixture
def given(caplog):
    """The latest run's first example, as its report shows it."""
    caplog.set_level("INFO", "jaxtrain")
    return lambda: re.findall("First example.*", caplog.text)[-1].replace("\\n", "\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "table", "data", "expected"),
    [
        ("causal_lm", {"question": ASKED, "answer": ANSWERS},
         {"inputs": ["question"], "target": "answer"}, f"{HEADED}⟦It is 1."),
        ("causal_lm", {"instruction": ASKED, "output": ANSWERS}, {}, f"{HEADED}⟦It is 1."),
        ("causal_lm", {"instruction": ASKED, "output": ANSWERS, "sentence": ASKED},
         {"target": "output"}, f"{HEADED}⟦It is 1."),
        ("causal_lm", {"sentence": ASKED, "v": ANSWERS}, {"target": "v"}, "0 plus one?⟦It is 1."),
        ("classification", {"question": ASKED, "sentence": ANSWERS, "label": "ab" * 4}, {},
         "0 plus one?<|endoftext|>It is 1."),
        ("causal_lm", {"text": ASKED, "sentence": ANSWERS}, {}, "is 1.<|endoftext|>⟧"),
        ("classification", {"text": ASKED, "sentence": ANSWERS, "label": "ab" * 4}, {},
         "example: It is 1. ->"),
        ("preference", {"prompt": ASKED, "chosen": ANSWERS, "rejected": ASKED}, {},
         "0 plus one?⟦It is 1."),
        ("classification", {"premise": ASKED, "hypothesis": ANSWERS, "label": "ab" * 4},
         {"max_length": 24}, "0 plus one?<|endoftext|>It is 1."),
    ],
)  # fmt: skip
def test_a_gpt_of_running_text_goes_on_to_other_kinds_of_data(
    shared_run, given, task, table, data, expected
):
    shared_run(chained, "first", GPT, "causal_lm", {"sentence": ANSWERS}, max_length=64)
    chained("second", "first", task, table, **data)
    assert expected in given()
    tokens = [Encoder.load(Path(run, "model")).inputs.tokens for run in ("first", "second")]
    assert tokens[0].learned == tokens[1].learned
    for path, kept in weights("second").items():
        if path.startswith("backbone/"):
            np.testing.assert_allclose(kept, weights("first")[path][: len(kept)], atol=1e-6)


def test_a_gpt_has_no_positions_beyond_those_it_learned():
    chained("first", GPT, "causal_lm", {"text": ANSWERS}, max_length=16)
    with pytest.raises(UserError, match=r"data\.max_length is 32, but the model has only 16"):
        chained("second", "first", "causal_lm", {"text": ANSWERS}, max_length=32)


def gpt_data(earlier, table, task="causal_lm", format_version=2, **data):
    """What a `gpt` is given, if it starts from a run on `earlier` data."""
    start = {"earlier": earlier.encoder, "earlier_task": "causal_lm"} if earlier else {}
    needs = ModelNeeds("subwords", vocabulary=280, format_version=format_version, **start)
    return prepared(needs, write_csv(Path("table.csv"), **table), task, max_length=128, **data)


UNUSUAL = {"u": ASKED, "v": ANSWERS, "w": ASKED}
QUESTIONS = {"question": ASKED, "answer": ANSWERS}
JUDGED = {"prompt": ASKED, "chosen": ANSWERS, "rejected": ASKED}


@pytest.mark.parametrize(
    ("version", "table", "first", "second"),
    [
        (2, UNUSUAL, {"inputs": ["u"], "target": "v"}, {}),
        (2, UNUSUAL, {"inputs": ["u"], "target": "v"}, {"target": "v"}),
        (2, JUDGED, {"inputs": ["chosen"]}, {}),
        (1, {"instruction": ASKED, "output": ANSWERS, "text": ANSWERS}, {}, {}),
        *(
            (1, QUESTIONS, {"inputs": ["question"], "target": "answer"}, second)
            for second in (
                {},
                {"target": "answer"},
                {"inputs": ["question", "answer"]},
                {"inputs": ["question"], "target": "answer"},
            )
        ),
    ],
)
def test_a_gpt_reads_the_same_columns_as_it_did(caplog, version, table, first, second):
    earlier = gpt_data(None, table, format_version=version, **first)
    assert gpt_data(earlier, table, **second).report.examples == earlier.report.examples
    assert ("set data.target: output" in caplog.text) == ("instruction" in table)


def test_the_text_of_a_file_is_not_taken_for_a_column_beside_chats():
    earlier = gpt_data(None, {"text": ANSWERS})
    later = gpt_data(earlier, QUESTIONS | {"text": ASKED})
    assert later.report.examples[0]["text"].startswith(HEADED)
    with pytest.raises(UserError, match="task: preference"):
        gpt_data(earlier, JUDGED | {"text": ASKED})


def test_a_gpt_reads_a_column_that_its_form_has_gained():
    earlier = gpt_data(None, {"instruction": ASKED, "output": ANSWERS})
    later = gpt_data(earlier, {"instruction": ["Add."] * 8, "input": ASKED, "output": ANSWERS})
    assert later.report.examples[0]["text"].startswith("### User:\nAdd.\n\n0 plus one?")


def test_a_gpt_of_format_1_learns_to_part_a_pair():
    earlier = gpt_data(None, {"text": ANSWERS}, format_version=1)
    table = {"premise": ASKED, "hypothesis": ANSWERS, "label": "ab" * 4}
    later = gpt_data(earlier, table, "classification")
    assert later.report.examples[0]["text"] == "0 plus one?<|endoftext|>It is 1."


def train_on_chats(kind):
    model = GPT
    if kind == "pretrained":
        pytest.importorskip("torch")
        byte_level(None).save_pretrained(model := str(tiny_folder(Path("base"), "gpt2", **WIDE)))
        Path(model, "chat_template.jinja").unlink()
    chained("first", model, "causal_lm", {"question": ASKED, "answer": ANSWERS}, max_length=128)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["built in", "pretrained"])
@pytest.mark.parametrize("prompts", [ASKED, [HEADED.replace("0", str(n)) for n in range(8)]])
def test_preferences_keep_the_headings_that_chats_taught(shared_run, given, kind, prompts):
    shared_run(train_on_chats, kind)
    table = {"prompt": prompts, "chosen": ANSWERS, "rejected": ASKED}
    chained("second", "first", "preference", table)
    shown = given()
    assert f"{HEADED}⟦It is 1." in shown and "User:\n###" not in shown


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    pytest.importorskip("torch")
    return str(tiny_folder(tmp_path_factory.mktemp("base"), "bert"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_pretrained_head_keeps_its_predictions_for_a_far_target(family, caplog):
    pytest.importorskip("torch")
    base, prices = str(tiny_folder(Path("base"), family)), 5000 + 100 * np.arange(8)
    first = chained("first", base, "regression", {"text": ASKED, "label": prices})
    second = chained("second", "first", "regression", {"text": ASKED, "label": prices / 100})
    np.testing.assert_allclose(second.predict(ASKED), first.predict(ASKED), rtol=1e-4)
    assert "rename the column" in caplog.text
    third = chained("third", "first", "regression", {"text": ASKED, "k": prices / 100}, target="k")
    assert np.abs(third.predict(ASKED)).max() < 100


@pytest.mark.parametrize("named", [["hypothesis"], ["hypothesis", "premise"]])
def test_a_pair_that_is_read_in_another_way_is_pointed_out(caplog, named):
    table = write_csv(Path("a.csv"), premise=ASKED, hypothesis=ANSWERS, label="ab" * 4)
    needs = needs_of(byte_level(None))
    first = prepared(needs, table, inputs=named).encoder
    needs = replace(needs, tuned_with=first, earlier_task="classification")
    prepared(needs, table, inputs=["premise"])
    assert "this one reads" not in caplog.text
    prepared(needs, table)
    assert "and this one reads premise, hypothesis" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({}, None),
        ({"inputs": None}, "read stars, text, and this one reads text"),
        ({"max_length": None}, "kept 20 tokens"),
        ({"target": ["b", "a"]}, "list them as it did: a, b"),
        ({"target_transform": "log1p"}, "data.target_transform differs"),
    ],
)
def test_what_a_pretrained_model_does_not_keep_is_pointed_out(
    shared_run, bert, caplog, change, warning
):
    table = {"stars": range(8), "text": ASKED, "a": range(8), "b": range(1, 9)}
    data = {"inputs": ["stars", "text"], "target": ["a", "b"], "max_length": 20}
    shared_run(chained, "first", bert, "regression", table, **data)
    chained("second", "first", "regression", table, **data | change)
    said = [message for message in caplog.messages if "run in model.pretrained" in message]
    assert [warning in message for message in said] == [True] * bool(warning)


@pytest.mark.parametrize(("prefix", "kept"), [(None, "add "), ("", ""), ("sum ", "sum ")])
def test_a_prefix_carries_over_unless_it_is_set(prefix, kept):
    def inputs(needs, **data):
        table = write_csv(Path("a.csv"), source=ASKED, target=ANSWERS)
        return prepared(needs, table, "seq2seq", **data).encoder

    needs = needs_of(byte_level(None), generation={"decoder_start_token_id": 0})
    first = inputs(needs, prefix="add ")
    assert inputs(replace(needs, tuned_with=first), prefix=prefix).inputs.prefix == kept
