"""Sends records to Weights & Biases through a helper.

The client takes seconds to import, hooks the interpreter's exit and waits there for the network.
In a process of its own it can do none of that to training, and has no terminal to prompt on.
"""

import importlib.util
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from jaxtrain.errors import JaxtrainError
from jaxtrain.helper import Helper, HelperError
from jaxtrain.reporting import wandb_process
from jaxtrain.reporting.metrics_file import Record, scalars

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
        self._run, self._key = dict(run), key
        self._offline_steps = str(Path(run["dir"], f"{run['id']}.steps.json"))
        # A key that the client finds in its environment is not saved to ~/.netrc.
        self._helper = Helper(**({_KEY: key} if key else {}))

    def open(self) -> Self:
        self._call(wandb_process.start, self._run, self._offline_steps)
        return self

    def write(self, records: Sequence[Record]) -> None:
        if rows := [{"split": r["split"], "step": int(r["step"]), **scalars(r)} for r in records]:
            self._call(wandb_process.log, rows)

    def close(self) -> None:
        if not self._helper.is_closed:
            self._call(wandb_process.finish, self._offline_steps)

    def kill(self) -> None:
        """Ends the helper. The client's own service process follows it."""
        self._helper.close()

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        try:  # A slow network may take any time. The end of the run sets the deadline.
            self._helper.call(function, *arguments, seconds=math.inf)
        except HelperError as error:
            self.kill()
            reason = error.reason.replace(self._key, "<key>") if self._key else error.reason
            raise HelperError(reason) from None
