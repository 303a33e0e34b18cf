"""What the files beside a Kaggle training table say about it."""

import re

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.encoders.columns import is_id_name, of_kind
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.files import File
from jaxtrain.data.sources.pictures import SUFFIXES
from jaxtrain.data.sources.table import READERS
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError


def folder_of_ids(source: Source) -> str | None:
    """A folder beside a table that holds a picture named after its first row."""
    columns = list(source.columns)
    if source.layout != "table" or not source.paths:
        return None
    table, found = source.paths[0], of_kind(source, columns, "image")
    stem = table.name.partition(".")[0]
    folders = [] if found else [stem, "images", f"{stem}_images"]
    # Found or not, train's folder is named, so that the run's other tables can share it.
    if re.search("label|train", stem, re.IGNORECASE) and not (found and stem == "train"):
        folders += ["train", "train_images"]
    if not (places := [table.parent / name for name in folders if (table.parent / name).is_dir()]):
        return None
    scalars = found or of_kind(source, columns, "number", "text")[:5]
    row = next(read(source, scalars, at_once=1))
    names = [row.texts(column)[0].strip() for column in scalars]
    names = [name for name in names if re.fullmatch(r"[\w.-]{1,50}", name)]
    for place in places:
        if any((place / (name + end)).is_file() for name in names for end in ("", *SUFFIXES)):
            return str(place)
    return None


def submitted_columns(source: Source) -> list[str]:
    """The targets that a sample submission beside the table asks for, if the table has them all."""
    if source.layout != "table" or not source.paths:
        return []
    for path in sorted(source.paths[0].parent.glob("*[sS]ubmission*")):
        if not path.is_file() or (file := File(path)).suffix not in READERS:
            continue
        try:
            first = next(READERS[file.suffix](file, ReadOptions(header=1)).blocks(), None)
        except UserError:  # It is only a hint.
            continue
        names = list(first.cells)[1:] if first else []  # The first is the id.
        found = [source.find(name) for name in names if not is_id_name(name)]
        if found and all(found):
            return [name for name in found if name]
    return []
