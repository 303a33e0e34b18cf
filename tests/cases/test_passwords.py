"""A password in a URL is used, and appears in no file, log or message."""

import json
import logging
import os
import random
import traceback
from pathlib import Path
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
import yaml
from fsspec.implementations.local import LocalFileSystem

import jaxtrain
from jaxtrain.errors import JaxtrainError
from jaxtrain.passwords import without_passwords
from tests.run.runs import settings

PASSWORD = "hunter2-Zq"
SERVER = f"vault://ada:{PASSWORD}@server"


class Vault(LocalFileSystem):
    """The folder `server`, behind a password that its errors quote, as some clients' do."""

    protocol, cachable, is_down = "vault", False, False

    def __init__(self, password):
        super().__init__()
        self.password = password
        if password != PASSWORD:
            raise PermissionError(f"530 Login incorrect: ada/{password}")

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": unquote(urlsplit(url).password or "")}

    @classmethod
    def _strip_protocol(cls, path):
        return str(Path("server" + urlsplit(path).path).resolve()) if "://" in path else path

    def _open(self, path, mode="rb", **options):
        if self.is_down and "w" in mode:
            raise ConnectionError(f"lost the session of ada:{self.password}")
        return super()._open(path, mode, **options)


fsspec.register_implementation("vault", Vault, clobber=True)


@pytest.fixture
def seen(tmp_path, monkeypatch, caplog, cli):
    """Runs commands. Afterwards, all that they printed, logged and wrote is searched."""
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.DEBUG, "jaxtrain")
    changes = {"training.steps": 4, "data.validation": 0.2, "logging.tensorboard": True}
    tree = settings("run", changes).model_dump(exclude_unset=True)
    Path("c.yaml").write_text(yaml.safe_dump(tree))
    printed = []

    def command(line, status=0):
        printed.append(cli(line, status))
        return printed[-1]

    yield command
    logged = [record.getMessage() for record in caplog.get_records("call")]
    assert not [text for text in printed + logged if "hunter2" in text]
    for path in tmp_path.rglob("*"):
        assert "hunter2" not in os.fspath(path)
        assert not path.is_file() or b"hunter2" not in path.read_bytes(), path


def test_a_mirror_and_a_start_behind_a_password_work(seen):
    train = f"train --config c.yaml --set checkpoint.mirror={SERVER}/run"
    seen(train)
    assert "vault://server/run" in Path("server/run/config.yaml").read_text()
    assert "Continuing from step 4" in seen(f"{train} --set output=other --set training.steps=6")
    seen(f"{train} --set seed=1 --set output=third", 2)
    seen(f"{train} --set output=other --restart")
    assert "accuracy" in seen(f"evaluate {SERVER}/run")
    seen(f"report {SERVER}/run run --out both.html")

    start = (
        f"--config c.yaml --set output=next --set model={{}} --set model.pretrained={SERVER}/run"
    )
    seen(f"plan {start} --json")
    start += " --set model.revision=v1"
    assert "has no effect" in seen(f"train {start}")
    assert "Continuing" in seen(f"train {start} --set training.steps=6")


@pytest.mark.slow
def test_folds_and_sweeps(seen):
    mirror = f"--config c.yaml --set checkpoint.mirror={SERVER}"
    folds = "--set data.validation=null --set data.folds=2"
    seen(f"train {mirror}/folds --set output=folds {folds}")
    assert "accuracy" in seen(f"evaluate {SERVER}/folds")
    seen(f"train {mirror}/run")
    tries = f"--try 'model=[{{pretrained: \"{SERVER}/run\"}},{{name: mlp}}]'"
    seen(f"sweep {mirror}/sweep --set output=sweep {tries} --json")
    seen(f"evaluate {SERVER}/sweep", 2)


def test_a_mirror_at_the_top_of_its_server(seen):
    seen(f"train --config c.yaml --set checkpoint.mirror={SERVER}")
    assert "accuracy" in seen(f"evaluate {SERVER}")


def test_a_place_that_is_not_used(seen):
    assert "no effect" in seen(f"train --config c.yaml --set data.images={SERVER}/pictures")


def test_a_run_that_stored_one_loses_it_when_it_grows(seen):
    seen("train --config c.yaml")
    record = json.loads(Path("run/run.json").read_text())
    record["given"]["checkpoint.mirror"] = record["config"]["checkpoint"]["mirror"] = SERVER
    del record["crc32"]
    Path("run/run.json").write_text(json.dumps(record))
    Path("run/config.yaml").write_text(yaml.safe_dump(record["config"]))
    seen("report run --out before.html")
    seen("train --config c.yaml --set training.steps=6")


def test_a_librarys_errors_are_quoted_without_it(seen, monkeypatch):
    wrong = "vault://ada:hunter2%2Fwrong@server/run"
    assert "Login incorrect" in seen(f"evaluate {wrong}", 1)
    assert "Login incorrect" in seen(f"train --config c.yaml --set checkpoint.mirror={wrong}", 1)
    monkeypatch.setattr(Vault, "is_down", True)
    with pytest.raises(JaxtrainError, match="lost the session") as failure:
        jaxtrain.train(settings("run", {"checkpoint.mirror": f"{SERVER}/run", "training.steps": 1}))
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize(
    "setting",
    [
        *(f"data.{key}=URL" for key in ("train", "validation", "test")),
        *(f"{key}=URL" for key in ("output", "hardware.program_cache", "checkpoint", "seed")),
        "checkpoint.mirror=[URL]",
        "checkpoint.mirror:URL",
        "checkpoint.mirror=un+URL",
        "model={factory:' URL'}",
        "model={pretrained:' URL'}",
    ],
)
def test_a_refusal_names_the_place_without_it(seen, setting):
    url = f"vault://ada:{PASSWORD}{'x' * 60}@server/a.csv"
    url = url.replace("x" * 60, "") if "pretrained" in setting else url
    assert "Error" in seen(f"train --config c.yaml --set {setting.replace('URL', url)}", 2)


def test_a_stray_argument(cli, capsys):
    with pytest.raises(SystemExit):
        cli(f"train --config c.yaml checkpoint.mirror={SERVER}/run")
    assert "arguments: checkpoint.mirror=vault://server/run" in capsys.readouterr().err


def test_any_password_goes_and_the_place_stays():
    rng = random.Random(0)
    for _ in range(500):
        password = "Q" + "".join(rng.choices("aZ9@:/?#%&= '\"\\é", k=rng.randint(0, 12)))
        if ":/" not in password:
            url = f"sftp://ada:{password}@host:22/runs/a"
            assert without_passwords(f"{url} and {url}") == " and ".join(
                ["sftp://host:22/runs/a"] * 2
            )


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://ghp_token@host/a", "https://host/a"),
        ("az://box/run?sv=1&sig=abc%3D&x=2", "az://box/run?sv=1&sig=***&x=2"),
        ("/work/ftp:/ada:pw@host/a", "/work/ftp:/host/a"),
        ("hf:/data@train", None),
        ("hf:owner/name:config@train", None),
        ("file:///ada@home/run", None),
        ("hf://datasets/a/b@main/run", None),
        ("http://host:8080/a is no tfds:mnist@train", None),
        ("gs://bucket: write to ada@home", None),
    ],
)
def test_other_addresses(text, shown):
    assert without_passwords(text) == (shown or text)
