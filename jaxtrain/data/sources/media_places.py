"""Where the image or audio files that a table names are. Each split may have its own folder."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path, PurePosixPath

from jaxtrain.data.sources.files import File, files_in
from jaxtrain.data.sources.media import Medium
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)

_TRAIN = re.compile("(?<![a-z])[Tt]rain(ing)?(?![a-z])|TRAIN(ING)?")
_ABOUT_ALL = 0.9
TEST = "test", "testing"
_SPLITS = ("train", "training"), ("val", "valid", "validation"), ("dev",), TEST


@dataclass
class FileFinder:
    """Finds files in a folder or zip by path, or, if it has been listed, by name or id too."""

    medium: Medium
    folder: Path
    listing: dict[str, File | None] | None = None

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
        path = self.folder / name
        return File(path) if os.path.isfile(path) else None  # noqa: PTH113 (any text may come)

    def __call__(self, name: str, place: str) -> File:
        if file := self.look_up(name):
            return file
        count = "more than one" if name in (self.listing or ()) else "no"
        raise UserError(
            f"{place}: there is {count} {self.medium.noun} {name!r} in {self.folder}. "
            f"Correct or remove the row, or set data.{self.medium.option}."
        )


def _stem(table: File) -> str:
    return PurePosixPath(str(table)).name.split(".")[0]


def _split_of(table: File) -> tuple[str, ...]:
    """The spellings of the split that its name mentions, as `testLabels.csv` does."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", _stem(table)).lower())
    found = [each for each in _SPLITS if {*each} & {*words}]
    return TEST if "submission" in words else found[0] if len(found) == 1 else ()


def sister_folders(folder: Path, words: Iterable[str]) -> Iterator[Path]:
    """`Test_Images` for `Training_Images`, and `test/images` for `train/images`."""
    for depth in range(len(folder.parts))[:-4:-1]:
        above, (name, *below) = Path(*folder.parts[:depth]), folder.parts[depth:]
        if _TRAIN.search(name):
            yield from (above.joinpath(_TRAIN.sub(word, name), *below) for word in _cased(words))
            return


def listings(medium: Medium, places: Iterable[Path]) -> Iterator[FileFinder]:
    """Of those that exist: a folder, a zip, or a folder in a zip."""
    contents = cache(files_in)
    for place in dict.fromkeys(places):
        if archive := _zip_around(place):
            within = f"{place.relative_to(archive).as_posix()}/"
            if any(name.startswith(within) for name in contents(archive)):
                yield replace(FileFinder.listed(medium, archive, within), folder=place)
        elif place.exists():
            yield FileFinder.listed(medium, place)


def table_finders(
    medium: Medium, table: File, option: str | None, by_split: bool
) -> Iterator[FileFinder]:
    """The places to look, the likeliest first."""
    stem, beside = _stem(table), table.path.parent
    if option:
        # test.csv goes with test_images/, although the config names train_images/.
        given, split = Path(option).expanduser(), "test" if "submission" in stem.lower() else stem
        name = given.name.replace("train", split).replace("Train", split.capitalize())
        places = [given.parent / name, given]
        if name != given.name and not given.exists():  # the training files are not here
            places.append(beside / name)
        if by_split and "train" not in (words := _split_of(table)):
            places += (sisters := [*sister_folders(given, words)])
            if sisters or given.exists():  # Otherwise it is misspelt.
                places += _split_folders(medium, table)
        finders = listings(medium, places)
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
    yield from listings(medium, _split_folders(medium, table) if by_split else ())


def _split_folders(medium: Medium, table: File) -> list[Path]:
    """The usual ones, beside the table, for the split that its name mentions."""
    patterns = [pattern for pattern in medium.folders if "{}" in pattern]
    words, beside = _cased(_split_of(table)), Path(str(table)).parent
    return [beside / pattern.format(word) for word in words for pattern in patterns]


def of_own_split(
    found: FileFinder, table: File, names: Iterable[str], is_named: bool, may_change: bool
) -> FileFinder:
    """Train's and test's files are often both numbered from 0, so `found` may be train's.

    A name such as `test_set.csv` cannot settle it, as that may be a share of the training rows.
    But a split's own table lists about all of its folder. Only train's folder gives way, or one
    that was a guess, and never the one that the table lies in.
    """
    medium, words = found.medium, _split_of(table)
    places = [*sister_folders(found.folder, words), *_split_folders(medium, table)]
    if "train" in words or any(found.folder.resolve().is_relative_to(p.resolve()) for p in places):
        return found
    beside = Path(str(table)).parent
    way_there = os.path.relpath(found.folder, beside)
    is_guess = not is_named and way_there != "." and not _TRAIN.search(beside.name)
    gives_way = may_change and (is_guess or _TRAIN.search(way_there))
    listed: list[str] = []
    for own in listings(medium, places):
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
