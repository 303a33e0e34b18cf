import os
import pty
import sys
import termios
import time

import pytest

from jaxtrain.reporting.curves import COLOURS
from tests.reporting.runs import open_reporter, train, validation


@pytest.mark.core
@pytest.mark.parametrize("columns", [0, 40, 100])
def test_bar_in_a_terminal(tmp_path, monkeypatch, columns):
    """A terminal that was never given a size has 0 columns and 0 lines."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (columns and 24, columns))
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
    assert len(bar) < (columns or 100)
    assert b"\x1b" not in output  # A notebook cell may show escape codes as text.
    if columns != 40:
        assert bar.startswith(f"|{'█' * 12:24}| Epoch 1/2, step 10/20")
        assert bar.endswith("left  loss 0.5000  640 examples/s")
    assert "\rEpoch 1/2, step 10/20: validation loss 0.2500\r\n" in output.decode()
    assert output.decode().endswith(f"\r{' ' * len(bar)}\r")


def _drain(screen, stderr):
    print(end="|", file=stderr, flush=True)
    output = b""
    while not output.endswith(b"|"):
        output += os.read(screen, 4096)
    return output[:-1]


@pytest.mark.slow
def test_a_notebook_has_one_output_that_updates(tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    source = """
import sys
from jaxtrain.reporting.progress import open_progress
from jaxtrain.reporting.console import show_messages
show_messages()
progress = open_progress(5000, 100, 1, [{"split": "train", "step": 1, "epoch": 0.01, "loss": 1}])
progress.advance(2)
assert "matplotlib" not in sys.modules
for step in range(2, 5001):
    progress.advance(step)
    progress.record({"split": "train", "step": step, "epoch": step / 100, "loss": 1 / step})
progress.close()
"""
    own_plot = "import matplotlib.pyplot as plt; plt.plot([1, 2]);"
    cells = [nbformat.v4.new_code_cell(text) for text in (source, own_plot)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.NotebookClient(notebook, timeout=120).execute()
    [output] = notebook.cells[0].outputs
    assert "step 5,000/5,000" in output.data["text/plain"]
    assert f"stroke: {COLOURS[0]}" in output.data["text/html"]
    assert len(output.data["text/html"]) < 10_000
    assert "image/png" in notebook.cells[1].outputs[0].data
