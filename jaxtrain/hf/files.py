"""A model's files: in a folder, or at one commit of the hub and fetched when they are needed."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtrain.errors import JaxtrainError, UserError, listing

logger = logging.getLogger(__name__)

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
IMAGE_PROCESSOR = "preprocessor_config.json"
NORMALIZER = "normalizer.json"
ADAPTER_CONFIG = "adapter_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
MULTIMODAL_PROCESSOR = [IMAGE_PROCESSOR, "processor_config.json", "chat_template.json"]

_TOKENIZER_EXTRAS = [
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE,
    NORMALIZER,
]
VOCABULARIES = [
    TOKENIZER,
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
]

BOT, TITLE = "SFconvertbot", "Adding `safetensors` variant of this model"
_SAFE = {WEIGHTS, WEIGHT_INDEX, "adapter_model.safetensors"}
_PICKLED = {"pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"}


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}. Copy or download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} should hold a JSON object. Copy or download it again.")
    return content


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class ModelFiles:
    name: str
    """The hub name, or the absolute path of a folder."""
    folder: Path
    commit: str | None
    """None for a folder."""

    @classmethod
    def locate(cls, name: str | Path, revision: str | None) -> "ModelFiles":
        folder = Path(name).expanduser()
        if folder.is_dir():
            if not any((folder / each).is_file() for each in (CONFIG, ADAPTER_CONFIG)):
                inside = listing([str(path) for path in _models_below(folder)])
                raise UserError(
                    f"model.pretrained: {folder} has no {CONFIG}. Use save_pretrained's folder."
                    + (f" Inside it there is {inside}." if inside else "")
                )
            return cls(str(folder.resolve()), folder.resolve(), None)
        if folder.exists() or isinstance(name, Path) or name.startswith(("/", ".", "~")):
            raise UserError(f"model.pretrained: {name} is not a folder. Give a folder or hub name.")

        from huggingface_hub import errors, hf_hub_download

        with _explained(name, revision):
            try:
                config = Path(hf_hub_download(name, CONFIG, revision=revision))
            except errors.EntryNotFoundError:
                config = Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision))
            if commit := _converted_commit(name, config.parent):
                config = Path(hf_hub_download(name, config.name, revision=commit))
        return cls(name, config.parent, config.parent.name)

    @property
    def is_adapter(self) -> bool:
        """Some adapters come with a copy of their base's config.json."""
        if not self.fetch([ADAPTER_CONFIG]):
            return False
        if self.fetch([WEIGHTS, WEIGHT_INDEX], progress=True):
            logger.warning("%s holds a whole model, so its adapter is not applied.", self.name)
            return False
        return True

    def fetch(self, names: Sequence[str], progress: bool = False) -> list[Path]:
        """Those of these files that the model has."""
        files = [self.folder / name for name in names]
        if self.commit and not all(file.is_file() for file in files):
            from huggingface_hub import snapshot_download

            with _explained(self.name, self.commit):
                snapshot_download(
                    self.name,
                    revision=self.commit,
                    allow_patterns=[CONFIG, *names],  # It warns if nothing matches.
                    tqdm_class=None if progress else _silent_bar(),
                )
        return [file for file in files if file.is_file()]

    def confirm_absent(self, *names: str) -> None:
        """For a file that must be there. Older clients fail silently if the hub is unreachable."""
        if self.commit:
            from huggingface_hub import HfApi

            with _explained(self.name, self.commit):
                listed = set(names) & set(HfApi().list_repo_files(self.name, revision=self.commit))
                if listed or _converted_commit(self.name, self.folder):
                    raise ConnectionError("the hub did not answer at first")

    def optional_json(self, name: str) -> dict[str, Any]:
        return next(map(read_json, self.fetch([name])), {})

    def tokenizer_files(self) -> list[Path]:
        files = self.fetch([TOKENIZER, *_TOKENIZER_EXTRAS])
        # A tokenizer.json holds the whole vocabulary, so the older files would only take room.
        return files if self.folder / TOKENIZER in files else files + self.fetch(VOCABULARIES)

    def weight_files(self) -> list[Path]:
        if whole := self.fetch([WEIGHTS], progress=not (self.folder / WEIGHT_INDEX).is_file()):
            return whole
        shards = sorted(set(self.optional_json(WEIGHT_INDEX).get("weight_map", {}).values()))
        if not shards:
            self.confirm_absent(WEIGHTS, WEIGHT_INDEX)
            nor = ", nor a copy of it by the hub's conversion bot" if self.commit else ""
            raise UserError(
                f"model.pretrained: {self.name} has no {WEIGHTS}{nor}. Pickled weights, such as "
                "pytorch_model.bin, can run code, so jaxtrain never loads them. If you trust "
                "them, convert them: load the model with transformers, call "
                "save_pretrained('converted'), and set model.pretrained to that folder."
            )
        files = self.fetch([name for name in shards if Path(name).name == name], progress=True)
        if missing := sorted(set(shards) - {file.name for file in files}):
            self.confirm_absent(missing[0])
            raise UserError(
                f"{WEIGHT_INDEX} lists {missing[0]}, which is not among the files of {self.name}. "
                "Copy or download the model again."
            )
        return files


def _converted_commit(name: str, snapshot: Path) -> str | None:
    """For a cached `snapshot` with only pickled weights: the bot's pull request of safetensors.

    That commit holds the model's other files too. So it takes the place of its parent, and whatever
    records a revision, such as a run or an adapter, pins the converted weights.
    """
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
    if converted := _bots_commit(name, commit, bool(about.private)):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(converted)
    return converted


def _bots_commit(name: str, commit: str, is_private: bool) -> str | None:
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


def _silent_bar() -> Any:
    from tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    return Silent


def _models_below(folder: Path) -> list[Path]:
    """The nearest ones. Kaggle mounts a model as NAME/FRAMEWORK/VARIATION/VERSION."""
    for depth in range(1, 5):
        if found := sorted(folder.glob("*/" * depth + CONFIG)):
            return [config.parent for config in found]
    return []


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """Turns the hub's errors into advice."""
    from huggingface_hub import errors

    token = (
        "create a token at https://huggingface.co/settings/tokens and set the environment variable "
        "HF_TOKEN to it. On Colab or Kaggle, add it as a secret of that name, let the notebook "
        "read it, and run the set-up cell again."
    )
    connection = "the connection (on Kaggle, turn on Internet in the notebook's settings)"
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
            f"model.pretrained: {name} has no {CONFIG} on the hub. Choose a transformers model."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise UserError(
            f"model.pretrained: {name} is not a folder, is not wholly in the Hugging Face cache, "
            f"and could not be fetched. Check the name, HF_HUB_OFFLINE and {connection}."
        ) from error
    except (OSError, errors.HTTPError) as error:
        raise JaxtrainError(
            f"Downloading {name} failed: {error}. Check {connection}, and run it again."
        ) from error
