"""YAML as people mean it: `1e-3` is a number, and `no`, `007` and `2026-01-01` stay as typed."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from jaxtrain.config.decoding import detect_encoding, warn_of_cp1252
from jaxtrain.errors import UserError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
"""After aliases are expanded. A few nested aliases can otherwise fill the memory."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


# A scalar that would not survive being a number (007, 1.10) stays text. The schema still turns it
# into a number where it wants one.
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"0|-?[1-9][0-9]{0,30}",
    "float": r"-?(0|[1-9][0-9]*)\.([0-9]*[1-9]|0)|-?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"Cannot read the config {path}: {error.strerror}. Check the path."
        ) from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is over 1 MB, the limit for a config. Is it a data file?")
    encoding = detect_encoding(raw)
    text = raw.decode(encoding or "utf_8", "replace")
    # Comments may be in any encoding, since nothing reads them.
    if not encoding and "\ufffd" in re.sub(r"(?<!\S)#.*", "", text):
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if encoding == "cp1252":
        warn_of_cp1252(path, raw, "save it as UTF-8")
    # Text pasted from a web page is often indented with no-break spaces.
    text = re.sub(r"(?m)(^|:)[ \xa0]+", lambda match: match[0].replace("\xa0", " "), text)
    return parse_yaml(text, str(path))


def parse_yaml(text: str, place: str) -> Any:
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        _check_size_and_keys(node, place)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        source = "".join(text.splitlines()[line : line + 1])
        fix = "Use spaces, not tabs." if "\t" in source else "Check the indentation and quotes."
        raise UserError(f"{place}, line {line + 1}: {error.problem}. {fix}") from None
    except UserError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError, KeyError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{place} is not YAML that can be read: {cause}.") from None


def _check_size_and_keys(root: yaml.Node, place: str) -> None:
    waiting, seen = [root], 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.SequenceNode):
            children = node.value
        elif isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node, place)
            children = [part for pair in node.value for part in pair]
        else:
            continue
        seen += len(children)
        if seen > MAX_VALUES:
            raise UserError(f"{place} expands to over {MAX_VALUES:,} values. Use fewer aliases.")
        waiting += children


def _refuse_repeated_keys(node: yaml.MappingNode, place: str) -> None:
    keys = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            continue
        if key.value in keys:
            line = key.start_mark.line + 1
            raise UserError(f"{place}, line {line}: {key.value!r} is given twice. Keep one.")
        keys.add(key.value)
