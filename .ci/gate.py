"""Runs CI's steps, decides whether they pass, and prints the table."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal, NamedTuple

OUTSIDE_SECONDS = 900
"""For a step that CI can pass without, so that it cannot hold the gate shut by hanging."""
LATE_SECONDS = 45 * 60
"""After this, no step that does not gate is begun, so that a slow machine ends within an hour."""

_PYTEST_ENDING = re.compile(r"^\d+ \w+(?:, \d+ \w+)* in [\d.]+s.*", re.MULTILINE)
_PYTEST_SKIPS = re.compile(r"^SKIPPED \[(\d+)\] \S+: (.*)", re.MULTILINE)


class Step(NamedTuple):
    name: str
    script: str
    """For bash, which stops at the first command that fails."""
    needs: "Step | None" = None
    """An earlier step of its job."""
    is_download: bool = False
    """It only fetches an optional tool. If it cannot, it and what needs it are NOT RUN."""
    may_skip: tuple[str, ...] = ()
    """Patterns of the reasons for which its tests may skip. Any other skip fails it."""


class Job(NamedTuple):
    name: str
    steps: Sequence[Step]
    gates: bool = True
    """Otherwise its failures are only reported."""


class Outcome(NamedTuple):
    status: Literal["PASSED", "FAILED", "NOT RUN"]
    tests: int = 0
    """How many passed or failed."""
    reason: str = ""
    seconds: float = 0
    cpu_seconds: float = 0


def run(first: Job, rest: Sequence[Job]) -> int:
    """The exit status. The `rest` need `first`, and run side by side."""
    run_job = partial(_run_job, late=time.monotonic() + LATE_SECONDS)
    outcomes = [run_job(first)]
    if all(outcome.status == "PASSED" for outcome in outcomes[0]):
        with ThreadPoolExecutor(3) as pool:
            outcomes += pool.map(run_job, rest)
    else:
        unready = Outcome("NOT RUN", reason=f"{first.name} failed")
        outcomes += [[unready] * len(job.steps) for job in rest]
    rows = [
        (job, step, outcome)
        for job, results in zip([first, *rest], outcomes, strict=True)
        for step, outcome in zip(job.steps, results, strict=True)
    ]
    failed = any(job.gates and outcome.status == "FAILED" for job, _, outcome in rows)
    print(f"\nCI {'failed' if failed else 'passed'}.\n\n{_table(rows)}")
    return int(failed)


def _run_job(job: Job, late: float) -> list[Outcome]:
    outcomes: dict[Step, Outcome] = {}
    for step in job.steps:
        if step.needs and outcomes[step.needs].status != "PASSED":
            outcomes[step] = Outcome("NOT RUN", reason=f'needs "{step.needs.name}"')
        elif not job.gates and time.monotonic() > late:
            outcomes[step] = Outcome("NOT RUN", reason="no time is left")
        else:
            outcomes[step] = _run_step(job, step)
    return [outcomes[step] for step in job.steps]


def _run_step(job: Job, step: Step) -> Outcome:
    command, began = ["bash", "-euo", "pipefail", "-c", step.script], time.monotonic()
    if step.is_download or not job.gates:
        command = ["timeout", "--verbose", "--kill-after=10", str(OUTSIDE_SECONDS), *command]
    plain = os.environ | {"PY_COLORS": "0", "NO_COLOR": "1"}  # The log is parsed.
    # Not a pipe, which a process that a test leaves behind would hold open.
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        bash = subprocess.Popen(
            command, env=plain, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
        _, status, usage = os.wait4(bash.pid, 0)
        bash.returncode = os.waitstatus_to_exitcode(status)
        file.seek(0)
        log = file.read()
    outcome = _judge(step, bash.returncode, log)._replace(
        seconds=time.monotonic() - began, cpu_seconds=usage.ru_utime + usage.ru_stime
    )
    sys.stdout.write(f"== {job.name}: {step.name}: {outcome.status}\n{log}")
    sys.stdout.flush()
    return outcome


def _judge(step: Step, code: int, log: str) -> Outcome:
    ending = "".join(_PYTEST_ENDING.findall(log)[-1:])
    counts = {word: int(number) for number, word in re.findall(r"(\d+) (\w+)", ending)}
    tests = sum(counts.get(word, 0) for word in ("passed", "failed", "error", "errors"))
    skipped = counts.get("skipped", 0)
    if code and step.is_download:
        return Outcome("NOT RUN", reason=f"not downloaded: {_cause(code, log)}")
    if code:
        return Outcome("FAILED", tests, _cause(code, log))
    unlisted, reasons = skipped, []
    for count, reason in _PYTEST_SKIPS.findall(log):
        if any(re.match(pattern, reason) for pattern in step.may_skip):
            unlisted -= int(count)
        else:
            reasons.append(reason)
    if unlisted:
        return Outcome("FAILED", tests, ": ".join([f"{unlisted} may not skip", *reasons[:1]]))
    return Outcome("PASSED", tests, f"{skipped} skipped" if skipped else "")


def _cause(code: int, log: str) -> str:
    if names := re.findall(r"^(?:FAILED|ERROR) (\S+\.py\S*)", log, re.MULTILINE):
        return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
    lines = re.findall(r"(?im)^\s*(?:error|cause):(.*)", log) or log.strip().splitlines()
    return textwrap.shorten(lines[-1], 100, placeholder=" ...") if lines else f"exit status {code}"


def _table(rows: Sequence[tuple[Job, Step, Outcome]]) -> str:
    cells = [("Job", "Step", "Result", "Tests", "Seconds", "CPU", "Reason")]
    for job, step, (status, tests, reason, seconds, cpu) in rows:
        why = reason if job.gates else "; ".join(filter(None, ["does not gate", reason]))
        cells.append((job.name, step.name, status, str(tests), f"{seconds:.0f}", f"{cpu:.0f}", why))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
