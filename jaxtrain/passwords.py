"""Keeps the password in a URL out of files and messages."""

import re
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

# A password may hold slashes, spaces and `@`. `Path` leaves a URL only one of its two slashes.
_USER = re.compile(r"(://?)([^/\s:]*:(?!\s|\d+/)(?:(?!:/).)*|(?<=//)[^/\s]*)@")
_PARAMETER = re.compile(
    r"([?&][\w-]*(?:pass(?:word|wd)?|pwd|secret|token|key|sig(?:nature)?)=)([^&\s'\"]+)", re.I
)


def without_passwords(text: str) -> str:
    """With each URL's user and password left out. A lone user may be a token, so it goes too."""
    return _PARAMETER.sub(r"\1***", _USER.sub(r"\1", text)) if ":/" in text else text


class Masked:
    """A library's file system or file for `url`, whose errors may quote the password by itself."""

    def __init__(self, wrapped: Any, url: str) -> None:
        self._wrapped, self._url = wrapped, url

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._wrapped, name)
        return partial(self._call, found) if callable(found) else found

    def __enter__(self) -> "Masked":
        return self._call(self._wrapped.__enter__)

    def __exit__(self, *failure: object) -> None:
        self._call(self._wrapped.__exit__, *failure)

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            result = method(*arguments, **options)
        except Exception as error:
            whole = "".join(traceback.format_exception(error))
            if self._masked(whole) == whole:
                raise
            # Callers tell a missing file from a failure by the class.
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(self._masked(without_passwords(str(error)))) from None
        return Masked(result, self._url) if hasattr(result, "__exit__") else result

    def _masked(self, text: str) -> str:
        passwords = [user.partition(":")[2] for _, user in _USER.findall(self._url)]
        for password in passwords + [value for _, value in _PARAMETER.findall(self._url)]:
            # A parser of URLs takes what comes before one of these marks for the port.
            for form in filter(None, (password, unquote(password), re.split("[/?#]", password)[0])):
                text = text.replace(form, "***")
        return text
