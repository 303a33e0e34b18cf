"""The kinds of file that a table may name, or that may be sorted in a folder per class."""

from typing import Literal, NamedTuple

from jaxtrain.data.sources import pictures, sounds


class Medium(NamedTuple):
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
