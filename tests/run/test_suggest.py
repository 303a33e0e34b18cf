"""`jaxtrain.suggest`: what `init` chooses, from Python."""

import numpy as np
import pytest
import yaml

import jaxtrain
from jaxtrain import UserError
from jaxtrain.cli.main import run as command
from tests.run.runs import on_devices

COLUMNS = {
    "id": list(range(40)),
    "size": [n % 7 + 0.5 for n in range(40)],
    "weight": [n * 1.7 for n in range(40)],
    "kind": ["cat", "dog"] * 20,
}


@pytest.fixture
def table(tmp_path):
    rows = [COLUMNS, *zip(*COLUMNS.values(), strict=True)]
    (tmp_path / "pets.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    return tmp_path / "pets.csv"


def test_it_is_the_config_of_init_and_prints_the_comments(table, capsys):
    out = table.with_name("pets.yaml")
    assert command(["init", str(table), "--out", str(out), "--set", "training.epochs=2"]) == 0
    capsys.readouterr()
    config = jaxtrain.suggest(table, output="runs/pets", settings={"training.epochs": 2})
    assert config == yaml.safe_load(out.read_text())
    assert (config["task"], config["data"]["target"]) == ("classification", "kind")
    said = capsys.readouterr().err
    assert said.count("Left out: id") == 1 and "a guess: check it" in said
    assert "--config" not in said


@pytest.mark.parametrize(
    "dotted",
    [
        {"data.target": "weight"},
        {"data.target": "weight", "data.inputs": ["size"], "data.folds": 3},
        {"model.name": "mlp", "model.hidden": [8], "training.steps": 4},
    ],
)
def test_sections_mean_what_dotted_keys_do(table, dotted):
    nested = {}
    for key, value in dotted.items():
        section, name = key.split(".")
        nested.setdefault(section, {})[name] = value
    config = jaxtrain.suggest(table, settings=nested)
    assert config == jaxtrain.suggest(table, settings=dotted)
    assert config["task"] == ("regression" if "data" in nested else "classification")


def test_a_revision_that_is_not_text_is_read_as_the_config_reads_it(table, tmp_path):
    settings = {"model.pretrained": tmp_path / "absent", "model.revision": [1]}
    with pytest.raises(UserError, match=r"model\.revision"):
        jaxtrain.suggest(table, settings=settings)


def test_several_targets_and_pythons_own_values(table, tmp_path):
    settings = {"model.hidden": (np.int64(8), 4), "checkpoint.mirror": tmp_path / "mirror"}
    config = jaxtrain.suggest(table, ["size", "weight"], output=tmp_path, settings=settings)
    assert (config["task"], config["data"]["target"]) == ("regression", ["size", "weight"])
    assert (config["output"], config["model"]["hidden"]) == (str(tmp_path), [8, 4])
    assert config["checkpoint"] == {"mirror": str(tmp_path / "mirror")}


def test_a_dataframe_is_read_and_passed_to_train_again(table, tmp_path, capsys):
    frame = pytest.importorskip("pandas").DataFrame(COLUMNS)
    options = {"output": tmp_path / "run", "settings": {"training.epochs": 1}}
    config, of_file = (jaxtrain.suggest(data, "weight", **options) for data in (frame, table))
    assert "jaxtrain.train(config, train=DATA)" in capsys.readouterr().err
    del of_file["data"]["train"]
    assert config == of_file
    with on_devices(1):
        assert jaxtrain.train(config, train=frame).summary["train"]["examples"] == 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "kynd"}, r"`target`.*Did you mean 'kind'"),
        ({"settings": {"training.epoch": 2}}, r"unknown key training\.epoch"),
        ({"settings": {"model.hidden": {8}}}, "settings: a config cannot hold a set"),
    ],
)
def test_mistakes_are_put_in_pythons_terms(table, options, message):
    with pytest.raises(UserError, match=message):
        jaxtrain.suggest(table, **options)


def test_a_setting_that_a_message_asks_for_is_shown_as_an_argument(tmp_path):
    rows = [f"a review of film number {n} of many\t{'ab'[n % 2]}" for n in range(30)]
    (file := tmp_path / "a.tsv").write_text("\n".join(rows))
    with pytest.raises(UserError, match=r"write: settings=\{'data\.header': False"):
        jaxtrain.suggest(file)
    config = jaxtrain.suggest(file, "column_2", settings={"data.header": False})
    assert config["data"]["inputs"] == ["column_1"]
