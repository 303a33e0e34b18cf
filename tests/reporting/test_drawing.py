from contextlib import closing

import pytest

from jaxtrain.reporting import charts, rendering
from jaxtrain.reporting.curves import Chart, Line
from tests import stand_ins
from tests.run.runs import ROOT, command, finish, settings, summary, write_config

CHART = Chart("Loss", [Line("train", [(0.5, 2.0), (1.0, 1.0)], "#2f6fde", marked=True)], "step")


@pytest.mark.core
def test_the_helper_draws_what_this_process_would():
    assert rendering.PAINTER.svg(CHART) == charts.svg(CHART)


@stand_ins.FAULTS
def test_a_broken_matplotlib_costs_the_charts(tmp_path, monkeypatch, caplog, fault, cause):
    stand_ins.install(monkeypatch, tmp_path, "matplotlib", fault)
    monkeypatch.setattr(rendering, "CHART_SECONDS", stand_ins.deadline(fault))
    with closing(rendering.Painter()) as painter:
        assert painter.svg(CHART) == painter.svg(CHART) == ""
    (line,) = caplog.messages
    assert "matplotlib" in line and cause in line


@pytest.mark.slow
def test_a_run_outlives_a_matplotlib_that_crashes(tmp_path):
    stand_ins.write(tmp_path / "stand-ins", "matplotlib", stand_ins.SEGFAULT)
    config = write_config(tmp_path, settings(tmp_path / "run", {"training.steps": 1}))
    path = {"PYTHONPATH": f"{tmp_path / 'stand-ins'}:{ROOT}"}
    said = finish(command("train", "--config", config, env=path))[1]
    assert said.count("Charts are left out") == 1
    assert summary(tmp_path / "run")["status"] == "finished"
    assert "Finished at step 1" in (tmp_path / "run" / "report.html").read_text()
