import shlex
import shutil
from pathlib import Path

import pytest

from jaxtrain.cli.main import run
from tests.run.runs import on_devices

INPUTS = Path(__file__).parent / "inputs"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """Each test works in a folder of its own, beside a copy of the made-up files."""
    shutil.copytree(INPUTS, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Runs a command line, and returns all that it printed."""

    def command(line, status=0):
        with on_devices(1):
            found = run(shlex.split(line))
        out, err = capsys.readouterr()
        assert found == status, err
        return out if "--json" in line and not status else err + out

    return command
