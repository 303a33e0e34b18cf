"""Reading the user's data, in whatever form it comes."""

import os

from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import DataConfig
from jaxtrain.data.sources.arrays import open_digits
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.frames import comes_from
from jaxtrain.data.sources.in_memory import open_object
from jaxtrain.data.sources.local import open_local
from jaxtrain.errors import UserError

__all__ = ["open_source"]


def open_source(
    source: str | os.PathLike | object, options: ReadOptions, *, key: str = "data.train"
) -> Source:
    """The rows at a path, glob or `scheme:name`, or in a Python object.

    `key` is the config key or argument that messages tell the user to fix.
    """
    if isinstance(source, Source):
        return source
    opened = _open(source, options, key)
    opened.options = options
    if isinstance(options, DataConfig):
        opened.inputs = options.inputs or ()
    return opened


def _open(source: object, options: ReadOptions, key: str) -> Source:
    if not isinstance(source, str | os.PathLike):
        if comes_from(source, "datasets", "Dataset"):
            from jaxtrain.data.sources.hugging_face import HuggingFaceSource

            return HuggingFaceSource.given(key, source)
        return open_object(source, key)
    location = os.fspath(source)
    scheme, colon, name = location.partition(":")
    match scheme + colon:
        case "sklearn:" if name == "digits":
            return open_digits()
        case "sklearn:":
            raise UserError(f"{key}: the only built-in data set is sklearn:digits.")
        case "tfds:":
            from jaxtrain.data.sources.tfds import TfdsSource

            return TfdsSource(name, key)
        case "hf:":
            from jaxtrain.data.sources.hugging_face import open_hugging_face

            return open_hugging_face(name, key)
    if name.startswith("//"):
        raise UserError(f"{key}: {scheme}:// addresses are not read. Download the data first.")
    return open_local(location, options, key)
