"""The hub's client against a small hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import save

from jaxtrain.cli.main import run
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hf.hub import BOT, TITLE
from jaxtrain.hf.pretrained import Pretrained
from tests.hf.test_peft_adapter import edit_config, peft_adapter
from tests.hf.tiny import tiny_folder, tiny_tokenizer
from tests.inference.hub import point_client_at
from tests.run.runs import reviews, train, train_until

pytestmark = pytest.mark.core

FIRST, SECOND = "a" * 40, "b" * 40
CONFIG = json.dumps({"model_type": "gpt2"}).encode()
PAGE = b"<!doctype html><title>Sign in</title>"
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
        if path.endswith("/discussions") or "/commits/" in path:
            return self.about_pull_requests(unquote(path))
        _, _, model, verb, revision, *name = path.split("/")
        commit = self.server.main if revision == "main" else revision
        if self.server.failures:
            self.server.failures -= 1
            return self.reply(400, error="Unavailable")  # A status that no client tries again.
        if fault := self.server.faults.get(name[0] if name else "list"):
            return self.go_wrong(fault, COMMITS[commit].get(name[0]) if name else b"", commit)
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
            if name[0] not in files:
                return self.reply(404, error="EntryNotFound")
            return self.reply(200, files[name[0]], commit)
        if verb == "revision":  # Older clients list the files this way.
            about = {"id": model, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            about["private"] = model == "private"
            return self.reply(200, json.dumps(about).encode(), commit)
        tree = [entry(path, body) for path, body in files.items()]
        return self.reply(200, json.dumps(tree).encode(), commit)

    def go_wrong(self, fault, body, commit):
        if isinstance(fault, int):
            return self.reply(fault, error="Unavailable")
        if fault == "portal":  # A proxy's own page has none of the hub's headers.
            return self.reply(200, PAGE, error="None")
        return self.reply(200, PAGE if fault == "page" else body[:-4] + bytes(4), commit)

    def about_pull_requests(self, path):
        """The server's `pulls` are (author, title, commits from the newest), or an error status."""
        if isinstance(pulls := self.server.pulls, int):
            return self.reply(pulls, error="Refused")
        when = "2025-01-01T00:00:00.000Z"
        if "/commits/" in path:
            blank = {"authors": [], "date": when, "title": "", "message": ""}
            history = pulls[int(path.rpartition("refs/pr/")[2])][2]
            return self.reply(200, json.dumps([{"id": each, **blank} for each in history]).encode())
        shared = {"status": "open", "isPullRequest": True, "createdAt": when}
        shared["repo"] = {"name": "tests/model", "type": "model"}
        listed = [
            {"num": number, "author": {"name": author}, "title": title, **shared}
            for number, (author, title, _) in enumerate(pulls)
        ]
        page = {"discussions": listed, "count": len(listed), "start": 0}
        return self.reply(200, json.dumps(page).encode())

    def reply(self, status, body=b"", commit="", error=None):
        self.send_response(status)
        headers = {"X-Error-Code": error} if error else {"X-Repo-Commit": commit, "ETag": tag(body)}
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def entry(path, body):
    listed = {"type": "file", "path": path, "size": len(body), "oid": tag(body)}
    large = {"oid": hashlib.sha256(body).hexdigest(), "size": len(body), "pointerSize": 130}
    return listed | ({"lfs": large} if path.endswith(".safetensors") else {})


