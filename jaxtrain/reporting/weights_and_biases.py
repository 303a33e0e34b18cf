"""Sends records to Weights & Biases through a helper.

The client takes seconds to import, hooks the interpreter's exit and waits there for the network.
In a process of its own it can do none of that to training, and has no terminal to prompt on.
"""

import importlib.util
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from jaxtrain import atomic
from jaxtrain.errors import JaxtrainError
from jaxtrain.helper import Helper, HelperError
from jaxtrain.reporting.metrics_file import Record, scalars

_KEY = "WANDB_API_KEY"
_SPLITS = ("train", "validation", "system")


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
        self._call(_start, self._run, self._offline_steps)
        return self

    def write(self, records: Sequence[Record]) -> None:
        if rows := [{"split": r["split"], "step": int(r["step"]), **scalars(r)} for r in records]:
            self._call(_log, rows)

    def close(self) -> None:
        if not self._helper.is_closed:
            self._call(_finish, self._offline_steps)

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


# The rest runs in the helper.

_last_steps: dict[str, int] = {}
"""By split. W&B cannot take a step back, so one that is trained again is not sent again."""


def _start(arguments: dict[str, Any], offline_steps: str) -> None:
    """`arguments` are those of `wandb.init`."""
    import wandb

    config = arguments.pop("config")
    Path(arguments["dir"]).mkdir(parents=True, exist_ok=True)
    # The machine and command line that the client would describe are those of this process.
    settings = wandb.Settings(
        console="off", silent=True, save_code=False, x_disable_meta=True, x_disable_stats=True
    )
    try:
        run = wandb.init(**arguments, resume="allow", settings=settings)
    except wandb.Error as error:
        hint = "" if os.environ.get(_KEY) else f"Set {_KEY} to log in. "
        raise JaxtrainError(f"{hint}{error}") from error
    run.config.update(config, allow_val_change=True)  # A continued run may have more epochs.
    if not run.offline:
        _last_steps.update({split: run.summary.get(f"{split}/step", -1) for split in _SPLITS})
    elif Path(offline_steps).exists():  # There is no server to ask how far the run got.
        _last_steps.update(json.loads(Path(offline_steps).read_text()))
    for split in _SPLITS:
        run.define_metric(f"{split}/*", step_metric=f"{split}/step")


def _log(records: list[dict[str, Any]]) -> None:
    import wandb

    for record in records:
        split = record.pop("split")
        if record["step"] > _last_steps.get(split, -1):
            _last_steps[split] = record["step"]
            wandb.log({f"{split}/{key}": value for key, value in record.items()})


def _finish(offline_steps: str) -> None:
    import wandb

    is_offline = wandb.run.offline
    wandb.finish()
    wandb.teardown()
    if is_offline:
        atomic.write_text(Path(offline_steps), json.dumps(_last_steps))
