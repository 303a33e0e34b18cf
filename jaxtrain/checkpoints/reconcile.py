"""Settles which of a run's copies a command goes on from, and makes the local folder that copy."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxtrain.checkpoints.contents import Contents, final_step
from jaxtrain.checkpoints.history import History
from jaxtrain.checkpoints.manifest import saved_steps
from jaxtrain.checkpoints.ownership import (
    RECORD,
    has_whole_record,
    read_json,
    read_run_id,
    sealed_files,
    set_aside,
)
from jaxtrain.checkpoints.receipts import Receipts, was_synced
from jaxtrain.checkpoints.recovery import Download, mend_from_checkpoint, mend_from_mirror
from jaxtrain.errors import JaxtrainError, UserError

logger = logging.getLogger(__name__)

Admit = Callable[[bytes, str], object]
"""Given the `run.json` of a mirror, and that mirror's name, refuses a run that is not this one."""


def reconcile(
    folder: Path,
    contents: Contents,
    key: str,
    receipts: Receipts,
    move_aside: Callable[[], Path],
    admit: Admit,
) -> None:
    remote, is_known, synced = contents.remote, has_whole_record(folder), was_synced(folder, key)
    if is_known:
        steps = saved_steps(folder / "checkpoints")
        here = History.of(read_json(folder / RECORD), read_json(folder / "summary.json"), steps)
        there = contents.history()
        conflict = _conflict(folder, contents, key, here.has_forked_from(there))
        has_gone_back = there.step < here.step and (synced or receipts.is_replaced(contents))
        if key == "output" and (conflict or has_gone_back):
            # The user knows only the folder on Drive, and has deleted it or put another there.
            aside, is_known = move_aside(), False
            logger.info("%s no longer holds the run staged here, now in %s.", remote, aside)
        elif conflict:
            raise conflict
    if not is_known and contents.belongs_to_another(set()):
        if record := contents.record():
            admit(record, f"{key}: {remote}")
        ours = {f"model/{name}": c for name, c in sealed_files(folder / "model").items()}
        if not ours.items() <= contents.index.files.items():  # Nothing says which run made it.
            set_aside(folder, "model")
    if Download(contents, folder).catch_up():
        mend_from_checkpoint(folder)
    if contents.index.run_id == read_run_id(folder) or not is_known:
        mend_from_mirror(folder, contents, synced)
    if is_known and contents.index.under("model"):  # Its last checkpoints may be damaged.
        length = read_json(folder / RECORD).get("total_steps", 0)
        if 0 < length < (ended := contents.final_step()):
            raise _setback(key, remote, ended, folder, length)


@contextmanager
def doing_without(folder: Path, remote: object, key: str) -> Iterator[None]:
    """If a mirror cannot be read, goes on from the local checkpoints."""
    try:
        yield
    except JaxtrainError:
        raise
    except Exception as error:  # Each fsspec package has errors of its own.
        if not saved_steps(folder / "checkpoints"):  # Starting afresh could repeat hours of work.
            raise JaxtrainError(
                f"{key}: cannot fetch from {remote}, which may hold this run: {error}"
            ) from error
        logger.warning("Cannot read %s (%s). Continuing from the local copy.", remote, error)


def _conflict(folder: Path, contents: Contents, key: str, has_forked: bool) -> UserError | None:
    """Why the local run cannot go on with this mirror, if it cannot."""
    remote = contents.remote
    if contents.belongs_to_another({read_run_id(folder)}):
        return UserError(
            f"{key}: {remote} holds a different run from {folder}. Name another mirror or another "
            "output, or use --restart to move both aside."
        )
    if has_forked and contents.index.run_id == read_run_id(folder):
        return UserError(
            f"{key}: {remote} and {folder} are copies of one run that have since trained "
            "differently. Name another mirror or another output, or move one of them away."
        )
    if saved := saved_steps(folder / "checkpoints"):
        here, there = max(saved), contents.step_without_checkpoints()
        return _setback(key, remote, there, folder, here) if here < there else None
    if not (folder / "model").is_dir():
        return None
    here = final_step(read_json(folder / "summary.json"))
    there = max((checkpoint.step for checkpoint in contents.checkpoints.values()), default=0)
    return _setback(key, folder, here, remote, there) if 0 < there < here else None


def _setback(key: str, ahead: object, later: int, behind: object, earlier: int) -> UserError:
    """One place has a later model but no checkpoint to say so, and the other would replace it."""
    return UserError(
        f"{key}: {ahead} has this run's model after {later} steps, without its checkpoint. "
        f"{behind} ends at step {earlier}, and would replace it. Name another mirror or another "
        "output, or delete the copy that you do not want."
    )
