"""`Run`, which `train` and `load` return; and the two things that can stand in for one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxtrain.atomic import replacing_file
from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import NEW_TOKENS, named_files
from jaxtrain.errors import JaxtrainError, UserError, did_you_mean
from jaxtrain.reporting.metrics_file import history

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxtrain.data.dataset import Dataset
    from jaxtrain.data.sources.base import Source
    from jaxtrain.hf.files import ModelFiles
    from jaxtrain.inference.ensemble import Ensemble
    from jaxtrain.inference.predictor import Predictor
    from jaxtrain.run_dir.group import RunGroup
    from jaxtrain.run_dir.snapshot import Snapshot

FROM_PYTHON = "<given in Python>"
_NAME_THE_DATA = "Name the data to score: --data SOURCE, or run.evaluate(data)."


class Run:
    """A saved run, as it was when opened. Its weights go to the devices when first used."""

    def __init__(
        self, snapshot: Snapshot, factory: Any = None, loss: Any = None, metrics: Any = None
    ) -> None:
        self.folder, self._snapshot = snapshot.folder, snapshot
        self._factory, self._loss, self._metrics = factory, loss, metrics or {}
        self._records = snapshot.read_metrics()
        self.summary: dict[str, Any] = snapshot.summary()
        """`summary.json`. A model without its run has only `task`, `labels` and `model_step`."""
        if not snapshot.has_record:
            with snapshot.reading():
                model = snapshot.saved_model()
                self.summary = self.summary or _summary_of(model)

    @property
    def history(self) -> dict[str, list[Any]]:
        """`loss`, `val_loss` and the rest, with an entry per evaluation, or else per epoch."""
        return history(self._records)

    @property
    def folds(self) -> list[Run]:
        """The run of each fold, if it was trained with `data.folds`."""
        return []

    @cached_property
    def model(self) -> Any:
        """The NNX module, in inference mode. Its inputs must be encoded and scaled already.

        Changes to it reach neither `predict` and `evaluate`, nor the saved model.
        """
        self._mount()
        return self._predictor.module()

    def plot(self) -> Figure:
        """The train and validation curves."""
        from jaxtrain.reporting.report import plot

        return plot(self._records)

    def evaluate(self, data: Any = None, targets: Any = None) -> dict[str, Any]:
        """The metrics on `data`; by default on the test split, else validation, else train."""
        if targets is not None:  # As Keras takes them: evaluate(x, y).
            data = data, targets
        self._mount(data)
        if data is None:
            own = self._own_split()
            return self._predictor.evaluate(own)
        source = self._open(data, "--data")
        return self._predictor_for(source, targets=True).evaluate(source)

    def predict(
        self,
        data: Any,
        *,
        probabilities: bool = False,
        features: bool = False,
        system: str | None = None,
    ) -> Any:
        """One prediction for each row, in the labels or the units that the run was trained on.

        `probabilities` gives a column for each of `summary["labels"]` instead, and `features` the
        vectors before the head. `system` is put before each prompt as a system turn.
        """
        import numpy as np

        from jaxtrain.data.predictions import Predictions

        self._mount(data)
        source = self._open(data, "data")
        predictor = self._predictor_for(source, features=features)
        blocks = predictor.predict(source, features=features, system=system)
        predictions = Predictions.joined(blocks, probabilities)
        if features:
            return predictions.features
        if probabilities:
            if predictions.probabilities is None:
                task = predictor.config.task
                raise UserError(f"Only classification has probabilities, not {task}.")
            return predictions.probabilities
        values = predictions.values
        is_one_label_each = isinstance(values, list) and not isinstance(values[0], list)
        return np.asarray(values) if is_one_label_each and not predictor.task.generates else values

    def predict_to_file(
        self,
        data: Any,
        out: str | os.PathLike[str],
        *,
        keep: Sequence[str] = (),
        like: str | os.PathLike[str] | None = None,
        system: str | None = None,
    ) -> None:
        """As `jaxtrain predict` does. `like` names a Kaggle sample submission to follow."""
        columns = [keep] if isinstance(keep, str) else keep
        if not isinstance(like, str | os.PathLike | None):
            raise UserError(f"like= is a {type(like).__name__}. Give the sample file's path.")
        self._mount(data, out, like)
        sample = Path(like) if like else None
        predict_to_file([self], data, Path(out), columns, sample, system=system)

    def generate(
        self,
        prompt: str | Mapping[str, Any] | Sequence[Any],
        *,
        system: str | None = None,
        max_new_tokens: int = NEW_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> Any:
        """The text that follows `prompt`, or that answers it. A `temperature` of 0 is greedy.

        `prompt` is a text, a list of turns, or a dict of `messages` and `tools`. A list of those
        is answered in batches, and gives a list. `system` is put before each as a system turn.
        """
        self._mount()
        is_one = _is_one_prompt(prompt)
        asked = {"prompt": prompt} if is_one else {f"prompt[{i}]": p for i, p in enumerate(prompt)}
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        answers = self._writer().generate(asked, system, max_new_tokens, seed, **sampling)
        return answers[0] if is_one else answers

    def export(
        self,
        out: str | os.PathLike[str],
        format: Literal["hf", "peft", "gguf", "stablehlo"],
        *,
        type: Literal["f16", "q8_0"] | None = None,
    ) -> None:
        """Writes the model for use elsewhere. `type` is how a GGUF file holds its weights."""
        from jaxtrain.inference.export import export_folder, export_stablehlo
        from jaxtrain.run_dir.outputs import file_named

        if type is not None and format != "gguf":
            raise UserError(f"--type is for --format gguf, not {format}. Remove it.")
        self._mount(out)
        if format not in ("hf", "peft", "gguf", "stablehlo"):
            raise UserError(f"There is no format {format!r}. Choose hf, peft, gguf or stablehlo.")
        with leaving_no_folders(out), self._saved() as saved:
            if format == "stablehlo":
                export_stablehlo(self._predictor, file_named(out))
            elif format == "gguf":
                from jaxtrain.inference.gguf import export_gguf

                export_gguf(saved.saved_model(), file_named(out), type or "f16")
            else:
                export_folder(saved.saved_model(), format, Path(out))

    def push(self, repository: str, *, public: bool = False) -> str:
        """Uploads the model and a model card to `OWNER/NAME` on the hub. Returns its address."""
        from jaxtrain.inference.push import push

        self._mount()
        with self._saved() as saved:
            return push(saved, saved.saved_model(), repository, public)

    def __repr__(self) -> str:
        steps = self.summary.get("steps", self.summary.get("model_step"))
        return f"<Run {self.folder}: {self.summary.get('status', 'a model')}, {steps} steps>"

    def _repr_html_(self) -> str | None:
        from jaxtrain.reporting.report import run_html

        return run_html(self._snapshot.path) if "status" in self.summary else None

    def _mount(self, *places: object) -> None:
        from jaxtrain.checkpoints.drive import mount_again

        mount_again(self.folder, *places)

    @cached_property
    def _predictor(self) -> Predictor:
        from jaxtrain.inference.predictor import Predictor

        with self._saved() as saved:
            own = self._factory, self._loss, self._metrics
            return Predictor.saved_in(saved.saved_model(), *own, snapshot=saved)

    def _open(self, data: Any, key: str) -> Source:
        return self._predictor.open(data, key)

    def _predictor_for(
        self, source: Source, *, targets: bool = False, features: bool = False
    ) -> Predictor | Ensemble:
        return self._predictor

    def _writer(self) -> Predictor:
        return self._predictor

    def _configure(self, settings: dict[str, Any]) -> None:
        predictor, keys = self._predictor, [*ReadOptions.model_fields, "inputs"]
        allowed = [f"data.{key}" for key in keys]
        task, writes = predictor.config.task, predictor.task.generates
        if (asked := settings.pop("task", task)) != task:
            raise UserError(f"{self.folder} was trained for {task}, not {asked}. Leave out --task.")
        for name in settings.keys() - allowed:
            if name != "training.metrics" and not (writes and name.startswith("generation.")):
                what = f"how a file is read{', generation' * writes} and training.metrics"
                hint = did_you_mean(name.removeprefix("data."), keys)
                raise UserError(f"--set {name}: only {what} can change. {hint}")
        predictor.configure(settings)

    @contextmanager
    def _saved(self) -> Iterator[Snapshot]:
        with (saved := self._snapshot.with_edits()).reading():
            yield saved

    def _data_among(self, files: Sequence[Path]) -> Iterator[Path]:
        """Those that it was trained on, by their content, since the paths may have changed."""
        for file in filter(Path.is_file, files):
            with suppress(UserError):
                fingerprint = self._predictor.open(file, "--out").fingerprint
                record = self._snapshot.record()
                named = (path for name in named_files(record.config) for path in _existing(name))
                if fingerprint in record.data.values() or any(map(file.samefile, named)):
                    yield file

    def _default_split(self) -> tuple[str, str]:
        """Its name, and the source that holds it."""
        from jaxtrain.inference.own_split import default_split

        if not self._snapshot.has_record:
            raise UserError(f"{self.folder} is a model without its run. {_NAME_THE_DATA}")
        with self._snapshot.reading():
            return default_split(self._snapshot.record().config)

    def _own_split(self) -> Source | Dataset:
        from jaxtrain.data.sources.tfds import runs_code
        from jaxtrain.inference.own_split import find_split

        give, (_, location) = _NAME_THE_DATA, self._default_split()
        if location == FROM_PYTHON:
            raise UserError(f"This run's data was given in Python, and is not stored. {give}")
        self._mount(location)
        if runs_code(location):
            raise UserError(f"A run folder never chooses code to run, such as a builder. {give}")
        predictor = self._predictor
        try:
            return find_split(predictor, self._snapshot.record(), self.folder)
        except UserError as error:
            raise UserError(f"{error} {give}") from None


class PretrainedRun(Run):
    """A pretrained model in place of a run. It has no folder of jaxtrain's, and no data."""

    def __init__(self, files: ModelFiles, settings: Mapping[str, Any]) -> None:
        from jaxtrain.inference.as_is import ModelAsIs

        self.folder, self._as_is, self._records = files.folder, ModelAsIs(files, settings), []

    @cached_property
    def summary(self) -> dict[str, Any]:  # type: ignore[override]
        return self._as_is.summary

    @cached_property
    def model(self) -> Any:
        return self._as_is.module()

    def plot(self) -> Figure:
        raise self._no_run("curves")

    def push(self, repository: str, *, public: bool = False) -> str:
        raise self._no_run("trained model to upload")

    def __repr__(self) -> str:
        return f"<Run {self._as_is.name}: used as it is>"

    def _repr_html_(self) -> None:
        return None

    def _open(self, data: Any, key: str) -> Source:
        return self._as_is.open(data, key)

    def _predictor_for(
        self, source: Source, *, targets: bool = False, features: bool = False
    ) -> Predictor:
        return self._as_is.predictor(source, targets=targets, features=features)

    def _writer(self) -> Predictor:
        return self._as_is.writer()

    def _saved(self) -> Any:
        raise self._no_run("trained model to export")

    def _data_among(self, files: Sequence[Path]) -> Iterator[Path]:
        return iter(())

    def _default_split(self) -> tuple[str, str]:
        raise UserError(f"{self._as_is.name} is a model without a run. {_NAME_THE_DATA}")

    def _no_run(self, thing: str) -> UserError:
        return UserError(
            f"{self._as_is.name} is not a run, so it has no {thing}. Name the `output` of a run."
        )


