"""A config that is being written for a person to read, with a comment beside each choice."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import yaml

from jaxtrain.config.load import with_value
from jaxtrain.config.schema import Config

_RIVALS = [
    {"model.name", "model.pretrained", "model.factory"},
    {"model.lora", "model.freeze"},
    {"training.batch_size", "training.per_device_batch_size"},
    {"training.epochs", "training.steps"},
]


@dataclass
class Draft:
    entries: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """By a key of one or two parts: its value, and a comment."""
    notes: list[str] = field(default_factory=list)

    def set(self, key: str, value: Any, comment: str = "") -> None:
        self.entries[key] = (value, comment)

    def override(self, settings: Mapping[str, Any]) -> None:
        """By dotted keys. Also drops what would contradict them."""
        kinds = _RIVALS[0] & settings.keys()
        stays_pretrained = "model.pretrained" in kinds and "model.pretrained" in self.entries
        if kinds and not stays_pretrained:  # Another kind of model.
            self._drop(*(key for key in self.entries if key.startswith(("model.", "optimizer."))))
        if settings.get("data.folds"):
            self._drop("data.validation")
        elif settings.get("data.validation", True) in (None, 0):
            self._drop("training.early_stopping")
        for dotted, value in settings.items():
            parts = dotted.split(".")
            key = ".".join(parts[:2])
            rivals = {rival for each in _RIVALS if key in each for rival in each}
            self._drop(*rivals - {key, *settings})
            self.set(key, with_value(self.entries.get(key, [None])[0], parts[2:], value))

    def text(self) -> str:
        lines = [f"# {' '.join(note.splitlines())}" for note in self.notes]
        sections = ["", *Config.model_fields, *(key.rpartition(".")[0] for key in self.entries)]
        for section in dict.fromkeys(sections):
            keys = [key for key in self.entries if key.rpartition(".")[0] == section]
            lines += ["", f"{section}:"] if section and keys else []
            for key in keys:
                value, comment = self.entries[key]
                line = f"{'  ' if section else ''}{key.rpartition('.')[2]}: {_yaml(value)}"
                lines.append(f"{line:<30}  # {comment}" if comment else line)
        return "\n".join([*lines, ""])

    def _drop(self, *keys: str) -> None:
        self.entries = {key: entry for key, entry in self.entries.items() if key not in keys}


def by_dotted_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With `{"data": {"target": "y"}}` written as `{"data.target": "y"}`."""
    dotted: dict[str, Any] = {}
    for key, value in settings.items():
        is_section = "." not in key and isinstance(value, Mapping)
        dotted |= {f"{key}.{k}": v for k, v in value.items()} if is_section else {key: value}
    return dotted


def _yaml(value: Any) -> str:
    """A value on one line. Text is quoted unless every YAML reader would leave it alone."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    if isinstance(value, float):
        return np.format_float_positional(value)
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z/][\w./-]*", value) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**30).strip()
