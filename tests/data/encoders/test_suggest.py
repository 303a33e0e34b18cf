import numpy as np
import pytest
import yaml
from PIL import Image

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.prepare import prepare
from jaxtrain.errors import UserError
from jaxtrain.tasks import TASKS
from jaxtrain.training.suggest import suggest_config
from tests.data.encoders.helpers import CHATML, byte_level, needs_of, write_csv, write_jsonl
from tests.hf.tiny import tiny_folder

SENTENCES = [f"this is sentence number {n} of them" for n in range(30)]


def suggested(data, target=None):
    """The suggested config, once its data is known to prepare."""
    config = Config(**yaml.safe_load(suggest_config(str(data), target, "runs/my run #1")))
    assert config.output == "runs/my run #1"
    if config.model.name or config.model.freeze:
        needs = ModelNeeds("numbers" if config.model.name == "mlp" else "images")
    else:
        needs = needs_of(byte_level(CHATML))
    assert len(prepare(config, TASKS[config.task], needs).validation)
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


def test_a_blank_among_flags_does_not_make_them_quantities(tmp_path):
    path = write_csv(tmp_path / "a.csv", x=range(30), a=[0, 1] * 15, b=[1, 1, 0] * 9 + [0, "", 1])
    with pytest.raises(UserError, match="line 30: with several targets, each must be 0 or 1"):
        suggested(path, "a,b")


def test_a_text_table(tmp_path):
    config = suggested(write_csv(tmp_path / "a.csv", id=range(30), body=SENTENCES, mood="ab" * 15))
    assert "distilbert" in config.model.pretrained
    assert (config.data.inputs, config.data.target) == (["body"], "mood")


@pytest.mark.parametrize(
    ("positions", "settings", "expected"),
    [(128, {}, 128), (512, {}, 256), (128, {"data.max_length": 100}, 100), (None, {}, 256)],
)
def test_the_length_fits_the_users_model(tmp_path, positions, settings, expected):
    model = tmp_path / "model"
    if positions:
        tiny_folder(model, "bert", max_position_embeddings=positions)
    path = write_csv(tmp_path / "a.csv", body=SENTENCES, mood="ab" * 15)
    text = suggest_config(str(path), None, "run", {"model.pretrained": str(model), **settings})
    assert yaml.safe_load(text)["data"]["max_length"] == expected


def test_questions_about_a_context(tmp_path):
    columns = {"question": ["who?"] * 30, "context": SENTENCES, "answer": SENTENCES}
    assert suggested(write_csv(tmp_path / "a.csv", **columns)).task == "question_answering"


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


def written(path, target, **settings):
    settings = {key.replace("_", ".", 1): value for key, value in settings.items()}
    return yaml.safe_load(suggest_config(str(path), target, "run", settings))


@pytest.mark.parametrize(
    ("names", "task"),
    [
        (
            "Educational aid|medications|paid|bid|Prepaid|LOCATIONS|covid_cases|Valid votes",
            "regression",
        ),
        (
            "Cover_Type|prdtypecode|userid|cat_2|CATEGORIE|Type of loan|classe|geoid|id_species",
            "classification",
        ),
    ],
)
def test_only_a_name_for_classes_makes_counts_classes(tmp_path, names, task):
    for name in names.split("|"):
        path = write_csv(tmp_path / "a.csv", x=range(60), **{name: [*range(2, 47, 3)] * 4})
        assert (name, written(path, name)["task"]) == (name, task)


def test_a_few_amounts_are_a_quantity(tmp_path):
    path = write_csv(tmp_path / "a.csv", x=range(4), amount=[100.0, -63.89, -47.0, -25.0])
    assert written(path, "amount")["task"] == "regression"


LONG = [f"{text}, which goes on for several more words" for text in SENTENCES]
TERMS = [f"18{n + 60}.05.12 - 1893.10.30 (Death)" for n in range(30)]
NUMBERS = {"a": range(30), "b": [1, 2] * 15}
KINDS = dict.fromkeys(("party", "region", "leader", "reason"), "abc" * 10)


@pytest.mark.parametrize(
    ("columns", "settings", "inputs"),
    [
        ({"term": SENTENCES, "party": "abc" * 10}, {}, ["term"]),
        ({"term": SENTENCES, "party": "abc" * 10}, {"model_name": "mlp"}, None),
        ({"term": SENTENCES, **KINDS}, {}, ["term"]),
        ({"term": TERMS, **KINDS}, {}, None),
        ({"term": TERMS, "story": LONG, **KINDS}, {}, ["story"]),
        ({"term": SENTENCES, **NUMBERS}, {}, None),
        ({"term": SENTENCES, **NUMBERS}, {"model_name": "lstm"}, ["term"]),
        ({"term": SENTENCES, **NUMBERS}, {"data_inputs": ["a", "b", "term"]}, ["a", "b", "term"]),
        ({"story": LONG[:9] + [""] * 21, **KINDS}, {}, None),
    ],
)
def test_a_text_displaces_a_table_only_if_it_says_more(tmp_path, columns, settings, inputs):
    config = written(write_csv(tmp_path / "a.csv", **columns, y="ab" * 15), "y", **settings)
    assert config["data"].get("inputs") == inputs
    assert (config["model"].get("name") == "mlp") == (not inputs)


def test_a_named_text_model_gets_a_schedule_for_fine_tuning(tmp_path):
    words = ["cat", "dog", "fox"] * 10
    path = write_csv(tmp_path / "a.csv", first=words, second=words[::-1], y="ab" * 15)
    config = written(path, "y", model_pretrained=str(tiny_folder(tmp_path / "model", "bert")))
    assert config["training"]["epochs"] <= 10 and config["optimizer"]["warmup"]


def test_a_table_in_a_text_file_is_told_to_name_its_separator(tmp_path):
    (path := tmp_path / "a.txt").write_text("x|y\n" + "".join(f"{n}|{n % 2}\n" for n in range(30)))
    with pytest.raises(UserError, match=r"read as running text(.|\n)*--set data\.separator"):
        written(path, "y")
    assert written(path, "y", data_separator="|")["task"] == "classification"


@pytest.mark.product
@pytest.mark.parametrize("seed", range(4))
def test_counts_are_told_from_class_numbers_by_their_shape(tmp_path, caplog, seed):
    random = np.random.default_rng(seed)
    counts = random.negative_binomial(4, 0.15, 4000).clip(max=60)
    for name, values, task in (
        ("riders", counts, "regression"),
        ("author", random.permutation(61)[counts], "classification"),
        ("digit", random.integers(20, size=4000), "classification"),
        ("label", counts, "classification"),
    ):
        path = write_csv(tmp_path / "a.csv", x=range(4000), **{name: values})
        assert written(path, name)["task"] == task
        caplog.clear()
        written(path, name, task="classification")
        assert ("look like a quantity" in caplog.text) == (task == "regression")


@pytest.mark.parametrize(("rare", "common"), [("1", "0"), ("0", "1"), ("no", "yes"), ("1", "2")])
def test_f1_is_advised_only_if_it_scores_the_rare_class(tmp_path, rare, common):
    path = write_csv(tmp_path / "a.csv", x=range(60), y=([rare] + [common] * 5) * 10)
    assert ("average_precision" in suggest_config(path, "y", "run")) == (rare == "1")


def test_a_refusal_names_the_task_that_was_guessed(tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat, "a": "x", "b": "y"}] * 30)
    with pytest.raises(UserError, match="For causal_lm, this model reads one column or a pair"):
        suggest_config(path, None, "run", {"data.inputs": ["a", "b", "messages"]})
