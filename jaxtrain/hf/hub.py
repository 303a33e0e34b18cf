"""Downloads from the hub. A file is absent only if its commit's list of files lacks it."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import responses
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.hf_api import RepoFile
from tqdm import tqdm

from jaxtrain.atomic import write_text
from jaxtrain.errors import JaxtrainError, UserError, first_line

logger = logging.getLogger(__name__)

BOT, TITLE = "SFconvertbot", "Adding `safetensors` variant of this model"
_SAFE = {"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"}
_PICKLED = {"pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"}
_WORTH_A_BAR = 10e6


class Listed(NamedTuple):
    size: int
    sha256: str | None
    """The hub gives it for weights, and other large files."""


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


def snapshot(name: str, revision: str | None, config: str, other_config: str) -> Path:
    """The cache's folder for the commit that `revision` is now. It holds one of the two files."""
    with _explained(name, revision):
        try:
            found = Path(hf_hub_download(name, config, revision=revision))
        except errors.RemoteEntryNotFoundError:
            found = Path(hf_hub_download(name, other_config, revision=revision))
        except errors.LocalEntryNotFoundError:
            cached = try_to_load_from_cache(name, other_config, revision=revision)
            if not isinstance(cached, str):
                raise
            found = Path(cached)
        _check(name, found, None)
        if commit := _converted_commit(name, found.parent):
            found = Path(hf_hub_download(name, found.name, revision=commit))
    return found.parent


def list_files(name: str, commit: str) -> dict[str, Listed]:
    """A commit never changes, so its list is kept."""
    kept = _note("files", commit)
    with suppress(OSError, ValueError):
        return {path: Listed(*entry) for path, entry in json.loads(kept.read_bytes()).items()}
    with _explained(name, commit):
        tree = HfApi().list_repo_tree(name, revision=commit, recursive=True)
        files = {
            each.path: Listed(each.size, each.lfs.sha256 if each.lfs else None)
            for each in tree
            if isinstance(each, RepoFile)
        }
    _keep(kept, json.dumps(files))
    return files


def download(name: str, commit: str, paths: Sequence[str]) -> None:
    """Those that the commit has, into its snapshot."""
    files = _to_be_had(name, commit)

    def download_one(path: str) -> None:
        bar = None if files[path].size > _WORTH_A_BAR else _NoBar
        file = hf_hub_download(name, path, revision=commit, tqdm_class=bar)
        _check(name, Path(file), files[path])

    with _explained(name, commit), ThreadPoolExecutor(8) as threads:
        list(threads.map(download_one, files.keys() & paths))


def _to_be_had(name: str, commit: str) -> dict[str, Listed]:
    """With HF_HUB_OFFLINE, the user vouches for a cache that another program has filled."""
    is_vouched_for = constants.HF_HUB_OFFLINE and not _note("files", commit).is_file()
    return {} if is_vouched_for else list_files(name, commit)


def _check(name: str, file: Path, listed: Listed | None) -> None:
    """The client keeps whatever arrives at the size that its headers gave."""
    is_whole = listed is None or listed.size == file.stat().st_size
    if listed and listed.sha256:
        with file.open("rb") as opened:
            is_whole = hashlib.file_digest(opened, "sha256").hexdigest() == listed.sha256
    elif file.suffix == ".json":
        try:
            json.loads(file.read_bytes())
        except ValueError:
            is_whole = False
    if not is_whole:
        file.resolve().unlink()
        file.unlink(missing_ok=True)
        raise JaxtrainError(
            f"{file.name} of {name} arrived damaged, and has been deleted. Run the command again; "
            "if it recurs, check any proxy or HF_ENDPOINT."
        )


def _note(kind: str, commit: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "jaxtrain", kind, commit)


def _keep(note: Path, text: str) -> None:
    with suppress(OSError):  # The cache may be read-only.
        note.parent.mkdir(parents=True, exist_ok=True)
        write_text(note, text)


def _converted_commit(name: str, folder: Path) -> str | None:
    """For a snapshot with only pickled weights: the bot's pull request of safetensors.

    That commit holds the model's other files too. So it takes the place of its parent, and whatever
    records a revision, such as a run or an adapter, pins the converted weights.
    """
    if any((folder / file).is_file() for file in _SAFE):
        return None
    commit = folder.name
    if (note := _note("conversions", commit)).is_file():
        return note.read_text()
    files = _to_be_had(name, commit)
    if files.keys() & _SAFE or not files.keys() & _PICKLED:
        return None
    if converted := _bots_commit(name, commit):
        _keep(note, converted)
    return converted


def _bots_commit(name: str, commit: str) -> str | None:
    """Anyone can open a request on a public model. On a private one, only its members can."""
    api = HfApi()
    try:
        requests = list(
            api.get_repo_discussions(name, discussion_type="pull_request", discussion_status="open")
        )
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in (403, 404):
            raise
        return None  # Its owner has turned discussions off, or this is a mirror that has none.
    for request in (each for each in requests if each.title == TITLE):
        if request.author == BOT or api.model_info(name, revision=commit).private:
            history = api.list_repo_commits(name, revision=request.git_reference)
            if [each.commit_id for each in history[1:2]] == [commit]:
                message = "%s has pickled weights, so this reads their safetensors from %s."
                logger.info(message, name, request.git_reference)
                return history[0].commit_id
    return None


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """Turns the hub's errors into advice."""
    token = (
        "create a token at https://huggingface.co/settings/tokens and set the environment variable "
        "HF_TOKEN to it. On Colab or Kaggle, add it as a secret of that name, let the notebook "
        "read it, and run the set-up cell again."
    )
    try:
        yield
    except errors.GatedRepoError as error:
        raise UserError(
            f"model.pretrained: {name} is gated. Accept its terms at "
            f"https://huggingface.co/{name}, then {token}"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError(
            f"model.revision: {name} has no branch, tag or commit {revision!r}. Correct it."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"model.pretrained: {name} is neither a folder nor a model on the hub. "
            f"Check the spelling. If the model is private, {token}"
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise UserError(
            f"model.pretrained: {name} has no config.json on the hub. Choose a transformers model."
        ) from error
    except (OSError, errors.HTTPError, json.JSONDecodeError) as error:
        if constants.HF_HUB_OFFLINE:
            raise UserError(
                f"model.pretrained: {name} is not a folder, is not wholly in the Hugging Face "
                "cache, and could not be fetched. Check the name, or unset HF_HUB_OFFLINE."
            ) from error
        raise JaxtrainError(f"Downloading {name} failed: {_why(error)}") from error


def _why(error: Exception) -> str:
    """The client reports most failures as a file that its cache lacks, with the cause behind."""
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    cached = "If the model is in the Hugging Face cache already, set HF_HUB_OFFLINE=1."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        fix = "Check the name, the connection and HF_TOKEN, and run it again."
        if status == 429 or status >= 500:
            fix = "Wait a few minutes, and run it again."
        return f"the hub answered {status} ({responses.get(status, 'an error')}). {fix} {cached}"
    cause = first_line(error).rstrip(".")
    if isinstance(error, errors.FileMetadataError | json.JSONDecodeError):
        cause = "something other than the hub answered, such as a proxy or a sign-in page"
    return (
        f"{cause}. Check the connection (on Kaggle, turn on Internet in the notebook's settings), "
        f"and run it again. {cached}"
    )
