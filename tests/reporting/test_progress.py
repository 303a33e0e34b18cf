import os
import pty
import sys
import termios
import time

import pytest

from tests.reporting.runs import open_reporter, train, validation


@pytest.mark.parametrize("columns", [40, 100])
def test_bar_in_a_terminal(tmp_path, monkeypatch, columns):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    monkeypatch.setenv("TERM", "xterm")
    with monkeypatch.context() as patch, os.fdopen(terminal, "w", encoding="utf-8") as stderr:
        patch.setattr(sys, "stderr", stderr)
        with open_reporter(tmp_path) as reporter:
            reporter.advance(1)
            reporter.record(train(1, 0.5, examples_per_second=640.0))
            for _ in range(100):
                time.sleep(0.1)
                reporter.advance(10)
                if b"left" in (output := _drain(screen, stderr)):
                    break
            reporter.record(validation(10, 0.25))
        output += _drain(screen, stderr)
    os.close(screen)
    bar = next(part for part in output.decode().split("\r") if "left" in part)
    assert len(bar) < columns
    if columns == 100:
        assert bar.startswith("█" * 12 + "░" * 12 + " Epoch 1/2, step 10/20")
        assert bar.endswith("left  loss 0.5000  640 examples/s")
    assert "\rEpoch 1/2, step 10/20: validation loss 0.2500\r\n" in output.decode()
    assert output.decode().endswith(f"\r{' ' * len(bar)}\r")


def _drain(screen, stderr):
    print(end="|", file=stderr, flush=True)
    output = b""
    while not output.endswith(b"|"):
        output += os.read(screen, 4096)
    return output[:-1]


def test_a_notebook_has_one_output_that_updates(tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    source = """
from jaxtrain.reporting.progress import open_progress
from jaxtrain.reporting.console import show_messages
show_messages()
progress = open_progress(5000, 100, 0, [])
for step in range(1, 5001):
    progress.advance(step)
    progress.record({"split": "train", "step": step, "epoch": step / 100, "loss": 1 / step})
progress.close()
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    nbclient.NotebookClient(notebook, timeout=120).execute()
    [output] = notebook.cells[0].outputs
    assert "step 5,000/5,000" in output.data["text/plain"]
    assert "<polyline" in output.data["text/html"]
    assert len(output.data["text/html"]) < 10_000
