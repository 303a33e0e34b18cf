"""Runs a function of a test module in a fresh Python, for what a process can do only once."""

import json
import os
import subprocess
import sys
from pathlib import Path


def start(function, *arguments, **environment):
    file = Path(function.__code__.co_filename)
    name = f"tests.{file.parent.name}.{file.stem}"
    code = f"import json, {name} as m; print(json.dumps(m.{function.__name__}(*{arguments!r})))"
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def results(*children):
    """What each child's function returned."""
    try:
        outputs = [child.communicate(timeout=900) for child in children]
    finally:
        for child in children:
            child.kill()
    assert not any(child.returncode for child in children), "\n".join(err for _, err in outputs)
    return [json.loads(out.splitlines()[-1]) for out, _ in outputs]
