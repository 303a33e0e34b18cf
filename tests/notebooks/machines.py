"""Stand-ins for Colab and Kaggle: a real kernel, in a Python that has all but jaxtrain."""

import json
import os
import re
import shutil
import sys
import sysconfig
import threading
import venv
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = ROOT / "notebooks"
STAND_INS = Path(__file__).with_name("stand_in")
SECRET = "hf_stand_in_secret"

# The real magic starts this in place of a server.
_TENSORBOARD = f"""#!{sys.executable}
import json, pathlib, sys
pathlib.Path("tensorboard-arguments.json").write_text(json.dumps(sys.argv[1:]))
"""


def read(name, **form):
    """A notebook, with any of its form's fields filled in."""
    notebook = pytest.importorskip("nbformat").read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    for field, value in form.items():
        cell, line = cell_with(notebook, f"{field} = "), f"{field} = {value!r}"
        cell.source = re.sub(rf"(?m)^{field} = .*", lambda _, line=line: line, cell.source)
    return notebook


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def cell_with(notebook, text):
    return next(cell for cell in code_cells(notebook) if text in cell.source)


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]


def printed(*cells, stream="stdout"):
    return "".join(o.text for cell in cells for o in cell.outputs if o.get("name") == stream)


def failures(*cells):
    """All that is shown of each error."""
    return ["\n".join(o.traceback) for cell in cells for o in cell.outputs if "traceback" in o]


def make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)


