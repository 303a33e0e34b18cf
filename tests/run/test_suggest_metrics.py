"""What `init` says about metrics and folds."""

import numpy as np
import pytest
import yaml

from jaxtrain import UserError
from jaxtrain.training.suggest import suggest_config
from tests.data.encoders.helpers import write_csv

ROWS = 100
TEXTS = [f"this is sentence number {n} of the many that there are" for n in range(ROWS)]
SKEWED = np.exp(np.linspace(1, 9, ROWS)).round(2)


def written(folder, settings=None, **columns):
    return suggest_config(str(write_csv(folder / "a.csv", **columns)), None, "run", settings or {})


@pytest.mark.parametrize("inputs", [{"x": np.arange(ROWS) % 7}, {"text": TEXTS}])
@pytest.mark.parametrize(
    ("labels", "advice"),
    [
        (["ok"] * 95 + ["fraud"] * 5, ["'fraud' is 5% of the rows", "macro_f1"]),
        (["no"] * 95 + ["yes"] * 5, ["'yes' is 5% of the rows", "average_precision"]),
        ([1, 2, 3, 4, 5] * 20, ["ordered", "monitor: qwk"]),
        (["low", "medium", "high", "very high"] * 25, ["monitor: qwk", "data.labels"]),
        (SKEWED, ["target_transform: log1p", "monitor: rmsle"]),
        (["cat", "dog", "eel", "fox"] * 25, []),
        (np.linspace(0, 9, ROWS), []),
        (SKEWED - 50, []),
    ],
)
def test_the_metrics_that_suit_the_target(tmp_path, inputs, labels, advice):
    text = written(tmp_path, **inputs, label=labels)
    lines = [line for line in text.splitlines() if "monitor" in line]
    assert len(lines) == bool(advice) and all(line.startswith("#") for line in lines)
    assert all(words in lines[0] for words in advice)
    assert "folds: 5" in next(line for line in text.splitlines() if "validation:" in line)


def test_no_folds_are_offered_to_a_task_that_has_none(tmp_path):
    assert "folds: 5" not in written(tmp_path, text=TEXTS)


@pytest.mark.parametrize("split", [{"data.folds": 5}, {}])
def test_a_group_and_a_weight_are_neither_target_nor_left_out(tmp_path, split):
    settings = {"data.group": "owner", "data.weight": "trust"} | split
    columns = {"text": TEXTS, "kind": "ab" * 50, "trust": [1, 2] * 50, "owner": "uvwxy" * 20}
    text = written(tmp_path, settings, **columns)
    data = yaml.safe_load(text)["data"]
    assert (data["target"], data["inputs"], data["group"]) == ("kind", ["text"], "owner")
    assert (data.get("folds"), data.get("validation")) == ((5, None) if split else (None, 0.2))
    assert "Left out" not in text
    with pytest.raises(UserError, match=r"data\.group.*Did you mean 'owner'"):
        written(tmp_path, settings | {"data.group": "ownr"}, **columns)


def test_folds_keep_early_stopping_and_a_transform_means_regression(tmp_path):
    settings = {"data.folds": 5, "data.target_transform": "log1p"}
    config = yaml.safe_load(written(tmp_path, settings, x=SKEWED, label=[0, 1, 2, 9] * 25))
    assert config["task"] == "regression" and config["training"]["early_stopping"]


@pytest.mark.parametrize("inputs", [{"x": np.arange(ROWS) % 7}, {"text": TEXTS}])
def test_qwk_of_unordered_words_is_refused_as_train_would(tmp_path, inputs):
    with pytest.raises(UserError, match="qwk needs the labels' order"):
        written(tmp_path, {"training.monitor": "qwk"}, **inputs, label=[*"abcd"] * 25)
