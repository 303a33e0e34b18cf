"""Tells a pretrained model from a run, where a command takes either."""

import os
import re
from pathlib import Path

from jaxtrain.checkpoints.ownership import BOOKKEEPING, RECORD
from jaxtrain.errors import JaxtrainError, UserError, did_you_mean
from jaxtrain.hf.files import ADAPTER_CONFIG, CONFIG, ModelFiles
from jaxtrain.run_dir.formats import CARD

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate_pretrained(location: str | os.PathLike[str], revision: str | None) -> ModelFiles | None:
    """None for a run, and for a name that can only have been meant as one."""
    name = os.fspath(location)
    path = Path(name).expanduser()
    if path.exists():
        is_model = _holds(path, CONFIG, ADAPTER_CONFIG) and not _is_run(path)
        if is_model and revision:
            raise UserError(f"model.revision is for the hub, and {name} is a folder. Remove it.")
        return ModelFiles.locate(path, None) if is_model else None
    if not (isinstance(location, str) and _HUB_NAME.fullmatch(name)):
        return None
    runs = sorted(str(each) for each in path.parent.glob("*") if _is_run(each))
    lack = f"There is no run folder at {name}"
    if runs and "/" in name:  # A typo in `runs/first` must not fetch someone else's model.
        raise UserError(f"{lack}. {did_you_mean(name, runs)}")

    from huggingface_hub import errors

    try:
        return ModelFiles.locate(name, revision and str(revision))
    except JaxtrainError as error:
        cause, hint = error.__cause__, f" {did_you_mean(name, runs)}" if runs else ""
        exists = (
            errors.GatedRepoError,
            errors.RevisionNotFoundError,
            errors.RemoteEntryNotFoundError,
        )
        if isinstance(cause, exists):
            raise UserError(str(error).removeprefix("model.pretrained: ")) from error
        if not isinstance(error, UserError):
            raise JaxtrainError(
                f"{lack}, so it is taken for a model on the hub. {error}"
            ) from error
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            hub = "the hub has no such model", "a private model needs HF_TOKEN"
        else:
            hub = "the hub gave no such model", "a hub model needs HF_HUB_OFFLINE unset"
        raise UserError(f"{lack}, and {hub[0]}. Check the name; {hub[1]}.{hint}") from error


def _is_run(folder: Path) -> bool:
    return _holds(folder, CARD, RECORD, BOOKKEEPING)


def _holds(folder: Path, *names: str) -> bool:
    return any(os.path.exists(folder / name) for name in names)  # noqa: PTH110 (it never raises)
