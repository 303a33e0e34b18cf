"""`push`, with the hub's real client and a stand-in for the hub."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import optax
import pytest
import yaml
from huggingface_hub import ModelCard, constants
from PIL import Image

import jaxtrain
from jaxtrain.cli import main as cli
from jaxtrain.errors import JaxtrainError, UserError
from tests.hf.tiny import tiny_folder
from tests.inference.hub import TOKEN, Hub, Repository, point_client_at
from tests.inference.models import PAIRS, as_saved, random_model, tokenizer
from tests.notebooks.machines import serving
from tests.run.runs import train

core = pytest.mark.core
OWN_MODEL = """
from flax import nnx

def build(spec, rngs):
    return nnx.Sequential(lambda x: x.mean((1, 2)), nnx.Linear(3, spec.outputs, rngs=rngs))
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    state = {"repositories": {}, "blobs": {}, "received": []}
    with serving(Hub, **state) as address:
        point_client_at(address, tmp_path, monkeypatch)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield SimpleNamespace(address=address, **state)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home-of-ada")
    rows = [f"{n},{('no', '`a|b`')[n % 2]}" for n in range(20)]
    (folder / "salaries.csv").write_text("\n".join(["x,label", *rows]))
    changes = {
        "data": {"train": str(folder / "salaries.csv"), "validation": 0.2},
        "training.steps": 2,
        "checkpoint.mirror": str(folder / "mirror"),
    }
    return train(folder / "run", changes)


@pytest.fixture
def run(trained, tmp_path):
    return jaxtrain.load(shutil.copytree(trained.folder, tmp_path / "run"))


def downloaded(repository, folder):
    folder.mkdir()
    for name, content in repository.files.items():
        (folder / name).write_bytes(content)
    return folder


def assert_lacks(repository, *words):
    for name, content in repository.files.items():
        assert not [word for word in words if str(word).encode() in content], name


@core
def test_a_private_copy_predicts_as_the_run_and_names_nothing_local(hub, run, tmp_path, capsys):
    (run.folder / "model" / "notes.txt").write_text("not for others")
    assert cli.run(["push", str(run.folder), "ada/first"]) == 0
    assert capsys.readouterr().out == f"{hub.address}/ada/first\n"
    pushed = hub.repositories["ada/first"]
    assert pushed.private
    assert_lacks(pushed, "home-of-ada", "salaries", tmp_path, TOKEN, "not for others")

    copy, rows = jaxtrain.load(downloaded(pushed, tmp_path / "copy")), {"x": [1, 8]}
    np.testing.assert_array_equal(*(r.predict(rows, probabilities=True) for r in (copy, run)))
    card = pushed.files["README.md"].decode()
    assert f"| validation | `loss` | {run.summary['validation']['loss']:.4g} |" in card
    config = yaml.safe_load(card.split("```")[1].removeprefix("yaml"))
    assert config["data"] == {"train": "(local)", "validation": 0.2}
    assert (config["model"]["hidden"], config["training"]["steps"]) == ([16], 2)


@core
@pytest.mark.parametrize(
    ("held", "public", "message"),
    [
        (Repository(private=False), False, "exists and is public"),
        (Repository(private=True), True, "exists and is private"),
        (Repository(True, {"model.safetensors": b"theirs"}), False, "push did not write"),
    ],
)
def test_an_existing_repository_is_left_alone(hub, run, held, public, message):
    hub.repositories["ada/old"], before = held, held.commit
    with pytest.raises(UserError, match=message):
        run.push("ada/old", public=public)
    assert (held.commit, hub.blobs) == (before, {})
    assert not any(b"jaxtrain" in body for body in hub.received)


@core
def test_pushing_again_replaces_only_what_push_wrote(hub, run):
    run.push("ada/again", public=True)
    pushed = hub.repositories["ada/again"]
    assert not pushed.private
    first = dict(pushed.files)
    pushed.files |= {"adapter_config.json": b"{}", "LICENSE": b"mine"}
    (run.folder / "summary.json").write_text('{"status": "paused", "test": {"loss": 0.125}}')
    run.push("ada/again", public=True)
    assert pushed.files.keys() == {*first, "LICENSE"}
    assert b"had not ended" in pushed.files["README.md"]

    pushed.files["README.md"] = edited = first["README.md"].replace(b"## Config", b"## Recipe")
    run.push("ada/again", public=True)
    assert pushed.files["README.md"] == edited


@core
def test_failures_say_what_to_do(hub, run, monkeypatch):
    for name in ("model", "ada/a b", "a/b/c", "https://example.com/ada/model"):
        with pytest.raises(UserError, match="OWNER/NAME"):
            run.push(name)
    with pytest.raises(UserError, match="may not write to bob/model"):
        run.push("bob/model")
    with pytest.raises(JaxtrainError, match=r"Out of order.*run it again"):
        run.push("ada/flaky")
    monkeypatch.setenv("HF_TOKEN", "an-expired-token")
    with pytest.raises(UserError, match="does not accept your token") as refusal:
        run.push("ada/model")
    assert "an-expired-token" not in str(refusal.value)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        run.push("ada/model")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="none is set"):
        run.push("ada/model")


