"""Folders that transformers loads."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.hf import files
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.tensors import Tensor, write_tensors
from jaxtrain.hf.tokenizer import is_mislabelled

_OF_THE_OLD_HEAD = {"id2label", "label2id", "num_labels", "_num_labels", "problem_type"}
_OF_THE_OLD_FILES = {"_name_or_path", "torch_dtype", "finetuning_task"}


def save_model(
    base: Pretrained,
    folder: Path,
    weights: Mapping[str, np.ndarray],
    task: str,
    labels: Sequence[object] | None = None,
    multi_label: bool = False,
) -> None:
    """Writes a whole model. Paths that `weights` leaves out are copied from the base as they are.

    `labels` names each output: the classes, or the target columns of a regression.
    """
    given = {path: Tensor.of(array) for path, array in weights.items()}
    config = task_config(base, task, labels, multi_label)
    write_model(base, folder, base.checkpoint.save(task, given), config)


def write_model(
    base: Pretrained, folder: Path, tensors: Mapping[str, Tensor], config: dict[str, Any]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / files.WEIGHTS, tensors)
    write_preprocessor(base, folder)
    # transformers casts every tensor to this type, so it must not round the trained ones.
    floats = {tensor.dtype.name for tensor in tensors.values() if "float" in tensor.dtype.name}
    dtype = floats.pop() if len(floats) == 1 else "float32"
    files.write_json(folder / files.CONFIG, {**config, "dtype": dtype})


def task_config(
    base: Pretrained, task: str, labels: Sequence[object] | None, multi_label: bool
) -> dict[str, Any]:
    """The base's config.json, changed to describe the new head."""
    stale = _OF_THE_OLD_HEAD | _OF_THE_OLD_FILES
    config = {key: value for key, value in base.config.items() if key not in stale}
    config["architectures"] = [base.architecture(task)]
    if labels is not None:
        config["id2label"] = {str(index): str(label) for index, label in enumerate(labels)}
        config["label2id"] = {str(label): index for index, label in enumerate(labels)}
    if task == "regression":
        config["problem_type"] = "regression"
    elif task == "classification":
        config["problem_type"] = f"{'multi' if multi_label else 'single'}_label_classification"
    return config


def write_preprocessor(base: Pretrained, folder: Path) -> None:
    """The tokenizer or the image processor, and the settings for generation."""
    if base.reads_images:
        files.write_json(folder / files.IMAGE_PROCESSOR, base.image_processor)
        return
    _copy(_text_files(base), folder)
    # An adapter's folder has no config.json for AutoTokenizer to tell the class from.
    named = {"tokenizer_class": base.config.get("tokenizer_class") or base.family.preprocessor}
    stored = base.files.optional_json(files.TOKENIZER_CONFIG)
    if is_mislabelled(base.files):
        stored["tokenizer_class"] = "TokenizersBackend"
    files.write_json(folder / files.TOKENIZER_CONFIG, named | stored)


def fetch_base(base: Pretrained) -> None:
    """Downloads all that saving reads, so that a trained model never waits on the network."""
    base.files.weight_files()
    if base.reads_images:
        base.files.fetch([files.IMAGE_PROCESSOR])
    else:
        _text_files(base)


def copy_base(base: Pretrained, folder: Path) -> Pretrained:
    """Copies the files that a run needs, unless `folder` has them, and opens the copy."""
    if not folder.exists():
        unfinished = folder.with_name(folder.name + ".partial")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        needed = base.files.weight_files() + base.files.fetch([files.CONFIG, files.WEIGHT_INDEX])
        _copy(needed, unfinished)
        write_preprocessor(base, unfinished)
        unfinished.rename(folder)
    return Pretrained.open(folder)


def _text_files(base: Pretrained) -> list[Path]:
    return base.files.tokenizer_files() + base.files.fetch([files.GENERATION_CONFIG])


def _copy(sources: Sequence[Path], folder: Path) -> None:
    for source in sources:
        if source.parent.resolve() != folder.resolve():
            shutil.copyfile(source, folder / source.name)
