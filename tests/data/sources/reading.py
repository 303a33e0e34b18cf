"""Shorthand for opening a source and seeing all of it."""

import math

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources import open_source


def opened(location, key="data.train", **options):
    return open_source(location, ReadOptions(**options), key=key)


def column(source, name, view="texts"):
    return [cell for chunk in source.chunks([name]) for cell in getattr(chunk, view)(name)]


def contents(source):
    """Every column: numbers (None where missing), texts, or the values of any other kind."""
    result = {}
    for name, kind in source.columns.items():
        cells = column(source, name, {"number": "numbers", "text": "texts"}.get(kind, "values"))
        result[name] = [None if kind == "number" and math.isnan(c) else c for c in cells]
    return result


def written(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
