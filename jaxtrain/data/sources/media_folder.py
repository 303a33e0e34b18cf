"""Image or audio files, labelled by the folder that each is in, or by a `metadata.csv`."""

import logging
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.base import Chunk, Outline, Source
from jaxtrain.data.sources.cells import as_text
from jaxtrain.data.sources.files import File, hash_files, splits_among
from jaxtrain.data.sources.media import Medium
from jaxtrain.errors import UserError, listing

log = logging.getLogger(__name__)

_PREDICTED = "SOURCE", "data"
"""What `predict` calls its data, which needs no labels."""


class MediaFolder(Source):
    layout = "images"

    def __init__(
        self,
        medium: Medium,
        name: str,
        files: Mapping[str, File],
        key: str,
        metadata: tuple[str, Source] | None = None,
    ) -> None:
        """`files` are by their names within the folder or zip.

        `metadata` is a folder among them and its table, which lists the files by `file_name`.
        """
        self.name, self._medium, self._key = name, medium, key
        self._own = {n: file for n, file in files.items() if file.suffix in medium.suffixes}
        self.files = [*self._own.values()]
        self._table_folder = metadata[0] if metadata else ""
        self._table = metadata[1] if metadata else None
        self._labels = [] if metadata else _labels(self._own, name, key)
        if skipped := [file for file in files.values() if file.suffix in medium.unreadable]:
            log.warning(
                f"{name}: {len(skipped):,} {medium.noun}s, such as {skipped[0]}, are in a format "
                f"that is not read, and are left out. Convert them to {medium.usual_formats}."
            )

    @cached_property
    def _rows(self) -> tuple[list[File], dict[str, list[Any]]]:
        """The files, and the other columns."""
        if self._table is not None:
            return _listed(self._medium, self._own, self._table_folder, self._table)
        return list(self._own.values()), {"label": self._labels} if self._labels else {}

    @cached_property
    def fingerprint(self) -> str:
        files, columns = self._rows
        return hash_files(files, self._labels if self._table is None else columns)

    @cached_property
    def outline(self) -> Outline:
        (files, columns), kind = self._rows, self._medium.kind
        listed = {} if self._table is None else self._table.columns
        others = {name: listed.get(name, "text") for name in columns}
        return Outline(len(files), {kind: kind, **others, "path": "text"})

    def blocks(self) -> Iterator[Chunk]:
        files, columns = self._rows
        for start in range(0, len(files), limits.CHUNK_ROWS):
            rows = slice(start, start + limits.CHUNK_ROWS)
            paths = [str(file) for file in files[rows]]
            cells: dict[str, Any] = {name: column[rows] for name, column in columns.items()}
            cells |= {self._medium.kind: files[rows], "path": paths}
            yield Chunk(cells, "", paths)

    def followed_options(self) -> set[str]:
        return set() if self._table is None else self._table.followed_options()

    def in_format_1(self) -> Source:
        """It went by class folders, and without those took `metadata.csv` for any other table."""
        if self._table is None:
            return self
        if len(set(map(posixpath.dirname, self._own))) == 1:
            return self._table.in_format_1()
        return MediaFolder(self._medium, self.name, self._own, self._key)


def _listed(
    medium: Medium, present: Mapping[str, File], folder: str, table: Source
) -> tuple[list[File], dict[str, list[Any]]]:
    """The files that a table names, and its other columns."""
    cells: dict[str, list[Any]] = {name: [] for name in table.columns}
    for chunk in table.chunks(list(cells)):
        for name, column in cells.items():
            column += chunk.values(name)
    files = []
    for row, name in enumerate(cells.pop(table.find("file_name") or "")):
        path = posixpath.normpath(posixpath.join(folder, as_text(name).strip().replace("\\", "/")))
        if path not in present:
            raise UserError(
                f"{table.locate(row)}: there is no {medium.noun} {name!r}. "
                "Correct or remove the row."
            )
        files.append(present[path])
    if unlisted := len(present) - len({str(file) for file in files}):
        log.warning(f"{unlisted:,} {medium.noun}s are not in {table.name}, and are left out.")
    return files, {name: cells[name] for name in cells if name not in (medium.kind, "path")}


def _labels(files: Mapping[str, File], name: str, key: str) -> list[str]:
    """The first folder in which the paths differ. Folders above it only wrap the data."""
    paths = [PurePosixPath(path).parts for path in files]
    folders = [path[:-1] for path in paths]
    levels = zip(*folders, strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    if all(len(folder) == shared for folder in folders):
        return []
    loose = ["/".join(path) for path in paths if len(path) == shared + 1]
    if loose and key in _PREDICTED:
        return []
    if loose:
        raise UserError(
            f"{key}: {loose[0]} in {name} lies beside the class folders, so it has no label. "
            "Move it into one, or remove it."
        )
    inner: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        inner[folder[shared]].update(folder[shared + 1 : shared + 2])
    first = PurePosixPath(str(next(iter(files.values()))))  # `name` may be a glob.
    _check_classes(inner, str(first.parents[len(folders[0]) - shared]), key)
    # macOS stores accents as separate characters.
    return [unicodedata.normalize("NFC", folder[shared]) for folder in folders]


def _check_classes(inner: Mapping[str, set[str]], place: str, key: str) -> None:
    """`inner` has the folders within each one that would be a class."""
    if splits := splits_among(inner):
        raise UserError(
            f"{key}: the folders {' and '.join(splits)} in {place} are splits, not classes. "
            f"Name one of them, such as {place}/{splits[0]}."
        )
    for label, within in inner.items():
        if 1 < len(within) == len(inner) - 1 and within == inner.keys() - {label}:
            raise UserError(
                f"{key}: {place}/{label} holds {listing(sorted(within))} again, so it is not a "
                "class. Name that folder instead, or remove it."
            )
    if len(common := sorted(set.intersection(*inner.values()))) > 1:
        log.warning(
            f"{place}: the classes are {listing(sorted(inner))}, and each holds the folders "
            f"{listing(common)}, which are all read. To read fewer, name them: "
            f"{place}/*/{common[0]}, or {place}/{min(inner)} if the inner ones are the classes."
        )
