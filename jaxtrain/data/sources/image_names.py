"""Columns of a table that name image files, by path or by id."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources.block import Block, as_text
from jaxtrain.data.sources.files import File, files_in
from jaxtrain.data.sources.pictures import SUFFIXES
from jaxtrain.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class ImageFinder:
    """Finds files in a folder or zip by path, or, if it has been listed, by name or id too."""

    folder: Path
    listing: dict[str, File | None] | None = None

    @classmethod
    def listed(cls, folder: Path, within: str = "") -> "ImageFinder":
        files = {
            n: f
            for n, f in files_in(folder).items()
            if f.suffix in SUFFIXES and n.startswith(within)
        }
        listing: dict[str, File | None] = {}
        for name, file in files.items():
            parts = PurePosixPath(name).parts
            for tail in ("/".join(parts[depth:]) for depth in range(len(parts))):
                for key in (tail, tail.rpartition(".")[0]):
                    listing[key] = None if key in listing else file  # None: several match
        return cls(folder, listing | files)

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
            f"{place}: there is {count} image {name!r} in {self.folder}. "
            "Correct or remove the row, or set data.images."
        )


def may_name_images(table: File, options: ReadOptions) -> bool:
    """A look at the bytes, which spares most tables a parse before they can be fingerprinted."""
    if options.images or table.suffix in (".parquet", ".pq", ".xlsx", ".xlsm"):
        return True
    pattern = "|".join(map(re.escape, SUFFIXES)).encode()
    return bool(re.search(pattern, table.head().replace(b"\0", b"").lower()))


def image_columns(block: Block, table: File, options: ReadOptions) -> dict[str, ImageFinder]:
    """The columns that name images, judged by the first rows, and where to find each one's."""
    samples = {
        column: [text for cell in cells[:20] if (text := as_text(cell).strip())]
        for column, cells in block.cells.items()
    }
    paths = [c for c, names in samples.items() if names and all(map(_is_image_path, names))]
    # Labels such as 0 and 1 match files too, but they repeat.
    ids = [c for c, names in samples.items() if len(set(names)) > len(names) / 2]
    ids.sort(key=lambda column: not re.search("id|im|file|name", column, re.IGNORECASE))
    candidates = paths or (ids if options.images else [])
    for finder in _finders(table, options) if candidates else ():
        found = [c for c in candidates if any(map(finder.look_up, samples[c]))]
        if found:
            return dict.fromkeys(found if paths else found[:1], finder)
    if options.images:
        raise UserError(
            f"data.images: no column of {table} names files in {options.images}. "
            "To predict on other images, give their folder in place of the table."
        )
    for column in paths:
        log.warning(
            f"{table}: {column!r} names images, such as {samples[column][0]!r}, that are not "
            "beside the table, so it is read as text. Set data.images to their folder."
        )
    return {}


def _is_image_path(text: str) -> bool:
    return text.lower().endswith(SUFFIXES) and "://" not in text


def _finders(table: File, options: ReadOptions) -> Iterator[ImageFinder]:
    """The places to look, the likeliest first."""
    stem, beside = PurePosixPath(str(table)).name.split(".")[0], table.path.parent
    if options.images:
        given = Path(options.images).expanduser()
        # test.csv goes with test_images/, although the config names train_images/.
        split = "test" if "submission" in stem.casefold() else stem
        sister = given.name.replace("train", split).replace("Train", split.capitalize())
        places = [given.parent / sister, given]
        if sister != given.name and not given.exists():  # the run has left its training data
            places.append(beside / sister)
        if not (places := [place for place in dict.fromkeys(places) if place.exists()]):
            raise UserError(
                f"data.images: nothing is at {given}. Name a folder or a zip. "
                "To predict, give the folder of images in place of the table."
            )
        yield from map(ImageFinder.listed, places)
        return
    if table.archive:
        yield ImageFinder.listed(table.path, within=str(PurePosixPath(table.member).parent / stem))
        yield ImageFinder.listed(table.path)
    yield ImageFinder(beside)
    for name in (stem, f"{stem}_images", "images"):
        if (beside / name).is_dir():
            yield ImageFinder.listed(beside / name)
    yield ImageFinder(Path())
