"""Reads a checkpoint's `preprocessor_config.json` as transformers' Pillow back end does."""

from typing import Any

import numpy as np

from jaxtrain.errors import UserError

_SHARED = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_DEFAULTS = {
    "ViT": _SHARED | {"size": 224, "resample": 2},
    "ConvNext": _SHARED | {"size": 384, "resample": 3, "crop_pct": 224 / 256},
}
_HARMLESS = {"do_convert_rgb", "do_center_crop"}
_CONVNEXT_STRETCHES_FROM = 384


def processor_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `ImageInput` that does what the checkpoint's image processor does."""
    given = {key: value for key, value in config.items() if value is not None}
    family = _family(given)
    settings = _DEFAULTS[family] | given
    for key, value in given.items():
        if key.startswith("do_") and value and key not in _SHARED.keys() | _HARMLESS:
            raise _unsupported(key, value)
    resize, size = _geometry(settings, family)
    # (pixels * factor - mean) / std, rearranged into pixel units.
    factor = settings["rescale_factor"] if settings["do_rescale"] else 1.0
    mean, std = (
        (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0, 1)
    )
    channels = len(mean) if isinstance(mean, list) else 3
    return {
        "shape": (*size, channels),
        "resize": resize,
        "resample": int(settings["resample"]),
        "mean": (np.broadcast_to(mean, channels) / factor).tolist(),
        "std": (np.broadcast_to(std, channels) / factor).tolist(),
    }


def _family(config: dict[str, Any]) -> str:
    name = config.get("image_processor_type") or config.get("feature_extractor_type")
    if name is None:
        return "ConvNext" if "crop_pct" in config else "ViT"
    for family in _DEFAULTS:
        if name.startswith((f"{family}ImageProcessor", f"{family}FeatureExtractor")):
            return family
    raise _unsupported("image_processor_type", name)


def _geometry(settings: dict[str, Any], family: str) -> tuple[Any, tuple[int, int]]:
    """What a picture is resized to, and the size of the centre that is kept."""
    crop = _size(settings, "crop_size", square=True) if settings.get("do_center_crop") else None
    if isinstance(crop, int):
        raise _unsupported("crop_size", settings["crop_size"])
    if not settings["do_resize"]:
        if crop is None:
            raise _unsupported("do_resize", False)
        return None, crop
    size = _size(
        settings, "size", square=family == "ViT" and settings.get("default_to_square", True)
    )
    if family == "ConvNext" and isinstance(size, int):
        if crop not in (None, (size, size)):
            raise _unsupported("crop_size", settings["crop_size"])
        stretch = size >= _CONVNEXT_STRETCHES_FROM
        return (size, size) if stretch else int(size / settings["crop_pct"]), (size, size)
    kept = crop or size
    if family == "ConvNext" or isinstance(kept, int):
        raise _unsupported("size", settings["size"])
    return size, kept


def _size(settings: dict[str, Any], key: str, square: bool) -> tuple[int, int] | int:
    """A height and width, or a shortest edge."""
    size = settings.get(key)
    if isinstance(size, dict):
        size = {name: value for name, value in size.items() if value is not None}
    match size:
        case int():
            return (size, size) if square else size
        case [height, width] | {"height": height, "width": width}:
            return height, width
        case {"shortest_edge": edge, **others} if not others:
            return edge
    raise _unsupported(key, size)


def _unsupported(key: str, value: Any) -> UserError:
    return UserError(
        f"The model's preprocessor_config.json has {key}: {value}, which jaxtrain does not "
        "implement. Choose another model.pretrained, or a local copy without that setting."
    )
