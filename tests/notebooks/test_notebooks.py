"""The notebooks, from "Run all" to their last cell, on machines that lack jaxtrain."""

import json
import re
import shutil
from importlib.util import find_spec

import numpy as np
import pytest

from tests.notebooks import hub
from tests.notebooks.machines import (
    NOTEBOOKS,
    SECRET,
    Machine,
    add_namesakes,
    cell_with,
    code_cells,
    copy_project,
    failures,
    make_read_only,
    make_wheel,
    make_zip,
    printed,
    read,
    shown,
)

pytestmark = [pytest.mark.notebook, pytest.mark.slow]

NAMES = sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb"))
DIGITS = "sklearn-digits"
PRESS_STOP = "import user; user.after_an_epoch(user.press_stop)"
RUN_OUT_OF_TIME = "import user; user.after_an_epoch(user.wait_nine_hours)"
HAS_SECRET = f"os.environ['HF_TOKEN'] == {SECRET!r}"
STOPPED = "KeyboardInterrupt: The run has stopped."


def assert_nothing_is_red(*cells):
    assert (failures(*cells), printed(*cells, stream="stderr")) == ([], "")


def assert_shows_progress_and_run(cell, summary):
    """Every update went to one output, which ends at the last step; then come table and curves."""
    progress, table = shown(cell, "text/html")
    assert f'<progress value="{summary["steps"]}"' in progress
    assert "<svg" in progress
    assert "<table" in table and "<svg" in table
    assert f"{summary['validation']['examples']:,}" in table


def assert_reads_the_digits(cell):
    guesses = re.findall(r"(?m)^\d$", printed(cell))  # scikit-learn's start with 0 to 9.
    assert len(guesses) == 10
    assert sum(guess == str(digit) for digit, guess in enumerate(guesses)) >= 8


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_stored_clean_and_starts_and_ends_as_the_others_do(name):
    cells = code_cells(read(name))
    assert all(not cell.outputs and cell.execution_count is None for cell in cells)
    assert cells[0].metadata.tags == ["parameters"]
    assert cells[0].source.startswith('PROJECT = ""  # @param')
    assert cells[1].source == code_cells(read("quick_start"))[1].source
    assert cells[-1].source == "runtime.finish()"


def test_the_quick_start_asks_for_the_project_once_and_continues_on_the_next_colab(tmp_path):
    loader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    archive = make_zip(tmp_path / "download.zip", tmp_path)
    first = Machine(tmp_path / "first", "colab", tmp_path / "cloud", uploads=[archive])
    add_namesakes(first.cloud)
    namesake, notebook = (first.cloud / "jaxtrain.zip").read_bytes(), read("quick_start")
    secret, _ = first.run_all(notebook, before=[PRESS_STOP], then=[HAS_SECRET, "runtime.finish()"])
    [failure] = failures(*code_cells(notebook))
    assert failure.startswith(STOPPED) and "Traceback" not in failure
    assert not cell_with(notebook, ".predict(").outputs
    assert first.asked == ["mount", "upload", "flush"]
    assert (first.cloud / "jaxtrain.zip").read_bytes() == namesake
    before = first.summary(DIGITS)
    assert before["status"] == "interrupted"
    assert shown(secret, "text/plain") == ["True"]
    assert SECRET not in json.dumps(notebook)
    files = [path for path in first.cloud.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)

    shutil.rmtree(first.folder)
    second = Machine(tmp_path / "second", "colab", first.cloud, trains_long=True)
    notebook = read("quick_start")
    training, predicting = cell_with(notebook, "jaxtrain.train"), cell_with(notebook, ".predict(")
    again = [predicting.source, "runtime.finish()", training.source, "runtime.finish()"]
    again = second.run_all(notebook, then=again)
    assert_nothing_is_red(*code_cells(notebook), *again)
    assert second.asked == ["mount", "flush"] * 3
    after = second.summary(DIGITS)
    assert after["resumed_from"] == before["steps"]
    assert after["validation"]["accuracy"] > 0.9
    assert_shows_progress_and_run(training, after)
    assert_reads_the_digits(predicting)
    assert_reads_the_digits(again[0])
    assert "nothing to do" in printed(again[2])

    flag, logs = json.loads((second.cwd / "tensorboard-arguments.json").read_text())
    [events] = (second.cwd / logs).glob("events.*")
    found = loader.LegacyEventFileLoader(str(events)).Load()
    steps = [e.step for e in found for value in e.summary.value if value.tag == "validation/loss"]
    assert (flag, steps) == ("--logdir", [*range(90, after["steps"] + 1, 90)])


