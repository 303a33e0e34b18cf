"""`model/`: the weights, the preprocessing, and a card that says how to build the model again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from jaxtrain.checkpoints.atomic import replacing_folder
from jaxtrain.config.model import ModelConfig
from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import Config, Precision, TaskName
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.errors import JaxtrainError
from jaxtrain.run.blueprint import Blueprint
from jaxtrain.run.versioned import FORMAT_VERSION, read_versioned

CARD = "jaxtrain.json"


class ModelCard(BaseModel):
    """It names no data file, because a model is often shared without its run."""

    format_version: int = FORMAT_VERSION
    step: int
    task: TaskName
    seed: int
    precision: Precision
    model: ModelConfig
    data: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "ModelCard":
        return read_versioned(folder / CARD, cls)

    def config(self) -> Config:
        """Enough of a config to encode, batch and score data."""
        data = self.data | {"train": "(not recorded)"}
        fields = {"task": self.task, "seed": self.seed, "model": self.model, "data": data}
        return Config.model_validate(fields | {"output": "."})


def write_model(
    folder: Path,
    config: Config,
    blueprint: Blueprint,
    encoder: Encoder,
    weights: Mapping[str, np.ndarray],
    step: int,
    precision: Precision,
) -> None:
    data = config.data.model_dump(include={*ReadOptions.model_fields, "mask_probability"})
    card = ModelCard(
        step=step,
        task=config.task,
        seed=config.seed,
        precision=precision,
        model=blueprint.settings,
        data=data,
    )
    try:
        with replacing_folder(folder) as unfinished:
            blueprint.save(unfinished, weights, encoder)
            encoder.save(unfinished)
            (unfinished / CARD).write_text(card.model_dump_json(indent=2), encoding="utf-8")
    except OSError as error:
        raise JaxtrainError(
            f"Could not write {folder}: {error.strerror or error}. The checkpoints are untouched. "
            "Free some room, then run the same command."
        ) from error
