"""Finds the source of the model that a config, or a saved model, describes."""

import hashlib
import importlib
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jaxtrain.atomic import replacing_folder
from jaxtrain.checkpoints.ownership import sealed_weights
from jaxtrain.config.cache import cache_folder, mark_used, prune
from jaxtrain.config.model import ModelConfig, Rounding
from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.errors import UserError
from jaxtrain.hf.adapter import ADAPTER_WEIGHTS, Adapter, merge_adapter
from jaxtrain.hf.files import ADAPTER_CONFIG, ModelFiles
from jaxtrain.hf.peft_adapter import KEPT_CONFIG, PeftAdapter
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.loading.hugging_face import AdaptedModel, HuggingFaceModel, adapter_identity
from jaxtrain.loading.native import NativeModel
from jaxtrain.loading.own import Build
from jaxtrain.loading.source import ModelSource, hash_files
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.formats import CARD, ModelCard
from jaxtrain.run_dir.group import RunGroup
from jaxtrain.tasks import TASKS
from jaxtrain.tasks.task import Task

logger = logging.getLogger(__name__)


def find_source(
    config: Config,
    factory: Build | None,
    location: str | Path | None = None,
    revision: str | None = None,
    rounding: Rounding = "stochastic",
) -> ModelSource:
    """The last three arguments are a continued run's, and pin it to its base."""
    task, settings = TASKS[config.task], config.model
    if settings.factory:
        return NativeModel(task, settings, factory or import_factory(settings.factory))
    if not settings.pretrained:
        return NativeModel(task, settings)
    if location and (Path(location) / KEPT_CONFIG).is_file():
        return AdaptedModel(task, settings, PeftAdapter.kept_in(Path(location)))
    location = location or settings.pretrained
    earlier = _saved_model(location)
    if earlier is None:
        files = ModelFiles.locate(location, revision or settings.revision)
        if files.is_adapter:
            return _from_peft(task, settings, PeftAdapter.open(files))
        return HuggingFaceModel(task, settings, Pretrained.of(files))
    card = ModelCard.read(earlier)
    if card.model.pretrained:
        encoder = None
        with suppress(UserError):  # The weights are of use without it.
            encoder = Encoder.load(earlier)
        if start := _to_train_on(earlier, card.model, settings):
            return AdaptedModel(task, settings, start, tuned_with=encoder, earlier_task=card.task)
        base = Pretrained.open(_merged(earlier, rounding) if card.model.lora else earlier)
        return HuggingFaceModel(task, settings, base, tuned_with=encoder, earlier_task=card.task)
    if settings.lora:
        raise UserError(
            f"model.lora needs a Hugging Face model, and {location} is not one. Remove it."
        )
    own = _factory_for(card, factory)
    changes: dict[str, object] = {"freeze": settings.freeze}
    if settings.dropout is not None and card.model.option("dropout") is not None:
        changes["dropout"] = settings.dropout
    if settings.attention_dropout is not None:
        if card.model.name != "gpt":
            raise UserError(
                f"model.attention_dropout: the model of {location} has no attention of jaxtrain's. "
                "Remove the setting."
            )
        changes["attention_dropout"] = settings.attention_dropout
    return NativeModel(task, card.model.model_copy(update=changes), own, earlier, card.task)


def starting_source(config: Config, factory: Build | None, run_dir: RunDir) -> ModelSource | None:
    """The model that a run started from. None if its files have changed since."""
    first = run_dir.record()
    kept = run_dir.base if run_dir.base.is_dir() and not run_dir.lost_base else None
    source = find_source(config, factory, kept, first.revision, first.rounding)
    is_pinned = kept or first.revision or not config.model.pretrained
    return source if is_pinned or source.base_identity() == first.base else None


def may_be_own_run(pretrained: object, output: object) -> bool:
    """Whether `pretrained` can hold weights for the user's module. It fetches nothing."""
    folder = Path(str(pretrained)).expanduser()
    if (folder / CARD).is_file():
        return bool(ModelCard.read(folder).model.factory)
    kept = RunDir(Path(str(output)).expanduser()).base  # The earlier run may be gone by now.
    return "://" in str(pretrained) or RunDir(folder).has_record or (kept / CARD).is_file()


def saved_source(folder: Path, factory: Build | None) -> ModelSource:
    """The source whose stored weights are those of a `model/` folder."""
    card = ModelCard.read(folder)
    task, own = TASKS[card.task], _factory_for(card, factory)
    if not card.model.pretrained:
        return NativeModel(task, card.model, own, folder, card.task)
    if not card.model.lora:
        return HuggingFaceModel(task, card.model, Pretrained.open(folder))
    adapter = Adapter(folder)
    return HuggingFaceModel(task, card.model, base_of(adapter), adapter)


