"""What makes CI fail, and what does not, with stand-ins for its tools."""

import importlib
import re
import sys

import pytest

from tests.run.runs import ROOT

REFUSED = "echo 'error: 403 Forbidden'; exit 1"


@pytest.fixture
def gate(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / ".ci")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("gate")


@pytest.fixture
def outcome(gate, capsys):
    """CI's exit status, and the result, tests and reason of each step after the set-up."""

    def of(*steps, gates=True, set_up="true"):
        first = gate.Job("set-up", [gate.Step("build", set_up)])
        status = gate.run(first, [gate.Job("job", steps, gates)])
        lines = capsys.readouterr().out.splitlines()[-len(steps) :]
        rows = [[*re.split(r"  +", line), ""] for line in lines]
        assert [row[1] for row in rows] == [step.name for step in steps]
        return status, [(row[2], int(row[3]), row[6]) for row in rows]

    return of


def checks(*bodies, options=""):
    """A script that runs the real pytest, with the project's settings, on these test bodies."""
    tests = "".join(f"def test_{n}(): {body}\n" for n, body in enumerate(bodies))
    pytest = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q {options}"
    write = f"cat >test_tool.py <<'END'\nimport pytest, time\n{tests}END"
    return f"cp '{ROOT}/pyproject.toml' .\n{write}\n{pytest} test_tool.py"


def test_a_refused_tool_is_not_run_and_ci_goes_on(gate, outcome):
    tool = gate.Step("install", REFUSED, is_download=True)
    steps = tool, gate.Step("check", "false", tool), gate.Step("other", checks("pass", "pass"))
    assert outcome(*steps) == (
        0,
        [
            ("NOT RUN", 0, "not downloaded: 403 Forbidden"),
            ("NOT RUN", 0, 'needs "install"'),
            ("PASSED", 2, ""),
        ],
    )


@pytest.mark.parametrize(
    ("body", "status", "row"),
    [
        ("pass", 0, ("PASSED", 2, "")),
        ("assert False", 1, ("FAILED", 2, "test_tool.py::test_1")),
        ("pytest.skip('no tool')", 1, ("FAILED", 1, "1 may not skip: no tool")),
    ],
)
def test_once_a_tool_is_installed_its_checks_gate(gate, outcome, monkeypatch, body, status, row):
    monkeypatch.setenv("FORCE_COLOR", "1")
    tool = gate.Step("install", "true", is_download=True)
    check = gate.Step("check", checks("pass", body), tool)
    assert outcome(tool, check) == (status, [("PASSED", 0, ""), row])


def test_only_listed_skips_pass(gate, outcome):
    bodies = "pass", "pytest.skip('needs the hub')", "pytest.skip('needs the hub')"
    listed = gate.Step("listed", checks(*bodies), may_skip=("needs the hub",))
    other = listed._replace(name="other", script=checks(*bodies, "pytest.skip('no torch')"))
    silent = listed._replace(name="silent", script=checks(*bodies, options="-rN"))
    assert outcome(listed, other, silent)[1] == [
        ("PASSED", 1, "2 skipped"),
        ("FAILED", 1, "1 may not skip: no torch"),
        ("FAILED", 1, "2 may not skip"),
    ]


def test_the_whole_suite_may_not_skip_for_want_of_a_reference(gate):
    job = importlib.import_module("jobs").readme()
    patterns = [pattern for step in job.steps for pattern in step.may_skip]
    assert patterns
    for library in ("torch", "transformers", "peft", "tensorflow", "pandas"):
        assert not any(re.match(each, f"could not import {library!r}") for each in patterns)


def test_a_test_that_hangs_is_ended(gate, outcome, pytestconfig):
    assert 0 < float(pytestconfig.getini("faulthandler_timeout")) <= 600
    script = checks("time.sleep(600)", options="-o faulthandler_timeout=0.2")
    assert outcome(gate.Step("check", script))[0] == 1


def test_any_other_refusal_fails(gate, outcome):
    install = gate.Step("install", REFUSED)
    status, rows = outcome(install, gate.Step("check", "true", install))
    assert (status, [row[0] for row in rows]) == (1, ["FAILED", "NOT RUN"])
    assert outcome(gate.Step("check", "true"), set_up=REFUSED) == (
        1,
        [("NOT RUN", 0, "set-up failed")],
    )


@pytest.mark.parametrize("script", ["false; true", "false | cat", checks()])
def test_a_failure_is_not_lost_in_a_script(gate, outcome, script):
    assert outcome(gate.Step("check", script))[0] == 1


def test_newer_versions_are_reported_and_do_not_gate(gate, outcome):
    assert outcome(gate.Step("check", checks("assert False")), gates=False) == (
        0,
        [("FAILED", 1, "does not gate; test_tool.py::test_0")],
    )


def test_nothing_optional_can_hang_ci(gate, outcome, monkeypatch):
    monkeypatch.setattr(gate, "OUTSIDE_SECONDS", 0.1)
    status, [row] = outcome(gate.Step("install", "sleep 600", is_download=True))
    assert (status, row[0]) == (0, "NOT RUN")
    status, [row] = outcome(gate.Step("check", "sleep 600"), gates=False)
    assert (status, row[0]) == (0, "FAILED")


def test_only_three_tools_and_the_newest_versions_are_optional(gate):
    jobs = importlib.import_module("jobs").all_jobs()
    downloads = {step.name for job in jobs for step in job.steps if step.is_download}
    assert downloads == {"install libtpu", "install the CUDA compiler", "install llama.cpp"}
    assert [job.name for job in jobs if not job.gates] == ["newest"]


@pytest.mark.parametrize(
    ("gates", "status", "row"),
    [
        (True, 1, ("FAILED", 0, "exit status 1")),
        (False, 0, ("NOT RUN", 0, "does not gate; no time is left")),
    ],
)
def test_only_steps_that_gate_are_begun_late(gate, outcome, monkeypatch, gates, status, row):
    monkeypatch.setattr(gate, "LATE_SECONDS", 0)
    assert outcome(gate.Step("check", "false"), gates=gates) == (status, [row])
