"""Decoding one picture, whatever its mode, depth and orientation."""

import io
import struct
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.files import File
from jaxtrain.errors import UserError

SUFFIXES = (
    ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".jfif",
)  # fmt: skip
# Pillow goes by content, not by name, and would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"BM", b"RIFF", b"II*\0", b"MM\0*")


def is_picture(cell: Any) -> bool:
    """Whether a cell holds a picture itself, as Parquet and Hugging Face data sets do."""
    if isinstance(cell, dict):
        return set(cell) == {"bytes", "path"} and is_picture(cell["bytes"])
    if isinstance(cell, bytes):
        return cell.startswith(_SIGNATURES)
    return isinstance(cell, Image.Image | File)


def decode_picture(cell: Any, place: str) -> Image.Image:
    """The picture, upright, 8 bits deep, in mode L or RGB."""
    if isinstance(cell, Image.Image):
        return _plain(ImageOps.exif_transpose(cell))
    if isinstance(cell, File):
        place = str(cell)
        with cell.open() as stream:
            cell = stream.read()
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not content or not isinstance(content, bytes):
        raise UserError(f"{place}: the image is empty. Remove or replace it.")
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _plain(image)
    except Image.DecompressionBombError:
        problem = f"is over the limit of {limits.IMAGE_PIXELS:,} pixels. Shrink or remove it"
    except Image.UnidentifiedImageError:
        problem = f"is damaged, or is not one of {', '.join(_FORMATS)}. Remove or replace it"
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, struct.error) as error:
        problem = f"cannot be read ({error}). Remove or replace it"
    raise UserError(f"{place}: the image {problem}.")


def _plain(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        pixels, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        if not 0 <= pixels.min() <= pixels.max() <= white:
            raise ValueError(f"its values are not within 0 to {white}")
        return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary; viewers show it on white.
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
