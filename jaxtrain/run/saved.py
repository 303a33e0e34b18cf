"""`Run`: what `jaxtrain.train` and `jaxtrain.load` return."""

from __future__ import annotations

import dataclasses
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxtrain.checkpoints.folder import read_run_id
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.prepare import prepare
from jaxtrain.data.sources import open_source
from jaxtrain.data.sources.tfds import runs_code
from jaxtrain.errors import UserError
from jaxtrain.reporting import report
from jaxtrain.reporting.metrics_file import history, read_records
from jaxtrain.run.api import FROM_PYTHON
from jaxtrain.run.export import export_folder, export_stablehlo
from jaxtrain.run.model_folder import CARD
from jaxtrain.run.record import RECORD, RunRecord
from jaxtrain.run.saved_model import SavedModel
from jaxtrain.run.summary import read_summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def model_folder(folder: Path) -> Path:
    """A run's `model/`. It may also be named directly."""
    for candidate in (folder / "model", folder):
        if (candidate / CARD).is_file():
            return candidate
    if (folder / RECORD).is_file():
        raise UserError(f"{folder} has saved no model yet. Run its training command again.")
    raise UserError(f"{folder} is not a run folder. Name the `output` of a run.")


class Run:
    """A saved run. Its weights go to the devices when they are first used."""

    def __init__(self, folder: Path, factory: Any = None, loss: Any = None) -> None:
        if not (folder / RECORD).is_file():
            model_folder(folder)
        self.folder = folder
        self.summary: dict[str, Any] = read_summary(folder)
        """`summary.json`."""
        self._factory, self._loss = factory, loss
        self._id, self._records = read_run_id(folder), read_records(folder)

    @property
    def history(self) -> dict[str, list[Any]]:
        """`loss`, `val_loss` and the rest, with an entry per evaluation, or else per epoch."""
        return history(self._records)

    @cached_property
    def model(self) -> Any:
        """The NNX module, in inference mode. Its inputs must be encoded and scaled already."""
        return self._saved.module()

    def plot(self) -> Figure:
        """The train and validation curves."""
        return report.plot(self._records)

    def evaluate(self, data: Any = None, targets: Any = None) -> dict[str, Any]:
        """The metrics on `data`; by default on the test split, else validation, else train."""
        if targets is not None:  # As Keras takes them: evaluate(x, y).
            data = data, targets
        dataset = self._own_split() if data is None else self._encode(data)
        return self._saved.evaluate(dataset)

    def predict(self, data: Any, *, probabilities: bool = False, features: bool = False) -> Any:
        """One prediction for each row, in the labels or the units that the run was trained on.

        `probabilities` gives a column for each of `summary["labels"]` instead, and `features` the
        vectors before the head.
        """
        source = open_source(data, self._saved.config.data, key="data")
        predictions = self._saved.predict(source, features=features)
        if features:
            return predictions.features
        if probabilities:
            if predictions.probabilities is None:
                raise UserError(
                    f"Only classification has probabilities, not {self._saved.config.task}."
                )
            return predictions.probabilities
        values = predictions.values
        is_one_label_each = isinstance(values, list) and not isinstance(values[0], list)
        return np.asarray(values) if is_one_label_each else values

    def generate(
        self,
        prompt: str,
        *,
        max_new_tokens: int = 100,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> str:
        """The text that follows `prompt`, or that answers it. A `temperature` of 0 is greedy."""
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        return self._saved.generate(prompt, max_new_tokens=max_new_tokens, **sampling)

    def export(
        self, out: str | os.PathLike[str], format: Literal["hf", "peft", "stablehlo"]
    ) -> None:
        """Writes the model for use elsewhere."""
        if format == "stablehlo":
            export_stablehlo(self._saved, Path(out))
        elif format in ("hf", "peft"):
            export_folder(self._model_folder(), format, Path(out))
        else:
            raise UserError(f"There is no format {format!r}. Choose hf, peft or stablehlo.")

    def __repr__(self) -> str:
        return (
            f"<Run {self.folder}: {self.summary.get('status')}, {self.summary.get('steps')} steps>"
        )

    def _repr_html_(self) -> str | None:
        is_there = self.summary and read_run_id(self.folder) == self._id
        return report.run_html(self.folder) if is_there else None

    @cached_property
    def _saved(self) -> SavedModel:
        return SavedModel(self._model_folder(), self._factory, self._loss)

    def _model_folder(self) -> Path:
        if read_run_id(self.folder) != self._id:
            raise UserError(
                f"{self.folder} now holds another run. A restart moves the old one to a folder "
                "beside it: open that with jaxtrain.load."
            )
        return model_folder(self.folder)

    def _encode(self, data: Any) -> Dataset:
        source = open_source(data, self._saved.config.data, key="--data")
        return self._saved.encoder.encode(source, targets=True)

    def _own_split(self) -> Dataset:
        give = "Name the data to score: --data SOURCE, or run.evaluate(data)."
        if not (self.folder / RECORD).is_file():
            raise UserError(f"{self.folder} is a model without its run. {give}")
        record = RunRecord.read(self.folder)
        splits = record.config.data
        named = splits.test or splits.validation or splits.train
        if (named if isinstance(named, str) else splits.train) == FROM_PYTHON:
            raise UserError(f"This run's data was given in Python, and is not stored. {give}")
        if runs_code(named if isinstance(named, str) else splits.train):
            raise UserError(f"A run folder never chooses code to run, such as a builder. {give}")
        if isinstance(named, str):
            return self._encode(named)
        needs = dataclasses.replace(
            self._saved.workload.blueprint.needs(), earlier=self._saved.encoder
        )
        data = prepare(record.config, needs)
        if data.fingerprints != record.data or data.validation is None:
            raise UserError(
                f"{splits.train} has changed, so its validation rows are unknown. {give}"
            )
        return data.validation
