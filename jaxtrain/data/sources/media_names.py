"""Columns of a table that name image or audio files, by path or by id."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources.base import Chunk, Source, column_key
from jaxtrain.data.sources.cells import as_text
from jaxtrain.data.sources.files import File
from jaxtrain.data.sources.media import Medium
from jaxtrain.data.sources.media_places import (
    TEST,
    FileFinder,
    listings,
    sister_folders,
    table_finders,
)
from jaxtrain.data.sources.text_file import TextFile
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)

ROWS_JUDGED = 20
_FILE = re.compile(r"(?i)fname|(image|img|file|photo|picture|clip|audio)[\W_]?(id|name|path)?")
_ID = re.compile(r"(?i).*(id|name|no|number)")

Inputs = Sequence[str] | None
"""The columns that the model is known to read. None for a run of format 1, which takes the first
that names files, and finds a split's folder only by the table's whole name."""


def named_files(blocks: Iterable[Chunk], finders: Mapping[str, FileFinder]) -> Iterator[File]:
    """Those that exist. The others are refused when their rows are read."""
    for block in blocks if finders else ():
        for column, finder in finders.items():
            yield from filter(None, map(finder.look_up, block.texts(column)))


def may_name(medium: Medium, table: TextFile, options: ReadOptions) -> bool:
    """A search of its first text, so that most tables can be fingerprinted without parsing."""
    is_binary = table.file.suffix in (".parquet", ".pq", ".xlsx", ".xlsm")
    if getattr(options, medium.option) or is_binary:
        return True
    head = table.head().lower()
    return any(suffix in head for suffix in medium.suffixes)


def file_columns(
    medium: Medium, cells: Mapping[str, Any], table: File, options: ReadOptions, inputs: Inputs
) -> dict[str, FileFinder]:
    """The columns that name files, judged by the first rows, and where to find each one's."""
    given, samples = getattr(options, medium.option), _samples(cells)
    finders = table_finders(medium, table, given, by_split=inputs is not None)
    if found := next(_matches(medium, samples, finders, given, inputs), None):
        return found
    if given:
        raise UserError(
            f"data.{medium.option}: no column of {table} names files in {given}. "
            f"To predict on other {medium.noun}s, give their folder in place of the table."
        )
    _warn_of_paths(medium, samples, str(table), "beside the table")
    return {}


def file_columns_in_memory(
    medium: Medium, cells: Mapping[str, Any], source: Source
) -> dict[str, FileFinder]:
    """The same for a DataFrame, which has no name to say if its files are train's or test's."""
    key, inputs, samples = source.name, source.inputs, _samples(cells)
    if found := next(_matches(medium, samples, [FileFinder(medium, Path())], None, inputs), None):
        return found
    if not (given := getattr(source.options, medium.option)):
        _warn_of_paths(medium, samples, key, "in the working folder")
        return {}
    folder, is_train = Path(given).expanduser(), key in ("data.train", "DATA")
    splits = () if is_train or key == "data.validation" else TEST
    finders = listings(medium, [folder, *sister_folders(folder, splits)])
    matches = list(_matches(medium, samples, finders, given, inputs))
    if len(matches) > 1:
        first, second = (next(iter(match.values())).folder for match in matches[:2])
        raise UserError(
            f"{key}: {next(iter(matches[0]))!r} names {medium.noun}s both in {first} and in "
            f"{second}. Give whole paths in that column, or give the table as a file."
        )
    if is_train and not matches:
        raise UserError(
            f"data.{medium.option}: no column of {key} names files in {given}. "
            "Correct the folder, or remove the setting."
        )
    return matches[0] if matches else {}


def _samples(cells: Mapping[str, Any]) -> dict[str, list[str]]:
    return {
        name: [text for cell in column[:ROWS_JUDGED] if (text := as_text(cell).strip())]
        for name, column in cells.items()
    }


def _matches(
    medium: Medium,
    samples: dict[str, list[str]],
    finders: Iterable[FileFinder],
    given: str | None,
    inputs: Inputs,
) -> Iterator[dict[str, FileFinder]]:
    """For each finder that has some columns' files, those columns."""
    paths = [column for column, names in samples.items() if are_paths(medium, names)]
    named = [column for column in samples if column_key(column) in map(column_key, inputs or ())]
    # Labels such as 0 and 1 match files too, but they repeat.
    ids = [c for c, names in samples.items() if c in named or len(set(names)) > len(names) / 2]
    ids.sort(key=lambda c: (c not in named, not re.search("id|im|file|name", c, re.IGNORECASE)))
    candidates = paths or (ids if given else [])
    for finder in finders if candidates else ():
        if found := [c for c in candidates if any(map(finder.look_up, samples[c]))]:
            is_settled = inputs is None or found[0] in named
            if not paths:
                found = [found[0] if is_settled else _likeliest(found, samples, finder)]
            yield dict.fromkeys(found, finder)


def _likeliest(ids: list[str], samples: dict[str, list[str]], finder: FileFinder) -> str:
    """Numbered files match any column of small numbers, such as one that counts the rows."""
    files = {column: [*map(finder.look_up, samples[column])] for column in ids}
    fitting = [c for c in ids if 2 * files[c].count(None) < len(files[c])] or ids
    first, *others = sorted(fitting, key=lambda column: not _FILE.fullmatch(column))
    if rivals := [c for c in others if _ID.fullmatch(c) and files[c] != files[first]]:
        log.warning(
            f"Both {first!r} and {rivals[0]!r} name {finder.medium.noun}s in {finder.folder}, and "
            f"{first!r} is read. Name the right one in data.inputs."
        )
    return first


def _warn_of_paths(medium: Medium, samples: dict[str, list[str]], table: str, where: str) -> None:
    for column, names in samples.items():
        if are_paths(medium, names):
            log.warning(
                f"{table}: {column!r} names {medium.noun}s, such as {names[0]!r}, that are not "
                f"{where}, so it is read as text. Set data.{medium.option} to their folder."
            )


def are_paths(medium: Medium, texts: Sequence[str]) -> bool:
    """A few in a format that is not read are refused later, by their rows."""
    names = [text.lower() for text in texts]
    known = medium.suffixes + medium.unreadable
    return any(name.endswith(medium.suffixes) for name in names) and all(
        name.endswith(known) and "://" not in name for name in names
    )
