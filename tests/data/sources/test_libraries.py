"""TFDS and Hugging Face data sets, really prepared and saved."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from jaxtrain import helper
from jaxtrain.data.sources import tfds
from jaxtrain.data.sources.tfds import runs_code
from jaxtrain.errors import JaxtrainError, UserError
from tests import stand_ins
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


@pytest.mark.slow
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
    monkeypatch.setattr(subprocess, "Popen", None)  # what is prepared starts no child
    assert (
        opened("tfds:tiny_shapes@train").fingerprint != opened("tfds:tiny_shapes@test").fingerprint
    )


@pytest.mark.slow
@pytest.mark.stack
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


@stand_ins.FAULTS
@pytest.mark.parametrize(
    ("module", "location"),
    [
        ("datasets", "hf:some/set@train"),
        ("tensorflow", "tfds:mnist@train"),
        ("tensorflow_datasets.public_api", "tfds:./prepared@train"),
    ],
)
def test_a_broken_library_is_named(tmp_path, monkeypatch, module, location, fault, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    (tmp_path / "prepared").mkdir()
    (tmp_path / "prepared" / "dataset_info.json").write_text("{}")
    stand_ins.install(monkeypatch, tmp_path, module, fault)
    for place in (helper, tfds):
        monkeypatch.setattr(place, "IMPORT_SECONDS", stand_ins.deadline(fault))
    with pytest.raises(JaxtrainError) as caught:
        len(opened(location))
    message, package = str(caught.value), module.split(".")[0].replace("_", "-")
    assert message.startswith(f"data.train: this source needs {package},") and cause in message
    assert f"pip install --upgrade {package}" in message and "download" not in message


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("raise ConnectionRefusedError", "The download failed"),
        ("import apache_beam_of_mine", "apache_beam_of_mine.*Install the package"),
        ("1 / 0", "ZeroDivisionError.*Mend that"),
        (stand_ins.SEGFAULT, "crashed.*Run again"),
    ],
)
def test_only_a_failed_download_is_called_one(tmp_path, monkeypatch, fault, advice):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    stand_ins.install(monkeypatch, tmp_path, "tensorflow", "")
    stand_ins.install(monkeypatch, tmp_path, "tensorflow_datasets.public_api", "")
    source = f"def __getattr__(name):\n    if name != 'core': raise AttributeError\n    {fault}"
    stand_ins.install(monkeypatch, tmp_path, "tensorflow_datasets", source)
    with pytest.raises(JaxtrainError, match=advice) as caught:
        opened("tfds:mnist@train")
    assert ("download" in str(caught.value)) == ("download" in advice)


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
