"""Data that changes while it is prepared, or while a run trains on it."""

import csv
import itertools
import json
import os
import shutil
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from jaxtrain import UserError
from jaxtrain.data.dataset import Ragged
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.sources import tfds
from jaxtrain.data.sources.base import Chunk
from jaxtrain.data.sources.files import File
from tests.data.encoders.helpers import prepared, source
from tests.hf.tiny import tiny_folder
from tests.run import runs

ROWS = 8


def frame_of(columns):
    import pandas as pd  # Some stacks that collect this file lack it.

    return pd.DataFrame(columns)


def table(version):
    numbers = np.arange(ROWS)
    return frame_of({"x": numbers + 10 * version + 10, "label": (numbers + version) % 2})


def write_table(version):
    frame = table(version)
    frame.to_csv("data/a.csv", index=False)
    frame.to_json("data/a.jsonl", orient="records", lines=True)
    frame.to_parquet("data/a.parquet")
    with zipfile.ZipFile("data/a.zip", "w") as archive:
        archive.write("data/a.csv", "a.csv")
    np.savez("data/a.npz", x=frame[["x"]], y=frame["label"])
    Path("data/a.txt").write_text("".join(f"__label__{y} w{x}\n" for x, y in frame.to_numpy()))


def write_workbook(version):
    table(version).to_excel("data/a.xlsx", index=False)


def write_upload(version):
    Path("data/a.csv").write_text(table(0).to_csv(index=False)[: None if version else -10])


