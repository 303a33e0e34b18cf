"""A stand-in for the Hugging Face Hub that takes uploads, on the loopback interface."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from huggingface_hub import constants

TOKEN = "made-up-token"


def point_client_at(address, folder, monkeypatch):
    """The real client then knows no other hub, and no token."""
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_CACHE": str(folder / "cache"),
        "HF_ASSETS_CACHE": str(folder / "assets"),
        "HF_TOKEN_PATH": str(folder / "token"),
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@dataclass
class Repository:
    private: bool
    files: dict[str, bytes] = field(default_factory=lambda: {".gitattributes": b"*.bin lfs"})

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """The server has `repositories`, `blobs`, and `received`: every body that was sent to it.

    `ada` owns the token. Her repository `flaky` takes no commit.
    """

    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(body)
        path = self.path.partition("?")[0]
        if path.startswith("/blobs/"):
            self.server.blobs[hashlib.sha256(body).hexdigest()] = body
            return self.reply()
        if self.command == "POST" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid username or password."}, 401)
        if path == "/api/validate-yaml":
            return self.reply()
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        pattern = r"(?:/api/models)?/([\w-]+/[\w-]+)(?:\.git/info)?/?(\w*)/?\w*/?(.*)"
        name, verb, rest = re.fullmatch(pattern, path).groups()
        if name not in self.server.repositories:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        return getattr(self, f"on_{verb or 'revision'}")(name, rest, body)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != "ada":
            return self.reply({"error": "You may not create a model in this namespace"}, 403)
        if name in self.server.repositories:
            return self.reply({"error": "You already created this model repo"}, 409)
        is_private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repositories[name] = Repository(is_private)
        return self.reply({"url": f"{constants.ENDPOINT}/{name}"})

    def on_revision(self, name, *_):
        held = self.server.repositories[name]
        siblings = [{"rfilename": file} for file in held.files]
        self.reply({"id": name, "sha": held.commit, "private": held.private, "siblings": siblings})

    def on_tree(self, name, *_):
        files = self.server.repositories[name].files
        self.reply([{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files])

    def on_resolve(self, name, file, _):
        held = self.server.repositories[name]
        about = {"X-Repo-Commit": held.commit}
        if file not in held.files:
            return self.reply({}, 404, about | {"X-Error-Code": "EntryNotFound"})
        tag = hashlib.sha1(held.files[file]).hexdigest()
        return self.reply(held.files[file], headers=about | {"ETag": tag})

    def on_preupload(self, _, __, body):
        def mode(path):
            return "lfs" if path.endswith(".safetensors") else "regular"

        paths = [file["path"] for file in json.loads(body)["files"]]
        listed = [{"path": p, "uploadMode": mode(p), "shouldIgnore": False} for p in paths]
        self.reply({"files": listed})

    def on_lfs(self, _, __, body):
        actions = {"actions": {"upload": {"href": f"{constants.ENDPOINT}/blobs/new"}}}
        self.reply({"objects": [each | actions for each in json.loads(body)["objects"]]})

    def on_commit(self, name, _, body):
        if name == "ada/flaky":
            return self.reply({"error": "Out of order"}, 500)
        held = self.server.repositories[name]
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                held.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                held.files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del held.files[value["path"]]
        address = f"{constants.ENDPOINT}/{name}/commit/{held.commit}"
        return self.reply({"commitUrl": address, "commitOid": held.commit})

    def reply(self, content=None, status=200, headers=None):
        is_json = not isinstance(content, bytes)
        body = json.dumps({} if content is None else content).encode() if is_json else content
        self.send_response(status)
        about = {"Content-Length": len(body), "Content-Type": "application/json"}
        for name, value in (about | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
