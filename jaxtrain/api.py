"""The Python interface, and all that the commands call.

Each function imports what it needs, so that a mistake in a config is reported before JAX loads.
"""

from __future__ import annotations

import logging
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from jaxtrain.atomic import write_text
from jaxtrain.config.load import ConfigSource, load_config, read_tree
from jaxtrain.config.schema import Config, named_files
from jaxtrain.errors import JaxtrainError, UserError, interruption, listing
from jaxtrain.passwords import without_passwords
from jaxtrain.reporting.advice import adapter_advice
from jaxtrain.reporting.console import show_messages
from jaxtrain.runs import FROM_PYTHON, PretrainedRun, Run, leaving_no_folders, open_run
from jaxtrain.runs import predict_to_file as predict_to_file
from jaxtrain.versions import require_jax_and_flax

logger = logging.getLogger(__name__)


def train(
    config: ConfigSource,
    *,
    model: Callable[..., Any] | Mapping[str, Any] | None = None,
    train: Any = None,
    validation: Any = None,
    test: Any = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Callable[[Any], Any] | None = None,
    metrics: Mapping[str, Callable[[Any, Any], float]] | None = None,
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] = (),
    restart: bool = False,
) -> Run:
    """Trains a model, or continues the run in the config's `output`.

    Args:
        config: A YAML file, a dict or a `Config`.
        model: `build(spec, rngs)`, which returns an NNX or Linen module; or a `model` section.
        train: Stands in for `data.train`: `(x, y)`, `(x, y, weights)`, `x` alone, a DataFrame, a
            data set or loader, or a source's name. `x` may be a dict of inputs.
        validation: The same for `data.validation`, or a share of train.
        test: The same for `data.test`.
        loss: For `task: custom`. `loss(model, batch)` returns per-example losses and a dict of
            per-example metrics. `batch` holds `inputs`, `mask` and any `targets`.
        optimizer: `optimizer(rate)` returns an Optax optimiser, in place of `optimizer.name`.
        metrics: By name, functions of a whole split: `metric(targets, predictions)`.
        callbacks: Each is called with every `metrics.jsonl` record, and returns True to stop.
        restart: Moves the old run aside.

    An interrupt saves the run and then raises KeyboardInterrupt, so that later cells do not run.
    """
    from jaxtrain.checkpoints.drive import mount_again

    started, splits = time.monotonic(), {"train": train, "validation": validation, "test": test}
    given = {name: data for name, data in splits.items() if not _is_setting(data)}
    overrides = {
        f"data.{n}": FROM_PYTHON if n in given else d for n, d in splits.items() if d is not None
    }
    mount_again(config)
    tree = read_tree(config)
    show_messages()
    if model is not None:
        overrides["model"] = _model_section(model, tree)
    if loss is not None and tree.get("task", "custom") != "custom":
        raise UserError(f"loss= is for task: custom, and the task is {tree['task']}. Change one.")
    checked = load_config(config, overrides | ({"task": "custom"} if loss else {}))
    factory = model if callable(model) else None
    listed = [callbacks] if callable(callbacks) else list(callbacks or ())

    from jaxtrain.data.sources.iterables import read_once
    from jaxtrain.training import folds
    from jaxtrain.training.job import UserObjects

    mount_again(checked.output, checked.checkpoint.mirror, *named_files(checked))
    given = {name: read_once(data) for name, data in given.items()}
    objects = UserObjects(factory, loss, given, optimizer, metrics or {}, listed)
    try:
        folder, stopped_by, _ = folds.train(checked, objects, restart, started)
        if stopped_by == signal.SIGINT:
            raise interruption("The run has stopped. The same call continues it.")
        if stopped_by:
            raise SystemExit(128 + stopped_by)
        run = open_run(folder, objects.factory_for(checked), loss, metrics)
        if run.summary.get("status") == "paused":
            step = run.summary["steps"]
            logger.info(
                "Paused by the time limit at step %d. The same call continues the run.", step
            )
        else:
            logger.info("The model and report.html are in %s.", checked.output)
            if checked.model.lora and not checked.data.folds:
                logger.info("%s", adapter_advice(checked.output))
        return run
    except JaxtrainError as error:
        error.args = (str(error).replace("--restart", "restart=True"),)
        raise
    finally:
        if advice := drive_advice(checked):
            logger.info("%s", advice)