def whole_model(files: ModelFiles) -> Pretrained:
    """An adapter is merged into its base, in the cache."""
    return _merged_peft(PeftAdapter.open(files)) if files.is_adapter else Pretrained.of(files)


def base_of(adapter: Adapter) -> Pretrained:
    if adapter.base_revision is None:
        # The adapter names its base by an absolute path, which goes stale when the run is moved.
        run, named = RunDir(adapter.folder.absolute().parent), Path(adapter.base_name)
        is_stale = not (named.is_dir() and _may_be_base(named, adapter))
        is_in_run = run.has_record and adapter.folder.absolute() == run.model
        is_unverifiable = adapter.base_weights is None  # Format 1 left no way to tell it is stale.
        if run.base.is_dir() and (
            is_in_run or is_unverifiable or (is_stale and _may_be_base(run.base, adapter))
        ):
            return Pretrained.open(run.base)
        if is_stale and named.is_dir():
            raise UserError(
                f"{adapter.folder} was trained on other weights than {named} now holds. Export it "
                f"again from its own run, or correct the path in its {ADAPTER_CONFIG}."
            )
    own = ModelFiles(str(adapter.folder), adapter.folder, None)
    return Pretrained.open(adapter.base_name, adapter.base_revision).with_tokenizer_of(own)


def _may_be_base(folder: Path, adapter: Adapter) -> bool:
    found = sealed_weights(folder)
    return not (found and adapter.base_weights) or found == adapter.base_weights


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


def _factory_for(card: ModelCard, given: Build | None) -> Build | None:
    if card.model.factory and given is None:
        raise UserError(
            f"This model was built by {card.model.factory}, and a run folder never chooses what is "
            "imported. Pass the function: model=build in Python, or --factory MODULE:FUNCTION."
        )
    return given if card.model.factory else None


def _saved_model(location: str | Path) -> Path | None:
    """The `model/` of the run that `location` names, or None if it names no run."""
    path = Path(location).expanduser()
    if (path / CARD).is_file():
        return path
    if group := RunGroup.at(location):
        raise UserError(
            f"model.pretrained: {location} holds several runs. Name one, such as "
            f"{group.summary().get('best') or group.members[0]}."
        )
    if "://" not in str(location) and not RunDir(path).has_record:
        return None
    folder = RunDir.locate(location).model
    if not folder.is_dir():
        raise UserError(
            f"model.pretrained: the run {location} has saved no model yet. Finish it first."
        )
    return folder


def _from_peft(task: type[Task], settings: ModelConfig, adapter: PeftAdapter) -> ModelSource:
    """Training the adapter itself avoids two whole copies of the model: the merge, and `base/`."""
    if lora := settings.lora:
        obstacle = adapter.obstacle(lora.rank, adapter.base.lora_targets(lora.targets))
        if obstacle is None:
            return AdaptedModel(task, settings, adapter)
        logger.warning(
            "%s is merged into its base, since %s. The new adapter will need the run's base/.",
            *(adapter.files.name, obstacle),
        )
    return HuggingFaceModel(task, settings, _merged_peft(adapter))


def _to_train_on(folder: Path, first: ModelConfig, then: ModelConfig) -> PeftAdapter | None:
    """A run's adapter, for a run that quantises alike. A merge would be rounded a second time."""
    if not (first.lora and then.lora and first.quantize and first.quantize == then.quantize):
        return None
    adapter = PeftAdapter.of_run(folder, base_of(Adapter(folder)))
    if adapter.base.family.modality != "text":  # Only a merge has its language or resolution.
        return None
    if obstacle := adapter.obstacle(then.lora.rank, adapter.base.lora_targets(then.lora.targets)):
        logger.warning(
            "%s is merged into its base and quantised again, since %s. That adds some noise.",
            *(folder, obstacle),
        )
    return None if obstacle else adapter


def _merged_peft(adapter: PeftAdapter) -> Pretrained:
    return Pretrained.open(_cached_merge(adapter_identity(adapter), adapter.merge))


def _merged(folder: Path, rounding: Rounding) -> Path:
    adapter, files = Adapter(folder), hash_files([folder / ADAPTER_WEIGHTS, folder / CARD])
    identity = hashlib.sha256(f"{files} {rounding}".encode()).hexdigest()
    scheme = ModelCard.read(folder).model.quantize
    return _cached_merge(
        identity, lambda out: merge_adapter(folder, base_of(adapter), out, rounding, scheme)
    )


def _cached_merge(identity: str, merge: Callable[[Path], None]) -> Path:
    merged = cache_folder("merged") / identity[:32]
    mark_used(merged)
    if not merged.is_dir():
        prune("merged")
        logger.info("Merging the adapter into a copy of its base, in %s", merged)
        with replacing_folder(merged) as unfinished:
            merge(unfinished)
    return merged
