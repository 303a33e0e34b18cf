"""Reads the JSON files whose layout is part of the run folder's format."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from jaxtrain.checkpoints.manifest import FORMAT_VERSION
from jaxtrain.errors import UserError

__all__ = ["FORMAT_VERSION", "read_versioned"]

Model = TypeVar("Model", bound=BaseModel)


def read_versioned(path: Path, kind: type[Model]) -> Model:
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) <= FORMAT_VERSION:
            return kind.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged. Put back a good copy of it.") from error
    raise UserError(
        f"{path} has format version {version}, and this jaxtrain reads up to {FORMAT_VERSION}. "
        "Upgrade jaxtrain."
    )
