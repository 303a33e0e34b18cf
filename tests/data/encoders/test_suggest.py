import numpy as np
import pytest
import yaml
from PIL import Image

from jaxtrain.config.schema import Config
from jaxtrain.data.prepare import ModelNeeds, prepare
from jaxtrain.data.suggest import suggest_config
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import CHATML, byte_level, needs_of, write_csv, write_jsonl

SENTENCES = [f"this is sentence number {n} of them" for n in range(30)]


def suggested(data, target=None):
    """The suggested config, once its data is known to prepare."""
    config = Config(**yaml.safe_load(suggest_config(str(data), target, "runs/my run #1")))
    assert config.output == "runs/my run #1"
    if config.model.name or config.model.freeze:
        needs = ModelNeeds("numbers" if config.model.name == "mlp" else "images")
    else:
        needs = needs_of(byte_level(CHATML))
    assert len(prepare(config, needs).validation)
    return config


@pytest.mark.parametrize(
    "name", ["no", "1e3", "a: b", "x #y", 'say "é"', "[z]", "back\\slash", "null"]
)
def test_odd_column_names_survive(tmp_path, name):
    path = write_csv(tmp_path / "a, b.csv", x=range(30), **{name: "ab" * 15})
    assert suggested(path, name).data.target == name


def test_a_table_of_numbers(tmp_path):
    path = write_csv(
        tmp_path / "a.csv", kind="abc" * 10, name=SENTENCES, x=range(30), year=[1, 2] * 15
    )
    config = suggested(path)
    assert (config.task, config.model.name, config.data.target) == ("classification", "mlp", "kind")
    with pytest.raises(UserError, match=r"--target.*Did you mean 'kind'"):
        suggested(path, "knid")


def test_a_quantity_is_regression(tmp_path):
    path = write_csv(tmp_path / "a.csv", rooms=[1, 2] * 15, cost=np.linspace(1, 2, 30))
    assert suggested(path).task == "regression"


def test_a_text_table(tmp_path):
    config = suggested(write_csv(tmp_path / "a.csv", id=range(30), body=SENTENCES, mood="ab" * 15))
    assert "distilbert" in config.model.pretrained
    assert (config.data.inputs, config.data.target) == (["body"], "mood")


def test_an_image_folder(tmp_path):
    for index in range(6):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (index, 0, 0)).save(tmp_path / "ab"[index % 2] / f"{index}.png")
    assert suggested(tmp_path).model.freeze == "backbone"


def test_a_table_of_image_ids(tmp_path):
    (tmp_path / "train").mkdir()
    for index in range(6):
        Image.new("RGB", (4, 4), (index, 0, 0)).save(tmp_path / "train" / f"p{index}.png")
    path = write_csv(tmp_path / "train.csv", id=[f"p{n}" for n in range(6)], breed="ab" * 3)
    config = suggested(path)
    assert (config.data.images, config.model.freeze) == (str(tmp_path / "train"), "backbone")


def test_a_chat_file(tmp_path):
    turns = [{"role": "user", "content": "fox"}, {"role": "assistant", "content": "dog"}]
    config = suggested(write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}] * 5))
    assert config.task == "causal_lm" and config.model.lora


def test_conll_and_plain_text(tmp_path):
    (tmp_path / "a.conll").write_text("the\tO\nfox\tB-x\n\n" * 5)
    assert suggested(tmp_path / "a.conll").task == "token_classification"
    (tmp_path / "a.txt").write_text(". ".join(SENTENCES))
    assert suggested(tmp_path / "a.txt").task == "causal_lm"


@pytest.mark.parametrize(("name", "end"), [("labels.csv", ""), ("train_labels.csv", ".png")])
def test_a_table_of_labels_finds_the_train_folder(tmp_path, name, end):
    (tmp_path / "train").mkdir()
    for index in range(6):
        Image.new("RGB", (4, 4), (index, 0, 0)).save(tmp_path / "train" / f"p{index}.png")
    path = write_csv(tmp_path / name, id=[f"p{n}{end}" for n in range(6)], breed="ab" * 3)
    assert suggested(path).data.images == str(tmp_path / "train")


def test_targets_come_from_a_list_or_from_the_sample_submission(tmp_path):
    flags = {"rude": [0, 1] * 15, "spam": [0, 0, 1] * 10}
    path = write_csv(tmp_path / "train.csv", id=range(30), **flags, x=range(30), score=range(30))
    config = suggested(path, "X, score")
    assert (config.task, config.data.target) == ("regression", ["x", "score"])
    write_csv(tmp_path / "sample_submission.csv", id=[30], Rude=[0.5], spam=[0.5])
    config = suggested(path)
    assert (config.task, config.data.target) == ("classification", ["rude", "spam"])
