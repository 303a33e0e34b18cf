"""What `plan --for` makes of the child process that plans."""

import pytest

from jaxtrain import JaxtrainError, UserError
from jaxtrain.training import dry_run
from tests.run import runs


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("", UserError, "Cannot find the factory"),
        ("import argparse; argparse.ArgumentParser().parse_args()", JaxtrainError, "usage:"),
    ],
    ids=["refusal", "script that exits with 2"],
)
def test_a_child_that_gives_no_plan_says_why(tmp_path, monkeypatch, source, kind, message):
    monkeypatch.setattr(dry_run, "has_gpu_compiler", lambda: False)
    (tmp_path / "mine.py").write_text(source)
    config = runs.settings(tmp_path / "run", {"model": {"factory": f"{tmp_path}/mine.py:build"}})
    with pytest.raises(JaxtrainError, match=message) as raised:
        dry_run.plan_for(config, "t4")
    assert raised.type is kind