@contextmanager
def serving(handler, **attributes):
    """Yields the address of a server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Machine:
    """An empty disk. Only `cloud`, which is Drive's side of MyDrive, outlasts it.

    `user` holds the settings that the stand-ins read, such as `uploads` or `declines_drive`.
    """

    def __init__(self, folder, service, cloud=None, devices=1, trains_long=False, **user):
        self.folder, self.service, self.devices = folder, service, devices
        self.trains_long = trains_long
        self.cloud, self.drive = cloud or folder / "cloud", folder / "content" / "drive"
        self.inputs = folder / "kaggle" / "input"  # Colab has one too.
        self.cwd = folder / ("kaggle/working" if service == "kaggle" else "content")
        self.runs = (self.cwd if service == "kaggle" else self.cloud) / "jaxtrain-runs"
        self.user = {"cloud": str(self.cloud), "log": str(folder / "log")} | user
        self.user.setdefault("secrets", {"HF_TOKEN": SECRET})
        for each in (self.cloud, self.inputs, self.cwd):
            each.mkdir(parents=True, exist_ok=True)
        (folder / "log").touch()

    @property
    def asked(self):
        """The mounts, uploads and flushes so far."""
        return (self.folder / "log").read_text().split()

    def summary(self, name):
        return json.loads((self.runs / name / "summary.json").read_text())

    def variables(self):
        return {
            "STAND_IN": json.dumps(self.user, default=str),
            "JAXTRAIN_DRIVE": str(self.drive),
            "JAXTRAIN_KAGGLE": str(self.inputs.parent),
        } | ({"KAGGLE_KERNEL_RUN_TYPE": "Batch"} if self.service == "kaggle" else {})

    def run_all(self, notebook, *, before=(), then=(), hub=None):
        """Stops at an error, as the button does. Returns the cells of `then`, which run anyway."""
        nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
        from jupyter_client.kernelspec import KernelSpecManager

        client = nbclient.NotebookClient(
            nbformat.v4.new_notebook(), kernel_name="machine", timeout=600, startup_timeout=300
        )
        client.shutdown_kernel = "immediate"  # As a machine is taken away.
        # Otherwise the kernel drops any cell that arrives just after an error.
        client.allow_errors = True
        kernels = KernelSpecManager(kernel_dirs=[str(self._make_python())])
        client.create_kernel_manager().kernel_spec_manager = kernels

        def succeeds(cell):
            client.nb.cells.append(cell)
            client.execute_cell(cell, len(client.nb.cells) - 1)
            return not failures(cell)

        first, last = ([*map(nbformat.v4.new_code_cell, sources)] for sources in (before, then))
        with client.setup_kernel(cwd=str(self.cwd), env=self._environment(hub)):
            all(map(succeeds, [*first, *code_cells(notebook)]))
            for cell in last:
                succeeds(cell)
        return last

    def _make_python(self):
        """Returns the folder of its kernel's description."""
        home, shipped = self.folder / "python", self.folder / "shipped"
        venv.create(home, symlinks=True)
        shipped.mkdir()
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if not re.search("jaxtrain|hatchling", package.name):
                (shipped / package.name).symlink_to(package)
        (shipped / "hatchling").symlink_to(STAND_INS / "hatchling")
        [own] = home.glob("lib/*/site-packages")
        (own / "machine.pth").write_text(f"{STAND_INS if self.service else ''}\n{shipped}\n")
        command = [str(home / "bin/python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        # IPython's history copies every cell, form included, to files that a kill leaves half done.
        command.append("--HistoryManager.hist_file=:memory:")
        kernel = {"argv": command, "display_name": "", "language": "python"}
        (home / "kernels/machine").mkdir(parents=True)
        (home / "kernels/machine/kernel.json").write_text(json.dumps(kernel))
        return home / "kernels"

    def _environment(self, hub):
        compiled = Path(os.environ["JAXTRAIN_CACHE"], "compilation")  # Shared, to save time.
        compiled.mkdir(parents=True, exist_ok=True)
        (self.folder / "cache").mkdir()
        (self.folder / "cache" / "compilation").symlink_to(compiled)
        (self.folder / "tmp").mkdir()
        (self.folder / "tensorboard").write_text(_TENSORBOARD)
        (self.folder / "tensorboard").chmod(0o755)
        # With PYTHONDONTWRITEBYTECODE, every kernel might compile every library again.
        not_ours = ("PYTHON", "PIP_", "XLA_PYTHON_", "HF_TOKEN", "WANDB_API", "KAGGLE_", "MPL")
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith(not_ours)},
            **self.variables(),
            # The tests' own flags compile sooner, and make a long run several times slower.
            **({"XLA_FLAGS": ""} if self.trains_long else {}),
            "JAXTRAIN_CACHE": str(self.folder / "cache"),
            "JAX_NUM_CPU_DEVICES": str(self.devices),
            "TENSORBOARD_BINARY": str(self.folder / "tensorboard"),
            "IPYTHONDIR": str(self.folder / "ipython"),
            "TMPDIR": str(self.folder / "tmp"),
            "HF_HOME": str(self.folder / "huggingface"),
            **({"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub} if hub else {"HF_HUB_OFFLINE": "1"}),
            "HF_DATASETS_OFFLINE": "1",
            "no_proxy": "127.0.0.1",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_CACHE_DIR": str(self.folder / "pip"),
            "PIP_NO_INDEX": "1",
            "PIP_COMPILE": "0",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards: 0 turns isolation off.
        }


def copy_project(folder):
    """As much of a checkout as pip needs."""
    shutil.copytree(ROOT / "jaxtrain", folder / "jaxtrain", ignore=lambda *_: ["__pycache__"])
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


def make_zip(file, scratch):
    """With the project one folder down, and the second top folder that a Mac adds."""
    copy_project(scratch / "zipped" / "jaxtrain-main")
    (scratch / "zipped" / "__MACOSX").mkdir()
    return Path(shutil.make_archive(file.with_suffix(""), "zip", scratch / "zipped"))


def make_wheel(folder, scratch):
    from tests.notebooks.stand_in.hatchling.build import build_wheel

    folder.mkdir(parents=True, exist_ok=True)
    return folder / build_wheel(folder, root=copy_project(scratch / "built"))


def add_namesakes(folder):
    """Things that have the name, and are not the project."""
    for name in ("jaxtrain-runs/first/checkpoints", "jaxtrain-programs", "jaxtrain/jaxtrain"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "jaxtrain/pyproject.toml").write_text('[project]\nname = "jaxtrain"\nversion = "9"')
    (folder / "jaxtrain/jaxtrain/notebook.py").write_text("raise SystemExit('a namesake')")
    shutil.make_archive(folder / "jaxtrain", "zip", folder / "jaxtrain")
    (folder / "jaxtrain-9-py3-none-any.whl").write_bytes(b"cut short")
