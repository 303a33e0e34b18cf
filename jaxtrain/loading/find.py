"""Finds the source of the model that a config, or a saved model, describes."""

import filecmp
import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jaxtrain.atomic import replacing_folder
from jaxtrain.checkpoints.locate import is_copy_of
from jaxtrain.config.cache import cache_folder, mark_used, prune
from jaxtrain.config.model import ModelConfig, Rounding
from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.errors import UserError
from jaxtrain.hf.adapter import ADAPTER_WEIGHTS, Adapter, merge_adapter
from jaxtrain.hf.files import ADAPTER_CONFIG, CONFIG, ModelFiles
from jaxtrain.hf.peft_adapter import KEPT_CONFIG, PeftAdapter
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.loading.factory import import_factory
from jaxtrain.loading.hugging_face import AdaptedModel, HuggingFaceModel, adapter_identity
from jaxtrain.loading.identity import is_base_of, is_start_of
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
    if not config.model.pretrained or is_start_of(first, source, is_own_copy=bool(kept)):
        return source
    if kept:
        raise UserError(
            f"{kept} holds other weights than the run started from. Put its own back; or move it "
            "away, and the training command copies model.pretrained again."
        )
    return None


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
    return HuggingFaceModel(task, card.model, base_of(adapter, thoroughly=False), adapter)


def whole_model(files: ModelFiles) -> Pretrained:
    """An adapter is merged into its base, in the cache."""
    return _merged_peft(PeftAdapter.open(files)) if files.is_adapter else Pretrained.of(files)


def base_of(adapter: Adapter, thoroughly: bool = True) -> Pretrained:
    """The model that it was trained on. Unless `thoroughly`, that is known by a sample."""
    # The adapter names a local base by an absolute path, which goes stale when the run is moved.
    beside, named = RunDir(adapter.folder.absolute().parent).base, Path(adapter.base_name)
    own = ModelFiles(str(adapter.folder), adapter.folder, None)
    folders = [named, beside] if _is_copied_from(named.parent, adapter) else [beside, named]
    is_cached = is_copy_of(beside.resolve().parent, named.parent)
    if is_cached or beside.resolve() == named.resolve():
        folders = [beside]
    folders = [each for each in folders if not adapter.base_revision and (each / CONFIG).is_file()]
    for place in [*map(str, folders)] or [adapter.base_name]:
        try:
            base = Pretrained.open(place, adapter.base_revision)
            if is_base_of(adapter, base, thoroughly):
                if is_cached:  # An export must name the one that lasts.
                    base = replace(base, files=replace(base.files, name=adapter.base_name))
                return base if place == str(beside) else base.with_tokenizer_of(own)
        except UserError:  # An unrelated folder may hold anything.
            if len(folders) < 2:
                raise
    found = " or ".join(map(str, folders)) or named
    raise UserError(
        f"{adapter.folder} was trained on other weights than {found} now holds. Put its base "
        f"back, or correct the path in its {ADAPTER_CONFIG}."
    )


def _is_copied_from(run: Path, adapter: Adapter) -> bool:
    """Format 1 recorded nothing of its base, but the run that it names may still be there."""
    home, theirs = RunDir(adapter.folder.absolute().parent), RunDir(run).model / ADAPTER_WEIGHTS
    if (home.has_record and home.model == adapter.folder.absolute()) or not theirs.is_file():
        return False
    return filecmp.cmp(theirs, adapter.folder / ADAPTER_WEIGHTS)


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
