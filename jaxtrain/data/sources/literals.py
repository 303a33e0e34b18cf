"""Lists and objects that a CSV file holds as text, in JSON or as Python or NumPy print them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_NUMPY = re.compile(
    rf"({_QUOTED.pattern})|\b(?:array|np\.\w+)(?=\()|,\s*dtype=[^)]*|(?<=[]}})])(\s+)(?=[\[{{a])",
    re.DOTALL,
)
"""Outside quotes: what NumPy puts around its values, and the gaps where it leaves out a comma."""


def parse_literal(text: str) -> Any:
    """The list or object that `text` spells; None if it spells neither. Nothing is run."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    between = _QUOTED.sub("", text)[1:-1]
    if text[0] == "[" and not re.search(r"""[][{}'"]""", between) and between == text[1:-1]:
        return [item.strip() for item in between.split("," if "," in between else None)]
    if text[0] == "[" and not between.strip():  # NumPy leaves out the commas.
        text = f"[{','.join(_QUOTED.findall(text))}]"
    text = _NUMPY.sub(lambda match: match[1] or ("," if match[2] else ""), text)
    failures = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    with suppress(*failures), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(text)
        return value if isinstance(value, list | dict) else None
    return None
