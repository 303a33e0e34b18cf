"""Sample weights, and text with other columns."""

from collections import Counter

import numpy as np
import pytest

import jaxtrain
from jaxtrain.data.prepare import prepare
from jaxtrain.errors import UserError
from jaxtrain.loading.find import find_source
from jaxtrain.tasks import TASKS
from tests.hf.tiny import tiny_folder
from tests.run import runs

pd = pytest.importorskip("pandas")

SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "optimizer.schedule": "constant"}
SGD |= {"optimizer.clip_norm": None, "training.batch_size": 64}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(tiny_folder(tmp_path_factory.mktemp("bert"), "bert"))


@pytest.mark.parametrize(
    ("devices", "microbatch", "classes"), [(1, "auto", None), (8, 16, {"0": 3.0})]
)
def test_weighted_steps_are_pytorchs(tmp_path, devices, microbatch, classes):
    import torch

    x, y = runs.blobs(40)
    weights = np.random.default_rng(0).choice([0, 0.5, 1, 20], 40).astype(np.float32)
    settings = SGD | {"model.hidden": [], "hardware.microbatch_size": microbatch}
    settings |= {"training.class_weights": classes, "training.steps": 1}
    runs.train(tmp_path, settings, train=(x, y, weights), devices=devices)
    first = runs.weights(tmp_path)
    runs.train(tmp_path, settings | {"training.steps": 4}, train=(x, y, weights), devices=devices)

    kernel, bias = (
        torch.tensor(first[f"head/{n}"], requires_grad=True) for n in ("kernel", "bias")
    )
    optimizer = torch.optim.SGD([kernel, bias], 0.1)
    each = torch.tensor(weights * np.where((y == 0) & bool(classes), 3, 1))
    for _ in range(3):
        optimizer.zero_grad()
        logits = torch.tensor(x) @ kernel + bias
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(y), reduction="none")
        ((losses * each).sum() / each.sum()).backward()
        optimizer.step()
    np.testing.assert_allclose(runs.weights(tmp_path)["head/kernel"], kernel.detach(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["classification", "frozen", "regression", "token_classification", "causal_lm"]
)
def test_a_weight_of_three_is_three_copies(tmp_path, bert, case):
    texts, labels = runs.reviews(12)
    table = pd.DataFrame({"text": texts, "label": labels, "times": np.arange(12) % 4})
    model, task = {"pretrained": bert, "dropout": 0.0}, case
    if case == "frozen":
        model, task = model | {"freeze": "backbone"}, "classification"
    elif case == "regression":  # Copies would change a target's scale, unless it has two values.
        table = table.assign(label=[0.0, 1.0] * 6, times=np.arange(12) // 2 % 4)
    elif case == "token_classification":
        tokens = [text.split() for text in texts]
        tags = [["O"] * (len(words) - 1) + ["B-MOOD"] for words in tokens]
        table = table.drop(columns="text").assign(tokens=tokens, label=tags)
    elif case == "causal_lm":
        model = {"pretrained": str(tiny_folder(tmp_path / "llama", "llama"))}
        table = table.rename(columns={"text": "prompt", "label": "completion"})
    settings = SGD | {"model": model, "task": task, "training.steps": 2}
    copies = table.loc[table.index.repeat(table["times"])].drop(columns="times")
    runs.train(tmp_path / "copies", settings, train=copies)
    run = runs.train(tmp_path / "weighted", settings | {"data.weight": "times"}, train=table)
    runs.assert_same_weights(tmp_path / "copies", tmp_path / "weighted", 1e-5)
    dropped = run.summary["data"]["splits"]["train"]["dropped_rows"]
    assert dropped == {"its weight is 0": (table["times"] == 0).sum()}


@pytest.mark.slow
def test_a_tagger_writes_its_validation_predictions(tmp_path, bert):
    tokens = [text.split() for text in runs.reviews(20)[0]]
    table = pd.DataFrame(
        {"tokens": tokens, "tags": [["O"] * (len(t) - 1) + ["B-A"] for t in tokens]}
    )
    settings = {"model": {"pretrained": bert}, "task": "token_classification", "training.steps": 1}
    run = runs.train(tmp_path, settings, train=table, validation=0.3)
    run.predict_to_file(table, tmp_path / "all.csv")
    written, whole = (pd.read_csv(tmp_path / f) for f in ("validation_predictions.csv", "all.csv"))
    assert len(written) == 6
    assert written["prediction"].tolist() == whole["prediction"][written["row"]].tolist()


@pytest.mark.core
def test_weights_are_no_input_and_leave_validation_alone(tmp_path):
    x, y = runs.blobs(60)
    table = pd.DataFrame({"a": x[:, 0], "label": y, "w": 1.0 + 50 * y})
    run = runs.train(tmp_path / "run", {"data.weight": "w"}, train=table, validation=0.5)
    assert run.summary["data"]["inputs"] == ["a"]
    found = pd.read_csv(tmp_path / "run/validation_predictions.csv")
    plain = run.evaluate(table.drop(columns="w").iloc[found["row"]])
    assert run.summary["validation"]["loss"] == pytest.approx(plain["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("-1", "line 4: the weight is negative"), ("", "line 4: the weight has a"), ("x", "line 4")],
)
def test_a_bad_weight_is_refused_with_its_line(tmp_path, cell, message):
    (tmp_path / "t.csv").write_text(f"a,label,w\n1,x,1\n2,y,2\n3,x,{cell}\n4,y,1\n")
    with pytest.raises(UserError, match=message):
        runs.train(tmp_path / "run", {"data.train": str(tmp_path / "t.csv"), "data.weight": "w"})


@pytest.mark.parametrize(
    ("task", "family"),
    [
        ("seq2seq", "t5"),
        ("speech_recognition", "whisper"),
        ("embedding", "bert"),
        ("preference", "llama"),
        ("question_answering", "bert"),
    ],
)
def test_a_task_that_would_ignore_weights_refuses_them(tmp_path, task, family):
    model = {"pretrained": str(tiny_folder(tmp_path / family, family))}
    table = pd.DataFrame({"question": "a", "context": "b", "answers": "b", "w": [1, 2]})
    with pytest.raises(UserError, match=f"{task} takes no sample weights. Remove data.weight"):
        runs.train(
            tmp_path / "run", {"model": model, "task": task, "data.weight": "w"}, train=table
        )


@pytest.mark.slow
def test_other_columns_are_written_into_the_text(tmp_path, bert):
    import torch
    import transformers

    table = pd.DataFrame(
        {
            "review": ["a b", "c " * 200, None, "d"],
            "price": [12, 7, 3.5, None],
            "shop": ["e", "f", "NA", "e"],
            "label": [0, 1, 0, 1],
        }
    )
    settings = {"model": {"pretrained": bert}, "data.inputs": ["review", "price", "shop"]}
    runs.train(tmp_path, settings | {"data.max_length": 40, "training.steps": 1}, train=table)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    long = (f"review: {'c ' * words}".strip() + "; price: 7; shop: f" for words in range(40, 0, -1))
    texts = [
        "review: a b; price: 12; shop: e",
        next(text for text in long if len(tokenizer(text).input_ids) <= 40),
        "price: 3.5; shop: NA",
        "review: d; shop: e",
    ]
    with torch.no_grad():
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    table.to_csv(tmp_path / "table.csv", index=False)
    for data in (table, tmp_path / "table.csv"):
        found = jaxtrain.load(tmp_path).predict(data, probabilities=True)
        np.testing.assert_allclose(found, logits.softmax(-1), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("second", "kind"), [("shop", "text"), ("price", "fields")])
def test_only_two_texts_are_a_pair(tmp_path, bert, second, kind):
    table = pd.DataFrame(
        {"review": ["a", "b"], "price": [1, 2], "shop": ["e", "f"], "label": [0, 1]}
    )
    settings = {
        "model": {"pretrained": bert},
        "data.inputs": ["review", second],
        "training.steps": 1,
    }
    runs.train(tmp_path, settings, train=table)
    assert f'"kind":"{kind}"' in (tmp_path / "model/preprocessing.json").read_text()


@pytest.mark.parametrize("seed", range(5))
def test_no_number_or_short_cell_is_ever_cut(tmp_path, bert, seed, caplog):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "a": random.integers(10 ** random.integers(1, 12, 30)),
            "review": ["c " * count for count in random.integers(1, 40, 30)],
            "long_name_of_a_column": random.integers(10, 99, 30),
            "zip": [f"x{code:05}" for code in random.integers(99_999, size=30)],
        }
    )
    length = 24 + 10 * seed
    settings = {"model": {"pretrained": bert}, "data.inputs": [*table], "data.max_length": length}
    config = runs.settings(tmp_path, settings)
    needs = find_source(config, None).needs()
    data = prepare(
        config, TASKS["classification"], needs, {"train": table.assign(label=[0, 1] * 15)}
    )
    texts, omitted = data.train.ragged("inputs"), Counter()
    for ids, row in zip(np.split(texts.values, texts.offsets[1:-1]), table.values, strict=True):
        given = data.encoder.inputs.tokens.backend.decode(ids.tolist()).replace(" ", "")
        fields = dict(field.split(":") for field in given.split(";"))
        assert len(ids) <= length and [*fields] == [*table][: len(fields)]
        for (name, cell), whole in zip(fields.items(), row, strict=False):
            assert cell == str(whole) or (name == "review" and len(cell) >= min(len(whole) / 2, 8))
        omitted.update([*table][len(fields) :])
    assert data.report.splits["train"].omitted == omitted
    assert ("leaves no room for" in caplog.text) == bool(omitted)


def test_a_third_array_is_said_to_be_weights(tmp_path, caplog):
    x, y = runs.blobs(20)
    with caplog.at_level("INFO", "jaxtrain"):
        runs.train(tmp_path, {"training.steps": 1}, train=(x, y, np.arange(20)))
    assert "read as (x, y, weights), with weights from 0 to 19" in caplog.text
