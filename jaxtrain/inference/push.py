"""Uploads a run's model to the Hugging Face Hub, in one commit."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.inference.publishing import (
    COMMENT,
    MODEL_FILES,
    README,
    check_for_secrets,
    public_files,
)
from jaxtrain.inference.signed import is_unedited
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.formats import CARD, ModelCard

logger = logging.getLogger(__name__)

_GET_A_TOKEN = (
    "Create a token with write access at https://huggingface.co/settings/tokens, and set the "
    "environment variable HF_TOKEN to it. On Colab or Kaggle, add it under Secrets and run the "
    "notebook's set-up cell again."
)


def push(run: RunDir, folder: Path, repository: str, public: bool) -> str:
    """Returns the model's address."""
    _check_name(repository)
    if not (token := get_token()):
        raise UserError(f"push needs a Hugging Face token, and none is set. {_GET_A_TOKEN}")
    step = ModelCard.read(folder).step
    found = public_files(run, folder, repository)
    check_for_secrets(found, [token, str(folder.resolve()), str(run.base.resolve())])

    hub = HfApi(token=token)
    with _explained(repository):
        commit, held = _open(hub, repository, public)
        if README in held and _has_edited_card(hub, repository, commit):
            logger.warning("Its %s was not written by push, or was edited, so it is kept.", README)
            del found[README]
        # An adapter's files beside a whole model's would be loaded in its place.
        stale = sorted((held & MODEL_FILES) - found.keys())
        hub.create_commit(
            repository,
            [
                *(CommitOperationAdd(name, file) for name, file in found.items()),
                *(CommitOperationDelete(name) for name in stale),
            ],
            commit_message=f"Upload the model of step {step} with jaxtrain",
            parent_commit=commit,
        )
    logger.info("Pushed to %s, which is %s.", repository, "public" if public else "private")
    return f"{hub.endpoint}/{repository}"


def _check_name(repository: str) -> None:
    try:
        validate_repo_id(repository)
        is_valid = "/" in repository
    except errors.HFValidationError:
        is_valid = False
    if not is_valid:
        raise UserError(
            "Name the repository as OWNER/NAME, such as ada/my-model: your user or organisation, "
            "then letters, digits, '-', '_' and '.'."
        )


def _open(hub: HfApi, repository: str, public: bool) -> tuple[str | None, set[str]]:
    """Creates the repository, or checks that it may be written. Gives its commit and files."""
    try:
        hub.create_repo(repository, private=not public)
        return None, set()
    except errors.HfHubHTTPError as error:
        # A token may be allowed to write a repository, and not to create one.
        if error.response.status_code not in (403, 409) or not hub.repo_exists(repository):
            raise
    about = hub.model_info(repository)
    held = {file.rfilename for file in about.siblings or ()}
    if not about.private and not public:
        raise UserError(
            f"{repository} exists and is public, so nothing was uploaded. Add --public to let "
            "anyone see this model, or choose another name."
        )
    if about.private and public:  # That would publish its history too.
        raise UserError(
            f"{repository} exists and is private, and push does not change that. Leave out "
            "--public, or make it public in its settings first."
        )
    if CARD not in held and (others := sorted(held - {".gitattributes", README})):
        raise UserError(
            f"{repository} holds files that push did not write, such as {others[0]}, so nothing "
            "was uploaded. Choose another name."
        )
    return about.sha, held


def _has_edited_card(hub: HfApi, repository: str, commit: str | None) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = hub.hf_hub_download(repository, README, revision=commit, cache_dir=folder)
        return not is_unedited(Path(path).read_bytes(), COMMENT)


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    """Turns the hub's errors into advice."""
    try:
        yield
    except JaxtrainError:
        raise
    except errors.OfflineModeIsEnabled as error:
        raise UserError("push needs the network, and HF_HUB_OFFLINE is set. Unset it.") from error
    except Exception as error:  # The client, its HTTP library and its uploader each have their own.
        status = getattr(getattr(error, "response", None), "status_code", None)
        said = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
        if status == 401:
            raise UserError(f"The hub does not accept your token. {_GET_A_TOKEN}") from error
        if status == 403:
            raise UserError(
                f"Your token may not write to {repository} ({said}). Check that the owner is you "
                f"or your organisation, and that the token is not read-only. {_GET_A_TOKEN}"
            ) from error
        raise JaxtrainError(
            f"Pushing to {repository} failed: {said.rstrip('.')}. Check the connection (on Kaggle, "
            "turn on Internet in the notebook's settings), and run it again."
        ) from error