class FoldedRun(Run):
    """A run with folds. It predicts with all of them, and has no one model."""

    def __init__(self, group: RunGroup, *own: Any) -> None:
        from jaxtrain.checkpoints.drive import drive_of

        self.folder, self.summary = group.folder, group.summary()
        self._group, self._own = group, own
        # Folds that are slow to read wait until they are needed, and are refused if they change.
        if "://" not in group.members[0] and not drive_of(group.folder):
            with suppress(JaxtrainError):
                _ = self.folds

    @cached_property
    def folds(self) -> list[Run]:  # type: ignore[override]
        if self.summary.get("status") != "finished":
            raise UserError(
                f"{self.folder} has not trained all its folds. Run its training command again, "
                f"or name one that is done, such as {self._group.members[0]}."
            )
        self._mount()
        folds = [open_run(member, *self._own) for member in self._group.members]
        for fold, scores in zip(folds, self.summary["folds"], strict=True):
            if {"fold": scores["fold"]} | (fold.summary.get("validation") or {}) != scores:
                raise UserError(
                    f"{fold.folder} is not the fold that {self.folder} was scored with. Open the "
                    "run again; if that does not help, run its training command again."
                )
        return folds

    @property
    def history(self) -> dict[str, list[Any]]:
        raise self._by_fold("history")

    @cached_property
    def model(self) -> Any:
        raise self._by_fold("model")

    def plot(self) -> Figure:
        raise self._by_fold("curves")

    def evaluate(self, data: Any = None, targets: Any = None) -> dict[str, Any]:
        """By default on the test split; with none, each row by the fold that held it out."""
        if data is not None:
            return super().evaluate(data, targets)
        self._mount()
        if self._default_split()[0] == "test":
            return super().evaluate(self.folds[0]._own_split())
        from jaxtrain.inference.ensemble import out_of_fold

        return out_of_fold([(fold._predictor, fold._own_split()) for fold in self.folds])

    def export(self, *arguments: Any, **options: Any) -> None:
        raise self._by_fold("model")

    def push(self, repository: str, *, public: bool = False) -> str:
        raise self._by_fold("model")

    def _repr_html_(self) -> str | None:
        from jaxtrain.reporting.report import group_cell

        return group_cell(self.summary) if self.summary else None

    @cached_property
    def _predictor(self) -> Predictor:
        return self.folds[0]._predictor

    def _predictor_for(
        self, source: Source, *, targets: bool = False, features: bool = False
    ) -> Ensemble:
        from jaxtrain.inference.ensemble import Ensemble

        return Ensemble([(str(fold.folder), fold._predictor, source) for fold in self.folds])

    def _configure(self, settings: dict[str, Any]) -> None:
        for fold in self.folds:
            fold._configure(dict(settings))

    def _data_among(self, files: Sequence[Path]) -> Iterator[Path]:
        return self.folds[0]._data_among(files)

    def _default_split(self) -> tuple[str, str]:
        return self.folds[0]._default_split()

    def _by_fold(self, thing: str) -> UserError:
        return UserError(
            f"Each fold of {self.folder} has its own {thing}. Name one, such as "
            f"{self._group.members[0]}; in Python, run.folds[0]."
        )


