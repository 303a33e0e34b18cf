"""The notebooks, cell by cell, in a real kernel."""

import ast
import csv
import json
import re
import shutil
import sys
from unittest import mock

import pytest

from tests.hf.tiny import tiny_folder
from tests.notebooks.runtime import (
    NOTEBOOKS,
    SECRET,
    Runtime,
    cell_with,
    code_cells,
    printed,
    read,
    shown,
)

NAMES = sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb"))


def assert_shows_progress_and_run(cell, summary):
    """Every update went to one output, which ends full; the run follows as a table and curves."""
    progress, table = shown(cell, "text/html")
    steps = summary["steps"]
    assert f'<progress value="{steps}" max="{steps}"' in progress
    assert "<svg" in progress
    assert "<table" in table and "<svg" in table
    assert f"{summary['validation']['examples']:,}" in table


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_stored_clean_and_starts_as_the_others_do(name):
    cells = code_cells(read(name))
    assert all(not cell.outputs and cell.execution_count is None for cell in cells)
    assert cells[0].metadata.tags == ["parameters"]
    assert cells[0].source.startswith('PROJECT = ""  # @param')
    assert cells[1].source == code_cells(read("quick_start"))[1].source


def set_up_without_jaxtrain(project):
    """What the set-up cell asks pip for, outside Colab."""
    shell = pytest.importorskip("IPython.core.inputtransformer2")
    source = shell.TransformerManager().transform_cell(code_cells(read("quick_start"))[1].source)
    kernel = mock.Mock()
    names = {"PROJECT": project, "get_ipython": lambda: kernel}
    with (
        mock.patch("importlib.metadata.distributions", lambda name: iter(())),
        mock.patch.dict(sys.modules, {"google.colab": None}),
    ):
        exec(source, names)
    magic, line = kernel.run_line_magic.call_args.args
    return f"{magic} {line.format(**names)}"


@pytest.mark.parametrize(
    ("project", "installed"),
    [
        ("https://example.org/me/jaxtrain", "git+https://example.org/me/jaxtrain"),
        ("git+https://example.org/me/jaxtrain@v1", "git+https://example.org/me/jaxtrain@v1"),
        ("https://example.org/jaxtrain-0.1.0.whl", "https://example.org/jaxtrain-0.1.0.whl"),
        ("drive/MyDrive/my code/jaxtrain", "drive/MyDrive/my code/jaxtrain"),
    ],
)
def test_a_missing_jaxtrain_is_installed_from_where_the_form_says(project, installed):
    assert set_up_without_jaxtrain(project) == f'pip install --quiet "{installed}"'


def test_an_empty_form_is_explained():
    with pytest.raises(ValueError, match="Set PROJECT"):
        set_up_without_jaxtrain("")


def test_the_quick_start_trains_and_continues_on_another_runtime(tmp_path):
    loader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    first = Runtime(tmp_path / "first", tmp_path / "drive")
    secrets = f"os.environ['HF_TOKEN'] == {SECRET!r}"
    notebook = first.run(read("quick_start"), then=[secrets], EPOCHS=2)
    before = first.summary("digits")
    assert (before["status"], before["steps"], before["resumed_from"]) == ("finished", 90, None)
    assert_shows_progress_and_run(cell_with(notebook, "jaxtrain.train"), before)
    assert shown(notebook.cells.pop(), "text/plain") == ["True"]
    assert SECRET not in json.dumps(notebook)
    files = [path for path in first.drive.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)

    shutil.rmtree(first.folder)
    second, notebook = Runtime(tmp_path / "second", first.drive, devices=2), read("quick_start")
    second.run(notebook, then=[cell_with(notebook, "jaxtrain.train").source], EPOCHS=4)
    after = second.summary("digits")
    assert (after["steps"], after["resumed_from"], after["devices"]["count"]) == (180, 90, 2)
    assert after["validation"]["accuracy"] > 0.9
    assert_shows_progress_and_run(cell_with(notebook, "jaxtrain.train"), after)
    assert "nothing to do" in printed(notebook.cells[-1])
    assert "<table" in shown(notebook.cells[-1], "text/html")[0]

    [text] = shown(cell_with(notebook, ".predict("), "text/plain")
    # scikit-learn's digits start with 0 to 9.
    assert sum(guess == digit for digit, guess in enumerate(ast.literal_eval(text))) >= 8

    flag, logs = json.loads((second.folder / "tensorboard-arguments.json").read_text())
    [events] = (second.folder / logs).glob("events.*")
    found = loader.LegacyEventFileLoader(str(events)).Load()
    steps = [e.step for e in found for value in e.summary.value if value.tag == "validation/loss"]
    assert (flag, steps) == ("--logdir", [45, 90, 135, 180])


def test_the_distilbert_notebook_leaves_a_transformers_model_in_drive(tmp_path):
    base = tiny_folder(tmp_path / "base", "distilbert")
    for split, rows in (("train", 60), ("test", 10)):
        with (tmp_path / f"{split}.csv").open("w", newline="") as file:
            examples = [(f"film {row}, fine", "pos") for row in range(rows // 2)]
            examples += [(f"dull film {row}", "neg") for row in range(rows // 2)]
            csv.writer(file).writerows([("text", "label"), *examples])
    runtime = Runtime(tmp_path / "runtime", tmp_path / "drive")
    files = {name.upper(): str(tmp_path / f"{name}.csv") for name in ("train", "test")}
    notebook = runtime.run(
        read("imdb_distilbert"), MODEL=str(base), EXAMPLES=40, MAX_LENGTH=64, **files
    )
    summary = runtime.summary("imdb")
    assert [summary[split]["examples"] for split in ("train", "validation", "test")] == [36, 4, 10]
    assert_shows_progress_and_run(cell_with(notebook, "jaxtrain.train"), summary)

    from transformers import pipeline

    theirs = pipeline("text-classification", str(runtime.runs / "imdb" / "model"))
    answers = re.findall(r"(?m)^(pos|neg) ([\d.]+)% (.*)", printed(code_cells(notebook)[-1]))
    assert len(answers) == 2
    for label, percent, review in answers:
        score = pytest.approx(float(percent) / 100, abs=1e-3)
        assert theirs(review) == [{"label": label, "score": score}]


def test_your_own_model_and_loss_learn_from_arrays(tmp_path):
    runtime = Runtime(tmp_path / "runtime", tmp_path / "drive")
    notebook = runtime.run(read("your_own_model"), EPOCHS=3)
    classifier, autoencoder = runtime.summary("classifier"), runtime.summary("autoencoder")
    assert classifier["test"]["accuracy"] > 0.9
    assert autoencoder["validation"]["loss"] < 0.07  # Drawing the mean digit scores 0.073.
    assert autoencoder["validation"]["mae"] > 0
    assert_shows_progress_and_run(cell_with(notebook, "class Classifier"), classifier)
    assert_shows_progress_and_run(cell_with(notebook, "class Autoencoder"), autoencoder)
    assert len(shown(code_cells(notebook)[-1], "image/png")) == 1
