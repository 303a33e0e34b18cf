"""Keeps the password in a URL out of files and messages."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

# A password may hold slashes, spaces and `@`. `Path` leaves a URL only one of its two slashes.
_USER = re.compile(r"(://?)([^/\s:]*:(?!\s|\d+/)(?:(?!:/).)*|(?<=//)[^/\s]*)@")
_PARAMETER = re.compile(
    r"([?&][\w-]*(?:pass(?:word|wd)?|pwd|secret|token|key|sig(?:nature)?)=)([^&\s'\"]+)", re.I
)


def without_passwords(text: str) -> str:
    """With each URL's user and password left out. A lone user may be a token, so it goes too."""
    return _PARAMETER.sub(r"\1***", _USER.sub(r"\1", text)) if ":/" in text else text


@contextmanager
def hiding_password_of(url: str) -> Iterator[None]:
    """A library's error may quote it, or what comes before a slash in it, apart from the URL."""
    try:
        yield
    except Exception as error:
        found = [user.partition(":")[2] or user for _, user in _USER.findall(url)]
        found += [value for _, value in _PARAMETER.findall(url)]
        forms = {form for s in found for form in (s, unquote(s), re.split("[/?#]", s)[0]) if form}
        secret = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))))
        if not (forms and secret.search("".join(traceback.format_exception(error)))):
            raise
        # Callers tell a missing file from a failure by the class.
        kind = type(error) if type(error).__module__ == "builtins" else OSError
        raise kind(secret.sub("***", without_passwords(str(error)))) from None
