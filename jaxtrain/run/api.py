"""`jaxtrain.train` and `jaxtrain.load`. JAX is imported only once the config has been checked."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtrain.config.load import ConfigSource, load_config, read_tree
from jaxtrain.errors import UserError
from jaxtrain.reporting.console import show_messages
from jaxtrain.run.request import Request

if TYPE_CHECKING:
    from jaxtrain.run.saved import Run

FROM_PYTHON = "<given in Python>"


def train(
    config: ConfigSource,
    *,
    model: Callable[..., Any] | Mapping[str, Any] | None = None,
    train: Any = None,
    validation: Any = None,
    test: Any = None,
    loss: Callable[..., Any] | None = None,
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] = (),
    restart: bool = False,
) -> Run:
    """Trains a model, or continues the run in the config's `output`.

    Args:
        config: A YAML file, a dict or a `Config`.
        model: `build(spec, rngs)`, which returns your own NNX module; or a `model` section.
        train: Stands in for `data.train`: `(x, y)`, `x` alone, a DataFrame, or a source's name.
        validation: The same for `data.validation`, or a share of train.
        test: The same for `data.test`.
        loss: For `task: custom`. `loss(model, batch)` returns per-example losses and a dict of
            per-example metrics. `batch` holds `inputs`, `mask` and any `targets`.
        callbacks: Each is called with every `metrics.jsonl` record, and returns True to stop.
        restart: Moves the old run aside.

    An interrupt saves the run and then raises KeyboardInterrupt, so that later cells do not run.
    """
    splits = {"train": train, "validation": validation, "test": test}
    given = {name: data for name, data in splits.items() if not _is_setting(data)}
    overrides = {
        f"data.{n}": FROM_PYTHON if n in given else d for n, d in splits.items() if d is not None
    }
    tree = read_tree(config)
    if model is not None:
        overrides["model"] = _model_section(model, tree.get("model"))
    if loss is not None and tree.get("task", "custom") != "custom":
        raise UserError(f"loss= is for task: custom, and the task is {tree['task']}. Change one.")
    checked = load_config(config, overrides | ({"task": "custom"} if loss else {}))
    factory = model if callable(model) else None
    listed = [callbacks] if callable(callbacks) else list(callbacks or ())
    request = Request(checked, factory, loss, given, listed, restart)

    show_messages()
    from jaxtrain.run.command import train_request
    from jaxtrain.run.origins import import_factory
    from jaxtrain.run.saved import Run

    folder, stopped_by = train_request(request)
    if stopped_by == signal.SIGINT:
        raise KeyboardInterrupt("The run is saved. The same call continues it.")
    if stopped_by:
        raise SystemExit(128 + stopped_by)
    if factory is None and checked.model.factory:
        factory = import_factory(checked.model.factory)
    return Run(folder, factory, loss)


def load(
    path: str | os.PathLike[str],
    *,
    model: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
) -> Run:
    """Opens a run folder, its mirror or its `model/`, on whatever hardware is here.

    A run with your own module needs the same `model=` again, and `loss=` to evaluate a custom task.
    """
    show_messages()
    from jaxtrain.checkpoints.locate import locate_run
    from jaxtrain.run.saved import Run

    return Run(locate_run(path), model, loss)


def _is_setting(data: Any) -> bool:
    return data is None or isinstance(data, str | os.PathLike | int | float)


def _model_section(model: Any, configured: Any) -> Any:
    if not callable(model):
        return model
    if hasattr(model, "eval") and not isinstance(model, type):
        raise UserError(
            "model= is a module. Give a function that builds it, such as "
            "`lambda spec, rngs: MyModel(spec.outputs, rngs=rngs)`, so that it can be sharded."
        )
    section = dict(configured) if isinstance(configured, Mapping) else {}
    if section.get("pretrained") and Path(section["pretrained"], "run.json").exists():
        return section  # An earlier run of this same module.
    name = f"{getattr(model, '__module__', 'python')}:{getattr(model, '__name__', 'build')}"
    return {key: section[key] for key in ("freeze", "vocabulary") if key in section} | {
        "factory": name
    }
