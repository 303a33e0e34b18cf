import json

import pytest

from jaxtrain.checkpoints.checksums import seal, unseal
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.errors import UserError
from jaxtrain.run_dir.formats import ModelCard, RunRecord
from jaxtrain.run_dir.group import RunGroup
from jaxtrain.versions import FORMAT_VERSION
from tests.checkpoints.runs import open_run, train, tree

NEWER = {"format_version": FORMAT_VERSION + 1}


def assert_says_to_upgrade(caught, file):
    assert str(caught.value) == (
        f"{file} has format version {FORMAT_VERSION + 1}, and this jaxtrain reads up to "
        f"{FORMAT_VERSION}. Upgrade jaxtrain."
    )


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("run.json", RunRecord.read),
        ("jaxtrain.json", ModelCard.read),
        ("jaxtrain_runs.json", RunGroup.at),
    ],
)
def test_a_newer_record_is_refused_by_name(tmp_path, name, read):
    (tmp_path / name).write_text(json.dumps(NEWER))
    with pytest.raises(UserError) as caught:
        read(tmp_path)
    assert_says_to_upgrade(caught, tmp_path / name)


def test_a_newer_encoder_is_refused_by_name(tmp_path):
    (tmp_path / "preprocessing.json").write_text('{"format_version": 3, "inputs": "unknown"}')
    with pytest.raises(UserError, match=r"preprocessing\.json has format version 3, .* up to 2"):
        Encoder.load(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "run/checkpoints/1/manifest.json",
        "mirror/checkpoints/1/manifest.json",
        "mirror/.mirror/index-1.json",
    ],
)
def test_a_newer_manifest_or_index_is_refused_by_name_and_kept(tmp_path, name):
    with open_run(tmp_path / "run", tmp_path / "mirror") as storage:
        train(storage, [1])
    file = tmp_path / name
    file.write_bytes(seal(unseal(file.read_bytes(), name) | NEWER))
    before = tree(tmp_path)
    with pytest.raises(UserError) as caught:
        open_run(tmp_path / "run", tmp_path / "mirror")
    assert_says_to_upgrade(caught, file)
    assert tree(tmp_path) == before
