"""`ModelSource`: where a model's structure and weights come from, and how they are saved."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from flax import nnx

from jaxtrain.config.model import ModelConfig
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.hf.files import read_json
from jaxtrain.hf.tensors import Reader, Tensor, open_tensors
from jaxtrain.models.pure_model import Shapes
from jaxtrain.tasks.task import ModelTraits, Task

_PIECES, _PIECE_BYTES = 4, 4096


class ModelSource(ABC):
    task: type[Task]
    settings: ModelConfig
    """What `model/` records, to build the model again."""
    traits: ModelTraits
    revision: str | None = None
    """The hub commit that the weights come from."""
    dithers = False
    """Whether quantising to the nearest code would lose an earlier run's update."""
    fresh_weight: Callable[[str, tuple[int, ...], int], np.ndarray] | None = None
    """Makes a new weight on the host, from its path, shape and seed. Without it the module's own
    code does, which has to be compiled."""

    @abstractmethod
    def needs(self) -> ModelNeeds: ...

    @abstractmethod
    def build(self, encoder: Encoder, rngs: nnx.Rngs) -> nnx.Module: ...

    @abstractmethod
    def stored_weights(self, encoder: Encoder, shapes: Shapes) -> dict[str, Reader]:
        """A reader for each weight that does not start fresh."""

    @abstractmethod
    def save(self, folder: Path, weights: Mapping[str, Tensor], encoder: Encoder) -> None:
        """Writes the model. Stored weights that `weights` leaves out are unchanged."""

    @abstractmethod
    def base_identity(self) -> str | None:
        """Tells the starting weights from any others, wherever their files are."""

    @abstractmethod
    def base_sample(self) -> str | None:
        """The same by `sample_weights`."""

    @abstractmethod
    def keep_base(self, folder: Path) -> None:
        """Downloads a hub model. Copies other starting weights into `folder`, and uses the copy."""

    def unused_settings(self, encoder: Encoder) -> list[str]:
        """The keys that are set, and mean nothing for these inputs."""
        return []

    def end_ids(self) -> list[int]:
        """Tokens that end generation, besides those that the tokenizer knows of."""
        return []


def hash_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def sample_weights(files: Iterable[Path], config: Path | None = None) -> str:
    """A hash of a model's settings and of some pieces of every tensor, however they are sharded.

    Training changes a tensor throughout, so this tells models apart without reading gigabytes.
    """
    settings = read_json(config) if config else {}
    for key in ("_name_or_path", "transformers_version"):
        settings.pop(key, None)
    tensors = {}
    for path in files:
        names = open_tensors(path)  # It refuses a damaged file.
        with path.open("rb", buffering=0) as file:
            first = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(first - 8))
            for name in names:
                start, end = header[name]["data_offsets"]
                digest = hashlib.sha256(repr(header[name]["shape"]).encode())
                for place in range(start, end, max((end - start) // _PIECES, _PIECE_BYTES)):
                    file.seek(first + place)
                    digest.update(file.read(min(_PIECE_BYTES, end - place)))
                tensors[name] = digest.hexdigest()
    return hashlib.sha256(json.dumps([settings, tensors], sort_keys=True).encode()).hexdigest()
