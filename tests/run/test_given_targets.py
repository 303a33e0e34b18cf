"""In every task, the `y` of `(x, y)` is what the same column of one table would be."""

import numpy as np
import pytest

import jaxtrain
from tests.hf.tiny import tiny_folder, tiny_tokenizer
from tests.run.runs import train, weights

pd = pytest.importorskip("pandas")

WORDS = ["ab", "cd", "ef", "gh"] * 2
TEXTS = [f"{word} x{n}" for n, word in enumerate(WORDS)]
# The family, the inputs, the task's usual name for its target, and a target.
CASES = {
    "seq2seq": ("t5", {"text": TEXTS}, "summary", WORDS),
    "causal_lm": ("llama", {"prompt": TEXTS}, "completion", WORDS),
    "embedding": ("bert", {"sentence1": TEXTS, "sentence2": WORDS}, "score", [*range(8)]),
    "question_answering": ("bert", {"question": ["w"] * 8, "context": TEXTS}, "answer", WORDS),
}


def settings_for(task, family, folder):
    tiny_folder(folder, family)
    tiny_tokenizer(family).save_pretrained(folder)
    model = {"pretrained": str(folder)}
    return {"task": task, "model": model, "data.max_length": 32, "training.epochs": 1}


@pytest.mark.slow
@pytest.mark.parametrize("task", CASES)
def test_y_comes_before_a_column_of_the_usual_name(tmp_path, caplog, task):
    family, inputs, usual, y = CASES[task]
    settings = settings_for(task, family, tmp_path / "model") | {"data.inputs": [*inputs]}
    x = pd.DataFrame(inputs | {usual: y[::-1]})
    whole = x.assign(**{usual: y})
    plain = train(tmp_path / "whole", settings | {"data.target": usual}, train=whole)
    paired = train(tmp_path / "pair", settings, train=(x, y))
    np.testing.assert_equal(weights(tmp_path / "pair"), weights(tmp_path / "whole"))
    expected = plain.evaluate(whole)
    assert plain.evaluate((x, y)) == paired.evaluate((x, y)) == expected
    assert plain.evaluate((x.drop(columns=usual), y)) == expected
    assert "does not use y" not in caplog.text


@pytest.mark.slow
def test_a_task_that_has_no_use_for_y_says_so(tmp_path, caplog):
    train(tmp_path / "run", settings_for("masked_lm", "bert", tmp_path / "m"), train=(TEXTS, WORDS))
    assert "does not use y" in caplog.text


@pytest.mark.slow
def test_a_target_may_have_the_name_that_a_list_goes_by(tmp_path):
    settings = settings_for("seq2seq", "t5", tmp_path / "model")
    named = train(tmp_path / "named", settings | {"data.target": "text"}, train=(TEXTS, WORDS))
    plain = train(tmp_path / "plain", settings, train=(TEXTS, WORDS))
    assert named.evaluate((TEXTS, WORDS)) == plain.evaluate((TEXTS, WORDS))
    assert named.predict(TEXTS[:2]) == plain.predict(TEXTS[:2])


def test_suggest_takes_y_for_the_target():
    x = pd.DataFrame({"n": range(8), "target": [0, 1] * 4})
    assert jaxtrain.suggest((x, pd.Series(WORDS, name="kind")))["data"]["target"] == "kind"
    assert jaxtrain.suggest((x, WORDS))["data"]["target"] == "label"
