"""Read-only access to a run folder."""

import json
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from jaxtrain.checkpoints.locate import locate_run
from jaxtrain.checkpoints.ownership import (
    RECORD,
    SAMPLES,
    changed_files,
    read_json,
    read_run_id,
    sealed_files,
)
from jaxtrain.errors import UserError
from jaxtrain.reporting.metrics_file import read_records
from jaxtrain.run_dir.formats import CARD, ModelCard, RunRecord, Sample

SUMMARY = "summary.json"


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.base = path / "model", path / "base"
        """`base` is the run's copy of starting weights that are not on the hub."""
        self.tensorboard = path / "tensorboard"

    @staticmethod
    def locate(location: str | os.PathLike[str]) -> "RunDir":
        """A run's folder or its mirror, which is fetched if need be."""
        return RunDir(locate_run(location))

    @property
    def id(self) -> str | None:
        return read_run_id(self.path)

    @property
    def has_record(self) -> bool:
        """False for a `model/` that was named in place of its run."""
        return (self.path / RECORD).is_file()

    def record(self) -> RunRecord:
        return RunRecord.read(self.path)

    def read_metrics(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl."""
        return read_records(self.path)

    def summary(self) -> dict[str, Any]:
        """Empty if none can be read: the checkpoints, not this, say where a run stands."""
        with suppress(OSError):
            return read_json(self.path / SUMMARY)
        return {}

    def samples(self) -> list[Sample]:
        """Empty if none can be read."""
        try:
            return list(map(Sample.model_validate, json.loads((self.path / SAMPLES).read_bytes())))
        except (OSError, ValueError, TypeError):
            return []

    @cached_property
    def lost_base(self) -> bool:
        """Whether the copy of the starting weights is damaged."""
        return bool(changed_files(self.base))

    def model_step(self, strictly: bool = True) -> int | None:
        """None unless `model/` can be read and, `strictly`, is just as it was written."""
        try:
            if strictly and changed_files(self.model):
                return None
            if not sealed_files(self.model) or not strictly:
                for path in self.model.glob("*.json"):
                    json.loads(path.read_bytes())
                for path in [*self.model.glob("*.safetensors")] or [self.model / "no weights"]:
                    safe_open(path, "numpy")
            return ModelCard.read(self.model).step
        except (OSError, ValueError, SafetensorError):
            return None

    def saved_model(self) -> Path:
        """The run's `model/`, or this folder if it is one."""
        for candidate in (self.model, self.path):
            if (candidate / CARD).is_file():
                return candidate
        if self.summary().get("status") == "failed":
            raise UserError(
                f"{self.path} has no model, as it failed. Its training command says why."
            )
        if self.has_record:
            raise UserError(
                f"{self.path} has no whole model. If it is training, open it again after its first "
                "save. Otherwise run its training command again."
            )
        raise UserError(f"{self.path} is not a run folder. Name the `output` of a run.")
