"""What the manual tells people to type works."""

import json
import logging
import re
import runpy
import shutil

import pytest

from jaxtrain.cli.arguments import build_parser
from jaxtrain.config.changes import flatten
from jaxtrain.config.load import load_config, parse_overrides, read_tree, sections
from jaxtrain.config.yaml_text import parse_yaml
from tests.docs import pages
from tests.docs.pages import PAGES, ROOT
from tests.run.runs import on_devices

MINIMAL = {"output": "run", "model": {"name": "mlp"}, "data": {"train": "x", "validation": 0.2}}
KEYS = {prefix + name for prefix, section in sections() for name in section.model_fields}

each_page = pytest.mark.parametrize("page", PAGES)


def flags_by_command():
    [commands] = [action for action in build_parser()._actions if action.dest == "command"]
    return {
        name: {flag for action in parser._actions for flag in action.option_strings}
        for name, parser in commands.choices.items()
    }


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(pages.text("docs/config.schema.json"))
    return pytest.importorskip("jsonschema").Draft202012Validator(schema)


def test_the_reference_is_current():
    for name, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["files"]().items():
        assert pages.text(f"docs/{name}") == text, "Run python scripts/write_reference.py"


def test_every_key_command_and_flag_is_in_the_manual():
    reference, commands = pages.text("docs/config.md"), pages.text("docs/commands.md")
    assert not [k for k in KEYS if f"| `{k}` |" not in reference and f"## {k}\n" not in reference]
    for name, flags in flags_by_command().items():
        assert f"| `{name}" in commands
        assert not [flag for flag in flags - {"-h", "--help"} if flag not in commands]


def test_an_editor_accepts_the_shipped_configs_and_flags_mistakes(editor):
    for path in ROOT.glob("configs/*.yaml"):
        editor.validate(read_tree(path))
    assert editor.is_valid(MINIMAL)
    assert not editor.is_valid(MINIMAL | {"training": {"epoch": 3}})
    assert not editor.is_valid(MINIMAL | {"optimizer": {"name": "adamax"}})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("!python scripts/train.py --config a.yaml  # why", ["train", "--config", "a.yaml"]),
        ("A=1 python -m jaxtrain devices --json | head", ["devices", "--json"]),
        ("jaxtrain generate run --prompt 'a b'", ["generate", "run", "--prompt", "a b"]),
        ("cd jaxtrain && ls", None),
    ],
)
def test_commands_are_found_however_they_are_written(line, expected):
    assert pages.arguments(line) == expected


@each_page
def test_commands_parse_and_their_configs_load(page):
    for words in filter(None, map(pages.arguments, pages.shell_lines(page))):
        if "--help" not in words and hasattr(options := build_parser().parse_args(words), "set"):
            shipped = getattr(options, "config", "").startswith("configs/")
            changes = parse_overrides(options.set)
            if words[0] == "init" and "data.folds" in changes:  # It then writes no validation.
                changes["data.validation"] = None
            base = MINIMAL | ({"model": {}} if "model.pretrained" in changes else {})
            load_config(ROOT / options.config if shipped else base, changes)


@each_page
def test_commands_and_keys_named_in_the_text_exist(page):
    flags, headings = flags_by_command(), "|".join(key for key in KEYS if "." not in key)
    for code in pages.inline_code(page):
        if (words := pages.arguments(code)) and not words[0].startswith("-"):
            assert {word for word in words if word.startswith("--")} <= flags[words[0]], code
        key = re.match(rf"((?:{headings})(?:\.\w+)+)($|[:=])", code)
        is_file = key and key[1].endswith((".npz", ".zip", ".csv", ".safetensors", ".stablehlo"))
        assert not key or is_file or key[1] in KEYS, code


@each_page
def test_yaml_is_a_config_or_part_of_one(page, editor):
    for block in pages.blocks(page, "yaml"):
        tree = parse_yaml(block, page)
        names_a_model = {"name", "pretrained", "factory"} & set(tree.get("model", ()))
        config = load_config(MINIMAL | ({"model": {}} if names_a_model else {}), flatten(tree))
        editor.validate(config.model_dump(mode="json", exclude_unset=True))


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", pages.prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in pages.anchors(target), link


@each_page
def test_files_of_the_project_exist(page):
    code = "\n".join([*pages.inline_code(page), *pages.shell_lines(page)])
    layers = "|".join(path.parent.name for path in ROOT.glob("jaxtrain/*/__init__.py"))
    for folder, pattern in {
        ROOT: r"(?:scripts|configs|notebooks|tests|docs|jaxtrain|\.ci)/[\w./*-]*",
        ROOT / "jaxtrain": rf"(?:{layers})/[\w/]+\.py",
    }.items():
        for path in re.findall(rf"(?<![\w/.-]){pattern}", code):
            assert list(folder.glob(path)), path


def test_nothing_says_to_install_jaxtrain_by_name():
    """It is not on PyPI, where that name could be anyone's."""
    files = [*PAGES, *ROOT.glob("notebooks/*.ipynb")]
    by_name = re.compile(r"""pip install\s+(-\S+\s+)*[\\"']*jaxtrain(?![\w/.-]|\S* ?@)""")
    assert not [file for file in files if by_name.search(pages.text(file))]


@pytest.mark.product
@pytest.mark.parametrize("page", [page for page in PAGES if pages.blocks(page, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch, caplog):
    for block in pages.blocks(page, "python"):
        compile(block, page, "exec")
    caplog.set_level(logging.INFO, "jaxtrain")  # Puts back a level that an example changes.
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    examples = "\n".join(pages.blocks(page, "python", runnable=True))
    (tmp_path / "examples.py").write_text(examples, encoding="utf-8")
    with on_devices(1):
        runpy.run_path(str(tmp_path / "examples.py"))
    summaries = [json.loads(path.read_text()) for path in tmp_path.rglob("summary.json")]
    assert bool(summaries) == ("jaxtrain.train(" in examples)
    assert all(summary["status"] in ("finished", "early_stopped") for summary in summaries)
