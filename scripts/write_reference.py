"""Writes docs/config.md and docs/config.schema.json. Run it after changing the schema."""

import json
from pathlib import Path
from typing import Any

from jaxtrain.config.load import load_config, resolve
from jaxtrain.config.model import BUILT_IN_OPTIONS
from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import Config

DOCS = Path(__file__).resolve().parents[1] / "docs"

_INTRODUCTION = """\
<!-- scripts/write_reference.py writes this page from jaxtrain/config/. Edit those instead. -->

# Config reference

Only `output`, `model` and `data.train` are required:

```yaml
output: runs/digits
model: {name: mlp}
data: {train: sklearn:digits}
```

An unknown key is an error. Relative paths start from the working folder. `1e-3` is a number, while
`no` and `007` stay as typed. `--set KEY=VALUE` overrides a dotted key, and `configs/` has examples.

Editors that use the YAML language server complete and check keys when a file starts with
`# yaml-language-server: $schema=PATH`, where `PATH` leads to
[config.schema.json](config.schema.json). That schema wants a list of one to be written as a list;
jaxtrain also takes the bare item.
"""
_PAGES = {
    "model": "[Hugging Face models](hugging-face.md) and [Freezing](training.md#freezing)",
    "data": "[Data sources](sources.md) and [From data to examples](data.md)",
    "optimizer": "[Training](training.md#optimisers-and-schedules)",
    "training": "[Training](training.md)",
    "generation": "[Generating text](generation.md)",
    "hardware": "[Hardware](hardware.md)",
    "checkpoint": "[Checkpoints](checkpoints.md)",
    "logging": "[Progress, logs and reports](reports.md)",
}
_KINDS_OF_RUN = {
    "From scratch": {"name": "mlp"},
    "Head only": {"pretrained": "base", "freeze": "backbone"},
    "Fine-tuning": {"pretrained": "base"},
    "LoRA": {"pretrained": "base", "lora": {}},
}
_TYPES = {"string": "text", "integer": "integer", "number": "number", "boolean": "`true`, `false`"}
_BOUNDS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}


def files() -> dict[str, str]:
    """Each generated file's name and text."""
    schema = Config.model_json_schema()
    for_editors = {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
    return {
        "config.md": _page(schema),
        "config.schema.json": json.dumps(for_editors, indent=2) + "\n",
    }


def _page(schema: dict[str, Any]) -> str:
    notes = {
        "model": ["Give one of `name`, `pretrained` and `factory`.\n", _built_in_models()],
        "optimizer": ["Three defaults depend on the kind of run.\n", _optimizer_defaults()],
    }
    header, sections = ["Key", "Takes", "Default", "Meaning"], schema["$defs"]
    parts = [_INTRODUCTION, _table(header, _key_rows("", schema, sections))]
    for name, pages in _PAGES.items():
        rows = _key_rows(f"{name}.", _section(schema["properties"][name], sections), sections)
        parts += [f"## {name}\n", f"See {pages}.\n", _table(header, rows), *notes.get(name, ())]
    return "\n".join(parts)


def _key_rows(prefix: str, section: dict[str, Any], sections: dict[str, Any]) -> list[list[str]]:
    rows, keys = [], section["properties"]
    for name in sorted(keys, key=lambda name: name in ReadOptions.model_fields):
        key = keys[name]
        if prefix + name in _PAGES:  # It has a heading of its own.
            continue
        default = "" if key.get("default") is None else _code(key["default"])
        default = "required" if name in section.get("required", ()) else default
        meaning = " ".join(key["description"].split())
        rows.append([f"`{prefix}{name}`", _takes(key), default, meaning])
        if inner := _section(key, sections):
            rows += _key_rows(f"{prefix}{name}.", inner, sections)
    return rows


def _section(key: dict[str, Any], sections: dict[str, Any]) -> dict[str, Any]:
    """The section that a key holds, if it holds one."""
    reference = key.get("anyOf", [key])[0].get("$ref", "")
    return sections.get(reference.rpartition("/")[2], {})


def _takes(key: dict[str, Any]) -> str:
    if "anyOf" in key:
        return ", or ".join(_takes(kind) for kind in key["anyOf"] if kind.get("type") != "null")
    if "$ref" in key:
        return "the keys below"
    if "enum" in key or "const" in key:
        return ", ".join(map(_code, key.get("enum") or [key["const"]]))
    if "prefixItems" in key:
        return f"list of {len(key['prefixItems'])}: {_takes(key['prefixItems'][0])}"
    if key["type"] == "array":
        return f"list of {_takes(key['items'])}"
    if key["type"] == "object":
        return f"map to {_takes(key['additionalProperties'])}"
    bounds = [f"{sign} {key[word]:,}" for word, sign in _BOUNDS.items() if word in key]
    return " ".join([_TYPES[key["type"]], " and ".join(bounds)]).strip()


def _built_in_models() -> str:
    rows = [
        [f"`{name}`", ", ".join(f"`{k}: {json.dumps(v)}`" for k, v in options.items()) or "none"]
        for name, options in BUILT_IN_OPTIONS.items()
    ]
    return _table(["Built-in model", "Options, with their defaults"], rows)


def _optimizer_defaults() -> str:
    trees = ({"output": "run", "model": m, "data": {"train": "x"}} for m in _KINDS_OF_RUN.values())
    chosen = [resolve(load_config(tree), device_count=1).optimizer for tree in trees]
    rows = [
        [f"`optimizer.{key}`", *(_code(getattr(optimizer, key)) for optimizer in chosen)]
        for key in ("learning_rate", "schedule", "clip_norm")
    ]
    return _table(["Key", *_KINDS_OF_RUN], rows)


def _code(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) + "\n"


if __name__ == "__main__":
    for name, text in files().items():
        (DOCS / name).write_text(text, encoding="utf-8")
