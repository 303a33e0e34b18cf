"""The commands, as a user types them."""

import csv
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from jaxtrain.cli.main import run
from tests.run.runs import ROOT, on_devices, summary


@pytest.fixture
def jaxtrain(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def command(line, status=0):
        with on_devices(1):
            found = run(line.split())
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return command


def rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def write_birds():
    random = np.random.default_rng(0)
    lines = ["id,wing,island,kind"]
    for row in range(150):
        kind = ("wren", "NA", "=gull")[row % 3]
        wing = "" if row == 7 else round(10 * (row % 3) + random.normal(), 2)
        lines.append(f"{row:03},{wing},{random.choice(['north', 'south'])},{kind}")
    Path("birds.csv").write_text("\n".join(lines))


def test_the_readmes_command_trains_the_digits(tmp_path):
    script = [
        sys.executable,
        ROOT / "scripts" / "train.py",
        "--config",
        ROOT / "configs" / "digits.yaml",
    ]
    result = subprocess.run(
        script, cwd=tmp_path, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Using 8 CPU devices") == 1
    assert "Warning" not in result.stderr
    assert result.stdout.startswith("Finished")
    folder = tmp_path / "runs" / "digits"
    assert summary(folder)["validation"]["accuracy"] >= 0.95
    assert {
        "config.yaml",
        "metrics.jsonl",
        "model",
        "checkpoints",
        "tensorboard",
        "report.html",
    } <= {p.name for p in folder.iterdir()}


@pytest.mark.slow
def test_from_a_csv_to_a_submission(jaxtrain):
    write_birds()
    jaxtrain("init birds.csv --target kind --out birds.yaml")
    assert "already exists" in jaxtrain("init birds.csv --target kind --out birds.yaml", 2)
    plan = json.loads(jaxtrain("plan --config birds.yaml --json"))
    assert not Path("runs").exists()
    jaxtrain("train --config birds.yaml")
    assert plan["plan"] == summary("runs/birds")["plan"]
    scores = json.loads(jaxtrain("evaluate runs/birds --json"))
    assert scores["loss"] == pytest.approx(summary("runs/birds")["validation"]["loss"], abs=1e-5)
    assert "accuracy" in jaxtrain("evaluate runs/birds --data birds.csv")

    Path("new.csv").write_text("island,id,wing\neast,007,20\nnorth,008,0\nsouth,009,10\n")
    jaxtrain("predict runs/birds new.csv --out out.csv --keep id")
    assert [(row["id"], row["prediction"]) for row in rows("out.csv")] == [
        ("007", "'=gull"),
        ("008", "wren"),
        ("009", "NA"),
    ]
    assert float(rows("out.csv")[1]["probability_wren"]) > 0.5
    Path("sample.csv").write_text("id,kind\n009,wren\n008,wren\n007,wren\n")
    jaxtrain("predict runs/birds/model new.csv --out submission.csv --like sample.csv")
    assert rows("submission.csv")[:2] == [
        {"id": "009", "kind": "NA"},
        {"id": "008", "kind": "wren"},
    ]
    jaxtrain("predict runs/birds new.csv --out features.jsonl --features")
    assert len(json.loads(Path("features.jsonl").read_text().splitlines()[0])["features"]) > 1

    Path("odd.txt").write_text("wing|island\n20|north\n")
    jaxtrain("predict runs/birds odd.txt --out odd.csv --set data.separator='|'")
    assert rows("odd.csv")[0]["prediction"] == "'=gull"
    assert "only how a file is read" in jaxtrain(
        "evaluate runs/birds --data birds.csv --set seed=1", 2
    )

    jaxtrain("report runs/birds --out page.html")
    assert "=gull" in Path("page.html").read_text()
    assert "Use --format stablehlo" in jaxtrain("export runs/birds --format hf --out hf", 2)
    assert "Only a causal_lm or seq2seq run" in jaxtrain("generate runs/birds --prompt hello", 2)


def test_a_factory_is_imported_only_when_the_user_names_it(jaxtrain):
    write_birds()
    Path("bird_models.py").write_text(
        "from flax import nnx\n"
        "def build(spec, rngs): return nnx.Linear(spec.input_shape[0], spec.outputs, rngs=rngs)\n"
    )
    Path("c.yaml").write_text(
        "output: run\nmodel: {factory: 'bird_models:build'}\ndata: {train: birds.csv, target: kind}"
    )
    assert "Cannot find the factory" in jaxtrain(
        "train --config c.yaml --set model.factory=absent:build", 2
    )
    jaxtrain("train --config c.yaml")
    assert "--factory" in jaxtrain("evaluate run", 2)
    assert "examples 150" in jaxtrain("evaluate run --factory bird_models:build")


@pytest.mark.slow
def test_a_fresh_gpt_learns_plain_text_and_writes_it(jaxtrain):
    Path("song.txt").write_text("row your boat gently down the stream\n" * 60)
    model = "{name: gpt, vocabulary: 300, embedding: 32, layers: 1, heads: 2}"
    data = "{train: song.txt, max_length: 20, validation: 0.2}"
    Path("c.yaml").write_text(f"{{task: causal_lm, output: run, model: {model}, data: {data}}}")
    jaxtrain(
        "train --config c.yaml --set training.steps=60 --set training.evaluate_every=60"
        " --set optimizer.learning_rate=0.01"
    )
    assert json.loads(jaxtrain("evaluate run --json"))["perplexity"] < 1.2
    assert jaxtrain("generate run --prompt row --max-new-tokens 4") == " your boat gently down\n"


@pytest.mark.slow
def test_a_tfds_set_is_prepared_and_trained_on(jaxtrain, tmp_path, monkeypatch):
    if not find_spec("tensorflow"):
        pytest.skip("preparing needs the tfds extra")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    builder = f"tfds:{ROOT}/tests/data/sources/tiny_tfds/shapes.py"
    sources = f"--set data.train={builder}@train --set data.test={builder}@test"
    jaxtrain(f"train --config {ROOT}/configs/mnist_cnn.yaml {sources} --set training.batch_size=16")
    assert summary("runs/mnist_cnn")["test"]["accuracy"] > 0.9
    assert summary("runs/mnist_cnn")["labels"] == ["across", "down"]
    assert "never chooses code" in jaxtrain("evaluate runs/mnist_cnn", 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --config absent.yaml", "Cannot read the config absent.yaml"),
        (f"train --config {ROOT}/configs/digits.yaml --set data.train=absent.csv", "absent.csv"),
        (f"plan --config {ROOT}/configs/digits.yaml --for v9", "There is no target 'v9'"),
        ("evaluate absent", "There is no run folder"),
        ("predict . x.csv --out y.csv", "is not a run folder"),
    ],
    ids=lambda value: value[:8],
)
def test_a_mistake_exits_with_2_and_creates_nothing(jaxtrain, line, message):
    assert message in jaxtrain(line, 2)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_plan_for_a_gpu_is_called_an_estimate(jaxtrain, monkeypatch):
    monkeypatch.setattr("jaxtrain.training.dry_run.has_gpu_compiler", lambda: False)
    plan = json.loads(jaxtrain(f"plan --config {ROOT}/configs/digits.yaml --for t4 --json"))
    assert (plan["estimated"], plan["plan"]["precision"], plan["devices"]["kind"]) == (
        True,
        "float16",
        "T4",
    )


def test_devices(jaxtrain):
    assert json.loads(jaxtrain("devices --json"))["count"] == 1
    assert "Platform: cpu, 1 x cpu" in jaxtrain("devices")