def test_the_quick_start_continues_from_the_output_of_an_earlier_kaggle_version(tmp_path):
    first = Machine(tmp_path / "first", "kaggle")
    second = Machine(tmp_path / "second", "kaggle", devices=2)
    for machine in (first, second):
        copy_project(machine.inputs / "datasets/me/my-code/jaxtrain-main")
    make_read_only(first.inputs)
    notebook = read("quick_start")
    [secret] = first.run_all(notebook, before=[RUN_OUT_OF_TIME], then=[HAS_SECRET])
    assert shown(secret, "text/plain") == ["True"]
    assert_nothing_is_red(*code_cells(notebook))
    assert [path.name for path in first.cwd.iterdir()] == ["jaxtrain-runs"]

    shutil.copytree(first.cwd, second.inputs / "notebooks/me/quick-start")
    make_read_only(second.inputs)
    second.run_all(notebook := read("quick_start"), before=[RUN_OUT_OF_TIME])
    assert_nothing_is_red(*code_cells(notebook))
    after = second.summary(DIGITS)
    assert after["steps"] > after["resumed_from"] == first.summary(DIGITS)["steps"] > 0
    assert (after["status"], after["devices"]["count"]) == ("paused", 2)
    assert "The same call continues" in printed(cell_with(notebook, "jaxtrain.train"))
    assert "has not finished training" in printed(cell_with(notebook, ".predict("))
    assert_reads_the_digits(cell_with(notebook, ".predict("))
    assert first.asked == second.asked == []
    assert not (second.cwd / "tensorboard-arguments.json").exists()


def test_the_quick_start_suits_your_own_table_and_shows_a_mistake_as_one_message(tmp_path):
    machine = Machine(tmp_path / "machine", "colab")
    copy_project(machine.cloud / "code" / "trainer")
    areas = np.random.default_rng(0).uniform(20, 200, 200).round(1)
    rows = [f"{number},{area},{area * 1000:.0f}" for number, area in enumerate(areas)]
    (machine.cloud / "houses.csv").write_text("\n".join(["id,area,price", *rows]))
    notebook = read("quick_start", DATA=str(machine.drive / "MyDrive/houses.csv"), EPOCHS=15)
    training = cell_with(notebook, "jaxtrain.train")
    fields = ["TARGET = 'prize'", "TARGET = 'area'", "DATA = ''"]
    twice = "import logging\nfor _ in 'ab': logging.getLogger('jaxtrain').warning('Mind')"
    again = [*(f"{field}\n{training.source}" for field in fields), twice, twice]
    mistake, changed, empty, *warned = machine.run_all(notebook, then=again)
    assert "use restart=True" in failures(changed)[0] and "data.train" in failures(empty)[0]
    assert [printed(cell, stream="stderr") for cell in warned] == ["Warning: Mind\n"] * 2
    assert f"report.html are in {machine.drive}" in printed(training)
    assert "<h1>houses</h1>" in (machine.runs / "houses/report.html").read_text()
    assert_nothing_is_red(*code_cells(notebook))
    assert "task: regression" in printed(training) and "Left out: id" in printed(training)
    assert machine.summary("houses")["steps"] == 150
    prices = [float(line) for line in printed(cell_with(notebook, ".predict(")).splitlines()]
    np.testing.assert_allclose(prices, areas[:10] * 1000, atol=15_000)
    [message] = failures(mistake)
    assert re.fullmatch(r"UserError: .*'prize'.*Did you mean 'price'\?", message)


