"""scripts/accelerator_check.py: some real rows, and children that go wrong."""

import importlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.run.runs import ROOT

CHILDREN = """
import os, pathlib, signal, subprocess, sys, time

def works(folder):
    return {"passed": True, "detail": "fine"}

def raises(folder):
    raise ValueError("a | b\\nand more lines")

def crashes(folder):
    os.kill(os.getpid(), signal.SIGKILL)

def hangs(folder, note):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path(note).write_text(f"{os.getpid()} {helper.pid}")
    print("compiling", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / "children.py").write_text(CHILDREN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("accelerator_check")


def run_script(tmp_path, *arguments, **environment):
    report = tmp_path / "report.json"
    process = subprocess.run(
        [sys.executable, ROOT / "scripts/accelerator_check.py", "--json", report, *arguments],
        # PyTorch's threads spin while they wait for cores that other tests are using.
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1", "OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
    )
    return process, json.loads(report.read_text())["rows"]


def has_ended(process):
    try:
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_both_sides_are_timed_on_the_same_tokens(tmp_path):
    pytest.importorskip("accelerate")
    process, rows = run_script(
        tmp_path, "--minutes", "30", "--rows", "imdb", "imdb-trainer", "fsdp"
    )
    assert process.returncode == 0, process.stdout + process.stderr
    results = {"devices": "ok", "imdb": "ok", "imdb-trainer": "ok", "fsdp": "skipped"}
    assert {name: row["result"] for name, row in rows.items()} == results
    assert all(f"| {name} | {result} |" in process.stdout for name, result in results.items())
    ours, peer = rows["imdb"], rows["imdb-trainer"]
    # Each side draws its own steps from the examples.
    assert ours["tokens_per_step"] == pytest.approx(peer["tokens_per_step"], rel=0.2)
    per_token = [row["flops_per_second"] / row["tokens_per_second"] for row in (ours, peer)]
    assert per_token[0] == pytest.approx(per_token[1])


def test_the_exit_status_is_1_if_jax_does_not_start(tmp_path):
    process, rows = run_script(tmp_path, JAX_PLATFORMS="nonesuch")
    assert process.returncode == 1
    assert list(rows) == ["devices"]
    assert "JAX could not start" in rows["devices"]["detail"]


def test_a_child_that_hangs_or_crashes_costs_only_its_row(script, tmp_path):
    check, note = script.Check(tmp_path, budget=600), tmp_path / "processes.txt"
    hung = check.run(script.Row("hangs", "children:hangs", (str(note),), share=4 / 600))
    assert hung["result"] == "FAILED"
    assert hung["detail"] == "stopped at its deadline; last output: compiling"
    assert [has_ended(int(process)) for process in note.read_text().split()] == [True, True]

    crashed = check.run(script.Row("crashes", "children:crashes"))
    assert crashed["result"] == "FAILED"
    assert "Exit status -9" in crashed["detail"]
    raised = script.line("raises", check.run(script.Row("raises", "children:raises")))
    assert raised.startswith("| raises | FAILED |")
    assert raised.endswith(r"| Exit status 1: ValueError: a \| b |")
    assert check.run(script.Row("works", "children:works"))["result"] == "ok"


def test_rows_that_the_budget_cuts_off_have_not_failed(script, tmp_path):
    started = time.monotonic() - 600 + script.CLOSING_SECONDS + 1
    check = script.Check(tmp_path, budget=600, started=started)
    cut = check.run(script.Row("hangs", "children:hangs", (str(tmp_path / "processes.txt"),)))
    late = check.run(script.Row("works", "children:works"))
    assert cut["result"] == late["result"] == "out of time"
    assert "before its turn" in late["detail"]


def test_rows_that_a_machine_cannot_run_say_why(script, monkeypatch):
    def skipped(platform, count, *precisions):
        machine = {"platform": platform, "count": count, "precisions": precisions}
        rows = script.rows(machine)
        assert sorted(row.name for row in rows) == sorted(script.NAMES)
        return {row.name: row.skipped for row in rows if row.skipped}

    monkeypatch.setattr(script.util, "find_spec", lambda name: name != "peft")
    assert skipped("gpu", 1, "float16", "float32") == {
        "bfloat16": "not native here",
        "fsdp": "there is one device",
        "lora-trainer": "not installed: peft",
        "lora-compiled": "not installed: peft",
    }
    peers = {"imdb-trainer", "imdb-compiled", "lora-trainer", "lora-compiled"}
    assert set(skipped("tpu", 8, "bfloat16", "float32")) == {"float16", *peers}
