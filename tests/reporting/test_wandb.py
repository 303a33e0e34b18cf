import base64
import http.server
import json
import os
import struct
import sys
import threading
from types import SimpleNamespace

import pytest

from jaxtrain.reporting import reporter as reporter_module
from jaxtrain.reporting.metrics_file import read_records
from tests import stand_ins
from tests.reporting.runs import feed, open_reporter
from tests.reporting.test_reporter import run_twice

KEY = "0123456789abcdef" * 2 + "01234567"


def logged(path):
    """The records in a .wandb file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, message = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        _, size, kind = struct.unpack_from("<IHB", content, position)
        message += content[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # A whole message, or the last part of one.
            yield Record.FromString(message)
            message = b""


@pytest.mark.slow
def test_the_real_client_records_a_run_and_its_continuation(tmp_path, monkeypatch, caplog):
    pytest.importorskip("wandb")
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(reporter_module, "WANDB_PATIENCE", 120)
    run_twice(tmp_path / "run", wandb={"project": "tests"})
    assert "W&B" not in caplog.text

    files = sorted((tmp_path / "cache").glob("wandb/wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in logged(file)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(files) == 2
    assert len({(run.run_id, run.project) for run in runs}) == 1
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        for items in (record.history.item for record in records)
    ]
    assert [row["train/step"] for row in rows if "train/loss" in row] == list(range(1, 21))
    assert [row["validation/step"] for row in rows if "validation/loss" in row] == [5, 10, 15, 20]
    assert any("system/ram_bytes" in row for row in rows)
    assert any("sklearn:digits" in str(record.config) for record in records)

    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in written if KEY.encode() in path.read_bytes()]
    assert not list((tmp_path / "run").rglob("*wandb*"))


@pytest.mark.parametrize("key", [KEY, None])
def test_online_the_client_neither_saves_the_key_nor_prompts(tmp_path, monkeypatch, caplog, key):
    pytest.importorskip("wandb")
    logins = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            logins.append(base64.b64decode(self.headers.get("Authorization", "")[6:]).decode())
            self.send_error(401)

    server = http.server.HTTPServer(("127.0.0.1", 0), Refusing)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    with open_reporter(tmp_path / "run", wandb={"project": "tests"}) as reporter:
        feed(reporter, 1, 5, loss=1.0)
    server.shutdown()
    server.server_close()

    assert "W&B logging stopped" in caplog.text
    assert f"api:{KEY}" in logins if key else "Set WANDB_API_KEY" in caplog.text
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in written if KEY.encode() in path.read_bytes()]


def test_a_hanging_client_is_ended(tmp_path, monkeypatch, caplog):
    stand_ins.install(monkeypatch, tmp_path, "wandb", stand_ins.HANG)
    monkeypatch.setattr(reporter_module, "WANDB_PATIENCE", 0.2)
    before = stand_ins.children()
    with open_reporter(tmp_path / "run", total_steps=2000, wandb={"project": "tests"}) as reporter:
        feed(reporter, 1, 2000, loss=1.0)
    assert len(read_records(tmp_path / "run")) == 2400
    (line,) = [line for line in caplog.messages if "W&B" in line]
    assert "did not finish" in line
    assert stand_ins.children() <= before


def test_a_crashing_client_costs_one_line(tmp_path, monkeypatch, caplog):
    stand_ins.install(monkeypatch, tmp_path, "wandb", stand_ins.SEGFAULT)
    with open_reporter(tmp_path / "run", wandb={"project": "tests"}) as reporter:
        feed(reporter, 1, 20, loss=1.0)
    assert len(read_records(tmp_path / "run")) == 24
    (line,) = [line for line in caplog.messages if "W&B" in line]
    assert "it crashed" in line


@pytest.mark.parametrize("start", [180, 380])
def test_a_long_error_is_not_cut_in_the_middle_of_the_key(tmp_path, monkeypatch, caplog, start):
    source = f"import os; raise OSError('x' * {start} + os.environ['WANDB_API_KEY'])"
    stand_ins.install(monkeypatch, tmp_path, "wandb", source)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with open_reporter(tmp_path / "run", wandb={"project": "tests"}, tensorboard=False):
        pass
    assert "x<key>" in caplog.text and KEY[:8] not in caplog.text


def test_a_failing_client_gets_colabs_key_and_does_not_leak_it(tmp_path, monkeypatch, caplog):
    source = "import os; raise RuntimeError('refused ' + os.environ['WANDB_API_KEY'])"
    stand_ins.install(monkeypatch, tmp_path, "wandb", source)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    userdata = SimpleNamespace(get={"WANDB_API_KEY": KEY}.get)
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(userdata=userdata))
    monkeypatch.setitem(sys.modules, "google.colab.userdata", userdata)
    with open_reporter(tmp_path / "run", wandb={"project": "tests"}) as reporter:
        feed(reporter, 1, 20, loss=1.0)
    assert len(read_records(tmp_path / "run")) == 24
    assert caplog.text.count("RuntimeError: refused <key>") == 1
    assert KEY not in caplog.text
    assert "WANDB_API_KEY" not in os.environ
