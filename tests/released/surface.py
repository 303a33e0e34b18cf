"""Describes the public surface of whichever jaxtrain is imported, and finds what breaks it."""

import argparse
import importlib
import inspect
import json
import operator
import re
import tempfile
from pathlib import Path

import jaxtrain
from jaxtrain.cli.arguments import build_parser
from tests.released.replay import on_devices, read_lines

IN_THE_MANUAL = ["jaxtrain.hardware.sharding.keep_rows", "jaxtrain.hardware.attention.attention"]

# A range is described by which of these it takes, so that widening it counts as an addition.
_NUMBERS = [-1, 0, 1e-9, 0.5, 0.999999, 1, 2, 3, 1000, 2**32 - 1, 2**40]
_BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def breaks(released, now, place=""):
    """A line for each thing that was removed or changed, and each new thing that is required."""
    if isinstance(released, list) and isinstance(now, list):
        return [f"{place}: {item} is gone" for item in released if item not in now]
    if not (isinstance(released, dict) and isinstance(now, dict)):
        return [] if released == now else [f"{place}: {released} became {now}"]
    found = []
    for key, value in released.items():
        if key not in now:
            found.append(f"{place}/{key} is gone")
        elif (key, value) != ("required", True):
            found += breaks(value, now[key], f"{place}/{key}")
    for key in now.keys() - released.keys():
        if isinstance(now[key], dict) and now[key].get("required") is True:
            found.append(f"{place}/{key} is new and required")
    return found


def names():
    return {name: _describe(getattr(jaxtrain, name)) for name in jaxtrain.__all__}


def dotted(name):
    module, _, function = name.rpartition(".")
    return _describe(getattr(importlib.import_module(module), function))


def _describe(thing):
    if not isinstance(thing, type):
        return {"parameters": _parameters(thing)}
    if issubclass(thing, BaseException):
        return {"is a": [base.__name__ for base in thing.__mro__]}
    if thing is not jaxtrain.Run:
        return {}
    methods = inspect.getmembers(thing, inspect.isfunction)
    return {"methods": {name: _parameters(method) for name, method in methods if name[0] != "_"}}


def _parameters(function):
    found = {}
    for position, (name, given) in enumerate(inspect.signature(function).parameters.items()):
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            continue
        entry = found[name] = {"required": given.default is given.empty}
        if not entry["required"]:
            entry["default"] = repr(given.default)
        if given.kind != given.KEYWORD_ONLY:
            entry["position"] = position
        if given.kind != given.POSITIONAL_ONLY:
            entry["by name"] = True
    return found


def commands():
    [chooser] = [a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    return {name: _arguments(parser) for name, parser in chooser.choices.items()}


def _arguments(parser):
    found = {}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        entry = {
            "required": action.required,
            "values": action.nargs,
            "repeats": isinstance(action, argparse._AppendAction),
        }
        if not action.required:
            entry["default"] = repr(action.default)
        if action.choices:
            entry["choices"] = list(action.choices)
        if action.type in (int, float):
            entry["type"] = action.type.__name__
        for name in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
            found[name] = entry
    return found


def config():
    schema = jaxtrain.Config.model_json_schema()

    def alternatives(field):
        if "$ref" in field:
            return alternatives(schema["$defs"][field["$ref"].rpartition("/")[2]])
        return (
            [one for part in field["anyOf"] for one in alternatives(part)]
            if "anyOf" in field
            else [field]
        )

    def takes(field):
        for one in alternatives(field):
            kind = one.get("type")
            if "enum" in one or "const" in one:
                yield from map(json.dumps, one.get("enum") or [one["const"]])
            elif kind == "boolean":
                yield from ("true", "false")
            elif kind in ("integer", "number"):
                fitting = [n for n in _NUMBERS if kind == "number" or isinstance(n, int)]
                for bound in _BOUNDS.keys() & one.keys():
                    fitting = [n for n in fitting if _BOUNDS[bound](n, one[bound])]
                yield from map(str, fitting)
            elif kind == "array":
                items = one.get("prefixItems") or [one["items"]]
                yield from (f"list of {value}" for item in items for value in takes(item))
            elif isinstance(one.get("additionalProperties"), dict):
                yield from (f"map to {value}" for value in takes(one["additionalProperties"]))
            else:
                yield kind

    def keys(section):
        found = {}
        for name, field in section["properties"].items():
            entry = found[name] = {"required": name in section.get("required", [])}
            entry["takes"] = list(dict.fromkeys(takes(field)))
            if "default" in field:
                entry["default"] = field["default"]
            for one in alternatives(field):
                if "properties" in one:
                    entry["keys"] = keys(one)
        return found

    return keys(schema)


def dependent_defaults(root):
    """Defaults that depend on the model or the kind of run, from the page that the code writes."""
    page = Path(root, "docs", "config.md").read_text(encoding="utf-8")
    models = re.findall(r"^\| `(\w+)` \| (`\w+: .*) \|$", page, re.MULTILINE)
    rates = re.findall(r"^\| `(optimizer\.\w+)`((?: \| `[^`]+`){4})", page, re.MULTILINE)
    kinds = ("from scratch", "head only", "fine-tuning", "LoRA")
    found = {name: dict(re.findall(r"`(\w+): ([^`]+)`", options)) for name, options in models}
    for key, cells in rates:
        found[key] = dict(zip(kinds, re.findall(r"`([^`]+)`", cells), strict=True))
    return found


def outputs():
    """The keys that a new run writes. The saved runs hold those of the other tasks."""
    with tempfile.TemporaryDirectory() as folder, on_devices(1):
        run = jaxtrain.train(
            {
                "output": str(Path(folder, "run")),
                "model": {"name": "mlp", "hidden": [4]},
                "data": {"train": "sklearn:digits", "limit": 40, "validation": 0.25},
                "training": {"epochs": 1},
            }
        )
        records = read_lines(run.folder / "metrics.jsonl")
        files = sorted(path.name for path in run.folder.iterdir() if path.name[0] != ".")
        model_files = sorted(path.name for path in (run.folder / "model").iterdir())
    summary = run.summary
    sections = ("train", "validation", "parameters", "devices", "seconds")
    documented = ("precision", "sharding", "microbatch_size", "remat", "peak_bytes")
    return {
        "attributes": [name for name in dir(run) if name[0] != "_"],
        "files": files + [f"model/{name}" for name in model_files],
        "summary": sorted(summary)
        + [f"{section}.{key}" for section in sections for key in summary[section]]
        + [f"plan.{key}" for key in documented if key in summary["plan"]],
        "records": {record["split"]: sorted(record) for record in records},
        "history": sorted(run.history),
    }


def describe(root):
    return {
        "names": names(),
        "dotted": {name: dotted(name) for name in IN_THE_MANUAL},
        "commands": commands(),
        "config": config(),
        "dependent defaults": dependent_defaults(root),
        "outputs": outputs(),
    }
