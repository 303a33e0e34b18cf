"""Pictures from files, arrays or pixel columns, brought to one size as uint8."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image

from jaxtrain.data.encoders.arrays import reshaped
from jaxtrain.data.encoders.base import Columns, InputEncoder, InputKind, Tally, cells, exact_cast
from jaxtrain.data.encoders.columns import pixel_columns
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.splits import read, spread
from jaxtrain.errors import UserError

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LARGEST_KEPT, _SHRUNK = 256, 128
_DARK = 16
"""Of 255: as bright as 12 bits get in a 16-bit file."""


class ImageInput(InputEncoder):
    input_kind: ClassVar[InputKind] = "image"
    kind: Literal["image"] = "image"
    dtype: str = "uint8"
    stored_shape: tuple[int, ...] | None = None
    """The shape of the pictures in flat rows, if it is not `shape`."""
    channels_first: bool = False
    resize: tuple[int, int] | int | None
    """A height and width, or a shortest edge. The centre is then cropped to `shape`."""
    covers: bool = False
    """A picture keeps its proportions, and is resized to just cover that height and width."""
    rounds_crop: bool = False
    """Half of an odd margin is rounded to an even number, as in torchvision, and not down."""
    resample: int = Image.Resampling.BILINEAR.value
    mean: list[float]
    std: list[float]

    @classmethod
    def plain(cls, columns: list[str], shape: tuple[int, ...], **reading: Any) -> "ImageInput":
        """Stretches pictures to `shape`, for a model that sees pixels from 0 to 1."""
        channels = shape[2] if len(shape) == 3 else 1
        scale = {"mean": [0.0] * channels, "std": [255.0] * channels}
        return cls(columns=columns, shape=shape, resize=(shape[0], shape[1]), **scale, **reading)

    def find_columns(self, source: Source) -> list[str]:
        pictures = [name for name, kind in source.columns.items() if kind in ("image", "array")]
        if pictures and source.find(self.columns[0]) not in pictures:
            return pictures[:1]
        columns = super().find_columns(source)
        is_text = len(columns) == 1 and source.columns[columns[0]] == "text"
        if is_text and not pixel_columns(source, columns):
            raise UserError(
                f"This model reads images, but {columns[0]!r} in {source.name} names none that "
                "can be found. Give the folder of images instead, or set data.images. In a "
                "datasets.Dataset, cast the column to datasets.Image."
            )
        return columns

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        pixels = self._pixels(rows, columns)
        brightest = pixels.reshape(len(pixels), -1).max(axis=1)
        tally.note("dark", columns[0], rows, brightest <= _DARK)
        return {"inputs": pixels}

    def _pixels(self, rows: Chunk, columns: list[str]) -> np.ndarray:
        if rows.source.columns[columns[0]] == "image":
            return self._fit_all(lambda i: rows.image(columns[0], i), rows)
        pixels = exact_cast(cells(rows, columns), "uint8", rows)
        if self.channels_first and pixels.ndim == 4:
            pixels = np.moveaxis(pixels, 1, -1)
        if pixels.ndim == 2:
            pixels = reshaped(pixels, self.stored_shape or self.shape, rows)
        pixels = pixels[..., 0] if pixels.ndim == 4 and pixels.shape[3] == 1 else pixels
        same_size = pixels.shape[1:3] == self.shape[:2] and self.resize in (None, self.shape[:2])
        is_picture = pixels.ndim == 3 or (pixels.ndim == 4 and pixels.shape[3] in _MODES)
        if (same_size and pixels[0].size == math.prod(self.shape)) or not is_picture:
            return reshaped(pixels, self.shape, rows)
        return self._fit_all(lambda i: Image.fromarray(pixels[i]), rows)

    def _fit_all(self, picture: Callable[[int], Image.Image], rows: Chunk) -> np.ndarray:
        if len(self.mean) not in _MODES:
            raise UserError("Pictures have 1, 3 or 4 channels. Correct the end of data.shape.")
        pixels = np.empty((len(rows), *self.shape), np.uint8)

        def fill(indices: np.ndarray) -> None:
            for index in indices.tolist():
                pixels[index] = self._fit(picture(index)).reshape(self.shape)

        # Pillow lets other threads run while it decodes and resizes. A fork would not be safe.
        workers = min(os.cpu_count() or 1, 16)
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(fill, np.array_split(np.arange(len(rows)), workers)))
        return pixels

    def _fit(self, image: Image.Image) -> np.ndarray:
        image = image.convert(_MODES[len(self.mean)])
        if isinstance(self.resize, int):
            short = min(image.size)
            width, height = (int(self.resize * side / short) for side in image.size)
            image = image.resize((width, height), self.resample)
        elif self.resize and self.covers:
            ratio = min(image.height / self.resize[0], image.width / self.resize[1])
            width, height = (round(side / ratio) for side in image.size)
            image = image.resize((width, height), self.resample)
        elif self.resize:
            image = image.resize((self.resize[1], self.resize[0]), self.resample)
        height, width = self.shape[:2]
        margins = image.width - width, image.height - height
        left, top = (round(m / 2) if self.rounds_crop else m // 2 for m in margins)
        return np.asarray(image.crop((left, top, left + width, top + height)))


def natural_shape(train: Source, column: str) -> tuple[int, int, int]:
    """The size of small, uniform pictures; else a square that trains quickly from scratch."""
    seen = [
        (image.height, image.width, len(image.getbands()))
        for rows in read(spread(train, 32), [column])
        for image in rows.images(column)
    ]
    heights, widths, channels = np.array(seen).T
    if len({shape[:2] for shape in seen}) == 1 and max(seen[0][:2]) <= _LARGEST_KEPT:
        return seen[0][0], seen[0][1], int(channels.max())
    side = min(int(np.median(np.minimum(heights, widths))), _SHRUNK)
    return side, side, int(channels.max())
