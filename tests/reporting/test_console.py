import logging
import math
import random
import sys
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from jaxtrain.reporting.console import parameter_table, show_messages

log = logging.getLogger("jaxtrain.example")


def test_messages_print_once_as_plain_text(capsys):
    show_messages()
    show_messages()
    log.info("label %s", "[bold]a[/bold] \x1b[2J")
    log.warning("careful")
    assert capsys.readouterr() == ("", "label [bold]a[/bold] \\x1b[2J\nWarning: careful\n")


def test_in_a_notebook_only_warnings_are_red(capsys, monkeypatch):
    shell = SimpleNamespace(kernel=object(), execution_count=1)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    show_messages()
    log.info("hello")
    log.warning("careful")
    assert capsys.readouterr() == ("hello\n", "Warning: careful\n")


def test_root_console_does_not_repeat_messages_but_a_log_file_gets_them(
    capsys, tmp_path, monkeypatch
):
    show_messages()
    file = logging.FileHandler(tmp_path / "log")
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr), file])
    log.info("ours")
    logging.getLogger("other").warning("theirs")
    file.close()
    assert capsys.readouterr().err == "ours\ntheirs\n"
    assert (tmp_path / "log").read_text() == "ours\ntheirs\n"


def test_message_goes_above_a_bar(capsys):
    show_messages()
    with tqdm(bar_format="bar", leave=False):
        log.info("hello")
    assert capsys.readouterr().err == "\rbar\r   \rhello\n\rbar\r   \r"


@pytest.mark.core
def test_identical_blocks_fold_and_a_frozen_one_stays_apart():
    shapes = {"head/bias": (2,), "head/kernel": (8, 2)}
    shapes |= {f"blocks/{n}/query/kernel": (8, 8) for n in sorted(map(str, range(12)))}
    lines = parameter_table(shapes, set(shapes) - {"blocks/0/query/kernel"}).splitlines()
    assert [" ".join(line.split()) for line in lines if not line.startswith("-")] == [
        "Layer Shapes Parameters Trainable",
        "head kernel 8x2, bias 2 18 18",
        "blocks/0/query kernel 8x8 64 0",
        "blocks/1-11/query kernel 8x8 704 704",
        "Total 786 722",
    ]


def test_rows_add_up_to_the_model():
    rng = random.Random(0)
    for _ in range(100):
        paths = ["/".join(rng.choices("012a", k=rng.randint(0, 3))) + "/w" for _ in range(12)]
        shapes = {path.lstrip("/"): rng.choice([(), (3,), (3,), (3,)]) for path in paths}
        rows = parameter_table(shapes, shapes).splitlines()[2:-2]
        assert sum(int(row.split()[-1]) for row in rows) == sum(map(math.prod, shapes.values()))