def tag(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.main, server.requests, server.failures, server.pulls = FIRST, [], 0, []
    server.faults = {}
    # The client tries again for half a minute.
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    point_client_at(f"http://127.0.0.1:{server.server_port}", tmp_path, monkeypatch)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def version(base):
    return base.state_dict.tensors["version"].read()[0]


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


@pytest.fixture
def whole(hub, monkeypatch):
    """A model with files that it could do without."""
    optional = {"generation_config.json": b'{"eos_token_id": 7}', "tokenizer.json": b'{"a": 1}'}
    optional |= {"chat_template.jinja": b"{{ messages }}"}
    monkeypatch.setitem(COMMITS, SECOND, COMMITS[SECOND] | optional)
    hub.main = SECOND
    return hub


def read_all(name="tests/model"):
    base = Pretrained.open(name)
    texts = {file.name: file.read_bytes() for file in base.files.tokenizer_files()}
    return version(base), base.end_ids, texts.get("chat_template.jinja")


FILES = ["config.json", "model.safetensors", "generation_config.json", "chat_template.jinja"]
CAUSES = {
    429: r"answered 429 \(Too Many Requests\)\. Wait",
    503: r"answered 503 \(Service Unavailable\)\. Wait",
    "portal": "something other than the hub answered",
    "page": "arrived damaged",
    "zeros": "arrived damaged",
}


@pytest.mark.parametrize(
    ("part", "fault"),
    [(part, fault) for part in ["list", *FILES] for fault in (429, 503, "portal")]
    + [(part, "page") for part in FILES]
    + [(part, "zeros") for part in FILES[:3]],
)
def test_a_fault_is_named_and_leaves_nothing_in_the_way(whole, part, fault):
    whole.faults = {part: fault}
    with pytest.raises(JaxtrainError, match=CAUSES[fault]) as failure:
        read_all()
    assert not isinstance(failure.value, UserError)
    whole.faults = {}
    assert read_all() == (1, [7], b"{{ messages }}")


def test_a_model_that_was_read_once_outlasts_an_outage(whole):
    first, whole.failures = read_all(), 100
    assert read_all() == first


def test_an_outage_is_not_taken_for_a_misspelt_run(hub, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.faults = {"config.json": 503}
    assert run(["generate", "tests/model", "--prompt", "a"]) == 1
    assert "the hub answered 503" in capsys.readouterr().err


def test_another_programs_cache_is_trusted_only_on_the_users_word(whole, monkeypatch):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("tests/model", name)
    whole.failures = 100
    with pytest.raises(JaxtrainError, match=r"answered 400.*HF_HUB_OFFLINE=1"):
        read_all()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_all() == (1, [], None)
    with pytest.raises(UserError, match="could not be fetched"):
        Pretrained.open("tests/model").tokenizer()


def test_weights_that_a_passing_failure_hid_come_at_the_next_try(hub):
    base, hub.failures = Pretrained.open("tests/model"), 1
    with pytest.raises(JaxtrainError, match="run it again"):
        version(base)
    hub.failures = 0
    assert version(base) == 0


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_adapter_and_its_base_are_pinned_and_its_tokenizer_wins(hub, monkeypatch, tmp_path):
    base, start = tiny_folder(tmp_path / "tiny", "llama"), tmp_path / "start"
    peft_adapter(base, start)
    tokenizer = tiny_tokenizer("llama")
    tokenizer.chat_template += "{# its own #}"
    tokenizer.save_pretrained(start)
    edit_config(start, base_model_name_or_path="tests/model")
    hub.main, branch = "c" * 40, "d" * 40
    for commit, folder in ((hub.main, base), (branch, start)):
        monkeypatch.setitem(COMMITS, commit, {f.name: f.read_bytes() for f in folder.iterdir()})

    settings = {"model": {"pretrained": "tests/adapter", "revision": branch, "lora": {}}}
    settings |= {"task": "causal_lm", "training.steps": 2, "logging.every": 1}
    train_until(1, tmp_path / "run", settings, train={"text": reviews(8)[0]})
    hub.main = FIRST
    run = train(tmp_path / "run", settings, train={"text": reviews(8)[0]})
    saved = json.loads((run.folder / "model/adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("tests/model", "c" * 40)
    assert not (run.folder / "base/model.safetensors").exists()
    run.export(tmp_path / "merged", "hf")
    assert (tmp_path / "merged/chat_template.jinja").read_text() == tokenizer.chat_template


PICKLED, CONVERTED = "e" * 40, "f" * 40


@pytest.fixture
def pickled(hub, monkeypatch):
    """Main has only pickled weights, and the bot has opened its pull request."""
    monkeypatch.setitem(COMMITS, PICKLED, {"config.json": CONFIG, "pytorch_model.bin": b"unread"})
    monkeypatch.setitem(COMMITS, CONVERTED, COMMITS[PICKLED] | COMMITS[SECOND])
    hub.main, hub.pulls = PICKLED, [(BOT, TITLE, [CONVERTED, PICKLED])]
    yield hub
    assert not any(".bin" in request for request in hub.requests)


def test_the_bots_safetensors_are_pinned_and_then_work_offline(pickled, monkeypatch):
    pickled.pulls[:0] = [("stranger", TITLE, [FIRST, PICKLED]), (BOT, TITLE, [FIRST, SECOND])]
    base = Pretrained.open("tests/model")
    assert (base.revision, version(base)) == (CONVERTED, 1)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in (None, PICKLED, CONVERTED):
        assert version(Pretrained.open("tests/model", revision)) == 1


@pytest.mark.parametrize(
    "pulls",
    [
        [("stranger", TITLE, [CONVERTED, PICKLED])],
        [(BOT, "Something else", [CONVERTED, PICKLED])],
        [(BOT, TITLE, [CONVERTED, FIRST])],
        [(BOT, TITLE, [CONVERTED, SECOND, PICKLED])],
        403,
    ],
    ids=["author", "title", "older weights", "a further commit", "discussions are off"],
)
def test_any_other_pull_request_is_left_alone(pickled, pulls):
    pickled.pulls = pulls
    with pytest.raises(UserError, match=r"nor a copy of it by the hub's conversion bot.*convert"):
        version(Pretrained.open("tests/model"))
    assert not any(CONVERTED in request for request in pickled.requests)


def test_a_private_models_conversion_may_be_a_members(pickled):
    pickled.pulls = [("member", TITLE, [CONVERTED, PICKLED])]
    assert version(Pretrained.open("tests/private")) == 1


def test_a_failure_to_find_the_conversion_is_not_blamed_on_the_model(pickled):
    pickled.pulls = 400
    with pytest.raises(JaxtrainError, match=r"Downloading tests/model failed"):
        Pretrained.open("tests/model")


@pytest.mark.slow
def test_a_run_and_its_adapter_keep_the_conversion_that_they_started_from(pickled, tmp_path):
    folder = tiny_folder(tmp_path / "tiny", "deberta-v2")
    COMMITS[CONVERTED] = {file.name: file.read_bytes() for file in folder.iterdir()}
    settings = {"model": {"pretrained": "tests/model", "lora": {}}}
    settings |= {"training.steps": 2, "logging.every": 1}
    train_until(1, tmp_path / "run", settings, train=reviews(8))
    pickled.pulls = [(BOT, TITLE, [FIRST, PICKLED])]
    run = train(tmp_path / "run", settings, train=reviews(8))
    saved = json.loads((run.folder / "model/adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("tests/model", CONVERTED)
    run.export(tmp_path / "merged", "hf")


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


def test_a_folder_above_a_model_says_where_the_model_is(tmp_path):
    with pytest.raises(UserError, match=r"Use save_pretrained's folder\.$"):
        Pretrained.open(tmp_path)
    mounted = tiny_folder(tmp_path / "transformers/base/1", "bert")
    with pytest.raises(UserError) as refusal:
        Pretrained.open(tmp_path)
    assert str(refusal.value).endswith(f"Inside it there is {mounted}.")
