"""What runs in the helper that talks to Weights & Biases."""

import json
import os
from pathlib import Path
from typing import Any

from jaxtrain import atomic
from jaxtrain.errors import JaxtrainError

SPLITS = ("train", "validation", "system")

_last_steps: dict[str, int] = {}
"""By split. W&B cannot take a step back, so one that is trained again is not sent again."""


def start(arguments: dict[str, Any], offline_steps: str) -> None:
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
        hint = "" if os.environ.get("WANDB_API_KEY") else "Set WANDB_API_KEY to log in. "
        raise JaxtrainError(f"{hint}{error}") from error
    run.config.update(config, allow_val_change=True)  # A continued run may have more epochs.
    if not run.offline:
        _last_steps.update({split: run.summary.get(f"{split}/step", -1) for split in SPLITS})
    elif Path(offline_steps).exists():  # There is no server to ask how far the run got.
        _last_steps.update(json.loads(Path(offline_steps).read_text()))
    for split in SPLITS:
        run.define_metric(f"{split}/*", step_metric=f"{split}/step")


def log(records: list[dict[str, Any]]) -> None:
    import wandb

    for record in records:
        split = record.pop("split")
        if record["step"] > _last_steps.get(split, -1):
            _last_steps[split] = record["step"]
            wandb.log({f"{split}/{key}": value for key, value in record.items()})


def finish(offline_steps: str) -> None:
    import wandb

    is_offline = wandb.run.offline
    wandb.finish()
    wandb.teardown()
    if is_offline:
        atomic.write_text(Path(offline_steps), json.dumps(_last_steps))
