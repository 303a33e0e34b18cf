"""A stand-in for a Colab runtime: a real Jupyter kernel, with a folder for Drive."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
SECRET = "hf_stand_in_secret"

# The real magic starts this in place of a server.
_TENSORBOARD = f"""#!{sys.executable}
import json, pathlib, sys
pathlib.Path("tensorboard-arguments.json").write_text(json.dumps(sys.argv[1:]))
"""


def read(name):
    return pytest.importorskip("nbformat").read(NOTEBOOKS / f"{name}.ipynb", as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def cell_with(notebook, text):
    return next(cell for cell in code_cells(notebook) if text in cell.source)


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.output_type == "stream")


class Runtime:
    """A machine with an empty disk. Only Drive, and compiled programs, outlast it."""

    def __init__(self, folder, drive, devices=1):
        self.folder, self.drive, self.devices = folder, drive, devices
        self.runs = drive / "MyDrive" / "jaxtrain-runs"
        compiled = Path(os.environ["JAXTRAIN_CACHE"], "compilation")
        compiled.mkdir(parents=True, exist_ok=True)
        (folder / "cache").mkdir(parents=True)
        (folder / "cache" / "compilation").symlink_to(compiled)
        (folder / "tensorboard-stand-in").write_text(_TENSORBOARD)
        (folder / "tensorboard-stand-in").chmod(0o755)

    def run(self, notebook, then=(), **parameters):
        """Runs every cell with other `parameters`, and `then` the given sources."""
        nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
        form = code_cells(notebook)[0]
        for name, value in (parameters | {"DRIVE": str(self.drive)}).items():
            line = f"{name} = {value!r}"
            form.source, count = re.subn(rf"(?m)^{name} = .*", lambda _, x=line: x, form.source)
            assert count == 1, f"{name} is not a parameter"
        assert not any("/content" in cell.source for cell in code_cells(notebook))
        notebook.cells += [nbformat.v4.new_code_cell(source) for source in then]
        client = nbclient.NotebookClient(notebook, timeout=600, startup_timeout=300)
        client.execute(cwd=str(self.folder), env=self._environment())
        return notebook

    def summary(self, name):
        return json.loads((self.runs / name / "summary.json").read_text())

    def _environment(self):
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(
                [str(Path(__file__).with_name("stand_in")), str(NOTEBOOKS.parent)]
            ),
            "STAND_IN_SECRETS": json.dumps({"HF_TOKEN": SECRET}),
            "JAXTRAIN_DRIVE": str(self.drive),
            "JAXTRAIN_CACHE": str(self.folder / "cache"),
            "JAX_NUM_CPU_DEVICES": str(self.devices),
            "TENSORBOARD_BINARY": str(self.folder / "tensorboard-stand-in"),
            "IPYTHONDIR": str(self.folder / "ipython"),
            "HF_HUB_OFFLINE": "1",
            "PIP_NO_INDEX": "1",
        }
