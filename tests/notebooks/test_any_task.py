"""The quick start's own cells, on data for which `suggest` chooses a pretrained model."""

import json
from types import SimpleNamespace

import pytest

from jaxtrain.training import suggest
from tests.hf.tiny import tiny_folder
from tests.notebooks.machines import cell_with, code_cells, read
from tests.run.runs import on_devices

pytestmark = pytest.mark.slow

ROWS = {
    "causal_lm": lambda n: {"prompt": f"say {n}", "completion": f"it is {n}"},
    "token_classification": lambda n: {"tokens": ["at", f"t{n}"], "tags": ["O", "B-LOC"]},
}


@pytest.mark.parametrize("task", ROWS)
def test_the_cell_after_training_uses_the_model(tmp_path, monkeypatch, capsys, task):
    family, default = ("llama", "CHAT") if task == "causal_lm" else ("distilbert", "TEXT")
    model = tiny_folder(tmp_path / "model", family, max_position_embeddings=1024)
    monkeypatch.setattr(suggest, f"{default}_MODEL", str(model))
    (data := tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps(ROWS[task](n)) for n in range(20))
    )
    notebook = read("quick_start", DATA=str(data), EPOCHS=1)
    names = {"runtime": SimpleNamespace(output=tmp_path.joinpath), "Path": type(tmp_path)}
    with on_devices(1):
        for cell in (code_cells(notebook)[0], cell_with(notebook, "jaxtrain.train")):
            exec(cell.source, names)
        capsys.readouterr()
        exec(cell_with(notebook, ".predict(").source, names)
        said, run = capsys.readouterr().out, names["run"]
        expected = [run.generate("Hello")] if task == "causal_lm" else run.predict(data)[:10]
    assert names["config"]["task"] == task
    assert said == "".join(f"{answer}\n" for answer in expected)
