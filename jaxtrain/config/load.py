"""From a file, a dict and `--set` overrides to a checked Config, with its defaults filled in."""

import logging
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jaxtrain.config.model import BUILT_IN_OPTIONS
from jaxtrain.config.schema import Config
from jaxtrain.config.section import Section
from jaxtrain.config.yaml_text import parse_yaml, read_yaml
from jaxtrain.errors import UserError, did_you_mean
from jaxtrain.passwords import without_passwords

logger = logging.getLogger(__name__)

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

_REPLACES = {
    "training.batch_size": "per_device_batch_size",
    "training.per_device_batch_size": "batch_size",
}
_EXAMPLES = {
    "output": "output: runs/first",
    "model": "model: {name: mlp}",
    "data": "data: {train: my_file.csv}",
    "data.train": "train: my_file.csv",
}
_FROM_SCRATCH = {"learning_rate": 1e-3, "schedule": "constant", "clip_norm": None}
_FINE_TUNING = {"learning_rate": 5e-5, "schedule": "linear", "clip_norm": 1.0}
_LORA = _FINE_TUNING | {"learning_rate": 2e-4}


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """Reads `source`, sets each dotted key in `overrides`, and checks the result."""
    tree = read_tree(source)
    for key, value in (overrides or {}).items():
        tree = with_value(tree, key.split("."), value)
        if key in _REPLACES and value is not None:
            tree["training"].pop(_REPLACES[key], None)
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise UserError(_explain(error, _place(source), overrides or {})) from None
    lengths = {"training.epochs", "training.steps"} & {*(overrides or ())}
    if config.training.steps and lengths == {"training.epochs"}:
        logger.warning(
            "training.epochs has no effect, as the config has training.steps. Set that to null."
        )
    return config


def read_tree(source: ConfigSource) -> Mapping[str, Any]:
    """The keys that `source` gives, unchecked."""
    if isinstance(source, Config):
        return source.model_dump(exclude_unset=True)
    tree = read_yaml(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else source
    if not isinstance(tree, Mapping):
        raise UserError(
            f"{_place(source)} must hold keys and values, such as `output: runs/first`."
        )
    return tree


def _place(source: ConfigSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The config"


def parse_overrides(settings: Sequence[str], flag: str = "--set") -> dict[str, Any]:
    """`KEY=VALUE` strings, where VALUE is YAML."""
    overrides: dict[str, Any] = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        key = key.strip()
        if not equals or not all(key.split(".")):
            value = "[3,5]" if flag == "--try" else "5"
            raise UserError(f"{flag} {setting}: write KEY=VALUE, such as training.epochs={value}.")
        overrides.pop(key, None)  # The last one given applies last.
        # YAML has its own uses for the star of a glob, and for a lone mark such as `,` or `|`.
        is_mark = len(value) == 1 and not value.isalnum() and value != "~"
        is_prefix = key == "data.prefix" and value.rstrip().endswith(":")  # Not a mapping.
        is_text = value.startswith("*") or is_mark or is_prefix
        overrides[key] = value if is_text else parse_yaml(value, f"{flag} {key}")
    return overrides


def sections(
    section: type[Section] = Config, prefix: str = ""
) -> Iterator[tuple[str, type[Section]]]:
    """Every section of the schema, with the prefix of its keys."""
    yield prefix, section
    for name, field in section.model_fields.items():
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from sections(kind, f"{prefix}{name}.")


def with_value(tree: Any, path: list[str], value: Any) -> Any:
    """A copy of nested mappings, with `value` at `path`."""
    if not path:
        return value
    branch = dict(tree) if isinstance(tree, Mapping) else {}
    return branch | {path[0]: with_value(branch.get(path[0]), path[1:], value)}


def _explain(error: ValidationError, place: str, overrides: Mapping[str, Any]) -> str:
    keys = [prefix + name for prefix, section in sections() for name in section.model_fields]
    by_key: dict[str, list[Any]] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        if problem["type"] != "extra_forbidden":
            # pydantic adds the member of a union, or the index in a list, to the path.
            while parts and ".".join(parts) not in keys:
                parts.pop()
        by_key.setdefault(".".join(parts), []).append(problem)
    lines = [_explain_key(key, problems, keys) for key, problems in by_key.items()]
    if place != "The config" and by_key.keys() <= overrides.keys():
        place = f"{place}, as overridden"
    if len(lines) == 1:
        return f"{place}: {lines[0]}"
    return "\n  ".join([f"{place} has {len(lines)} problems:", *lines[:10]])


def _explain_key(key: str, problems: list[Any], keys: list[str]) -> str:
    kind, value = problems[0]["type"], problems[0]["input"]
    if kind == "extra_forbidden":
        return f"unknown key {key}. {_nearest_key(key, keys)}"
    if kind == "missing" and len(problems[0]["loc"]) == key.count(".") + 1:
        example = f", such as `{_EXAMPLES[key]}`" if key in _EXAMPLES else ""
        return f"{key} is missing. Add it{example}."
    shown = f"{without_passwords(repr(value)):.60}"
    if kind == "model_type":
        inner = [k.removeprefix(f"{key}.") for k in keys if k.rpartition(".")[0] == key]
        return f"{key} is {shown}, but it takes keys of its own: {', '.join(inner)}."
    ours = [p["msg"].removeprefix("Value error, ") for p in problems if p["type"] == "value_error"]
    if ours and isinstance(value, Mapping):
        return f"{key}: {ours[0]}." if key else f"{ours[0]}."
    wanted = dict.fromkeys(
        re.sub(r"^(\w+) should have", lambda kind: f"a {kind[1].lower()} of", p["msg"])
        .removeprefix("Input should be ")
        .split(", unable")[0]
        for p in problems
        if p["type"] != "value_error"
    )
    advice = [f"it should be {' or '.join(wanted)}"] if wanted else []
    return f"{key} is {shown}: {'; or '.join(advice + ours[:1])}."


def _nearest_key(key: str, keys: list[str]) -> str:
    section, _, name = key.rpartition(".")
    elsewhere = [k for k in keys if k.rpartition(".")[2] == name or k == name]
    if elsewhere:
        return f"It belongs at {' or '.join(elsewhere)}, indented under its section."
    siblings = [k.rpartition(".")[2] for k in keys if k.rpartition(".")[0] == section]
    return did_you_mean(name, siblings)


def resolve(config: Config, device_count: int) -> Config:
    """With the defaults that depend on other settings, or on the machine."""
    tree = config.model_dump()
    is_fine_tuned = config.model.pretrained and config.model.freeze != "backbone"
    defaults = _LORA if config.model.lora else _FINE_TUNING if is_fine_tuned else _FROM_SCRATCH
    for key, default in defaults.items():
        # `clip_norm: null` is a choice: it turns clipping off.
        chosen = key == "clip_norm" and key in config.optimizer.model_fields_set
        if tree["optimizer"][key] is None and not chosen:
            tree["optimizer"][key] = default
    for key in BUILT_IN_OPTIONS.get(config.model.name or "", {}):
        tree["model"][key] = config.model.option(key)
    training = tree["training"]
    if per_device := training.pop("per_device_batch_size"):
        training["batch_size"] = per_device * device_count
    training["batch_size"] = training["batch_size"] or 32
    return Config.model_validate(tree)
