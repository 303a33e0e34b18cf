"""Image and audio files: which columns of a table name them, by path or id, and where they are."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from jaxtrain.data.sources import pictures, sounds
from jaxtrain.data.sources.base import Chunk, Source, column_key
from jaxtrain.data.sources.cells import as_text
from jaxtrain.data.sources.files import File, files_in
from jaxtrain.data.sources.reader import Reader
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)

ROWS_JUDGED = 20
_FILE = re.compile(r"(?i)fname|(image|img|file|photo|picture|clip|audio)[\W_]?(id|name|path)?")
_ID = re.compile(r"(?i).*(id|name|no|number)")

_TRAIN = re.compile("(?<![a-z])[Tt]rain(ing)?(?![a-z])|TRAIN(ING)?")
_ABOUT_ALL = 0.9
_TEST = "test", "testing"
_SPLITS = ("train", "training"), ("val", "valid", "validation"), ("dev",), _TEST


class Medium(NamedTuple):
    """A kind of file that a table may name, or that may be sorted in a folder per class."""

    kind: Literal["image", "audio"]
    """That of its columns."""
    option: Literal["images", "audio"]
    """The `data` key that says where a table's files are."""
    noun: str
    suffixes: tuple[str, ...]
    unreadable: tuple[str, ...]
    """Suffixes of its formats that are not read."""
    usual_formats: str
    folders: tuple[str, ...]
    """Usual names for its folder, beside a table whose name fills the braces."""


IMAGES = Medium(
    "image",
    "images",
    "image",
    pictures.SUFFIXES,
    (".heic", ".heif", ".avif", ".svg", ".dcm", ".jp2", ".psd", ".raw", ".cr2", ".dng"),
    "JPEG or PNG",
    ("{}", "{}_images", "images"),
)
AUDIO = Medium(
    "audio",
    "audio",
    "audio file",
    sounds.SUFFIXES,
    sounds.UNREADABLE,
    "WAV or FLAC",
    ("{}", "{}_audio", "audio_{}", "audio", "clips", "wavs"),
)
MEDIA = IMAGES, AUDIO


@dataclass
class FileFinder:
    """Finds files in a folder or zip by path, or, if it has been listed, by name or id too."""

    medium: Medium
    folder: Path
    listing: dict[str, File | None] | None = None
    _by_path: dict[str, File | None] = field(default_factory=dict)
    """So that the file which is read is the one that was hashed."""

    @classmethod
    def listed(cls, medium: Medium, folder: Path, within: str = "") -> "FileFinder":
        files = {
            n: f
            for n, f in files_in(folder).items()
            if f.suffix in medium.suffixes and n.startswith(within)
        }
        listing: dict[str, File | None] = {}
        for name, file in files.items():
            parts = PurePosixPath(name).parts
            for tail in ("/".join(parts[depth:]) for depth in range(len(parts))):
                for key in (tail, tail.rpartition(".")[0]):
                    listing[key] = None if key in listing else file  # None: several match
        return cls(medium, folder, listing | files)

    def look_up(self, name: str) -> File | None:
        name = name.strip().replace("\\", "/").removeprefix("./")
        if self.listing is not None and name in self.listing:
            return self.listing[name]
        if name not in self._by_path:
            path = self.folder / name  # Any text may come, and pathlib raises for some.
            self._by_path[name] = File(path) if os.path.isfile(path) else None  # noqa: PTH113
        return self._by_path[name]

    def __call__(self, name: str, place: str) -> File:
        if file := self.look_up(name):
            return file
        count = "more than one" if name in (self.listing or ()) else "no"
        raise UserError(
            f"{place}: there is {count} {self.medium.noun} {name!r} in {self.folder}. "
            f"Correct or remove the row, or set data.{self.medium.option}."
        )


