"""Image files, labelled by the folder that each is in."""

import logging
import unicodedata
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

from jaxtrain.data.source import ColumnKind
from jaxtrain.data.sources import limits
from jaxtrain.data.sources.block import Block
from jaxtrain.data.sources.files import File, hash_files
from jaxtrain.data.sources.pictures import SUFFIXES
from jaxtrain.data.sources.streamed import Outline, StreamedSource
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
_UNREADABLE = (".heic", ".heif", ".avif", ".svg", ".dcm", ".jp2", ".psd", ".raw", ".cr2", ".dng")


class ImageFolder(StreamedSource):
    layout = "images"

    def __init__(self, name: str, files: Mapping[str, File], key: str) -> None:
        """`files` are by their names within the folder or zip."""
        self.name = name
        pictures = {n: file for n, file in files.items() if file.suffix in SUFFIXES}
        self.files = list(pictures.values())
        self._labels = _labels([PurePosixPath(n).parts for n in pictures], name, key)
        if skipped := [file for file in files.values() if file.suffix in _UNREADABLE]:
            log.warning(
                f"{name}: {len(skipped):,} images, such as {skipped[0]}, are in a format that is "
                "not read, and are left out. Convert them to JPEG or PNG."
            )

    @cached_property
    def fingerprint(self) -> str:
        return hash_files(self.files, self._labels)

    @cached_property
    def outline(self) -> Outline:
        kinds: dict[str, ColumnKind] = {"image": "image", "label": "text", "path": "text"}
        if not self._labels:
            del kinds["label"]
        return Outline(len(self.files), kinds, {})

    def blocks(self) -> Iterator[Block]:
        for start in range(0, len(self.files), limits.CHUNK_ROWS):
            rows = slice(start, start + limits.CHUNK_ROWS)
            paths = [str(file) for file in self.files[rows]]
            cells: dict[str, Any] = {"image": self.files[rows], "path": paths}
            yield Block(cells | ({"label": self._labels[rows]} if self._labels else {}), "", paths)


def _labels(paths: list[tuple[str, ...]], name: str, key: str) -> list[str]:
    """The first folder in which the paths differ. Folders above it only wrap the data."""
    folders = [path[:-1] for path in paths]
    levels = zip(*folders, strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    if all(len(folder) == shared for folder in folders):
        return []
    loose = ["/".join(path) for path in paths if len(path) == shared + 1]
    if loose:
        raise UserError(
            f"{key}: {loose[0]} in {name} lies beside the class folders, so it has no label. "
            "Move it into one, or remove it."
        )
    # macOS stores accents as separate characters.
    labels = [unicodedata.normalize("NFC", folder[shared]) for folder in folders]
    if len(splits := sorted({label for label in labels if label.lower() in _SPLITS})) > 1:
        inner = "/".join([name, *folders[0][:shared], splits[-1]])
        raise UserError(
            f"{key}: the folders {' and '.join(splits)} in {name} are splits, not classes. "
            f"Name one of them, such as {inner}."
        )
    return labels
