"""What a run needs to know about its model, wherever the model comes from."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import numpy as np
from flax import nnx

from jaxtrain.config.model import ModelConfig
from jaxtrain.data.encoders.base import ModelNeeds
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.hf.tensors import Reader
from jaxtrain.training.pure_model import Shapes


class Blueprint(ABC):
    task: str
    settings: ModelConfig
    """What `model/` records, to build the model again."""
    reads_at: Literal["first", "last"] | None
    """The token at which a classifier reads a text. None if the model takes no packed rows."""
    is_transformer: bool
    centres_targets = True
    """False if the head has no bias into which a regression's mean could be folded."""
    revision: str | None = None
    """The hub commit that the weights come from."""

    @abstractmethod
    def needs(self) -> ModelNeeds: ...

    @abstractmethod
    def build(self, encoder: Encoder, rngs: nnx.Rngs) -> nnx.Module: ...

    @abstractmethod
    def stored_weights(self, encoder: Encoder, shapes: Shapes) -> dict[str, Reader]:
        """A reader for each weight that does not start fresh."""

    @abstractmethod
    def save(self, folder: Path, weights: Mapping[str, np.ndarray], encoder: Encoder) -> None:
        """Writes the model. Stored weights that `weights` leaves out are unchanged."""

    @abstractmethod
    def base_identity(self) -> str | None:
        """Tells the starting weights from any others, wherever their files are."""

    @abstractmethod
    def keep_base(self, folder: Path) -> None:
        """Downloads a hub model. Copies other starting weights into `folder`, and uses the copy."""

    def end_ids(self) -> list[int]:
        """Tokens that end generation, besides those that the tokenizer knows of."""
        return []


def hash_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
