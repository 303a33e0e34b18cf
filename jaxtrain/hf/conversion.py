"""The safetensors that the hub's bot keeps, in a pull request, for a model with pickled weights.

That request's commit holds the model's other files too. So it takes the place of its parent, and
whatever records a revision, such as a run or an adapter, pins the converted weights.
"""

import logging
from pathlib import Path

logger = logging.getLogger(__name__)

BOT, TITLE = "SFconvertbot", "Adding `safetensors` variant of this model"
_SAFE = {"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"}
_PICKLED = {"pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"}


def converted_commit(name: str, snapshot: Path) -> str | None:
    """For a cached `snapshot` whose commit has only pickled weights, if the hub has a copy."""
    from huggingface_hub import HfApi, constants, errors

    if any((snapshot / file).is_file() for file in _SAFE):
        return None
    commit = snapshot.name
    note = Path(constants.HF_ASSETS_CACHE, "jaxtrain", "conversions", commit)
    try:
        about = HfApi().model_info(name, revision=commit)
    except (OSError, errors.HTTPError):  # Offline. Whatever needs the weights will say so.
        return note.read_text() or None if note.is_file() else None
    files = {sibling.rfilename for sibling in about.siblings or ()}
    if files & _SAFE or not files & _PICKLED:
        return None
    if converted := _on_the_hub(name, commit, bool(about.private)):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(converted)
    return converted


def _on_the_hub(name: str, commit: str, is_private: bool) -> str | None:
    """Anyone can open a request on a public model. On a private one, only its members can."""
    from huggingface_hub import HfApi, errors

    api = HfApi()
    try:
        requests = list(
            api.get_repo_discussions(name, discussion_type="pull_request", discussion_status="open")
        )
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in (403, 404):
            raise
        return None  # Its owner has turned discussions off, or this is a mirror that has none.
    for request in requests:
        if request.title == TITLE and (is_private or request.author == BOT):
            history = api.list_repo_commits(name, revision=request.git_reference)
            if [each.commit_id for each in history[1:2]] == [commit]:
                message = "%s has pickled weights, so this reads their safetensors from %s."
                logger.info(message, name, request.git_reference)
                return history[0].commit_id
    return None
