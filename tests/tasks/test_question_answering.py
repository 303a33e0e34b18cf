"""Question answering, with transformers' windows, loss and logits as the judges."""

import csv
import json

import numpy as np
import pytest

import jaxtrain
from jaxtrain.cli.main import run as command
from jaxtrain.data.order import ExampleOrder
from jaxtrain.tasks.question_answering import LONGEST_ANSWER, _agreement
from tests.data.encoders.helpers import needs_of, prepared, wordpiece, write_csv, write_jsonl
from tests.hf import tiny
from tests.run import runs

LENGTH = 48


def questions(count, seed=0, unanswerable=0.0, digits=3):
    """The answer is the one number among some words."""
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        before, after = (
            " ".join(random.choice(["ab", "c", "def"], n)) for n in random.integers(1, 22, 2)
        )
        answer = "" if random.random() < unanswerable else str(random.integers(10**digits))
        found = [{"text": answer, "answer_start": len(before) + 1}] if answer else []
        context = f"{before} {answer or 'c'} {after}"
        rows.append(
            {"id": f"q{number}", "question": "which?", "context": context, "answers": found}
        )
    return rows


def write_squad(path, rows):
    paragraphs = [
        {"context": row["context"], "qas": [{k: v for k, v in row.items() if k != "context"}]}
        for row in rows
    ]
    articles = [{"title": "t", "paragraphs": paragraphs[i : i + 3]} for i in range(0, len(rows), 3)]
    path.write_text(json.dumps({"version": "v2.0", "data": articles}))
    return str(path)


def fit(tmp_path, family, rows, changes, **settings):
    base = tiny.tiny_folder(tmp_path / "base", family, "question_answering", **settings)
    common = {
        "task": "question_answering",
        "model": {"pretrained": str(base), "dropout": 0.0},
        "data": {"train": write_squad(tmp_path / "squad.json", rows), "max_length": LENGTH},
        "logging.every": 1,
    }
    return runs.train(tmp_path / "run", common | changes)


