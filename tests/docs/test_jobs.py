"""The commands that open each job's page, as typed, on made-up files and tiny models.

A folder with a hub model's name is read in place of that model.
"""

import csv
import json
import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxtrain.cli.main import run
from tests.docs import pages
from tests.hf.encoder_decoders import folder_of
from tests.hf.tiny import tiny_folder
from tests.run.runs import on_devices, reviews, summary


def write_table(name, **columns):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def column(file, name="prediction"):
    with Path(file).open(newline="") as rows:
        return [row[name] for row in csv.DictReader(rows)]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def commands(page):
        opening = pages.text(page).partition("\n## ")[0]
        block = pages.blocks(page, "sh")[0]
        assert block in opening
        with on_devices(1):
            for line in block.splitlines():
                assert run(pages.arguments(line)) == 0, line

    return commands


def measurements(classes):
    """The classes overlap, so that training stops early."""
    return np.round(np.random.default_rng(0).normal(30 + 10 * classes, 6), 2)


@pytest.mark.slow
def test_a_table(follow):
    classes, names = np.arange(300) % 2, np.array(["Adelie", "Gentoo"])
    write_table("train.csv", id=range(300), bill=measurements(classes), species=names[classes])
    write_table("test.csv", id=[7, 3], bill=[40, 30])
    follow("docs/tables.md")
    assert column("predictions.csv") == ["Gentoo", "Adelie"]
    assert column("predictions.csv", "id") == ["7", "3"]


@pytest.mark.slow
def test_a_competition(follow, caplog):
    caplog.set_level(logging.INFO, "jaxtrain")
    classes = np.arange(300) % 2
    write_table("train.csv", PassengerId=range(300), Fare=measurements(classes), Survived=classes)
    write_table("test.csv", PassengerId=[301, 302], Fare=[40, 30])
    write_table("gender_submission.csv", PassengerId=[302, 301], Survived=[1, 1])
    follow("docs/competitions.md")
    assert Path("submission.csv").read_text().split() == ["PassengerId,Survived", "302,0", "301,1"]
    assert len(summary("runs/titanic")["folds"]) == 5
    assert "Survived holds labels. If the competition scores probabilities" in caplog.text


@pytest.mark.slow
def test_text(follow):
    tiny_folder(
        Path("distilbert/distilbert-base-uncased"), "distilbert", max_position_embeddings=512
    )
    texts, labels = reviews(40)
    write_table("reviews.csv", text=texts, label=labels)
    write_table("new_reviews.csv", text=texts[:3])
    follow("docs/text.md")
    assert len(column("predictions.csv")) == 3
    assert summary("runs/reviews")["labels"] == ["bad", "good"]


def test_images(follow):
    tiny_folder(Path("facebook/dinov2-small"), "dinov2")
    noise = np.random.default_rng(0).integers(0, 256, (2, 20, 3))
    for folder, colours in zip(("photos/daisy", "photos/rose"), noise.tolist(), strict=True):
        Path(folder).mkdir(parents=True)
        for number, colour in enumerate(colours):
            Image.new("RGB", (20 + number, 20), tuple(colour)).save(f"{folder}/{number}.png")
    Path("new_photos").mkdir()
    Image.new("RGB", (30, 30), "red").save("new_photos/a.png")
    follow("docs/images.md")
    assert column("predictions.csv", "path") == ["new_photos/a.png"]
    assert summary("runs/photos")["labels"] == ["daisy", "rose"]


def test_speech(follow):
    soundfile = pytest.importorskip("soundfile")
    folder_of(Path("openai/whisper-tiny"), "whisper")
    Path("recordings").mkdir()
    paths = [f"recordings/{number}.wav" for number in range(10)]
    for number, path in enumerate(paths):
        soundfile.write(path, 0.3 * np.sin(np.arange(4000) / (2 + number)), 16000)
    write_table("clips.csv", path=paths, transcript=[f"tone number {n}" for n in range(10)])
    follow("docs/audio.md")
    assert len(column("transcripts.csv")) == 10
    assert "wer" in summary("runs/speech")["validation"]


@pytest.mark.slow
def test_a_chat_model(follow):
    model = Path("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny_folder(model, "llama", max_position_embeddings=1024, vocab_size=257)
    with Path("chats.jsonl").open("w") as file:
        for n in range(20):
            turns = zip(("user", "assistant"), (f"What is {n} times 7?", str(7 * n)), strict=True)
            print(
                json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}), file=file
            )
    follow("docs/chats.md")
    assert Path("chat.gguf").read_bytes().startswith(b"GGUF")
    assert Path("runs/chat/model/adapter_config.json").is_file()
