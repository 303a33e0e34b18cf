"""Refuses a command that would turn a run into another, or set it apart from its siblings.

Siblings are the other folds, or runs of a sweep, by folder.
"""

from collections.abc import Mapping
from operator import attrgetter

from jaxtrain.config.changes import differences, with_first_defaults
from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import Config
from jaxtrain.data.recipe import SPLITS
from jaxtrain.errors import UserError
from jaxtrain.loading.find import find_source
from jaxtrain.loading.identity import data_changes, is_start_of, optimizer_changes
from jaxtrain.loading.own import Build
from jaxtrain.loading.source import ModelSource
from jaxtrain.run_dir.formats import RunRecord


def same_settings(
    asked: Config,
    first: RunRecord,
    device_count: int,
    place: str,
    factory: Build | None,
    optimizer: object,
) -> Config:
    """`asked`, with the defaults that the run started with."""
    config = with_first_defaults(asked, first.config, first.given, device_count)
    if changes := differences(first.config, config) or optimizer_changes(first, bool(optimizer)):
        raise refusal(place, changes)
    named, named_first = config.model.pretrained, first.config.model.pretrained
    if named != named_first:
        source = find_source(config, factory, rounding=first.rounding)
        if not is_start_of(first, source):
            raise refusal(place, [f"model.pretrained: {named_first!r} -> {named!r}"])
    return config


def refuse_shorter(place: str, before: int, now: int) -> None:
    if now < before:
        lengths = f"{before} steps -> {now}"
        raise refusal(place, [f"training.epochs or steps: {lengths}; a run can only grow"])


def first_device_count(siblings: Mapping[str, RunRecord]) -> int | None:
    """The devices by which they multiplied `per_device_batch_size`."""
    for record in siblings.values():
        if each := record.given.get("training.per_device_batch_size"):
            return record.config.training.batch_size // each
    return None


def source_beside(
    config: Config, factory: Build | None, siblings: Mapping[str, RunRecord]
) -> ModelSource:
    named = attrgetter("model.pretrained", "model.revision")
    for place, first in siblings.items():
        if config.model.pretrained and named(first.config) == named(config):
            source = theirs = find_source(config, factory, revision=first.revision)
            if first.config.model.lora != config.model.lora:  # That decides if an adapter merges.
                theirs = find_source(first.config, factory, revision=first.revision)
            if first.base and not is_start_of(first, theirs):
                change = f"model.pretrained: the files in {config.model.pretrained} have changed"
                raise refusal(place, [change])
            return source
    return find_source(config, factory)


def check_data_beside(
    config: Config, siblings: Mapping[str, RunRecord], fingerprints: dict[str, str]
) -> None:
    keys = {*SPLITS, *ReadOptions.model_fields, "inputs", "target"}
    reading = config.data.model_dump(mode="json", include=keys)
    for place, first in siblings.items():
        is_read_alike = first.config.data.model_dump(mode="json", include=keys) == reading
        if is_read_alike and (changes := data_changes(first.data, fingerprints)):
            raise refusal(place, changes)


def refusal(place: str, changes: list[str]) -> UserError:
    listed = "".join(f"\n  {line}" for line in changes)
    other = "mirror" if place.startswith("checkpoint.mirror: ") else "output"
    return UserError(
        f"{place} holds a run that was started differently, so it cannot continue:{listed}"
        f"\nUndo the change, choose another {other}, or use --restart to move the old run aside."
    )
