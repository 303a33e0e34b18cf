"""The set-up cell: where it finds jaxtrain, and what it says when it cannot."""

import os
import subprocess
import time
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from tests.notebooks.machines import (
    Machine,
    add_namesakes,
    code_cells,
    copy_project,
    failures,
    make_wheel,
    make_zip,
    printed,
    read,
    serving,
    shown,
)

pytestmark = [pytest.mark.notebook, pytest.mark.slow]

TOKEN = "stand_in_git_token"
WHERE = "import jaxtrain; jaxtrain.__file__.startswith(sys.prefix)"


def set_up(machine, then=(), **form):
    """The set-up cell after it has run in a kernel, and those of `then`."""
    notebook = read("quick_start", **form)
    notebook.cells = code_cells(notebook)[:2]
    later = machine.run_all(notebook, then=then)
    return notebook.cells[1], *later


class _PrivateRepository(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == f"Basic {b64encode(f'me:{TOKEN}'.encode()).decode()}":
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()


def test_a_private_git_url_is_installed_and_its_token_is_neither_shown_nor_stored(tmp_path):
    project = copy_project(tmp_path / "served" / "project")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for words in ("init", "add .", "commit -m Start", "gc"):
        subprocess.run([*git, *words.split()], cwd=project, check=True, capture_output=True)
    good, bad = Machine(tmp_path / "good", "colab"), Machine(tmp_path / "bad", "kaggle")
    with serving(partial(_PrivateRepository, directory=project.parent)) as address:
        url = f"{address}/project/.git"
        installed, where, unused = set_up(
            good,
            [WHERE, code_cells(read("quick_start"))[1].source],
            PROJECT=url.replace("://", f"://me:{TOKEN}@"),
            USE_DRIVE=False,
        )
        # git repeats a token that stands alone, when it asks for the password.
        [refused] = set_up(bad, PROJECT=url.replace("://", f"://{TOKEN}@"))
    assert shown(where, "text/plain") == ["True"]
    assert f"Installing jaxtrain from {url}\n" in printed(installed)
    assert "installed already" in printed(unused)
    assert good.asked == []
    [message] = failures(refused)
    assert message.startswith("pip could not install it. Is Internet on") and url in message
    assert TOKEN not in str([installed.outputs, refused.outputs])
    written = (Path(top, name) for top, _, names in os.walk(good.folder) for name in names)
    files = [path for path in written if path.is_file() and not path.is_symlink()]
    assert files and not [path for path in files if TOKEN.encode() in path.read_bytes()]


def test_declining_drive_goes_on_and_later_cells_get_the_whole_share_of_a_gpu(tmp_path):
    wheel = make_wheel(tmp_path / "downloads", tmp_path)
    machine = Machine(tmp_path / "machine", "colab", uploads=[wheel], declines_drive=True)
    share = """from jaxtrain.hardware.jax_internals import backends_are_initialized
os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"], backends_are_initialized()"""
    cell, where, share, finish = set_up(machine, [WHERE, share, "runtime.finish()"])
    assert "Going on without Drive" in printed(cell)
    assert f"Runs go to {machine.cwd / 'runs'}, and are lost with this runtime." in printed(cell)
    assert shown(where, "text/plain") == ["True"]
    assert shown(share, "text/plain") == ["('0.9', False)"]
    assert "is not in Drive" in printed(finish, stream="stderr")
    assert machine.asked == ["mount", "upload"] and not machine.drive.exists()


def test_away_from_both_services_the_checkout_around_the_notebook_is_installed(tmp_path):
    machine = Machine(tmp_path / "machine", None)
    machine.cwd = copy_project(tmp_path / "checkout") / "notebooks"
    machine.cwd.mkdir()
    cell, where = set_up(machine, [WHERE])
    assert printed(cell).splitlines() == [
        f"Installing jaxtrain from {machine.cwd.parent}",
        f"Runs go to {machine.cwd / 'runs'}.",
    ]
    assert shown(where, "text/plain") == ["True"]


def test_a_runtimes_jax_and_flax_stay_even_beyond_the_upper_bounds(tmp_path):
    later = tmp_path / "later"
    for name in ("jax", "flax"):
        about = later / f"{name}-99.0.dist-info" / "METADATA"
        about.parent.mkdir(parents=True)
        about.write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 99.0\n")
    ship = f"""import os, sys
sys.path.insert(0, {str(later)!r})
os.environ["PYTHONPATH"] = sys.path[0]"""
    wheel, cells = make_wheel(tmp_path / "downloads", tmp_path), {}
    for service in ("kaggle", None):
        notebook = read("quick_start", PROJECT=str(wheel))
        notebook.cells = code_cells(notebook)[:2]
        Machine(tmp_path / str(service), service).run_all(notebook, before=[ship])
        cells[service] = notebook.cells[1]
    assert not failures(cells["kaggle"]) and "Runs go to" in printed(cells["kaggle"])
    # Elsewhere the bounds hold, and these machines have no index to get a tested pair from.
    [message] = failures(cells[None])
    assert "No matching distribution found for flax<=" in message


@pytest.mark.parametrize(
    ("service", "project", "fix"),
    [
        ("kaggle", "", "Attach its zip or wheel as a dataset, or name it in PROJECT."),
        ("colab", "", "Upload its zip or wheel, or name it in PROJECT."),
        (
            "colab",
            "jaxtrain",
            "Make PROJECT the path of its folder, zip or wheel, or an https:// URL.",
        ),
    ],
)
def test_a_namesake_is_never_installed(tmp_path, service, project, fix):
    machine = Machine(tmp_path, service, uploads=[tmp_path / "cloud" / "jaxtrain.zip"])
    for folder in (machine.cwd, machine.cloud, machine.inputs / "jaxtrain"):
        add_namesakes(folder)
    [cell] = set_up(machine, PROJECT=project)
    assert failures(cell) == [f"Found no copy of jaxtrain. {fix} Then run all again."]
    assert "Installing" not in printed(cell)


@pytest.fixture
def found(monkeypatch, tmp_path):
    """Runs the cell's own search in this process, and gives the first copy that it accepts."""
    source = code_cells(read("quick_start"))[1].source.partition("\nkaggle, colab")[0]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def find(machine):
        names = {"kaggle": machine.service == "kaggle", "colab": None}
        exec(source, names)
        monkeypatch.chdir(machine.cwd)
        monkeypatch.setenv("JAXTRAIN_KAGGLE", str(machine.inputs.parent))
        return next(filter(names["for_pip"], names["places"](machine.drive)), None)

    return find


@pytest.mark.parametrize(
    "place", ["code", "code/main", "datasets/me/a", "datasets/me/a/b/jaxtrain"]
)
def test_among_kaggles_inputs_a_huge_data_set_is_not_walked(tmp_path, found, monkeypatch, place):
    machine, listed, scandir = Machine(tmp_path / "machine", "kaggle"), [], os.scandir
    for number in range(300):
        (machine.inputs / "a-million-images" / f"class-{number}").mkdir(parents=True)
    project = copy_project(machine.inputs / place)
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    assert found(machine) == project
    assert not [path for path in listed if "class-" in path]


def test_in_a_slow_drive_the_search_ends_and_still_takes_the_newest_at_the_top(
    tmp_path, found, monkeypatch
):
    machine, listed, scandir = Machine(tmp_path / "machine", "colab"), [], os.scandir
    top = machine.drive / "MyDrive"
    for number in range(50):
        (top / f"folder-{number}").mkdir(parents=True)

    def slowly(path):
        listed.extend([path] if top in (path, *Path(path).parents) else [])
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", slowly)
        patch.setattr(time, "monotonic", lambda: 4 * len(listed))
        assert found(machine) is None
    assert len(listed) == 3

    copies = [make_wheel(top, tmp_path), make_zip(top / "JaxTrain (2).zip", tmp_path)]
    for old, new in (copies, copies[::-1]):
        os.utime(old, (1, 1))
        os.utime(new, (2, 2))
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", slowly)
            patch.setattr(time, "monotonic", lambda: 60 * len(listed))
            assert found(machine) == new
