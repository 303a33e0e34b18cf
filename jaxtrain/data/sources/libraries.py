"""What `hf:` and `tfds:` share: their names, and the message for a library that is broken."""

from collections.abc import Iterator
from contextlib import contextmanager

from jaxtrain.errors import JaxtrainError
from jaxtrain.helper import HelperError


def name_and_split(spec: str) -> tuple[str, str]:
    """The parts of `NAME@SPLIT`. A path may hold an `@` too."""
    name, at, split = spec.rpartition("@")
    return (name, split) if at and "/" not in split else (spec, "")


@contextmanager
def importing(package: str, key: str) -> Iterator[None]:
    try:
        yield
    except HelperError as error:
        raise JaxtrainError(
            f"{key}: this source needs {package}, which is installed but does not import "
            f"({error}). Install versions that work together, as with `pip install --upgrade "
            f"{package}`, and restart Python. Or set {key} to local files."
        ) from None