def named_files(blocks: Iterable[Chunk], finders: Mapping[str, FileFinder]) -> Iterator[File]:
    """Those that exist. The others are refused when their rows are read."""
    for block in blocks if finders else ():
        for column, finder in finders.items():
            yield from filter(None, map(finder.look_up, block.texts(column)))


def file_columns(
    media: Sequence[Medium], readers: Sequence[Reader], inputs: Sequence[str]
) -> dict[str, FileFinder]:
    """The columns of a table's files that name others, judged by the first rows."""
    first = readers[0]
    media = [medium for medium in media if _may_name(medium, first)]
    if not media or (top := next(first.blocks(), None)) is None:
        return {}
    table, samples, is_new = first.file, _samples(top.cells), not first.is_format_1
    columns: dict[str, FileFinder] = {}
    for medium in media:
        given = getattr(first.options, medium.option)
        finders = _table_finders(medium, table, given, by_split=is_new)
        found = next(_matches(medium, samples, finders, given, inputs if is_new else None), {})
        if given and not found:
            raise UserError(
                f"data.{medium.option}: no column of {table} names files in {given}. "
                f"To predict on other {medium.noun}s, give their folder in place of the table."
            )
        if not found:
            _warn_of_paths(medium, samples, str(table), "beside the table")
        for column, finder in found.items():
            blocks = (b for reader in readers for b in reader.blocks() if column in b.cells)
            names = (name for block in blocks for name in block.texts(column))
            columns[column] = _of_own_split(finder, table, names, bool(given), may_change=is_new)
    return columns


def _may_name(medium: Medium, table: Reader) -> bool:
    """A search of its first text, so that most tables can be fingerprinted without parsing."""
    is_binary = table.file.suffix in (".parquet", ".pq", ".xlsx", ".xlsm")
    if getattr(table.options, medium.option) or is_binary:
        return True
    head = table.text.head().lower()
    return any(suffix in head for suffix in medium.suffixes)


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
    splits = () if is_train or key == "data.validation" else _TEST
    finders = _listings(medium, [folder, *_sister_folders(folder, splits)])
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
    inputs: Sequence[str] | None,
) -> Iterator[dict[str, FileFinder]]:
    """For each finder that has some columns' files, those columns.

    `inputs` are those that the model is known to read. With None, as in format 1, the first column
    that names files is taken.
    """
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


def _stem(table: File) -> str:
    return PurePosixPath(str(table)).name.split(".")[0]