@core
@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("model.safetensors", b"head", b"heat", "missing or damaged"),
        ("preprocessing.json", b'"no"', b'"hf_' + b"a" * 34 + b'"', "holds a token"),
        ("preprocessing.json", b'"no"', b'"ftp://ada:secret@example.com"', "a password"),
    ],
)
def test_damage_and_secrets_stop_it_before_any_request(hub, run, name, old, new, message):
    file = run.folder / "model" / name
    file.write_bytes(file.read_bytes().replace(old, new))
    with pytest.raises(UserError, match=message):
        jaxtrain.load(run.folder).push("ada/model")
    assert hub.received == []


def test_the_card_says_only_what_is_true_of_the_weights(hub, tmp_path):
    changes = {"data.limit": 20, "data.validation": 0.5, "training.epochs": 3}
    run = train(tmp_path / "run", changes, optimizer=lambda rate: optax.sgd(-rate))
    assert run.summary["model_step"] < run.summary["steps"]
    run.push("ada/worse")
    card = hub.repositories["ada/worse"].files["README.md"].decode()
    assert "| validation |" in card
    assert "| train |" not in card
    assert "Train, at the end" in (run.folder / "report.html").read_text()
    optimizer = yaml.safe_load(card.split("```")[1].removeprefix("yaml"))["optimizer"]
    assert (optimizer["name"], "betas" in optimizer) == ("(given in Python)", False)


def test_the_paths_of_own_code_and_images_stay_here(hub, tmp_path):
    (tmp_path / "secret_project.py").write_text(OWN_MODEL)
    for n in range(4):
        Image.new("RGB", (4, 4), (60 * n, 0, 0)).save(tmp_path / f"{n}.png")
    (tmp_path / "t.csv").write_text("image,label\n0.png,a\n1.png,b\n2.png,a\n3.png,b\n")
    changes = {
        "model": {"factory": f"{tmp_path}/secret_project.py:build"},
        "data": {"train": str(tmp_path / "t.csv"), "images": str(tmp_path)},
        "training.steps": 1,
    }
    train(tmp_path / "run", changes).push("ada/own")
    assert_lacks(hub.repositories["ada/own"], tmp_path.name, "secret_project")


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "is_local"), [({}, False), ({}, True), (None, False)])
def test_a_language_model_names_its_base_only_if_that_is_on_the_hub(hub, tmp_path, lora, is_local):
    pytest.importorskip("torch")
    base = tiny_folder(tmp_path / "base", "llama")
    for name in ("config.json", "tokenizer_config.json"):
        notes = {"vocab_file": f"{tmp_path}/vocab", "cached_at": str(base), "token": "hunter2"}
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | notes))
    held = Repository(False, {file.name: file.read_bytes() for file in base.iterdir()})
    hub.repositories["bob/base"] = held
    model = {"pretrained": str(base) if is_local else "bob/base", "lora": lora}
    changes = {"task": "causal_lm", "model": model, "training.steps": 1}
    run = train(tmp_path / "run", changes, train={"text": ["ab cd"]})
    run.push("ada/tuned")

    pushed = hub.repositories["ada/tuned"]
    assert_lacks(pushed, tmp_path.name, "hunter2")
    card = ModelCard(pushed.files["README.md"].decode())
    assert card.data.base_model == (None if is_local else "bob/base")
    assert card.data.library_name == ("transformers" if lora is None else "peft")
    if not is_local:
        assert held.commit in card.text
        copy = jaxtrain.load(downloaded(pushed, tmp_path / "copy"))
        rows = {"text": ["ab cd"]}
        assert copy.evaluate(rows)["loss"] == run.evaluate(rows)["loss"]
    if lora is not None and not is_local:  # The pushed adapter is trained on, and pushed in turn.
        model["pretrained"], started_at = "ada/tuned", pushed.commit
        train(tmp_path / "next", changes, train={"text": ["ab cd"]}).push("ada/next")
        card = ModelCard(hub.repositories["ada/next"].files["README.md"].decode())
        assert card.data.base_model == "bob/base"
        assert f"pretrained: ada/tuned\n  revision: {started_at}" in card.text


def test_a_preference_model_goes_up_without_its_run(hub, tmp_path):
    model = random_model("llama")
    as_saved(tmp_path / "model", model, tokenizer("qwen"), PAIRS).push("ada/polite")
    pushed = hub.repositories["ada/polite"]
    assert_lacks(pushed, tmp_path.name)
    assert b"task: preference" in pushed.files["README.md"]
    copy = type(model).from_pretrained(downloaded(pushed, tmp_path / "copy"))
    assert copy.lm_head.weight.equal(model.lm_head.weight)
