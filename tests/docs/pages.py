"""The manual's pages, and the code in them."""

import re
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(p.relative_to(ROOT)) for p in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

_BLOCK = re.compile(r"(?ms)(<!-- not run: [^\n]+ -->\n)?^ *```(\w*)\n(.*?)^ *```$")
_COMMAND = re.compile(
    r"[\s!$]*(?:\w+=\S+ +)*(?:python3? -m jaxtrain|jaxtrain|python3? (scripts/train\.py)) (.*)"
)


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return _BLOCK.sub("", text(page))


def inline_code(page):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(page))]


def blocks(page, *languages, runnable=False):
    return [
        textwrap.dedent(code)
        for mark, language, code in _BLOCK.findall(text(page))
        if language in languages and not (runnable and mark)
    ]


def shell_lines(page):
    return "".join(blocks(page, "", "sh", "bash", "console")).replace("\\\n", " ").splitlines()


def arguments(line):
    """What a shell would hand to jaxtrain, or None if the line is another command."""
    if not (match := _COMMAND.fullmatch(line)):
        return None
    words = shlex.split(match[2], comments=True)
    end = next((i for i, word in enumerate(words) if word in ("|", ">", "&&", "&", ";")), None)
    return ["train"] * bool(match[1]) + words[:end]


def anchors(page):
    """The ids that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
