"""The hub's client against a small hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

from jaxtrain.errors import UserError
from jaxtrain.hf.pretrained import Pretrained
from tests.hf.tiny import tiny_folder
from tests.run.runs import reviews, train

pytestmark = pytest.mark.core

FIRST, SECOND = "a" * 40, "b" * 40
CONFIG = json.dumps({"model_type": "gpt2"}).encode()
COMMITS = {
    commit: {"config.json": CONFIG, "model.safetensors": save({"version": np.float32([number])})}
    for number, commit in enumerate([FIRST, SECOND])
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requests.append(self.path)
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, model, verb, revision, *name = path.split("/")
        commit = self.server.main if revision == "main" else revision
        if model == "gated" and self.headers["Authorization"] != "Bearer made-up":
            return self.reply(401, error="GatedRepo")
        if model == "absent":
            return self.reply(401, error="RepoNotFound")
        if commit not in COMMITS:
            return self.reply(404, error="RevisionNotFound")
        files = COMMITS[commit]
        if model == "pickled":
            files = {"config.json": CONFIG, "pytorch_model.bin": b"never read"}
        if verb == "resolve":
            return self.reply(200, files[name[0]], commit)
        tree = [
            {"type": "file", "path": n, "size": len(b), "oid": tag(b)} for n, b in files.items()
        ]
        return self.reply(200, json.dumps(tree).encode(), commit)

    def reply(self, status, body=b"", commit="", error=None):
        self.send_response(status)
        headers = {"X-Error-Code": error} if error else {"X-Repo-Commit": commit, "ETag": tag(body)}
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def tag(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.main, server.requests = FIRST, []
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def version(base):
    return base.checkpoint.tensors["version"].read()[0]


def test_a_gated_model_says_how_to_set_a_token(hub, monkeypatch):
    with pytest.raises(UserError, match=r"tests/gated is gated.*HF_TOKEN"):
        Pretrained.open("tests/gated")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert version(Pretrained.open("tests/gated")) == 0


def test_the_commit_is_pinned_and_then_works_offline(hub, monkeypatch):
    base = Pretrained.open("tests/model")
    assert (base.revision, base.is_local) == (FIRST, False)
    assert not any("safetensors" in request for request in hub.requests)
    hub.main = SECOND
    assert version(base) == 0
    assert version(Pretrained.open("tests/model")) == 1

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    again = Pretrained.open("tests/model", base.revision)
    assert (version(again), again.end_ids, hub.requests) == (0, [], [])
    assert Pretrained.open("tests/model").revision == SECOND
    with pytest.raises(UserError, match="could not be fetched"):
        Pretrained.open("tests/other")


def test_a_run_saves_its_model_after_the_connection_is_lost(hub, monkeypatch, tmp_path):
    pytest.importorskip("torch")
    folder, hub.main = tiny_folder(tmp_path / "tiny", "gpt2"), "c" * 40
    monkeypatch.setitem(COMMITS, hub.main, {f.name: f.read_bytes() for f in folder.iterdir()})

    def disconnect(record):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    settings = {"model": {"pretrained": "tests/model"}, "training.steps": 1}
    train(tmp_path / "run", settings, train=reviews(8), callbacks=[disconnect])
    saved = tmp_path / "run" / "model" / "generation_config.json"
    assert saved.read_bytes() == (folder / saved.name).read_bytes()


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("tests/absent", None, "neither a folder nor a model"),
        ("runs/imdb/model", None, "neither a folder nor a model"),
        ("tests/model", "v9", r"model\.revision.*'v9'"),
        ("tests/pickled", None, "Pickled.*convert"),
    ],
)
def test_refusals_name_the_cause(hub, name, revision, message):
    with pytest.raises(UserError, match=message):
        version(Pretrained.open(name, revision))
    assert not any(".bin" in request for request in hub.requests)