def open_run(location: str | os.PathLike[str], *own: Any) -> Run:
    """`own` are the user's model, loss and metrics."""
    from jaxtrain.run_dir.group import RunGroup
    from jaxtrain.run_dir.snapshot import Snapshot

    if (group := RunGroup.at(location)) is None:
        return Run(Snapshot.of(location), *own)
    if group.kind == "sweep":
        best = group.summary().get("best")
        advice = f"Its best is {best}" if best else f"The first is {group.members[0]}"
        raise UserError(f"{location} is a sweep, so name one of its runs. {advice}")
    return FoldedRun(group, *own)


def predict_to_file(
    runs: Sequence[Run],
    data: Any,
    out: Path,
    keep: Sequence[str],
    like: Path | None,
    features: bool = False,
    system: str | None = None,
) -> int:
    """Averages the runs, if there are several. Returns the number of rows."""
    from jaxtrain.data.predictions import PredictionFile
    from jaxtrain.inference.ensemble import Ensemble
    from jaxtrain.run_dir.outputs import check_out

    sources = [run._open(data, "SOURCE") for run in runs]
    members = [
        (str(run.folder), run._predictor_for(source, features=features), source)
        for run, source in zip(runs, sources, strict=True)
    ]
    source, predictor = sources[0], Ensemble(members) if len(runs) > 1 else members[0][1]
    labels, targets = predictor.encoder.labels, predictor.encoder.target_names
    file = PredictionFile(
        out,
        source,
        keep,
        like,
        labels=labels,
        target_names=targets,
        has_probabilities=bool(labels) and predictor.task.outputs_at == "example",
        vector_width=predictor.encoder.outputs * predictor.task.predicts_features,
    )
    trained_on = [path for run in runs for path in run._data_among([out])]
    check_out(out, [*source.paths, *filter(None, [like]), *trained_on], file.is_earlier_output)
    with leaving_no_folders(out), replacing_file(out.resolve()) as unfinished:
        file.write(unfinished, predictor.predict(source, features=features, system=system))
    return len(source)


@contextmanager
def leaving_no_folders(out: str | os.PathLike[str]) -> Iterator[None]:
    """If `out` is not written after all, this removes the folders that were made for it."""
    new = [*filterfalse(os.path.lexists, Path(os.path.realpath(out)).parents)]
    try:
        yield
    except BaseException:
        for folder in new:
            with suppress(OSError):
                folder.rmdir()
        raise


def _summary_of(model: Path) -> dict[str, Any]:
    from jaxtrain.data.encoders.encoder import Encoder
    from jaxtrain.run_dir.formats import ModelCard

    card = ModelCard.read(model)
    return {"task": card.task, "labels": Encoder.load(model).labels, "model_step": card.step}


def _existing(location: str) -> list[Path]:
    from jaxtrain.data.sources.files import matching_paths

    with suppress(UserError):
        return matching_paths(location, "data")
    return []


def _is_one_prompt(prompt: Any) -> bool:
    if isinstance(prompt, str | Mapping) or not isinstance(prompt, Iterable):
        return True
    first = prompt[0] if isinstance(prompt, list) and prompt else None
    return isinstance(first, Mapping) and "messages" not in first  # It is a turn.
