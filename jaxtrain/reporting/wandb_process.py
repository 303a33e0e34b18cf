"""The process that talks to Weights & Biases. It reads `wandb.init`'s arguments, then records."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

SPLITS = ("train", "validation", "system")


def main() -> None:
    import wandb

    arguments = json.loads(sys.stdin.readline())
    config = arguments.pop("config")
    Path(arguments["dir"]).mkdir(parents=True, exist_ok=True)
    # The machine and command line that the client would describe are those of this process.
    settings = wandb.Settings(
        console="off", silent=True, save_code=False, x_disable_meta=True, x_disable_stats=True
    )
    try:
        run = wandb.init(**arguments, resume="allow", settings=settings)
    except wandb.Error as error:
        hint = "" if os.environ.get("WANDB_API_KEY") else " Set WANDB_API_KEY to log in."
        sys.exit(" ".join(str(error).split()) + hint)
    run.config.update(config, allow_val_change=True)  # A continued run may have more epochs.
    _log_new_steps(run, sys.stdin, Path(arguments["dir"]) / f"{arguments['id']}.steps.json")
    run.finish()


def _log_new_steps(run: Any, lines: Iterable[str], offline_steps: Path) -> None:
    """W&B cannot take a step back, so one that is trained again is not sent again."""
    if run.offline:  # There is no server to ask how far the run got.
        last = json.loads(offline_steps.read_text()) if offline_steps.exists() else {}
    else:
        last = {split: run.summary.get(f"{split}/step", -1) for split in SPLITS}
    for split in SPLITS:
        run.define_metric(f"{split}/*", step_metric=f"{split}/step")
    for line in lines:
        if not line.endswith("\n"):  # The trainer was killed in the middle of it.
            break
        record = json.loads(line)
        split = record.pop("split")
        if record["step"] > last.get(split, -1):
            last[split] = record["step"]
            run.log({f"{split}/{key}": value for key, value in record.items()})
    if run.offline:
        draft = offline_steps.with_suffix(".tmp")
        draft.write_text(json.dumps(last))
        draft.replace(offline_steps)


if __name__ == "__main__":
    main()