def test_the_competition_notebook_continues_its_folds_and_submits(tmp_path):
    first, second = (Machine(tmp_path / name, "kaggle") for name in ("first", "second"))
    sizes = np.random.default_rng(0).normal(size=240).round(2)
    rows = [f"{number},{size},{int(size > 0)}" for number, size in enumerate(sizes)]
    files = {
        "train.csv": ["Id,Size,Sank", *rows[:200]],
        "test.csv": ["Id,Size", *(row.rpartition(",")[0] for row in rows[200:])],
        "gender_submission.csv": ["Id,Sank", *(f"{n},{n % 2}" for n in range(239, 199, -1))],
    }
    for machine in (first, second):
        copy_project(machine.inputs / "datasets/me/my-code/jaxtrain-main")
        (folder := machine.inputs / "competitions/ships").mkdir(parents=True)
        for name, lines in files.items():
            (folder / name).write_text("\n".join(lines))
    first.run_all(notebook := read("competition", METRIC="accuracy"), before=[RUN_OUT_OF_TIME])
    assert_nothing_is_red(*code_cells(notebook))
    assert "Some folds are left" in printed(cell_with(notebook, "predict_to_file"))

    shutil.copytree(first.cwd, second.inputs / "notebooks/me/ships")
    make_read_only(second.inputs)
    second.run_all(notebook := read("competition", METRIC="accuracy"))
    assert_nothing_is_red(*code_cells(notebook))
    paused = first.summary("competition")["steps"]
    assert second.summary("competition/folds/1")["resumed_from"] == paused > 0
    assert len(second.summary("competition")["folds"]) == 5
    assert "Out of fold" in shown(cell_with(notebook, "jaxtrain.train"), "text/html")[-1]
    ids, guesses = np.loadtxt(second.cwd / "submission.csv", int, delimiter=",", skiprows=1).T
    assert ids.tolist() == [*range(239, 199, -1)]
    assert (guesses == (sizes[ids] > 0)).mean() > 0.85


def test_the_distilbert_notebook_leaves_a_transformers_model_in_drive(tmp_path):
    pytest.importorskip("datasets")
    machine = Machine(tmp_path / "machine", "colab")
    make_wheel(machine.cloud / "Colab Notebooks", tmp_path)
    hub.save_imdb(machine.cwd)
    with hub.serving_model("distilbert/distilbert-base-uncased", tmp_path / "hub") as address:
        machine.run_all(notebook := read("imdb_distilbert"), hub=address)
    assert_nothing_is_red(*code_cells(notebook))
    assert machine.asked == ["mount", "flush"]
    summary = machine.summary("imdb")
    assert [summary[split]["examples"] for split in ("train", "validation", "test")] == [36, 4, 10]
    assert_shows_progress_and_run(cell_with(notebook, "jaxtrain.train"), summary)
    answers = re.findall(r"(?m)^([01]) ([\d.]+)% (.*)", printed(cell_with(notebook, ".predict(")))
    assert len(answers) == 2

    if find_spec("torch"):
        from transformers import pipeline

        theirs = pipeline("text-classification", str(machine.runs / "imdb" / "model"))
        for label, percent, review in answers:
            score = pytest.approx(float(percent) / 100, abs=1e-3)
            assert theirs(review) == [{"label": label, "score": score}]


def test_the_chat_notebook_leaves_an_adapter_answers_and_a_gguf_file(tmp_path):
    pytest.importorskip("datasets")
    machine = Machine(tmp_path / "machine", "colab")
    make_wheel(machine.cloud, tmp_path)
    hub.save_chats(machine.cwd)
    with hub.serving_model("Qwen/Qwen3-4B-Instruct-2507", tmp_path / "hub") as address:
        machine.run_all(notebook := read("chat"), hub=address)
    assert_nothing_is_red(*code_cells(notebook))
    training = cell_with(notebook, "jaxtrain.train")
    assert "assistant: ⟦More<|endoftext|>⟧" in printed(training)
    assert "+1?" in shown(training, "text/html")[-1]
    assert (machine.runs / "chat/model/adapter_model.safetensors").is_file()
    assert printed(cell_with(notebook, ".generate(")).startswith("> Write a haiku")
    assert sorted(path.name for path in (machine.cwd / "gguf").iterdir()) == [
        "Modelfile",
        "chat.gguf",
    ]


def test_your_own_model_and_loss_learn_from_arrays(tmp_path):
    machine = Machine(tmp_path / "machine", "colab")
    wheel = make_wheel(machine.cwd, tmp_path)
    wheel.rename(wheel.with_stem(f"{wheel.stem} (1)"))
    machine.run_all(notebook := read("your_own_model"))
    assert_nothing_is_red(*code_cells(notebook))
    assert (machine.cloud / wheel.name).is_file()
    classifier, autoencoder = machine.summary("classifier"), machine.summary("autoencoder")
    assert classifier["test"]["accuracy"] > 0.9
    assert autoencoder["validation"]["loss"] < 0.07  # Drawing the mean digit scores 0.073.
    assert autoencoder["validation"]["mae"] > 0
    assert_shows_progress_and_run(cell_with(notebook, "class Classifier"), classifier)
    assert_shows_progress_and_run(cell_with(notebook, "class Autoencoder"), autoencoder)
    assert len(shown(cell_with(notebook, "plt.subplots"), "image/png")) == 1