def load(
    path: str | os.PathLike[str],
    *,
    model: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
    metrics: Mapping[str, Callable[[Any, Any], float]] | None = None,
    task: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Opens a run, or a pretrained model to use as it is, on whatever hardware is here.

    Args:
        path: A run folder, its mirror or its `model/`; or a hub name, a transformers folder or a
            peft adapter.
        model: For a run with your own module, the same `model=` as in training.
        loss: To evaluate a custom task.
        metrics: Your own, for `evaluate` to report.
        task: What to use a pretrained model for. By default, what it was trained for.
        settings: Values for dotted keys, as `--set` gives them.
    """
    show_messages()
    from jaxtrain.checkpoints.drive import mount_again
    from jaxtrain.run_dir.formats import CARD
    from jaxtrain.run_dir.pretrained import locate_pretrained

    mount_again(path)
    settings = dict(settings or {})
    if task is not None and settings.setdefault("task", task) != task:
        raise UserError(f"The task is given as {task} and as {settings['task']}. Leave one out.")
    files = locate_pretrained(path, settings.get("model.revision"))
    if files and not files.fetch([CARD]):
        if model or loss or metrics:
            raise UserError(
                f"{path} is not a run, so it takes no --factory, model=, loss= or metrics=."
            )
        return PretrainedRun(files, settings)
    if files:  # `push` uploaded it, with everything its run fitted to the data.
        from jaxtrain.inference.push import MODEL_FILES

        files.fetch(sorted(MODEL_FILES))
        settings.pop("model.revision", None)
    run = open_run(files.folder if files else path, model, loss, metrics)
    is_unfinished = run.summary.get("status") in ("running", "paused", "interrupted", "failed")
    if is_unfinished and (run.folder / "model").is_dir():
        logger.info(
            "%s has not finished training, so its model may be a poor one.",
            without_passwords(str(path)),
        )
    has_model = any((run.folder / inside / CARD).is_file() for inside in (".", "model"))
    if (model or loss) and (has_model or run.summary.get("status") == "finished"):
        _ = run._predictor  # It refuses code that the run was not trained with.
    if settings:
        run._configure(settings)
    return run


def suggest(
    data: Any,
    target: str | Sequence[str] | None = None,
    *,
    output: str | os.PathLike[str] = "runs/first",
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The config that `jaxtrain init` would write, for `train`. It is printed with its comments.

    Args:
        data: A source's name, or Python data, which `train` then needs again as `train=`.
        target: The column to predict, or several. By default it is guessed.
        output: The run folder.
        settings: Values for dotted keys, as `--set` gives them.
    """
    show_messages()
    from jaxtrain.checkpoints.drive import mount_again
    from jaxtrain.training.suggest import suggest_tree

    mount_again(data, *(settings or {}).values())
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    return suggest_tree(name, data, target, os.fspath(output), settings or {})


# The rest serves the commands, and is not public.


def train_command(config: Config, restart: bool, started: float) -> tuple[Run, int | None]:
    """The run, and the signal that stopped it, if one did."""
    from jaxtrain.training import folds
    from jaxtrain.training.job import UserObjects

    folder, stopped_by, _ = folds.train(config, UserObjects(), restart, started)
    return open_run(folder), stopped_by


def sweep(
    config: Config, tries: Mapping[str, Any], restart: bool, started: float
) -> tuple[dict[str, Any], int | None]:
    from jaxtrain.training.sweep import sweep

    return sweep(config, tries, restart, started)


def drive_advice(config: Config) -> str | None:
    """The last message of a training run, if Drive may still be uploading its files."""
    from jaxtrain.checkpoints.drive import flush_advice
    from jaxtrain.checkpoints.remote import local_path

    return flush_advice(map(local_path, filter(None, [config.output, config.checkpoint.mirror])))


def evaluate(run: Run, location: str | None, key: str) -> tuple[str | None, dict[str, Any]]:
    """The name of the run's own split, unless other data is named; and the metrics."""
    if location is not None:
        return None, run.evaluate(run._open(location, key))
    return run._default_split()[0], run.evaluate()


def plan(config: Config, target: str | None) -> dict[str, Any]:
    from jaxtrain.training.dry_run import plan

    return plan(config, target)


def write_config(data: str, target: str | None, name: str, overrides: Mapping[str, Any]) -> None:
    from jaxtrain.run_dir.outputs import check_out, file_named
    from jaxtrain.training.suggest import suggest_config

    if (out := file_named(name)).exists():
        raise UserError(f"--out: {out} already exists. Name a new file, or delete that one.")
    check_out(out)
    with leaving_no_folders(out):
        write_text(out, suggest_config(data, target, f"runs/{out.stem}", overrides))


def write_report(runs: Sequence[str], name: str) -> None:
    from jaxtrain.reporting import report
    from jaxtrain.run_dir.folder import RunDir
    from jaxtrain.run_dir.group import RunGroup
    from jaxtrain.run_dir.outputs import check_out, file_named, starts_with

    out = file_named(name)
    check_out(
        out, is_earlier_output=starts_with(" · jaxtrain</title>".encode()), run_file="report.html"
    )

    def folder_of(location: str) -> Path:
        group = RunGroup.at(location)
        return group.folder if group else RunDir.locate(location).path

    if len(runs) > 1 or (group := RunGroup.at(runs[0])) is None:
        with leaving_no_folders(out):
            return report.write_report([*map(folder_of, runs)], out)
    begun = {}
    for member in group.members:
        with suppress(UserError):
            begun[member.removeprefix(f"{runs[0].rstrip('/')}/")] = folder_of(member)
    if out.is_dir():
        raise UserError(f"--out: {out} is a folder. Name a file, such as report.html.")
    with leaving_no_folders(out):
        return write_text(out, report.group_page(group.summary(), begun))


def describe_cache(clear: bool) -> dict[str, Any]:
    """What each cache holds; to `clear` them, what is left afterwards, and the bytes freed."""
    from jaxtrain.checkpoints.locate import is_on_drive
    from jaxtrain.config import cache

    freed = 0
    for name in cache.KINDS if clear else ():
        is_spare = is_on_drive if name == "staged" else None
        freed += sum(e.size for e in cache.entries(name) if cache.remove(e.path, is_spare))
    kinds = {
        name: {"holds": kind.purpose, "entries": len(held), "bytes": sum(e.size for e in held)}
        for name, kind in cache.KINDS.items()
        for held in [cache.entries(name)]
    }
    return {"folder": str(cache.cache_folder()), "caches": kinds, "freed_bytes": freed}


def describe_devices() -> dict[str, Any]:
    require_jax_and_flax()
    from jaxtrain.hardware.devices import device_report

    return device_report()


def find_factory(name: str) -> Callable[..., Any]:
    from jaxtrain.loading.factory import import_factory

    return import_factory(name)


def _is_setting(data: Any) -> bool:
    return data is None or isinstance(data, str | os.PathLike | int | float)


def _model_section(model: Any, tree: Mapping[str, Any]) -> Any:
    if isinstance(model, Mapping | BaseModel):
        return model
    from jaxtrain.loading.find import may_be_own_run
    from jaxtrain.loading.own import check_builder

    check_builder(model)
    section = dict(tree["model"]) if isinstance(tree.get("model"), Mapping) else {}
    if section.get("pretrained") and may_be_own_run(section["pretrained"], tree.get("output")):
        return section
    kept = {key: section.pop(key) for key in ("freeze", "vocabulary") if key in section}
    dropped = [f"model.{key}" for key, value in section.items() if value is not None]
    if dropped and not {"model.name", "model.factory"} & {*dropped}:  # Those are meant to give way.
        logger.warning(
            "model= builds a new model, with fresh weights, and does not use %s. To start from an "
            "earlier run of it, name that run's folder in model.pretrained.",
            listing(dropped),
        )
    name = f"{getattr(model, '__module__', 'python')}:{getattr(model, '__name__', 'build')}"
    return kept | {"factory": name}
