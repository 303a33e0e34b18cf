"""A model's files: in a folder, or at one commit of the hub and fetched when they are needed."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtrain.errors import JaxtrainError, UserError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
IMAGE_PROCESSOR = "preprocessor_config.json"
ADAPTER_CONFIG = "adapter_config.json"

_TOKENIZER_EXTRAS = [
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
VOCABULARIES = [
    TOKENIZER,
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "sentencepiece.bpe.model",
]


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
            if not (folder / CONFIG).is_file():
                adapter = (folder / ADAPTER_CONFIG).is_file()
                fix = (
                    "Merge the adapter into its base" if adapter else "Use save_pretrained's folder"
                )
                raise UserError(f"model.pretrained: {folder} has no {CONFIG}. {fix}.")
            return cls(str(folder.resolve()), folder.resolve(), None)
        if folder.exists() or isinstance(name, Path) or name.startswith(("/", ".", "~")):
            raise UserError(f"model.pretrained: {name} is not a folder. Give a folder or hub name.")

        from huggingface_hub import hf_hub_download

        with _explained(name, revision):
            snapshot = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
        return cls(name, snapshot, snapshot.name)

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
            raise UserError(
                f"model.pretrained: {self.name} has no {WEIGHTS}. Pickled weights, such as "
                "pytorch_model.bin, can run code, so jaxtrain never loads them. If you trust "
                "them, convert them: load the model with transformers, call "
                "save_pretrained('converted'), and set model.pretrained to that folder."
            )
        files = self.fetch([name for name in shards if Path(name).name == name], progress=True)
        if missing := sorted(set(shards) - {file.name for file in files}):
            raise UserError(
                f"{WEIGHT_INDEX} lists {missing[0]}, which is not among the files of {self.name}. "
                "Copy or download the model again."
            )
        return files


def _silent_bar() -> Any:
    from tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    return Silent


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """Turns the hub's errors into advice."""
    from huggingface_hub import errors

    token = (
        "create a token at https://huggingface.co/settings/tokens and set the environment variable "
        "HF_TOKEN to it. On Colab, add it under Secrets and run "
        "os.environ['HF_TOKEN'] = google.colab.userdata.get('HF_TOKEN') in a cell first."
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
            f"model.pretrained: {name} has no {CONFIG} on the hub. Choose a transformers model."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise UserError(
            f"model.pretrained: {name} is not a folder, is not wholly in the Hugging Face cache, "
            "and could not be fetched. Check the name, HF_HUB_OFFLINE and the connection "
            "(on Kaggle, turn on Internet in the notebook's settings)."
        ) from error
    except (OSError, errors.HTTPError) as error:
        raise JaxtrainError(f"Downloading {name} failed: {error}. Run it again.") from error