def write_media(version):
    for row in range(4):
        Path(f"data/pictures/{row % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), row + 9 * version).save(f"data/pictures/{row % 2}/{row}.bmp")
        Path(f"data/clips/{row % 2}").mkdir(parents=True, exist_ok=True)
        soundfile.write(f"data/clips/{row % 2}/{row}.wav", [row / 9 + version / 2] * 800, 16000)
    for name in ("pictures", "clips"):
        media_table(name).to_csv(f"data/{name}.csv", index=False)


def media_table(name):
    files = sorted(Path("data", name).glob("*/*"))
    return frame_of({"file": map(str, files), "label": [f.parent.name for f in files]})


def write_late_picture(version):
    write_media(0)
    if not version:
        Path("data/pictures/1/3.bmp").unlink()


def write_saved_set(version):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_pandas(table(version)).save_to_disk("new")
    shutil.copytree("new", "data/set", dirs_exist_ok=True, copy_function=shutil.copyfile)


def set_of_pictures():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict(media_table("pictures").to_dict("list"))
    return rows.cast_column("file", datasets.Image())


SOURCES = {
    "csv": (write_table, "data/a.csv", "numbers"),
    "upload": (write_upload, "data/a.csv", "numbers"),
    "jsonl": (write_table, "data/a.jsonl", "numbers"),
    "parquet": (write_table, "data/a.parquet", "numbers"),
    "zip": (write_table, "data/a.zip", "numbers"),
    "npz": (write_table, "data/a.npz", "numbers"),
    "text": (write_table, "data/a.txt", "words"),
    "xlsx": (write_workbook, "data/a.xlsx", "numbers"),
    "saved set": (write_saved_set, "data/set", "numbers"),
    "pictures": (write_media, "data/pictures", "images"),
    "table of pictures": (write_media, "data/pictures.csv", "images"),
    "late picture": (write_late_picture, "data/pictures.csv", "images"),
    "frame of pictures": (write_media, lambda: media_table("pictures"), "images"),
    "set of pictures": (write_media, set_of_pictures, "images"),
    "clips": (write_media, "data/clips", "audio"),
    "table of clips": (write_media, "data/clips.csv", "audio"),
}


@contextmanager
def interrupted(moment, change):
    """Makes the change once reading has opened that many files and made that many chunks."""
    count, opening, making, done = itertools.count(), File.open, Chunk.__init__, []

    def tick():
        if next(count) == moment:
            done.append(change())

    @contextmanager
    def open_file(file, **options):
        with opening(file, **options) as stream:
            tick()
            yield stream

    def make_chunk(*arguments):
        making(*arguments)
        tick()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(File, "open", open_file)
        patch.setattr(Chunk, "__init__", make_chunk)
        yield done


def backdate():
    """A test writes twice within one tick of the file system's clock, and a user does not."""
    for path in Path("data").rglob("*"):
        os.utime(path, (1e9, 1e9))


@pytest.mark.product
@pytest.mark.parametrize("kind", SOURCES)
def test_whenever_a_file_is_saved_each_fingerprint_keeps_its_own_rows(monkeypatch, kind):
    write, data, reads = SOURCES[kind]
    needs = ModelNeeds(reads, max_samples=16000)
    Path("data").mkdir()

    def read(cache):
        """None if it is refused. With a limit, some passes stop before the end of the file."""
        monkeypatch.setenv("JAXTRAIN_CACHE", f"cache/{cache}")
        limit = {"limit": 5} if reads in ("numbers", "words") else {}
        try:
            found = prepared(needs, data() if callable(data) else data, **limit)
        except UserError:
            return None
        columns = found.train.take(np.arange(len(found.train))).values()
        rows = [(each.values if isinstance(each, Ragged) else each).tolist() for each in columns]
        return found.fingerprints, rows, found.encoder.model_dump_json()

    def put(version):
        if kind == "late picture":
            Path("data/pictures/1/3.bmp").unlink(missing_ok=True)
        shutil.copytree(f"v{version}", "data", dirs_exist_ok=True, copy_function=shutil.copyfile)

    undisturbed = []
    for version in (0, 1):
        write(version)
        shutil.copytree("data", f"v{version}")
        undisturbed.append(read(f"clean-{version}"))
    old, new = undisturbed
    assert new and (old or kind == "late picture")
    assert not old or (old[0] != new[0] and old[1:] != new[1:])
    for moment in itertools.count():
        put(0)
        backdate()
        with interrupted(moment, lambda: put(1)) as happened:
            found = read(moment)
        if not happened:
            break
        assert found in (None, old, new), moment
        for version in (1, 0):
            put(version)
            assert read(moment) == undisturbed[version], moment
    assert moment > 2


def test_a_file_saved_while_it_is_prepared_is_named_and_starts_no_run(cli, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", "cache")
    Path("data").mkdir()
    write_upload(0)
    Path("a.yaml").write_text("{output: run, model: {name: mlp}, data: {train: data/a.csv}}")
    with interrupted(5, lambda: write_upload(1)):
        said = cli("train --config a.yaml", status=2)
    assert "data/a.csv was changed or moved while it was in use" in said
    assert not Path("run").exists()


def test_a_tfds_builder_that_changes_as_it_runs_leaves_nothing_prepared(monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", "tfds")
    Path("mine.py").write_text("rows = 1")

    def prepare(name, data_dir, key):
        (data_dir / "mine/1.0.0").mkdir(parents=True)
        (data_dir / "mine/1.0.0/dataset_info.json").write_text("{}")
        Path(name).write_text("rows = 20")
        return data_dir / "mine/1.0.0"

    monkeypatch.setattr(tfds, "_prepare", prepare)
    with pytest.raises(UserError, match=r"mine\.py was changed"):
        source("tfds:./mine.py")
    assert not [*Path("tfds").rglob("*.json")]


def reverse(path):
    header, *lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([header, *reversed(lines)]))


CHANGES = {
    "sorted": reverse,
    "shortened": lambda path: path.write_text("".join(path.read_text().splitlines(True)[:3])),
    "moved": lambda path: path.rename("elsewhere"),
}


def noise(path):
    """Its labels cannot be learned, so there are mistakes."""
    random = np.random.default_rng(0)
    frame = frame_of({"x": random.normal(size=40), "label": random.choice(["a", "b"], 40)})
    frame.to_csv(path, index=False)
    return frame


def train(output, data, change=lambda: None, at=1, **sections):
    """Makes the change at that record, counting from 1."""
    count = itertools.count(1)

    def callback(record):
        if next(count) == at:
            change()

    usual = {"data": {"validation": 0.25} | data, "training": {"epochs": 1, "batch_size": 32}}
    return runs.train(output, sections=usual | sections, callbacks=[callback])


def results(output):
    with Path(output, "validation_predictions.csv").open() as file:
        predictions = [*csv.DictReader(file)]
    mistakes = Path(output, "mistakes.json")
    return predictions, json.loads(mistakes.read_text()) if mistakes.exists() else None


@pytest.mark.product
@pytest.mark.parametrize("change", CHANGES)
def test_a_run_whose_table_changes_finishes_without_its_examples(caplog, change):
    frame = noise(path := Path("a.csv"))
    # Saving it again unchanged is no change. It also fills the cache, so less is read later.
    calm = train("calm", {"train": "a.csv"}, lambda: noise(path))
    expected, mistakes = results("calm")
    assert mistakes and all(row["label"] == frame["label"][int(row["row"])] for row in expected)
    run = train("run", {"train": "a.csv"}, lambda: CHANGES[change](path))
    assert run.summary["status"] == "finished"
    assert run.summary["validation"] == calm.summary["validation"]
    without_labels = [{k: cell for k, cell in row.items() if k != "label"} for row in expected]
    assert results("run") == (without_labels, [])
    assert "a.csv was changed or moved during the run" in caplog.text


def test_no_mistake_is_shown_by_its_index_in_an_array_that_has_been_sorted(monkeypatch):
    frame = noise("a.csv")

    def save(rows):
        np.savez("a.npz", x=rows[["x"]], y=rows["label"] == "a")

    monkeypatch.setenv("JAXTRAIN_CACHE", "cache")  # Preparing it anew leaves nothing more to read.
    save(frame)
    run = train("run", {"train": "a.npz"}, lambda: save(frame.sort_values("x")))
    assert run.summary["validation"]["accuracy"] < 1 and results("run")[1] == []


@pytest.mark.slow
def test_folds_are_never_scored_by_other_rows():
    noise(path := Path("a.csv"))
    data = {"train": "a.csv", "validation": None, "folds": 2}
    with pytest.raises(UserError, match=r"a\.csv changed while the folds trained"):
        train("run", data, lambda: reverse(path), at=3)
    assert not Path("run/out_of_fold.csv").exists()
    frame = noise(path)
    run = train("run", data)
    scored = frame_of(csv.DictReader(Path("run/out_of_fold.csv").read_text().splitlines()))
    assert [*scored["label"]] == [*frame["label"]]
    accuracy = (scored["prediction"] == frame["label"]).mean()
    assert run.summary["validation"]["accuracy"] == pytest.approx(accuracy)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["question_answering", "embedding", "seq2seq"])
def test_a_task_that_scores_by_its_file_gives_the_same_scores(task):
    words = [f"{'ab' * (1 + row % 3)} {row}" for row in range(12)]
    columns = {
        "question_answering": {"question": "which?", "context": words, "answer": range(12)},
        "embedding": {"text1": words, "text2": words[::-1], "score": range(12)},
        "seq2seq": {"source": words, "target": words[::-1]},
    }
    frame_of(columns[task]).to_csv(path := Path("a.csv"), index=False)
    family, head = {"seq2seq": ("t5", None), "embedding": ("bert", None)}.get(task, ("bert", task))
    base = {"pretrained": str(tiny_folder(Path("base"), family, head))}
    data, sections = {"train": "a.csv", "max_length": 24}, {"task": task, "model": base}
    if task == "seq2seq":
        sections["generation"] = {"max_new_tokens": 3}
    calm = train("calm", data, **sections)
    run = train("run", data, lambda: CHANGES["moved"](path), **sections)
    assert run.summary["status"] == "finished"
    assert run.summary["validation"] == calm.summary["validation"]
    if task == "question_answering":
        theirs, ours = ([row["prediction"] for row in results(n)[0]] for n in ("calm", "run"))
        assert ours == theirs and any(ours)


def test_brackets_in_a_glob_are_a_folders_name_if_there_is_one():
    for number, name in enumerate(["r[1]", "r1", "r2"]):
        Path(name).mkdir()
        Path(name, "a.csv").write_text(f"x,label\n{number},a\n")
    assert source("r[1]/*.csv").paths == [Path("r[1]/a.csv")]
    assert source(f"{Path.cwd()}/r[1]/**/*.csv").paths == [Path("r[1]/a.csv").absolute()]
    assert source("r[12]/*.csv").paths == [Path("r1/a.csv"), Path("r2/a.csv")]
