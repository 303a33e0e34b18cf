"""Finds the blueprint that a config, or a saved model, describes."""

import importlib
import sys
from pathlib import Path

from jaxtrain.checkpoints.atomic import replacing_folder
from jaxtrain.checkpoints.locate import locate_run
from jaxtrain.config.cache import cache_folder
from jaxtrain.config.schema import Config
from jaxtrain.errors import UserError
from jaxtrain.hf.adapter import ADAPTER_WEIGHTS, Adapter, merge_adapter
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.run.blueprint import Blueprint, hash_files
from jaxtrain.run.hugging_face import HuggingFaceBlueprint
from jaxtrain.run.model_folder import CARD, ModelCard
from jaxtrain.run.native import Build, NativeBlueprint

BASE = "base"
"""The run folder's copy of starting weights that are not on the hub."""


def blueprint_for(
    config: Config,
    factory: Build | None,
    source: str | Path | None = None,
    revision: str | None = None,
) -> Blueprint:
    """`source` and `revision` stand in for the config's, to pin a continued run to its base."""
    task, settings = config.task, config.model
    if settings.factory:
        return NativeBlueprint(task, settings, factory or import_factory(settings.factory))
    if not settings.pretrained:
        return NativeBlueprint(task, settings)
    source = source or settings.pretrained
    earlier = _saved_model(source)
    if earlier is None:
        return HuggingFaceBlueprint(
            task, settings, Pretrained.open(source, revision or settings.revision)
        )
    card = ModelCard.read(earlier)
    if card.model.pretrained:
        whole = _merged(earlier) if card.model.lora else earlier
        return HuggingFaceBlueprint(task, settings, Pretrained.open(whole))
    if settings.lora:
        raise UserError(
            f"model.lora needs a Hugging Face model, and {source} is not one. Remove it."
        )
    if card.model.factory and factory is None:
        raise _needs_factory(card)
    changes: dict[str, object] = {"freeze": settings.freeze}
    if settings.dropout is not None and card.model.option("dropout") is not None:
        changes["dropout"] = settings.dropout
    own = factory if card.model.factory else None
    return NativeBlueprint(task, card.model.model_copy(update=changes), own, earlier)


def saved_blueprint(folder: Path, factory: Build | None) -> Blueprint:
    """The blueprint whose stored weights are those of a `model/` folder."""
    card = ModelCard.read(folder)
    if card.model.factory and factory is None:
        raise _needs_factory(card)
    if not card.model.pretrained:
        return NativeBlueprint(
            card.task, card.model, factory if card.model.factory else None, folder
        )
    if not card.model.lora:
        return HuggingFaceBlueprint(card.task, card.model, Pretrained.open(folder))
    adapter = Adapter.open(folder)
    return HuggingFaceBlueprint(card.task, card.model, base_of(adapter), adapter)


def base_of(adapter: Adapter) -> Pretrained:
    # The adapter names its base by an absolute path, which goes stale when the run is moved.
    beside = adapter.folder.absolute().parent / BASE
    if adapter.base_revision is None and beside.is_dir():
        return Pretrained.open(beside)
    return Pretrained.open(adapter.base_name, adapter.base_revision)


def import_factory(name: str) -> Build:
    """`module:function` or `file.py:function`, looked for from the working folder."""
    where, _, function = name.rpartition(":")
    path = Path(where)
    folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), where)
    if str(folder.absolute()) not in sys.path:
        sys.path.insert(0, str(folder.absolute()))
    try:
        found = getattr(importlib.import_module(module), function, None) if module else None
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The user's module is there, and lacks something of its own.
        found = None
    if not callable(found):
        raise UserError(
            f"Cannot find the factory {name}. Write it as module:function, and run the command in "
            "the folder that holds the module."
        )
    return found


def _needs_factory(card: ModelCard) -> UserError:
    return UserError(
        f"This model was built by {card.model.factory}, and a run folder never chooses what is "
        "imported. Pass the function: model=build in Python, or --factory MODULE:FUNCTION."
    )


def _saved_model(source: str | Path) -> Path | None:
    """The `model/` of the run that `source` names, or None if it names no run."""
    path = Path(source).expanduser()
    if (path / CARD).is_file():
        return path
    if "://" not in str(source) and not (path / "run.json").is_file():
        return None
    folder = locate_run(source) / "model"
    if not folder.is_dir():
        raise UserError(
            f"model.pretrained: the run {source} has saved no model yet. Finish it first."
        )
    return folder


def _merged(folder: Path) -> Path:
    adapter = Adapter.open(folder)
    merged = cache_folder("merged") / hash_files([folder / ADAPTER_WEIGHTS, folder / CARD])[:32]
    if not merged.is_dir():
        with replacing_folder(merged) as unfinished:
            merge_adapter(folder, base_of(adapter), unfinished)
    return merged
