"""Folders that transformers loads."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.hf import files
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.settings import without
from jaxtrain.hf.tensors import Tensor, write_tensors
from jaxtrain.hf.tokenizer import is_mislabelled


def save_model(
    base: Pretrained,
    folder: Path,
    weights: Mapping[str, Tensor | np.ndarray],
    head: str,
    labels: Sequence[object] | None = None,
    problem_type: str | None = None,
) -> None:
    """Writes a whole model. Paths that `weights` leaves out are copied from the base."""
    given = {path: Tensor.of(array) for path, array in weights.items()}
    config = base.family.with_head(base.config, head, labels, problem_type)
    write_model(base, folder, base.state_dict.save(head, given), config)


def write_model(
    base: Pretrained, folder: Path, tensors: Mapping[str, Tensor], config: dict[str, Any]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / files.WEIGHTS, tensors)
    write_preprocessor(base, folder)
    config = base.at_resolution(config)
    # transformers casts every tensor to this type, so it must not round the trained ones.
    floats = {tensor.dtype.name for tensor in tensors.values() if "float" in tensor.dtype.name}
    dtype = floats.pop() if len(floats) == 1 else "float32"
    typed = {
        key: without(value, ["torch_dtype"]) | {"dtype": dtype}
        for key, value in config.items()
        if isinstance(value, dict) and value.keys() & {"dtype", "torch_dtype"}
    }  # Each part of a multimodal model may name its own.
    files.write_json(folder / files.CONFIG, {**config, **typed, "dtype": dtype})


def write_preprocessor(base: Pretrained, folder: Path) -> None:
    """The tokenizer, image processor or feature extractor, and the settings for generation."""
    if base.family.image_processor(base.config):  # Its config.json holds all that.
        return
    if base.family.modality == "image":
        files.write_json(folder / files.IMAGE_PROCESSOR, base.image_processor)
        return
    _copy(_text_files(base), folder)
    if base.family.modality == "audio":
        files.write_json(folder / files.IMAGE_PROCESSOR, base.feature_extractor())
        if not base.tokenizer_source.tokenizer_files():  # A classifier may have none.
            return
    # An adapter's folder has no config.json for AutoTokenizer to tell the class from.
    named = {"tokenizer_class": base.config.get("tokenizer_class") or base.family.processor}
    stored = base.tokenizer_source.optional_json(files.TOKENIZER_CONFIG)
    if is_mislabelled(base.tokenizer_source):
        stored["tokenizer_class"] = "TokenizersBackend"
    files.write_json(folder / files.TOKENIZER_CONFIG, named | stored)


def fetch_base(base: Pretrained) -> None:
    """Downloads all that saving reads, so that a trained model never waits on the network."""
    base.files.weight_files()
    if base.family.modality == "image":
        base.files.fetch([files.IMAGE_PROCESSOR])
    else:
        _text_files(base)


def copy_base(base: Pretrained, folder: Path) -> None:
    """Copies the files that a run needs."""
    _copy(base.files.weight_files() + base.files.fetch([files.CONFIG, files.WEIGHT_INDEX]), folder)
    write_preprocessor(base, folder)


def _text_files(base: Pretrained) -> list[Path]:
    for_images = files.MULTIMODAL_PROCESSOR if base.family.text_config else []
    others = base.files.fetch([files.GENERATION_CONFIG, *for_images])
    return base.tokenizer_source.tokenizer_files() + others


def _copy(sources: Sequence[Path], folder: Path) -> None:
    for source in sources:
        shutil.copyfile(source, folder / source.name)
