"""timm's config.json, which also holds the labels and says how pictures are prepared."""

from collections.abc import Collection, Sequence
from typing import Any

from jaxtrain.data.encoders.image_processor import TIMM
from jaxtrain.errors import UserError
from jaxtrain.hf.settings import Settings, not_implemented

DROPOUTS = ("drop_rate", "drop_path_rate")

_OF_THE_OLD_HEAD = ("label_names", "label_descriptions", "label_offset", "problem_type")
_OF_THE_OLD_SIZE = ("test_input_size", "test_crop_pct", "test_pool_size", "pool_size")
_IN_TRANSFORMERS = {
    "dinov2": "facebook/dinov2-small",
    "convnext": "facebook/convnext-tiny-224",
    "vit_": "google/vit-base-patch16-224",
}


def architecture(config: Settings) -> str | None:
    """Such as `resnet18`. None if the config is not timm's."""
    is_timms = "model_type" not in config and isinstance(config.get("architecture"), str)
    return config["architecture"] if is_timms else None


def refusal(name: str, architecture: str, implemented: Collection[str]) -> UserError:
    nearest = [model for word, model in _IN_TRANSFORMERS.items() if word in architecture]
    advice = f"Use {nearest[0]}, or one of timm's" if nearest else "Choose one of timm's"
    return UserError(
        f"model.pretrained: {name} is timm's {architecture}, which jaxtrain does not implement. "
        f"{advice} ResNets, such as timm/resnet50.a1_in1k: {', '.join(implemented)}."
    )


def model_arguments(settings: Settings, implemented: Collection[str]) -> dict[str, Any]:
    """What timm passes to the architecture's function, with the rates of `model.dropout`."""
    given = {"in_chans": image_processor(settings)["input_size"][0], "global_pool": "avg"}
    given |= {key: settings[key] for key in settings.keys() & {"global_pool"}}
    given |= settings.get("model_args") or {}
    for key in given.keys() - {"in_chans", "global_pool", "num_classes", *implemented}:
        raise not_implemented(f"model_args.{key}", given[key], ", ".join(implemented))
    if given["global_pool"] != "avg":
        raise not_implemented("global_pool", given["global_pool"], "'avg'")
    return given | {key: settings[key] for key in settings.keys() & DROPOUTS}


def labels(config: Settings) -> list[str] | None:
    """Classes without names have their numbers. timm keeps ImageNet's in its own package."""
    described = {**config["pretrained_cfg"], **config}
    names = described.get("label_names") or {}
    names = dict(enumerate(names)) if isinstance(names, list) else names
    named = {str(index): str(name) for index, name in names.items()}
    numbers = map(str, range(described.get("num_classes", 1000)))
    return [named.get(number, number) for number in numbers] or None


def image_processor(config: Settings) -> dict[str, Any]:
    """`pretrained_cfg`, in the place of a preprocessor_config.json."""
    given = {
        key: value for key, value in dict(config["pretrained_cfg"]).items() if value is not None
    }
    channels, *sides = given.get("input_size", (3, 224, 224))
    channels = dict(config.get("model_args") or {}).get("in_chans", channels)
    return given | {"input_size": [channels, *sides], "image_processor_type": TIMM}


def with_head(
    config: Settings, names: Sequence[object] | None, problem_type: str | None
) -> dict[str, Any]:
    if names is None:
        return dict(config)
    count, new = {"num_classes": len(names)}, _without(config, _OF_THE_OLD_HEAD)
    new |= count | {"label_names": [str(name) for name in names]}
    new["pretrained_cfg"] = _without(config["pretrained_cfg"], _OF_THE_OLD_HEAD) | count
    if "num_classes" in (config.get("model_args") or {}):
        new["model_args"] = config["model_args"] | count
    return new | ({"problem_type": problem_type} if problem_type else {})


def with_resolution(config: Settings, size: tuple[int, int]) -> dict[str, Any]:
    input_size = [image_processor(config)["input_size"][0], *size]
    described = _without(config["pretrained_cfg"], _OF_THE_OLD_SIZE) | {"input_size": input_size}
    return {**config, "pretrained_cfg": described}


def _without(settings: Settings, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
