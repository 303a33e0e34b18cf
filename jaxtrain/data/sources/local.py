"""Choosing the reader for a file, folder, zip or glob."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources import arrays, sounds
from jaxtrain.data.sources.arrays import IDX_IMAGES
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.files import File, files_in, matching_paths, splits_among
from jaxtrain.data.sources.media import AUDIO, IMAGES, MEDIA
from jaxtrain.data.sources.media_folder import MediaFolder
from jaxtrain.data.sources.plain_text import (
    CONLL_SUFFIXES,
    Conll,
    FastText,
    PlainText,
    looks_like_fasttext,
    tag_column,
)
from jaxtrain.data.sources.table import READERS, TableSource, is_named_table, is_tab_table
from jaxtrain.data.sources.text_file import TextFile
from jaxtrain.errors import UserError, did_you_mean

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens")
_PAPERWORK = re.compile(r"(readme|licen[cs]e|source|citation)\b", re.IGNORECASE)
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|submission)", re.IGNORECASE)
_METADATA = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)", re.IGNORECASE)
_ADVICE = {
    **dict.fromkeys((".xls", ".ods"), "Save it as .xlsx or CSV."),
    ".npz": "Name one .npz file itself, not a folder, zip or glob of them.",
    **dict.fromkeys(sounds.UNREADABLE, "Convert it to WAV or FLAC."),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz", ".zst"), "Unpack it first."),
    **dict.fromkeys(
        (".pkl", ".pickle", ".pt"), "A pickle can run code. Save it as .npz or Parquet."
    ),
}


def open_local(location: str, options: ReadOptions, key: str) -> Source:
    split = None
    before, _, after = location.rpartition("@")
    if before and not os.path.exists(location) and re.fullmatch(r"\w+", after):  # noqa: PTH110
        location, split = before, after
    if inside := _within_zip(location, key):
        return _open_files(location, inside, split, options, key)
    paths = matching_paths(location, key)
    if len(paths) > 1:
        return _open_files(location, _files_at(paths), split, options, key, chosen=True)
    path = paths[0]
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        from jaxtrain.data.sources.hugging_face import open_hugging_face

        return open_hugging_face(f"{path}@{split}" if split else str(path), key)
    if path.is_dir() or path.suffix.lower() == ".zip":
        return _open_files(location, files_in(path), split, options, key)
    if path.suffix.lower() == ".npz":
        return arrays.open_npz(path, split, key)
    if path.suffix.lower() == ".npy" and not split:
        return arrays.open_npy(path)
    if IDX_IMAGES.search(path.name) and not split:
        return arrays.open_idx(path.name, {p.name: File(p) for p in path.parent.iterdir()})
    return _open_files(location, {path.name: File(path)}, split, options, key, chosen=True)


def _within_zip(location: str, key: str) -> dict[str, File]:
    """The files at a path such as `data.zip/train`; none if it is another kind of path."""
    match = re.fullmatch(r"(.+\.zip)/(.+?)/?", location, re.IGNORECASE)
    if not match or not Path(match[1]).expanduser().is_file():
        return {}
    files, inner = files_in(Path(match[1]).expanduser()), match[2]
    found = {name: file for name, file in files.items() if f"{name}/".startswith(f"{inner}/")}
    if not found:
        raise UserError(f"{key}: {match[1]} has no {inner}. {did_you_mean(inner, files)}")
    return found


def _files_at(paths: list[Path]) -> dict[str, File]:
    files: dict[str, File] = {}
    for path in paths:
        if path.is_dir() or path.suffix.lower() == ".zip":
            files |= {f"{path.as_posix()}/{name}": file for name, file in files_in(path).items()}
        else:
            files[path.as_posix()] = File(path)
    return files


def _form(name: str, file: File) -> str | None:
    if IDX_IMAGES.search(name):
        return "idx"
    forms: dict[str, Collection[str]] = {
        "table": READERS,
        IMAGES.kind: IMAGES.suffixes,
        AUDIO.kind: AUDIO.suffixes,
        "conll": CONLL_SUFFIXES,
        "text": _TEXT_SUFFIXES,
    }
    return next((form for form, suffixes in forms.items() if file.suffix in suffixes), None)


def _open_files(
    name: str,
    files: Mapping[str, File],
    split: str | None,
    options: ReadOptions,
    key: str,
    *,
    chosen: bool = False,
) -> Source:
    """`chosen` says that the user named these very files, not the folder or zip that has them."""
    by_form: dict[str | None, dict[str, File]] = defaultdict(dict)
    for inner, file in files.items():
        if (
            len(files) == 1
            or not _PAPERWORK.match(Path(inner).name)
            or any(file.suffix in medium.suffixes for medium in MEDIA)
        ):
            by_form[_form(inner, file)][inner] = file
    if by_form["idx"]:
        return arrays.open_idx(arrays.choose_idx_images(files, split, key), files)
    if split:
        raise UserError(f"{key}: {name} has no splits to choose from. Remove @{split}.")
    # Recordings may come with a few cover pictures.
    medium = max(MEDIA, key=lambda medium: len(by_form[medium.kind]))
    media, tables = by_form[medium.kind], by_form["table"]
    if media and (listing := [inner for inner in tables if _METADATA.fullmatch(inner)]):
        if len(listing) > 1:
            both = " and ".join(listing[:2])
            raise UserError(f"{key}: {both} each list {medium.noun}s. Name one's folder.")
        table = TableSource(str(tables[listing[0]]), [tables[listing[0]]], options, media=())
        if _lists_files(table):
            return MediaFolder(medium, name, files, key, (posixpath.dirname(listing[0]), table))
    in_classes = len({Path(inner).parent for inner in media}) > 1
    names_a_split = any(_SPLIT_WORD.search(Path(inner).name) for inner in tables)
    if media and (not tables or (in_classes and not names_a_split)):
        return MediaFolder(medium, name, files, key)
    parts = tables or by_form["conll"] or by_form["text"]
    texts = (TextFile(file, options.encoding) for file in files.values())
    if not parts and chosen and (options.separator or all(map(_has_known_lines, texts))):
        parts = dict(files)
    if not parts:
        raise _unknown_format(name, files, key)
    marks = {tuple(_SPLIT_WORD.findall(inner)) for inner in parts}
    if not chosen and (len(marks) > 1 or splits_among(parts)):
        raise UserError(
            f"{key}: {name} holds {', '.join(list(parts)[:6])}. "
            f"Name one of them, such as {list(parts.values())[-1]}."
        )
    return _open_parts(name, list(parts.values()), options)


def _lists_files(table: Source) -> bool:
    try:
        return bool(table.find("file_name"))
    except UserError:  # Reading the folder will say so, unless a run of format 1 ignores the table.
        return True


def _open_parts(name: str, files: list[File], options: ReadOptions) -> Source:
    first, text = files[0], TextFile(files[0], options.encoding)
    if first.suffix in CONLL_SUFFIXES:
        return Conll(name, files, options)
    is_named = is_named_table(first, options)
    tags = (first.suffix == ".tsv" or first.suffix not in READERS) and tag_column(text)
    if tags and (not options.separator or (tags == -1 and first.suffix in (".txt", ".tsv"))):
        return Conll(name, files, options)
    if not is_named and looks_like_fasttext(text):
        return FastText(name, files, options)
    if is_named or is_tab_table(text):
        return TableSource(name, files, options)
    return PlainText(name, files, options)


def _has_known_lines(text: TextFile) -> bool:
    """Such files are often named for their split: `eng.testa`, `cooking.valid`."""
    return text.file.suffix not in _ADVICE and bool(tag_column(text) or looks_like_fasttext(text))


def _unknown_format(name: str, files: Mapping[str, File], key: str) -> UserError:
    if not files:
        return UserError(f"{key}: {name} is empty.")
    first = next(iter(files.values()))
    advice = _ADVICE.get(first.suffix) or (
        "Name a .csv, .tsv, .json, .jsonl, .parquet, .xlsx, .npz, .conll or .txt file, "
        "an MNIST images file, or a folder or zip of images or audio."
    )
    return UserError(f"{key}: the format of {first} is not one that jaxtrain reads. {advice}")
