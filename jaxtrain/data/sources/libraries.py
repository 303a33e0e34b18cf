"""Imports the libraries that only some sources need, and explains one that is broken."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from jaxtrain.errors import JaxtrainError
from jaxtrain.helper import HelperError, import_after_trial

TFDS = "tensorflow_datasets.public_api"
"""All that TFDS offers. The package itself swallows a failure to import this, and is left empty."""

ANY_PROTOBUF = "TEMPORARILY_DISABLE_PROTOBUF_VERSION_CHECK"
"""Colab pairs protobuf 5 with a tensorflow-metadata built for 6, whose messages it reads well."""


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


def import_tfds(key: str) -> ModuleType:
    if TFDS not in sys.modules:  # A notebook's failed import leaves modules that break the next.
        for name in list(sys.modules):
            if name.split(".")[0] == "tensorflow_datasets":
                del sys.modules[name]
    is_ours = ANY_PROTOBUF not in os.environ
    os.environ.setdefault(ANY_PROTOBUF, "true")
    try:
        with importing("tensorflow-datasets", key):
            return import_after_trial(TFDS)
    finally:
        if is_ours:  # The user's other libraries keep the check.
            del os.environ[ANY_PROTOBUF]
