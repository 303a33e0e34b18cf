"""What may differ between the command that started a run and one that continues it."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.config.load import load_config, resolve
from jaxtrain.config.schema import TEXT_METRICS, Config

# A run's length is compared in steps, and its files by their content, so these are not compared.
_FREE = (
    *("hardware.", "checkpoint.", "logging.", "output", "training.epochs", "training.steps"),
    *("data.train", "data.test", "data.images", "training.metrics", "generation."),
    "data.audio",
)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value and key != "class_weights":
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def given_settings(config: Config) -> dict[str, Any]:
    """The dotted keys that the user wrote, as against the defaults."""
    return flatten(config.model_dump(mode="json", exclude_unset=True))


def with_first_defaults(
    config: Config, started: Config, first_given: Mapping[str, Any], device_count: int
) -> Config:
    """Resolves `config`, taking each default that still applies from the run as it was started."""
    given, resolved = given_settings(config), resolve(config, device_count)
    now = flatten(resolved.model_dump())
    kept = {
        key: value
        for key, value in flatten(started.model_dump()).items()
        if key in now and key not in given and key not in first_given and not key.startswith(_FREE)
    }
    per_device = "training.per_device_batch_size"
    kept.pop("training.batch_size", None)
    same_request = all(
        given.get(k) == first_given.get(k) for k in (per_device, "training.batch_size")
    )
    if same_request:
        kept["training.batch_size"] = started.training.batch_size
    if (config.model.name, config.optimizer.name) != (started.model.name, started.optimizer.name):
        return resolved  # Those defaults belong to another model or optimiser.
    return load_config(resolved, {key: value for key, value in kept.items() if value != now[key]})


def differences(started: Config, now: Config) -> list[str]:
    """A line for each change that would make the run another one."""
    before, after = fixed_settings(started), fixed_settings(now)
    return [
        f"{key}: {before.get(key)!r} -> {after.get(key)!r}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def fixed_settings(config: Config) -> dict[str, Any]:
    flat = flatten(config.model_dump(mode="json"))
    for key in ("data.validation", "model.pretrained", "model.factory"):
        if isinstance(flat[key], str):
            flat[key] = "(given)"  # These can move or be renamed; their content is compared.
    monitor = config.training.monitor  # Its values must stay comparable.
    feeds = ["generation.max_new_tokens", "generation.beams"] if monitor in TEXT_METRICS else []
    feeds += ["generation.answer_pattern"] if monitor == "exact_match" else []
    return {key: flat[key] for key in flat if key in feeds or not key.startswith(_FREE)}
