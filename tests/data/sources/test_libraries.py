"""TFDS and Hugging Face data sets, really prepared and saved."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from jaxtrain.data.sources.tfds import runs_code
from jaxtrain.errors import UserError
from tests.data.sources.reading import column, opened

BUILDERS = Path(__file__).parent / "tiny_tfds"
needs_tensorflow = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="prepares")

# In a fresh process, because other tests may have imported TensorFlow into this one.
READ_SHAPES = """
import json, sys
from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources import open_source

def read(split):
    source = open_source(f"tfds:{sys.argv[1]}@{split}", ReadOptions())
    assert source.layout == "arrays" and source.columns == {"inputs": "array", "label": "text"}
    rows = [
        [bool((image == 255).all(axis=1).any()), label, int(image.sum())]
        for chunk in source.chunks(["inputs", "label"])
        for image, label in zip(chunk.arrays("inputs"), chunk.texts("label"))
    ]
    assert len(rows) == len(source)
    return rows

splits = {split: read(split) for split in ("train", "train[10%:30%]", "test+train[:5]")}
assert "tensorflow" not in sys.modules
print(json.dumps(splits))
"""


@needs_tensorflow
def test_tfds_images_are_read_without_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    command = [sys.executable, "-c", READ_SHAPES, str(BUILDERS / "shapes.py")]
    splits = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert len(splits["train"]) == 200
    assert all(across == (label == "across") for across, label, _ in splits["train"])
    assert splits["train[10%:30%]"] == splits["train"][20:60]
    assert splits["test+train[:5]"][40:] == splits["train"][:5]

    (prepared,) = tmp_path.glob("jaxtrain/*")
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared))
    monkeypatch.setattr(subprocess, "run", None)  # what is prepared starts no child
    assert (
        opened("tfds:tiny_shapes@train").fingerprint != opened("tfds:tiny_shapes@test").fingerprint
    )


@needs_tensorflow
def test_tfds_text_in_array_records(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    location = f"tfds:{BUILDERS / 'reviews.py'}"
    source = opened(f"{location}@train[2:]")
    assert source.columns == {"text": "text", "tags": "list", "photo": "image", "label": "text"}
    assert len(source) == 18
    photos = column(source, "photo", "images")
    for text, label, photo in zip(
        column(source, "text"), column(source, "label"), photos, strict=True
    ):
        assert text == f"{'good' if label == 'pos' else 'bad'} café {photo.width - 1}"
    assert column(source, "tags", "values")[0] == ["O", "B-FOOD", "O"]
    assert column(opened(location, "data.test"), "label") == [""] * 20
    with pytest.raises(UserError, match=r"no split 'dev'.*train"):
        len(opened(f"{location}@dev"))


def test_tfds_without_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(UserError, match="pip install tensorflow-cpu"):
        opened("tfds:mnist@train")
    assert runs_code("tfds:./mine@train") and not runs_code("tfds:glue/sst2@train")


def test_hugging_face_folder(tmp_path):
    datasets = pytest.importorskip("datasets")
    chat = [{"role": "user", "content": "hi"}]
    rows = datasets.Dataset.from_dict(
        {
            "label": [1, 0, -1],
            "tags": [[0, 1], [], [1]],
            "image": [Image.new("L", (width, 2)) for width in (1, 2, 3)],
            "messages": [chat] * 3,
        }
    )
    rows = rows.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    rows = rows.cast_column("tags", datasets.List(datasets.ClassLabel(names=["O", "B"])))
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "set")
    for source in map(opened, (f"hf:{tmp_path}/set@train", tmp_path / "set", rows)):
        assert list(source.columns.values()) == ["text", "list", "image", "messages"]
        assert column(source, "label") == ["pos", "neg", ""]
        assert column(source, "tags", "values") == [["O", "B"], [], ["B"]]
        assert [image.width for image in column(source, "image", "images")] == [1, 2, 3]
        assert column(source, "messages", "values") == [chat] * 3
    sliced, whole = opened(f"hf:{tmp_path}/set@train[:1]+test"), opened(tmp_path / "set")
    assert column(sliced, "label") == ["pos", "neg"]
    assert sliced.fingerprint != whole.fingerprint == opened(tmp_path / "set").fingerprint
    with pytest.raises(UserError, match="dev"):
        opened(f"hf:{tmp_path}/set@dev")