def _split_of(table: File) -> tuple[str, ...]:
    """The spellings of the split that its name mentions, as `testLabels.csv` does."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", _stem(table)).lower())
    found = [each for each in _SPLITS if {*each} & {*words}]
    return _TEST if "submission" in words else found[0] if len(found) == 1 else ()


def _sister_folders(folder: Path, words: Iterable[str]) -> Iterator[Path]:
    """`Test_Images` for `Training_Images`, and `test/images` for `train/images`."""
    for depth in range(len(folder.parts))[:-4:-1]:
        above, (name, *below) = Path(*folder.parts[:depth]), folder.parts[depth:]
        if _TRAIN.search(name):
            yield from (above.joinpath(_TRAIN.sub(word, name), *below) for word in _cased(words))
            return


def _listings(medium: Medium, places: Iterable[Path]) -> Iterator[FileFinder]:
    """Of those that exist: a folder, a zip, or a folder in a zip."""
    contents = cache(files_in)
    for place in dict.fromkeys(places):
        if archive := _zip_around(place):
            within = f"{place.relative_to(archive).as_posix()}/"
            if any(name.startswith(within) for name in contents(archive)):
                yield replace(FileFinder.listed(medium, archive, within), folder=place)
        elif place.exists():
            yield FileFinder.listed(medium, place)


def _table_finders(
    medium: Medium, table: File, option: str | None, by_split: bool
) -> Iterator[FileFinder]:
    """The places to look, the likeliest first. Format 1 did not look `by_split`."""
    stem, beside = _stem(table), table.path.parent
    if option:
        # test.csv goes with test_images/, although the config names train_images/.
        given, split = Path(option).expanduser(), "test" if "submission" in stem.lower() else stem
        name = given.name.replace("train", split).replace("Train", split.capitalize())
        places = [given.parent / name, given]
        if name != given.name and not given.exists():  # the training files are not here
            places.append(beside / name)
        if by_split and "train" not in (words := _split_of(table)):
            places += (sisters := [*_sister_folders(given, words)])
            if sisters or given.exists():  # Otherwise it is misspelt.
                places += _split_folders(medium, table)
        finders = _listings(medium, places)
        if (first := next(finders, None)) is None:
            raise UserError(
                f"data.{medium.option}: nothing is at {given}. Name a folder or a zip. "
                f"To predict, give the folder of {medium.noun}s in place of the table."
            )
        yield from chain([first], finders)
        return
    if table.archive:
        yield FileFinder.listed(medium, table.path, str(PurePosixPath(table.member).parent / stem))
        yield FileFinder.listed(medium, table.path)
    yield FileFinder(medium, beside)
    for name in (name.format(stem) for name in medium.folders):
        if (beside / name).is_dir():
            yield FileFinder.listed(medium, beside / name)
    yield FileFinder(medium, Path())
    yield from _listings(medium, _split_folders(medium, table) if by_split else ())


def _split_folders(medium: Medium, table: File) -> list[Path]:
    """The usual ones, beside the table, for the split that its name mentions."""
    patterns = [pattern for pattern in medium.folders if "{}" in pattern]
    words, beside = _cased(_split_of(table)), Path(str(table)).parent
    return [beside / pattern.format(word) for word in words for pattern in patterns]


def _of_own_split(
    found: FileFinder, table: File, names: Iterable[str], is_named: bool, may_change: bool
) -> FileFinder:
    """Train's and test's files are often both numbered from 0, so `found` may be train's.

    A name such as `test_set.csv` cannot settle it, as that may be a share of the training rows.
    But a split's own table lists about all of its folder. Only train's folder gives way, or one
    that was a guess, and never the one that the table lies in.
    """
    medium, words = found.medium, _split_of(table)
    places = [*_sister_folders(found.folder, words), *_split_folders(medium, table)]
    if "train" in words or any(found.folder.resolve().is_relative_to(p.resolve()) for p in places):
        return found
    beside = Path(str(table)).parent
    way_there = os.path.relpath(found.folder, beside)
    is_guess = not is_named and way_there != "." and not _TRAIN.search(beside.name)
    gives_way = may_change and (is_guess or _TRAIN.search(way_there))
    listed: list[str] = []
    for own in _listings(medium, places):
        listed = listed or [name for name in names if name.strip()]
        files = {name: file for name in listed if (file := own.look_up(name))}
        held = {*filter(None, (own.listing or {}).values())}
        has_all, lists_all = (len(files) >= _ABOUT_ALL * len(each) for each in ({*listed}, held))
        if not files or not (has_all or lists_all) or _are_alike(files, found):
            continue
        if gives_way and has_all and lists_all:
            log.info(f"{table} lists the {medium.noun}s in {own.folder}, so those are read.")
            return own
        log.warning(
            f"{table} names {medium.noun}s both in {found.folder}, which are read, and in "
            f"{own.folder}. If those are meant, set data.{medium.option} to that folder."
        )
    return found


def _are_alike(files: dict[str, File], finder: FileFinder) -> bool:
    """Whether the finder has the same files by these names, as it has for whole paths."""
    name, file = next(iter(files.items()))
    return Path(str(file)).resolve() == Path(str(finder.look_up(name))).resolve()


def _cased(words: Iterable[str]) -> list[str]:
    return [each for word in words for each in (word, word.capitalize(), word.upper())]


def _zip_around(place: Path) -> Path | None:
    return next((p for p in place.parents if p.suffix.lower() == ".zip" and p.is_file()), None)
