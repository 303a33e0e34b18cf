"""Compares what a run is made of with what is at hand, by content: its data, base and code.

Training asks before it writes anything, and loading before it reads a weight.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

from jaxtrain.checkpoints.checksums import checksum_of_path
from jaxtrain.errors import UserError, first_line
from jaxtrain.hf.adapter import Adapter
from jaxtrain.hf.files import CONFIG
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.loading.model import Model
from jaxtrain.loading.own_code import OwnCode
from jaxtrain.loading.source import ModelSource, sample_weights
from jaxtrain.run_dir.formats import Fingerprint, ModelCard, RunRecord
from jaxtrain.tasks.task import Task

logger = logging.getLogger(__name__)

_PARTS = {
    "model": "your model",
    "loss": "your loss",
    "training": "in training, your model or loss",
    "frozen": "what makes your model's frozen weights",
    "optimizer": "your optimiser",
}


def data_changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    changes = {(False, True): "added", (True, False): "removed", (True, True): "has other content"}
    return [
        f"data.{split}: {changes[split in before, split in after]}"
        for split in before | after
        if before.get(split) != after.get(split)
    ]


def is_start_of(first: RunRecord, source: ModelSource, is_own_copy: bool = False) -> bool:
    """Whether a run started from these weights. Its own copy is sealed, so a sample will do."""
    if is_own_copy:
        return first.base_sample in (None, source.base_sample())
    if first.revision:
        return source.revision == first.revision
    return source.base_identity() == first.base


def is_base_of(adapter: Adapter, base: Pretrained, thoroughly: bool) -> bool:
    """Whether it was trained on `base`. Only `thoroughly` is every byte read."""
    sample = ModelCard.read(adapter.folder).base_sample
    if sample is None or not base.is_local:  # Format 1 has none, and a commit cannot change.
        return True
    files = base.files.weight_files()
    if sample != sample_weights(files, base.files.folder / CONFIG):
        return False
    if not (thoroughly and adapter.base_weights):
        return True
    return [each.crc32 for each in map(checksum_of_path, files) if each] == adapter.base_weights


def code_changes(before: Mapping[str, Fingerprint], code: OwnCode) -> list[str]:
    """Only the first, since a change in the model shows in the loss too."""
    for name, part in _PARTS.items():
        if name not in before:
            continue
        was, probe = before[name], code.probes.get(name)
        if error := code.failures.get(name):
            return [f"{part} fails, and did not then ({first_line(error)})"]
        if probe is None:
            continue
        if (is_same := probe.matches(was)) is None:
            logger.warning(
                "Cannot tell whether %s is as it was under %s: it is too large to try on the CPU, "
                "or does not run there. It is taken to be.",
                *(part, was.setup),
            )
        elif not is_same:
            if probe.fingerprint.arrays == was.arrays:
                return [f"{part} computes something else"]
            naming = " (a weight is named by its attribute; in Linen, by its class or name=)"
            return [f"{part} has arrays of other names or shapes{naming * (name != 'optimizer')}"]
    return []


def optimizer_changes(first: RunRecord, is_own: bool) -> list[str]:
    if first.has_own_optimizer == is_own:
        return []
    if is_own:
        return ["optimizer=: the run has a built-in optimiser, and your own is given"]
    return ["optimizer=: the run has an optimiser of your own, and none is given"]


def check_saved_code(folder: Path, card: ModelCard, model: Model, task: Task) -> None:
    """What only training runs has no part in a saved model's answers."""
    if not (before := {name: was for name, was in card.code.items() if name in ("model", "loss")}):
        return
    rows = next(iter(before.values())).rows
    if changes := code_changes(before, OwnCode.of(model, task, rows, before)):
        raise UserError(
            f"{folder} was trained with other code: {changes[0]}. Pass the code as it was, or "
            "train again with restart=True (--restart). To keep these weights, name this folder "
            "in a new run's model.pretrained."
        )
