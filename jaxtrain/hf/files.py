"""A model's files: in a folder, or at one commit of the hub and fetched when they are needed."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtrain.errors import UserError, listing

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

        from jaxtrain.hf import hub

        folder = hub.snapshot(name, revision, CONFIG, ADAPTER_CONFIG)
        return cls(name, folder, folder.name)

    @property
    def is_adapter(self) -> bool:
        """Some adapters come with a copy of their base's config.json."""
        if not self.fetch([ADAPTER_CONFIG]):
            return False
        if self.fetch([WEIGHTS, WEIGHT_INDEX]):
            logger.warning("%s holds a whole model, so its adapter is not applied.", self.name)
            return False
        return True

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """Those of these files that the model has."""
        missing = [name for name in names if not (self.folder / name).is_file()]
        if self.commit and missing:
            from jaxtrain.hf import hub

            hub.download(self.name, self.commit, missing)
        return [self.folder / name for name in names if (self.folder / name).is_file()]

    def confirm_absent(self) -> None:
        """Before the model is blamed for lacking a file that it must have."""
        if self.commit:
            from jaxtrain.hf import hub

            hub.list_files(self.name, self.commit)

    def optional_json(self, name: str) -> dict[str, Any]:
        return next(map(read_json, self.fetch([name])), {})

    def tokenizer_files(self) -> list[Path]:
        files = self.fetch([TOKENIZER, *_TOKENIZER_EXTRAS])
        # A tokenizer.json holds the whole vocabulary, so the older files would only take room.
        return files if self.folder / TOKENIZER in files else files + self.fetch(VOCABULARIES)

    def weight_files(self) -> list[Path]:
        if whole := self.fetch([WEIGHTS]):
            return whole
        shards = sorted(set(self.optional_json(WEIGHT_INDEX).get("weight_map", {}).values()))
        if not shards:
            self.confirm_absent()
            nor = ", nor a copy of it by the hub's conversion bot" if self.commit else ""
            raise UserError(
                f"model.pretrained: {self.name} has no {WEIGHTS}{nor}. Pickled weights, such as "
                "pytorch_model.bin, can run code, so jaxtrain never loads them. If you trust "
                "them, convert them: load the model with transformers, call "
                "save_pretrained('converted'), and set model.pretrained to that folder."
            )
        files = self.fetch([name for name in shards if Path(name).name == name])
        if missing := sorted(set(shards) - {file.name for file in files}):
            self.confirm_absent()
            raise UserError(
                f"{WEIGHT_INDEX} lists {missing[0]}, which is not among the files of {self.name}. "
                "Copy or download the model again."
            )
        return files


def _models_below(folder: Path) -> list[Path]:
    """The nearest ones. Kaggle mounts a model as NAME/FRAMEWORK/VARIATION/VERSION."""
    for depth in range(1, 5):
        if found := sorted(folder.glob("*/" * depth + CONFIG)):
            return [config.parent for config in found]
    return []
