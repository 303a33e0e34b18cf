"""Sends records to Weights & Biases through a child process.

The client takes seconds to import, hooks the interpreter's exit and waits there for the network.
In a process of its own it can do none of that to training, and has no terminal to prompt on.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtrain.errors import JaxtrainError
from jaxtrain.reporting.metrics_file import Record, scalars, to_line

_KEY = "WANDB_API_KEY"


def api_key() -> str | None:
    """From the environment or Colab's secrets, which answer only on the kernel's thread."""
    if os.environ.get(_KEY) or "google.colab" not in sys.modules:
        return os.environ.get(_KEY)
    try:
        return importlib.import_module("google.colab.userdata").get(_KEY)
    except Exception:  # No such secret, no access to it, or no browser attached.
        return None


class WandbWriter:
    """`run` holds the arguments of `wandb.init`."""

    def __init__(self, run: Mapping[str, Any], key: str | None) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise JaxtrainError("logging.wandb needs the wandb package. Run: pip install wandb")
        self._key = key
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            # -P keeps this folder's modules from hiding installed ones.
            [sys.executable, "-P", str(Path(__file__).with_name("wandb_process.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            # A key that the client finds in its environment is not saved to ~/.netrc.
            env={**os.environ, **({_KEY: key} if key else {})},
            start_new_session=True,  # Ctrl-C is for the trainer, which then ends this in order.
        )
        self._unsent = to_line(run)

    def write(self, records: Sequence[Record]) -> None:
        assert self._process.stdin
        rows = (to_line({"split": r["split"], "step": r["step"], **scalars(r)}) for r in records)
        lines, self._unsent = self._unsent + "".join(rows), ""
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(lines.encode())
            self._process.stdin.flush()
        self._raise_if_failed()

    def close(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()
        self._raise_if_failed()

    def kill(self) -> None:
        """Ends the child if it is still running. The client's own service process follows it."""
        self._process.kill()
        self._process.wait()
        self._errors.close()

    def _raise_if_failed(self) -> None:
        if self._process.poll():
            self._errors.seek(0)
            lines = self._errors.read().decode(errors="replace").strip().splitlines()
            reason = lines[-1] if lines else f"exit status {self._process.returncode}"
            raise JaxtrainError(reason.replace(self._key, "<key>") if self._key else reason)