def their_windows(folder, rows):
    from transformers import AutoTokenizer

    pairs = [row["question"] for row in rows], [row["context"] for row in rows]
    options = {"truncation": "only_second", "max_length": LENGTH, "stride": LENGTH // 3}
    more = {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    return AutoTokenizer.from_pretrained(folder)(*pairs, **options, **more)


def their_outputs(model, windows, index, **targets):
    import torch

    names = {"input_ids", "token_type_ids"} & windows.keys()
    given = {name: [windows[name][index]] for name in names} | targets
    return model(**{name: torch.tensor(value) for name, value in given.items()})


@pytest.mark.product
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_each_steps_loss_is_that_of_transformers(tmp_path, family):
    torch, rows = pytest.importorskip("torch"), questions(10, unanswerable=0.3)
    sgd = {"name": "sgd", "learning_rate": 0.1, "schedule": "constant", "clip_norm": None}
    run = fit(tmp_path, family, rows, {"optimizer": sgd, "training": {"steps": 4, "batch_size": 5}})
    model = tiny.auto_class(family, "question_answering").from_pretrained(tmp_path / "base").eval()
    windows, optimizer = (
        their_windows(tmp_path / "base", rows),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    owners, expected = windows["overflow_to_sample_mapping"], []
    assert run.summary["train"]["examples"] == len(owners) > len(rows)

    def loss(index):
        span = [0, 0]
        for answer in rows[owners[index]]["answers"]:
            ends = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
            tokens = [windows.char_to_token(index, at, sequence_index=1) for at in ends]
            span = span if None in tokens else tokens
        return their_outputs(
            model, windows, index, start_positions=span[:1], end_positions=span[1:]
        ).loss

    for step in range(4):
        mean = torch.stack([*map(loss, ExampleOrder(len(owners), 5, 0).at(step).tolist())]).mean()
        optimizer.zero_grad()
        mean.backward()
        optimizer.step()
        expected.append(mean.item())
    np.testing.assert_allclose(
        [loss for _, loss, _ in runs.records(run.folder)], expected, atol=1e-4
    )
    scores = run.evaluate()
    assert scores["examples"] == len(rows)
    assert scores["loss"] == pytest.approx(
        np.mean([loss(i).item() for i in range(len(owners))]), abs=1e-4
    )


@pytest.mark.slow
def test_the_answers_are_the_best_spans_of_the_saved_models_logits(tmp_path):
    run, rows = fit(tmp_path, "distilbert", questions(6), {"training.steps": 1}), questions(12, 1)
    model = tiny.auto_class("distilbert", "question_answering").from_pretrained(
        run.folder / "model"
    )
    windows, best = their_windows(run.folder / "model", rows), {}
    for index, row in enumerate(windows["overflow_to_sample_mapping"]):
        outputs, offsets = (
            their_outputs(model.eval(), windows, index),
            windows["offset_mapping"][index],
        )
        starts, ends = (each[0].detach() for each in (outputs.start_logits, outputs.end_logits))
        inside = [at for at, owner in enumerate(windows.sequence_ids(index)) if owner == 1]
        for first, last in ((a, b) for a in inside for b in inside if a <= b < a + LONGEST_ANSWER):
            text = rows[row]["context"][offsets[first][0] : offsets[last][1]]
            chance = float(starts.softmax(0)[first] * ends.softmax(0)[last])
            found = float(starts[first] + ends[last]), text, chance
            best[row] = max(best.get(row, found), found)

    unanswered = [{key: row[key] for key in ("id", "question", "context")} for row in rows]
    path, out = write_squad(tmp_path / "new.json", unanswered), tmp_path / "answers.csv"
    assert command(["predict", str(run.folder), path, "--keep", "id", "--out", str(out)]) == 0
    written = list(csv.DictReader(out.read_text().splitlines()))
    assert [(w["id"], w["prediction"]) for w in written] == [
        (f"q{r}", best[r][1]) for r in range(12)
    ]
    assert [float(w["score"]) for w in written] == pytest.approx(
        [best[r][2] for r in range(12)], rel=1e-3
    )
    assert run.predict(unanswered).tolist() == [w["prediction"] for w in written]
    with pytest.raises(jaxtrain.UserError, match="has no column 'answers'"):
        run.evaluate(path)


def test_it_learns_to_answer_and_to_abstain(tmp_path):
    changes = {"data.validation": 0.2, "training.monitor": "f1", "training.epochs": 12}
    changes |= {"optimizer.learning_rate": 1e-2, "training.batch_size": 16}
    run = fit(tmp_path, "bert", questions(200, unanswerable=0.3, digits=1), changes)
    assert run.summary["validation"]["examples"] == 40
    assert run.summary["validation"]["f1"] > 0.8
    pd = pytest.importorskip("pandas")
    written = pd.read_csv(tmp_path / "run/validation_predictions.csv", dtype=str).fillna("")
    held_out = np.take(questions(200, unanswerable=0.3, digits=1), written["row"].astype(int))
    assert written["prediction"].tolist() == run.predict(list(held_out)).tolist()
    rows = questions(40, 1, unanswerable=0.5, digits=1)
    abstained = run.predict(rows) == ""
    assert np.mean(abstained == [not row["answers"] for row in rows]) > 0.9


def spans_of(dataset, contexts):
    starts, ends, targets = map(dataset.ragged, ("inputs+starts", "inputs+ends", "targets"))
    for index, row in enumerate(dataset.source_rows()):
        [first] = np.flatnonzero(targets.row(index) >= 0)
        last = first + targets.row(index)[first]
        yield (
            row,
            int(starts.row(index)[first]),
            contexts[row][starts.row(index)[first] : ends.row(index)[last]],
        )


@pytest.mark.slow
@pytest.mark.core
def test_every_form_of_answers_gives_the_same_targets(tmp_path):
    contexts = ["the dog the fox the dog", "the fox", "the fox"]
    texts, starts = [["the dog", "dog"], [], [" fox"]], [[16, 20], [], [1]]  # The last is out by 2.
    common = [{"question": "a", "context": context} for context in contexts]
    columns = {"question": "aaa", "context": contexts}
    forms = {
        "squad": [
            [{"text": t, "answer_start": s} for t, s in zip(*row, strict=True)]
            for row in zip(texts, starts, strict=True)
        ],
        "datasets": [{"text": t, "answer_start": s} for t, s in zip(texts, starts, strict=True)],
    }
    rows = {
        name: [row | {"answers": a} for row, a in zip(common, form, strict=True)]
        for name, form in forms.items()
    }
    sources = [
        write_squad(tmp_path / "a.json", rows["squad"]),
        *(write_jsonl(tmp_path / f"{name}.jsonl", each) for name, each in rows.items()),
        rows["datasets"],
        write_csv(
            tmp_path / "a.csv", **columns, answer=["the dog", "", "fox"], answer_start=[16, "", 1]
        ),
    ]
    for source in sources:
        data = prepared(needs_of(wordpiece()), source, "question_answering")
        assert list(spans_of(data.train, contexts)) == [
            (0, 16, "the dog"),
            (1, -1, ""),
            (2, 4, "fox"),
        ]
        assert data.encoder.inputs.may_abstain


@pytest.mark.parametrize("seed", range(4))
def test_windows_cover_the_context_and_stay_with_their_question(tmp_path, seed):
    random = np.random.default_rng(seed)
    contexts = [f"{'the ' * a}fox dog{' the' * b}" for a, b in random.integers(0, 60, (10, 2))]
    asked = ["a " * n for n in random.integers(1, 40, 10)]
    path = write_csv(tmp_path / "a.csv", question=asked, context=contexts, answers=["fox dog"] * 10)
    length = int(random.integers(16, 40))
    data = prepared(
        needs_of(wordpiece()), path, "question_answering", max_length=length, validation=0.3
    )
    assert not set(data.train.source_rows()) & set(data.validation.source_rows())
    found = [span for split in data.splits().values() for span in spans_of(split, contexts)]
    assert {text for _, _, text in found} == {"fox dog", ""}
    assert {row for row, _, text in found if text} == set(range(10))
    assert data.train.lengths().max() <= length


def test_an_answer_that_is_not_in_its_context_is_refused(tmp_path):
    rows = questions(3)
    rows[2]["answers"][0]["text"] = "elsewhere"
    with pytest.raises(jaxtrain.UserError, match=r"question q2.*'elsewhere' is not in the context"):
        prepared(
            needs_of(wordpiece()), write_squad(tmp_path / "a.json", rows), "question_answering"
        )


@pytest.mark.parametrize(
    ("guess", "answer", "expected"),
    [
        ("The Eiffel Tower.", "eiffel tower", (True, 1)),
        ("in May 1889", "1889", (False, 0.5)),
        ("a b b", "b c c c", (False, 1 / 3)),
        ("", "", (True, 1)),
        ("1889", "", (False, 0)),
        ("在1889年", "1889年", (False, 0.8)),
    ],
)
def test_answers_are_compared_by_squads_rules(guess, answer, expected):
    assert _agreement(guess, answer) == pytest.approx(expected)


def test_the_report_marks_the_whole_answer(tmp_path):
    columns = {"question": "ab", "context": ["a the fox dog b"] * 2, "answer": ["the fox dog", ""]}
    data = prepared(
        needs_of(wordpiece()), write_csv(tmp_path / "a.csv", **columns), "question_answering"
    )
    assert [example["scored"] for example in data.report.examples] == [["the fox dog"], ["[CLS]"]]


def test_a_run_that_follows_exact_match_can_be_evaluated(tmp_path):
    changes = {"training": {"steps": 1, "monitor": "exact_match"}, "data.validation": 0.5}
    run = fit(tmp_path, "bert", questions(8), changes)
    with runs.on_devices(1):
        scores = run.evaluate()
    assert scores["exact_match"] == run.summary["validation"]["exact_match"]
    assert scores["loss"] == pytest.approx(run.summary["validation"]["loss"], rel=1e-4)
