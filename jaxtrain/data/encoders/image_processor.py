"""Reads a checkpoint's `preprocessor_config.json` as transformers' Pillow back end does, or its
`pretrained_cfg` as timm does.

Their classes take seconds to import, and give float32 where we cache uint8.
"""

from typing import Any

import numpy as np
from PIL.Image import Resampling

from jaxtrain.errors import UserError

TIMM = "timm"
"""The `image_processor_type` that marks a `pretrained_cfg`."""

_SHARED = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": _SHARED | {"size": 224, "resample": 2},
    "ConvNext": _SHARED | {"size": 384, "resample": 3, "crop_pct": 224 / 256},
    "Bit": _SHARED
    | {"size": 224, "resample": 3, "do_center_crop": True, "crop_size": 224}
    | {"image_mean": [0.48145466, 0.4578275, 0.40821073]}
    | {"image_std": [0.26862954, 0.26130258, 0.27577711]},
}
_TIMM_DEFAULTS = {
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
_HARMLESS = {"do_convert_rgb", "do_center_crop"}
_CONVNEXT_STRETCHES_FROM = 384


def processor_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `ImageInput` that does what the checkpoint's image processor does."""
    given = {key: value for key, value in config.items() if value is not None}
    if given["image_processor_type"] == TIMM:
        return _timm_settings(_TIMM_DEFAULTS | given)
    processor = _processor(given)
    settings = _DEFAULTS[processor] | given
    for key, value in given.items():
        if key.startswith("do_") and value and key not in _SHARED.keys() | _HARMLESS:
            raise _unsupported(key, value)
    resize, size = _geometry(settings, processor)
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


def resized(config: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    """The processor that gives this height and width, and keeps the same share of a picture."""
    old, (height, width) = processor_settings(config), size
    if old["shape"][:2] == size:
        return config
    if config["image_processor_type"] == TIMM:
        return config | {"input_size": [old["shape"][2], height, width]}
    processor, sides = _processor(config), {"height": height, "width": width}
    given = _DEFAULTS[processor] | {k: value for k, value in config.items() if value is not None}
    if processor == "ConvNext" and height == width and given["do_resize"]:
        return config | {"size": {"shortest_edge": height}, "do_center_crop": False}
    if old["resize"] is None:
        return config | {"crop_size": sides}
    before = np.broadcast_to(old["resize"], 2) * size / old["shape"][:2]
    outer: dict[str, int] = dict(zip(sides, map(round, before.tolist()), strict=True))
    if isinstance(old["resize"], int) and height == width:
        outer = {"shortest_edge": max(outer.values())}
    if processor == "ConvNext":  # It makes only squares.
        config = {key: value for key, value in given.items() if key != "crop_pct"}
        config["image_processor_type"] = "BitImageProcessor"
    crops = outer != sides
    return config | {"size": outer, "do_center_crop": crops, "crop_size": sides}


def _timm_settings(settings: dict[str, Any]) -> dict[str, Any]:
    channels, height, width = settings["input_size"]
    share, mode = settings["crop_pct"], settings["crop_mode"]
    is_implemented = {
        "crop_pct": isinstance(share, int | float) and 0 < share <= 1,
        "crop_mode": mode in ("center", "squash"),
        "interpolation": str(settings["interpolation"]).upper() in Resampling.__members__,
        "mean": np.size(settings["mean"]) in (1, channels),
        "std": np.size(settings["std"]) in (1, channels),
    }
    for key in (key for key in is_implemented if not is_implemented[key]):
        raise _unsupported(key, settings[key], "pretrained_cfg")
    outer = int(height / share), int(width / share)
    keeps_ratio, is_square = mode == "center", outer[0] == outer[1]
    return {
        "shape": (height, width, channels),
        "resize": outer[0] if keeps_ratio and is_square else outer,
        "covers": keeps_ratio and not is_square,
        "rounds_crop": True,
        "resample": Resampling[settings["interpolation"].upper()].value,
        "mean": (np.broadcast_to(settings["mean"], channels) * 255.0).tolist(),
        "std": (np.broadcast_to(settings["std"], channels) * 255.0).tolist(),
    }


def _processor(config: dict[str, Any]) -> str:
    name = config["image_processor_type"]
    for processor in _DEFAULTS:
        if name.startswith((f"{processor}ImageProcessor", f"{processor}FeatureExtractor")):
            return processor
    raise _unsupported("image_processor_type", name)


def _geometry(settings: dict[str, Any], processor: str) -> tuple[Any, tuple[int, int]]:
    """What a picture is resized to, and the size of the centre that is kept."""
    crop = _size(settings, "crop_size", square=True) if settings.get("do_center_crop") else None
    if isinstance(crop, int):
        raise _unsupported("crop_size", settings["crop_size"])
    if not settings["do_resize"]:
        if crop is None:
            raise _unsupported("do_resize", False)
        return None, crop
    size = _size(
        settings, "size", square=processor == "ViT" and settings.get("default_to_square", True)
    )
    if processor == "ConvNext" and isinstance(size, int):
        if crop not in (None, (size, size)):
            raise _unsupported("crop_size", settings["crop_size"])
        stretch = size >= _CONVNEXT_STRETCHES_FROM
        return (size, size) if stretch else int(size / settings["crop_pct"]), (size, size)
    kept = crop or size
    if processor == "ConvNext" or isinstance(kept, int):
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


def _unsupported(key: str, value: Any, place: str = "preprocessor_config.json") -> UserError:
    return UserError(
        f"The model's {place} has {key}: {value}, which jaxtrain does not "
        "implement. Choose another model.pretrained, or a local copy without that setting."
    )
